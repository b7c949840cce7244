"""What the step loop asks of a task."""

from typing import Protocol

from ...sampler.params import Sampling
from ...sampler.reading import Reading
from ..request import Request, Update
from ..schedule.sequence import Sequence


class Task(Protocol):
    request: Request

    @property
    def sequences(self) -> list[Sequence]:
        """Those to run, in order."""

    def sampling(self, sequence: Sequence) -> Sampling:
        """The settings for a sequence's slot."""

    def advance(self, sequence: Sequence, readings: list[Reading]) -> None:
        """Take in the readings of a span. Extend the sequence, or mark it finished."""

    def update(self) -> Update | None:
        """What the request's sender should hear now, if anything."""
