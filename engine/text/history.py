"""Lay a conversation out as the entries that a template reads, with text for what it cannot."""

import hashlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import Enum, auto
from typing import Any

from ...sampler.errors import RequestError
from .messages import Chat, PastCall
from .probes import REASONING_KEYS, Content, ToolHabits
from .sandbox import Entries

_SYSTEM = "system", "developer"
_PLAIN_ID = re.compile("[a-zA-Z0-9]{9}")  # Mistral's older templates refuse any other


class Folding(Enum):
    """Which system messages become part of a user's turn. In place, so the prefix stays cached."""

    NONE = auto()
    LATE = auto()
    ALL = auto()


@dataclass(frozen=True)
class Call:
    id: str
    name: str
    arguments: dict[str, Any]
    text: str  # the same, as JSON


@dataclass(frozen=True)
class Said:
    """A message, on its way to being an entry."""

    role: str
    text: str
    name: str | None = None
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    answers: str | None = None  # a call's id
    joins: bool = False  # we gave it its role, so it shares a turn with neighbours of that role


def said_in(chat: Chat) -> list[Said]:
    names = {}
    said = []
    for index, message in enumerate(chat.messages):
        calls = tuple(_call(call, index) for call in message.tool_calls)
        names.update({call.id: call.name for call in calls})
        answers = None if message.tool_call_id is None else _plain_id(message.tool_call_id)
        name = message.name if answers is None else names[answers]
        said.append(Said(message.role, message.text, name, message.thoughts, calls, answers))
    return said


def _call(call: PastCall, index: int) -> Call:
    given = call.function.arguments
    try:
        text = given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
        text = text if text.strip() else "{}"
        arguments = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        arguments = None
    if not isinstance(arguments, dict):
        problem = f"the arguments of {call.id!r:.80} are not a JSON object"
        raise RequestError("messages", f"at messages[{index}].tool_calls: {problem}")
    return Call(_plain_id(call.id), call.function.name, arguments, text)


def _plain_id(given: str) -> str:
    return given if _PLAIN_ID.fullmatch(given) else hashlib.sha256(given.encode()).hexdigest()[:9]


@dataclass(frozen=True)
class Layout:
    content: Content
    tools: ToolHabits
    knows_developer: bool  # few templates know OpenAI's newer name for the system role

    def instructions(self, tools: Entries) -> str:
        """What tells the model of its tools, unless the template does."""
        if not tools or self.tools.shows_tools:
            return ""
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.tools.syntax.write([("tool_name", {"parameter": "value"})])
        # The example comes last, so that the model sees a turn end right after a call.
        return (
            f"You can call these tools:\n<tools>\n{listed}\n</tools>\n\n"
            "If no tool is needed, just answer. A tool's result will come in the next message. "
            f"To call a tool, reply with its name and arguments in this form:\n{example}"
        )

    def entries(self, said: list[Said], instructions: str, folding: Folding) -> Entries:
        if instructions:
            added = Said("system", instructions, joins=True)
            if said[0].role in _SYSTEM:
                said = [replace(said[0], role="system"), added, *said[1:]]
            else:
                said = [added, *said]
        said = [self._as_shown(each) for each in self._in_call_order(said)]
        return [self._entry(each) for each in _joined(_folded(said, folding))]

    def _in_call_order(self, said: list[Said]) -> Iterator[Said]:
        """Few templates show ids, so only its place says which call a result answers."""
        groups: list[list[Said]] = []
        for each in said:
            if each.role == "tool" and groups[-1][0].calls:
                groups[-1].append(each)
            else:
                groups.append([each])
        for first, *results in groups:
            places: dict[str | None, int] = {call.id: i for i, call in enumerate(first.calls)}
            # Calls that share an id keep their results' order.
            results.sort(key=lambda result: places.get(result.answers, len(places)))
            if len(first.calls) > 1 and self.tools.syntax.next is None:  # one call a turn
                for index, call in enumerate(first.calls):
                    yield replace(Said("assistant", "") if index else first, calls=(call,))
                    if results and results[0].answers == call.id:
                        yield results.pop(0)
            else:
                yield first
            yield from results

    def is_reasoning(self, said: Said) -> bool:
        """Beside a call, gpt-oss's template has room for reasoning alone, so text joins that."""
        return bool(said.calls) and self.tools.shows_calls and self.tools.syntax.place == "header"

    def _as_shown(self, said: Said) -> Said:
        tools = self.tools
        if said.role == "tool" and not tools.shows_results:
            return Said("user", f"<tool_response>\n{said.text}\n</tool_response>", joins=True)
        if self.is_reasoning(said):
            both = "\n\n".join(filter(None, [said.reasoning, said.text]))
            return replace(said, text="", reasoning=both)
        if said.calls and (not tools.shows_calls or (tools.hides_text and said.text.strip())):
            written = tools.syntax.write([(call.name, call.arguments) for call in said.calls])
            return replace(said, text="\n".join(filter(None, [said.text, written])), calls=())
        if said.role == "developer" and not self.knows_developer:
            return replace(said, role="system")
        return said

    def _entry(self, said: Said) -> dict[str, Any]:
        entry = self.content.entry(said.role, said.text)
        if said.name is not None:
            entry["name"] = said.name
        if said.reasoning:
            entry.update(dict.fromkeys(REASONING_KEYS, said.reasoning))
        if said.answers is not None:
            entry["tool_call_id"] = said.answers
        if said.calls:
            entry["tool_calls"] = list(map(self._shown_call, said.calls))
        return entry

    def _shown_call(self, call: Call) -> dict[str, Any]:
        arguments = call.text if self.tools.arguments_as_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}


def _folded(said: list[Said], folding: Folding) -> Iterator[Said]:
    leading = folding is Folding.LATE
    for each in said:
        if each.role not in _SYSTEM or folding is Folding.NONE:
            leading = False
            yield each
        else:
            yield Said("system" if leading else "user", each.text, joins=True)


def _joined(said: Iterator[Said]) -> list[Said]:
    turns: list[list[Said]] = []
    for each in said:
        if turns and (last := turns[-1][-1]).role == each.role and (last.joins or each.joins):
            turns[-1].append(each)
        else:
            turns.append([each])
    return [
        replace(turn[0], text="\n\n".join(each.text for each in turn)) if turn[1:] else turn[0]
        for turn in turns
    ]
