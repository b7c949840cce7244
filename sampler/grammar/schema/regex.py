"""Parse an ECMAScript regex, as a schema's `pattern` is.

The parts without assertions become Rust regexes over the text as JSON spells it, escapes and all.
"""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from llguidance import LLParserLimits

from ..native import bytes_vocabulary, compile_lark

_UNESCAPED = r'[^"\\\x00-\x1f\x7f]'
_ESCAPED = {'"': '"', "\\": r"\\", "\n": "n", "\r": "r", "\b": "b", "\t": "t", "\f": "f"}
CHARACTER = rf'(?:{_UNESCAPED}|\\["\\nrbtf])'

_LONGEST = 10_000
_CONTROLS = {"n": 10, "r": 13, "t": 9, "f": 12, "v": 11, "0": 0, "b": 8}
_SPACES = "\t\r  \xa0\xa0\u1680\u1680\u2000\u200a\u2028\u2029\u202f\u202f\u205f\u205f\u3000\u3000"
# Each pair of characters is a range.
_CLASSES = {"d": "09", "w": "09AZ__az", "s": _SPACES + "\ufeff\ufeff", ".": "\n\n\r\r\u2028\u2029"}
_TIMES = re.compile(r"(?:([*+?])|\{([0-9]{1,9})(,?)([0-9]{0,9})\})\??")
_GROUP = re.compile(r"\((?:\?(?:(?P<behind><?)(?P<look>[=!])|:|P?<\w+>))?")
_CODE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|[ux]\{([0-9a-fA-F]{1,6})\})")
_PROPERTY = re.compile(r"\\[pP](?:\{[\w=]{1,60}\}|[A-Z])")


class Unsupported(Exception):
    """The regex is valid, but we cannot enforce it."""


class Plain(NamedTuple):
    regex: str  # safe to concatenate
    nullable: bool
    single: bool = False  # always one character


@dataclass(frozen=True)
class Chain:
    parts: tuple["Regex", ...]


@dataclass(frozen=True)
class Either:
    options: tuple["Regex", ...]


@dataclass(frozen=True)
class Repeat:
    body: "Regex"
    times: str  # as a regex spells them


@dataclass(frozen=True)
class Look:
    body: "Regex"
    behind: bool
    holds: bool


Regex: TypeAlias = Plain | Chain | Either | Repeat | Look | Literal["^", "$"]


class _Set(NamedTuple):
    item: str  # inside a Rust class
    escaped: frozenset[str]  # its members that JSON escapes


def parse(pattern: str) -> Regex:
    if len(pattern) > _LONGEST:
        raise Unsupported(f"has over {_LONGEST} characters")
    parser = _Parser(pattern)
    regex = parser.either()
    if parser.position < len(pattern):
        raise parser.error("has an unopened group")
    return regex


class _Parser:
    def __init__(self, pattern: str) -> None:
        self._text = pattern
        self.position = 0
        self._any_case = self._skip("(?i)")

    def error(self, problem: str) -> ValueError:
        return ValueError(f"pattern {self._text[:100]!r} {problem} at character {self.position}")

    def _skip(self, text: str) -> bool:
        found = self._text.startswith(text, self.position)
        self.position += found * len(text)
        return found

    def _match(self, regex: re.Pattern[str]) -> re.Match[str] | None:
        if found := regex.match(self._text, self.position):
            self.position = found.end()
        return found

    def _peek(self, count: int = 1) -> str:
        return self._text[self.position : self.position + count]

    def either(self) -> Regex:
        options = [self._chain()]
        while self._skip("|"):
            options.append(self._chain())
        if len(options) == 1:
            return options[0]
        plain = [option for option in options if isinstance(option, Plain)]
        if len(plain) < len(options):
            return Either(tuple(options))
        regexes, nullable, single = zip(*plain, strict=True)
        return Plain(f"(?:{'|'.join(regexes)})", any(nullable), all(single))

    def _chain(self) -> Regex:
        parts: list[Regex] = []
        while self._peek() not in ("", "|", ")"):
            part = self._repeated(self._atom())
            if parts and isinstance(last := parts[-1], Plain) and isinstance(part, Plain):
                parts[-1] = Plain(last.regex + part.regex, last.nullable and part.nullable)
            else:
                parts.append(part)
        return Chain(tuple(parts)) if len(parts) > 1 else parts[0] if parts else Plain("(?:)", True)

    def _repeated(self, body: Regex) -> Regex:
        found = self._match(_TIMES)
        if not found:
            return body
        sign, least, comma, most = found.groups()
        if most and int(most) < int(least):
            raise self.error("has counts out of order")
        times = sign or f"{{{least}{comma}{most}}}"
        if isinstance(body, Plain):
            optional = sign != "+" if sign else int(least) == 0
            return Plain(f"(?:{body.regex}){times}", body.nullable or optional)
        return Either((body, Plain("(?:)", True))) if sign == "?" else Repeat(body, times)

    def _atom(self) -> Regex:
        if group := self._match(_GROUP):
            if self._peek() == "?":
                raise Unsupported("has flags, or a kind of group that is not supported")
            body = self.either()
            if not self._skip(")"):
                raise self.error("has an unclosed group")
            return (
                Look(body, bool(group["behind"]), group["look"] == "=") if group["look"] else body
            )
        if self._skip("^") or self._skip(r"\A"):
            return "^"
        if self._skip("$") or self._skip(r"\z") or self._skip(r"\Z"):
            return "$"
        if self._skip("["):
            return self._class()
        if self._skip("."):
            return self._plain([_named(".")], negated=True)
        if self._peek() in "*+?":
            raise self.error("has nothing to repeat")
        if re.fullmatch(r"\\[bBk1-9]", self._peek(2)):
            raise Unsupported("has a backreference or a word boundary")
        return self._plain([_as_set(self._member())])

    def _class(self) -> Plain:
        negated = self._skip("^")
        sets = []
        while not self._skip("]"):
            low = self._member()
            if isinstance(low, int) and self._peek(2) != "-]" and self._skip("-"):
                high = self._member()
                if not isinstance(high, int):
                    sets += [_as_set(low), _as_set(ord("-")), high]
                elif high < low:
                    raise self.error("has a range out of order")
                else:
                    sets.append(_range(low, high))
            else:
                sets.append(_as_set(low))
        return self._plain(sets or [_NO_CHARACTER], negated)

    def _member(self) -> int | _Set:
        if found := self._match(_PROPERTY):
            return _property(found[0])
        if found := self._match(_CODE):
            code = int(found[found.lastindex or 0], 16)
        else:
            escaped = self._skip("\\")
            if not (letter := self._peek()):
                raise self.error("ends too soon")
            self.position += 1
            if escaped and letter in "dDwWsS":
                return _named(letter)
            if escaped and letter.isascii() and letter.isalnum() and letter not in _CONTROLS:
                raise Unsupported(f"has the escape \\{letter}")
            code = _CONTROLS.get(letter, ord(letter)) if escaped else ord(letter)
        if 0xD800 <= code <= 0xDFFF or code > 0x10FFFF:
            raise Unsupported("has an escape that is not a whole character")
        return code

    def _plain(self, sets: list[_Set], negated: bool = False) -> Plain:
        items = "".join(each.item for each in sets)
        regex = f"[{'^' * negated}{items}]"
        if not re.fullmatch(r"(?:\w(?:-\w)?)+", items, re.ASCII) or negated or "-" in items:
            regex = f"[{regex}&&{_UNESCAPED}]"
        members = frozenset().union(*(each.escaped for each in sets))
        if self._any_case:
            regex = f"(?i:{regex})"
        if letters := "".join(_ESCAPED[each] for each in _ESCAPED if (each in members) != negated):
            regex = rf"(?:{regex}|\\[{letters}])"
        return Plain(regex, nullable=False, single=True)


_NO_CHARACTER = _Set(r"[^\x00-\x{10ffff}]", frozenset())


def _as_set(member: int | _Set) -> _Set:
    return _range(member, member) if isinstance(member, int) else member


def _range(low: int, high: int) -> _Set:
    ends = [
        chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"
        for code in sorted({low, high})
    ]
    return _Set("-".join(ends), frozenset(each for each in _ESCAPED if low <= ord(each) <= high))


def _named(letter: str) -> _Set:
    ends = list(map(ord, _CLASSES[letter.lower()]))
    items, escaped = zip(*map(_range, ends[::2], ends[1::2]), strict=True)
    members = frozenset[str]().union(*escaped)
    if letter.isupper():
        return _Set(f"[^{''.join(items)}]", frozenset(_ESCAPED) - members)
    return _Set("".join(items), members)


@lru_cache(256)
def _property(item: str) -> _Set:
    limits = LLParserLimits(precompute_large_lexemes=False)
    matcher = compile_lark(bytes_vocabulary(), f"start: /{item}/", limits)
    if matcher.is_error():
        raise Unsupported(f"has the unknown property {item}")
    return _Set(item, frozenset(each for each in _ESCAPED if matcher.validate_tokens([ord(each)])))
