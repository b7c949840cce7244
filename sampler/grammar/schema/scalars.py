"""Write the Lark for sets of strings, numbers, booleans and null."""

import itertools
import math
from string import ascii_letters, digits
from typing import Any

from ..limits import Budget
from ..native import to_json
from .direct import NotDirect, direct
from .document import Term
from .shape import SCALARS, UNBOUNDED, Bound, Shape
from .solver import Solver
from .texts import ANY, Texts, both, either, other_than, quoted

MOST_GROUPS = 63  # the most bits of a parameter that llguidance's Lark can count
_INTEGER = "-?(?:0|[1-9][0-9]*)"
_NUMBERS: dict[tuple[tuple[float, bool], ...], str] = {
    (): rf"/{_INTEGER}(?:\.[0-9]+)?(?:[eE][+-]?[0-9]+)?/",
    ((1, True),): f"/{_INTEGER}/",
    ((1, False),): r"/-?(?:0|[1-9][0-9]{0,7})\.[0-9]{0,6}[1-9]/",  # a double keeps its fraction
}
_INITIALS = ascii_letters + digits
_SHORT = 1000  # characters of an expression that is cheap to split by initial
_CANDIDATES = 256
_RANGE_STEPS = 200


class Symbols:
    """The rules and terminals written so far. Equal bodies share a name."""

    def __init__(self, budget: Budget) -> None:
        self.lines: list[str] = []
        self._budget = budget
        self._names: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()

    def reserve(self, prefix: str = "r") -> str:
        return f"{prefix}{next(self._numbers)}"

    def define(self, name: str, body: str) -> None:
        self._budget.spend(2 + len(body) // 16)
        self.lines.append(f"{name}: {body}")

    def rule(self, options: list[str]) -> str:
        options = list(dict.fromkeys(options))
        if len(options) == 1 and options[0].isalnum():
            return options[0]
        return self._named("r", " | ".join(options))

    def terminal(self, expression: str) -> str:
        return self._named("T", expression)

    def _named(self, prefix: str, body: str) -> str:
        if (prefix, body) not in self._names:
            self._names[prefix, body] = self.reserve(prefix)
            self.define(self._names[prefix, body], body)
        return self._names[prefix, body]


class Scalars:
    def __init__(
        self, solver: Solver, texts: Texts, symbols: Symbols, budget: Budget, notes: list[str]
    ) -> None:
        self._solver = solver
        self._texts = texts
        self._symbols = symbols
        self._budget = budget
        self._notes = notes
        self._options: dict[Term, list[str]] = {}
        self._ranges: dict[str, list[str]] = {}

    def options(self, claims: Term) -> list[str]:
        """The symbols that together match the term's scalars."""
        if claims not in self._options:
            shapes = [shape for kind in SCALARS for shape in self._solver.shapes(claims, kind)]
            values = dict.fromkeys(
                _spelt(value) for shape in shapes for value in shape.values or ()
            )
            options = [self._symbols.terminal(" | ".join(values))] if values else []
            for shape in shapes:
                if shape.values is None and shape.kind == "number":
                    options += self._numbers(shape)
                elif shape.values is None and self._texts.exists(text := self._texts.of(shape)):
                    options.append(self._symbols.terminal(quoted(text)))
            self._options[claims] = options
        return self._options[claims]

    def groups(self, claims: Term, needed: int) -> list[str]:
        """Symbols for disjoint sets of the term's scalars: taking from each once repeats none."""
        values: list[Any] = []
        groups = []
        for kind in SCALARS:
            shapes = self._solver.shapes(claims, kind)
            if kind == "number":
                shapes = [
                    _listed(shape) if needed > 1 or _few(shape) else shape for shape in shapes
                ]
            if all(shape.values is not None for shape in shapes):
                values += dict.fromkeys(value for shape in shapes for value in shape.values or ())
            elif kind == "string":
                groups += self.by_initial(either(map(self._texts.of, shapes)), needed)
            elif options := [option for shape in shapes for option in self._numbers(shape)]:
                groups.append(self._symbols.rule(options))
        count = min(len(values), MOST_GROUPS)
        spelt = list(map(_spelt, values))
        return [self._symbols.terminal(" | ".join(spelt[n::count])) for n in range(count)] + groups

    def by_initial(self, text: str, needed: int) -> list[str]:
        """Terminals for the strings that start with each letter or digit, and for the rest."""
        if len(text) > _SHORT and needed <= 1:
            return [self._symbols.terminal(quoted(text))] if self._texts.exists(text) else []
        self._budget.spend(len(_INITIALS))
        name = text if text == ANY else self._symbols.terminal(text)
        initials = [letter for letter in _INITIALS if self._texts.can_start(text, letter)]
        parts = [both([name, f'("{letter}" {ANY})']) for letter in initials]
        rest = other_than(f"/[a-zA-Z0-9]/ {ANY}")
        parts += [both([name, rest])] * self._texts.exists(both([text, rest]))
        return [self._symbols.terminal(quoted(part)) for part in parts]

    def _numbers(self, shape: Shape) -> list[str]:
        free = shape.low == shape.high == UNBOUNDED and not shape.excluded
        if shape.values is None and free and shape.multiples in _NUMBERS:
            return [self._symbols.terminal(_NUMBERS[shape.multiples])]
        if shape.values is not None or not all(must for _, must in shape.multiples):
            self._budget.spend(_CANDIDATES * (1 + len(shape.multiples)))
            values = _listed(shape).values
            return [self._symbols.terminal(" | ".join(map(_spelt, values)))] if values else []
        gaps = sorted(value for value in set(shape.excluded) if shape.low.admits(value))
        gaps = [value for value in gaps if shape.high.admits(-value)]
        lows = [shape.low, *(Bound(value, True) for value in gaps)]
        highs = [*(Bound(-value, True) for value in gaps), shape.high]
        ranges = map(self._range, itertools.repeat(shape), lows, highs)
        return [option for options in ranges for option in options]

    def _range(self, shape: Shape, low: Bound, high: Bound) -> list[str]:
        """llguidance's own compiler writes the regex."""
        schema: dict[str, Any] = {"type": "integer" if (1, True) in shape.multiples else "number"}
        if low != UNBOUNDED:
            schema["exclusiveMinimum" if low.exclusive else "minimum"] = low.value
        if high != UNBOUNDED:
            schema["exclusiveMaximum" if high.exclusive else "maximum"] = 0 - high.value
        if divisors := [{"multipleOf": divisor} for divisor, _ in shape.multiples if divisor != 1]:
            schema["allOf"] = divisors
        key = to_json(schema)
        if key not in self._ranges:
            self._budget.spend(_RANGE_STEPS)
            try:
                self._ranges[key] = [self._symbols.rule([direct(schema, spaced=False)])]
            except NotDirect as reason:
                self._ranges[key] = []
                self._notes.append(str(reason))
        return self._ranges[key]


def _spelt(value: Any) -> str:
    whole = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return to_json(to_json(int(value) if whole else value))


def _few(shape: Shape) -> bool:
    return (1, True) in shape.multiples and shape.low.value + shape.high.value > -MOST_GROUPS


def _listed(shape: Shape) -> Shape:
    """Some of its numbers, from its lower bound or else near 0."""
    if shape.values is not None:
        return shape
    top = 0 if shape.high == UNBOUNDED else math.ceil(-shape.high.value) - _CANDIDATES + 1
    first = min(0, top) if shape.low == UNBOUNDED else math.floor(shape.low.value)
    numbers: list[float] = list(range(first, first + _CANDIDATES))
    if (1, False) in shape.multiples:
        numbers = [number + 0.5 for number in numbers if abs(number) < 2**50]
    return Shape("number", tuple(filter(shape.holds_number, numbers)))
