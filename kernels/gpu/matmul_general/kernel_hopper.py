"""A faster kernel for one quantised matrix on Hopper, in Gluon, with the arithmetic of `tiles.py`.

One warp loads a ring. A warp group takes 64 outputs, with the weights as the left factor, so that
unpacked values go from its registers straight to the tensor cores. The start-up check holds it
to the reference's bits.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..arithmetic import fma
from ..hopper import OUTPUTS, barriers, release, ring_for, store_transposed, thread_barrier
from ..launch import admit_next
from ..matmul.kernel import place_of
from .ring_hopper import factors_of, inputs_of, load_ring, own_of, unpacked_stretch, vectors_for
from .weights import STRETCH, floats

LEGS = gl.constexpr(2)  # warp groups in a relay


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
    factor = None if factors is None else factors_of(factors, column + HALF * OUTPUTS, LEFT)
    left = unpacked_stretch(shared, gl.to_tensor(0), 0, factor, HALF, LEFT, FORM)
    for index in range(count):
        stage = index % free.shape[0]
        pending = hopper.warpgroup_mma(left, inputs_of(feeds[0], stage, 0), total, is_async=True)
        for step in gl.static_range(1, SPAN):
            left = unpacked_stretch(shared, index, step, factor, HALF, LEFT, FORM)
            right = inputs_of(feeds[0], stage, step)
            pending = hopper.warpgroup_mma(left, right, pending, is_async=True)
        following = unpacked_stretch(
            shared, gl.minimum(index + 1, count - 1), 0, factor, HALF, LEFT, FORM
        )
        total, _left, left = hopper.warpgroup_mma_wait(0, deps=[pending, left, following])
        mbarrier.arrive(free.index(stage))
    return total


@gluon.jit
def _relay(
    shared: "tuple[Any, ...]",
    target: "tuple[Any, ...]",
    baton: "tuple[gl.shared_memory_descriptor, ...]",
    factors: gl.tensor,
    bias: gl.tensor,
    LEG: gl.constexpr,
    FORM: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """Warp groups take the stages in turn, and pass the sums on.

    Unpacking takes longer than summing, and only the sums must wait for one another.
    """
    feeds, _, free, row, column, count = shared
    sums, passed = baton
    ROWS: gl.constexpr = sums.shape[1]
    SPAN: gl.constexpr = feeds[0][1].shape[2] // STRETCH
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    LEFT: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    factor = None if factors is None else factors_of(factors, column, LEFT)
    lefts = ()  # type: tuple[Any, ...]
    for _step in gl.static_range(SPAN):
        lefts += (gl.zeros([OUTPUTS, STRETCH], feeds[0][1].dtype, LEFT),)
    # Unpacking ends a turn. At its start, the assembler would put it off until after the wait.
    for index in range(LEG - LEGS, count, LEGS):
        if index >= 0:
            stage = index % free.shape[0]
            mbarrier.wait(passed.index(LEG), (index + LEGS - 1) // LEGS & 1 ^ 1)  # 0 passes at once
            pending = sums.load(SUMS)
            for step in gl.static_range(SPAN):
                right = inputs_of(feeds[0], stage, step)
                pending = hopper.warpgroup_mma(lefts[step], right, pending, is_async=True)
            sums.store(hopper.warpgroup_mma_wait(0, deps=[pending]))
            thread_barrier()
            mbarrier.arrive(passed.index((LEG + 1) % LEGS))
            mbarrier.arrive(free.index(stage))
        if index + LEGS < count:
            lefts = ()
            for step in gl.static_range(SPAN):
                lefts += (unpacked_stretch(shared, index + LEGS, step, factor, 0, LEFT, FORM),)
    if (count - 1) % LEGS == LEG:
        store_transposed(sums.load(SUMS), target, row, column, bias, EPILOGUE)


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
            factors = own.slice(step * STRETCH, STRETCH, 1), inputs_of(xs, stage, step)
            parts += (hopper.warpgroup_mma(*factors, zero, use_acc=False, is_async=True),)
        for step in gl.static_range(SPAN):
            stretch = stage * SPAN + step
            scale = floats(own_of(scales, stretch, HALF, LAYOUT), gl.constexpr(FORM.scales))
            vector = x_scales[1].index(stretch).slice(0, total.shape[1])
            x_scale = vector.load(gl.SliceLayout(0, LAYOUT))
            part = hopper.warpgroup_mma_wait(SPAN - 1 - step, deps=[parts[step]])
            if step == SPAN - 1:
                release(free.index(stage))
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


@gluon.jit(do_not_specialize=["m", "pace"])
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
    pace: gl.tensor,
    FORM: gl.constexpr,
    EPILOGUE: gl.constexpr,
    STAGES: gl.constexpr,
    REGISTERS: gl.constexpr,
    RELAY: gl.constexpr,
) -> None:
    admit_next()
    COLUMNS: gl.constexpr = w.block_type.shape[1]
    DEPTH: gl.constexpr = x.block_type.shape[0] * x.block_type.shape[2]
    VECTORS: gl.constexpr = STAGES * DEPTH // FORM.run
    row, column = place_of(gl.program_id(0), m, n, x.block_type.shape[1], COLUMNS)
    feeds = (
        (x, ring_for(x, STAGES)),
        (w, ring_for(w, STAGES)),
        () if x_scales is None else (x_scales, vectors_for(x_scales, STAGES * DEPTH // STRETCH)),
        (scales, vectors_for(scales, VECTORS)),
        () if zeros is None else (zeros, vectors_for(zeros, VECTORS)),
    )
    full = barriers(STAGES, 1)
    free = barriers(STAGES, COLUMNS // OUTPUTS)
    shared = feeds, full, free, row, column, count
    loading = barriers(STAGES, 1), pace, scale_stride, x_scale_stride
    target = out, m, n, stride
    # Only the loader waits for the kernel before. The others store nothing until it has fed them.
    if RELAY:
        ROWS: gl.constexpr = x.block_type.shape[1]
        spread: gl.constexpr = gl.BlockedLayout([1, 4], [16, 2], [4, 1], [1, 0])
        sums = gl.zeros([OUTPUTS, ROWS], gl.float32, spread)
        stored: gl.constexpr = gl.NVMMASharedLayout(4 * ROWS, 32, rank=2)
        sums = gl.allocate_shared_memory(gl.float32, sums.shape, stored, sums)
        baton = sums, barriers(LEGS, 1)
        gl.warp_specialize(
            [
                (_relay, (shared, target, baton, factors, bias, 0, FORM, EPILOGUE)),
                (_relay, (shared, target, baton, factors, bias, 1, FORM, EPILOGUE)),
                (load_ring, (shared, loading, FORM)),
            ],
            [4, 1],
            [REGISTERS, 24],
        )
    elif COLUMNS == OUTPUTS:
        gl.warp_specialize(
            [
                (_multiply, (shared, target, factors, bias, 0, FORM, EPILOGUE)),
                (load_ring, (shared, loading, FORM)),
            ],
            [1],
            [24],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (shared, target, factors, bias, 0, FORM, EPILOGUE)),
                (_multiply, (shared, target, factors, bias, 1, FORM, EPILOGUE)),
                (load_ring, (shared, loading, FORM)),
            ],
            [4, 1],
            [REGISTERS, 24],
        )
