"""Describe a step's tokens to the kernels, in one flat array of integers.

For a given padded size every field has a fixed place, so a step is one copy to the device and a
CUDA graph can be replayed over it.

Attention is planned here as tiles of neighbouring queries. A *whole* tile walks all its segments
in one program. A *split* tile gives each segment a program, and the parts are merged afterwards.
Both give the same bits, so the choice is one of speed alone.
"""

import math
from dataclasses import dataclass
from functools import cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .constants import BLOCK, SEGMENT
from .tensors import round_up

Ints = NDArray[np.int32]

PENDING = -1  # in place of a token: the slot's last draw, which is still on the device
NO_SLOT = -1  # the slot of a padding row
SCRATCH_BLOCK = 0  # padding rows write here, and nothing reads it


@dataclass(frozen=True)
class Spans:
    """Runs of consecutive positions to compute, one for each sequence in the step."""

    slots: Ints  # [spans]
    starts: Ints  # [spans] first position
    counts: Ints  # [spans]
    tokens: Ints  # [sum of counts]
    blocks: Ints  # each span's cache blocks, from position 0 through its last position


@dataclass(frozen=True)
class Tiling:
    """How a backend wants its queries grouped."""

    whole_tokens: int
    split_tokens: int = 0  # spans up to this long are split
    max_parts: int = 0  # room for (token, segment) states; spans beyond it stay whole


class Batch(NamedTuple):
    """Views of the packed array. `table` is where a span's blocks start in `blocks`."""

    tokens: Tensor  # [size]
    slots: Tensor  # [size]
    positions: Tensor  # [size]
    cells: Tensor  # [size] block · BLOCK + offset, where the token's key and value go
    used: Tensor  # [3] rows in use of whole, split and merges
    whole: Tensor  # [_, 4] row, count, position, table
    split: Tensor  # [_, 6] row, count, position, table, segment, first part
    merges: Tensor  # [_, 3] row, first part, parts
    blocks: Tensor


@dataclass(frozen=True)
class Packed:
    data: Ints
    size: int  # rows, padding included
    positions: Ints  # of the rows that are not padding
    has_whole: bool


class BatchFormat:
    """Packs spans on the host, and views the result on the device."""

    def __init__(self, tiling: Tiling, max_spans: int, max_length: int) -> None:
        self._tiling = tiling
        self._max_spans = max_spans
        self._max_length = max_length
        self._places = cache(self._work_out_places)

    def capacity(self, size: int) -> int:
        """The most integers that a step of `size` rows packs into."""
        return self._places(size)[-1][0] + self._max_spans * -(-self._max_length // BLOCK)

    def can_lack_whole(self, size: int) -> bool:
        return size <= self._max_spans * self._tiling.split_tokens

    def pack(self, spans: Spans, size: int) -> Packed:
        # This runs on every step, so it makes few calls, and those to methods: they cost less.
        counts = spans.counts
        stops = spans.starts + spans.counts
        tables = _offsets((stops + BLOCK - 1) // BLOCK)
        heads = np.array([_offsets(counts), counts, spans.starts, tables]).T
        owner, step = _enumerate(counts)
        positions = spans.starts[owner] + step
        cells = spans.blocks[tables[owner] + positions // BLOCK] * BLOCK + positions % BLOCK

        segments = (stops + SEGMENT - 1) // SEGMENT
        is_split = counts <= self._tiling.split_tokens
        is_split &= (is_split * counts * segments).cumsum() <= self._tiling.max_parts
        whole = _whole_tiles(heads[~is_split], self._tiling.whole_tokens)
        split, merges = _split_tiles(heads[is_split], segments[is_split])
        used = np.array([len(whole), len(split), len(merges)])

        places = self._places(size)
        data = np.zeros(places[-1][0] + len(spans.blocks), np.int32)
        slots = np.full(size, NO_SLOT)
        slots[: len(owner)] = spans.slots[owner]
        fields = spans.tokens, slots, positions, cells, used, whole, split, merges, spans.blocks
        for (start, _), field in zip(places, fields, strict=True):
            data[start : start + field.size] = field.ravel()
        return Packed(data, size, positions, has_whole=len(whole) > 0)

    def view(self, data: Tensor, size: int, has_whole: bool = True) -> Batch:
        *places, (end, _) = self._places(size)
        views = [data[at : at + math.prod(shape)].view(shape) for at, shape in places]
        batch = Batch._make([*views, data[end:]])
        return batch if has_whole else batch._replace(whole=batch.whole[:0])

    def _work_out_places(self, size: int) -> list[tuple[int, tuple[int, ...]]]:
        """Each field's offset and shape. Offsets are 16-byte aligned, whatever the size."""
        tiling = self._tiling
        spans = min(size, self._max_spans)
        merges = min(size, spans * tiling.split_tokens)
        parts = min(tiling.max_parts, merges * -(-self._max_length // SEGMENT))
        whole = min(size, size // tiling.whole_tokens + spans)
        shapes = [*[(size,)] * 4, (3,), (whole, 4), (parts, 6), (merges, 3), (0,)]
        offsets = accumulate((round_up(math.prod(shape), 4) for shape in shapes), initial=0)
        return list(zip(offsets, shapes, strict=False))


def _whole_tiles(heads: Ints, height: int) -> Ints:
    if not len(heads):
        return heads
    owner, index = _enumerate(-(-heads[:, 1] // height))
    tiles = heads[owner]
    tiles[:, 0] += index * height
    tiles[:, 1] = np.minimum(tiles[:, 1] - index * height, height)
    tiles[:, 2] += index * height
    return tiles[::-1]  # later queries see more keys, and long programs should start first


def _split_tiles(heads: Ints, segments: Ints) -> tuple[Ints, Ints]:
    """Token j of a span keeps segment s in part `first + j · segments + s`."""
    if not len(heads):
        return heads, heads
    first = _offsets(heads[:, 1] * segments)
    owner, segment = _enumerate(segments)
    split = np.array([*heads[owner].T, segment, first[owner]]).T
    keys = np.minimum(split[:, 2] + split[:, 1] - segment * SEGMENT, SEGMENT)
    split = split[(-keys).argsort(kind="stable")]  # long programs should start first
    owner, token = _enumerate(heads[:, 1])
    count = segments[owner]
    return split, np.array([heads[owner, 0] + token, first[owner] + token * count, count]).T


def _offsets(counts: Ints) -> Ints:
    ends: Ints = counts.cumsum(dtype=np.int32)
    return ends - counts


def _enumerate(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 1]: owners [0, 0, 1] and indices [0, 1, 0]."""
    owner = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owner, np.arange(len(owner), dtype=np.int32) - _offsets(counts)[owner]
