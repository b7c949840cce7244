"""Choose the parts of a grammar that llguidance's lexer matches whole.

Large lexemes make masks quick. But the lexer never ends one while any can take the next byte, so it
loses texts where one could go on and another could start. So we split the lexemes that would go on.
Single characters never do.
"""

import contextlib
import itertools
from collections import defaultdict
from collections.abc import Iterator

from ..limits import Budget, TooComplex
from .overruns import Automaton, Lexemes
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
        with contextlib.suppress(TooComplex):
            if not self._overrunning(Budget()):
                return
        try:
            self._refine(Budget())
        except TooComplex:
            self._all_split = True

    def _overrunning(self, budget: Budget) -> dict[Node, int]:
        lexemes = Lexemes(self.rules, self.root, self.is_lexeme, self.parts)
        return Automaton(lexemes, budget).overrunning()

    def _refine(self, budget: Budget) -> None:
        """Start from the largest lexemes, and split until none overruns."""
        self._merging = True
        self._parts.clear()
        self._split.clear()
        for node in [node for body in self.rules.values() for node in _nodes(body)]:
            if isinstance(node, Repeat) and not self._is_regular(node):
                self._gather(node, None, budget)
        while not self.is_lexeme(self.root) and (overrunning := self._overrunning(budget)):
            self._split.update(overrunning)
            for node, clashes in overrunning.items():
                if isinstance(node, Repeat):
                    self._gather(node, clashes, budget)

    def _gather(self, loop: Repeat, clashes: int | None, budget: Budget) -> None:
        """Turn (a | b)* into a* (b a*)*, so that a run of `a` can be one lexeme.

        `a` is the characters that start with none of the `clashes`, or else all that is regular.
        """
        if loop.least > 1 or loop.most is not None:
            return
        quick: list[Node] = []
        slow: list[Node] = []
        for option in self._options(loop, budget):
            if clashes is not None and isinstance(option, Characters):
                budget.spend(16 * len(option.ranges))
                clear, clashing = _divided(option, clashes)
                quick += [clear] * bool(clear.ranges)
                slow += [clashing] * bool(clashing.ranges)
            else:
                (quick if clashes is None and self._is_regular(option) else slow).append(option)
        if quick and slow:
            run = Repeat([Either(quick)], 0, None)
            rest = Repeat([Chain([Either(slow), Repeat(run.parts, 0, None)])], loop.least, None)
            only_run = [Repeat(run.parts, 1, None)] * loop.least
            loop.parts = [Either([Chain([run, rest]), *only_run])]
            loop.least = loop.most = 1

    def _options(self, loop: Repeat, budget: Budget) -> Iterator[Node]:
        """The alternatives that it repeats, through groups and other rules."""
        nodes = list(loop.parts)
        called = set()
        for node in nodes:
            budget.spend()
            if isinstance(node, Either):
                nodes += node.parts
            elif isinstance(node, Call) and node.name not in called:
                called.add(node.name)
                body = self.rules[node.name]
                budget.spend(len(within := _nodes(body)) // 8)
                if isinstance(body, Chain | Repeat) or loop in within:
                    yield node
                else:
                    nodes.append(body)
            elif not isinstance(node, Call):
                yield node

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
    waiting = {
        name: {node.name for node in _nodes(body) if isinstance(node, Call)}
        for name, body in rules.items()
    }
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


def _nodes(body: Node) -> list[Node]:
    nodes = [body]
    for node in nodes:
        if not isinstance(node, Text | Characters | Call):
            nodes += node.parts
    return nodes


def _divided(characters: Characters, clashes: int) -> tuple[Characters, Characters]:
    """Those that start with none of these bytes, and the rest. Beyond ASCII, all go together."""
    sides = Characters([]), Characters([])
    for low, high in characters.ranges:
        for code in range(low, min(high, 127) + 1):
            sides[clashes >> code & 1].ranges.append((code, code))
        if high > 127:
            sides[clashes >> 128 > 0].ranges.append((max(low, 128), high))
    return sides
