"""The ring of `kernel_hopper.py`: how one warp fills it, and how a warp group unpacks a stretch.

A stage holds a few stretches of the inputs and of the weights, with their scales and zeros.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..formulas import divide
from ..hopper import OUTPUTS, load_tile, tma_load
from ..launch import wait
from .weights import STRETCH, dequantised, floats

VECTOR = gl.constexpr(128)  # scales in one copy, whose target must be aligned to 128 bytes

# Each is (descriptor, its ring of stages), or empty if the product has no such thing.
Feed = tuple[Any, ...]


@gluon.jit
def vectors_for(source: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [COUNT, source.block_type.shape[0]]
    return gl.allocate_shared_memory(source.dtype, SHAPE, source.layout)


@gluon.jit
def _load_weights(
    feeds: "tuple[Feed, ...]",
    barrier: gl.shared_memory_descriptor,  # one for each stage
    index: gl.tensor,
    column: gl.tensor,
    scale_stride: gl.tensor,
    MORE: gl.constexpr,  # bytes for the barrier to expect
    FORM: gl.constexpr,
) -> None:
    xs, ws, _, scales, zeros = feeds
    DEPTH: gl.constexpr = xs[1].shape[2]
    RUNS: gl.constexpr = DEPTH // FORM.run
    stage = index % barrier.shape[0]
    done = barrier.index(stage)
    SCALES: gl.constexpr = RUNS * (scales[0].block_type.nbytes + (VECTOR if len(zeros) else 0))
    mbarrier.expect(done, ws[0].block_type.nbytes + SCALES + MORE)
    load_tile(ws[0], (), column, index, done, ws[1].index(stage))
    for run in gl.static_range(RUNS):
        at = column
        if FORM.group:
            at += (index * DEPTH + run * FORM.run) // FORM.group * scale_stride
        tma_load(scales[0], [at], done, scales[1].index(stage * RUNS + run))
        if len(zeros):
            tma_load(zeros[0], [at], done, zeros[1].index(stage * RUNS + run))


@gluon.jit
def load_ring(shared: "tuple[Any, ...]", loading: "tuple[Any, ...]", FORM: gl.constexpr) -> None:
    feeds, full, free, row, column, count = shared
    come, pace, scale_stride, x_scale_stride = loading
    xs = feeds[0]
    x_scales = feeds[2]
    STAGES: gl.constexpr = full.shape[0]
    SPAN: gl.constexpr = xs[1].shape[2] // STRETCH
    X_SCALES: gl.constexpr = SPAN * x_scales[0].block_type.nbytes if len(x_scales) else 0
    INPUTS: gl.constexpr = xs[0].block_type.nbytes + X_SCALES
    early = gl.minimum(count, STAGES)
    for index in range(early):  # no kernel writes a weight, so none is awaited
        if index >= pace:
            mbarrier.wait(come.index(index - pace), 0)
        if index + pace < early:
            _load_weights(feeds, come, index, column, scale_stride, 0, FORM)
        else:
            _load_weights(feeds, full, index, column, scale_stride, INPUTS, FORM)
    wait()
    for index in range(count):
        stage = index % STAGES
        mbarrier.expect(full.index(stage), INPUTS, pred=index + pace < early)
        if index >= STAGES:
            mbarrier.wait(free.index(stage), index // STAGES & 1 ^ 1)
            _load_weights(feeds, full, index, column, scale_stride, INPUTS, FORM)
        load_tile(xs[0], (), row, index, full.index(stage), xs[1].index(stage))
        for step in gl.static_range(SPAN if len(x_scales) else 0):
            at = (index * SPAN + step) * x_scale_stride + row
            tma_load(x_scales[0], [at], full.index(stage), x_scales[1].index(stage * SPAN + step))


@gluon.jit
def own_of(feed: "Feed", slot: gl.tensor, HALF: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
    """[OUTPUTS, 1] of a vector's bits."""
    vector = feed[1].index(slot).slice(HALF * OUTPUTS, OUTPUTS)
    return vector.load(gl.SliceLayout(1, LAYOUT)).to(gl.int32)[:, None]


@gluon.jit
def _side_by_side(left: gl.tensor, right: gl.tensor) -> gl.tensor:
    """Each value stays in its register."""
    both = gl.join(left, right).permute(0, 2, 1).reshape(OUTPUTS, 2 * left.shape[1])
    return gl.convert_layout(both, left.type.layout, assert_trivial=True)


@gluon.jit
def _scale_and_zero(
    feeds: "tuple[Feed, ...]",
    slot: gl.tensor,
    factor: gl.tensor,
    HALF: gl.constexpr,
    LAYOUT: gl.constexpr,
    FORM: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    scale = floats(own_of(feeds[3], slot, HALF, LAYOUT), gl.constexpr(FORM.scales))
    if factor is not None:
        scale = divide(scale, factor) if FORM.divided else scale * factor
    if len(feeds[4]):
        zero = own_of(feeds[4], slot, HALF, LAYOUT)
    else:
        zero = gl.full([OUTPUTS, 1], FORM.usual_zero, gl.int32, LAYOUT)
    return scale, zero


@gluon.jit
def _piece(
    words: gl.tensor,
    feeds: "tuple[Feed, ...]",
    stretch: gl.tensor,  # its place in the ring
    factor: gl.tensor,
    HALF: gl.constexpr,
    FIELD: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tensor:
    LAYOUT: gl.constexpr = words.type.layout
    PIECE: gl.constexpr = words.shape[1]
    RUN: gl.constexpr = FORM.run
    within = gl.arange(0, PIECE, gl.SliceLayout(0, LAYOUT))[None, :]
    slot = stretch * (STRETCH // RUN) + FIELD * PIECE // RUN
    scale, zero = _scale_and_zero(feeds, slot, factor, HALF, LAYOUT, FORM)
    for run in gl.static_range(1, max(PIECE // RUN, 1)):
        later = _scale_and_zero(feeds, slot + run, factor, HALF, LAYOUT, FORM)
        scale = gl.where(within < run * RUN, scale, later[0])
        zero = gl.where(within < run * RUN, zero, later[1])
    return dequantised(words, FIELD, scale, zero, factor is None, FORM)


@gluon.jit
def unpacked_stretch(
    shared: "tuple[Any, ...]",
    index: gl.tensor,
    STEP: gl.constexpr,
    factor: gl.tensor,
    HALF: gl.constexpr,
    LAYOUT: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tensor:
    """[OUTPUTS, STRETCH] of the plain twin, once the loader has brought it."""
    feeds, full, _, _, _, _ = shared
    WORDS: gl.constexpr = STRETCH // FORM.per_word
    stage = index % full.shape[0]
    if STEP == 0:
        mbarrier.wait(full.index(stage), index // full.shape[0] & 1)
    own = feeds[1][1].index(stage).slice(HALF * OUTPUTS, OUTPUTS)
    words = own.slice(STEP * WORDS, WORDS, 1).load(LAYOUT)
    stretch = stage * (own.shape[1] // WORDS) + STEP
    values = _side_by_side(
        _piece(words, feeds, stretch, factor, HALF, 0, FORM),
        _piece(words, feeds, stretch, factor, HALF, 1, FORM),
    )
    if FORM.per_word == 4:
        later = _side_by_side(
            _piece(words, feeds, stretch, factor, HALF, 2, FORM),
            _piece(words, feeds, stretch, factor, HALF, 3, FORM),
        )
        values = _side_by_side(values, later)
    return values


@gluon.jit
def inputs_of(feed: "Feed", stage: gl.tensor, STEP: gl.constexpr) -> gl.shared_memory_descriptor:
    return feed[1].index(stage).slice(STEP * STRETCH, STRETCH, 1).permute((1, 0))


@gluon.jit
def factors_of(factors: gl.tensor, column: gl.tensor, LAYOUT: gl.constexpr) -> gl.tensor:
    return gl.load(factors + column + gl.arange(0, OUTPUTS, gl.SliceLayout(1, LAYOUT)))[:, None]
