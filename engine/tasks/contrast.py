"""Contrast: replay another model's reply, and find the logprob of each of its tokens here.

A reading has only the logprob of its own draw. So where a candidate departs from its claim, a fork
scores the rest of that. What was computed from guesses past that point is lost, hence short spans.
"""

from collections.abc import Iterable
from dataclasses import replace

from ...sampler.params import Sampling, SamplingParams
from ...sampler.reading import Reading
from ..grammar.guide import Ban, Guide
from ..request import Request, Update
from ..schedule.sequence import Sequence, common_length
from .replay import Replay
from .score import Scores, scoring
from .task import Toolkit

_SPANS = 8  # for each claim, which bounds the share of it that is computed twice
_LEAST_GUESSES = 3
[_SCORING] = SamplingParams(seed=0, logprobs=0).per_prompt(1)


class Contrast(Replay):
    def __init__(self, request: Request, salt: bytes, kit: Toolkit) -> None:
        assert request.claims is not None and request.follow is not None
        claims = [claim[: request.max_tokens] for claim in request.claims]
        super().__init__(replace(request, claims=claims, audited=True), salt, kit)
        self._follow = request.follow
        self._shared: dict[Sequence, int] = {}  # tokens, once a candidate has departed or ended
        self._parents: dict[Sequence, Sequence] = {}  # by their forks
        self._scores = Scores()

    def sampling(self, sequence: Sequence) -> Sampling:
        return _SCORING if sequence in self._parents else super().sampling(sequence)

    def rule(self, sequence: Sequence) -> Guide | Ban | None:
        return None if sequence in self._parents else super().rule(sequence)

    def advance(self, sequence: Sequence, readings: list[Reading]) -> Iterable[Sequence]:
        if (parent := self._parents.get(sequence)) is None:
            changed = list(super().advance(sequence, readings))
            if sequence.finished and sequence not in self._shared:
                changed += self._fork(sequence)
            return changed
        if not self._scores.take(sequence, readings):
            return ()
        sequence.finish()
        return [sequence] if parent.finished else [sequence, *self._go_on(parent)]

    def update(self) -> Update | None:
        update = super().update() if self._scores.complete else None
        if update is None:
            return None
        rest = {parent: self._scores.readings[fork] for fork, parent in self._parents.items()}
        logprobs = [
            choice.raw_logprobs[: self._shared[sequence]]
            + [reading.logprob for reading in rest.get(sequence, ())]
            for sequence, choice in self._choices.items()
        ]
        return replace(update, claim_logprobs=logprobs)

    def _most_guesses(self, claim: list[int]) -> int:
        return min(max(len(claim) // _SPANS, _LEAST_GUESSES), super()._most_guesses(claim))

    def _departs(self, sequence: Sequence) -> list[Sequence]:
        if sequence not in self._shared and (forks := self._fork(sequence)):
            sequence.pause()  # which keeps its blocks for the fork
            return [sequence, *forks]
        return self._go_on(sequence)

    def _fork(self, sequence: Sequence) -> list[Sequence]:
        """One that scores the rest of the claim, if there is any."""
        prompt = self.request.prompt
        claim = self._claims[sequence]
        shared = self._shared[sequence] = common_length(self._choices[sequence].tokens, claim)
        if shared == len(claim):
            return []
        fork = self._scores.expect(scoring(prompt + claim, len(prompt) + shared, sequence.salt))
        sequence.share_with(fork, len(prompt) + shared)
        self._parents[fork] = sequence
        return [fork]

    def _go_on(self, sequence: Sequence) -> list[Sequence]:
        if len(self._choices[sequence].tokens) > self._shared[sequence] + self._follow:
            return self._finish(sequence)
        sequence.pause(False)
        return [sequence]
