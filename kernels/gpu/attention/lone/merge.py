"""A query's result. Each segment stores its part, and whichever comes last merges all, in order."""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon

from ...arithmetic import LOG2_E
from ...formulas import divide, grid_weights, power_of_two
from ...hopper import thread_barrier
from ..kernel import NO_SCORE
from .segment import SUMS, Bundle, State


@gluon.jit
def _merge(state: "State", part: "State") -> "State":
    top = gl.maximum(state[0], part[0])
    old = power_of_two(state[0] - top)
    new = power_of_two(part[0] - top)
    total = gl.fma(state[2], old[None, :], part[2] * new[None, :])
    return top, gl.fma(state[1], old, part[1] * new), total


@gluon.jit
def _places(COLUMNS: gl.constexpr, LAYOUT: gl.constexpr, SHAPE: gl.constexpr) -> "Bundle":
    """Each column's head, whether it is one, and each row's lane."""
    heads = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return heads, heads < SHAPE.group, gl.arange(0, SHAPE.width, gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def _empty(COLUMNS: gl.constexpr, WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> "State":
    top = gl.full([COLUMNS], NO_SCORE, gl.float32, gl.SliceLayout(0, LAYOUT))
    return top, gl.zeros_like(top), gl.zeros([WIDTH, COLUMNS], gl.float32, LAYOUT)


@gluon.jit
def _merged(parts: gl.tensor, count: gl.tensor, SHAPE: gl.constexpr) -> Any:
    """Stored parts, without the idle columns, so that many can be on their way at once."""
    WIDTH: gl.constexpr = SHAPE.width
    COLUMNS: gl.constexpr = SHAPE.heads
    LAYOUT: gl.constexpr = gl.BlockedLayout([4, 1], [16, 2], [WIDTH // 64, 256 // WIDTH], [0, 1])
    TOGETHER: gl.constexpr = max(2, min(16, 8192 // (WIDTH * COLUMNS)))
    heads, real, lanes = _places(COLUMNS, LAYOUT, SHAPE)
    state = _empty(COLUMNS, WIDTH, LAYOUT)
    for start in range(0, count, TOGETHER):
        for more in gl.static_range(TOGETHER):
            source = parts + ((start + more) * SHAPE.kv * SHAPE.group + heads) * (WIDTH + 16)
            there = real & (start + more < count)
            top = gl.load(source + WIDTH, there, NO_SCORE)
            mass = gl.load(source + WIDTH + 1, there, 0)
            state = _merge(state, (top, mass, gl.load(source[None, :] + lanes, there[None, :], 0)))
    return state


@gluon.jit
def _store_result(state: "State", sinks: gl.tensor, out: gl.tensor, SHAPE: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = state[2].type.layout
    heads, real, lanes = _places(state[2].shape[1], LAYOUT, SHAPE)
    if sinks is not None:
        sink = gl.load(sinks + heads, real, 0)
        top = gl.ceil(sink * LOG2_E)
        weight = grid_weights(sink, LOG2_E, top, out.dtype.element_ty).to(gl.float32)
        state = _merge(state, (top, weight, gl.zeros_like(state[2])))
    result = state[2] * divide(gl.full_like(state[1], 1.0), state[1])[None, :]
    gl.store(out + heads[None, :] * SHAPE.width + lanes, result, real[None, :])


@gluon.jit
def finish(
    part: "State",
    own: gl.tensor,  # this part's place among its query's
    count: gl.tensor,
    parts: gl.tensor,  # the first, at this key-value head
    arrivals: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = SHAPE.width
    if count == 1:
        _store_result(_merge(_empty(SHAPE.columns, WIDTH, SUMS), part), sinks, out, SHAPE)
    else:
        heads, real, lanes = _places(SHAPE.columns, SUMS, SHAPE)
        target = parts + (own * SHAPE.kv * SHAPE.group + heads) * (WIDTH + 16)
        gl.store(target + WIDTH, part[0], real)
        gl.store(target + WIDTH + 1, part[1], real)
        gl.store(target[None, :] + lanes, part[2], real[None, :])
        thread_barrier()
        if gl.atomic_add(arrivals, 1, sem="acq_rel") == count - 1:
            gl.store(arrivals, 0)  # for the next layer
            _store_result(_merged(parts, count, SHAPE), sinks, out, SHAPE)
