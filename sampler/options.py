"""The base of every model that users fill in: an option is honoured, or refused by name."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from .errors import RequestError
from .fields import plain

MAX_FIELDS = 1000  # pydantic would make an error for each unknown one, holding the GIL throughout


class Options(BaseModel):
    """None means absent. Nothing is coerced: `true` is no number, and `"1"` neither."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    IGNORED: ClassVar[frozenset[str]] = frozenset()  # accepted, since they cannot change a reply
    NEUTRAL: ClassVar[Mapping[str, Sequence[Any]]] = {}  # what we lack, and its harmless values
    REPLACED: ClassVar[Mapping[str, str]] = {}  # old names, and what to send in their place

    @model_validator(mode="before")
    @classmethod
    def _given(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        if len(fields) > MAX_FIELDS:
            raise ValueError(f"has {len(fields)} fields; the limit is {MAX_FIELDS}")
        given = {}
        for name, value in fields.items():
            if value is None or name in cls.IGNORED or value in cls.NEUTRAL.get(name, ()):
                continue
            if name in cls.REPLACED:
                raise RequestError(name, f"is not supported; use {cls.REPLACED[name]}")
            if name in cls.NEUTRAL:
                raise RequestError(name, "is not supported")
            given[name] = plain(value)
        return given

    @classmethod
    def checked(cls, **fields: Any) -> Self:
        """Like the constructor, but raises RequestError."""
        try:
            return cls(**fields)
        except ValidationError as error:
            raise first_problem(error.errors()) from None


def first_problem(errors: Sequence[Mapping[str, Any]]) -> RequestError:
    """The first of pydantic's errors, as the field at fault and one line about it."""
    error = errors[0]
    # Parts in brackets are the tags of unions and pydantic's own marks, not the user's names.
    path = [*error["loc"][:1], *(p for p in error["loc"][1:] if not str(p).startswith(("(", "[")))]
    cause = error.get("ctx", {}).get("error")
    code = None
    if isinstance(cause, RequestError):
        path = [*path, cause.param]
        problem = cause.problem
        code = cause.code
    elif error["type"] == "extra_forbidden":
        problem = "is not a known field"
    else:
        problem = str(cause or error["msg"])
    field, *inner = path or ["body"]
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in inner)
    return RequestError(str(field), f"at {field}{place}: {problem}" if inner else problem, code)
