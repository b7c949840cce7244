"""The one path that every schema takes.

llguidance's compiler gets each schema that it enforces, since released replies rest on its masks.
Only the others are rewritten.
"""

import json
from typing import Any, NamedTuple

from ...fields import encodable
from ..limits import MAX_GRAMMAR_LENGTH, MAX_SCHEMA_LENGTH, Budget, Cache, bounded
from ..native import on_new_stack, to_json
from .direct import NotDirect, check, direct
from .writer import NoValue, rewritten


class _Converted(NamedTuple):
    lark: str
    steps: int


_COMPILE_STEPS = 200
_PROSE = {"description", "markdownDescription", "title", "$comment"}
_CONVERTED: Cache[_Converted] = Cache(16_000_000)  # characters


def schema_rule(schema: Any, budget: Budget | None = None) -> str:
    """The body of a Lark rule that allows only values that are valid under the schema.

    Raises ValueError, which names the keyword. The schemas of one request share a `budget`.
    """
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise ValueError("a JSON schema must be an object")
    try:
        text = to_json(schema)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the schema is not valid JSON: {error}") from None
    converted = _CONVERTED.get(encodable(bounded(text, MAX_SCHEMA_LENGTH)))
    if converted is None:
        converted = on_new_stack(_convert, text)
        _CONVERTED.put(text, converted, len(text) + len(converted.lark) + 500)
    if budget is not None:
        budget.spend(converted.steps)  # also when it was cached, so that the verdict is the same
    return converted.lark


def _convert(text: str) -> _Converted:
    schema = json.loads(text)
    if len(text) > MAX_GRAMMAR_LENGTH:
        schema = _without_prose(schema)
        bounded(to_json(schema))
    budget = Budget()
    budget.spend(_COMPILE_STEPS)
    try:
        return _Converted(direct(schema), budget.spent)
    except NotDirect as error:
        reason = str(error)
    try:
        return _Converted(check(rewritten(schema, budget)), budget.spent)
    except NoValue as error:
        raise ValueError(f"allows no value that can be enforced: {str(error) or reason}") from None


def _without_prose(node: Any) -> Any:
    if isinstance(node, list):
        return list(map(_without_prose, node))
    if not isinstance(node, dict):
        return node
    return {
        key: value if key in ("const", "enum") else _without_prose(value)
        for key, value in node.items()
        if not (key in _PROSE and isinstance(value, str))
    }
