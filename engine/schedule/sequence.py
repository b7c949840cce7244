"""Sequences, and the spans of them that a step computes."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ...kernels.ops import BLOCK


class Origin(NamedTuple):
    """Where a fork's first positions are already computed."""

    blocks: "array[int]"  # another sequence's own array, which is emptied if that one is evicted
    positions: int


@dataclass(eq=False, slots=True)
class Sequence:
    """A run of tokens with a cache of its own.

    There is no prefill or decode phase: a sequence is simply some tokens behind. Its task owns the
    fields up to `runs_ahead`, and the scheduler those from `length` on.
    """

    tokens: list[int]
    read_from: int  # the first position that still owes a reading
    limit: int  # positions from here on are never computed
    salt: bytes = b""  # only sequences with the same salt share blocks
    prompt_length: int = 0  # readings give tokens up to here, and then draw; all tokens by default
    finished: bool = False
    paused: bool = False  # computes nothing for now, and gives way to any sequence that needs room
    tentative: list[int] = field(default_factory=list)  # computed and read after `tokens`
    runs_ahead: bool = True  # the next span may be launched before the last draw is collected

    length: int = field(init=False)  # `tokens`, and draws that are launched but not yet collected
    cached: int | None = None  # tokens found in the prefix cache when it first ran
    computed: int = 0  # positions that a launched step has covered
    slot: int | None = None  # held while running
    blocks: "array[int]" = field(default_factory=lambda: array("i"))
    keys: list[bytes] = field(default_factory=list)  # of the full blocks, as far as worked out
    published: int = 0  # leading blocks that have been offered to the prefix cache
    origin: Origin | None = None

    def __post_init__(self) -> None:
        self.length = len(self.tokens)
        self.prompt_length = self.prompt_length or self.length

    @property
    def drawing(self) -> bool:
        """Whether a draw is launched, but not yet among the tokens."""
        return self.length > len(self.tokens)

    @property
    def target(self) -> int:
        """How many positions could be computed by now."""
        if self.paused or (not self.runs_ahead and self.drawing):
            return self.computed
        return min(self.length + len(self.tentative), self.limit)

    def settle(self, drawn: list[int]) -> None:
        """Append tokens, and take back whatever was computed from others. No draw is under way."""
        confirmed = len(self.tokens) + common_length(self.tentative, drawn)
        self.tokens += drawn
        self.tentative = []
        self.rewind()
        self.computed = min(self.computed, confirmed)

    def rewind(self) -> None:
        """Forget any draw after `tokens`, so that it is made again."""
        self.length = len(self.tokens)
        self.read_from = self.length - 1
        self.computed = min(self.computed, self.read_from)

    def share_with(self, fork: "Sequence", positions: int) -> None:
        """Let a new sequence start from our cache. Their first `positions` tokens are equal."""
        fork.keys = self.keys[: positions // BLOCK]
        if self.computed:
            fork.origin = Origin(self.blocks, min(positions, self.computed, fork.read_from))


def common_length(first: Iterable[int], second: Iterable[int]) -> int:
    """The length of the common prefix."""
    count = 0
    for a, b in zip(first, second, strict=False):
        if a != b:
            break
        count += 1
    return count


class Span(NamedTuple):
    """Compute positions start..stop of a sequence, and read those from `read_from` on."""

    sequence: Sequence
    start: int
    read_from: int
    stop: int


@dataclass(frozen=True)
class Step:
    spans: list[Span] = field(default_factory=list)
    # Those that took a slot, and the tokens that each found cached.
    admitted: dict[Sequence, int] = field(default_factory=dict)
    copies: list[tuple[int, int]] = field(default_factory=list)  # of blocks, in order, before all
