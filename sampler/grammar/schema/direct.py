"""Hand a JSON schema to llguidance's own compiler, if that enforces all of it.

It refuses most of what it cannot enforce. This covers the cases where it would accept a schema and
still allow a reply that breaks it: each is narrowed to something safe, or left to be rewritten.
"""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from llguidance import LLParserLimits

from ..limits import MAX_GRAMMAR_LENGTH, MAX_LARK_LENGTH, bounded
from ..native import bytes_vocabulary, compile_lark, explain, to_json
from .formats import FORMATS
from .growth import expanded_size

# Between two tokens: one space, or a new line and its indent. So whitespace cannot loop.
WHITESPACE = r"\x20|\n[\x20\t]{0,8}"
_OPTIONS = {
    "whitespace_pattern": WHITESPACE,
    # No \u: spelt with it, a listed property would pass for an additional one.
    "json_allowed_escapes": 'nrbtf\\"',
}
_NEEDS_U_ESCAPE = re.compile(r"[\x00-\x07\x0b\x0e-\x1f\x7f]")
_DATA = {"const", "enum", "default", "examples"}
_BY_NAME = {"properties", "patternProperties", "$defs", "definitions"}
_APPLICATORS = {"const", "enum", "allOf", "anyOf", "oneOf", "$ref"}
_MOST_NODES = 200_000
_EXACT = 2**53  # llguidance holds numbers as doubles
_BOUNDS = {"minimum": 1, "exclusiveMinimum": 1, "maximum": -1, "exclusiveMaximum": -1}  # inwards
_SOUND_FORMATS = {"ipv4", "ipv6", "uuid", "unknown"}  # llguidance's others allow invalid values
_LIMITS = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)


class NotDirect(ValueError):
    """Says what llguidance would not enforce."""


def direct(schema: dict[str, Any], spaced: bool = True) -> str:
    """The body of a Lark rule. Call it on a thread with a large stack."""
    options = _OPTIONS if spaced else {"whitespace_flexible": False}
    body = "%json " + to_json({**_prepared(schema), "x-guidance": options})
    if expanded_size(schema) > _MOST_NODES:
        raise NotDirect("would expand too far")
    if len(body) > 2 * MAX_GRAMMAR_LENGTH:  # rewriting spells each format only once
        raise NotDirect("has too many formats")
    return check(body)


def check(body: str) -> str:
    matcher = compile_lark(bytes_vocabulary(), "start: " + bounded(body, MAX_LARK_LENGTH), _LIMITS)
    # Each warning is about something that it would ignore.
    if problem := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
        raise NotDirect(explain(problem))
    return body


def _prepared(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_prepared, node))
    if not isinstance(node, dict):
        return node
    schema: dict[str, Any] = {}
    for key, value in node.items():  # unknown keys too, since a $ref can point into them
        if key in _BY_NAME and isinstance(value, dict):
            schema[key] = {name: _prepared(part) for name, part in value.items()}
        elif not (key == "uniqueItems" and value is False):
            schema[key] = value if key in _DATA else _prepared(value)
    for key in ("minimum", "maximum"):  # draft 4's flags, as the numbers of later drafts
        if key in schema and schema.get(f"exclusive{key.title()}") is True:
            schema[f"exclusive{key.title()}"] = schema[key]
    _refuse_unenforceable(schema)
    _refuse_misread(schema)
    _narrow_bounds(schema)
    _spell_format(schema)
    return schema


def _spell_format(schema: dict[str, Any]) -> None:
    name = schema.get("format")
    parts = schema.get("allOf", [])
    if isinstance(name, str) and name not in _SOUND_FORMATS and isinstance(parts, list):
        del schema["format"]
        if name in FORMATS:
            schema["allOf"] = parts + [{"pattern": pattern} for pattern in FORMATS[name]]


def _refuse_unenforceable(schema: dict[str, Any]) -> None:
    if "x-guidance" in schema:
        raise ValueError("x-guidance is not supported")
    fewest = schema.get("minProperties")
    required = schema.get("required")
    named = len(set(map(str, required))) if isinstance(required, list) else 0
    closed = schema.get("additionalProperties") is False and "patternProperties" not in schema
    if isinstance(fewest, int | float) and fewest > named + 1 and not closed:
        raise NotDirect("minProperties cannot be enforced here, since a key could repeat")
    names = schema.get("properties")
    spelt = {key: schema.get(key) for key in ("const", "enum", "required")}
    spelt["properties"] = list(names) if isinstance(names, dict) else []
    for key, value in spelt.items():
        for leaf in _leaves(value):
            if isinstance(leaf, int) and abs(leaf) > _EXACT:
                raise NotDirect(f"{key} cannot hold an integer beyond 2^53")
            if isinstance(leaf, str) and _NEEDS_U_ESCAPE.search(leaf):
                raise NotDirect(f"{key} cannot hold a control character that has no short escape")


def _refuse_misread(schema: dict[str, Any]) -> None:
    """llguidance reads the keywords on each side of an applicator apart."""
    order = [key for key in schema if key in {"items", "additionalItems", *_APPLICATORS}]
    is_tuple = isinstance(schema.get("items"), list)
    if "additionalItems" in schema:
        apart = is_tuple and abs(order.index("items") - order.index("additionalItems")) > 1
        if apart or "prefixItems" in schema:
            raise NotDirect("additionalItems would be misread")
    parts = [schema, *_branches(schema, "allOf")]
    options = _branches(schema, "anyOf") + _branches(schema, "oneOf")
    for key, inwards in _BOUNDS.items():
        # What `_narrow_bounds` mends, but with the two bounds in different schemas.
        near = [part for part in parts + options if _is_whole_and_exclusive(part, key)]
        for part, other in itertools.product(near[:16], parts + options):
            ends = [end for far, end in _bounds(other).items() if _BOUNDS[far] != inwards]
            close = any(0 < (end - part[key]) * inwards < 1 for end in ends)
            if close and part is not other and (part in parts or other in parts):
                raise NotDirect(f"{key} would be misread")


def _branches(schema: dict[str, Any], key: str) -> list[dict[str, Any]]:
    parts = schema.get(key)
    return [part for part in parts if isinstance(part, dict)] if isinstance(parts, list) else []


def _bounds(schema: dict[str, Any]) -> dict[str, float]:
    return {key: schema[key] for key in _BOUNDS if type(schema.get(key)) in (int, float)}


def _is_whole_and_exclusive(schema: dict[str, Any], key: str) -> bool:
    return key.startswith("exclusive") and _bounds(schema).get(key, 0.5) % 1 == 0


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in [*value, *value.values()] if isinstance(value, dict) else value:
            yield from _leaves(item)
    else:
        yield value


def _narrow_bounds(schema: dict[str, Any]) -> None:
    bounds = {key: _BOUNDS[key] for key in _bounds(schema)}
    for key, inwards in bounds.items():
        if schema[key] * inwards >= _EXACT:
            raise NotDirect(f"{key} cannot leave only numbers beyond 2^53")
        if -math.inf < schema[key] * inwards <= -_EXACT:
            schema[key] = (1 - _EXACT) * inwards
    for key, inwards in bounds.items():
        # An exclusive bound at an integer lets that integer through, if the range is under 1.
        gaps = [(schema[far] - schema[key]) * inwards for far in bounds if bounds[far] != inwards]
        if _is_whole_and_exclusive(schema, key) and 0 < min(gaps, default=1) < 1:
            step = 10.0 ** (math.floor(math.log10(min(gaps))) - 6)
            schema[key] += inwards * max(step, math.ulp(schema[key]))
