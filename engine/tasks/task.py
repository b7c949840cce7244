"""What the step loop asks of a task, and what it lends to one."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ...sampler.params import Sampling
from ...sampler.reading import FAILURES, Reading
from ..grammar.guide import Guide
from ..request import Failure, Request, Update
from ..schedule.sequence import Sequence
from ..speculation.speculator import Speculator
from ..text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Toolkit:
    tokenizer: Tokenizer | None
    eos_ids: Collection[int]
    speculator: Speculator | None


class TaskFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def failure_of(reading: Reading, guide: Guide | None = None, guesses: int = 0) -> TaskFailed:
    """For a reading with no token, which came after that many guesses."""
    message, param = FAILURES[reading.token]
    if guide is not None and param is not None:
        message = guide.dead_end(guesses)
        param = guide.grammar.param
    return TaskFailed(Failure(message, param))


class Task(ABC):
    """Owns one request's sequences."""

    request: Request
    sequences: list[Sequence]  # those that it starts with, in order

    def sampling(self, sequence: Sequence) -> Sampling:
        """The settings for a sequence's slot."""
        return self.request.sampling

    def guide(self, sequence: Sequence) -> Guide | None:
        """Where the masks for a sequence's next draws come from."""
        return None

    @abstractmethod
    def advance(self, sequence: Sequence, readings: list[Reading]) -> Iterable[Sequence]:
        """Take in the readings of a span, and extend the sequence. May raise TaskFailed.

        Returns the sequences that it has started, paused, resumed or finished, in order.
        """

    @abstractmethod
    def update(self) -> Update | None:
        """What the request's sender should hear now, if anything."""
