"""Speculation: decide which sequences get guesses, and how many.

Guesses are a sequence's tentative tokens. One is accepted only if it equals the token drawn at its
position, so nothing here can change a reply.

Guesses may form a *chain*: while a span is under way, its last draw is guessed too, and the next
span is launched as if all were right. That keeps the device busy, and wastes the span on a miss.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from itertools import pairwise
from typing import Protocol

from ...sampler.params import Sampling
from ..run.feeds import Feed
from ..run.launched import Launched
from ..schedule.sequence import Sequence, common_length
from .cost import StepTime

_DEAREST = 0.75  # a drafter's cost lifts no price above this, so a sure draft is always used


class Drafter(Protocol):
    cost: float  # of making one guess, in steps of the served model
    chains: bool  # it can go on from a sequence's guesses

    def add(self, sequence: Sequence, sampling: Sampling) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    def can_guess(self, sequence: Sequence) -> bool:
        """A cheap forecast, for a sequence whose newest token is not known yet."""

    def guess(self, wanted: Mapping[Sequence, int]) -> Feed:
        """Give each sequence at most that many more guesses. Returns those still being drawn."""

    def follow(self, step: Launched) -> None:
        """Queue whatever need not wait for the host to see this step of the served model."""

    def reset(self) -> None: ...


class Pace(Enum):
    """What a sequence does about the draws that are under way."""

    PLAIN = auto()  # makes no guesses, and takes its draw from the device
    WAIT = auto()  # guesses once it has seen them
    CHAIN = auto()  # guesses them too


@dataclass(slots=True)
class Record:
    """How a sequence's guesses have fared lately. It fades, so guessing is tried again."""

    right: float = 0.0
    wrong: float = 0.0

    @property
    def chance(self) -> float:
        return (self.right + 1.6) / (self.right + self.wrong + 2)

    def note(self, guessed: int, accepted: int) -> None:
        fade = 0.9 if guessed else 0.98
        self.right = self.right * fade + accepted
        self.wrong = self.wrong * fade + (accepted < guessed)

    def worth(self, prices: list[float]) -> int:
        """How many guesses give the most tokens for the time. One counts if all before it do."""
        chance = self.chance
        tokens = 1.0
        time = 1.0
        for count, price in enumerate(prices):
            gain = chance ** (count + 1)
            if gain / price <= tokens / time:
                return count
            tokens += gain
            time += price
        return len(prices)

    def pace(self, prices: list[float], delay: float) -> Pace:
        """The fastest, for guesses at these prices. A wait adds `delay` steps to a span's time."""
        chance = self.chance
        tokens = sum(chance**count for count in range(len(prices) + 1))
        time = 1 + sum(prices)
        waste = time * (1 - chance ** (len(prices) + 1))
        if tokens <= time + min(waste, delay):
            return Pace.PLAIN
        return Pace.CHAIN if waste < delay else Pace.WAIT


def guess_prices(
    step_time: Callable[[int], float], running: int, most: int, cost: float
) -> list[float]:
    """What each further guess adds to a plain step's time, if every running sequence makes it."""
    times = [step_time(running * (1 + count)) for count in range(most + 1)]
    checking = [(after - before) / times[0] for before, after in pairwise(times)]
    return [max(price, min(price + cost, _DEAREST)) for price in checking]


class Speculator:
    def __init__(self, drafter: Drafter, most: int, step_time: StepTime) -> None:
        self.totals: Counter[str] = Counter()
        self.step_time = step_time
        self._drafter = drafter
        self._most = most
        self._records: dict[Sequence, Record] = {}
        self._due: dict[Sequence, None] = {}  # have gained tokens since `guess` ran, or chain

    def add(self, sequence: Sequence, sampling: Sampling) -> None:
        self._records[sequence] = Record()
        self._drafter.add(sequence, sampling)

    def remove(self, sequence: Sequence) -> None:
        if self._records.pop(sequence, None):
            self._due.pop(sequence, None)
            self._drafter.remove(sequence)

    def reset(self) -> None:
        self._records = {}
        self._due = {}
        self._drafter.reset()

    def record(self, sequence: Sequence, guesses: list[int], drawn: list[int], read: int) -> None:
        """Of a span with `read` readings. A guess at its last draw gains no token of its own."""
        right = common_length(guesses, drawn) if guesses else 0
        self._records[sequence].note(min(len(guesses), read), right)
        self._due[sequence] = None
        if checked := read - 1:
            self.totals.update(drafts=1, guesses=checked, accepted_guesses=min(right, checked))

    def follow(self, step: Launched) -> None:
        self._drafter.follow(step)

    def guess(self, running: int) -> Feed:
        """Give guesses to the sequences for which they should pay, among that many running."""
        running = max(running, 1)
        prices = guess_prices(self.step_time.busy, running, self._most, self._drafter.cost)
        counts = self._counts(prices)
        if not counts:
            return {}
        delay = self._delay(running, len(counts))
        wanted = {}
        for sequence, count in counts.items():
            pace = self._records[sequence].pace(prices[:count], delay)
            sequence.run_ahead(pace is not Pace.WAIT)
            if pace is Pace.CHAIN:
                self._due[sequence] = None
                ahead = len(sequence.tokens) + len(sequence.tentative) - sequence.progress.length
                if count > ahead:
                    wanted[sequence] = count - ahead
            elif pace is Pace.WAIT and not (sequence.drawing or sequence.tentative):
                wanted[sequence] = count
        return self._drafter.guess(wanted) if wanted else {}

    def _counts(self, prices: list[float]) -> dict[Sequence, int]:
        """For the sequences that are due, if any guess is worth its price. The rest run ahead."""
        due = self._due
        self._due = {}
        counts = {}
        for sequence in due:
            room = 0 if sequence.paused else max(sequence.limit - sequence.progress.length, 0)
            count = self._records[sequence].worth(prices[:room])
            if count and self._drafter.can_guess(sequence):
                counts[sequence] = count
            else:
                sequence.run_ahead(True)
        return counts

    def _delay(self, running: int, guessing: int) -> float:
        """In steps, what a wait costs each of those that guess: the gap of all, or sitting one out.

        A draft needs no chain: it keeps the device busy while the host waits.
        """
        gap = self.step_time.gap(running) / self.step_time.busy(running)
        return min(gap * running / guessing, 1) if self._drafter.chains else 0
