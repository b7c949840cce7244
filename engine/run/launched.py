"""What the runner gives back for a step that it has queued."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import NamedTuple

from ...kernels.ops import Ints
from ...sampler.reading import Reading
from ...sampler.sampler import Fetched
from ..schedule.sequence import Round, Sequence, Span


class Draw(NamedTuple):
    """A token that a queued step draws. If nothing could be drawn, it is token 0."""

    fetched: Fetched
    row: int
    wait: Callable[[], None]

    def token(self) -> int:
        self.wait()
        return self.fetched.token(self.row)


@dataclass(frozen=True)
class Trunk:
    spans: list[Span]
    decided: list[tuple[list[Round], Ints]] = field(default_factory=list)
    wait: Callable[[], None] = lambda: None  # until those outcomes have reached the host

    def tell_rounds(self) -> None:
        """Give the rounds that the device decided their outcomes. It waits for no trunk."""
        while self.decided:
            self.wait()
            decided, outcomes = self.decided.pop()
            for each, outcome in zip(decided, outcomes.tolist(), strict=True):
                each.outcome = outcome


@dataclass(frozen=True)
class Launched:
    spans: list[Span]
    slices: list[Fetched]
    wait: Callable[[], None]  # until the device has finished

    def collect(self) -> list[tuple[Span, list[Reading]]]:
        """Each span that reads any position, with its readings."""
        self.wait()
        readings = list(chain.from_iterable(fetched.readings() for fetched in self.slices))
        collected = []
        start = 0
        for span in self.spans:
            if count := span.stop - span.read_from:
                collected.append((span, readings[start : start + count]))
                start += count
        return collected

    def draws(self) -> Iterator[tuple[Sequence, list[Draw]]]:
        """The tokens of those readings, without waiting for them."""
        wait = self.wait
        draws = (Draw(each, row, wait) for each in self.slices for row in range(len(each.data)))
        for sequence, _, read_from, stop in self.spans:
            if read_from < stop:
                yield sequence, list(islice(draws, stop - read_from))
