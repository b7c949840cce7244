"""Replay: draw a reply again, with the tokens that it is said to have as the guesses.

A draw depends only on the tokens before it, so a true claim is checked at the speed of a prefill.
Every token reported is drawn here and none is taken from the claim. A candidate that departs from
its claim ends with the token that does so, and may then have no finish reason.
"""

from collections.abc import Iterable
from dataclasses import replace

from ...sampler.reading import Reading
from ..grammar.guide import Guide
from ..request import Request
from ..schedule.sequence import Sequence
from .generate import Generate
from .task import Toolkit

# Guesses in a span. The sampler walks the guesses before each row, so their cost is quadratic.
_GUESSES = 511


class Replay(Generate):
    def __init__(self, request: Request, salt: bytes, kit: Toolkit) -> None:
        assert request.claims is not None
        super().__init__(request, salt, replace(kit, speculator=None))
        self._claims = dict(zip(self.sequences, request.claims, strict=True))
        for sequence in self.sequences:
            sequence.run_ahead(False)
            self._guess(sequence, drawn=0)

    def advance(self, sequence: Sequence, readings: list[Reading]) -> Iterable[Sequence]:
        before = len(self._choices[sequence].tokens)
        ended = super().advance(sequence, readings)
        tokens = self._choices[sequence].tokens
        if sequence.finished or len(tokens) == before:
            return ended
        if tokens != self._claims[sequence][: len(tokens)]:
            return self._departs(sequence)
        self._guess(sequence, len(tokens))
        return ()

    def _departs(self, sequence: Sequence) -> list[Sequence]:
        return self._finish(sequence)

    def _most_guesses(self, claim: list[int]) -> int:
        return _GUESSES

    def _guess(self, sequence: Sequence, drawn: int) -> None:
        claim = self._claims[sequence]
        # Nothing is drawn after the last token, so it need not be computed.
        guesses = claim[drawn : min(drawn + self._most_guesses(claim), max(len(claim) - 1, 0))]
        if course := self._choices[sequence].course:
            guesses = course.within_stage(guesses)
            if isinstance(course.rule, Guide):
                course.rule.essential = True
        sequence.guess(guesses)
