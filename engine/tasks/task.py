"""What the step loop asks of a task, and what it lends to one."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass

from ...sampler.grammar.matcher import Grammars
from ...sampler.params import Sampling
from ...sampler.reading import FAILURES, Reading
from ...sampler.sampler import Vocabulary
from ..grammar.course import Course
from ..grammar.guide import Ban, Guide
from ..request import Failure, Request, Update
from ..schedule.sequence import Round, Sequence
from ..speculation.speculator import Speculator
from ..text.tokenizer import Tokenizer
from .choice import Choice


@dataclass(frozen=True)
class Toolkit:
    tokenizer: Tokenizer | None
    vocabulary: Vocabulary
    grammars: Grammars | None
    speculator: Speculator | None
    has_states: bool  # the model has recurrent layers

    def choice(self, request: Request, seed: int | None) -> Choice:
        course = Course.start(request, self.tokenizer, self.vocabulary, self.grammars)
        return Choice(request, seed, self.tokenizer, self.vocabulary.eos_ids, course)


class TaskFailed(Exception):
    def __init__(self, failure: Failure) -> None:
        self.failure = failure


def failure_of(reading: Reading, course: Course | None = None) -> TaskFailed:
    """For a reading with no token."""
    message, param = FAILURES[reading.token]
    if course is not None and param is not None:
        message, param = course.dead_end() or (message, param)
    return TaskFailed(Failure(message, param))


class Task(ABC):
    """Owns one request's sequences."""

    request: Request
    sequences: list[Sequence]  # those that it starts with, in order
    round: Round | None = None  # which the device may decide, from the draws under way

    @property
    def cached_tokens(self) -> int:
        return self.sequences[0].progress.cached or 0

    def sampling(self, sequence: Sequence) -> Sampling:
        """The settings for a sequence's slot."""
        return self.request.sampling

    def rule(self, sequence: Sequence) -> Guide | Ban | None:
        """Where the masks for a sequence's next draws come from."""
        return None

    @abstractmethod
    def advance(self, sequence: Sequence, readings: list[Reading]) -> Iterable[Sequence]:
        """Take in the readings of a span, and extend the sequence. May raise TaskFailed.

        Returns the sequences that it has started, paused, resumed or finished, in order. With
        none, only a request that streams is asked for an `update`.
        """

    @abstractmethod
    def update(self) -> Update | None:
        """What the request's sender should hear now, if anything."""
