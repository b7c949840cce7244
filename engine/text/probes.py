"""Learn a chat template's habits at start-up, by rendering small conversations through it."""

import json
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any, Self, TypeVar

from ...kernels.errors import StartupError
from ..schedule.sequence import common_length
from .messages import EFFORTS, Effort
from .parsers.syntaxes import (
    HARMONY,
    HERMES,
    SYNTAX_ALIASES,
    SYNTAXES,
    THINKING_ALIASES,
    THINKINGS,
    Syntax,
    Thinking,
)
from .sandbox import Entries, Sandbox

REASONING_KEYS = "reasoning_content", "reasoning", "thinking"  # each template reads one of them
SWITCHES = "enable_thinking", "thinking"

# Digits come through any filter that a template may apply.
_QUESTION, _ANSWER, _FOLLOW_UP, _THOUGHT, _DESCRIPTION, _RESULT = (f"73105{n}" for n in range(6))
_NAME = "probe_tool"
_ARGUMENTS = {"a": 731056, "b": 2}
_SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "description": "A"}}}
_FUNCTION = {"name": _NAME, "description": _DESCRIPTION, "parameters": _SCHEMA}
_TOOLS = [{"type": "function", "function": _FUNCTION}]

Record = TypeVar("Record", Syntax, Thinking)


@dataclass(frozen=True)
class Content:
    """The form in which a template reads a message's text."""

    in_parts: Collection[str] = ()  # the roles for which it must be a list of parts

    @classmethod
    def probe(cls, sandbox: Sandbox) -> Self:
        """The fewest roles in parts that show the most text."""
        roles = "user", "assistant", "system"
        forms = [cls(some) for count in range(4) for some in combinations(roles, count)]
        for order in ["system", "user", "assistant", "user"], ["user", "assistant"], ["user"]:
            for form in forms:
                said = [form.entry(role, _QUESTION) for role in order]
                if sandbox.attempt(said, prompted=False).count(_QUESTION) >= len(order):
                    return form
        return cls()

    def entry(self, role: str, text: str, **fields: Any) -> dict[str, Any]:
        like = {"developer": "system", "tool": "user"}.get(role, role)
        content = [{"type": "text", "text": text}] if like in self.in_parts else text
        return {"role": role, "content": content, **fields}


@dataclass(frozen=True)
class ToolHabits:
    """The model's syntax, and what its template shows itself. We write the rest as text."""

    syntax: Syntax
    shows_tools: bool = False
    shows_calls: bool = False
    shows_results: bool = False
    arguments_as_text: bool = False
    hides_text: bool = False  # that stands beside a call, in a turn's first round or a later one

    @classmethod
    def probe(cls, sandbox: Sandbox, content: Content, parser: str) -> Self:
        syntaxes = _named(SYNTAXES, SYNTAX_ALIASES, "tool_call_parser", parser)
        question = [content.entry("user", _QUESTION)]
        offer = sandbox.attempt(question, _TOOLS)
        shows_tools = _DESCRIPTION in offer
        result = content.entry("tool", _RESULT, name=_NAME, tool_call_id="a1b2c3d4e")
        rendered = ""
        for as_text in False, True:
            called = [*question, _call(content, as_text)]
            text = sandbox.attempt([*called, result], _TOOLS) or sandbox.attempt(called, _TOOLS)
            if syntax := _syntax_in(text, syntaxes):
                rounds = [*question, *[_call(content, as_text, _ANSWER), result] * 2]
                hides_text = sandbox.attempt(rounds, _TOOLS).count(_ANSWER) < 2
                return cls(syntax, shows_tools, True, _RESULT in text, as_text, hides_text)
            rendered += text
        # A template that shows calls in some other syntax would also teach that with its tools.
        if shows_tools and str(_ARGUMENTS["a"]) not in rendered:
            added = sandbox.tokenizer.pretrained.get_added_vocab()
            marked = [each for each in syntaxes if each.place == "text"]
            hinted = [each for each in marked if each.marker in offer]
            hinted += [each for each in marked if each.marker in added]
            if hinted or parser != "auto":
                return cls([*hinted, *syntaxes][0], True, False, _RESULT in rendered)
        return cls(HERMES if parser == "auto" else syntaxes[0])


def _call(content: Content, as_text: bool, text: str = "") -> dict[str, Any]:
    function = {"name": _NAME, "arguments": json.dumps(_ARGUMENTS) if as_text else _ARGUMENTS}
    call = {"id": "a1b2c3d4e", "type": "function", "function": function}
    return content.entry("assistant", text, tool_calls=[call])


def _syntax_in(text: str, syntaxes: Sequence[Syntax]) -> Syntax | None:
    """One that wrote the sample call exactly, or else but for white space."""
    for squeeze in str, lambda written: "".join(written.split()):
        for syntax in syntaxes:
            for each in syntax.spellings:
                if any(squeeze(call) in squeeze(text) for call in _samples(each)):
                    return syntax
    return None


def _samples(syntax: Syntax) -> Iterator[str]:
    """The sample call in each order that the syntax has."""
    yield syntax.write([(_NAME, _ARGUMENTS)]).removesuffix(syntax.last)
    if last := syntax.name_last:
        call = last.before_arguments + json.dumps(_ARGUMENTS) + last.before_name + _NAME
        yield syntax.marker + syntax.first + call


@dataclass(frozen=True)
class ThinkingHabits:
    style: Thinking | None  # None if the model never thinks
    switches: tuple[str, ...]  # the template's variables that turn thinking on and off
    efforts: tuple[Effort, ...]  # the values that its `reasoning_effort` knows

    @classmethod
    def probe(cls, sandbox: Sandbox, content: Content, parser: str, syntax: Syntax) -> Self:
        styles = _named(THINKINGS, THINKING_ALIASES, "reasoning_parser", parser)
        question = [content.entry("user", _QUESTION)]
        added = sandbox.tokenizer.pretrained.get_added_vocab()
        written = [each for each in styles if _mentions(sandbox.source, each)]
        known = [*written, *(each for each in styles if each.open in added)]
        if syntax.place == "header":
            known = [HARMONY]
        style = known[0] if known else None if parser == "auto" else styles[0]
        prompt = sandbox.attempt(question)

        def shown(**variables: Any) -> str:
            used = variables.keys() <= sandbox.words
            return sandbox.attempt(question, variables=variables) if used else ""

        return cls(
            style and _spaced(style, sandbox, content, prompt),
            tuple(name for name in SWITCHES if shown(**{name: True}) != shown(**{name: False})),
            tuple(each for each in EFFORTS if _knows(sandbox, each, shown(reasoning_effort=each))),
        )


def _mentions(source: str, style: Thinking) -> bool:
    return style.open in source or (style.channels is None and style.close in source)


def _knows(sandbox: Sandbox, effort: Effort, text: str) -> bool:
    """A template names the values that it knows, or prints whichever it is given."""
    named = re.search(f"[\"']{effort}[\"']", sandbox.source)
    printed = effort in ("low", "medium", "high") and re.search(rf"(?i)\b{effort}\b", text)
    return bool(text and (named or printed))


def _spaced(style: Thinking, sandbox: Sandbox, content: Content, prompt: str) -> Thinking:
    """With the white space that the template puts around reasoning."""
    thought = content.entry("assistant", _ANSWER, **dict.fromkeys(REASONING_KEYS, _THOUGHT))
    text = sandbox.attempt([content.entry("user", _QUESTION), thought], prompted=False)
    if after := re.search(rf"{_THOUGHT}\s*{re.escape(style.close)}(\s*){_ANSWER}", text):
        style = replace(style, after=after[1])
    if before := re.match(rf"(\s+){re.escape(style.open)}", text.removeprefix(prompt)):
        style = replace(style, before=before[1])
    return style


def hoists_system(sandbox: Sandbox, content: Content) -> bool:
    """Whether a late system message is moved to the start, which spoils the cached prefix."""
    turns = ("user", _QUESTION), ("assistant", _ANSWER), ("system", _RESULT), ("user", _FOLLOW_UP)
    text = sandbox.attempt([content.entry(*turn) for turn in turns])
    return _RESULT in text.partition(_ANSWER)[0]


def turn_end(sandbox: Sandbox, content: Content) -> tuple[int, ...]:
    """The added tokens with which the template closes an assistant's turn."""
    turn: Entries = [content.entry("user", _QUESTION), content.entry("assistant", _ANSWER)]
    endings = [
        _added_at_start(sandbox, sandbox.attempt(said, prompted=False).partition(_ANSWER)[2])
        for said in (turn, [*turn, content.entry("user", _FOLLOW_UP)])
    ]
    last, earlier = endings
    shared = last[: common_length(list(last), list(earlier))]
    # The last turn may have an end of its own, or none but the start of the next.
    return shared or last or earlier[:1]


def _added_at_start(sandbox: Sandbox, text: str) -> tuple[int, ...]:
    added = sandbox.tokenizer.pretrained.get_added_vocab()
    names = [name for name in added if name.strip()]
    tokens = []
    while name := max(filter((text := text.lstrip()).startswith, names), key=len, default=""):
        tokens.append(added[name])
        text = text.removeprefix(name)
    return tuple(tokens)


def _named(
    records: Sequence[Record], aliases: Mapping[str, str], option: str, name: str
) -> list[Record]:
    found = [each for each in records if name == "auto" or each.name == aliases.get(name, name)]
    if not found:
        names = ", ".join(sorted({each.name for each in records} | set(aliases)))
        raise StartupError(f"{option}={name!r}: must be auto or one of {names}")
    return found
