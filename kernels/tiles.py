"""Plan a step's attention as tiles of neighbouring queries.

A *whole* tile walks all its segments in one program. A *split* tile gives each segment a program,
and the parts are merged afterwards. *Siblings* are sequences that draw at the same position after
a common prefix, as a prompt's rollouts do. They share a split tile, which reads that prefix once.
A *lone* span is one token, whose page no other span of the step reads.
All give the same bits, so the choice is one of speed alone.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from .constants import BLOCK, SEGMENT

Ints = NDArray[np.int32]

_WORTH = 4  # siblings share at least one page in so many


class Tiles(NamedTuple):
    """For one shape of attention. `table` is a span's first row in `Batch.blocks`."""

    used: Tensor  # [3] rows in use of whole, split and merges
    whole: Tensor  # [_, 4] row, count, position, table
    split: Tensor  # [_, 7] the same, segment, first part, and for siblings their shared pages
    merges: Tensor  # [_, 3] row, first part, parts
    arrivals: (
        Tensor  # [rows, kv heads] zeros, for a kernel to count with; empty unless all are lone
    )


@dataclass(frozen=True)
class Tiling:
    """How a backend wants its queries grouped."""

    whole_tokens: int
    split_tokens: int = 0  # spans up to this long are split
    split_tile: int = 0  # in tiles of this many tokens
    max_parts: int = 0  # room for (token, segment) states; spans beyond it stay whole
    crowd: int = 0  # with fewer parts than this, siblings stay apart, to keep the device busy
    lone_rows: int = 0  # steps up to this size have a kernel of their own, if every span is lone

    def shapes(self, size: int, spans: int, max_length: int, kv: int) -> list[tuple[int, ...]]:
        """Those of `Tiles`, for any step of `size` rows."""
        merges = min(size, spans * self.split_tokens)
        parts = min(self.max_parts, merges * -(-max_length // SEGMENT))
        whole = min(size, size // self.whole_tokens + spans)
        return [(3,), (whole, 4), (parts, 7), (merges, 3), (size * (size <= self.lone_rows), kv)]


def plan_tiles(runs: Ints, blocks: Ints, tiling: Tiling) -> tuple[Ints, Ints, Ints]:
    """The whole tiles, split tiles and merges of some (row, count, position, table).

    `blocks` are the rows that a table counts, from 1.
    """
    counts = runs[:, 1]
    is_split = counts <= tiling.split_tokens
    is_split &= (is_split * counts * _segments(runs)).cumsum() <= tiling.max_parts
    # Later queries see more keys, and long programs should start first.
    whole = _cut(runs[~is_split], tiling.whole_tokens)[::-1]
    return whole, *_split(_cut(runs[is_split], tiling.split_tile), blocks, tiling)


def _cut(runs: Ints, height: int) -> Ints:
    """Into tiles of at most that many tokens."""
    if not len(runs) or runs[:, 1].max() <= height:
        return runs
    owner, index = enumerate_runs(-(-runs[:, 1] // height))
    tiles = runs[owner]
    tiles[:, 0] += index * height
    tiles[:, 1] = np.minimum(tiles[:, 1] - index * height, height)
    tiles[:, 2] += index * height
    return tiles


def _split(runs: Ints, blocks: Ints, tiling: Tiling) -> tuple[Ints, Ints]:
    """Token j of a tile keeps segment s in part `first + j · segments + s`."""
    if not len(runs):
        return runs, runs
    segments = _segments(runs)
    first = offsets_of(runs[:, 1] * segments)
    owner, segment = enumerate_runs(segments)
    split = np.array([*runs[owner].T, segment, first[owner], 0 * owner]).T
    keys = np.minimum(split[:, 2] + split[:, 1] - segment * SEGMENT, SEGMENT)
    if len(split) >= tiling.crowd and (links := _links(runs, blocks)).any():
        siblings, shared = (each[owner] for each in _families(links, tiling.split_tile))
        common = shared * BLOCK - segment * SEGMENT
        is_joined = common > 0  # elsewhere a sibling keeps its own tile
        split[is_joined, 1] = siblings[is_joined]
        split[is_joined, 6] = shared[is_joined]
        keys += is_joined * (siblings - 1) * np.maximum(keys - common, 0)
        keys = keys[split[:, 1] > 0]
        split = split[split[:, 1] > 0]
    split = split[(-keys).argsort(kind="stable")]  # long programs should start first
    owner, token = enumerate_runs(runs[:, 1])
    count = segments[owner]
    return split, np.array([runs[owner, 0] + token, first[owner] + token * count, count]).T


def _links(runs: Ints, blocks: Ints) -> Ints:
    """For each run, the pages that it shares with the one before, if they are siblings."""
    rows, counts, positions, tables = runs.T
    links = np.zeros(len(runs), np.int32)
    is_alike = (rows[1:] == rows[:-1] + 1) & (positions[1:] == positions[:-1]) & (counts[1:] == 1)
    [later] = (is_alike & (blocks[tables[1:] - 1] == blocks[tables[:-1] - 1]).all(1)).nonzero()
    if len(later):
        later += 1
        pages = positions[later] // BLOCK + 1
        pair, page = enumerate_runs(pages)
        ours = tables[later][pair] - 1 + page
        is_same = (blocks[ours] == blocks[ours - pages[pair]]).all(1)
        shared = np.minimum.reduceat(np.where(is_same, pages[pair] - 1, page), offsets_of(pages))
        links[later] = shared * (shared * _WORTH >= pages)
    return links


def _families(links: Ints, height: int) -> tuple[Ints, Ints]:
    """For each run: the siblings in its tile, or 0 if it is not the first, and what they share."""
    index = np.arange(len(links))
    eldest = np.maximum.accumulate(index * (links == 0))
    is_first = (index - eldest) % height == 0
    [firsts] = is_first.nonzero()
    sizes = np.diff(firsts, append=len(links))
    shared = np.minimum.reduceat(np.where(is_first, links.max(), links), firsts) * (sizes > 1)
    return is_first * sizes.repeat(sizes), shared.repeat(sizes)


def _segments(runs: Ints) -> Ints:
    stops: Ints = runs[:, 1] + runs[:, 2]
    return (stops + SEGMENT - 1) // SEGMENT


def offsets_of(counts: Ints) -> Ints:
    ends: Ints = counts.cumsum(dtype=np.int32)
    return ends - counts


def enumerate_runs(counts: Ints) -> tuple[Ints, Ints]:
    """For counts [2, 1]: owners [0, 0, 1] and indices [0, 1, 0]."""
    owner = np.arange(len(counts), dtype=np.int32).repeat(counts)
    return owner, np.arange(len(owner), dtype=np.int32) - offsets_of(counts)[owner]
