"""Estimate how far llguidance's compiler would expand a schema.

To intersect schemas, it copies what each refers to, and copies one for each branch of the other.
None of its limits counts the copies, so a few lines can double in size at every level.
"""

from typing import Any, NamedTuple

from .document import Document

_HUGE = 10**12
# How much of a schema is intersected with another.
_NONE = 0
_TOP = 1
_ALL = 2
_NESTED = ("items", "prefixItems", "additionalItems", "additionalProperties")
_OWN = {*_NESTED, "properties", "patternProperties", "type", "required", "multipleOf"}
_OWN |= {"pattern", "format", "minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}
_OWN |= {"minLength", "maxLength", "minItems", "maxItems", "minProperties", "maxProperties"}


class _Size(NamedTuple):
    branches: int
    nodes: int  # in all of them
    nests: bool  # it has schemas for items or properties


_LEAF = _Size(1, 1, False)


def expanded_size(schema: dict[str, Any]) -> int:
    """In nodes, each of which takes up to a kilobyte."""
    return _Growth(schema).total(schema)


class _Growth:
    def __init__(self, root: dict[str, Any]) -> None:
        self._document = Document(root)
        self._sizes: dict[tuple[int, int], _Size] = {}
        self._definitions: list[Any] = []

    def total(self, root: dict[str, Any]) -> int:
        self._definitions.append(root)
        counted = {}
        for schema in self._definitions:  # which grows meanwhile
            counted[id(schema)] = self._size(schema, _NONE).nodes
        return sum(counted.values())

    def _size(self, schema: Any, merged: int) -> _Size:
        if not isinstance(schema, dict):
            return _LEAF
        key = id(schema), merged
        if key not in self._sizes:
            self._sizes[key] = _LEAF  # a loop is refused or left as a reference
            self._sizes[key] = self._intersection(schema, merged)
        return self._sizes[key]

    def _intersection(self, schema: dict[str, Any], merged: int) -> _Size:
        parts = self._parts(schema, merged)
        if len(parts) > 1:
            parts = self._parts(schema, max(merged, _TOP))
            if sum(part.nests for part in parts) > 1:
                parts = self._parts(schema, _ALL)
        size = parts[0] if parts else _LEAF
        for part in parts[1:]:
            nodes = size.nodes * part.branches + part.nodes * size.branches
            branches = size.branches * part.branches
            size = _Size(min(branches, _HUGE), min(nodes, _HUGE), size.nests or part.nests)
        return size

    def _parts(self, schema: dict[str, Any], merged: int) -> list[_Size]:
        parts = [self._size(part, merged) for part in _listed(schema.get("allOf", []))]
        if schema.keys() & _OWN:
            parts.append(self._own(schema, merged))
        for key in ("anyOf", "oneOf"):
            if options := [self._size(part, merged) for part in _listed(schema.get(key, []))]:
                branches, nodes, nests = zip(*options, strict=True)
                parts.append(_Size(sum(branches), sum(nodes), any(nests)))
        for key in ("enum", "const"):
            if key in schema:
                values = _listed(schema[key]) if key == "enum" else [schema[key]]
                nested = any(isinstance(value, dict | list) for value in values)
                parts.append(_Size(len(values) if nested else 1, len(values), nested))
        if isinstance(schema.get("$ref"), str):
            target = self._document.referent(schema)
            self._definitions.append(target)
            parts.append(self._size(target, merged) if merged else _LEAF)
        return parts

    def _own(self, schema: dict[str, Any], merged: int) -> _Size:
        children = [child for key in _NESTED if key in schema for child in _listed(schema[key])]
        for key in ("properties", "patternProperties"):
            children += schema[key].values() if isinstance(schema.get(key), dict) else ()
        sizes = [self._size(child, _ALL if merged == _ALL else _NONE) for child in children]
        return _Size(1, 1 + sum(size.nodes for size in sizes), bool(sizes))


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
