"""Write a schema as Lark rules, where llguidance's own compiler would not enforce it.

The JSON has the same layout either way. No rule is written for a set without members, so the
grammar has no dead end.
"""

import itertools
from collections import deque
from typing import Any, TypeAlias

from ..limits import Budget
from .direct import WHITESPACE
from .document import NEVER, Claim, Document, Term, term
from .scalars import MOST_GROUPS, Scalars, Symbols
from .shape import CONTAINERS, Shape
from .solver import Solver
from .texts import ANY, Texts, both, either, literal, other_than, quoted

_PUNCTUATION = f"""SPACE: /{WHITESPACE}/
COMMA: SPACE? "," SPACE?
COLON: SPACE? ":" SPACE?
ARRAY: "[" SPACE?
END_ARRAY: SPACE? "]"
OBJECT: "{{" SPACE?
END_OBJECT: SPACE? "}}"
"""
_MOST_OVERLAPPING = 3  # with more patternProperties, a key may match only one of them

_Keys: TypeAlias = tuple[str, Term]  # an expression, and what the values of those keys must be


class NoValue(ValueError):
    """No value can be enforced. The message, which may be empty, says what was in the way."""


def rewritten(schema: dict[str, Any], budget: Budget) -> str:
    """The body of a Lark rule. Call it on a thread with a large stack."""
    return _Writer(Document(schema), budget).write(schema)


class _Writer:
    def __init__(self, document: Document, budget: Budget) -> None:
        self._document = document
        self._budget = budget
        self._notes: list[str] = []
        self._texts = Texts(budget, self._notes)
        self._solver = Solver(document, self._texts, budget)
        self._symbols = Symbols(budget)
        self._scalars = Scalars(self._solver, self._texts, self._symbols, budget, self._notes)
        self._containers: dict[Term, str] = {}
        self._unwritten: deque[Term] = deque()
        self._proved: set[Term] = set()
        self._doubted: set[Term] = set()
        self._proving: set[Term] = set()

    def write(self, schema: dict[str, Any]) -> str:
        root = term([Claim(self._document.node(schema), True)])
        if not self._exists(root):
            raise NoValue("; ".join(list(dict.fromkeys(self._notes))[:3]))
        self._symbols.define("start", self._value(root))
        while self._unwritten:
            claims = self._unwritten.popleft()
            bodies = [
                self._array(shape) if shape.kind == "array" else self._object(shape)
                for shape in self._shapes(claims)
                if self._can_fill(shape)
            ]
            self._symbols.define(self._containers[claims], " | ".join(dict.fromkeys(bodies)))
        return "%lark {\n" + "\n".join(self._symbols.lines) + f"\n{_PUNCTUATION}}}"

    # Which sets have members

    def _shapes(self, claims: Term) -> list[Shape]:
        return [shape for kind in CONTAINERS for shape in self._solver.shapes(claims, kind)]

    def _exists(self, claims: Term) -> bool:
        return claims != NEVER and (bool(self._scalars.options(claims)) or self._nests(claims))

    def _nests(self, claims: Term) -> bool:
        """Whether it has a finite array or object. A proof cannot rest on itself."""
        self._budget.spend()
        if claims in self._proved or claims in self._doubted or claims in self._proving:
            return claims in self._proved
        self._proving.add(claims)
        found = any(map(self._can_fill, self._shapes(claims)))
        self._proving.remove(claims)
        if found:
            self._proved.add(claims)
            self._doubted.clear()  # some may have waited for this one
        elif self._shapes(claims):
            self._doubted.add(claims)
        return found

    def _can_fill(self, shape: Shape) -> bool:
        if shape.kind == "array":
            if shape.unique and shape.least > 1:
                self._notes.append("uniqueItems cannot be met with that minItems")
                return not shape.prefix and len(self._groups(shape)) >= shape.least
            count = min(shape.least, len(shape.prefix) + 1)
            return all(self._exists(shape.item(index)) for index in range(count))
        if not shape.holds_count(max(shape.least, len(shape.required))):
            return False
        if not all(self._exists(self._solver.member(shape, name)) for name in shape.required):
            return False
        if shape.least <= len(shape.required):
            return True
        missing = shape.least - len(self._members(shape))
        self._notes.append("minProperties cannot be met")
        return missing <= 0 or self._others(self._other_keys(shape), missing, None) is not None

    # Rules

    def _value(self, claims: Term) -> str:
        return self._symbols.rule(self._scalars.options(claims) + self._container(claims))

    def _container(self, claims: Term) -> list[str]:
        if claims not in self._containers:
            if not self._nests(claims):
                return []
            self._containers[claims] = self._symbols.reserve()
            self._unwritten.append(claims)
        return [self._containers[claims]]

    def _array(self, shape: Shape) -> str:
        if shape.unique and shape.prefix:
            shape = shape.sized(most=1)
        length = next(
            (n for n, item in enumerate([*shape.prefix, shape.items]) if not self._exists(item)),
            None,
        )
        shape = shape.sized(most=length)
        options = ['"]"'] * (shape.least == 0)
        if shape.most != 0:
            options.append(f"{self._items(shape)} END_ARRAY")
        return f"ARRAY {self._symbols.rule(options)}"

    def _items(self, shape: Shape) -> str:
        """One item or more."""
        if shape.unique and shape.most != 1:
            return self._distinct(self._groups(shape), shape.least, shape.most)
        prefix = shape.prefix[: shape.most]
        most = None if shape.most is None else shape.most - len(prefix)
        rest = "" if most == 0 else _list(self._value(shape.items), shape.least - len(prefix), most)
        for index, item in reversed(list(enumerate(prefix))):
            value = self._value(item)
            options = [value] * (index + 1 >= shape.least) + [f"{value} COMMA {rest}"] * bool(rest)
            rest = self._symbols.rule(options)
        return rest

    def _groups(self, shape: Shape) -> list[str]:
        groups = self._scalars.groups(shape.items, shape.least) + self._container(shape.items)
        count = min(len(groups), MOST_GROUPS)
        return [self._symbols.rule(groups[first::count]) for first in range(count)]

    def _distinct(self, groups: list[str], least: int, most: int | None) -> str:
        """One item or more, each from a different group. The parameter has a bit for each."""
        if len(groups) == 1:
            return groups[0]
        item = self._symbols.reserve()
        rest = self._symbols.reserve()
        takes = (f"{each} {rest}::set_bit({n}) %if bit_clear({n})" for n, each in enumerate(groups))
        self._symbols.define(f"{item}::_", " | ".join(takes))
        more = f"COMMA {item}::_ %if bit_count_lt(_, {min(len(groups), most or len(groups))})"
        self._symbols.define(f"{rest}::_", f'"" %if bit_count_ge(_, {least}) | {more}')
        return f"{item}::0x0"

    def _members(self, shape: Shape) -> dict[str, Term]:
        members = {name: self._solver.member(shape, name) for name in self._solver.listed(shape)}
        return {name: claims for name, claims in members.items() if self._exists(claims)}

    def _object(self, shape: Shape) -> str:
        """From the last property back. `rests[n]` is one more property or several, after `n`."""
        members = self._members(shape)
        keys = self._other_keys(shape)
        # Where there is no maximum, counts above the minimum are all alike.
        top = min(len(members), max(shape.least, 1) if shape.most is None else shape.most)
        rests = [
            self._others(keys, shape.least - n, None if shape.most is None else shape.most - n)
            for n in range(top + 1)
        ]
        may_end = True
        for name, claims in reversed(members.items()):
            self._budget.spend(len(rests))
            pair = f"{self._symbols.terminal(quoted(literal(name)))} COLON {self._value(claims)}"
            optional = name not in shape.required
            for count in range(top + 1):
                following = rests[min(count + 1, top)]
                options = [rests[count]] if optional else []
                if shape.most is None or count < shape.most:
                    options += [pair] * (may_end and count + 1 >= shape.least)
                    options += [f"{pair} COMMA {following}"] * bool(following)
                kept = [option for option in options if option]
                rests[count] = self._symbols.rule(kept) if kept else None
            may_end = may_end and optional
        ends = ['"}"'] * (may_end and shape.least == 0)
        return f"OBJECT {self._symbols.rule(ends + [f'{rests[0]} END_OBJECT'] * bool(rests[0]))}"

    def _other_keys(self, shape: Shape) -> list[_Keys]:
        """The keys that are not listed, split by the patterns that they match."""
        rules = [node.keywords for node in shape.objects]
        patterns = list(
            dict.fromkeys(p for each in rules for p in each.get("patternProperties", ()))
        )
        most = len(patterns) if len(patterns) <= _MOST_OVERLAPPING else 1
        found = []
        for matched in (c for n in range(most + 1) for c in itertools.combinations(patterns, n)):
            self._budget.spend(len(patterns) + len(rules))
            schemas = []
            for keywords in rules:
                own = keywords.get("patternProperties", {})
                additional = keywords.get("additionalProperties", True)
                schemas += [own[pattern] for pattern in matched if pattern in own] or [additional]
            claims = term(Claim(self._document.node(schema), True) for schema in schemas)
            if self._exists(claims):
                parts = [self._texts.matching(pattern, pattern in matched) for pattern in patterns]
                if keys := self._unlisted(shape, parts):
                    found.append((keys, claims))
        return found

    def _unlisted(self, shape: Shape, parts: list[str]) -> str | None:
        names = [each for each in self._solver.shapes(shape.names, "string") if each.values is None]
        parts = [*parts, either(map(self._texts.of, names))]
        endless = both(parts) == ANY
        if listed := self._solver.listed(shape):
            parts.append(other_than(either(map(literal, listed))))
        return both(parts) if endless or (names and self._texts.exists(both(parts))) else None

    def _others(self, keys: list[_Keys], least: int, most: int | None) -> str | None:
        """One unlisted property or more."""
        if not keys or most == 0:
            return None
        if least <= 1:
            names = [(self._symbols.terminal(quoted(text)), claims) for text, claims in keys]
            pairs = [f"{name} COLON {self._value(claims)}" for name, claims in names]
            return _list(self._symbols.rule(pairs), 1, most)
        text, claims = keys[0]  # a key that came twice would count once
        initials = self._scalars.by_initial(text, least)
        pairs = [f"{name} COLON {self._value(claims)}" for name in initials]
        return self._distinct(pairs, least, most) if len(pairs) >= least else None


def _list(item: str, least: int, most: int | None) -> str:
    """One item or more."""
    if most == 1:
        return item
    return f"{item} (COMMA {item}){{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
