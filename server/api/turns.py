"""What `/v1/responses` and `/v1/messages` share: a chat in other words, with one choice.

Each translates its body into a `Chat`, and writes its reply as a list of blocks.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json, to_json

from ...engine.request import Update, Usage
from ...engine.text.parsers.events import CallStart, Event, Reasoning, Text
from ...engine.text.turn import Turn
from ...sampler.errors import RequestError
from ...sampler.fields import Text as Unicode
from ...sampler.options import Options
from ...sampler.params import Sampling, SamplingParams
from .bodies import Addressed, Seed


class Lenient(Options):
    """For what clients keep adding fields to, none of which could change the prompt."""

    model_config = ConfigDict(extra="ignore")


def kind_of(value: Any, default: str | None = None) -> str | None:
    """The `type` of an object, as it was sent or as it was validated."""
    kind = value.get("type") if isinstance(value, dict) else getattr(value, "type", None)
    return kind if isinstance(kind, str) else default


def only(*kinds: str) -> BeforeValidator:
    """Refuse an object of any other `type`, such as an image, by that name."""

    def check(value: Any) -> Any:
        if (kind := kind_of(value)) not in (None, *kinds):
            raise ValueError(
                f"the type {kind!r:.60} is not supported here, only {', '.join(kinds)}"
            )
        return value

    return BeforeValidator(check)


def stateless(*names: str, code: str) -> Any:
    """A body's validator, which refuses the fields that point to a conversation on the server."""

    def check(fields: Any) -> Any:
        for name in names:
            if isinstance(fields, dict) and fields.get(name) is not None:
                problem = "is not supported: nothing is kept here, so send the whole conversation"
                raise RequestError(name, problem, code)
        return fields

    return model_validator(mode="before")(check)


def or_text(kind: str) -> BeforeValidator:
    """In place of a list, a string stands for one part of this `type`."""
    return BeforeValidator(
        lambda given: [{"type": kind, "text": given}] if isinstance(given, str) else given
    )


class TextPart(Lenient):
    type: str
    text: Unicode


class Settings(Options):
    """Fields of `SamplingParams`, which checks their ranges and has their defaults."""

    seed: Seed | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: dict[str, float] | None = None
    thinking_token_budget: int | None = None
    cache_salt: str | None = None

    def sampling(self, **more: Any) -> Sampling:
        given = {name: getattr(self, name) for name in Settings.model_fields}
        return SamplingParams.checked(**given | more).per_prompt(1)[0]


class Conversation(Addressed):
    chat_template_kwargs: Annotated[dict[str, Any], Field(default={})]


@contextmanager
def in_own_words(names: Mapping[str, str]) -> Iterator[None]:
    """Have an error name the field that was sent, and not the one that it was translated to."""
    try:
        yield
    except RequestError as error:
        raise RequestError(names.get(error.param, error.param), error.problem, error.code) from None


def function_tool(name: str, **fields: Any) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, **fields}}


def schema_format(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "json_schema", "json_schema": {"schema": schema}}


class History:
    """Builds a chat's messages. What the assistant says and calls in a row is one message."""

    def __init__(self) -> None:
        self._messages: list[dict[str, Any]] = []
        self._calls: set[str] = set()

    def messages(self) -> list[dict[str, Any]]:
        return [
            {**each, "reasoning": "\n".join(each.get("reasoning", []))} for each in self._messages
        ]

    def say(self, role: str, texts: list[str], merge: bool = False) -> None:
        message = self._message(role, merge or role == "assistant")
        message["content"] += ({"type": "text", "text": text} for text in texts)

    def think(self, text: str) -> None:
        if text:
            self._message("assistant", merge=True).setdefault("reasoning", []).append(text)

    def call(self, id_: str, name: str, arguments: str | dict[str, Any]) -> None:
        self._calls.add(id_)
        call = {"id": id_, **function_tool(name, arguments=arguments)}
        self._message("assistant", merge=True).setdefault("tool_calls", []).append(call)

    def result(self, id_: str, text: str, place: str) -> None:
        """`place` is the id's path in the body."""
        if id_ not in self._calls:
            problem = f"at {place}: no call before it has the id {id_!r:.80}"
            raise RequestError(place.partition("[")[0], problem, "invalid_value")
        self._messages.append({"role": "tool", "tool_call_id": id_, "content": text})

    def _message(self, role: str, merge: bool) -> dict[str, Any]:
        if not (merge and self._messages and self._messages[-1]["role"] == role):
            self._messages.append({"role": role, "content": []})
        return self._messages[-1]


@dataclass
class Block:
    """The reasoning, the text, or one call."""

    index: int
    opener: Reasoning | Text | CallStart
    pieces: list[str] = field(default_factory=list)
    state: Literal["in_progress", "completed", "incomplete"] = "in_progress"

    @property
    def text(self) -> str:
        """For a call, its arguments."""
        return "".join(self.pieces)

    @property
    def arguments(self) -> dict[str, Any]:
        """If the call was cut short, those that are whole, as SDKs read them from a stream."""
        try:
            value = from_json(self.text, allow_partial=True)
        except ValueError:
            return {}
        return dict(json.loads(to_json(value, inf_nan_mode="strings")))  # 1e999 is valid JSON


@dataclass(frozen=True)
class Change:
    kind: Literal["opened", "grew", "closed"]
    block: Block  # as it is now, so use it before taking the next change


class Blocks:
    """Reads the updates of a turn. The blocks that result are the same however those are cut."""

    def __init__(self, turn: Turn, never_empty: bool = False) -> None:
        """With `never_empty`, a reply that ends with no text and no call has an empty text."""
        self.parser = turn.parser()
        self.all: list[Block] = []
        self.usage = Usage(len(turn.request.prompt), 0, 0)
        self._never_empty = never_empty

    def read(self, results: list[Update]) -> None:
        for update in results:
            list(self.changes(update))

    def changes(self, update: Update) -> Iterator[Change]:
        self.usage = update.usage or self.usage
        parser = self.parser
        for output in update.outputs:
            for event in parser.feed(output):
                yield from self._add(event)
            if parser.finish_reason == "stop" and self._never_empty and not parser.text:
                yield from self._add(Text(""))
            if parser.finish_reason is not None:
                yield from self._close(cut=parser.finish_reason == "length")

    def _add(self, event: Event) -> Iterator[Change]:
        goes_on = self.all and type(self.all[-1].opener) is type(event)
        if isinstance(event, CallStart) or (isinstance(event, Reasoning | Text) and not goes_on):
            yield from self._close(cut=False)
            self.all.append(Block(len(self.all), event))
            yield Change("opened", self.all[-1])
        if not isinstance(event, CallStart) and event.text:
            self.all[-1].pieces.append(event.text)
            yield Change("grew", self.all[-1])

    def _close(self, cut: bool) -> Iterator[Change]:
        if self.all:
            self.all[-1].state = "incomplete" if cut else "completed"
            yield Change("closed", self.all[-1])
