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
    barriers,
    ring_for,
    stages_for,
    store_transposed,
    thread_barrier,
    tiles_of,
    tma_load,
)
from ..launch import admit_next, new_rows, options, wait
from .kernel import place_of, readable_rows


@gluon.jit
def _load(shared: "tuple[Any, ...]") -> None:
    x, xs, w, ws, full, free, row, column, count = shared
    STAGES: gl.constexpr = full.shape[0]
    DEPTH: gl.constexpr = ws.shape[2]
    BYTES: gl.constexpr = x.block_type.nbytes + w.block_type.nbytes
    early = gl.minimum(count, STAGES)
    for index in range(early):
        mbarrier.expect(full.index(index), BYTES)
        tma_load(w, [column, index * DEPTH], full.index(index), ws.index(index))
    wait()
    for index in range(early):
        tma_load(x, [row, index * DEPTH], full.index(index), xs.index(index))
    for index in range(early, count):
        stage = index % STAGES
        mbarrier.wait(free.index(stage), index // STAGES & 1 ^ 1)
        mbarrier.expect(full.index(stage), BYTES)
        tma_load(w, [column, index * DEPTH], full.index(stage), ws.index(stage))
        tma_load(x, [row, index * DEPTH], full.index(stage), xs.index(stage))


@gluon.jit
def _sum_wide(shared: "tuple[Any, ...]") -> gl.tensor:
    _, xs, _, ws, full, free, _, _, count = shared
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
    return hopper.warpgroup_mma_wait(0, deps=[total])


@gluon.jit
def _sum_narrow(shared: "tuple[Any, ...]") -> gl.tensor:
    """With the instruction of one warp, since a warp group's takes no fewer than OUTPUTS."""
    _, xs, _, ws, full, free, _, _, count = shared
    STAGES: gl.constexpr = full.shape[0]
    ROWS: gl.constexpr = xs.shape[1]
    COLUMNS: gl.constexpr = ws.shape[1]
    DEPTH: gl.constexpr = ws.shape[2]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [COLUMNS // 16, 64 // COLUMNS], [16, 8])
    total = gl.zeros([COLUMNS, ROWS], gl.float32, SUMS)
    for index in range(count):
        stage = index % STAGES
        mbarrier.wait(full.index(stage), index // STAGES & 1)
        for at in gl.static_range(0, DEPTH, 64):
            left = ws.index(stage).slice(at, 64, 1).load(gl.DotOperandLayout(0, SUMS, 2))
            right = xs.index(stage).slice(at, 64, 1).permute((1, 0))
            total = hopper.mma_v2(left, right.load(gl.DotOperandLayout(1, SUMS, 2)), total)
        thread_barrier()
        mbarrier.arrive(free.index(stage))
    return total


@gluon.jit
def _multiply(
    shared: "tuple[Any, ...]",
    target: "tuple[Any, ...]",
    bias: gl.tensor,
    EPILOGUE: gl.constexpr,
) -> None:
    _, _, _, ws, _, _, row, column, _ = shared
    total = _sum_wide(shared) if ws.shape[1] == OUTPUTS else _sum_narrow(shared)
    store_transposed(total, target, row, column, bias, EPILOGUE)


@gluon.jit(do_not_specialize=["m"])
def streamed_product(
    x: gl.tensor,
    w: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    count: gl.tensor,
    stride: gl.tensor,
    EPILOGUE: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    admit_next()
    row, column = place_of(gl.program_id(0), m, n, x.block_type.shape[0], w.block_type.shape[0])
    full, free = barriers(STAGES, 1)
    shared = x, ring_for(x, STAGES), w, ring_for(w, STAGES), full, free, row, column, count
    target = out, m, n, stride
    gl.warp_specialize(
        [(_multiply, (shared, target, bias, EPILOGUE)), (_load, (shared,))], [1], [24]
    )


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    together: int = 1  # programs that share a processor

    def __call__(self, x: Tensor, weight: Matrix) -> Tensor:
        m, k = x.shape
        n = weight.outputs
        out = new_rows(x, m, weight.results)
        stages = stages_for(self.depth * (self.rows + self.columns) * x.itemsize, self.together)
        streamed_product[(triton.cdiv(m, self.rows) * triton.cdiv(n, self.columns),)](
            tiles_of(x, [readable_rows(x), k], [self.rows, self.depth]),
            tiles_of(weight.data, [n, k], [self.columns, self.depth]),
            *(weight.bias, out, m, n, triton.cdiv(k, self.depth), out.stride(0)),
            *(weight.epilogue, stages),
            **options(
                num_warps=4, maxnreg=max(48, 32 + self.rows // 2) if self.columns == 64 else 96
            ),
        )
        return out


TILES = (
    Tile(8, 64, 256),
    Tile(16, 64, 256),
    Tile(32, 64, 128),
    Tile(32, 64, 128, together=2),
    Tile(64, 64, 128),
    Tile(128, 64, 64),
    Tile(128, 64, 64, together=2),
)
