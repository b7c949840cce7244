"""One choice's way through its grammar, or through the stages of its reply.

A span's masks all come from one rule. When a draw changes the rule, the span's later readings are
dropped and made again, so a token never depends on where spans happen to begin.
"""

import copy
from dataclasses import dataclass
from typing import Self

from ...sampler.grammar.formats import Grammar
from ...sampler.grammar.matcher import Grammars, Move
from ...sampler.sampler import Vocabulary
from ..request import Request
from ..text.tokenizer import Tokenizer
from .guide import Ban, Guide, ban
from .stages import Place


@dataclass(frozen=True)
class _Throughout:
    """The place of a reply that follows one grammar from start to end."""

    grammar: Grammar
    banned: frozenset[int] = frozenset()
    stopped: bool = False

    def after(self, token: int, tokenizer: Tokenizer) -> Self:
        return self


class Course:
    """`take` each draw of a span while it is `covered`, and then call `next_span`."""

    def __init__(
        self,
        place: Place,
        end_ids: tuple[int, ...],
        tokenizer: Tokenizer,
        vocabulary: Vocabulary,
        grammars: Grammars | None,
    ) -> None:
        self._place = place
        self._end_ids = end_ids
        self._tokenizer = tokenizer
        self._vocabulary = vocabulary
        self._grammars = grammars
        self._drawn: list[int] = []  # in this span
        self._demands = _demands(place)
        self._turned = False  # the last of those changed the rule
        self.rule = self._new_rule(awaited=True)  # of this span; free text has none

    @classmethod
    def start(
        cls,
        request: Request,
        tokenizer: Tokenizer | None,
        vocabulary: Vocabulary,
        grammars: Grammars | None,
    ) -> Self | None:
        """None for a reply that is free throughout."""
        sampling = request.sampling
        if request.stages is not None:
            place = request.stages.start()
        elif sampling.grammar is not None:
            place = _Throughout(sampling.grammar)
        else:
            return None
        assert tokenizer is not None
        end_ids = () if sampling.ignore_eos else sampling.end_token_ids
        return cls(place, end_ids, tokenizer, vocabulary, grammars)

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._drawn = self._drawn.copy()
        return twin

    @property
    def covered(self) -> bool:
        """Whether the span's next reading had the right mask, if its guesses were right so far."""
        if self._turned:
            return False
        return not isinstance(self.rule, Guide) or len(self._drawn) < len(self.rule.states)

    def take(self, token: int) -> bool:
        """Follow a draw. True if the stages end the reply with it."""
        self._drawn.append(token)
        place = self._place = self._place.after(token, self._tokenizer)
        self._turned = _demands(place) != self._demands
        return place.stopped

    def next_span(self, last_use: bool) -> None:
        """`last_use` says that no fork still needs this span's rule."""
        if self._turned:
            # Other sequences are decoding by now, and none should wait while a grammar compiles.
            self.rule = self._new_rule(awaited=False)
            self._demands = _demands(self._place)
            self._turned = False
        elif isinstance(self.rule, Guide):
            self.rule = self.rule.after(self._drawn, last_use)
        self._drawn.clear()

    def within_stage(self, guesses: list[int]) -> list[int]:
        """The guesses before the first that changes the rule. Any after it would be wasted."""
        place = self._place
        for count, token in enumerate(guesses):
            place = place.after(token, self._tokenizer)
            if place.stopped or _demands(place) != self._demands:
                return guesses[:count]
        return guesses

    def may_end_with(self, token: int, kept: bool) -> bool:
        """Whether a stop token, as the next draw, leaves a text that the grammar accepts.

        `kept` says that it would be part of that text. A special token is no text either way.
        """
        guide = self.rule
        if not isinstance(guide, Guide) or token in self._vocabulary.eos_ids:
            return True
        state = guide.states[len(self._drawn)]
        special = token in self._tokenizer.special
        if (special or not kept) and state.allows(guide.eos):
            return True
        if not (special or kept):
            return False
        assert self._grammars is not None  # whose threads have the stacks that a matcher needs
        threads = self._grammars.quick_threads
        [after] = threads.submit(self._grammars.advance, [Move(state, token)]).result()
        return after.allows(guide.eos)

    def dead_end(self) -> tuple[str, str] | None:
        """If a grammar left nothing to draw: why, and the field that it came from."""
        if not isinstance(self.rule, Guide):
            return None
        return self.rule.dead_end(len(self._drawn)), self.rule.grammar.param

    def _new_rule(self, awaited: bool) -> Guide | Ban | None:
        place = self._place
        if place.grammar is not None:
            eos = min(self._vocabulary.eos_ids)
            return Guide(place.grammar, eos, self._end_ids, slow=not awaited)
        return ban(place.banned, self._vocabulary.size) if place.banned else None


def _demands(place: Place) -> tuple[int, frozenset[int]]:
    """What decides the rule. An equal grammar that is another object starts afresh."""
    return id(place.grammar), place.banned
