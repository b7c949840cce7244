"""Read a tool's schema as far as the syntaxes need to whose arguments are not JSON.

Whatever is not understood here is left whole to the grammar for JSON.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

from ..tools import Function

_REMARKS = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_REMARKS |= {"$schema", "$comment", "$defs", "definitions"}
_MOST_BRANCHES = 64


@dataclass(frozen=True)
class Strings:
    """The strings that a schema allows: some `choices`, or else any of some lengths."""

    choices: list[str] | None = None
    shortest: int = 0
    longest: int | None = None


def arguments_schema(function: Function) -> dict[str, Any]:
    """What a call's arguments must meet."""
    if not function.strict:
        return {"type": "object"}
    if "parameters" not in function.model_fields_set or not function.parameters:
        return {"type": "object", "properties": {}, "additionalProperties": False}
    return {"type": "object", **function.parameters}


def has_only(schema: Any, *keywords: str) -> bool:
    return isinstance(schema, dict) and schema.keys() - _REMARKS <= set(keywords)


class Shapes:
    def __init__(self, root: dict[str, Any]) -> None:
        self.root = root

    def followed(self, schema: Any) -> Any:
        """What a schema refers to, if it says nothing of its own."""
        for _ in range(_MOST_BRANCHES):
            if not (has_only(schema, "$ref", "type") and "$ref" in schema):
                break
            target = self._at(schema["$ref"])
            if target is None or schema.get("type") not in (None, target.get("type")):
                break
            schema = target
        return schema

    def _at(self, reference: Any) -> dict[str, Any] | None:
        base, *path = str(reference).split("/")
        node: Any = self.root if base == "#" else None
        for step in path:
            key = unquote(step).replace("~1", "/").replace("~0", "~")
            node = node.get(key) if isinstance(node, dict) else None
        return node if isinstance(node, dict) else None

    def branches(self, schema: Any) -> list[Any]:
        """Schemas that together allow the same values, each with at most one type."""
        found: list[Any] = []
        pending = [schema]
        for _ in range(_MOST_BRANCHES):
            if not pending:
                return found
            node = self.followed(pending.pop())
            if has_only(node, "anyOf") and isinstance(node.get("anyOf"), list):
                pending += reversed(node["anyOf"])
            elif isinstance(node, dict) and isinstance(node.get("type"), list):
                pending += [{**node, "type": kind} for kind in reversed(node["type"])]
            else:
                found.append(node)
        return [schema]

    def types(self, schema: Any) -> set[str]:
        """The types that its values may have, as far as it names them."""
        nodes = [node for node in self.branches(schema) if isinstance(node, dict)]
        named = {node["type"] for node in nodes if isinstance(node.get("type"), str)}
        return named | {"string" for node in nodes if strings_of(node)}

    def text_of(self, schema: Any) -> tuple[Strings | None, bool]:
        """Its strings, if it has no other value but perhaps null; and whether it has that."""
        branches = self.branches(schema)
        others = [node for node in branches if type_of(node) != "null"]
        nullable = any(allows_null(node) for node in branches)
        return strings_of(others[0]) if len(others) == 1 else None, nullable

    def alone(self, schema: Any) -> Any:
        """A part of the root as a schema of its own, with what it refers to."""
        moved = _moved(schema)
        return schema if moved == schema else {**moved, "$defs": {"root": _moved(self.root)}}


def type_of(schema: Any) -> Any:
    return schema.get("type") if isinstance(schema, dict) else None


def allows_null(schema: Any) -> bool:
    simple = has_only(schema, "type", "enum", "minLength", "maxLength")
    return simple and type_of(schema) == "null" and None in schema.get("enum", [None])


def strings_of(schema: Any) -> Strings | None:
    """None unless it allows only strings, and says no more of them than `Strings` can."""
    if type_of(schema) == "string" and has_only(schema, "type", "minLength", "maxLength"):
        lengths = schema.get("minLength", 0), schema.get("maxLength")
        return Strings(None, *lengths) if set(map(type, lengths)) <= {int, type(None)} else None
    if type_of(schema) in ("string", None) and any(
        has_only(schema, "type", keyword) for keyword in ("enum", "const")
    ):
        listed = [schema["const"]] if "const" in schema else schema.get("enum")
        if isinstance(listed, list):
            choices = [each for each in listed if isinstance(each, str)]
            if choices and (len(choices) == len(listed) or "type" in schema):
                return Strings(choices)
    return None


def members_of(schema: Any) -> tuple[dict[str, Any], Collection[str]] | None:
    """An object's properties and which are required, unless it has any other rule."""
    if not has_only(schema, "type", "properties", "required", "additionalProperties"):
        return None
    properties = schema.get("properties", {})
    required = schema.get("required", [])
    if not (isinstance(properties, dict) and isinstance(required, list)):
        return None
    others = schema.get("additionalProperties", True)
    unlisted = {key: others for key in map(str, required) if key not in properties}
    possible = {k: v for k, v in properties.items() if v is not False or k in required}
    return possible | unlisted, frozenset(map(str, required))


def _moved(node: Any, by_name: bool = False) -> Any:
    """With its references changed for a root that lies at $defs/root."""
    if isinstance(node, list):
        return list(map(_moved, node))
    if not isinstance(node, dict):
        return node
    moved = {}
    for key, value in node.items():
        if not by_name and key == "$ref" and str(value).startswith("#"):
            moved[key] = "#/$defs/root" + value[1:]
        elif not by_name and key in ("const", "enum"):
            moved[key] = value
        else:
            moved[key] = _moved(value, not by_name and key in ("properties", "$defs"))
    return moved
