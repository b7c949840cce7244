"""Scoring: read the logprobs of tokens that are already there."""

from ...sampler.params import Sampling
from ...sampler.reading import Reading
from ...sampler.seeds import choice_seed
from ..request import PromptLogprobs, Request, Update, Usage
from ..schedule.sequence import Sequence
from .choice import Choice


class PromptScores:
    """Collects the readings of a prompt's own positions, if the request wants them."""

    def __init__(self, request: Request) -> None:
        self.wanted = request.sampling.echo and request.sampling.logprobs is not None
        self.missing = len(request.prompt) - 1 if self.wanted else 0
        self._scores = PromptLogprobs([None], [None])

    def take(self, readings: list[Reading]) -> list[Reading]:
        """Keep the readings that belong to the prompt, and return the rest."""
        own, rest = readings[: self.missing], readings[self.missing :]
        self._scores.token_logprobs.extend(reading.logprob for reading in own)
        self._scores.top_logprobs.extend(reading.top or {} for reading in own)
        self.missing -= len(own)
        return rest

    def report(self) -> PromptLogprobs | None:
        """The scores the first time, and None after that."""
        wanted, self.wanted = self.wanted, False
        return self._scores if wanted else None


class Score:
    """A request for no new tokens."""

    def __init__(self, request: Request, salt: bytes) -> None:
        self.request = request
        self._scores = PromptScores(request)
        positions = self._scores.missing
        self.sequences = [Sequence(list(request.prompt), 0, positions, salt)] if positions else []

    def sampling(self, sequence: Sequence) -> Sampling:
        return self.request.sampling

    def advance(self, sequence: Sequence, readings: list[Reading]) -> None:
        self._scores.take(readings)
        sequence.finished = not self._scores.missing

    def update(self) -> Update | None:
        if self._scores.missing:
            return None
        request, seed = self.request, self.request.sampling.seed
        outputs = [
            Choice(request, choice_seed(seed, index), None, ()).report(index)
            for index in range(request.sampling.n)
        ]
        return Update(request.id, outputs, self._scores.report(), Usage(len(request.prompt), 0, 0))
