"""A schema's nodes, with their keywords checked and their references followed."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias
from urllib.parse import unquote, urldefrag, urljoin

_ROOT = "file:///schema"
_SCHEMA = dict, bool
_NUMBER = int, float
_TYPES = {"null", "boolean", "integer", "number", "string", "array", "object"}
# The keywords that can make a value invalid: what each holds, and the first draft to have it.
_KEYWORDS: dict[str, tuple[tuple[type, ...], int]] = {
    name: (holds, draft)
    for names, holds, draft in [
        ("$ref pattern format", (str,), 4),
        ("type", (str, list), 4),
        ("enum required allOf anyOf oneOf", (list,), 4),
        ("minimum maximum multipleOf minLength maxLength", _NUMBER, 4),
        ("minItems maxItems minProperties maxProperties", _NUMBER, 4),
        ("exclusiveMinimum exclusiveMaximum", (*_NUMBER, bool), 4),
        ("uniqueItems", (bool,), 4),
        ("items", (*_SCHEMA, list), 4),
        ("not additionalItems additionalProperties", _SCHEMA, 4),
        ("properties patternProperties dependencies", (dict,), 4),
        ("const", (*_SCHEMA, *_NUMBER, str, list, type(None)), 6),
        ("contains propertyNames", _SCHEMA, 6),
        ("if then else", _SCHEMA, 7),
        ("dependentRequired dependentSchemas", (dict,), 2019),
        ("minContains maxContains", _NUMBER, 2019),
        ("unevaluatedItems unevaluatedProperties", _SCHEMA, 2019),
        ("$recursiveRef", (str,), 2019),
        ("prefixItems", (list,), 2020),
        ("$dynamicRef", (str,), 2020),
    ]
    for name in names.split()
}
_DROPPED = {"dependencies": 2019, "additionalItems": 2020}  # the first draft to lack each
_COUNTS = ("Length", "Items", "Properties", "Contains")
_DRAFTS = {"draft-03": 4, "draft-04": 4, "draft-06": 6, "draft-07": 7, "2019-09": 2019}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}


@dataclass(eq=False)
class Node:
    """Meeting all of `keywords` is surely valid, and breaking one of `binding` surely invalid.

    They differ by what the schema's draft ignores, which its author may still have meant.
    """

    keywords: dict[str, Any]
    binding: dict[str, Any]
    base: str = _ROOT
    tag: str | None = None  # OpenAPI's discriminator
    evaluates: bool = True  # its properties count for `unevaluatedProperties`


class Claim(NamedTuple):
    node: Node
    holds: bool


Term: TypeAlias = tuple[Claim, ...]  # the values of which every claim is true

_ANYTHING = Node({}, {})
_NOTHING = Node({"enum": []}, {"enum": []})
NEVER: Term = (Claim(_NOTHING, True),)


def term(claims: Iterable[Claim]) -> Term:
    """In a normal form, so that equal terms are mostly found to be."""
    kept: dict[Node, bool] = {}
    for node, holds in claims:
        if node is _ANYTHING or node is _NOTHING:
            if holds == (node is _NOTHING):
                return NEVER
        elif kept.setdefault(node, holds) != holds:
            return NEVER
    return tuple(map(Claim._make, kept.items()))


class Document:
    def __init__(self, root: dict[str, Any]) -> None:
        dialect = str(root.get("$schema"))
        self.draft = next((draft for name, draft in _DRAFTS.items() if name in dialect), 2020)
        self._places: dict[str, Any] = {_ROOT: root}
        self._bases: dict[int, str] = {}
        self._nodes: dict[int, tuple[Any, Node]] = {}  # keeps each schema alive, and so its id
        self._index(root, _ROOT)
        self._bundled = len(set(self._bases.values())) > 1

    def node(self, schema: Any) -> Node:
        if isinstance(schema, bool):
            return _ANYTHING if schema else _NOTHING
        if not isinstance(schema, dict):
            raise ValueError(f"a schema must be an object or a boolean, not {str(schema)[:50]}")
        if id(schema) not in self._nodes:
            self._nodes[id(schema)] = schema, self._read(schema)
        return self._nodes[id(schema)][1]

    def target(self, node: Node) -> Node:
        return self.node(self._find(node.base, node.keywords["$ref"]))

    def referent(self, schema: dict[str, Any]) -> Any:
        """What its `$ref` points to, as written, or None."""
        try:
            return self._find(self._bases.get(id(schema), _ROOT), schema["$ref"])
        except ValueError:
            return None

    def _find(self, base: str, reference: str) -> Any:
        address, fragment = _resolved(base, reference)
        if address not in self._places:
            raise ValueError(f"$ref {reference[:200]!r} is to another document; put it in $defs")
        try:
            if fragment and not fragment.startswith("/"):
                return self._places[f"{address}#{fragment}"]
            schema = self._places[address]
            for step in unquote(fragment).split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                schema = schema[int(name) if type(schema) is list and name.isdecimal() else name]
        except (LookupError, TypeError):
            raise ValueError(f"$ref {reference[:200]!r} points to nothing") from None
        return schema

    def _read(self, schema: dict[str, Any]) -> Node:
        keywords = {key: _checked(key, value) for key, value in schema.items() if key in _KEYWORDS}
        for key in ("$dynamicRef", "$recursiveRef"):  # in one resource, each is a plain $ref
            if key in keywords:
                if self._bundled or "$ref" in keywords:
                    raise ValueError(f"{key} is not supported beside $ref, or across several $id")
                keywords["$ref"] = keywords.pop(key)
        if not keywords:
            return _ANYTHING
        binding = {
            key: value
            for key, value in keywords.items()
            if _KEYWORDS[key][1] <= self.draft < _DROPPED.get(key, 9999)
        }
        if "$ref" in keywords and self.draft <= 7:
            binding = {"$ref": keywords["$ref"]}
        node = Node(keywords, binding, self._bases.get(id(schema), _ROOT))
        match schema:
            case {"discriminator": {"propertyName": str(tag)}}:
                node.tag = tag
        return self.target(node) if list(keywords) == ["$ref"] else node

    def _index(self, schema: Any, base: str) -> None:
        if isinstance(schema, list):
            for item in schema:
                self._index(item, base)
        if not isinstance(schema, dict):
            return
        name = schema.get("$id", schema.get("id") if self.draft == 4 or not self._bases else None)
        if isinstance(name, str) and not (self._bases and self.draft <= 7 and "$ref" in schema):
            base, anchor = _resolved(base, name)
            self._places.setdefault(base, schema)
            self._places.setdefault(f"{base}#{anchor}", schema)
        for key in ("$anchor", "$dynamicAnchor"):
            if isinstance(schema.get(key), str):
                self._places.setdefault(f"{base}#{schema[key]}", schema)
        self._bases[id(schema)] = base
        for key, value in schema.items():
            if key not in ("const", "enum", "default", "examples"):
                by_name = key in _BY_NAME and isinstance(value, dict)
                self._index(list(value.values()) if by_name else value, base)


def _resolved(base: str, reference: str) -> tuple[str, str]:
    if reference.startswith("#"):  # urljoin would lose a base such as a URN
        return base, reference[1:]
    address, fragment = urldefrag(urljoin(base, reference))
    if len(address) > 2000:
        raise ValueError("an $id or $ref has over 2000 characters")
    return address, fragment


def _checked(key: str, value: Any) -> Any:
    sound = type(value) in _KEYWORDS[key][0]
    if sound and key.startswith(("min", "max")) and key.endswith(_COUNTS):
        sound = value >= 0 and value % 1 == 0
        value = int(value)
    elif sound and key == "type":
        value = [value] if isinstance(value, str) else value
        sound = _all_texts(value) and set(value) <= _TYPES
    elif key == "const":
        value = [value]  # as an enum is
    elif sound and key == "required":
        sound = _all_texts(value)
    elif sound and key in ("dependencies", "dependentRequired"):
        sound = all(_all_texts(each) for each in value.values() if isinstance(each, list))
    elif sound and key == "multipleOf":
        sound = value > 0
    if not sound:
        raise ValueError(f"{key} cannot be {str(value)[:50]}")
    return value


def _all_texts(values: list[Any]) -> bool:
    return all(isinstance(value, str) for value in values)
