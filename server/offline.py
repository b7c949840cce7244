"""Run a stream of jobs on an engine in this process: many at a time, and answered in order.

Jobs are taken only as the engine has room for them, so memory does not grow with their number.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ..engine.engine import Engine
from ..engine.request import Request, Update

T = TypeVar("T")

_OPEN_BYTES = 32 * 2**20  # of the jobs under way; the next is taken only below this


@dataclass(frozen=True)
class Job(Generic[T]):
    requests: list[Request]  # unstreamed; none, if the answer is already known
    size: int  # bytes of input that it holds
    answer: Callable[[list[Update]], T]  # from an update for each request, which may be a failure
    results: list[Update] = field(default_factory=list)

    @property
    def sequences(self) -> int:
        return sum(request.sequences for request in self.requests)


def answers(engine: Engine, jobs: Iterable[Job[T]]) -> Iterator[T]:
    window = _Window[T](engine)
    for job in jobs:
        window.add(job)
        while window.full:
            yield window.next_answer()
    while window.waiting:
        yield window.next_answer()


class _Window(Generic[T]):
    def __init__(self, engine: Engine) -> None:
        self.waiting: deque[Job[T]] = deque()
        self._engine = engine
        self._jobs: dict[int, Job[T]] = {}  # by the ids of their unfinished requests
        self._sequences = 0
        self._bytes = 0

    @property
    def full(self) -> bool:
        room = 2 * self._engine.intake.max_num_seqs  # so that a long job leaves few slots idle
        return max(self._sequences, len(self.waiting)) >= room or self._bytes >= _OPEN_BYTES

    def add(self, job: Job[T]) -> None:
        self.waiting.append(job)
        self._sequences += job.sequences
        self._bytes += job.size
        for request in job.requests:
            self._jobs[request.id] = job
            self._engine.add(request)

    def next_answer(self) -> T:
        job = self.waiting.popleft()
        while len(job.results) < len(job.requests):
            for update in self._engine.step():
                self._jobs.pop(update.request_id).results.append(update)
        self._sequences -= job.sequences
        self._bytes -= job.size
        return job.answer(job.results)
