"""`response_format` and `structured_outputs`: each of their forms becomes one Lark grammar."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from llguidance import regex_to_lark
from pydantic import ConfigDict, Field, model_validator

from ..errors import RequestError
from ..fields import Text, encodable
from ..options import Options
from .gbnf.convert import from_gbnf
from .gbnf.syntax import is_gbnf
from .lark import from_lark, is_lark
from .limits import MAX_LARK_LENGTH, MAX_SCHEMA_LENGTH, bounded
from .native import to_json
from .schema.convert import schema_rule


@dataclass(frozen=True)
class Grammar:
    lark: str
    param: str  # the field that it came from
    shared: bool = False  # many requests bring it, so it is compiled once for all of them
    is_json: bool = False  # it was written from a schema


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
        return _grammar("structured_outputs", self._lark, is_json=self.json_ is not None)

    def _lark(self) -> str:
        if self.regex is not None:
            if (len(self.regex) - len(self.regex.rstrip("\\"))) % 2:
                raise ValueError("the regex ends in a lone backslash")
            return bounded(f"start: /{regex_to_lark(self.regex, 'dw')}/")
        if self.choice is not None:
            return bounded("start: CHOICE\nCHOICE: " + " | ".join(map(to_json, self.choice)))
        if self.grammar is not None:
            return _from_grammar(bounded(self.grammar))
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
        return _grammar("response_format", lambda: _from_schema(schema), is_json=True)


def _grammar(param: str, write: Callable[[], str], is_json: bool) -> Grammar:
    try:
        return Grammar(encodable(bounded(write(), MAX_LARK_LENGTH)), param, is_json=is_json)
    except ValueError as error:
        raise RequestError(param, str(error)) from None


def _from_grammar(text: str) -> str:
    text = text.removeprefix("\ufeff")  # as some editors save a file
    if is_gbnf(text):
        return from_gbnf(text)
    if is_lark(text):
        return from_lark(text)
    raise ValueError("is neither Lark with a rule `start`, nor GBNF with a rule `root`")


def _from_schema(schema: Any) -> str:
    try:
        if isinstance(schema, str):
            schema = json.loads(bounded(schema, MAX_SCHEMA_LENGTH).removeprefix("\ufeff"))
    except (json.JSONDecodeError, RecursionError) as error:
        raise ValueError(f"the schema is not valid JSON: {error}") from None
    return "start: " + schema_rule(schema)
