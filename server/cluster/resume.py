"""Join the runs of one request into a single stream of updates, with nothing repeated or lost.

Runs agree on each choice's tokens and text, but not on where their updates begin and end. Text
lags behind tokens, by a possible stop string or part of a character, so the two are counted apart.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from ...engine.request import Completion, Update

T = TypeVar("T")


class Diverged(Exception):
    """A run differs from what has been sent, so its remainder would continue another reply."""


class _Track(Generic[T]):
    """The items that have been sent, and how far the present run has come."""

    def __init__(self) -> None:
        self._sent: list[T] = []
        self.position = 0

    def advance(self, items: Sequence[T]) -> int:
        """Returns how many of the run's next items have been sent before."""
        old = self._sent[self.position : self.position + len(items)]
        if old and old != list(items[: len(old)]):
            raise Diverged
        self._sent += items[len(old) :]
        self.position += len(items)
        return len(old)


class _Choice:
    def __init__(self) -> None:
        self._tokens = _Track[int]()
        self._logprobs = _Track[float]()
        self._text = _Track[str]()
        self._finished = False

    def rewind(self) -> None:
        self._tokens.position = self._logprobs.position = self._text.position = 0

    def news(self, output: Completion) -> Completion | None:
        tokens = self._tokens.advance(output.token_ids)
        characters = self._text.advance(output.text)
        self._logprobs.advance(output.token_logprobs or ())
        ends = output.finish_reason is not None and not self._finished
        self._finished |= ends
        if tokens == len(output.token_ids) and characters == len(output.text) and not ends:
            return None
        if not tokens and not characters:
            return output
        return replace(
            output,
            text=output.text[characters:],
            token_ids=output.token_ids[tokens:],
            token_logprobs=output.token_logprobs and output.token_logprobs[tokens:],
            top_logprobs=output.top_logprobs and output.top_logprobs[tokens:],
            text_offsets=output.text_offsets[tokens:],
        )


class Sent:
    """What a client has been given of one request."""

    def __init__(self) -> None:
        self._choices: defaultdict[int, _Choice] = defaultdict(_Choice)
        self._scored = False
        self.repeated = 0  # tokens that have been dropped

    def rewind(self) -> None:
        """Another run begins, from the first token."""
        for choice in self._choices.values():
            choice.rewind()

    def news(self, update: Update) -> Update | None:
        """What the present run's next update adds, if anything. May raise Diverged."""
        outputs = [new for each in update.outputs if (new := self._choices[each.index].news(each))]
        self.repeated += _tokens(update.outputs) - _tokens(outputs)
        scores = None if self._scored else update.prompt_logprobs
        self._scored |= scores is not None
        if not outputs and scores is None and not update.last:
            return None
        return replace(update, outputs=outputs, prompt_logprobs=scores)


def _tokens(outputs: list[Completion]) -> int:
    return sum(len(output.token_ids) for output in outputs)
