"""The operations between the products: norm, RoPE with the cache write, and the gate."""

import numba
import numpy as np

from ..constants import BLOCK
from .arithmetic import exp, f32, fma
from .jit import Array, helper, kernel, parallel_kernel

_LANES = 64


@helper
def _normalise(x: Array, weight: Array, eps: float, out: Array, lanes: Array) -> None:
    """The promise: lane j sums the squares of x[j::64] in a chain, then halves are folded."""
    lanes[:] = 0
    for start in range(0, len(x), _LANES):
        part = x[start : start + _LANES]
        for j in range(len(part)):
            lanes[j] = fma(part[j], part[j], lanes[j])
    half = _LANES // 2
    while half:
        for j in range(half):
            lanes[j] += lanes[j + half]
        half //= 2
    scale = f32(1) / np.sqrt(lanes[0] / f32(len(x)) + f32(eps))
    for j in range(len(x)):
        out[j] = x[j] * scale * weight[j]


@kernel
def norm(residual: Array, update: Array, weight: Array, eps: float, out: Array) -> None:
    """An empty `update` adds nothing."""
    lanes = np.empty(_LANES, np.float32)
    for row in range(len(residual)):
        if len(update):
            for j in range(residual.shape[1]):
                residual[row, j] += update[row, j]
        _normalise(residual[row], weight, eps, out[row], lanes)


@helper
def _gate_row(gates: Array, values: Array, out: Array) -> None:
    for j in range(len(out)):
        small = exp(-abs(gates[j]))
        above = gates[j] * small if gates[j] < 0 else gates[j]
        out[j] = above / (f32(1) + small) * values[j]


@parallel_kernel
def gate(x: Array, out: Array) -> None:
    width = out.shape[1]
    for row in numba.prange(len(x)):
        _gate_row(x[row, :width], x[row, width:], out[row])


@helper
def _rotate(head: Array, angles: Array) -> None:
    half = len(head) // 2
    for j in range(half):
        a, b, cos, sin = head[j], head[j + half], angles[j], angles[j + half]
        head[j], head[j + half] = a * cos - b * sin, b * cos + a * sin


@kernel
def rope_and_cache(
    qkv: Array,  # [rows, (query heads + 2 · kv heads) · width]
    angles: Array,
    query_norm: Array,  # empty for none
    key_norm: Array,
    eps: float,
    keys: Array,  # [blocks, kv heads, width, BLOCK]
    values: Array,  # [blocks, kv heads, BLOCK, padded width]
    positions: Array,
    cells: Array,
) -> None:
    _, kv_heads, width, _ = keys.shape
    query_heads = qkv.shape[1] // width - 2 * kv_heads
    lanes = np.empty(_LANES, np.float32)
    for row in range(len(qkv)):
        for index in range(query_heads + kv_heads):
            head = qkv[row, index * width : (index + 1) * width]
            if len(key_norm):
                _normalise(head, query_norm if index < query_heads else key_norm, eps, head, lanes)
            _rotate(head, angles[positions[row]])
        block, offset = divmod(cells[row], BLOCK)
        for index in range(kv_heads):
            key_at = (query_heads + index) * width
            for j in range(width):
                value = qkv[row, key_at + kv_heads * width + j]
                finite = np.isfinite(value)
                keys[block, index, j, offset] = qkv[row, key_at + j] if finite else np.nan
                values[block, index, offset, j] = value if finite else 0
