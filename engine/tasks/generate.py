"""Generation: each candidate appends its draws until it stops."""

import math
from collections.abc import Iterable
from dataclasses import replace

from ...sampler.params import Sampling
from ...sampler.reading import Reading
from ...sampler.seeds import choice_seed
from ..grammar.guide import Guide
from ..request import Completion, Request, Update, Usage
from ..schedule.sequence import Sequence
from .choice import Choice
from .score import PromptScores
from .task import Task, Toolkit, failure_of


class Generate(Task):
    """A sequence for each candidate. They share the prompt's blocks through the prefix cache."""

    def __init__(self, request: Request, salt: bytes, kit: Toolkit) -> None:
        self.request = request
        self._speculator = kit.speculator
        self._scores = PromptScores(request)
        sampling = request.sampling
        last = len(request.prompt) - 1
        self._choices = {
            Sequence(list(request.prompt), last, last + request.max_tokens, salt): Choice(
                request, choice_seed(sampling.seed, index), kit.tokenizer, kit.eos_ids
            )
            for index in range(sampling.candidates)
        }
        self.sequences = list(self._choices)
        self.sequences[0].read_from -= self._scores.missing  # the first also scores the prompt
        self._guides = {sequence: Guide.start(sampling) for sequence in self.sequences}
        self._unfinished = len(self.sequences)
        if self._speculator is not None:
            for sequence in self.sequences:
                self._speculator.add(sequence, self.sampling(sequence))

    def sampling(self, sequence: Sequence) -> Sampling:
        return replace(self.request.sampling, seed=self._choices[sequence].seed or 0)

    def guide(self, sequence: Sequence) -> Guide | None:
        return self._guides[sequence]

    def advance(self, sequence: Sequence, readings: list[Reading]) -> Iterable[Sequence]:
        if self._scores.missing and sequence is self.sequences[0]:
            readings = self._scores.take(readings)
        if not readings:
            return ()
        choice = self._choices[sequence]
        guide = self._guides[sequence]
        guesses = sequence.tentative
        drawn: list[int] = []
        # A reading counts only if it had its mask, and the guesses before it were the draws.
        for reading in readings[: len(guide.states)] if guide else readings:
            if reading.token < 0:
                raise failure_of(reading, guide, len(drawn))
            choice.append(reading)
            drawn.append(reading.token)
            if choice.finish_reason is not None or drawn != guesses[: len(drawn)]:
                break
        if guesses:
            sequence.settle(drawn)
        else:
            sequence.tokens += drawn
        if self._speculator is not None:
            self._speculator.record(sequence, guesses[: len(readings) - 1], drawn)
        if choice.finish_reason is not None:
            return self._finish(sequence)
        if guide is not None:
            self._guides[sequence] = guide.after(drawn, last_use=True)
        return ()

    def update(self) -> Update | None:
        request = self.request
        if self._unfinished and (not request.stream or request.sampling.ranked):
            return None
        if self._scores.missing or not (outputs := self._outputs()):
            return None
        if self._unfinished:
            return Update(request.id, outputs, self._scores.report())
        drawn = [choice.tokens for choice in self._choices.values()]
        usage = Usage(len(request.prompt), sum(map(len, drawn)), self.sequences[0].cached or 0)
        candidates = drawn if request.sampling.ranked else None
        return Update(request.id, outputs, self._scores.report(), usage, candidates=candidates)

    def _finish(self, sequence: Sequence) -> list[Sequence]:
        sequence.finished = True
        self._unfinished -= 1
        return [sequence]

    def _outputs(self) -> list[Completion]:
        choices = list(self._choices.values())
        if self.request.sampling.ranked:  # a stable sort, so the lower index wins a tie
            choices = sorted(choices, key=_mean_logprob, reverse=True)[: self.request.sampling.n]
        return [choice.report(index) for index, choice in enumerate(choices) if choice.has_news]


def _mean_logprob(choice: Choice) -> float:
    # fsum is exact, whereas the bits of `sum` depend on Python's version.
    return math.fsum(choice.raw_logprobs) / len(choice.tokens)
