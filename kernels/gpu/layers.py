"""The operations between the products: embedding, norm, RoPE with the cache write, and the gate.

A row's sums happen inside one program whose shape depends on the model alone, and the row count
is never an argument, so every batch size runs the very same code. Arithmetic is fp32.
"""

import triton
import triton.language as tl
from torch import Tensor

from .. import constants
from ..batch import Batch
from ..tensors import Cache, HeadNorms, Heads
from .arithmetic import INFINITY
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
    PIECE: tl.constexpr,
) -> None:
    begin()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    source = table + tl.load(tokens + row).to(tl.int64) * stride
    tl.store(
        out + row * stride + columns, tl.load(source + columns, columns < width), columns < width
    )


def embed(table: Tensor, tokens: Tensor) -> Tensor:
    rows, width = len(tokens), table.shape[1]
    out = new_rows(table, rows, width)
    assert table.stride(0) == out.stride(0)
    grid = rows, triton.cdiv(width, _PIECE)
    _embed[grid](table, tokens, out, width, out.stride(0), _PIECE, **options())
    return out


@triton.jit
def _norm(
    residual: tl.tensor,
    update: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    columns = tl.arange(0, LANES)
    at, real = tl.program_id(0).to(tl.int64) * STRIDE + columns, columns < WIDTH
    gain = tl.load(weight + columns, real, 0)
    begin()
    x = tl.load(residual + at, real, 0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + at, real, 0).to(tl.float32)).to(x.dtype)
        tl.store(residual + at, x, real)
    x = x.to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x) / WIDTH + eps)
    tl.store(out + at, x * scale * gain.to(tl.float32), real)


def norm(residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
    rows, width = residual.shape
    out, lanes = new_rows(residual, rows, width), triton.next_power_of_2(width)
    assert residual.stride(0) == out.stride(0) == (out if update is None else update).stride(0)
    _norm[(rows,)](
        *(residual, update, weight, out, eps, width, out.stride(0), lanes),
        **options(num_warps=min(max(lanes // 512, 1), 16)),
    )
    return out


@triton.jit
def gated(pairs: tl.tensor) -> tl.tensor:
    """[..., 2] of gates and values, already rounded to the activations' type."""
    gates, values = tl.split(pairs.to(tl.float32))
    return gates / (1 + tl.exp(-gates)) * values


@triton.jit
def _gate(
    x: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    PIECE: tl.constexpr,
) -> None:
    begin()
    pieces = tl.cdiv(width, PIECE)
    row, first = (tl.program_id(0) // pieces).to(tl.int64), tl.program_id(0) % pieces * PIECE
    both, columns = 2 * first + tl.arange(0, 2 * PIECE), first + tl.arange(0, PIECE)
    pairs = tl.load(x + row * x_stride + both, both < 2 * width, 0).reshape(PIECE, 2)
    tl.store(out + row * out_stride + columns, gated(pairs), columns < width)


def gate(x: Tensor) -> Tensor:
    """Gates and values alternate along each row."""
    rows, width = x.shape[0], x.shape[1] // 2
    out = new_rows(x, rows, width)
    grid = (rows * triton.cdiv(width, _PIECE),)
    _gate[grid](x, out, width, x.stride(0), out.stride(0), _PIECE, **options())
    return out


@triton.jit
def _rotated(
    heads: tl.tensor,
    real: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    angles: tl.tensor,
    HALF: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Both halves of some heads, normed and rotated. `heads` points at the first halves.

    It waits for the kernel before.
    """
    columns = tl.arange(0, heads.shape[1])[None, :]
    cos = tl.load(angles + columns, columns < HALF, 0)
    sin = tl.load(angles + HALF + columns, columns < HALF, 0)
    if gain is not None:
        gain_a = tl.load(gain + columns, columns < HALF, 0).to(tl.float32)
        gain_b = tl.load(gain + HALF + columns, columns < HALF, 0).to(tl.float32)
    wait()
    a, b = tl.load(heads, real, 0).to(tl.float32), tl.load(heads + HALF, real, 0).to(tl.float32)
    if gain is not None:
        scale = tl.rsqrt(tl.sum(a * a + b * b, 1, keep_dims=True) / (2 * HALF) + eps)
        a *= scale * gain_a
        b *= scale * gain_b
    return a * cos - b * sin, b * cos + a * sin


@triton.jit
def _store_pair(
    keys: tl.tensor, values: tl.tensor, key: tl.tensor, value: tl.tensor, real: tl.tensor
) -> None:
    finite = tl.abs(value.to(tl.float32)) < INFINITY  # see `Cache`
    tl.store(keys, tl.where(finite, key, float("nan")), real)
    tl.store(values, tl.where(finite, value, 0.0), real)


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
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    query_parts: tl.constexpr = (QUERY_HEADS + TOGETHER - 1) // TOGETHER
    cell = tl.load(cells + row).to(tl.int64)
    angles += tl.load(positions + row).to(tl.int64) * (2 * HALF)
    columns = tl.arange(0, LANES)[None, :]
    if part < query_parts:
        heads = part * TOGETHER + tl.arange(0, TOGETHER)[:, None]
        real = (heads < QUERY_HEADS) & (columns < HALF)
        source = qkv + row * STRIDE + heads * (2 * HALF) + columns
        a, b = _rotated(source, real, query_gain, eps, angles, HALF)
        tl.store(source, a, real)
        tl.store(source + HALF, b, real)
    else:
        heads = (part - query_parts) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
        real = (heads < KV_HEADS) & (columns < HALF)
        source = qkv + row * STRIDE + (QUERY_HEADS + heads) * (2 * HALF) + columns
        a, b = _rotated(source, real, key_gain, eps, angles, HALF)
        source += KV_HEADS * 2 * HALF
        first, second = tl.load(source, real, 0), tl.load(source + HALF, real, 0)
        at = ((cell // BLOCK * KV_HEADS + heads) * BLOCK + cell % BLOCK) * CACHE_STRIDE + columns
        _store_pair(keys + at, values + at, a, first, real)
        _store_pair(keys + at + HALF, values + at + HALF, b, second, real)


def rope_and_cache(
    qkv: Tensor, angles: Tensor, norms: HeadNorms | None, cache: Cache, batch: Batch, heads: Heads
) -> None:
    half, together = heads.width // 2, 8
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
