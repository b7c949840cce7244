"""The operations between the products: embedding, norm, and RoPE with the cache write.

A row's sums happen inside one program whose shape depends on the model alone, and the row count
is never an argument, so every batch size runs the very same code. Arithmetic is fp32, and
portable if the activations are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import constants
from ..batch import Batch
from ..tensors import Cache, HeadNorms, Heads, Norm
from .arithmetic import INFINITY
from .formulas import inverse_root, mean
from .launch import admit_next, begin, new_rows, options, wait

BLOCK = tl.constexpr(constants.BLOCK)
_PIECE = 1024  # elements for each program of an elementwise kernel


@triton.jit
def _embed(
    table: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    PIECE: tl.constexpr,
) -> None:
    begin()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    source = table + tl.load(tokens + row).to(tl.int64) * stride
    x = tl.load(source + columns, columns < width).to(tl.float32) * scale
    tl.store(out + row * stride + columns, x, columns < width)


def embed(table: Tensor, tokens: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    rows = len(tokens)
    width = table.shape[1]
    out = new_rows(table, rows, width, dtype)
    assert table.stride(0) == out.stride(0)
    grid = rows, triton.cdiv(width, _PIECE)
    _embed[grid](table, tokens, out, width, out.stride(0), scale, _PIECE, **options())
    return out


@triton.jit
def _norm(
    residual: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    PORTABLE: tl.constexpr = out.dtype.element_ty == tl.float32
    columns = tl.arange(0, LANES)[None, :]
    at = tl.program_id(0).to(tl.int64) * STRIDE + columns
    real = columns < WIDTH
    gains = tl.load(gain + columns, real, 0)
    begin()
    x = tl.load(residual + at, real, 0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + at, real, 0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, real)
    x = x.to(tl.float32)
    if CENTRED:
        x = tl.where(real, x - mean(x, WIDTH, PORTABLE), 0)
    x = x * inverse_root(mean(x * x, WIDTH, PORTABLE) + eps, PORTABLE) * gains.to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, real, 0).to(tl.float32)
    tl.store(out + at, x, real)


def norm(residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
    rows, width = residual.shape
    out = new_rows(residual, rows, width)
    lanes = triton.next_power_of_2(width)
    assert residual.stride(0) == out.stride(0) == (out if update is None else update).stride(0)
    _norm[(rows,)](
        *(residual, update, norm.gain, norm.bias, out, norm.eps, norm.centred),
        *(width, out.stride(0), lanes),
        **options(num_warps=min(max(lanes // 512, 1), 16)),
    )
    return out


@triton.jit
def _rotated(
    starts: tl.tensor,  # [heads, 1] where each head starts
    needed: tl.tensor,  # [heads, 1]
    gain: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    HALF: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Both halves of some heads, normed and rotated. It waits for the kernel before."""
    PORTABLE: tl.constexpr = starts.dtype.element_ty == tl.float32
    columns = tl.arange(0, LANES)[None, :]
    if angles is not None:
        cos = tl.load(angles + columns, columns < HALF, 0)
        sin = tl.load(angles + HALF + columns, columns < HALF, 0)
    if gain is not None:
        gain_a = tl.load(gain + columns, columns < HALF, 0).to(tl.float32)
        gain_b = tl.load(gain + HALF + columns, columns < HALF, 0).to(tl.float32)
    wait()
    a = tl.load(starts + columns, needed & (columns < HALF), 0).to(tl.float32)
    b = tl.load(starts + HALF + columns, needed & (columns < HALF), 0).to(tl.float32)
    if gain is not None:
        if PORTABLE:  # the CPU folds the whole head, whose halves may not be powers of two
            both = tl.arange(0, 2 * LANES)[None, :]
            whole = tl.load(starts + both, needed & (both < 2 * HALF), 0)
            squares = whole * whole
            tl.debug_barrier()  # no thread may store its part before the others have read it
        else:
            squares = a * a + b * b
        scale = inverse_root(mean(squares, 2 * HALF, PORTABLE) + eps, PORTABLE)
        a, b = a * scale * gain_a, b * scale * gain_b
    if angles is not None:
        a, b = a * cos - b * sin, b * cos + a * sin
    return a, b


@triton.jit
def key_places(
    keys: tl.tensor, within: tl.tensor, columns: tl.tensor, STRIDE: tl.constexpr
) -> tl.tensor:
    """In a block's page. fp32 keys lie transposed, since a chain's threads each take a key."""
    TRANSPOSED: tl.constexpr = keys.dtype.element_ty == tl.float32
    return keys + (columns * BLOCK + within if TRANSPOSED else within * STRIDE + columns)


@triton.jit
def _store_pair(
    targets: "tuple[tl.tensor, ...]",
    columns: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    real: tl.tensor,
    STRIDE: tl.constexpr,
) -> None:
    keys, values, within = targets
    finite = tl.abs(value.to(tl.float32)) < INFINITY  # see `Cache`
    tl.store(key_places(keys, within, columns, STRIDE), tl.where(finite, key, float("nan")), real)
    tl.store(values + (within * STRIDE + columns), tl.where(finite, value, 0.0), real)


@triton.jit
def _rope_and_cache(
    qkv: tl.tensor,
    angles: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    cells: tl.tensor,
    STRIDE: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
    QUERY_HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HALF: tl.constexpr,
    LANES: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    """Along axis 1, programs take TOGETHER query heads each, and then as many keys and values."""
    admit_next()
    row = tl.program_id(0).to(tl.int64)
    part = tl.program_id(1)
    query_parts: tl.constexpr = (QUERY_HEADS + TOGETHER - 1) // TOGETHER
    cell = tl.load(cells + row).to(tl.int64)
    if angles is not None:
        angles += tl.load(positions + row).to(tl.int64) * (2 * HALF)
    columns = tl.arange(0, LANES)[None, :]
    if part < query_parts:
        heads = part * TOGETHER + tl.arange(0, TOGETHER)[:, None]
        starts = qkv + row * STRIDE + heads * (2 * HALF)
        real = heads < QUERY_HEADS
        a, b = _rotated(starts, real, query_gain, eps, angles, HALF, LANES)
        tl.store(starts + columns, a, real & (columns < HALF))
        tl.store(starts + HALF + columns, b, real & (columns < HALF))
    else:
        heads = (part - query_parts) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
        starts = qkv + row * STRIDE + (QUERY_HEADS + heads) * (2 * HALF)
        a, b = _rotated(starts, heads < KV_HEADS, key_gain, eps, angles, HALF, LANES)
        source = starts + KV_HEADS * 2 * HALF + columns
        known = (heads < KV_HEADS) & (columns < HALF)
        first, second = tl.load(source, known, 0), tl.load(source + HALF, known, 0)
        page = (cell // BLOCK * KV_HEADS + heads) * BLOCK * CACHE_STRIDE
        targets = keys + page, values + page, cell % BLOCK
        _store_pair(targets, columns, a, first, known, CACHE_STRIDE)
        _store_pair(targets, HALF + columns, b, second, known, CACHE_STRIDE)


def rope_and_cache(
    qkv: Tensor,
    angles: Tensor | None,
    norms: HeadNorms | None,
    cache: Cache,
    batch: Batch,
    heads: Heads,
) -> None:
    half = heads.width // 2
    together = 8
    parts = triton.cdiv(heads.query, together) + triton.cdiv(heads.kv, together)
    _rope_and_cache[qkv.shape[0], parts](
        *(qkv, angles, *((norms.query, norms.key, norms.eps) if norms else (None, None, 0.0))),
        *(cache.keys, cache.values, batch.positions, batch.cells),
        *(qkv.stride(0), cache.keys.stride(0), heads.query, heads.kv, half),
        *(triton.next_power_of_2(half), together),
        **options(num_warps=2),
    )


@triton.jit(do_not_specialize=["source", "target"])
def _copy_block(
    keys: tl.tensor,
    values: tl.tensor,
    layer_stride: tl.int64,
    source: tl.int64,
    target: tl.int64,
    SIZE: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    begin()
    at = tl.program_id(1) * layer_stride + tl.program_id(0) * PIECE + tl.arange(0, PIECE)
    tl.store(keys + target * SIZE + at, tl.load(keys + source * SIZE + at))
    tl.store(values + target * SIZE + at, tl.load(values + source * SIZE + at))


def copy_block(cache: Cache, source: int, target: int, heads: Heads) -> None:
    size = heads.kv * constants.BLOCK * cache.keys.stride(1)  # a multiple of 64 · 16
    _copy_block[size // _PIECE, len(cache.keys)](
        cache.keys, cache.values, cache.keys.stride(0), source, target, size, _PIECE, **options()
    )
