"""`POST /v1/chat/completions`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, assert_never, cast

from ...engine.intake import Intake, echo_in_chat
from ...engine.request import Completion, Update
from ...engine.text.parsers.events import Arguments, CallStart, Event, Reasoning, Text
from ...engine.text.parsers.parser import Parser
from ...engine.text.turn import Turn
from .bodies import ChatBody
from .endpoint import Endpoint, Stamp
from .logprobs import finite
from .pieces import spread
from .render import ChoicesExchange, Part, row_weight
from .replies import (
    ChatChoice,
    ChatLogprob,
    ChatLogprobs,
    ChatMessage,
    ChatReply,
    Choice,
    ToolCallShape,
    TopLogprob,
)
from .turns import in_own_words


def _turn(intake: Intake, body: ChatBody) -> Turn:
    [sampling] = body.per_prompt(1)
    sampling = replace(
        sampling,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        max_tokens=body.max_completion_tokens or sampling.max_tokens,
    )
    sent = "max_completion_tokens" if body.max_completion_tokens else "max_tokens"
    with in_own_words({"max_tokens": sent}):
        return intake.turn(body, sampling, body.stream)


class ChatExchange(ChoicesExchange):
    id_prefix = "chatcmpl"
    object_name = "chat.completion"
    chunk_name = "chat.completion.chunk"

    def __init__(self, intake: Intake, body: ChatBody) -> None:
        self._turn = _turn(intake, body)
        self._parsers: dict[int, Parser] = defaultdict(self._turn.parser)  # the stream's, by choice
        self._echo = echo_in_chat(body) if body.echoes else ""
        super().__init__(intake, body, [self._turn.request])

    def whole(self, stamp: Stamp, results: list[Update]) -> Mapping[str, Any]:
        reply = super().whole(stamp, results)
        rows = self.prompt_rows(self.requests[0], results[0].prompt_logprobs)
        return reply if rows is None else {**reply, "prompt_logprobs": rows}

    def heading(self) -> Mapping[str, Any]:
        """Where vLLM's clients look for the prompt's ids."""
        return {"prompt_token_ids": self.requests[0].prompt} if self.returns_ids else {}

    def choice(self, part: Part) -> ChatChoice:
        parser = self._turn.parser()
        parser.feed(part.output)
        text = self._echo + parser.text
        message = ChatMessage(role="assistant", content=text, refusal=None)
        if parser.reasoning:
            message["reasoning"] = parser.reasoning
        if calls := parser.tool_calls:
            message["content"] = text or None
            message["tool_calls"] = [_call(call.id, call.name, call.arguments) for call in calls]
        return cast(ChatChoice, {**self._fields(part, parser), "message": message})

    def chunks(self, part: Part) -> Iterator[tuple[Choice, int]]:
        """A chunk for each event. The last also carries the tokens that led to them."""
        output = part.output
        parser = self._parsers[output.index]
        split = self._turn.split
        deltas = list(map(_delta, parser.feed(output)))
        if parser.finish_reason and not (parser.text or parser.tool_calls):
            deltas.append({"content": ""})  # as in the whole reply
        *earlier, last = deltas or [{} if split else {"content": ""}]
        if part.first:
            # The role gets a chunk of its own, as from OpenAI; their SDK's accumulator expects it.
            role = ChatMessage(role="assistant", content=None if split else "", refusal=None)
            earlier[:0] = [role, {"content": self._echo}] if self._echo else [role]
        bare = {"index": output.index, "finish_reason": None, "seed": output.seed, "logprobs": None}
        for delta in earlier:
            yield cast(ChatChoice, {**bare, "delta": delta}), 0
        yield cast(ChatChoice, {**self._fields(part, parser), "delta": last}), len(output.token_ids)

    def _fields(self, part: Part, parser: Parser) -> dict[str, Any]:
        logprobs = self._logprobs(part.output)
        return {**part.base, "finish_reason": parser.finish_reason, "logprobs": logprobs}

    def _logprobs(self, output: Completion) -> ChatLogprobs | None:
        if output.token_logprobs is None or output.top_logprobs is None:
            return None
        rows = map(self._row, output.token_ids, output.token_logprobs, output.top_logprobs)
        content = spread(rows, len(output.token_ids), row_weight(self.requests[0]))
        return {"content": content, "refusal": None}

    def _row(self, token: int, logprob: float, top: dict[int, float]) -> ChatLogprob:
        tops = [self._entry(*item) for item in top.items()]
        return {**self._entry(token, logprob), "top_logprobs": tops}

    def _entry(self, token: int, logprob: float) -> TopLogprob:
        piece = list(self.speller.piece(token)) or None
        return {"token": self.speller.spell(token), "logprob": finite(logprob), "bytes": piece}


def _call(id_: str, name: str, arguments: str) -> ToolCallShape:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def _delta(event: Event) -> ChatMessage:
    match event:
        case Reasoning(text):
            return {"reasoning": text}
        case Text(text):
            return {"content": text}
        case CallStart(index, id_, name):
            return {"tool_calls": [{"index": index, **_call(id_, name, "")}]}
        case Arguments(index, text):  # and nothing else, since clients join repeated strings
            return {"tool_calls": [{"index": index, "function": {"arguments": text}}]}
    assert_never(event)


ENDPOINT = Endpoint(
    path="/v1/chat/completions",
    name="create_chat_completion",
    description="Answer a conversation. With `stream`, the reply is server-sent events.",
    reply=ChatReply,
    body=ChatBody,
    prepare=ChatExchange,
)
