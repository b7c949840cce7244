"""Hand a request to the engine, and free its work as soon as the client leaves."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from fastapi import Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Receive, Scope, Send

from ...engine.request import Request, Update
from ..api.bodies import Addressed
from .service import Service

T = TypeVar("T")


async def prepared(body: Addressed, service: Service, prepare: Callable[[], T]) -> T:
    """Refuse what can be refused cheaply, and only then `prepare`, which tokenises, on a thread."""
    service.check_address(body)
    service.bridge.check_room()
    return await run_in_threadpool(prepare)


class Pending(Response, ABC):
    """A response that waits on the engine."""

    def __init__(self, service: Service, requests: list[Request], arrived: float) -> None:
        super().__init__()
        self._bridge = service.bridge
        self._recorder = service.recorder
        self._requests = requests
        self._arrived = arrived

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with self._bridge.submit(self._requests, self._arrived) as updates:
            working = asyncio.create_task(self.answer(updates, send))
            leaving = asyncio.create_task(_hang_up(receive))
            try:
                done, _ = await asyncio.wait(
                    [working, leaving], return_when=asyncio.FIRST_COMPLETED
                )
            finally:
                working.cancel()
                leaving.cancel()
        if working in done and (response := working.result()) is not None:
            await response(scope, receive, send)

    @abstractmethod
    async def answer(self, updates: AsyncIterator[Update], send: Send) -> Response | None:
        """Return the response, or stream it and return None."""


async def _hang_up(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
