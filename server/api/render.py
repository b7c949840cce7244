"""Turn the engine's updates into a route's reply. Serving, recording and verifying share this."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, Protocol

from ...engine.request import Completion, PromptLogprobs, Request, Update, Usage
from .bodies import GenerationBody
from .replies import Choice, UsageShape, usage_shape


class Format(Protocol):
    """What differs between completions and chat."""

    id_prefix: str
    object_name: str
    chunk_name: str
    requests: list[Request]

    def choice(
        self,
        base: Choice,
        output: Completion,
        prompt: int,
        scores: PromptLogprobs | None,
        first: bool,
    ) -> Choice:
        """An output in this route's shape.

        `prompt` is its prompt's place in the request. `first` marks a choice's first output.
        """

    def chunks(self, choice: Any, first: bool) -> Sequence[Choice]:
        """What stands for a result of `choice` in a stream: an entry for each chunk."""


class Renderer:
    """Renders each update of one reply, in the order that they came."""

    def __init__(self, body: GenerationBody, format_: Format, stream: bool) -> None:
        self._body = body
        self._format = format_
        self._stream = stream
        self._places = {request.id: place for place, request in enumerate(format_.requests)}
        self._scores: dict[int, PromptLogprobs] = {}  # by the prompt's place
        self._begun: set[int] = set()  # choices, by index
        self._prompt_tokens = sum(len(request.prompt) for request in format_.requests)
        self._completion_tokens = self._cached_tokens = 0

    def choices(self, update: Update) -> list[Choice]:
        place = self._places[update.request_id]
        choices = list[Choice]()
        if update.prompt_logprobs is not None:
            self._scores[place] = update.prompt_logprobs
        self._count(update)
        for output in update.outputs:
            index = place * self._body.n + output.index
            first = index not in self._begun
            self._begun.add(index)
            base = Choice(index=index, finish_reason=output.finish_reason, seed=output.seed)
            if self._body.return_token_ids:
                base["token_ids"] = output.token_ids
                if first:
                    base["prompt_token_ids"] = self._format.requests[place].prompt
            choice = self._format.choice(base, output, place, self._scores.get(place), first)
            choices += self._format.chunks(choice, first) if self._stream else [choice]
        return choices

    def usage(self) -> UsageShape:
        return usage_shape(Usage(self._prompt_tokens, self._completion_tokens, self._cached_tokens))

    def _count(self, update: Update) -> None:
        if update.usage is not None:
            self._cached_tokens += update.usage.cached_tokens
        if self._stream or update.usage is None:
            self._completion_tokens += sum(len(output.token_ids) for output in update.outputs)
        else:  # which also counts the candidates that lost
            self._completion_tokens += update.usage.completion_tokens


def whole_reply(body: GenerationBody, format_: Format, results: list[Update]) -> dict[str, Any]:
    """An unstreamed reply, less its envelope, from one update for each prompt."""
    renderer = Renderer(body, format_, stream=False)
    choices = [choice for update in results for choice in renderer.choices(update)]
    choices.sort(key=lambda choice: choice["index"])
    return {"choices": choices, "usage": renderer.usage()}


def joined(updates: list[Update]) -> list[Update]:
    """A stream's updates so far, joined into one for each prompt, as if it were not streamed."""
    by_request = defaultdict(list)
    for update in updates:
        by_request[update.request_id].append(update)
    return list(map(_joined_update, by_request.values()))


def _joined_update(updates: list[Update]) -> Update:
    by_index = defaultdict(list)
    for output in chain.from_iterable(update.outputs for update in updates):
        by_index[output.index].append(output)
    outputs = [_joined_output(by_index[index]) for index in sorted(by_index)]
    return replace(updates[-1], outputs=outputs, prompt_logprobs=updates[0].prompt_logprobs)


def _joined_output(parts: list[Completion]) -> Completion:
    columns: dict[str, Any] = {
        name: [item for part in parts for item in getattr(part, name)]
        for name, value in vars(parts[0]).items()
        if isinstance(value, list)
    }
    return replace(parts[-1], text="".join(part.text for part in parts), **columns)
