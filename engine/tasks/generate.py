"""Generation: each candidate appends its draws until it stops."""

import math
from collections.abc import Iterable
from dataclasses import replace

from ...sampler.params import Sampling
from ...sampler.reading import Reading
from ...sampler.seeds import choice_seed
from ..grammar.guide import Ban, Guide
from ..request import Completion, Request, Update, Usage
from ..schedule.sequence import Sequence, common_length
from .choice import Choice
from .score import PromptReadings
from .task import Task, Toolkit, failure_of


class Generate(Task):
    """A sequence for each candidate. They share the prompt through the prefix cache."""

    def __init__(self, request: Request, salt: bytes, kit: Toolkit) -> None:
        self.request = request
        self._speculator = kit.speculator
        self._prompt = PromptReadings(request)
        sampling = request.sampling
        last = len(request.prompt) - 1
        # A grammar's mask may come late, and then its position is read again.
        masked = request.stages.has_grammar if request.stages else sampling.grammar is not None
        self._choices: dict[Sequence, Choice] = {}
        for index in range(sampling.candidates):
            first_read = last if index else last - self._prompt.missing  # one reads the prompt
            limit = last + request.max_tokens
            sequence = Sequence(list(request.prompt), first_read, limit, salt, revisits=masked)
            self._choices[sequence] = kit.choice(request, choice_seed(sampling.seed, index))
        self.sequences = list(self._choices)
        self._unfinished = len(self.sequences)
        if self._speculator is not None:
            for sequence in self.sequences:
                self._speculator.add(sequence, self.sampling(sequence))

    def sampling(self, sequence: Sequence) -> Sampling:
        sampling = replace(self.request.sampling, seed=self._choices[sequence].seed or 0)
        if self.request.audited and sampling.logprobs is None:
            return replace(sampling, logprobs=0, logprobs_mode="raw")
        return sampling

    def rule(self, sequence: Sequence) -> Guide | Ban | None:
        course = self._choices[sequence].course
        return None if course is None else course.rule

    def advance(self, sequence: Sequence, readings: list[Reading]) -> Iterable[Sequence]:
        if self._prompt.missing and sequence is self.sequences[0]:
            readings = self._prompt.take(readings)
        if not readings:
            return ()
        choice = self._choices[sequence]
        course = choice.course
        guesses = sequence.tentative
        drawn: list[int] = []
        # A reading counts only if it had its mask, and the guesses before it were the draws.
        for reading in readings:
            if drawn and (drawn != guesses[: len(drawn)] or (course and not course.covered)):
                break
            if reading.token < 0:
                raise failure_of(reading, course)
            choice.append(reading)
            drawn.append(reading.token)
            if choice.finish_reason is not None:
                break
        if not guesses or common_length(guesses, drawn) == len(readings):
            sequence.extend(drawn)
        else:
            sequence.settle(drawn)
        if self._speculator is not None:
            self._speculator.record(sequence, guesses, drawn, len(readings))
        if choice.finish_reason is not None:
            return self._finish(sequence)
        if course is not None:
            course.next_span(last_use=True)
        return ()

    def update(self) -> Update | None:
        request = self.request
        if self._unfinished and (not request.stream or request.sampling.ranked):
            return None
        if self._prompt.missing or not (outputs := self._outputs()):
            return None
        if self._unfinished:
            return Update(request.id, outputs, self._prompt.scores())
        drawn = [choice.tokens for choice in self._choices.values()]
        usage = Usage(len(request.prompt), sum(map(len, drawn)), self.cached_tokens)
        candidates = drawn if request.sampling.ranked else None
        logprobs = [choice.raw_logprobs for choice in self._choices.values()]
        last = Update(request.id, outputs, self._prompt.scores(), usage, candidates=candidates)
        return replace(last, drawn_logprobs=logprobs) if request.audited else last

    def _finish(self, sequence: Sequence) -> list[Sequence]:
        sequence.finish()
        self._unfinished -= 1
        return [sequence]

    def _outputs(self) -> list[Completion]:
        choices = list(self._choices.values())
        if self.request.sampling.ranked:  # a stable sort, so the lower index wins a tie
            choices = sorted(choices, key=_mean_logprob, reverse=True)[: self.request.sampling.n]
        report = self._prompt.report
        return [report(choice, index) for index, choice in enumerate(choices) if choice.has_news]


def _mean_logprob(choice: Choice) -> float:
    # fsum is exact, whereas the bits of `sum` depend on Python's version.
    return math.fsum(choice.raw_logprobs) / len(choice.tokens)
