"""A product for few rows on Hopper, in Gluon, with the arithmetic of `kernel.py`.

Such a product only streams its weights, and no kernel writes those. So one warp starts to fill a
ring with them while earlier kernels still run, and memory stays busy across the gaps of a layer.
"""

from dataclasses import dataclass
from typing import Any, ClassVar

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
    load_tile,
    pace_for,
    ring_for,
    stages_for,
    store_transposed,
    suits_chunks,
    tiles_of,
    worth_timing,
)
from ..launch import admit_next, is_hopper, new_rows, options, wait
from .kernel import place_of, readable_rows

# Up to so many bytes, the weights that do not fit the rings are brought into the L2 cache early.
_FETCHED = 8 * 2**20


@gluon.jit
def _fetch_rest(rest: "tuple[Any, ...]", column: gl.tensor) -> None:
    """Bring the last `size` bytes of our rows of weights into the L2 cache."""
    data, width, outputs, size = rest
    if size > 0:
        rows = column + gl.arange(0, OUTPUTS, gl.BlockedLayout([2], [32], [1], [0]))
        starts = data.to(gl.int64) + gl.minimum(rows + 1, outputs) * width - size
        FETCH: gl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0;"
        gl.inline_asm_elementwise(FETCH, "=r,l,r", [starts, size + 0 * rows], gl.int32, False, 1)


@gluon.jit
def _load(
    shared: "tuple[Any, ...]",
    come: gl.shared_memory_descriptor,
    pace: gl.tensor,
    rest: "tuple[Any, ...]",
) -> None:
    x, xs, w, ws, full, free, row, column, count = shared
    STAGES: gl.constexpr = full.shape[0]
    BYTES: gl.constexpr = x.block_type.nbytes + w.block_type.nbytes
    early = gl.minimum(count, STAGES)
    for index in range(early):
        if index >= pace:
            mbarrier.wait(come.index(index - pace), 0)
        if index + pace < early:
            mbarrier.expect(come.index(index), w.block_type.nbytes)
            load_tile(w, (), column, index, come.index(index), ws.index(index))
        else:
            mbarrier.expect(full.index(index), BYTES)
            load_tile(w, (), column, index, full.index(index), ws.index(index))
    _fetch_rest(rest, column)
    wait()
    for index in range(early):
        mbarrier.expect(full.index(index), x.block_type.nbytes, pred=index + pace < early)
        load_tile(x, (), row, index, full.index(index), xs.index(index))
    for index in range(early, count):
        stage = index % STAGES
        mbarrier.wait(free.index(stage), index // STAGES & 1 ^ 1)
        mbarrier.expect(full.index(stage), BYTES)
        load_tile(w, (), column, index, full.index(stage), ws.index(stage))
        load_tile(x, (), row, index, full.index(stage), xs.index(stage))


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


@gluon.jit(do_not_specialize=["m", "pace", "rest"])
def streamed_product(
    x: gl.tensor,
    w: gl.tensor,
    bias: gl.tensor,
    out: gl.tensor,
    m: gl.tensor,
    n: gl.tensor,
    count: gl.tensor,
    stride: gl.tensor,
    pace: gl.tensor,
    data: gl.tensor,  # of the weights
    width: gl.tensor,  # in bytes
    rest: gl.tensor,
    EPILOGUE: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    admit_next()
    row, column = place_of(gl.program_id(0), m, n, x.block_type.shape[1], OUTPUTS)
    full = barriers(STAGES, 1)
    free = barriers(STAGES, 1)
    shared = x, ring_for(x, STAGES), w, ring_for(w, STAGES), full, free, row, column, count
    target = out, m, n, stride
    loading = shared, barriers(STAGES, 1), pace, (data, width, n, rest)
    gl.warp_specialize([(_multiply, (shared, target, bias, EPILOGUE)), (_load, loading)], [1], [24])


@dataclass(frozen=True)
class Tile:
    rows: int
    depth: int
    together: int = 1  # programs that share a processor
    columns: ClassVar[int] = OUTPUTS.value

    def __call__(self, x: Tensor, weight: Matrix) -> Tensor:
        m, k = x.shape
        n = weight.outputs
        out = new_rows(x, m, weight.results)
        stages = stages_for(self.depth * (self.rows + self.columns) * x.itemsize, self.together)
        programs = triton.cdiv(m, self.rows) * triton.cdiv(n, self.columns)
        count = triton.cdiv(k, self.depth)
        pace = pace_for(self.depth * self.columns * x.itemsize, count, programs)
        is_fetched = m <= self.rows and weight.data.nbytes <= _FETCHED
        rest = is_fetched * max(k - stages * self.depth, 0) * x.itemsize
        streamed_product[(programs,)](
            tiles_of(x, readable_rows(x), self.rows, self.depth),
            tiles_of(weight.data, n, self.columns, self.depth),
            *(weight.bias, out, m, n, count, out.stride(0)),
            *(pace, weight.data, k * x.itemsize, rest),
            *(weight.epilogue, stages),
            **options(num_warps=4, maxnreg=max(48, 32 + self.rows // 2)),
        )
        return out


_TILES = (
    Tile(8, 256),
    Tile(16, 256),
    Tile(32, 128),
    Tile(32, 128, together=2),
    Tile(64, 128),
    Tile(128, 64),
    Tile(128, 64, together=2),
)


def tiles(like: Matrix, rows: int) -> list[Tile]:
    """They read the weights early, so they cannot take a matrix that is unpacked for them."""
    if not is_hopper() or like.quantised or not suits_chunks(like.inputs, like.data.itemsize):
        return []
    return worth_timing(_TILES, rows, like.outputs)
