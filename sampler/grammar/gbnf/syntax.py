"""Parse GBNF. Nodes are compared by identity, since each stands for one place in a grammar."""

import re
from dataclasses import dataclass
from typing import TypeAlias

_BLANK = r"(?:\s|#[^\r\n]*+)*+"
_SPACE = re.compile(_BLANK)
_HEAD = re.compile(rf"([\w-]++){_BLANK}::=")
_NAME = re.compile(r"[\w-]+")
_TIMES = re.compile(r"([*+?])|\{\s*([0-9]{1,9})\s*(?:(,)\s*([0-9]{0,9})\s*)?\}")
_MOST_STACKED = 3  # repeats on one item, as in x+?
_SIGNS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_CHARACTER = re.compile(
    r'\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|U([0-9a-fA-F]{8})|[nrt"\\\[\]-])|[^\\]'
)
_CONTROLS = {r"\n": "\n", r"\r": "\r", r"\t": "\t"}
_SCALARS = (0, 0xD7FF), (0xE000, 0x10FFFF)  # the code points that UTF-8 can spell


@dataclass(eq=False)
class Text:
    text: str


@dataclass(eq=False)
class Characters:
    ranges: list[tuple[int, int]]


@dataclass(eq=False)
class Call:
    name: str


@dataclass(eq=False)
class Chain:
    parts: list["Node"]


@dataclass(eq=False)
class Either:
    parts: list["Node"]


@dataclass(eq=False)
class Repeat:
    parts: list["Node"]  # just one
    least: int
    most: int | None


Node: TypeAlias = Text | Characters | Call | Chain | Either | Repeat


def is_gbnf(text: str) -> bool:
    return _Parser(text).at(_HEAD)


def parse(text: str) -> dict[str, Node]:
    return _Parser(text).rules()


class _Parser:
    def __init__(self, text: str) -> None:
        self._text = text
        self._position = 0
        self._called: dict[str, None] = {"root": None}

    def rules(self) -> dict[str, Node]:
        rules = {}
        while head := self._token(_HEAD):
            rules[head[1]] = self._either()
        if self._position < len(self._text):
            raise self._error("expected a rule, a literal, a class or a group")
        for name in self._called:
            if name not in rules:
                raise ValueError(f"the GBNF has no rule `{name[:100]}`")
        return rules

    def at(self, regex: re.Pattern[str]) -> bool:
        self._match(_SPACE)
        return regex.match(self._text, self._position) is not None

    def _error(self, problem: str) -> ValueError:
        line = self._text.count("\n", 0, self._position) + 1
        rest = self._text[self._position : self._position + 20]
        return ValueError(f"the GBNF is not valid at line {line}, before {rest!r}: {problem}")

    def _match(self, regex: re.Pattern[str]) -> re.Match[str] | None:
        if found := regex.match(self._text, self._position):
            self._position = found.end()
        return found

    def _token(self, regex: re.Pattern[str]) -> re.Match[str] | None:
        self._match(_SPACE)
        return self._match(regex)

    def _skip(self, sign: str) -> bool:
        found = self._text.startswith(sign, self._position)
        self._position += found
        return found

    def _either(self) -> Node:
        options = [self._chain()]
        while self._skip("|"):
            options.append(self._chain())
        return Either(options) if len(options) > 1 else options[0]

    def _chain(self) -> Node:
        parts = []
        while not self.at(_HEAD) and (part := self._atom()):
            for _ in range(_MOST_STACKED):
                if times := self._token(_TIMES):
                    part = self._repeated(part, *times.groups())
            parts.append(part)
        return Chain(parts) if len(parts) > 1 else parts[0] if parts else Text("")

    def _repeated(self, part: Node, sign: str, least: str, comma: str, most: str) -> Repeat:
        if sign:
            return Repeat([part], *_SIGNS[sign])
        if most and int(most) < int(least):
            raise self._error("the counts are out of order")
        return Repeat([part], int(least), int(most or least) if most or not comma else None)

    def _atom(self) -> Node | None:
        if self._skip("("):
            group = self._either()
            if not self._skip(")"):
                raise self._error("expected )")
            return group
        if self._skip('"'):
            return self._literal()
        if self._skip("["):
            return self._class()
        if self._skip("."):
            return Characters(list(_SCALARS))
        if name := self._match(_NAME):
            self._called[name[0]] = None
            return Call(name[0])
        return None

    def _character(self) -> int:
        if not (found := self._match(_CHARACTER)):
            raise self._error("expected a character or a known escape")
        if found.lastindex:
            return int(found[found.lastindex], 16)
        return ord(_CONTROLS.get(found[0], found[0][-1]))

    def _literal(self) -> Text:
        codes = []
        while not self._skip('"'):
            codes.append(self._character())
            if not any(low <= codes[-1] <= high for low, high in _SCALARS):
                raise self._error("the escape is not a Unicode character")
        return Text("".join(map(chr, codes)))

    def _class(self) -> Characters:
        negated = self._skip("^")
        ranges = []
        while not self._skip("]"):
            low = self._character()
            spans = not self._text.startswith("-]", self._position) and self._skip("-")
            high = self._character() if spans else low
            if high < low:
                raise self._error("the range is out of order")
            ranges.append((low, high))
        clipped = [
            (max(low, first), min(high, last))
            for low, high in (_gaps(ranges) if negated else ranges)
            for first, last in _SCALARS
        ]
        return Characters([(low, high) for low, high in clipped if low <= high])


def _gaps(ranges: list[tuple[int, int]]) -> list[tuple[int, int]]:
    gaps = []
    start = 0
    for low, high in [*sorted(ranges), (2**32, 2**32)]:
        gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps
