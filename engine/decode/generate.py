"""Generation: each candidate appends its draws until it stops."""

import math
from collections.abc import Collection
from dataclasses import replace

from ...sampler.params import Sampling
from ...sampler.reading import Reading
from ...sampler.seeds import choice_seed
from ..request import Completion, Request, Update, Usage
from ..schedule.sequence import Sequence
from ..text.tokenizer import Tokenizer
from .choice import Choice
from .score import PromptScores


class Generate:
    """A sequence for each candidate. They share the prompt's blocks through the prefix cache."""

    def __init__(
        self, request: Request, salt: bytes, tokenizer: Tokenizer | None, eos_ids: Collection[int]
    ) -> None:
        self.request = request
        self._scores = PromptScores(request)
        sampling, last = request.sampling, len(request.prompt) - 1
        self._choices = {
            Sequence(list(request.prompt), last, last + request.max_tokens, salt): Choice(
                request, choice_seed(sampling.seed, index), tokenizer, eos_ids
            )
            for index in range(sampling.candidates)
        }
        self.sequences = list(self._choices)
        self.sequences[0].read_from -= self._scores.missing  # the first also scores the prompt
        self._unfinished = len(self.sequences)

    def sampling(self, sequence: Sequence) -> Sampling:
        return replace(self.request.sampling, seed=self._choices[sequence].seed)

    def advance(self, sequence: Sequence, readings: list[Reading]) -> None:
        if self._scores.missing and sequence is self.sequences[0]:
            readings = self._scores.take(readings)
        choice = self._choices[sequence]
        for reading in readings:
            sequence.tokens.append(reading.token)
            choice.append(reading)
        if choice.finish_reason is not None:
            sequence.finished = True
            self._unfinished -= 1

    def update(self) -> Update | None:
        request = self.request
        if self._unfinished and (not request.stream or request.sampling.ranked):
            return None
        if self._scores.missing or not (outputs := self._outputs()):
            return None
        usage = None
        if not self._unfinished:
            drawn = sum(len(choice.readings) for choice in self._choices.values())
            usage = Usage(len(request.prompt), drawn, self.sequences[0].cached or 0)
        return Update(request.id, outputs, self._scores.report(), usage)

    def _outputs(self) -> list[Completion]:
        choices = list(self._choices.values())
        if self.request.sampling.ranked:  # a stable sort, so the lower index wins a tie
            choices = sorted(choices, key=_mean_logprob, reverse=True)[: self.request.sampling.n]
        return [choice.report(index) for index, choice in enumerate(choices) if choice.has_news]


def _mean_logprob(choice: Choice) -> float:
    # fsum is exact, whereas the bits of `sum` depend on Python's version.
    return math.fsum(reading.raw_logprob for reading in choice.readings) / len(choice.readings)
