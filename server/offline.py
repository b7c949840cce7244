"""Run a stream of jobs on an engine in this process: many at a time, and answered in order.

Jobs are taken only as the engine has room for them, and only so many finished ones wait behind a
long one. So memory does not grow with their number.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from ..engine.engine import Engine
from ..engine.request import Request, Update

T = TypeVar("T")

# The next job is taken only while those that are unanswered are below each of these.
_OPEN_JOBS = 32  # for each of the engine's slots
_OPEN_BYTES = 32 * 2**20  # of input
_OPEN_VALUES = 2**22  # tokens and logprobs in their results


@dataclass(frozen=True)
class Job(Generic[T]):
    requests: list[Request]  # unstreamed; none, if the answer is already known
    size: int  # bytes of input that it holds
    answer: Callable[[list[Update]], T]  # from an update for each request, which may be a failure
    results: list[Update] = field(default_factory=list)

    @property
    def finished(self) -> bool:
        return len(self.results) == len(self.requests)


def answers(engine: Engine, jobs: Iterable[Job[T]]) -> Iterator[T]:
    window = _Window[T](engine)
    for job in jobs:
        window.add(job)
        while window.full:
            yield from window.advance()
    while window.waiting:
        yield from window.advance()


class _Window(Generic[T]):
    def __init__(self, engine: Engine) -> None:
        self.waiting: deque[Job[T]] = deque()
        self._engine = engine
        self._running: dict[int, tuple[Job[T], Request]] = {}  # by the request's id
        self._sequences = 0  # of those requests
        self._bytes = 0
        self._values = 0

    @property
    def full(self) -> bool:
        slots = self._engine.intake.max_num_seqs
        return (
            self._sequences >= 2 * slots  # so that a slot which comes free finds one in the queue
            or len(self.waiting) >= _OPEN_JOBS * slots
            or self._bytes >= _OPEN_BYTES
            or self._values >= _OPEN_VALUES
        )

    def add(self, job: Job[T]) -> None:
        self.waiting.append(job)
        self._bytes += job.size
        for request in job.requests:
            self._running[request.id] = job, request
            self._sequences += request.sequences
            self._engine.add(request)

    def advance(self) -> Iterator[T]:
        """Take a step if the first job needs one, and give the answers that are next in order."""
        if not self.waiting[0].finished:
            for update in self._engine.step():
                job, request = self._running.pop(update.request_id)
                job.results.append(update)
                self._sequences -= request.sequences
                self._values += _values(update)
        while self.waiting and self.waiting[0].finished:
            job = self.waiting.popleft()
            self._bytes -= job.size
            self._values -= sum(map(_values, job.results))
            yield job.answer(job.results)


def _values(update: Update) -> int:
    """Roughly how many numbers it holds."""
    count = sum(len(output.token_ids) for output in update.outputs)
    count += sum(len(output.routed_experts_npy or b"") // 32 for output in update.outputs)
    tops = [output.top_logprobs for output in update.outputs if output.top_logprobs]
    count += sum(len(rows) * len(rows[-1]) for rows in tops)
    if scores := update.prompt_logprobs:
        count += len(scores.top_logprobs) * (1 + len(scores.top_logprobs[-1] or ()))
    return count
