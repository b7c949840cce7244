"""Bounds on the work and memory that grammars take. They count, and never read a clock."""

import threading
from collections import OrderedDict
from typing import Generic, TypeVar

MAX_GRAMMAR_LENGTH = 200_000  # characters, as given
MAX_SCHEMA_LENGTH = 2_000_000  # with its descriptions; without them, a grammar's limit holds
MAX_LARK_LENGTH = 2_000_000  # characters, once rewritten
MAX_STEPS = 500_000

T = TypeVar("T")


class TooComplex(ValueError):
    pass


class Budget:
    """The steps that rewriting may take. One is a few microseconds."""

    def __init__(self) -> None:
        self.spent = 0

    def spend(self, steps: int = 1) -> None:
        self.spent += steps
        if self.spent > MAX_STEPS:
            raise TooComplex(f"is too complex: rewriting it meets the limit of {MAX_STEPS} steps")


def bounded(text: str, limit: int = MAX_GRAMMAR_LENGTH) -> str:
    if len(text) > limit:
        raise ValueError(f"has {len(text)} characters; the limit is {limit}")
    return text


class Cache(Generic[T]):
    """Keeps what was used last, up to a total size. Any thread may use it."""

    def __init__(self, capacity: int) -> None:
        self._room = capacity
        self._entries: OrderedDict[str, tuple[T, int]] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, key: str) -> T | None:
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: str, value: T, size: int) -> None:
        with self._lock:
            self._room += self._entries.pop(key, (value, 0))[1] - size
            self._entries[key] = value, size
            while self._room < 0:
                self._room += self._entries.popitem(last=False)[1][1]
