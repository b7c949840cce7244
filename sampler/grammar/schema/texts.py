"""Sets of strings, as expressions of Lark's terminals, which can intersect and negate.

An expression matches what stands between a JSON string's quotes. llguidance answers every question
about one, under a limit on its work, so no user's regex runs in a backtracking engine.
"""

import functools
from collections.abc import Iterable

from llguidance import LLMatcher, LLParserLimits

from ..limits import Budget
from ..native import bytes_vocabulary, compile_lark, to_json
from .regex import CHARACTER, Chain, Either, Look, Plain, Regex, Repeat, Unsupported, parse
from .shape import Shape

ANY = f"/{CHARACTER}*/"
_SOME = f"/{CHARACTER}+/"
_EMPTY = '""'
_NONE = '("a" & "b")'
_LONGEST = 100_000  # characters of one expression
_LIMITS = LLParserLimits(
    initial_lexer_fuel=100_000, precompute_large_lexemes=False, verbose_errors=False
)
_TRIAL_STEPS = 200


def literal(text: str) -> str:
    return to_json(to_json(text)[1:-1])


def quoted(expression: str) -> str:
    return f'"\\"" ({expression}) "\\""'


def both(expressions: Iterable[str]) -> str:
    parts = [each for each in expressions if each != ANY]
    if all(part.startswith("~") for part in parts):
        parts.insert(0, ANY)  # a negation alone would match any bytes
    return parts[0] if len(parts) == 1 else f"({' & '.join(parts)})"


def either(expressions: Iterable[str]) -> str:
    parts = [each for each in expressions if each != _NONE] or [_NONE]
    return parts[0] if len(parts) == 1 else f"({' | '.join(parts)})"


def other_than(expression: str) -> str:
    """For use in `both`."""
    return f"~({expression})"


def _of_length(least: int, most: int | None) -> str:
    if not least and most is None:
        return ANY
    return f"/{CHARACTER}{{{least},{'' if most is None else most}}}/"


class Texts:
    """Where it cannot tell, it answers so that fewer strings are allowed, and notes why."""

    def __init__(self, budget: Budget, notes: list[str]) -> None:
        self._budget = budget
        self._notes = notes
        self._searches: dict[str, str | None] = {}
        self._trials: dict[str, LLMatcher | None] = {}

    def of(self, shape: Shape) -> str:
        if shape.values is not None:
            return either(map(literal, shape.values))
        parts = [self.matching(pattern, holds) for pattern, holds in shape.patterns]
        parts.append(_of_length(shape.least, shape.most))
        if shape.excluded:
            parts.append(other_than(either(map(literal, shape.excluded))))
        self._budget.spend(sum(map(len, parts)) // 256)
        return both(parts)

    def matching(self, pattern: str, holds: bool) -> str:
        """The strings in which the pattern is found, or those in which it is not."""
        if pattern not in self._searches:
            self._budget.spend(2 * len(pattern))
            try:
                self._searches[pattern] = self._search(parse(pattern))
            except Unsupported as reason:
                self._searches[pattern] = None
                self._notes.append(f"pattern {pattern[:100]!r} {reason}")
        if (found := self._searches[pattern]) is None:
            return _NONE
        # Leave out the strings on which Python's regexes differ from ECMAScript's.
        doubtful = [_holding(r"[\x{85}\x{feff}]")] * (r"\s" in pattern.lower())
        if holds:
            return both([found, *map(other_than, doubtful)])
        doubtful += [_then(found, literal("\n"))] * ("$" in pattern)
        doubtful += [_holding(r"\\r|[\x{2028}\x{2029}]")] * ("." in pattern)
        return both([other_than(either([found, *doubtful]))])

    def surely(self, pattern: str, holds: bool, text: str) -> bool:
        spelt = list(to_json(text).encode())
        self._budget.spend(1 + len(spelt) // 16)
        matcher = self._trial(self.matching(pattern, holds))
        return matcher is not None and matcher.validate_tokens(spelt) == len(spelt)

    def exists(self, expression: str) -> bool:
        return expression == ANY or self._trial(expression) is not None

    def can_start(self, expression: str, letter: str) -> bool:
        matcher = self._trial(expression)
        return matcher is not None and matcher.validate_tokens([ord('"'), ord(letter)]) == 2

    def _trial(self, expression: str) -> LLMatcher | None:
        """A matcher, unless the set is empty or too hard."""
        if expression not in self._trials:
            self._budget.spend(_TRIAL_STEPS + len(expression) // 16)
            lark = f"start: TEXT\nTEXT: {quoted(expression)}"
            matcher = compile_lark(bytes_vocabulary(), lark, _LIMITS)
            matcher.compute_bitmask()  # which also limits the work of every later question
            if "fuel" in matcher.get_error():
                self._notes.append("a pattern is too complex")
            usable = not matcher.is_error() and matcher.validate_tokens([ord('"')])
            self._trials[expression] = matcher if usable else None
        return self._trials[expression]

    def _search(self, regex: Regex) -> str:
        if isinstance(regex, Plain):
            return _holding(regex.regex)
        later = self._from(regex, ANY, start=False)
        return either([self._from(regex, ANY, start=True), _then(_SOME, later)])

    def _from(self, regex: Regex, rest: str, start: bool | None) -> str:
        """What can stand from here to the string's end, if `rest` must follow the regex.

        `start` says whether this is the string's start, and is None where it may be.
        """
        self._budget.spend(1 + len(rest) // 256)
        if len(rest) > _LONGEST:
            raise Unsupported("is too complex")
        match regex:
            case _ if rest == _NONE:
                return _NONE
            case Plain():
                return _then(f"/{regex.regex}/", rest)
            case "$":
                return both([_EMPTY, rest])
            case "^" if start is not None:
                return rest if start else _NONE
            case Either(options):
                return either(self._from(option, rest, start) for option in options)
            case Chain(parts):
                return self._chain(parts, rest, start)
            case Look(body, behind=False, holds=holds):
                ahead = self._from(body, ANY, start)
                return both([rest, ahead if holds else other_than(ahead)])
            case Repeat(Chain((Look(body, False, False), Plain(each, _, True))), times):
                if rest == _EMPTY:  # ((?!word).)*$
                    banned = _then(ANY, both([_SOME, self._from(body, ANY, None)]))
                    return both([f"/(?:{each}){times}/", other_than(banned)])
        raise Unsupported("has a lookaround or an anchor where it cannot be enforced")

    def _chain(self, parts: tuple[Regex, ...], rest: str, start: bool | None) -> str:
        starts = [start]
        for part in parts:
            starts.append(_after(part, starts[-1]))
        index = len(parts)
        while index:
            index -= 1
            match parts[max(index - 1, 0) : index + 1]:
                case Plain(before, False), Look(Plain(last, _, True), True, holds):
                    ending = f"({ANY} /{last}/)"
                    rest = _then(both([f"/{before}/", ending if holds else f"~{ending}"]), rest)
                    index -= 1
                case _:
                    rest = self._from(parts[index], rest, starts[index])
        return rest


def _holding(regex: str) -> str:
    return f"({ANY} /{regex}/ {ANY})"


def _then(first: str, rest: str) -> str:
    return _NONE if rest == _NONE else first if rest == _EMPTY else f"({first} {rest})"


def _after(regex: Regex, start: bool | None) -> bool | None:
    """Whether we are still at the string's start."""
    match regex:
        case Plain(nullable=False):
            return False
        case Plain() | Repeat():
            return False if start is False else None
        case Chain(parts):
            return functools.reduce(lambda state, part: _after(part, state), parts, start)
        case Either(options):
            states = {_after(option, start) for option in options}
            return states.pop() if len(states) == 1 else None
    return start
