"""Write JSON in pieces, so that a large reply is never in memory as objects all at once.

A renderer passes each list that may be long through `spread`. A short one stays a list, so an
ordinary reply is one call to the encoder.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, Generic, TypeVar

T = TypeVar("T")

PIECE = 8192  # tokens and logprobs that are rendered at a time, in some 10 ms


class _HoldsLong(Exception):
    pass


@dataclass(frozen=True)
class _Long(Generic[T]):
    items: Iterator[T]
    step: int  # items in a piece

    def __iter__(self) -> Iterator[T]:
        return self.items


def spread(items: Iterable[T], count: int, weight: int = 1) -> Iterable[T]:
    """`count` items, each with up to `weight` tokens and logprobs. It can be encoded only once."""
    if count * weight <= PIECE:
        return list(items)
    return _Long(iter(items), max(1, PIECE // weight))


def _refuse(value: object) -> None:
    raise _HoldsLong if isinstance(value, _Long) else TypeError(f"{type(value)} is not JSON")


# Python writes the shortest digits that read back as the same float.
_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, default=_refuse).encode


def encoded(value: Any) -> Iterator[bytes]:
    if isinstance(value, _Long):
        return _array(iter(lambda: list(islice(value.items, value.step)), []))
    try:
        return iter([_encode(value).encode()])
    except _HoldsLong:
        return _object(value) if isinstance(value, dict) else _array([each] for each in value)


def _object(fields: dict[str, Any]) -> Iterator[bytes]:
    for place, (key, value) in enumerate(fields.items()):
        yield f"{',' if place else '{'}{_encode(key)}:".encode()
        yield from encoded(value)
    yield b"}"


def _array(batches: Iterable[list[Any]]) -> Iterator[bytes]:
    yield b"["
    for place, batch in enumerate(batches):
        if place:
            yield b","
        if len(batch) == 1:
            yield from encoded(batch[0])
        else:  # items that share a piece are short, so they hold no long list
            yield _encode(batch)[1:-1].encode()
    yield b"]"
