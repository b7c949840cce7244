"""Heads' norms, RoPE and the cache write, in fp32. They are portable if the activations are."""

import triton
import triton.language as tl
from torch import Tensor

from ... import constants
from ...batch import Batch
from ...cache import Cache
from ...tensors import HeadNorms
from ..arithmetic import INFINITY
from ..formulas import inverse_root, mean
from ..launch import admit_next, options, wait

BLOCK = tl.constexpr(constants.BLOCK)


@triton.jit
def _rotated(
    starts: tl.tensor,  # [heads, 1] where each head starts
    needed: tl.tensor,  # [heads, 1]
    gain: tl.tensor,
    eps: tl.tensor,  # None leaves them unnormed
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
    if eps is not None:
        if PORTABLE:  # the CPU folds the whole head, whose halves may not be powers of two
            both = tl.arange(0, 2 * LANES)[None, :]
            whole = tl.load(starts + both, needed & (both < 2 * HALF), 0)
            squares = whole * whole
            tl.debug_barrier()  # no thread may store its part before the others have read it
        else:
            squares = a * a + b * b
        scale = inverse_root(mean(squares, 2 * HALF, PORTABLE) + eps, PORTABLE)
        a, b = a * scale, b * scale
    if gain is not None:
        a, b = a * gain_a, b * gain_b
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
def storable(key: tl.tensor, value: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A value that is not finite becomes 0, and its key NaN. `Cache` says why."""
    finite = tl.abs(value.to(tl.float32)) < INFINITY
    return tl.where(finite, key, float("nan")), tl.where(finite, value, 0.0)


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
    key, value = storable(key, value)
    tl.store(key_places(keys, within, columns, STRIDE), key, real)
    tl.store(values + (within * STRIDE + columns), value, real)


@triton.jit(do_not_specialize=["column", "columns_in_table"])
def _rope_and_cache(
    qkv: tl.tensor,
    angles: tl.tensor,
    query_gain: tl.tensor,
    key_gain: tl.tensor,
    eps: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    block_stride: tl.tensor,
    positions: tl.tensor,
    entries: tl.tensor,
    blocks: tl.tensor,
    column: tl.tensor,
    columns_in_table: tl.tensor,
    NORMS_VALUES: tl.constexpr,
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
    position = tl.load(positions + row)
    if angles is not None:
        angles += position.to(tl.int64) * (2 * HALF)
    columns = tl.arange(0, LANES)[None, :]
    if part < query_parts:
        heads = part * TOGETHER + tl.arange(0, TOGETHER)[:, None]
        starts = qkv + row * STRIDE + heads * (2 * HALF)
        real = heads < QUERY_HEADS
        a, b = _rotated(starts, real, query_gain, eps, angles, HALF, LANES)
        tl.store(starts + columns, a, real & (columns < HALF))
        tl.store(starts + HALF + columns, b, real & (columns < HALF))
    else:
        block = tl.load(blocks + tl.load(entries + row) * columns_in_table + column)
        heads = (part - query_parts) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
        starts = qkv + row * STRIDE + (QUERY_HEADS + heads) * (2 * HALF)
        a, b = _rotated(starts, heads < KV_HEADS, key_gain, eps, angles, HALF, LANES)
        starts += KV_HEADS * 2 * HALF
        known = (heads < KV_HEADS) & (columns < HALF)
        if NORMS_VALUES:
            first, second = _rotated(starts, heads < KV_HEADS, None, eps, None, HALF, LANES)
        else:
            first = tl.load(starts + columns, known, 0)
            second = tl.load(starts + HALF + columns, known, 0)
        page = block.to(tl.int64) * block_stride + heads * (BLOCK * CACHE_STRIDE)
        targets = keys + page, values + page, position % BLOCK
        _store_pair(targets, columns, a, first, known, CACHE_STRIDE)
        _store_pair(targets, HALF + columns, b, second, known, CACHE_STRIDE)


def rope_and_cache(
    qkv: Tensor,
    angles: Tensor | None,
    norms: HeadNorms | None,
    cache: Cache,
    batch: Batch,
    store: bool,
) -> None:
    heads = cache.heads
    half = heads.width // 2
    together = 8 if half <= 128 else 2
    parts = triton.cdiv(heads.query, together) + store * triton.cdiv(heads.kv, together)
    _rope_and_cache[qkv.shape[0], parts](
        *(qkv, angles, *((norms.query, norms.key, norms.eps) if norms else (None, None, None))),
        *(cache.keys, cache.values, cache.keys.stride(0), batch.positions, batch.entries),
        *(batch.blocks, cache.column, batch.blocks.shape[1], bool(norms and norms.values)),
        *(qkv.stride(0), cache.keys.stride(2), heads.query, heads.kv, half),
        *(triton.next_power_of_2(half), together),
        **options(num_warps=2),
    )
