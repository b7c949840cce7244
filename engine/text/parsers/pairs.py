"""The grammar of arguments that are written as pairs of a key and a value, and not as JSON.

Every such syntax is read with JSON as a second way to write a value. So a rule that the syntax's
own way cannot be held to, such as a pattern, is still enforced.
"""

import re
from typing import Any

from ....sampler.grammar.limits import Budget
from ....sampler.grammar.native import to_json
from ....sampler.grammar.schema.convert import schema_rule
from .lark import NOTHING, Lark, either
from .shapes import Shapes, Strings, allows_null, has_only, members_of, strings_of, type_of
from .syntaxes import Pairs

# Counting a bare text's characters takes about eight of the lexer's 250,000 states for each.
_MOST_COUNTED = 10_000
_MOST_DEMANDED = 1000  # compiling searches for a text of the least length
_NUMBER = r"/-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/"
_CONSTANT = "/true|false|null|True|False|None/"
_SINGLE_QUOTED = r"""/'([^'\\]|\\[\\'"nrtbf])*'/"""
_DOUBLE_QUOTED = r"""/"([^"\\]|\\[\\'"nrtbf])*"/"""


def any_pairs(lark: Lark, pairs: Pairs) -> str:
    """Any keys, with any values."""
    if pairs.values == "bare":
        value = f"{lark.markup(pairs.before_value)} {lark.text_until(pairs.after_value, pairs.pad)}"
        if pairs.before_json:
            anything = lark.rule(schema_rule({}))
            closed = f"{anything} {lark.markup(pairs.after_value)}"
            value = either(value, f"{lark.markup(pairs.before_json)} {closed}")
    else:
        value = f"{lark.markup(pairs.before_value)} {_any_literal(lark, pairs)}"
    pair = lark.rule(f"{lark.markup(pairs.before_key)} /{_key_pattern(pairs)}/ {value}")
    return f"({pair} ({lark.markup(pairs.between)} {pair})*)? {lark.markup(pairs.end)}"


def _key_pattern(pairs: Pairs) -> str:
    """A key cannot hold what ends it, nor start as a value or the arguments' end does."""
    return rf"""[^\x00-\x20"'<>{{}}\[\](),:=][^\n{pairs.before_value[0]}]*"""


def _comma(pairs: Pairs) -> str:
    return "/, ?/" if pairs.values == "python" else '","'


def _any_literal(lark: Lark, pairs: Pairs) -> str:
    def write() -> str:
        value = _any_literal(lark, pairs)
        if pairs.values == "python":
            key = string = either(_SINGLE_QUOTED, _DOUBLE_QUOTED)
            colon = "/: ?/"
        else:
            key = f"/{_key_pattern(pairs)}/"
            string = f"{lark.markup(pairs.quote)} {lark.text_until(pairs.quote)}"
            colon = '":"'
        comma = _comma(pairs)
        member = f"{key} {colon} {value}"
        array = f'"[" ({value} ({comma} {value})*)? "]"'
        return either(
            string, _NUMBER, _CONSTANT, array, f'"{{" ({member} ({comma} {member})*)? "}}"'
        )

    return lark.define("literal", write)


def bare_text(shapes: Shapes, schema: Any, pairs: Pairs) -> tuple[Strings | None, bool]:
    """Under `strict`: the strings that are written bare, or None for JSON; and whether null is."""
    strings, nullable = shapes.text_of(schema)
    return strings if strings and _fit(strings, pairs.after_value) else None, nullable


def _fit(strings: Strings, end: str) -> bool:
    if strings.shortest > _MOST_DEMANDED or (strings.longest or 0) > _MOST_COUNTED:
        return False
    return not any(end in choice for choice in strings.choices or ())


def _texts(strings: Strings) -> str | None:
    if strings.choices is not None:
        return " | ".join(map(to_json, strings.choices))
    if strings == Strings():
        return None
    return f"/(?s:.{{{strings.shortest},{'' if strings.longest is None else strings.longest}}})/"


class StrictPairs:
    """The listed properties, in order, with values that meet their schemas."""

    def __init__(self, lark: Lark, pairs: Pairs, schema: dict[str, Any], budget: Budget) -> None:
        self._lark = lark
        self._pairs = pairs
        self._shapes = Shapes(schema)
        self._budget = budget
        self._seen: list[Any] = []  # rules are keyed by id, which holds while the object lives

    def arguments(self) -> str:
        """Raises ValueError."""
        schema = self._shapes.followed(self._shapes.root)
        if (written := self._members(schema)) is None:
            raise ValueError(
                "this model writes arguments one by one, so at their top level only properties "
                "with plain names, required and additionalProperties can be enforced"
            )
        return written

    def _members(self, schema: Any) -> str | None:
        lark = self._lark
        pairs = self._pairs
        members = members_of(schema)
        if members is None or not all(re.fullmatch(_key_pattern(pairs), key) for key in members[0]):
            return None
        properties, required = members
        keys = sorted(properties, key=str.lower) if pairs.sorted_keys else list(properties)
        # What may follow from each key on: if a pair has been written before it, and if none has.
        later = first = NOTHING
        for key in reversed(keys):
            pair = f"{self._pair(key, properties[key])} {later}"
            following = f"{lark.markup(pairs.between)} {pair}"
            first = lark.rule(pair if key in required else f"{pair} | {first}")
            later = lark.rule(following if key in required else f"{following} | {later}")
        return f"{first} {lark.markup(pairs.end)}"

    def _pair(self, key: str, schema: Any) -> str:
        lark = self._lark
        pairs = self._pairs
        strings, nullable = bare_text(self._shapes, schema, pairs)
        before = pairs.before_value
        if pairs.values == "bare" and strings is not None:
            texts = _texts(strings)
            if texts and nullable:
                texts += ' | "null" | "None"'
            value = lark.text_until(pairs.after_value, pairs.pad, texts)
            if nullable and pairs.before_json:
                null = lark.markup(f"{pairs.before_json}null{pairs.after_value}")
                value = either(f"{lark.markup(before)} {value}", null)
                before = ""
        else:
            before = pairs.before_json or before
            value = f"{self._value(schema)} {lark.markup(pairs.pad + pairs.after_value)}"
        name = f"{lark.markup(pairs.before_key)} {to_json(key)} {lark.markup(before)}"
        return lark.rule(f"{name} {value}")

    def _value(self, schema: Any) -> str:
        schema = self._shapes.followed(schema)
        self._seen.append(schema)
        return self._lark.define((self, id(schema)), lambda: self._choices(schema))

    def _choices(self, schema: Any) -> str:
        branches = self._shapes.branches(schema)
        others = [branch for branch in branches if type_of(branch) != "null"]
        choices = ['"None"'] if any(map(allows_null, branches)) else []
        if self._pairs.values != "bare" and len(others) == 1 and (own := self._literal(others[0])):
            return either(own, *choices, *['"null"'] * len(choices))
        # None of these starts as any JSON does, so the lexer never has to choose between them.
        for branch in others:
            if type_of(branch) == "boolean" and has_only(branch, "type"):
                choices += ['"True"', '"False"']
            elif self._pairs.values == "python" and (strings := strings_of(branch)):
                choices += _single_quoted(strings)
        if schema is False:
            raise ValueError("a required property allows no value")
        return either(
            self._lark.rule(schema_rule(self._shapes.alone(schema), self._budget)), *choices
        )

    def _literal(self, schema: Any) -> str | None:
        """A string, an array or an object in the syntax's own way, if that can hold the rules."""
        lark = self._lark
        quote = self._pairs.quote
        if quote and (strings := strings_of(schema)) and _fit(strings, quote):
            return f"{lark.markup(quote)} {lark.text_until(quote, texts=_texts(strings))}"
        if type_of(schema) == "array" and has_only(schema, "type", "items"):
            if isinstance(items := schema.get("items"), dict) and items:
                item = self._value(items)
                return f'"[" ({item} ({_comma(self._pairs)} {item})*)? "]"'
        elif quote and type_of(schema) == "object" and schema.get("properties"):
            return (members := self._members(schema)) and f'"{{" {members}'
        return None


def _single_quoted(strings: Strings) -> list[str]:
    if strings == Strings():
        return [_SINGLE_QUOTED]
    return [to_json(f"'{each}'") for each in strings.choices or () if not {*each} & {*"'\\"}]
