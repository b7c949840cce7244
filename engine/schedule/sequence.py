"""Sequences, and the spans of them that a step computes."""

from array import array
from dataclasses import dataclass, field
from typing import NamedTuple


@dataclass(eq=False, slots=True)
class Sequence:
    """A run of tokens with a cache of its own.

    There is no prefill or decode phase: a sequence is simply some tokens behind. Its task appends
    to `tokens` and sets `finished`. The scheduler owns the fields from `length` on.
    """

    tokens: list[int]
    read_from: int  # the first position that still owes a reading
    limit: int  # positions from here on are never computed
    salt: bytes = b""  # only sequences with the same salt share blocks
    finished: bool = False
    cached: int | None = None  # tokens found in the prefix cache when it first ran

    length: int = field(init=False)  # `tokens`, and draws that are launched but not yet collected
    computed: int = 0  # positions that a launched step has covered
    slot: int | None = None  # held while running
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    keys: list[bytes] = field(default_factory=list)  # of the full blocks, as far as worked out
    published: int = 0  # leading blocks that have been offered to the prefix cache

    def __post_init__(self) -> None:
        self.length = len(self.tokens)

    @property
    def target(self) -> int:
        """How many positions could be computed by now."""
        return min(self.length, self.limit)


class Span(NamedTuple):
    """Compute positions start..stop of a sequence, and read those from `read_from` on."""

    sequence: Sequence
    start: int
    read_from: int
    stop: int


@dataclass(frozen=True)
class Step:
    spans: list[Span]
    admitted: dict[Sequence, int]  # those that took a slot, and the tokens that each found cached
