"""Send a reply, whole or as a stream. With a recorder, no reply ends before it is recorded."""

import json
import time
from collections.abc import AsyncIterator, Callable

from fastapi import Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Send

from ...engine.request import Update
from ..api.bodies import GenerationBody, StreamOptions
from ..api.errors import ApiError
from ..api.render import Format, Renderer, joined, whole_reply
from ..api.replies import UsageShape
from .pending import Pending, prepared
from .service import Service

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


async def reply_to(
    body: GenerationBody, service: Service, prepare: Callable[[], Format]
) -> Response:
    arrived = time.monotonic()
    return Reply(service, body, await prepared(body, service, prepare), arrived)


class Reply(Pending):
    def __init__(
        self, service: Service, body: GenerationBody, format_: Format, arrived: float
    ) -> None:
        super().__init__(service, format_.requests, arrived)
        self._body = body
        self._format = format_
        self._options = body.stream_options or StreamOptions()
        name = format_.chunk_name if body.stream else format_.object_name
        self._envelope = service.envelope(format_.id_prefix, name)

    async def answer(self, updates: AsyncIterator[Update], send: Send) -> Response | None:
        if self._body.stream:
            await self._stream(self._recorded(updates) if self._recorder else updates, send)
            return None
        results = [update async for update in updates]
        content = await run_in_threadpool(lambda: _encode(self._whole(results)))  # may take long
        return Response(content, media_type="application/json")

    def _whole(self, results: list[Update]) -> dict[str, object]:
        """The unstreamed reply, recorded. It blocks, so it runs on a thread."""
        envelope = {**self._envelope, "object": self._format.object_name}
        reply = envelope | whole_reply(self._body, self._format, results)
        if self._recorder:
            self._recorder.keep(self._body, self._requests, results, reply)
        return reply

    async def _recorded(self, updates: AsyncIterator[Update]) -> AsyncIterator[Update]:
        """Hold back the update with the last finish reason: a client may read no further."""
        seen = []
        unfinished = len(self._requests)
        async for update in updates:
            seen.append(update)
            unfinished -= update.last
            if not unfinished:
                await run_in_threadpool(lambda: self._whole(joined(seen)))
            yield update

    async def _stream(self, updates: AsyncIterator[Update], send: Send) -> None:
        renderer = Renderer(self._body, self._format, stream=True)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for update in updates:
                if update.prompt_logprobs is None:
                    events = self._events(renderer, update)
                else:
                    events = await run_in_threadpool(self._events, renderer, update)
                await send({"type": "http.response.body", "body": events, "more_body": True})
            ending = b""
            if self._options.include_usage:
                ending = _event({**self._envelope, "choices": [], "usage": renderer.usage()})
        except ApiError as error:  # the status has gone out, so the error is an event
            ending = _event(error.reply)
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})

    def _events(self, renderer: Renderer, update: Update) -> bytes:
        choices = renderer.choices(update)
        options = self._options
        usage: dict[str, UsageShape | None] = {}
        if options.include_usage or options.continuous_usage_stats:
            usage["usage"] = renderer.usage() if options.continuous_usage_stats else None
        return b"".join(_event({**self._envelope, "choices": [one], **usage}) for one in choices)


def _event(data: object) -> bytes:
    return f"data: {_encode(data)}\n\n".encode()
