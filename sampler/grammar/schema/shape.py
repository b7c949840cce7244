"""A set of values of one JSON type, with no alternatives or references left at its top."""

import math
from fractions import Fraction
from typing import Any, Literal, NamedTuple, TypeAlias

from .document import Node, Term

Kind: TypeAlias = Literal["null", "boolean", "number", "string", "array", "object"]
SCALARS: tuple[Kind, ...] = "string", "number", "boolean", "null"
CONTAINERS: tuple[Kind, ...] = "array", "object"
KINDS = SCALARS + CONTAINERS
_COUNTLESS = 10**9  # Lark counts in 32 bits


class Bound(NamedTuple):
    """Of two lower bounds, the greater is the tighter. An upper bound is kept negated."""

    value: float
    exclusive: bool

    def admits(self, number: float) -> bool:
        return number > self.value or (number == self.value and not self.exclusive)


UNBOUNDED = Bound(-math.inf, False)


class Shape(NamedTuple):
    kind: Kind
    # Scalars
    values: tuple[Any, ...] | None = None  # if set, these are all of its members
    excluded: tuple[Any, ...] = ()
    low: Bound = UNBOUNDED
    high: Bound = UNBOUNDED  # negated
    multiples: tuple[tuple[float, bool], ...] = ()  # each divisor, and whether it must divide
    patterns: tuple[tuple[str, bool], ...] = ()  # each pattern, and whether it must be found
    # The count of characters, items or properties
    least: int = 0
    most: int | None = None
    # Arrays
    prefix: tuple[Term, ...] = ()
    items: Term = ()
    unique: bool = False
    # Objects
    objects: tuple[Node, ...] = ()  # whose properties, pattern and additional properties hold
    members: tuple[tuple[str, Term], ...] = ()  # more claims about single properties
    required: tuple[str, ...] = ()
    names: Term = ()
    # While it is being worked out
    denied: tuple[Node, ...] = ()  # schemas that its members have yet to be made to break
    loss: int = 0  # grows when breaking a schema costs it members

    def holds_number(self, number: float) -> bool:
        return (
            self.low.admits(number)
            and self.high.admits(-number)
            and number not in self.excluded
            and all(_divides(divisor, number) == must for divisor, must in self.multiples)
        )

    def holds_count(self, count: int) -> bool:
        return self.least <= count and (self.most is None or count <= self.most)

    def sized(self, least: int = 0, most: int | None = None) -> "Shape":
        limits = [min(limit, _COUNTLESS) for limit in (self.most, most) if limit is not None]
        return self._replace(least=max(self.least, least), most=min(limits, default=None))

    def requiring(self, *names: str) -> "Shape":
        return self._replace(required=tuple(dict.fromkeys(self.required + names)))

    def claiming(self, name: str, claims: Term) -> "Shape":
        return self._replace(members=(*self.members, (name, claims)))

    def denying(self, *nodes: Node) -> "Shape":
        return self._replace(denied=self.denied + nodes)

    def costing(self, loss: int) -> "Shape":
        return self._replace(loss=self.loss + loss)

    def item(self, index: int) -> Term:
        return self.prefix[index] if index < len(self.prefix) else self.items


def everything(kind: Kind) -> Shape:
    return Shape(kind, (None,) if kind == "null" else (True, False) if kind == "boolean" else None)


def kind_of(value: Any) -> Kind:
    return _KINDS[type(value)]


_KINDS: dict[type, Kind] = {
    type(None): "null",
    bool: "boolean",
    int: "number",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


def _divides(divisor: float, number: float) -> bool:
    return Fraction(str(number)) % Fraction(str(divisor)) == 0  # in decimal, as JSON writes them
