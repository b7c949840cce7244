"""A token's heads, normed and rotated as by `../rope.py`, in the layouts of the products."""

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from ...formulas import inverse_root, mean
from ...launch import wait
from ..rope import storable
from .segment import LEFT, RIGHT, Bundle


@gluon.jit
def _halves(start: gl.tensor, real: gl.tensor) -> "tuple[gl.tensor, gl.tensor]":
    HALF: gl.constexpr = start.shape[1]
    return gl.load(start, real, 0).to(gl.float32), gl.load(start + HALF, real, 0).to(gl.float32)


@gluon.jit
def _normed(halves: "Bundle", gains: "Bundle", eps: gl.tensor) -> "Bundle":
    a, b = halves
    squares = gl.convert_layout(mean(a * a + b * b, 2 * a.shape[1], False), a.type.layout)
    scale = inverse_root(squares + eps, False)
    return a * scale * gains[0], b * scale * gains[1]


@gluon.jit
def _rotated(halves: "Bundle", cos: gl.tensor, sin: gl.tensor) -> "Bundle":
    a, b = halves
    return a * cos - b * sin, b * cos + a * sin


@gluon.jit
def _joined(halves: "Bundle") -> gl.tensor:
    a, b = halves
    return gl.join(a, b).permute(0, 2, 1).reshape(a.shape[0], 2 * a.shape[1])


@gluon.jit
def newest_of(
    row: gl.tensor, head: gl.tensor, position: gl.tensor, rope: "Bundle", SHAPE: gl.constexpr
) -> "tuple[gl.tensor, ...]":
    """A row's queries, key and value for one key-value head. It waits for the kernel before."""
    rotates, angles, is_normed, query_gain, key_gain, eps = rope
    WIDTH: gl.constexpr = SHAPE.width
    KIND: gl.constexpr = row.dtype.element_ty
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, WIDTH // 32], [2, 16], [4, 1], [1, 0])
    columns = gl.arange(0, WIDTH // 2, gl.SliceLayout(0, LAYOUT))[None, :]
    heads = gl.arange(0, SHAPE.columns, gl.SliceLayout(1, LAYOUT))[:, None]
    turns = _halves(angles + position.to(gl.int64) * WIDTH + columns, rotates)
    query_gains = _halves(query_gain + columns, is_normed)
    key_gains = _halves(key_gain + columns, is_normed)
    wait()
    queries = _halves(row + (head * SHAPE.group + heads) * WIDTH + columns, heads < SHAPE.group)
    key = _halves(row + (SHAPE.kv * SHAPE.group + head) * WIDTH + columns, True)
    value = _halves(row + (SHAPE.kv * (SHAPE.group + 1) + head) * WIDTH + columns, True)
    if is_normed:
        queries = _normed(queries, query_gains, eps)
        key = _normed(key, key_gains, eps)
    if SHAPE.norms_values:
        value = _normed(value, (1.0, 1.0), eps)
    if rotates:
        queries = _rotated(queries, *turns)
        key = _rotated(key, *turns)
    key, value = storable(_joined(key), _joined(value))
    return (
        gl.convert_layout(_joined(queries).to(KIND).permute(1, 0), RIGHT),
        gl.convert_layout(key.to(KIND).reshape(WIDTH), gl.SliceLayout(0, LEFT)),
        gl.convert_layout(value.to(KIND).reshape(WIDTH), gl.SliceLayout(1, LEFT)),
    )
