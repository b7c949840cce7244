"""Receiving a request's body: unpacked, and bounded in size, in time and in the memory of all.

The body is passed on piece by piece, so a refusal is raised in the route that reads it.
"""

import asyncio
import time
import zlib
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from starlette.datastructures import Headers
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ..api.errors import ApiError
from ..api.limits import MAX_BODY_BYTES
from .errors import error_response

MAX_PAUSE_SECONDS = 30.0
MAX_BODY_SECONDS = 300.0
MAX_ARRIVING_BYTES = 8 * MAX_BODY_BYTES  # of all unfinished bodies, unpacked
_SMALL_BYTES = 2**16  # a body of this size is taken even past that bound
_PIECE_BYTES = 2**18  # that are unpacked at a time


class LimitSize:
    """Starlette's limit, whose own 413 is plain text."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = RequestBodyLimitMiddleware(app, MAX_BODY_BYTES)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        replaced = False

        async def in_our_shape(message: Message) -> None:
            nonlocal replaced
            if message.get("status") == 413:
                replaced = True
                problem = f"the body is larger than the limit of {MAX_BODY_BYTES} bytes"
                await error_response(ApiError(413, problem), scope)(scope, receive, send)
            elif not replaced:
                await send(message)

        await self._app(scope, receive, in_our_shape)


class ReceiveBody:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._arriving = 0  # bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        async with aclosing(self._messages(scope, receive)) as messages:

            async def guarded() -> Message:
                # After the body, a reply waits here for its client to leave.
                return await anext(messages, None) or await receive()

            return await self._app(scope, guarded, send)

    async def _messages(self, scope: Scope, receive: Receive) -> AsyncGenerator[Message, None]:
        gunzip = _Gunzip() if _is_gzip(Headers(scope=scope)) else None
        deadline = time.monotonic() + MAX_BODY_SECONDS
        held = 0
        try:
            while (message := await _in_time(receive, deadline))["type"] == "http.request":
                data = message.get("body", b"")
                for piece in gunzip.unpack(data) if gunzip else [data]:
                    held += len(piece)
                    self._arriving += len(piece)
                    self._check_room(held)
                    yield {"type": "http.request", "body": piece, "more_body": True}
                if not message.get("more_body"):
                    if gunzip:
                        gunzip.check_whole()
                    message = {"type": "http.request"}
                    break
        finally:
            self._arriving -= held
        yield message

    def _check_room(self, held: int) -> None:
        if self._arriving > MAX_ARRIVING_BYTES and held > _SMALL_BYTES:
            problem = "too many large bodies are arriving at once; try again shortly"
            raise ApiError(429, problem, code="server_busy", headers={"Retry-After": "1"})


async def _in_time(receive: Receive, deadline: float) -> Message:
    try:
        async with asyncio.timeout(min(MAX_PAUSE_SECONDS, deadline - time.monotonic())):
            return await receive()
    except TimeoutError:
        problem = (
            f"the body must arrive within {MAX_BODY_SECONDS:g} s, "
            f"with no pause of {MAX_PAUSE_SECONDS:g} s"
        )
        raise ApiError(408, problem, headers={"Connection": "close"}) from None


def _is_gzip(headers: Headers) -> bool:
    encoding = ", ".join(headers.getlist("content-encoding")).lower()
    if encoding not in ("", "identity", "gzip", "x-gzip"):
        problem = f"Content-Encoding {encoding!r} is not supported; use gzip or none"
        raise ApiError(415, problem, headers={"Accept-Encoding": "gzip"})
    return "gzip" in encoding


class _Gunzip:
    """In pieces, since a few bytes can unpack to a thousand times as many."""

    def __init__(self) -> None:
        self._stream = zlib.decompressobj(16 + zlib.MAX_WBITS)

    def unpack(self, data: bytes) -> Iterator[bytes]:
        try:
            while piece := self._stream.decompress(data, _PIECE_BYTES):
                data = b"" if self._stream.eof else self._stream.unconsumed_tail
                yield piece
        except zlib.error as error:
            raise ApiError(400, f"the body is not valid gzip: {error}") from None
        if self._stream.unused_data:
            raise ApiError(400, "the body goes on after the end of its gzip data")

    def check_whole(self) -> None:
        if not self._stream.eof:
            raise ApiError(400, "the body is not valid gzip: it is cut short")
