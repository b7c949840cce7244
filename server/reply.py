"""Send a reply, whole or as a stream."""

import json
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Protocol

from fastapi import Response
from starlette.concurrency import run_in_threadpool
from starlette.types import Send

from ..engine.request import Completion, PromptLogprobs, Request, Update, Usage
from .bodies import GenerationBody, StreamOptions
from .errors import ApiError
from .pending import Pending, prepared
from .service import Service
from .shapes import Choice, UsageShape, usage_shape

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the chunks back
]
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


class Format(Protocol):
    """What differs between completions and chat."""

    id_prefix: str
    object_name: str
    requests: list[Request]

    def choices(
        self,
        base: Choice,
        output: Completion,
        prompt: int,
        scores: PromptLogprobs | None,
        first: bool,
    ) -> Sequence[Choice]:
        """An output in this route's shape: one choice, or in a stream one for each chunk.

        `prompt` is its prompt's place in the request. `first` marks a choice's first output.
        """


async def reply_to(
    body: GenerationBody, service: Service, prepare: Callable[[], Format]
) -> Response:
    arrived = time.monotonic()
    return Reply(service, body, await prepared(body, service, prepare), arrived)


class Reply(Pending):
    def __init__(
        self, service: Service, body: GenerationBody, format_: Format, arrived: float
    ) -> None:
        super().__init__(service, requests := format_.requests, arrived)
        self._body = body
        self._format = format_
        self._options = body.stream_options or StreamOptions()
        self._places = {request.id: place for place, request in enumerate(requests)}
        self._envelope = service.envelope(format_.id_prefix, format_.object_name)
        self._scores: dict[int, PromptLogprobs] = {}  # by the prompt's place
        self._begun: set[int] = set()  # choices, by index
        self._prompt_tokens = sum(len(request.prompt) for request in requests)
        self._completion_tokens = self._cached_tokens = 0

    async def answer(self, updates: AsyncIterator[Update], send: Send) -> Response | None:
        return await (self._stream(updates, send) if self._body.stream else self._whole(updates))

    async def _whole(self, updates: AsyncIterator[Update]) -> Response:
        finished = [update async for update in updates]

        def render() -> Response:
            choices = [choice for update in finished for choice in self._choices(update)]
            choices.sort(key=lambda choice: choice["index"])
            self._completion_tokens = sum(u.usage.completion_tokens for u in finished if u.usage)
            reply = {**self._envelope, "choices": choices, "usage": self._usage()}
            return Response(_encode(reply), media_type="application/json")

        return await run_in_threadpool(render)  # a long echo takes a while

    async def _stream(self, updates: AsyncIterator[Update], send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for update in updates:
                if update.prompt_logprobs is None:
                    events = self._events(update)
                else:
                    events = await run_in_threadpool(self._events, update)
                await send({"type": "http.response.body", "body": events, "more_body": True})
            ending = b""
            if self._options.include_usage:
                ending = _event({**self._envelope, "choices": [], "usage": self._usage()})
        except ApiError as error:  # the status has gone out, so the error is an event
            ending = _event(error.reply)
        await send({"type": "http.response.body", "body": ending + b"data: [DONE]\n\n"})

    def _events(self, update: Update) -> bytes:
        choices, options = self._choices(update), self._options
        self._completion_tokens += sum(len(output.token_ids) for output in update.outputs)
        usage: dict[str, UsageShape | None] = {}
        if options.include_usage or options.continuous_usage_stats:
            usage["usage"] = self._usage() if options.continuous_usage_stats else None
        return b"".join(_event({**self._envelope, "choices": [one], **usage}) for one in choices)

    def _choices(self, update: Update) -> list[Choice]:
        place, choices = self._places[update.request_id], list[Choice]()
        if update.prompt_logprobs is not None:
            self._scores[place] = update.prompt_logprobs
        if update.usage is not None:
            self._cached_tokens += update.usage.cached_tokens
        for output in update.outputs:
            index = place * self._body.n + output.index
            first = index not in self._begun
            self._begun.add(index)
            base = Choice(index=index, finish_reason=output.finish_reason, seed=output.seed)
            if self._body.return_token_ids:
                base["token_ids"] = output.token_ids
                if first:
                    base["prompt_token_ids"] = self._requests[place].prompt
            choices += self._format.choices(base, output, place, self._scores.get(place), first)
        return choices

    def _usage(self) -> UsageShape:
        return usage_shape(Usage(self._prompt_tokens, self._completion_tokens, self._cached_tokens))


def _event(data: object) -> bytes:
    return f"data: {_encode(data)}\n\n".encode()
