"""Describe a step's tokens to the kernels, in one flat array of integers.

For a given padded size every field has a fixed place, so a step is one copy to the device and a
CUDA graph can be replayed over it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from itertools import accumulate, islice
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .cache import Layout
from .constants import BLOCK
from .tensors import Heads, round_up
from .tiles import Ints, Tiles, Tiling, enumerate_runs, offsets_of, plan_tiles

PENDING = -1  # in place of a token: the slot's last draw, which is still on the device
NO_SLOT = -1  # the slot of a padding row
SCRATCH_BLOCK = 0  # padding rows write here, and nothing reads it

# What a step's spans are like. Each has its own CUDA graph, without the kernels that it can spare.
Mix = Literal["any", "split", "lone"]


@dataclass(frozen=True)
class StateSpans:
    """The recurrent state that each span starts from, and its *marks*, where it stores one.

    A span has any marks at multiples of BLOCK, and two more anywhere. A source was written by an
    earlier step. Only its one reader may write it again, and only at its last mark.
    """

    sources: Ints  # [spans, blocks]; not read by a span from position 0
    marks: Ints  # [spans] how many
    stops: Ints  # [sum of marks] each stores the state after this many tokens
    targets: Ints  # [sum of marks, blocks]


@dataclass(frozen=True)
class Spans:
    """Runs of consecutive positions to compute, one for each sequence in the step."""

    slots: Ints  # [spans]
    starts: Ints  # [spans] first position
    counts: Ints  # [spans]
    tokens: Ints  # [sum of counts]
    # [_, columns] each span's entries of every attention group, from position 0 through its last.
    # Those behind a window are not read.
    blocks: Ints
    states: StateSpans | None = None


class Walks(NamedTuple):
    """For recurrent layers, which walk along each span. A span that is not in use has no rows."""

    owners: Tensor  # [size] each row's span
    spans: Tensor  # [_, 5] row, count, position, first mark, marks
    sources: Tensor  # [_, blocks]
    stops: Tensor  # [_] the row before which each mark stores
    targets: Tensor  # [_, blocks]


class Batch(NamedTuple):
    """Views of the packed array."""

    tokens: Tensor  # [size]
    slots: Tensor  # [size]
    positions: Tensor  # [size]
    entries: Tensor  # [size] the row of `blocks` where a token's key and value go
    blocks: Tensor  # [_, columns]; the first row is the scratch block's
    tiles: dict[Heads, Tiles]
    walks: Walks | None


@dataclass(frozen=True)
class Packed:
    data: Ints
    size: int  # rows, padding included
    positions: Ints  # of the rows that are not padding
    mix: Mix


class BatchFormat:
    """Packs spans on the host, and views the result on the device."""

    def __init__(
        self, layout: Layout, tiling: Callable[[Heads], Tiling], max_spans: int, max_length: int
    ) -> None:
        self._tilings = {heads: tiling(heads) for heads in layout.heads}
        self._columns = max(layout.columns, 1)
        self._state_blocks = layout.state_blocks
        self._max_spans = max_spans
        self._max_length = max_length
        self._places = cache(self._work_out_places)
        self._mixes = cache(self.mixes)

    def capacity(self, size: int) -> int:
        """The most integers that a step of `size` rows packs into."""
        entries = 1 + self._max_spans * -(-self._max_length // BLOCK)
        return self._places(size)[-1][0] + entries * self._columns

    def mixes(self, size: int) -> list[Mix]:
        """Those that a step of `size` rows can have."""
        tilings = self._tilings.values()
        split = min((tiling.split_tokens for tiling in tilings), default=0)
        if size > self._max_spans * split:
            return ["any"]
        has_lone = any(size <= tiling.lone_rows for tiling in tilings)
        return ["any", "split", "lone"] if has_lone else ["any", "split"]

    def pack(self, spans: Spans, size: int) -> Packed:
        # This runs on every step, so it makes few calls, and those to methods: they cost less.
        stops = spans.starts + spans.counts
        rows = offsets_of(spans.counts)
        tables = offsets_of((stops + BLOCK - 1) // BLOCK) + 1
        owner, step = enumerate_runs(spans.counts)
        positions = spans.starts[owner] + step
        slots = np.full(size, NO_SLOT)
        slots[: len(owner)] = spans.slots[owner]
        entries = tables[owner] + positions // BLOCK
        fields = [spans.tokens, slots, positions, entries]

        runs = np.array([rows, spans.counts, spans.starts, tables]).T
        blocks = spans.blocks.reshape(-1, self._columns)
        mixes = self._mixes(size)
        has_whole = "split" not in mixes
        is_lone = "lone" in mixes and len(owner) == len(rows) and _are_private(blocks, entries - 1)
        for tiling in self._tilings.values():
            whole, split, merges = plan_tiles(runs, blocks, tiling)
            fields += np.array([len(whole), len(split), len(merges)]), whole, split, merges
            fields.append(rows[:0])  # arrivals
            has_whole |= len(whole) > 0
            is_lone = is_lone and not split[:, -1].any()  # siblings
        if spans.states is not None:
            fields += _walks(runs, owner, spans.states)

        *places, (end, _) = self._places(size)
        data = np.zeros(end + self._columns + spans.blocks.size, np.int32)
        for (start, _), field in zip(places, fields, strict=False):
            data[start : start + field.size] = field.ravel()
        data[end + self._columns :] = spans.blocks.ravel()
        return Packed(data, size, positions, "any" if has_whole else "lone" if is_lone else "split")

    def view(self, data: Tensor, size: int, mix: Mix = "any") -> Batch:
        *places, (end, _) = self._places(size)
        views = (data[at : at + math.prod(shape)].view(shape) for at, shape in places)
        tokens, slots, positions, entries = islice(views, 4)
        tiles = {heads: _for_mix(Tiles(*islice(views, 5)), mix) for heads in self._tilings}
        blocks = data[end:].unfold(0, self._columns, self._columns)
        walks = Walks(*views) if self._state_blocks else None
        return Batch(tokens, slots, positions, entries, blocks, tiles, walks)

    def tokens(self, data: Tensor, size: int) -> Tensor:
        """That field of `view`, for much less of the host's time."""
        return data[:size]

    def batch_of(self, spans: Spans, size: int, device: torch.device) -> Batch:
        """Packed and viewed, in memory of its own."""
        packed = self.pack(spans, size)
        return self.view(torch.from_numpy(packed.data).to(device), size, packed.mix)

    def _work_out_places(self, size: int) -> list[tuple[int, tuple[int, ...]]]:
        """Each field's offset and shape. Offsets are 16-byte aligned, whatever the size."""
        spans = min(size, self._max_spans)
        shapes: list[tuple[int, ...]] = [(size,)] * 4
        for heads, tiling in self._tilings.items():
            shapes += tiling.shapes(size, spans, self._max_length, heads.kv)
        if blocks := self._state_blocks:
            marks = min(size, 3 * spans + size // BLOCK)
            shapes += (size,), (spans, 5), (spans, blocks), (marks,), (marks, blocks)
        offsets = accumulate((round_up(math.prod(shape), 4) for shape in shapes), initial=0)
        return list(zip(offsets, [*shapes, ()], strict=True))


def _are_private(blocks: Ints, written: Ints) -> bool:
    """Whether the blocks in those rows of the table occur nowhere else in it."""
    return bool((np.bincount(blocks.ravel())[blocks[written]] == 1).all())


def _for_mix(tiles: Tiles, mix: Mix) -> Tiles:
    return tiles._replace(
        whole=tiles.whole if mix == "any" else tiles.whole[:0],
        arrivals=tiles.arrivals if mix == "lone" else tiles.arrivals[:0],
    )


def _walks(runs: Ints, owner: Ints, states: StateSpans) -> list[Ints]:
    """The fields of `Walks`."""
    rows, counts, starts, _ = runs.T
    order = (-counts).argsort(kind="stable")  # long programs should start first
    spans = np.array([rows, counts, starts, offsets_of(states.marks), states.marks]).T[order]
    stops = states.stops + (rows - starts).repeat(states.marks)
    owners = order.argsort()[owner].astype(np.int32)
    return [owners, spans, states.sources[order], stops, states.targets]
