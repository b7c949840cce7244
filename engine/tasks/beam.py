"""Beam search, which ranks, finishes and stops as transformers' does.

Each live beam is a sequence. Once all have their readings, the best continuations take over their
parents' sequences, or are forked from them. Beams rank by processed logprobs, so raw ones are read
afterwards, by scoring the results.

While the beams differ only within their last page, the device guesses at each round, and the next
step runs ahead on that. If the guess was right, each sequence takes over what it was given.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from decimal import Context, Decimal
from functools import lru_cache

from ...kernels.constants import BLOCK
from ...sampler.params import Sampling
from ...sampler.reading import Reading
from ...sampler.sampler import MAX_TOP
from ..grammar.guide import Ban, Guide
from ..request import Request, Update, Usage
from ..schedule.sequence import Round, Sequence
from .choice import Choice
from .score import PromptReadings, Scores, scoring
from .task import Task, Toolkit, failure_of


@dataclass
class Beam:
    sequence: Sequence  # a continuation's is its parent's, until it gets its own
    choice: Choice
    total: float = 0.0  # of its logprobs
    top: dict[int, float] | None = None  # this round's reading
    experts: bytes | None = None  # likewise


class BeamSearch(Task):
    def __init__(self, request: Request, salt: bytes, kit: Toolkit) -> None:
        self.request = request
        self._salt = salt
        sampling = request.sampling
        last = len(request.prompt) - 1
        self._width = sampling.beam_width
        self._may_run_ahead = not kit.has_states  # a state that is overwritten is lost for good
        choice = kit.choice(request, None)
        # Enough that `width` go on even if each beam's best continuations all end the reply.
        self._candidates = max(2, 1 + len(choice.endings)) * self._width
        top = min(max(self._candidates, sampling.logprobs or 0), MAX_TOP)
        self._settings = replace(
            sampling, logprobs=top, logprobs_mode="processed", prompt_logprobs=None
        )
        root = Sequence(list(request.prompt), last, last + request.max_tokens, salt, revisits=True)
        root.run_ahead(False)
        self._live = {root: Beam(root, choice)}  # best first
        self._finished: list[tuple[float, Choice]] = []  # best first, with their scores
        self._prompt = PromptReadings(request)
        self._scores = Scores()
        self._rescored: dict[Sequence, Choice] = {}
        # The prompt is read first, so that the search finds it in the cache.
        self.sequences = [*self._prompt.sequences(salt), root]

    def sampling(self, sequence: Sequence) -> Sampling:
        return self._settings if sequence in self._live else self.request.sampling

    def rule(self, sequence: Sequence) -> Guide | Ban | None:
        course = self._live[sequence].choice.course if sequence in self._live else None
        return None if course is None else course.rule

    def advance(self, sequence: Sequence, readings: list[Reading]) -> Iterable[Sequence]:
        if beam := self._live.get(sequence):
            [reading] = readings
            if reading.token < 0:
                raise failure_of(reading, beam.choice.course)
            beam.top = reading.top
            beam.experts = reading.experts
            sequence.pause()
            if self.round and self.round.outcome is None:
                sequence.take_back(len(sequence.tokens))
            if all(beam.top is not None for beam in self._live.values()):
                return self._next_round()
        elif sequence in self._rescored:
            if self._scores.take(sequence, readings):
                sequence.finish()
        else:
            self._prompt.take(readings)
            if not self._prompt.missing:
                sequence.finish()
        return [sequence]

    def update(self) -> Update | None:
        if self._live or self._prompt.missing or not self._scores.complete:
            return None
        for sequence, choice in self._rescored.items():
            readings = self._scores.readings[sequence]
            choice.logprobs = [reading.logprob for reading in readings]
            choice.tops = [reading.top for reading in readings]
        outputs = [self._prompt.report(choice, i) for i, choice in enumerate(self._results())]
        drawn = sum(len(output.token_ids) for output in outputs)
        usage = Usage(len(self.request.prompt), drawn, self.cached_tokens)
        logprobs = [choice.raw_logprobs for choice in self._results()]
        last = Update(self.request.id, outputs, self._prompt.scores(), usage)
        return replace(last, drawn_logprobs=logprobs) if self.request.audited else last

    def _next_round(self) -> list[Sequence]:
        parents = list(self._live)
        going_on = self._continuations()
        if going_on and self._cannot_improve(going_on[0]):
            going_on = []
        if not self._follow_device(going_on):
            _hand_down(parents, going_on)
        self._live = {beam.sequence: beam for beam in going_on}
        self.round = self._round_of(going_on)
        for sequence in self._live:
            sequence.pause(False)
            sequence.run_ahead(self.round is not None)
        ended = [parent for parent in parents if parent.finished]
        return [*ended, *(self._live or self._rescore())]

    def _follow_device(self, going_on: list[Beam]) -> bool:
        """False unless it has gone on with these very continuations. What it did is then undone."""
        if self.round is None or self.round.outcome is None:
            return False
        sequences = self.round.beams
        pairs = zip(self.round.outcome, sequences, strict=True)
        heirs = {(sequences[parent], token): heir for (parent, token), heir in pairs}
        wanted = [(beam.sequence, beam.choice.tokens[-1]) for beam in going_on]
        if len(wanted) < len(sequences) or heirs.keys() != set(wanted):
            known = len(sequences[0].tokens)
            for index, (parent, _) in enumerate(self.round.outcome):
                sequences[index].take_back(known if parent == index else _last_page(known))
            return False
        texts = [[*parent.tokens, token] for parent, token in wanted]
        for beam, key, text in zip(going_on, wanted, texts, strict=True):
            beam.sequence = heirs[key]
            beam.sequence.take_over(text)
        return True

    def _round_of(self, beams: list[Beam]) -> Round | None:
        if not self._may_run_ahead or len(beams) < self._width:
            return None
        sequences = [beam.sequence for beam in beams]
        first = sequences[0].tokens
        earlier = slice(len(self.request.prompt), _last_page(len(first)))
        if any(sequence.tokens[earlier] != first[earlier] for sequence in sequences):
            return None
        return Round(sequences, [beam.total for beam in beams])

    def _continuations(self) -> list[Beam]:
        """Keep the continuations that finish, and return the best that do not."""
        beams = list(self._live.values())
        shown = self.request.sampling.logprobs or 0
        ranked = self._ranked(beams)
        last = {index: rank for rank, (_, _, index, _) in enumerate(ranked)}
        going_on: list[Beam] = []
        for rank, (negated, token, index, logprob) in enumerate(ranked):
            parent = beams[index]
            # The device waits for this round, so a parent's last continuation saves the copy.
            choice = parent.choice if rank == last[index] else parent.choice.fork()
            top = dict(list((parent.top or {}).items())[:shown])
            choice.append(Reading(token, logprob, logprob, top, parent.experts))
            if choice.finish_reason is None:
                if choice.course is not None:
                    choice.course.next_span(last_use=False)
                going_on.append(Beam(parent.sequence, choice, -negated))
                if len(going_on) == self._width:
                    break
            elif rank < self._width:
                self._finished.append((self._score(-negated, len(choice.tokens)), choice))
        self._finished.sort(key=lambda entry: -entry[0])  # stable, so the earlier wins a tie
        del self._finished[self._width :]
        return going_on

    def _ranked(self, beams: list[Beam]) -> list[tuple[float, int, int, float]]:
        """The continuations that may be needed, best first: -total, token, beam and logprob."""
        ranked = sorted(
            (-(beam.total + logprob), token, index, logprob)
            for index, beam in enumerate(beams)
            for token, logprob in (beam.top or {}).items()
        )[: self._candidates]
        sure = 0
        for count, (_, token, index, _) in enumerate(ranked, 1):
            sure += beams[index].choice.outlasts(token)
            if sure == self._width:
                return ranked[:count]
        return ranked

    def _cannot_improve(self, best: Beam) -> bool:
        sampling = self.request.sampling
        length = len(best.choice.tokens)
        if len(self._finished) < self._width:
            return False
        if sampling.early_stopping == "never" and sampling.length_penalty > 0:
            length = self.request.max_tokens
        hope = self._score(best.total, length)
        return sampling.early_stopping is True or hope <= self._finished[-1][0]

    def _score(self, total: float, length: int) -> float:
        return total / _power(length, self.request.sampling.length_penalty)

    def _results(self) -> list[Choice]:
        return [choice for _, choice in self._finished[: self.request.sampling.n]]

    def _rescore(self) -> list[Sequence]:
        prompt = self.request.prompt
        sampling = self.request.sampling
        if sampling.logprobs is not None and sampling.logprobs_mode == "raw":
            for choice in self._results():
                tokens = prompt + choice.tokens
                sequence = self._scores.expect(scoring(tokens, len(prompt), self._salt))
                self._rescored[sequence] = choice
        return list(self._rescored)


def _hand_down(parents: list[Sequence], going_on: list[Beam]) -> None:
    """A parent's best continuation keeps its sequence, and the others are forked from that."""
    heirs: dict[Sequence, int] = {}
    for beam in going_on:
        token = beam.choice.tokens[-1]
        if beam.sequence in heirs:
            beam.sequence = beam.sequence.fork(token)
        else:
            heirs[beam.sequence] = token
    for parent in parents:
        if parent in heirs:
            parent.settle([heirs[parent]])
        else:
            parent.finish()


def _last_page(tokens: int) -> int:
    """Where the page of the last of so many tokens starts."""
    return (tokens - 1) // BLOCK * BLOCK


@lru_cache(4096)
def _power(length: int, exponent: float) -> float:
    """In software, since the last bit of the platform's `pow` varies."""
    return float(Context(prec=20).power(Decimal(length), Decimal(exponent)))
