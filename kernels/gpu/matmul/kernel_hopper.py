"""A product for few rows on Hopper, in Gluon, with the arithmetic of `kernel.py`.

Such a product only streams its weights, and no kernel writes those. So one warp starts to fill a
ring with them while earlier kernels still run, and memory stays busy across the gaps of a layer.
"""

from dataclasses import dataclass
from typing import Any

import triton
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...tensors import Matrix
from ..hopper import (
    OUTPUTS,
    ahead_of,
    barriers,
    prefetch,
    ring_for,
    store_transposed,
    tiles_of,
    tma_load,
)
from ..launch import admit_next, new_rows, options, wait
from .kernel import place_of, readable_rows


@gluon.jit
def _load(shared: "tuple[Any, ...]", data, data_stride, ahead) -> None:
    x, xs, w, ws, full, free, row, column, count = shared
    STAGES: gl.constexpr = full.shape[0]
    DEPTH: gl.constexpr = ws.shape[2]
    BYTES: gl.constexpr = x.block_type.nbytes + w.block_type.nbytes
    early = gl.minimum(count, STAGES)
    for index in range(early):
        mbarrier.expect(full.index(index), BYTES)
        tma_load(w, [column, index * DEPTH], full.index(index), ws.index(index))
    if (ahead > 0) & (gl.program_id(0) < 132):
        prefetch(
            data + column.to(gl.int64) * data_stride + STAGES * DEPTH, data_stride, ahead, OUTPUTS
        )
    if count <= 2 * STAGES:
        admit_next()
    wait()
    for index in range(early):
        tma_load(x, [row, index * DEPTH], full.index(index), xs.index(index))
    for index in range(early, count):
        stage = index % STAGES
        mbarrier.wait(free.index(stage), index // STAGES & 1 ^ 1)
        mbarrier.expect(full.index(stage), BYTES)
        tma_load(w, [column, index * DEPTH], full.index(stage), ws.index(stage))
        tma_load(x, [row, index * DEPTH], full.index(stage), xs.index(stage))
    admit_next()


@gluon.jit
def _multiply(
    shared: "tuple[Any, ...]",
    target: "tuple[Any, ...]",
    bias: gl.tensor,
    EPILOGUE: gl.constexpr,
) -> None:
    _, xs, _, ws, full, free, row, column, count = shared
    STAGES: gl.constexpr = full.shape[0]
    ROWS: gl.constexpr = xs.shape[1]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    total = hopper.warpgroup_mma_init(gl.zeros([OUTPUTS, ROWS], gl.float32, SUMS))
    for index in range(count):
        stage = index % STAGES
        mbarrier.wait(full.index(stage), index // STAGES & 1)
        right = xs.index(stage).permute((1, 0))
        total = hopper.warpgroup_mma(ws.index(stage), right, total, is_async=True)
        hopper.warpgroup_mma_wait(1, deps=[total])  # for the stage before
        mbarrier.arrive(free.index((index + STAGES - 1) % STAGES), pred=index > 0)
    total = hopper.warpgroup_mma_wait(0, deps=[total])
    store_transposed(total, target, row, column, bias, EPILOGUE)


@gluon.jit(do_not_specialize=["m", "data_stride", "ahead", "late"])
def streamed_product(
    x: gl.tensor,
    w: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    count: gl.tensor,
    stride: gl.tensor,
    data,
    data_stride,
    ahead,
    late,
    EPILOGUE: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    if late == 0:
        admit_next()
    row, column = place_of(gl.program_id(0), m, n, x.block_type.shape[0], OUTPUTS)
    full, free = barriers(STAGES, 1)
    shared = x, ring_for(x, STAGES), w, ring_for(w, STAGES), full, free, row, column, count
    target = out, m, n, stride
    gl.warp_specialize(
        [
            (_multiply, (shared, target, bias, EPILOGUE)),
            (_load, (shared, data, data_stride, ahead)),
        ],
        [1],
        [24],
    )


@dataclass(frozen=True)
class Tile:
    rows: int
    depth: int
    stages: int

    def __call__(self, x: Tensor, weight: Matrix) -> Tensor:
        m, k = x.shape
        n = weight.outputs
        out = new_rows(x, m, weight.results)
        streamed_product[(triton.cdiv(m, self.rows) * triton.cdiv(n, OUTPUTS.value),)](
            tiles_of(x, [readable_rows(x), k], [self.rows, self.depth]),
            tiles_of(weight.data, [n, k], [OUTPUTS.value, self.depth]),
            *(weight.bias, out, m, n, triton.cdiv(k, self.depth), out.stride(0)),
            *ahead_of(weight.data, 2 * self.stages * self.depth, n // 64, 64),
            *(weight.epilogue, self.stages),
            **options(num_warps=4, maxnreg=max(48, 32 + self.rows // 2)),
        )
        return out


# As measured on an H100. The smaller rings let two programs share a processor.
TILES = (
    Tile(16, 256, stages=5),
    Tile(16, 128, stages=5),
    Tile(32, 128, stages=9),
    Tile(32, 128, stages=4),
    Tile(64, 128, stages=6),
    Tile(128, 64, stages=9),
    Tile(128, 64, stages=4),
)
