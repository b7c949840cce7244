"""One row's norm and product in one launch on Hopper, in Gluon, with the bits of the two.

Every program norms the row for itself, which is quicker than waiting for a kernel that does. All
its weights are in shared memory by then, since it loads them while earlier kernels still run.
"""

from typing import Any

import triton
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...tensors import Matrix, Norm
from ..formulas import inverse_root, mean
from ..hopper import (
    OUTPUTS,
    barriers,
    load_tile,
    pace_for,
    ring_for,
    store_transposed,
    suits_chunks,
    thread_barrier,
    tiles_of,
)
from ..launch import admit_next, is_hopper, new_rows, options, wait

_DEPTH = gl.constexpr(256)
_ROWS = gl.constexpr(8)  # as few as a product can have; each is the one row
_MOST_INPUTS = 1536  # whose weights fit shared memory


@gluon.jit
def _load(shared: "tuple[Any, ...]", pace: gl.tensor) -> None:
    w, ws, full, column = shared
    for index in range(full.shape[0]):
        if index >= pace:
            mbarrier.wait(full.index(index - pace), 0)
        mbarrier.expect(full.index(index), w.block_type.nbytes)
        load_tile(w, (), column, index, full.index(index), ws.index(index))


@gluon.jit
def _norm_into(
    xs: gl.shared_memory_descriptor, row: "tuple[Any, ...]", WIDTH: gl.constexpr
) -> None:
    """As in `../layers.py`. But other programs still read the residual, so its sum is `new`."""
    residual, update, gain, eps, new = row
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [1, 32], [1, 4], [1, 0])
    at = gl.arange(0, xs.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    gains = gl.load(gain + at, at < WIDTH, 0).to(gl.float32)
    wait()
    x = gl.load(residual + at, at < WIDTH, 0).to(gl.float32)
    summed = (x + gl.load(update + at, at < WIDTH, 0).to(gl.float32)).to(xs.dtype)
    x = summed.to(gl.float32)
    x = x * inverse_root(gl.convert_layout(mean(x * x, WIDTH, False), LAYOUT) + eps, False) * gains
    xs.store(gl.where(at < WIDTH, x, 0).to(xs.dtype).broadcast_to(xs.shape))
    hopper.fence_async_shared()
    thread_barrier()
    gl.store(new + at, summed, (at < WIDTH) & (gl.program_id(0) == 0))


@gluon.jit
def _multiply(
    shared: "tuple[Any, ...]",
    xs: gl.shared_memory_descriptor,
    row: "tuple[Any, ...]",
    target: "tuple[Any, ...]",
    bias: gl.tensor,
    EPILOGUE: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    _, ws, full, column = shared
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, _ROWS, 16])
    STAGES: gl.constexpr = full.shape[0]
    _norm_into(xs, row, WIDTH)
    total = hopper.warpgroup_mma_init(gl.zeros([OUTPUTS, _ROWS], gl.float32, SUMS))
    for index in gl.static_range(STAGES):
        mbarrier.wait(full.index(index), 0)
        right = xs.slice(index * _DEPTH, _DEPTH, 1).permute((1, 0))
        total = hopper.warpgroup_mma(ws.index(index), right, total, is_async=True)
    total = hopper.warpgroup_mma_wait(0, deps=[total])
    store_transposed(total, target, 0, column, bias, EPILOGUE)


@gluon.jit(do_not_specialize=["pace"])
def product_after_norm(
    residual: gl.tensor,
    update: gl.tensor,
    gain: gl.tensor,
    eps: gl.tensor,
    new: gl.tensor,
    w: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    n: gl.tensor,
    pace: gl.tensor,
    EPILOGUE: gl.constexpr,
    WIDTH: gl.constexpr,
    LANES: gl.constexpr,
) -> None:
    admit_next()
    STAGES: gl.constexpr = (WIDTH + _DEPTH - 1) // _DEPTH
    ws = ring_for(w, STAGES)
    xs = gl.allocate_shared_memory(w.dtype, [_ROWS, LANES], ws.layout)
    shared = w, ws, barriers(STAGES, 1), gl.program_id(0) * OUTPUTS
    row = residual, update, gain, eps, new
    target = out, 1, n, 0
    gl.warp_specialize(
        [(_multiply, (shared, xs, row, target, bias, EPILOGUE, WIDTH)), (_load, (shared, pace))],
        [1],
        [24],
    )


def suits(weight: Matrix) -> bool:
    is_whole = suits_chunks(weight.inputs, weight.data.itemsize)
    return is_hopper() and weight.data.itemsize == 2 and is_whole and weight.inputs <= _MOST_INPUTS


def product(residual: Tensor, update: Tensor, norm: Norm, weight: Matrix) -> tuple[Tensor, Tensor]:
    new = new_rows(residual, 1, weight.inputs)
    out = new_rows(residual, 1, weight.results)
    programs = triton.cdiv(weight.outputs, OUTPUTS.value)
    stage = OUTPUTS.value * _DEPTH.value * residual.itemsize
    pace = pace_for(stage, triton.cdiv(weight.inputs, _DEPTH.value), programs)
    product_after_norm[(programs,)](
        *(residual, update, norm.gain, norm.eps, new),
        tiles_of(weight.data, weight.outputs, OUTPUTS.value, _DEPTH.value),
        *(weight.bias, out, weight.outputs, pace, weight.epilogue, weight.inputs),
        max(1024, triton.next_power_of_2(weight.inputs)),  # a run for every thread
        **options(num_warps=4, maxnreg=128),
    )
    return new, out
