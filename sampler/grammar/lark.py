"""Check a user's Lark grammar, and send each schema in it the way that every schema goes."""

import json
import re

from .limits import Budget
from .schema.convert import schema_rule

_START = re.compile(r"^[ \t]*(?:%llguidance\b|!?\??start\b(?!-))", re.MULTILINE)
# Comments, strings, regexes and special tokens are matched only so that they are passed over.
# One that is never closed takes the rest, or the search would be quadratic.
_PARTS = re.compile(
    r"""(?:\#|//)[^\n]* | "(?:\\.|[^"\\])*"? | /(?:\\.|[^/\\])*/? | <[^<>\s]+>
    | (?P<json>%json)\s* | (?P<temperature>[\[,]\s*temperature\s*=)""",
    re.VERBOSE | re.DOTALL,
)


def is_lark(text: str) -> bool:
    return _START.search(text) is not None


def from_lark(text: str) -> str:
    budget = Budget()
    pieces = []
    copied = position = 0
    while part := _PARTS.search(text, position):
        position = part.end()
        if part["temperature"]:
            raise ValueError("a rule cannot set the temperature")
        if part["json"]:
            try:
                schema, position = json.JSONDecoder().raw_decode(text, position)
            except (json.JSONDecodeError, RecursionError) as error:
                raise ValueError(f"the schema after %json is not valid JSON: {error}") from None
            pieces += [text[copied : part.start()], schema_rule(schema, budget)]
            copied = position
    return "".join([*pieces, text[copied:]])
