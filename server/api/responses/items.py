"""The items of a request's `input`. Each adds itself to a chat's history."""

import base64
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from ....sampler.fields import Text
from ..turns import History, Lenient, TextPart, kind_of, only, or_text
from .tools import CUSTOM_ARGUMENT, Named

_PACKED = "isotoken:"

_TEXTS = "input_text", "output_text", "reasoning_text", "summary_text", "text"
Parts = Annotated[
    list[Annotated[TextPart, only(*_TEXTS)]], Field(fail_fast=True), or_text("input_text")
]


def packed(reasoning: str) -> str:
    """For `encrypted_content`, which is all that some clients send back. It hides nothing."""
    return _PACKED + base64.b64encode(reasoning.encode()).decode()


def _unpacked(content: str) -> str:
    """Empty if another server made it."""
    if content.startswith(_PACKED):
        with suppress(ValueError):
            return base64.b64decode(content.removeprefix(_PACKED)).decode()
    return ""


def _joined(parts: list[TextPart]) -> str:
    return "\n".join(part.text for part in parts)


class Message(Lenient):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts

    def add_to(self, history: History, place: str) -> None:
        history.say(self.role, [part.text for part in self.content])


class Reasoning(Lenient):
    type: Literal["reasoning"]
    content: Parts = Field(default=[])
    summary: Parts = Field(default=[])
    encrypted_content: str = ""

    def add_to(self, history: History, place: str) -> None:
        whole = _joined(self.content) or _unpacked(self.encrypted_content)
        history.think(whole or _joined(self.summary))


class FunctionCall(Named):
    type: Literal["function_call"]
    call_id: Text
    arguments: Text

    def add_to(self, history: History, place: str) -> None:
        history.call(self.call_id, self.flat_name, self.arguments)


class CustomCall(Named):
    type: Literal["custom_tool_call"]
    call_id: Text
    input: Text

    def add_to(self, history: History, place: str) -> None:
        history.call(self.call_id, self.flat_name, {CUSTOM_ARGUMENT: self.input})


class Output(Lenient):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: Text
    output: Parts

    def add_to(self, history: History, place: str) -> None:
        history.result(self.call_id, _joined(self.output), f"{place}.call_id")


def _kind(item: Any) -> str:
    kind = kind_of(item, "message")
    return "(output)" if str(kind).endswith("_output") else f"({kind})"


_CALLS = "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"
Item = Annotated[
    Annotated[Message, Tag("(message)")]
    | Annotated[Reasoning, Tag("(reasoning)")]
    | Annotated[FunctionCall, Tag("(function_call)")]
    | Annotated[CustomCall, Tag("(custom_tool_call)")]
    | Annotated[Output, Tag("(output)")],
    Discriminator(_kind),
    only("message", "reasoning", *_CALLS),
]
