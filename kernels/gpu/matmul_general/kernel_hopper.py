"""A faster kernel for one quantised matrix on Hopper, in Gluon, with the arithmetic of `tiles.py`.

One warp loads a ring, a few stretches to a stage. Each warp group takes 64 outputs, with the
weights as the left factor, so that unpacked values go from its registers straight to the tensor
cores. The start-up check holds it to the reference's bits.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..arithmetic import fma
from ..formulas import divide
from ..hopper import OUTPUTS, barriers, load_tile, ring_for, store_transposed, tma_load
from ..launch import admit_next, wait
from ..matmul.kernel import place_of
from .weights import STRETCH, dequantised, floats

VECTOR = gl.constexpr(128)  # scales in one copy, whose target must be aligned to 128 bytes

# Each is (descriptor, its ring of stages), or empty if the product has no such thing.
Feed = tuple[Any, ...]


@gluon.jit
def _vectors(source: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    SHAPE: gl.constexpr = [COUNT, source.block_type.shape[0]]
    return gl.allocate_shared_memory(source.dtype, SHAPE, source.layout)


@gluon.jit
def _load_weights(
    feeds: "tuple[Feed, ...]",
    full: gl.shared_memory_descriptor,
    index: gl.tensor,
    column: gl.tensor,
    scale_stride: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    xs, ws, x_scales, scales, zeros = feeds
    DEPTH: gl.constexpr = xs[1].shape[2]
    RUNS: gl.constexpr = DEPTH // FORM.run
    stage = index % full.shape[0]
    done = full.index(stage)
    SCALES: gl.constexpr = RUNS * (scales[0].block_type.nbytes + (VECTOR if len(zeros) else 0))
    X_SCALES: gl.constexpr = (
        DEPTH // STRETCH * x_scales[0].block_type.nbytes if len(x_scales) else 0
    )
    mbarrier.expect(done, xs[0].block_type.nbytes + ws[0].block_type.nbytes + SCALES + X_SCALES)
    load_tile(ws[0], (), column, index, done, ws[1].index(stage))
    for run in gl.static_range(RUNS):
        at = column
        if FORM.group:
            at += (index * DEPTH + run * FORM.run) // FORM.group * scale_stride
        tma_load(scales[0], [at], done, scales[1].index(stage * RUNS + run))
        if len(zeros):
            tma_load(zeros[0], [at], done, zeros[1].index(stage * RUNS + run))


@gluon.jit
def _load(
    shared: "tuple[Any, ...]",
    scale_stride: gl.tensor,
    x_scale_stride: gl.tensor,
    FORM: gl.constexpr,
) -> None:
    feeds, full, free, row, column, count = shared
    xs = feeds[0]
    x_scales = feeds[2]
    STAGES: gl.constexpr = full.shape[0]
    SPAN: gl.constexpr = xs[1].shape[2] // STRETCH
    for index in range(gl.minimum(count, STAGES)):  # no kernel writes a weight, so none is awaited
        _load_weights(feeds, full, index, column, scale_stride, FORM)
    wait()
    for index in range(count):
        stage = index % STAGES
        if index >= STAGES:
            mbarrier.wait(free.index(stage), index // STAGES & 1 ^ 1)
            _load_weights(feeds, full, index, column, scale_stride, FORM)
        load_tile(xs[0], (), row, index, full.index(stage), xs[1].index(stage))
        for step in gl.static_range(SPAN if len(x_scales) else 0):
            at = (index * SPAN + step) * x_scale_stride + row
            tma_load(x_scales[0], [at], full.index(stage), x_scales[1].index(stage * SPAN + step))


@gluon.jit
def _own(feed: "Feed", slot: gl.tensor, HALF: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tensor:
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
    scale = floats(_own(feeds[3], slot, HALF, LAYOUT), gl.constexpr(FORM.scales))
    if factor is not None:
        scale = divide(scale, factor) if FORM.divided else scale * factor
    if len(feeds[4]):
        zero = _own(feeds[4], slot, HALF, LAYOUT)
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
def _stretch(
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
def _inputs(feed: "Feed", stage: gl.tensor, STEP: gl.constexpr) -> gl.shared_memory_descriptor:
    return feed[1].index(stage).slice(STEP * STRETCH, STRETCH, 1).permute((1, 0))


@gluon.jit
def _sum_unpacked(
    shared: "tuple[Any, ...]",
    factors: gl.tensor,
    total: gl.tensor,
    HALF: gl.constexpr,
    FORM: gl.constexpr,
) -> gl.tensor:
    """The next stretch is unpacked while the tensor cores take this one.

    No product is under way at the loop's end, or the assembler would wait for each instruction.
    """
    feeds, _, free, _, column, count = shared
    LEFT: gl.constexpr = gl.DotOperandLayout(0, total.type.layout, 2)
    SPAN: gl.constexpr = feeds[0][1].shape[2] // STRETCH
    factor = None
    if factors is not None:
        own = column + HALF * OUTPUTS + gl.arange(0, OUTPUTS, gl.SliceLayout(1, LEFT))
        factor = gl.load(factors + own)[:, None]
    left = _stretch(shared, gl.to_tensor(0), 0, factor, HALF, LEFT, FORM)
    for index in range(count):
        stage = index % free.shape[0]
        pending = hopper.warpgroup_mma(left, _inputs(feeds[0], stage, 0), total, is_async=True)
        for step in gl.static_range(1, SPAN):
            left = _stretch(shared, index, step, factor, HALF, LEFT, FORM)
            right = _inputs(feeds[0], stage, step)
            pending = hopper.warpgroup_mma(left, right, pending, is_async=True)
        following = _stretch(shared, gl.minimum(index + 1, count - 1), 0, factor, HALF, LEFT, FORM)
        total, _left, left = hopper.warpgroup_mma_wait(0, deps=[pending, left, following])
        mbarrier.arrive(free.index(stage))
    return total


@gluon.jit
def _sum_fp8(
    shared: "tuple[Any, ...]", total: gl.tensor, HALF: gl.constexpr, FORM: gl.constexpr
) -> gl.tensor:
    """A stage's stretches are summed side by side, and then added in order."""
    feeds, full, free, _, _, count = shared
    xs, ws, x_scales, scales, _ = feeds
    STAGES: gl.constexpr = full.shape[0]
    SPAN: gl.constexpr = xs[1].shape[2] // STRETCH
    LAYOUT: gl.constexpr = total.type.layout
    zero = gl.zeros_like(total)
    for index in range(count):
        stage = index % STAGES
        mbarrier.wait(full.index(stage), index // STAGES & 1)
        own = ws[1].index(stage).slice(HALF * OUTPUTS, OUTPUTS)
        parts = ()  # type: tuple[Any, ...]  # Gluon reads an annotation as a type of its own
        for step in gl.static_range(SPAN):
            factors = own.slice(step * STRETCH, STRETCH, 1), _inputs(xs, stage, step)
            parts += (hopper.warpgroup_mma(*factors, zero, use_acc=False, is_async=True),)
        for step in gl.static_range(SPAN):
            stretch = stage * SPAN + step
            scale = floats(_own(scales, stretch, HALF, LAYOUT), gl.constexpr(FORM.scales))
            vector = x_scales[1].index(stretch).slice(0, total.shape[1])
            x_scale = vector.load(gl.SliceLayout(0, LAYOUT))
            part = hopper.warpgroup_mma_wait(SPAN - 1 - step, deps=[parts[step]])
            if step == SPAN - 1:
                mbarrier.arrive(free.index(stage))
            total = fma(part * x_scale[None, :], scale, total)
    return total


@gluon.jit
def _multiply(
    shared: "tuple[Any, ...]",
    target: "tuple[Any, ...]",
    factors: gl.tensor,
    bias: gl.tensor,
    HALF: gl.constexpr,
    FORM: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    feeds, _, _, row, column, _ = shared
    ROWS: gl.constexpr = feeds[0][1].shape[1]
    IS_FP8: gl.constexpr = len(feeds[2]) > 0
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 32 if IS_FP8 else 16])
    total = gl.zeros([OUTPUTS, ROWS], gl.float32, SUMS)
    if IS_FP8:
        total = _sum_fp8(shared, total, HALF, FORM)
    else:
        total = _sum_unpacked(shared, factors, total, HALF, FORM)
    store_transposed(total, target, row, column + HALF * OUTPUTS, bias, EPILOGUE)


@gluon.jit(do_not_specialize=["m"])
def packed_product(
    x: gl.tensor,
    w: gl.tensor,
    x_scales: gl.tensor,
    scales: gl.tensor,
    zeros: gl.tensor,
    factors: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    count: gl.tensor,  # of stages to be filled
    stride: gl.tensor,
    scale_stride: gl.tensor,
    x_scale_stride: gl.tensor,
    FORM: gl.constexpr,
    EPILOGUE: gl.constexpr,
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
) -> None:
    admit_next()
    COLUMNS: gl.constexpr = w.block_type.shape[1]
    DEPTH: gl.constexpr = x.block_type.shape[0] * x.block_type.shape[2]
    VECTORS: gl.constexpr = STAGES * DEPTH // FORM.run
    row, column = place_of(gl.program_id(0), m, n, x.block_type.shape[1], COLUMNS)
    feeds = (
        (x, ring_for(x, STAGES)),
        (w, ring_for(w, STAGES)),
        () if x_scales is None else (x_scales, _vectors(x_scales, STAGES * DEPTH // STRETCH)),
        (scales, _vectors(scales, VECTORS)),
        () if zeros is None else (zeros, _vectors(zeros, VECTORS)),
    )
    full, free = barriers(STAGES, COLUMNS // OUTPUTS)
    shared = feeds, full, free, row, column, count
    target = out, m, n, stride
    # Only the loader waits for the kernel before. The others store nothing until it has fed them.
    if COLUMNS == OUTPUTS:
        gl.warp_specialize(
            [
                (_multiply, (shared, target, factors, bias, 0, FORM, EPILOGUE)),
                (_load, (shared, scale_stride, x_scale_stride, FORM)),
            ],
            [1],
            [24],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (shared, target, factors, bias, 0, FORM, EPILOGUE)),
                (_multiply, (shared, target, factors, bias, 1, FORM, EPILOGUE)),
                (_load, (shared, scale_stride, x_scale_stride, FORM)),
            ],
            [4, 1],
            [REGISTERS, 24],
        )
