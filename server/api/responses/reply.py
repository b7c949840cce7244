"""The reply, whole and as events. Items' ids come from the seed and the prompt, so they repeat."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ....engine.intake import Intake
from ....engine.request import Update
from ....engine.text.parsers.events import CallStart, Reasoning
from ..endpoint import Endpoint, Event, Stamp, Stream
from ..errors import ApiError
from ..replies import ResponsesReply
from ..turns import Block, Blocks, Change, in_own_words
from .body import ResponsesBody
from .items import packed
from .tools import CUSTOM_ARGUMENT, CustomTool, HostedTool, offered

_OWN_WORDS = {
    "messages": "input",
    "max_tokens": "max_output_tokens",
    "response_format": "text",
    "reasoning_effort": "reasoning",
}
# For each type of item: its ids' prefix, its events' stem, and the field that its deltas join into.
_KINDS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}


class ResponsesExchange:
    def __init__(self, intake: Intake, body: ResponsesBody) -> None:
        self.body = body
        with in_own_words(_OWN_WORDS):
            format_ = body.text.format.response_format()
            sampling = body.sampling(max_tokens=body.max_output_tokens, response_format=format_)
            self._turn = intake.turn(body.chat(), sampling, body.stream, split=True)
        self.requests = [self._turn.request]
        self._tools = {each.flat_name: each for each in offered(body.tools)}
        self._origin = hashlib.sha256(repr((sampling.seed, self._turn.request.prompt)).encode())
        self._settings = _settings(body, sampling.temperature, sampling.top_p)

    def whole(self, stamp: Stamp, results: list[Update]) -> Mapping[str, Any]:
        blocks = Blocks(self._turn, never_empty=True)
        blocks.read(results)
        return self.finished(stamp, blocks)

    def stream(self, stamp: Stamp) -> Stream | None:
        return (
            _Events(self, stamp, Blocks(self._turn, never_empty=True)) if self.body.stream else None
        )

    def begun(self, stamp: Stamp) -> dict[str, Any]:
        return {
            "id": f"resp_{stamp.serial}",
            "object": "response",
            "created_at": stamp.created,
            "model": stamp.model,
            "system_fingerprint": stamp.fingerprint,
            "seed": self._turn.request.sampling.seed,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **self._settings,
        }

    def finished(self, stamp: Stamp, blocks: Blocks) -> dict[str, Any]:
        cut = blocks.parser.finish_reason == "length"
        usage = blocks.usage
        return self.begun(stamp) | {
            "status": "incomplete" if cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": list(map(self.item, blocks.all)),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "output_tokens": usage.completion_tokens,
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens_details": {"reasoning_tokens": blocks.parser.reasoning_tokens},
            },
        }

    def item(self, block: Block) -> dict[str, Any]:
        fields = self._fields(block)
        serial = f"{self._origin.hexdigest()[:28]}{block.index:04x}"
        return {"id": f"{_KINDS[fields['type']][0]}_{serial}", **fields, "status": block.state}

    def _fields(self, block: Block) -> dict[str, Any]:
        if isinstance(block.opener, CallStart):
            return self._call(block.opener, block)
        text = block.text
        if not isinstance(block.opener, Reasoning):
            part = {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
            return {"type": "message", "role": "assistant", "content": [part]}
        content = [{"type": "reasoning_text", "text": text}]
        fields: dict[str, Any] = {"type": "reasoning", "summary": [], "content": content}
        if text and "reasoning.encrypted_content" in self.body.include:
            fields["encrypted_content"] = packed(text)
        return fields

    def _call(self, call: CallStart, block: Block) -> dict[str, Any]:
        called = self._tools[call.name]
        names = {"call_id": call.id, "name": called.tool.name}
        if called.namespace is not None:
            names["namespace"] = called.namespace
        if isinstance(called.tool, CustomTool):
            text = block.arguments.get(CUSTOM_ARGUMENT, "")
            return {"type": "custom_tool_call", **names, "input": text}
        return {"type": "function_call", **names, "arguments": block.text}


def _settings(body: ResponsesBody, temperature: float, top_p: float) -> dict[str, Any]:
    """What a response repeats of its request."""
    choice = body.tool_choice
    served = [tool for tool in body.tools if not isinstance(tool, HostedTool)]
    return {
        "instructions": body.instructions,
        "tools": [tool.model_dump(exclude_none=True) for tool in served],
        "tool_choice": choice if isinstance(choice, str) else choice.model_dump(exclude_none=True),
        "parallel_tool_calls": body.parallel_tool_calls,
        "reasoning": {"effort": body.reasoning.effort, "summary": None},
        "text": body.text.model_dump(exclude_none=True),
        "max_output_tokens": body.max_output_tokens,
        "temperature": temperature,
        "top_p": top_p,
        "store": False,
    }


class _Events:
    def __init__(self, exchange: ResponsesExchange, stamp: Stamp, blocks: Blocks) -> None:
        self._exchange = exchange
        self._stamp = stamp
        self._blocks = blocks
        self._numbers = itertools.count()
        self._kind = ""  # of the open item
        self._place: dict[str, Any] = {}  # how events point to it

    def opening(self) -> Iterable[Event]:
        response = self._exchange.begun(self._stamp)
        return [self._event(name, response=response) for name in ("created", "in_progress")]

    def events(self, update: Update) -> Iterator[Event]:
        for change in self._blocks.changes(update):
            yield from self._changed(change)

    def closing(self) -> Iterable[Event]:
        response = self._exchange.finished(self._stamp, self._blocks)
        return [self._event(response["status"], response=response)]

    def failure(self, error: ApiError) -> Iterable[Event]:
        reason = error.reply["error"]
        code = reason["code"] or ("server_error" if error.status_code >= 500 else "invalid_prompt")
        failed = {"status": "failed", "error": {"code": code, "message": reason["message"]}}
        return [self._event("failed", response=self._exchange.begun(self._stamp) | failed)]

    def _changed(self, change: Change) -> Iterator[Event]:
        block = change.block
        if change.kind == "opened":
            yield from self._opened(block.index, self._exchange.item(block))
        elif change.kind == "closed":
            yield from self._closed(block.index, self._exchange.item(block))
        elif self._kind != "custom_tool_call":  # whose text is still inside JSON
            yield self._progress("delta", delta=block.pieces[-1])

    def _opened(self, index: int, item: dict[str, Any]) -> Iterator[Event]:
        self._kind = item["type"]
        self._place = {"item_id": item["id"], "output_index": index}
        if "content" not in item:
            yield self._event("output_item.added", output_index=index, item=item)
            return
        self._place["content_index"] = 0
        yield self._event("output_item.added", output_index=index, item=item | {"content": []})
        yield self._event("content_part.added", **self._place, part=item["content"][0])

    def _closed(self, index: int, item: dict[str, Any]) -> Iterator[Event]:
        field = _KINDS[self._kind][2]
        [holder] = item.get("content", [item])
        if self._kind == "custom_tool_call":
            yield self._progress("delta", delta=holder[field])
        yield self._progress("done", **{field: holder[field]})
        if holder is not item:
            yield self._event("content_part.done", **self._place, part=holder)
        yield self._event("output_item.done", output_index=index, item=item)

    def _progress(self, step: str, **fields: Any) -> Event:
        if self._kind == "message":
            fields["logprobs"] = []
        return self._event(f"{_KINDS[self._kind][1]}.{step}", **self._place, **fields)

    def _event(self, name: str, **fields: Any) -> Event:
        name = f"response.{name}"
        return Event({"type": name, "sequence_number": next(self._numbers), **fields}, name)


ENDPOINT = Endpoint(
    path="/v1/responses",
    name="create_response",
    description="Answer a conversation, which each request brings whole: no response is kept.",
    reply=ResponsesReply,
    body=ResponsesBody,
    prepare=ResponsesExchange,
    unpromised=("id", "created_at", "model", "usage.input_tokens_details"),
)
