"""Recompute records on one engine, many at a time, through the code that served them.

A reply is rebuilt from its request alone. The record's tokens only tell the engine what to guess.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from ...engine.engine import Engine
from ...engine.intake import Intake
from ...engine.request import Request, Update
from ...sampler.errors import RequestError
from ..api import select
from ..api.bodies import ChatBody, SelectBody
from ..api.chat import ChatFormat
from ..api.completions import TextFormat
from ..api.render import whole_reply
from ..record.format import Body, Record, RecordError, token_ids
from .compare import first_difference
from .verdict import Line, Outcome, Verdict

_OPEN_BYTES = 32 * 2**20  # of the lines under way; the next is read only below this

Render = Callable[[list[Update]], dict[str, Any]]


@dataclass(frozen=True)
class _Job:
    line: Line
    record: Record
    requests: list[Request]
    object_name: str
    render: Render
    results: list[Update] = field(default_factory=list)

    @property
    def sequences(self) -> int:
        return sum(request.sequences for request in self.requests)

    def verdict(self) -> Verdict:
        record = self.record
        results = self.results
        if failure := next((update.failure for update in results if update.failure), None):
            found: str | None = f"the request now fails: {failure.message}"
        else:
            envelope = {"object": self.object_name, "system_fingerprint": record.system_fingerprint}
            ids = token_ids(self.requests, results)
            found = first_difference(record, ids, envelope | self.render(results))
        if found is None:
            return self.line.verdict(Outcome.MATCH)
        if record.setup.mode == "unchecked":
            found += " (it was served with --no-deterministic, which promises nothing)"
        return self.line.verdict(Outcome.DIFFERENT, found)


def recompute(engine: Engine, records: Iterable[tuple[Line, Record]]) -> Iterator[Verdict]:
    """A verdict for each record, in their order."""
    batch = _Batch(engine)
    for line, record in records:
        batch.add(line, record)
        while batch.full:
            yield batch.next_verdict()
    while batch.waiting:
        yield batch.next_verdict()


class _Batch:
    def __init__(self, engine: Engine) -> None:
        self.waiting: deque[_Job | Verdict] = deque()
        self._engine = engine
        self._jobs: dict[int, _Job] = {}  # by the ids of their unfinished requests
        self._sequences = self._bytes = 0

    @property
    def full(self) -> bool:
        room = 2 * self._engine.intake.max_num_seqs  # so that a long record leaves few slots idle
        return max(self._sequences, len(self.waiting)) >= room or self._bytes >= _OPEN_BYTES

    def add(self, line: Line, record: Record) -> None:
        self.waiting.append(job := _job(self._engine, line, record))
        if isinstance(job, _Job):
            self._sequences += job.sequences
            self._bytes += line.size
            for request in job.requests:
                self._jobs[request.id] = job
                self._engine.add(request)

    def next_verdict(self) -> Verdict:
        if isinstance(job := self.waiting.popleft(), Verdict):
            return job
        while len(job.results) < len(job.requests):
            for update in self._engine.step():
                self._jobs.pop(update.request_id).results.append(update)
        self._sequences -= job.sequences
        self._bytes -= job.line.size
        return job.verdict()


def _job(engine: Engine, line: Line, record: Record) -> _Job | Verdict:
    """A verdict, if one can be reached without running the model."""
    try:
        body = record.body()
        for recorded in record.system_fingerprint, body.system_fingerprint:
            if recorded not in (None, engine.fingerprint):
                detail = f"recorded {recorded}, but here it is {engine.fingerprint}"
                return line.verdict(Outcome.FINGERPRINT, detail)
        requests, object_name, render = _prepare(engine.intake, body)
    except RecordError as error:
        return line.verdict(Outcome.UNREADABLE, str(error))
    except RequestError as error:
        return line.verdict(Outcome.NOT_RUN, f"the request is refused: {error}")
    claims = iter(record.drawn_token_ids)
    requests = [engine.intake.replay(request, next(claims, [])) for request in requests]
    return _Job(line, record, requests, object_name, render)


def _prepare(intake: Intake, body: Body) -> tuple[list[Request], str, Render]:
    if isinstance(body, SelectBody):
        return [intake.select_request(body)], select.OBJECT_NAME, select.whole_reply
    body = body.model_copy(update={"stream": False})
    format_ = ChatFormat(intake, body) if isinstance(body, ChatBody) else TextFormat(intake, body)
    return format_.requests, format_.object_name, partial(whole_reply, body, format_)
