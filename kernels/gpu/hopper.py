"""What Hopper's Gluon kernels share: rings that the copy engine fills, and a product's end.

Importing this fails on a Triton whose Gluon has other names. Its callers then do without it.
"""

from typing import Any

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .epilogue import finished
from .launch import shared_bytes

OUTPUTS = gl.constexpr(64)  # of a product, for each warp group
_SPARE = 5 * 1024  # bytes of shared memory: for barriers, an epilogue and the driver

# Triton 3.6 has only the older names.
tma_load: Any = getattr(tma, "async_load", None) or getattr(
    tma, "async_copy_global_to_shared", None
)
thread_barrier: Any = getattr(gl, "barrier", None) or getattr(gl, "thread_barrier", None)


def tiles_of(tensor: Tensor, shape: list[int], block: list[int]) -> TensorDescriptor:
    width = min(128, block[1] * tensor.itemsize)
    layout = gl.NVMMASharedLayout(width, 8 * tensor.itemsize, rank=2)
    return TensorDescriptor(tensor, shape, [tensor.stride(0), 1], block, layout)


def stages_for(stage: int, together: int) -> int:
    """How many stages of that many bytes a ring can have, if `together` programs share a processor."""
    return (shared_bytes() // together - _SPARE) // stage


def registers_for(each: int, groups: int) -> int:
    """Of `groups` warp groups, if threads have `each` on average and the loader keeps only 24."""
    return (each * (groups + 1) - 24) // groups // 8 * 8


@gluon.jit
def ring_for(source: gl.tensor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = [STAGES] + source.block_type.shape  # noqa: RUF005  Gluon has no unpacking
    return gl.allocate_shared_memory(source.dtype, shape, source.layout)


@gluon.jit
def barriers(STAGES: gl.constexpr, READERS: gl.constexpr) -> "tuple[Any, Any]":
    """For each stage of a ring, one that says it is full and one that says it is free."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), count=1)
        mbarrier.init(free.index(stage), count=READERS)
    fence_async_shared()
    return full, free


@gluon.jit
def store_transposed(
    total: gl.tensor,  # [outputs, rows]
    target: "tuple[Any, ...]",
    row: gl.tensor,
    column: gl.tensor,
    bias: gl.tensor,
    EPILOGUE: gl.constexpr,
) -> None:
    out, m, n, stride = target
    COLUMNS: gl.constexpr = total.shape[0]
    ROWS: gl.constexpr = total.shape[1]
    IN_MEMORY: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    result = gl.convert_layout(total.to(out.dtype.element_ty).permute(1, 0), IN_MEMORY)
    if bias is not None:
        at = column + gl.arange(0, COLUMNS, gl.SliceLayout(0, IN_MEMORY))[None, :]
        result = result.to(gl.float32) + gl.load(bias + at, at < n, 0).to(gl.float32)
    result = finished(result, EPILOGUE, False)
    SHARE: gl.constexpr = COLUMNS // result.shape[1]
    RESULTS: gl.constexpr = gl.BlockedLayout([1, 8 // SHARE], [4, 8], [4, 1], [1, 0])
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, RESULTS))[:, None]
    columns = column // SHARE + gl.arange(0, result.shape[1], gl.SliceLayout(0, RESULTS))[None, :]
    targets = out + rows.to(gl.int64) * stride + columns
    real = (rows < m) & (columns < n // SHARE)
    gl.store(targets, gl.convert_layout(result.to(out.dtype.element_ty), RESULTS), real)
