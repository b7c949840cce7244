"""The record of one finished request: a line of JSON, which docs/verify.md defines.

Every later release must read what this one writes. So a record holds the API's own shapes and no
type of the engine's, and a change takes a new version, unless it adds an optional field. What is
read is not trusted.
"""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from ...engine.request import Request, Update
from ...engine.text.template import is_template
from ...sampler.options import first_problem
from ..api.bodies import Addressed
from ..api.endpoint import Endpoint, Exchange
from ..api.pieces import PIECE, encoded, spread
from ..api.table import ENDPOINTS

VERSION = 2

Mode = Literal["portable", "deterministic", "unchecked"]
_Ids = Annotated[list[int], Field(fail_fast=True)]


class RecordError(ValueError):
    """A line is no record that this release can read."""


class _Stored(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)


class Setup(_Stored):
    """The options that the fingerprint depends on, besides the model."""

    revision: str | None
    load_format: Literal["auto", "safetensors", "dummy"]
    dtype: Literal["auto", "bfloat16", "float16", "float32"]
    max_model_len: Annotated[int, Field(ge=1)]
    chat_template: str | None  # its text, if it replaced the model's own
    mode: Mode
    # From version 2 on. Those that are None are not written.
    arithmetic: str | None = None  # its name
    tokenizer: str | None = None  # if it replaced the model's own
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    quantization: str | None = None

    @field_validator("chat_template")
    @classmethod
    def _is_no_path(cls, text: str | None) -> str | None:
        if text is not None and not is_template(text):
            raise ValueError("must be the text of a Jinja template")
        return text


class Record(_Stored):
    version: int
    model: Annotated[str, Field(min_length=1)]
    setup: Setup
    system_fingerprint: str
    fingerprint_parts: dict[str, str] | None = None  # from version 2 on; they explain a mismatch
    route: str
    request: dict[str, Any]
    prompt_token_ids: Annotated[list[_Ids], Field(fail_fast=True)]  # [prompts, tokens]
    drawn_token_ids: Annotated[list[list[_Ids]], Field(fail_fast=True)]  # [prompts, candidates, _]
    reply: dict[str, Any]

    @field_validator("route")
    @classmethod
    def _is_served(cls, route: str) -> str:
        if route not in ENDPOINTS:
            raise ValueError(f"must be one of {', '.join(ENDPOINTS)}")
        return route

    @property
    def endpoint(self) -> Endpoint:
        return ENDPOINTS[self.route]

    @classmethod
    def parse(cls, line: bytes) -> Self:
        try:
            fields = json.loads(line.decode("utf-8-sig"), object_pairs_hook=_unambiguous)
        except json.JSONDecodeError as error:
            problem = f"{error.msg.removesuffix(' at')} at column {error.pos + 1}"
            raise RecordError(f"not JSON, or cut short: {problem}") from None
        except UnicodeDecodeError as error:
            raise RecordError(f"not UTF-8, at byte {error.start + 1}") from None
        except (ValueError, RecursionError) as error:
            raise RecordError(str(error)) from None
        version = fields.get("version") if isinstance(fields, dict) else None
        if type(version) is not int or version < 1:
            raise RecordError("not a record: it has no format version")
        if version > VERSION:
            known = f"this release reads up to version {VERSION}; upgrade isotoken"
            raise RecordError(f"its format is version {version}, and {known}")
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            raise RecordError(str(first_problem(error.errors()))) from None

    def body(self) -> Addressed:
        try:
            return self.endpoint.body.model_validate(self.request)
        except ValidationError as error:
            raise RecordError(f"request.{first_problem(error.errors())}") from None


@dataclass(frozen=True)
class Origin:
    """What all of one server's records share."""

    model: str
    setup: Setup
    fingerprint: str
    fingerprint_parts: dict[str, str]


def record_line(
    origin: Origin,
    endpoint: Endpoint,
    exchange: Exchange,
    results: list[Update],
    reply: list[bytes],
) -> list[bytes]:
    """In pieces, as `reply` is. `results` has one update for each request, in any order."""
    request = exchange.body.model_dump(exclude_unset=True)
    if endpoint.takes_seed:
        seeds = [each.sampling.seed for each in exchange.requests]
        request["seed"] = seeds if len(seeds) > 1 else seeds[0]
    fields = {
        "version": VERSION,
        "model": origin.model,
        "setup": origin.setup.model_dump(exclude_defaults=True),
        "system_fingerprint": origin.fingerprint,
        "fingerprint_parts": origin.fingerprint_parts,
        "route": endpoint.path,
        "request": request,
    }
    line = [json.dumps(fields, separators=(",", ":")).removesuffix("}").encode()]
    for name, rows in token_ids(exchange.requests, results).items():
        line += f',"{name}":'.encode(), *encoded(spread(rows, len(rows), weight=PIECE))
    return [*line, b',"reply":', *reply, b"}\n"]


def token_ids(requests: list[Request], results: list[Update]) -> dict[str, list[Any]]:
    drawn = {
        update.request_id: update.candidates or [output.token_ids for output in update.outputs]
        for update in results
    }
    return {
        "prompt_token_ids": [request.prompt for request in requests],
        "drawn_token_ids": [drawn[request.id] for request in requests],
    }


def _unambiguous(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Parsers disagree on a repeated key, so a reader might see a value that was never checked."""
    fields = dict(pairs)
    if len(fields) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"the key {key!r} is repeated")
    return fields
