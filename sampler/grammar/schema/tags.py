"""Tell a long `oneOf`'s branches apart by their constants, without solving each pair."""

from typing import Any, TypeAlias

from ..limits import Budget
from .document import Document, Node
from .keywords import enums
from .shape import SCALARS, Kind, Shape, kind_of

# The only scalars that each property can be. None stands for the value itself.
Constants: TypeAlias = dict[str | None, frozenset[tuple[Kind, Any]]]


def apart(shape: Constants, schema: Constants) -> bool:
    """Whether every member of the shape surely breaks the schema."""
    return any(name in schema and values.isdisjoint(schema[name]) for name, values in shape.items())


class Tags:
    def __init__(self, document: Document, budget: Budget) -> None:
        self._document = document
        self._budget = budget

    def of_schema(self, node: Node, kind: Kind) -> Constants:
        if kind != "object":
            return self._constants(None, node.binding)
        found: Constants = {}
        for name, schema in node.binding.get("properties", {}).items():
            found |= self._constants(name, self._document.node(schema).binding)
        return found

    def of_shape(self, shape: Shape) -> Constants:
        if shape.values is not None:
            return {None: frozenset((shape.kind, value) for value in shape.values)}
        found: Constants = {}
        for node in shape.objects:
            self._budget.spend(len(shape.required) // 8)
            properties = node.keywords.get("properties", {})
            for name in filter(properties.__contains__, shape.required):
                found |= self._constants(name, self._document.node(properties[name]).keywords)
        return found

    def _constants(self, name: str | None, keywords: dict[str, Any]) -> Constants:
        self._budget.spend()
        for values in enums(keywords):
            self._budget.spend(len(values) // 8)
            if all(kind_of(value) in SCALARS for value in values):
                return {name: frozenset((kind_of(value), value) for value in values)}
        return {}
