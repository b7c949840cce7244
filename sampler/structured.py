"""`response_format` and `structured_outputs`: each of their forms becomes one Lark grammar."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark
from pydantic import ConfigDict, Field, model_validator

from .errors import RequestError
from .fields import Text, encodable
from .options import Options

MAX_GRAMMAR_LENGTH = 200_000  # characters

# Between two tokens of JSON: one space, or a new line and its indent. So whitespace cannot loop.
_WHITESPACE = r"\x20|\n[\x20\t]{0,8}"
_SAMPLING_ATTRIBUTE = re.compile(r"^\s*[?!]?[\w-]+\[[^\]\n]*\btemperature\s*=", re.MULTILINE)


@dataclass(frozen=True)
class Grammar:
    lark: str
    param: str  # the field that it came from


class _Spelt(Options):
    """For the fields `json` and `schema`, whose names pydantic's own methods have taken."""

    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)


class StructuredOutputs(_Spelt):
    """Exactly one of the four."""

    NEUTRAL: ClassVar = {
        "disable_any_whitespace": [False],
        "disable_additional_properties": [False],
        "whitespace_pattern": [],
        "structural_tag": [],
    }

    json_: Annotated[Any, Field(alias="json")] = None  # a schema, or its text
    regex: Text | None = None
    choice: Annotated[list[Text], Field(min_length=1, fail_fast=True)] | None = None
    grammar: Text | None = None  # Lark, or GBNF

    @model_validator(mode="after")
    def _just_one(self) -> Self:
        if len(self.model_fields_set) != 1:
            raise ValueError("must have exactly one of json, regex, choice and grammar")
        return self

    def as_grammar(self) -> Grammar:
        try:
            return Grammar(_bounded(self._lark()), "structured_outputs")
        except ValueError as error:
            raise RequestError("structured_outputs", str(error)) from None

    def _lark(self) -> str:
        if self.regex is not None:
            return f"start: /{regex_to_lark(self.regex, 'dw')}/"
        if self.choice is not None:
            return "start: CHOICE\nCHOICE: " + " | ".join(map(_json, self.choice))
        if self.grammar is not None:
            return _from_grammar(_bounded(self.grammar))
        return _from_schema(self.json_)


class JsonSchema(_Spelt):
    IGNORED = frozenset({"name", "description", "strict"})  # a schema is always strict here

    schema_: Annotated[dict[str, Any], Field(alias="schema")]


class ResponseFormat(Options):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("json_schema goes with the type json_schema, and only with it")
        return self

    def grammar(self) -> Grammar | None:
        if self.type == "text":
            return None
        schema = self.json_schema.schema_ if self.json_schema else {"type": "object"}
        try:
            return Grammar(_bounded(_from_schema(schema)), "response_format")
        except ValueError as error:
            raise RequestError("response_format", str(error)) from None


def _bounded(text: str) -> str:
    if len(text) > MAX_GRAMMAR_LENGTH:
        raise ValueError(f"has {len(text)} characters; the limit is {MAX_GRAMMAR_LENGTH}")
    return encodable(text)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))


def _from_grammar(text: str) -> str:
    if _SAMPLING_ATTRIBUTE.search(text):
        raise ValueError("a rule cannot set the temperature")
    try:
        return any_to_lark(text)
    except Exception as error:  # the converter raises all kinds
        raise ValueError(f"is neither Lark with a rule `start`, nor GBNF: {error}") from None


def _from_schema(schema: Any) -> str:
    try:
        if isinstance(schema, str):
            schema = json.loads(_bounded(schema))
        if not isinstance(schema, dict):
            raise ValueError("a JSON schema must be an object")
        for part in _objects(schema):
            _check_enforceable(part)
        return "start: %json " + _json(schema | {"x-guidance": {"whitespace_pattern": _WHITESPACE}})
    except (json.JSONDecodeError, TypeError, RecursionError) as error:
        raise ValueError(f"the schema is not valid JSON: {error}") from None


def _objects(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _objects(item)


def _check_enforceable(schema: dict[str, Any]) -> None:
    """Refuse what llguidance would accept, though a reply could then break the schema."""
    if "x-guidance" in schema:
        raise ValueError("x-guidance is not supported")
    fewest, required = schema.get("minProperties"), schema.get("required")
    named = len(required) if isinstance(required, list) else 0
    if isinstance(fewest, int | float) and fewest > named + 1:
        raise ValueError("minProperties cannot be enforced here, since a key could repeat")
    listed = schema.get("enum")
    for value in [schema.get("const"), *(listed if isinstance(listed, list) else [])]:
        if isinstance(value, int) and abs(value) > 2**53:
            raise ValueError("const and enum cannot hold an integer beyond 2^53")
