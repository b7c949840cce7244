"""Scoring: read the logprobs of tokens that are already there."""

from collections.abc import Iterable

from ...sampler.reading import Reading
from ...sampler.seeds import choice_seed
from ..request import PromptLogprobs, Request, Update, Usage
from ..schedule.sequence import Sequence
from .choice import Choice
from .task import Task, failure_of


def scoring(tokens: list[int], first: int, salt: bytes) -> Sequence:
    """A sequence with a reading for each token from index `first` on."""
    return Sequence(tokens, first - 1, len(tokens) - 1, salt)


def checked(readings: list[Reading]) -> list[Reading]:
    for reading in readings:
        if reading.token < 0:
            raise failure_of(reading)
    return readings


class Scores:
    """Collects the readings of sequences from `scoring`."""

    def __init__(self) -> None:
        self.readings: dict[Sequence, list[Reading]] = {}
        self._expected: dict[Sequence, int] = {}  # readings in all, while some are missing

    @property
    def complete(self) -> bool:
        return not self._expected

    def expect(self, sequence: Sequence) -> Sequence:
        self.readings[sequence] = []
        self._expected[sequence] = sequence.limit - sequence.progress.read_from
        return sequence

    def take(self, sequence: Sequence, readings: list[Reading]) -> bool:
        """True if those were the sequence's last."""
        self.readings[sequence] += checked(readings)
        if done := len(self.readings[sequence]) == self._expected[sequence]:
            del self._expected[sequence]
        return done


class PromptScores:
    """Collects the readings of a prompt's own positions, if the request wants them."""

    def __init__(self, request: Request) -> None:
        self.wanted = request.sampling.echo and request.sampling.logprobs is not None
        self.missing = len(request.prompt) - 1 if self.wanted else 0
        self._scores = PromptLogprobs([None], [None])

    def take(self, readings: list[Reading]) -> list[Reading]:
        """Keep the readings that belong to the prompt, and return the rest."""
        own, rest = checked(readings[: self.missing]), readings[self.missing :]
        self._scores.token_logprobs.extend(reading.logprob for reading in own)
        self._scores.top_logprobs.extend(reading.top or {} for reading in own)
        self.missing -= len(own)
        return rest

    def report(self) -> PromptLogprobs | None:
        """The scores the first time, and None after that."""
        wanted = self.wanted
        self.wanted = False
        return self._scores if wanted else None


class Score(Task):
    """A request for no new tokens."""

    def __init__(self, request: Request, salt: bytes) -> None:
        self.request = request
        self._scores = PromptScores(request)
        self.sequences = [scoring(list(request.prompt), 1, salt)] if self._scores.missing else []

    def advance(self, sequence: Sequence, readings: list[Reading]) -> Iterable[Sequence]:
        self._scores.take(readings)
        if not self._scores.missing:
            sequence.finish()
        return [sequence]

    def update(self) -> Update | None:
        if self._scores.missing:
            return None
        request = self.request
        sampling = self.request.sampling
        seeds = [
            choice_seed(sampling.seed, index) if sampling.beam_width == 1 else None
            for index in range(sampling.n)
        ]
        outputs = [Choice(request, seed, None, ()).report(i) for i, seed in enumerate(seeds)]
        return Update(request.id, outputs, self._scores.report(), Usage(len(request.prompt), 0, 0))
