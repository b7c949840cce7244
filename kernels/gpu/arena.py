"""The cache's arena on the GPU: where a layer's pages lie in a block, and work on whole blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..constants import BLOCK
from ..tensors import Heads, round_up
from .launch import begin, options

_PIECE = 4096  # words for each program


def page_bytes(heads: Heads, dtype: torch.dtype) -> int:
    return 2 * heads.kv * BLOCK * round_up(heads.width, 16) * dtype.itemsize


def pages(heads: Heads, blocks: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Keys and values, each [blocks, kv heads, BLOCK, width]."""
    both = blocks[:, : page_bytes(heads, dtype)].view(dtype).unflatten(1, (2, heads.kv, BLOCK, -1))
    return both[:, 0, ..., : heads.width], both[:, 1, ..., : heads.width]


@triton.jit(do_not_specialize_on_alignment=["blocks"])
def _clear(words: tl.tensor, blocks: tl.tensor, size: tl.tensor, PIECE: tl.constexpr) -> None:
    begin()
    block = tl.load(blocks + tl.program_id(0)).to(tl.int64)
    at = tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    tl.store(words + block * size + at, 0, at < size)


def clear(arena: Tensor, blocks: Tensor) -> None:
    words = arena.view(torch.int32)
    size = words.shape[1]
    _clear[len(blocks), triton.cdiv(size, _PIECE)](words, blocks, size, _PIECE, **options())


@triton.jit(do_not_specialize_on_alignment=["sources", "targets"])
def _copy(
    words: tl.tensor, sources: tl.tensor, targets: tl.tensor, size: tl.tensor, PIECE: tl.constexpr
) -> None:
    begin()
    source = tl.load(sources + tl.program_id(0)).to(tl.int64)
    target = tl.load(targets + tl.program_id(0)).to(tl.int64)
    if source != target:
        at = tl.program_id(1) * PIECE + tl.arange(0, PIECE)
        piece = tl.load(words + source * size + at, at < size)
        tl.store(words + target * size + at, piece, at < size)


def copy(arena: Tensor, sources: Tensor, targets: Tensor) -> None:
    words = arena.view(torch.int32)
    size = words.shape[1]
    grid = len(sources), triton.cdiv(size, _PIECE)
    _copy[grid](words, sources, targets, size, _PIECE, **options())
