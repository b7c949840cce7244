"""Find where the lexer would lose a text, in a regular superset of the grammar."""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from ..limits import Budget
from .syntax import Call, Chain, Characters, Either, Node, Repeat, Text


class Lexemes(NamedTuple):
    rules: dict[str, Node]
    root: Node
    is_lexeme: Callable[[Node], bool]
    parts: Callable[[Text | Chain | Either | Repeat], list[Node]]  # of a node that is not one


class _Edge(NamedTuple):
    first_bytes: int  # a bit for each byte that its characters start with
    target: int
    lexeme: Node


class Automaton:
    """A rule may return to any of its callers here, and a repeat has no count."""

    def __init__(self, lexing: Lexemes, budget: Budget) -> None:
        self._lexing = lexing
        self._budget = budget
        self._states = itertools.count(2)
        self._free: defaultdict[int, list[int]] = defaultdict(list)  # moves that take no character
        self._edges: defaultdict[int, list[_Edge]] = defaultdict(list)
        self._ends = {0}  # of lexemes
        self._rules: dict[str, tuple[int, int]] = {}
        self._unbuilt: list[tuple[Node, int, int, Node | None]] = [(lexing.root, 0, 1, None)]
        while self._unbuilt:
            budget.spend()
            self._build(*self._unbuilt.pop())

    def overrunning(self) -> dict[Node, int]:
        """The lexemes that can take a byte with which another could start, and those bytes."""
        found: dict[Node, int] = {}
        places = [frozenset({0})]
        seen = set(places)
        for place in places:
            inside, ends = self._reach(place, self._ends)
            fresh, _ = self._reach(ends, set())
            for group in _groups([*inside, *fresh]):
                self._budget.spend(1 + (len(inside) + len(fresh)) // 16)
                going_on = [edge for bits in inside if bits & group for edge in inside[bits]]
                starting = [edge for bits in fresh if bits & group for edge in fresh[bits]]
                for edge in going_on if starting else ():
                    found[edge.lexeme] = found.get(edge.lexeme, 0) | group
                after = frozenset(edge.target for edge in going_on or starting)
                self._budget.spend(len(after) // 16)
                if after not in seen:
                    seen.add(after)
                    places.append(after)
        return found

    def _reach(
        self, states: Iterable[int], stops: set[int]
    ) -> tuple[dict[int, list[_Edge]], list[int]]:
        """The edges that are next, by their bytes, and the stops that were met."""
        edges = defaultdict(list)
        reached = list(states)
        seen = set(reached)
        for state in reached:
            if state not in stops:
                for edge in self._edges.get(state, ()):
                    edges[edge.first_bytes].append(edge)
                for target in self._free.get(state, ()):
                    if target not in seen:
                        seen.add(target)
                        reached.append(target)
        self._budget.spend((len(reached) + sum(map(len, edges.values()))) // 8)
        return edges, [state for state in reached if state in stops]

    def _build(self, node: Node, source: int, target: int, lexeme: Node | None) -> None:
        lexing = self._lexing
        if lexeme is None and lexing.is_lexeme(node):
            end = next(self._states)
            self._ends.add(end)
            self._free[end].append(target)
            self._unbuilt.append((node, source, end, node))
        elif isinstance(node, Call) and lexeme is None:
            if node.name not in self._rules:
                self._rules[node.name] = next(self._states), next(self._states)
                self._unbuilt.append((lexing.rules[node.name], *self._rules[node.name], None))
            self._free[source].append(self._rules[node.name][0])
            self._free[self._rules[node.name][1]].append(target)
        elif isinstance(node, Call):
            self._unbuilt.append((lexing.rules[node.name], source, target, lexeme))
        elif isinstance(node, Characters):
            assert lexeme is not None
            self._budget.spend(len(node.ranges) // 4)
            self._edges[source].append(_Edge(_first_bytes(node.ranges), target, lexeme))
        elif isinstance(node, Text) and lexeme is not None:
            self._budget.spend(len(node.text) // 2)
            for code in map(ord, node.text):
                state = next(self._states)
                self._edges[source].append(_Edge(1 << first_byte(code), state, lexeme))
                source = state
            self._free[source].append(target)
        else:
            parts = node.parts if lexeme and not isinstance(node, Text) else lexing.parts(node)
            spans = self._spans(node, len(parts), source, target)
            self._unbuilt += [
                (part, *span, lexeme) for part, span in zip(parts, spans, strict=True)
            ]

    def _spans(self, node: Node, count: int, source: int, target: int) -> list[tuple[int, int]]:
        """The states before and after each of its parts."""
        if isinstance(node, Either):
            return [(source, target)] * count
        if isinstance(node, Repeat):
            before = next(self._states)
            after = next(self._states)
            self._free[source] += [before] + [target] * (node.least == 0)
            self._free[after] += [target] + [before] * (node.most is None or node.most > 1)
            return [(before, after)]
        between = itertools.islice(self._states, count - 1)
        return list(itertools.pairwise([source, *between, target]))


def first_byte(code: int) -> int:
    return chr(code).encode()[0]


def _first_bytes(ranges: list[tuple[int, int]]) -> int:
    bits = 0
    for low, high in ranges:
        bits |= (2 << first_byte(high)) - (1 << first_byte(low))
    return bits


def _groups(sets: list[int]) -> Iterator[int]:
    """The bytes, in the groups that the sets tell apart."""
    left = functools.reduce(operator.or_, sets, 0)
    while left:
        byte = left & -left
        alike = functools.reduce(operator.and_, (each if each & byte else ~each for each in sets))
        left &= ~alike
        yield alike
