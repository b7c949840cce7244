"""The server's side of the engine: send requests in, and route each update to its reply.

Updates are queued without waiting for the client, so a slow reader stalls nobody.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace

from ...engine.request import Request, Update
from ..api.errors import ApiError, failed
from . import channel
from .metrics import Metrics, Stopwatch
from .process import Streams

Inbox = asyncio.Queue[Update | ApiError]

_DELIVERED = channel.frame(channel.Delivered())


@dataclass(frozen=True)
class _Open:
    request: Request
    inbox: Inbox
    stopwatch: Stopwatch


class Admission(ABC):
    """What the routes see of an engine, whether it is a process or a cluster's replicas."""

    def __init__(self, metrics: Metrics, capacity: int) -> None:
        self.capacity = capacity  # sequences that may run or wait before requests get a 429
        self.closed: str | None = None  # the reason, once no request is taken any more
        self._metrics = metrics
        self._open: dict[int, _Open] = {}
        self._sequences = 0

    def check_health(self) -> None:
        if self.closed is not None:
            raise ApiError(503, self.closed)

    def check_room(self) -> None:
        if self.closed is not None:
            raise ApiError(503, self.closed)
        if self._sequences >= self.capacity:
            self._metrics.refused.inc()
            message = "the queue is full; try again shortly"
            raise ApiError(429, message, code="queue_full", headers={"Retry-After": "1"})

    @contextmanager
    def submit(self, requests: list[Request], arrived: float) -> Iterator[AsyncIterator[Update]]:
        """Yields the requests' updates. Leaving the block aborts whatever is unfinished."""
        self.check_room()
        # A request that a front door sends to a replica comes alone, and already has its call.
        requests = [r if r.call is not None else replace(r, call=requests[0].id) for r in requests]
        inbox: Inbox = asyncio.Queue()
        for request in requests:
            self._open[request.id] = _Open(request, inbox, Stopwatch(arrived))
            self._sequences += request.sequences
        try:
            self._start(requests)
            yield _updates(inbox, [request.id for request in requests])
        finally:
            if unfinished := [request.id for request in requests if request.id in self._open]:
                for request_id in unfinished:
                    self._forget(request_id)
                self._abort(unfinished)

    def close(self, reason: str) -> None:
        """Fail every open request now, and any that come later."""
        self.closed = reason
        for inbox in {entry.inbox for entry in self._open.values()}:
            inbox.put_nowait(ApiError(503, reason))

    @abstractmethod
    def _start(self, requests: list[Request]) -> None:
        """Have each request's updates passed to `_deliver`."""

    @abstractmethod
    def _abort(self, request_ids: list[int]) -> None: ...

    def _deliver(self, update: Update) -> None:
        self._open[update.request_id].inbox.put_nowait(update)
        if update.last:
            self._forget(update.request_id)

    def _forget(self, request_id: int) -> None:
        self._sequences -= self._open.pop(request_id).request.sequences


class Bridge(Admission):
    """To an engine's process on this machine."""

    def __init__(self, streams: Streams, metrics: Metrics, capacity: int) -> None:
        super().__init__(metrics, capacity)
        self._reader, self._writer = streams

    async def relay(self) -> None:
        """Route the engine's reports. Returns only if its process has died."""
        with suppress(EOFError, OSError):
            while True:
                self._route(report := await channel.receive(self._reader))
                if report.updates:
                    await asyncio.sleep(0)  # the replies that were woken run first
                    if not self._writer.is_closing():
                        self._writer.write(_DELIVERED)

    def _start(self, requests: list[Request]) -> None:
        self._writer.write(channel.frame(channel.Submit(requests)))

    def _abort(self, request_ids: list[int]) -> None:
        self._metrics.aborted.inc(len(request_ids))
        if not self._writer.is_closing():
            self._writer.write(channel.frame(channel.Abort(request_ids)))

    def _route(self, report: channel.Report) -> None:
        metrics = self._metrics
        metrics.step(report.stats)
        for request_id, cached in report.milestones.scheduled.items():
            if entry := self._open.get(request_id):
                metrics.scheduled(entry.stopwatch, len(entry.request.prompt), cached)
        for request_id in report.milestones.first_token:
            if entry := self._open.get(request_id):
                metrics.first_token(entry.stopwatch)
        for update in report.updates:
            if entry := self._open.get(update.request_id):
                sampling = entry.request.sampling
                metrics.update(entry.stopwatch, update, sampling.best_of or sampling.n)
                self._deliver(update)


async def _updates(inbox: Inbox, request_ids: list[int]) -> AsyncIterator[Update]:
    unfinished = len(request_ids)
    while unfinished:
        update = await inbox.get()
        if isinstance(update, ApiError):
            raise update
        if (failure := update.failure) is not None:
            if len(request_ids) > 1:
                place = request_ids.index(update.request_id)
                failure = replace(failure, message=f"{failure.message} (prompt {place})")
            raise failed(failure)
        unfinished -= update.last
        yield update
