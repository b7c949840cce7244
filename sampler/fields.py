"""Pydantic types for fields that users fill in."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, TypeVar

from pydantic import AfterValidator, Discriminator, Field, Tag

T = TypeVar("T")


def encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds a lone surrogate, which is not valid Unicode") from None
    return text


def _arity(value: Any) -> str:
    return "(many)" if isinstance(value, list) else "(one)"


Text = Annotated[str, AfterValidator(encodable)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Count = Annotated[int, Field(ge=0, lt=2**31)]

if TYPE_CHECKING:
    OneOrMany: TypeAlias = T | list[T]
    PerPrompt: TypeAlias = T | list[T | None]
else:
    # A plain union would report every branch's failure. These report only the branch meant.

    def _either(one: Any, many: Any) -> Any:
        branches = Annotated[one, Tag("(one)")] | Annotated[many, Tag("(many)")]
        return Annotated[branches, Discriminator(_arity)]

    class OneOrMany:
        def __class_getitem__(cls, kind: Any) -> Any:
            return _either(kind, Annotated[list[kind], Field(fail_fast=True)])

    class PerPrompt:
        """One value, or a list with a value or null for each prompt."""

        def __class_getitem__(cls, kind: Any) -> Any:
            return _either(kind, Annotated[list[kind | None], Field(fail_fast=True)])


def all_ints(values: Iterable[Any]) -> bool:
    """Quick enough for a long prompt. A bool is no int here."""
    return set(map(type, values)) <= {int}


def plain(value: Any) -> Any:
    """Arrays, tensors on any device, their scalars and tuples, as Python's lists and numbers."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, list | tuple | range):
        if all_ints(value):
            return list(value)
        return [item.tolist() if hasattr(item, "tolist") else item for item in value]
    return value
