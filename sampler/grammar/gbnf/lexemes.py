"""Choose the parts of a grammar that llguidance's lexer matches whole.

Large lexemes make masks quick. But the lexer never ends one while any can take the next byte, so it
loses texts where one could go on and another could start. We look for such places in a regular
superset of the grammar, and split the lexemes that would go on. Single characters never do.
"""

import functools
import itertools
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from ..limits import Budget, TooComplex
from .syntax import Call, Chain, Characters, Either, Node, Repeat, Text


class Lexing:
    """A grammar, and which of its nodes are lexemes."""

    def __init__(self, rules: dict[str, Node]) -> None:
        self.rules = rules
        self.root = Call("root")
        self._finite = _without_recursion(rules)
        self._regular: dict[Node, bool] = {}
        self._parts: dict[Node, list[Node]] = {}
        self._split: set[Node] = {self.root}
        self._merging = False
        self._all_split = False
        # As written, each literal, class and rule without recursion is a lexeme.
        try:
            if not _Automaton(self, Budget()).overrunning():
                return
        except TooComplex:
            pass
        self._merging = True
        self._parts.clear()
        self._split.clear()
        budget = Budget()
        try:
            while not self.is_lexeme(self.root) and (
                nodes := _Automaton(self, budget).overrunning()
            ):
                self._split |= nodes
        except TooComplex:
            self._all_split = True

    def is_lexeme(self, node: Node) -> bool:
        if isinstance(node, Characters) or (isinstance(node, Text) and len(node.text) <= 1):
            return True
        if self._all_split or node in self._split:
            return False
        return (self._merging or isinstance(node, Text | Call)) and self._is_regular(node)

    def parts(self, node: Text | Chain | Either | Repeat) -> list[Node]:
        """Of a node that is not a lexeme."""
        if node not in self._parts:
            if isinstance(node, Text):
                self._parts[node] = [Text(character) for character in node.text]
            elif self._merging and isinstance(node, Chain) and not self._is_regular(node):
                self._parts[node] = list(self._merged(node.parts))
            else:
                self._parts[node] = node.parts
        return self._parts[node]

    def _merged(self, parts: list[Node]) -> Iterator[Node]:
        for regular, group in itertools.groupby(parts, self._is_regular):
            run = list(group)
            yield from [Chain(run)] if regular and len(run) > 1 else run

    def _is_regular(self, node: Node) -> bool:
        if isinstance(node, Text | Characters | Call):
            return not isinstance(node, Call) or node.name in self._finite
        if node not in self._regular:
            self._regular[node] = all(map(self._is_regular, node.parts))
        return self._regular[node]


def _without_recursion(rules: dict[str, Node]) -> set[str]:
    """The rules that call no recursive rule, however indirectly."""
    waiting = {name: set(_calls(body)) for name, body in rules.items()}
    callers = defaultdict(list)
    for name, called in waiting.items():
        for each in called:
            callers[each].append(name)
    found = [name for name, called in waiting.items() if not called]
    for name in found:
        for caller in callers[name]:
            waiting[caller].remove(name)
            if not waiting[caller]:
                found.append(caller)
    return set(found)


def _calls(body: Node) -> Iterator[str]:
    nodes = [body]
    for node in nodes:
        if isinstance(node, Call):
            yield node.name
        elif not isinstance(node, Text | Characters):
            nodes += node.parts


class _Edge(NamedTuple):
    first_bytes: int  # a bit for each byte that its characters start with
    target: int
    lexeme: Node


class _Automaton:
    """A rule may return to any of its callers here, and a repeat has no count."""

    def __init__(self, lexing: Lexing, budget: Budget) -> None:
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

    def overrunning(self) -> set[Node]:
        """The lexemes that can take a byte with which another could start."""
        found: set[Node] = set()
        places = [frozenset({0})]
        seen = set(places)
        for place in places:
            inside, ends = self._reach(place, self._ends)
            fresh, _ = self._reach(ends, set())
            for byte in _samples([*inside, *fresh]):
                self._budget.spend(1 + (len(inside) + len(fresh)) // 16)
                going_on = [edge for bits in inside if bits & byte for edge in inside[bits]]
                starting = [edge for bits in fresh if bits & byte for edge in fresh[bits]]
                found.update(edge.lexeme for edge in going_on if starting)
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
                self._edges[source].append(_Edge(1 << _first_byte(code), state, lexeme))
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


def _first_byte(code: int) -> int:
    return chr(code).encode()[0]


def _first_bytes(ranges: list[tuple[int, int]]) -> int:
    bits = 0
    for low, high in ranges:
        bits |= (2 << _first_byte(high)) - (1 << _first_byte(low))
    return bits


def _samples(sets: list[int]) -> Iterator[int]:
    """One byte, as a bit, of each kind that the sets tell apart."""
    left = functools.reduce(operator.or_, sets, 0)
    while left:
        byte = left & -left
        alike = functools.reduce(operator.and_, (each if each & byte else ~each for each in sets))
        left &= ~alike
        yield byte
