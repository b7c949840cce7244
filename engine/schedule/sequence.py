"""Sequences, and the spans of them that a step computes."""

from array import array
from collections.abc import Iterable, Set
from dataclasses import InitVar, dataclass, field
from typing import NamedTuple

from ...kernels.constants import BLOCK

_NOWHERE = frozenset[int]()


def _ints() -> "array[int]":
    return array("i")


class Origin(NamedTuple):
    """Where a fork's first positions are already computed."""

    parent: "Sequence"
    blocks: "array[int]"  # its `progress.blocks`, which is replaced if it is evicted
    positions: int


@dataclass(eq=False, slots=True)
class Progress:
    """How far a sequence is computed, and where.

    The scheduler moves it forward. The sequence's own methods take it back, and then the cache
    may take `computed` further back, to where it has kept a recurrent state.
    """

    read_from: int  # the first position that still owes a reading
    length: int  # the tokens, and draws that are launched but not yet collected
    computed: int = 0  # positions that a launched step has covered
    cached: int | None = None  # tokens found in the prefix cache when it first ran
    slot: int | None = None  # held while running
    blocks: "array[int]" = field(default_factory=_ints)  # [pages of 64 positions, columns]
    room: int = 0  # a span that stops by here needs nothing new of the cache
    keys: list[bytes] = field(default_factory=list)  # of the full pages, as far as worked out
    junctions: Set[int] = frozenset()  # pages at which later sequences are likely to start
    origin: Origin | None = None


@dataclass(eq=False, slots=True)
class Sequence:
    """A run of tokens with a cache of its own.

    There is no prefill or decode phase: a sequence is simply some tokens behind. These fields say
    what is to be computed, and change only through the methods. `progress` is the scheduler's.
    """

    tokens: list[int]
    first_read: InitVar[int]  # the first position that is to be read
    limit: int  # positions from here on are never computed
    salt: bytes = b""  # only sequences with the same salt share blocks
    prompt_length: int = 0  # readings give tokens up to here, and then draw; all tokens by default
    finished: bool = False
    paused: bool = False  # computes nothing for now, and gives way to any sequence that needs room
    tentative: list[int] = field(default_factory=list)  # computed and read after `tokens`
    runs_ahead: bool = True  # the next span may be launched before the last draw is collected
    revisits: bool = False  # a `rewind` or a `fork` may return to the last position computed
    pinned: int | None = None  # where forks will start, or the furthest that it may be taken back
    rewritten: bool = False  # its slot has yet to be told of tokens that it took from another
    progress: Progress = field(init=False)

    def __post_init__(self, first_read: int) -> None:
        self.progress = Progress(first_read, len(self.tokens))
        self.prompt_length = self.prompt_length or len(self.tokens)

    @property
    def drawing(self) -> bool:
        """Whether a draw is launched, but not yet among the tokens."""
        return self.progress.length > len(self.tokens)

    @property
    def target(self) -> int:
        """How many positions could be computed by now."""
        if self.paused or (not self.runs_ahead and self.drawing):
            return self.progress.computed
        target = len(self.tokens) + len(self.tentative) if self.tentative else self.progress.length
        return target if target < self.limit else self.limit

    @property
    def anchors(self) -> Set[int]:
        """The positions that must stay cheap to return to. Any other may cost a fresh start."""
        if self.tentative:  # a guess may be wrong in the span under way, or in the next
            return {len(self.tokens) - 1, self.progress.length - 1}
        anchor = self.progress.length - 1 if self.revisits else self.pinned
        return _NOWHERE if anchor is None else {anchor}

    def extend(self, drawn: list[int]) -> None:
        """Append a span's draws, which equal their guesses if they have any.

        The next span may be under way.
        """
        self.tokens += drawn
        if self.tentative:
            self.tentative = self.tentative[len(drawn) :]

    def settle(self, drawn: list[int]) -> None:
        """Append tokens, and take back whatever was computed or launched from others."""
        confirmed = len(self.tokens) + common_length(self.tentative, drawn)
        self.tokens += drawn
        self.tentative = []
        self.rewind()
        self.progress.computed = min(self.progress.computed, confirmed)

    def rewind(self) -> None:
        """Forget any draw after `tokens`. The last token's position is computed and read again."""
        progress = self.progress
        progress.length = len(self.tokens)
        progress.read_from = progress.length - 1
        progress.computed = min(progress.computed, progress.read_from)

    def take_over(self, tokens: list[int]) -> None:
        """Go on from another beam's tokens and a draw, as the span under way already does."""
        self.rewritten = tokens[:-1] != self.tokens
        self.tokens = tokens

    def take_back(self, position: int) -> None:
        """Forget all that is computed from here on, and any span after the draw in hand."""
        progress = self.progress
        progress.computed = min(progress.computed, position)
        progress.read_from = len(self.tokens)
        progress.length = len(self.tokens) + 1

    def guess(self, tokens: list[int]) -> None:
        """Have these follow `tokens`. While a draw is under way, guesses may only be added."""
        self.tentative = tokens

    def run_ahead(self, allowed: bool) -> None:
        self.runs_ahead = allowed

    def pin(self, position: int) -> None:
        self.pinned = position

    def allow_draws(self, count: int) -> None:
        """Move the limit, so that this many more tokens are drawn."""
        self.limit = len(self.tokens) - 1 + count

    def pause(self, paused: bool = True) -> None:
        """The scheduler must then be told, by `update`."""
        self.paused = paused

    def finish(self) -> None:
        self.finished = True

    def fork(self, token: int) -> "Sequence":
        """A sequence that goes on from ours with this token, and starts from our cache."""
        known = len(self.tokens)
        fork = Sequence([*self.tokens, token], known, self.limit, self.salt, self.prompt_length)
        fork.runs_ahead = self.runs_ahead
        fork.revisits = self.revisits
        self.share_with(fork, known)
        return fork

    def share_with(self, fork: "Sequence", positions: int) -> None:
        """Let a new sequence start from our cache. Their first `positions` tokens are equal."""
        ours = self.progress
        theirs = fork.progress
        theirs.keys = ours.keys[: positions // BLOCK]
        if ours.computed:
            shared = min(positions, ours.computed, theirs.read_from)
            theirs.origin = Origin(self, ours.blocks, shared)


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


def standing(spans: list[Span]) -> list[Span]:
    """Launched spans, with nothing left to read in those that their sequences have taken back."""
    return [
        span
        if span.stop <= span.sequence.progress.read_from
        else span._replace(read_from=span.stop)
        for span in spans
    ]


@dataclass(eq=False)
class Round:
    """Beams that differ only within their last token's page, so the device may go on with them."""

    beams: list[Sequence]
    totals: list[float]  # of each one's logprobs
    outcome: list[list[int]] | None = None  # if it has: each one's parent, and new token


class Marks(NamedTuple):
    """The recurrent states that a step's spans read and store: `StateSpans`, flat."""

    sources: "array[int]"
    counts: "array[int]"
    stops: "array[int]"
    targets: "array[int]"


@dataclass(frozen=True)
class Step:
    spans: list[Span] = field(default_factory=list)
    admitted: list[Sequence] = field(default_factory=list)  # those that took a slot
    started: list[Sequence] = field(default_factory=list)  # those of them that never had one
    clears: "array[int]" = field(default_factory=_ints)  # blocks to be zeroed, before all
    copies: list[tuple[int, int]] = field(default_factory=list)  # of blocks, before the spans
    rounds: list[Round] = field(default_factory=list)  # for the device to decide, if it can
    states: Marks = field(default_factory=lambda: Marks(_ints(), _ints(), _ints(), _ints()))
