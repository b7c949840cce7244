"""The tiles that attention can be done in. The start-up check takes the first that passes."""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
import triton
from torch import Tensor

from ...batch import Batch
from ...cache import Cache
from ...tensors import AttentionSpec, HeadNorms, Heads
from ...tiles import Tiling
from ..launch import new_rows
from .job import Job, LoneTile, WholeTile
from .kernel import MAX_PARTS, Tile
from .rope import rope_and_cache

_SPLIT_ROWS = 64  # a span with no more (token, head) pairs is split
_CROWD = 1024  # programs, which stay enough for every processor when siblings share theirs


@dataclass(frozen=True)
class Attention:
    """Attention with one choice of tiles. Without a split tile, every span is whole."""

    heads: Heads
    whole: WholeTile
    split: Tile | None = None
    lone: tuple[LoneTile, ...] = ()  # for ever more rows

    @property
    def tiling(self) -> Tiling:
        whole_tokens = self.whole.rows // self.heads.group
        if self.split is None:
            return Tiling(whole_tokens)
        split_tokens = max(self.split.rows, _SPLIT_ROWS) // self.heads.group
        tile = self.split.rows // self.heads.group
        lone_rows = self.lone[-1].rows if self.lone else 0
        return Tiling(
            whole_tokens, split_tokens, tile, MAX_PARTS, _CROWD // self.heads.kv, lone_rows
        )

    def __call__(self, qkv: Tensor, cache: Cache, batch: Batch, spec: AttentionSpec) -> Tensor:
        job = Job(qkv, cache, batch.blocks, batch.tiles[self.heads], spec)
        out = new_rows(qkv, qkv.shape[0], self.heads.query * self.heads.width)
        if len(job.tiles.whole):
            self.whole(job, out)
        if self.split is not None:
            self.split.in_parts(job, out)
        return out

    def with_rope(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        norms: HeadNorms | None,
        cache: Cache,
        batch: Batch,
        spec: AttentionSpec,
        store: bool = True,
    ) -> Tensor:
        tiles = batch.tiles[self.heads]
        if store and len(tiles.arrivals):
            tile = next(tile for tile in self.lone if len(tiles.arrivals) <= tile.rows)
            return tile(Job(qkv, cache, batch.blocks, tiles, spec), angles, norms)
        rope_and_cache(qkv, angles, norms, cache, batch, store)
        return self(qkv, cache, batch, spec)


def _plain_tile(heads: Heads, dtype: torch.dtype) -> Tile:
    group = int(triton.next_power_of_2(heads.group))
    if dtype == torch.float32:  # its sums are chains, which any tile walks alike
        return Tile(max(16, group), warps=4, stages=1, values=128 if heads.width > 256 else 256)
    # Each warp keeps whole rows, so that no maximum crosses warps.
    return Tile(max(64, group), warps=max(64, group) // 16, stages=2 if heads.width <= 128 else 1)


def reference(heads: Heads, dtype: torch.dtype) -> Attention:
    """The choice that defines the bits."""
    return Attention(heads, _plain_tile(heads, dtype))


def candidates(heads: Heads, dtype: torch.dtype) -> list[Attention]:
    """Choices in order of speed, as measured on an H100."""
    plain = _plain_tile(heads, dtype)
    choices = [Attention(heads, plain, plain), Attention(heads, plain)]
    if dtype == torch.float32:  # without tensor cores, an idle row costs as much as a used one
        few = replace(plain, rows=max(4, int(triton.next_power_of_2(heads.group))))
        many = replace(plain, rows=max(plain.rows, 32 if heads.width <= 128 else 16))
        choices.insert(0, Attention(heads, many, few))
    else:
        deep = replace(plain, stages=plain.stages + 1)
        narrow = Tile(max(16, int(triton.next_power_of_2(heads.group))), warps=4, stages=3)
        tall = Tile(max(128, plain.rows), warps=8, stages=2)  # for when only one program fits
        if heads.width > 256:
            whole = replace(tall, stages=1, values=128)
            choices.insert(0, Attention(heads, whole, replace(narrow, stages=2, values=128)))
        else:
            choices.insert(0, Attention(heads, deep, deep))
        if 128 < heads.width <= 256:
            choices.insert(0, Attention(heads, tall, narrow))
        with suppress(ImportError, AttributeError):  # Gluon is experimental, and its names move
            from . import kernel_hopper
            from .lone import kernel as kernel_lone

            if kernel_hopper.suits(heads):
                choices.insert(0, Attention(heads, kernel_hopper.Tile(), deep))
            if lone := kernel_lone.tiles(heads):
                choices.insert(0, replace(choices[0], lone=lone))
    return choices
