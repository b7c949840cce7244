"""What Hopper's Gluon kernels share: rings that the copy engine fills, and a product's end.

A copy's rows are at most 128 bytes wide. So a tensor is described as *chunks* of such columns, and
one copy brings a whole tile. Each stage has a barrier that says it is *full*, and one that says it
is *free*. Weights that are paced first report to a third, that they have *come*.

Importing this fails on a Triton whose Gluon has other names. Its callers then do without it.
"""

import math
from collections.abc import Sequence
from typing import Any, Protocol, TypeVar

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from .epilogue import finished
from .launch import processors, shared_bytes

OUTPUTS = gl.constexpr(64)  # of a product, for each warp group
_CHUNK_BYTES = 128
_SPARE = 5 * 1024  # bytes of shared memory: for barriers, an epilogue and the driver
# Bytes of weights for each program, as measured on an H100.
_IN_FLIGHT = 64 * 1024
_SMALL_IN_FLIGHT = 32 * 1024
_SMALL_SHARE = 192 * 1024


class Tiled(Protocol):
    @property
    def rows(self) -> int: ...

    @property
    def columns(self) -> int: ...

    @property
    def together(self) -> int: ...


Tile = TypeVar("Tile", bound=Tiled)


def _named(home: Any, name: str, older: str) -> Any:
    return getattr(home, name, None) or getattr(home, older)


tma_load = _named(tma, "async_load", "async_copy_global_to_shared")
thread_barrier = _named(gl, "barrier", "thread_barrier")
_reinterpret = _named(gl.shared_memory_descriptor, "reinterpret", "_reinterpret")


def tiles_of(tensor: Tensor, rows: int, height: int, depth: int) -> TensorDescriptor:
    """Tiles of the last two axes, of which the first is taken to have that many rows."""
    *outer, _, width = tensor.shape
    *strides, stride, _ = tensor.stride()
    chunk = math.gcd(width, depth, _CHUNK_BYTES // tensor.itemsize)
    block = [1] * len(outer) + [depth // chunk, height, chunk]
    layout = gl.NVMMASharedLayout(chunk * tensor.itemsize, 8 * tensor.itemsize, rank=len(block))
    shape = [*outer, width // chunk, rows, chunk]
    return TensorDescriptor(tensor, shape, [*strides, chunk, stride, 1], block, layout)


def stages_for(stage: int, together: int, taken: int = 0) -> int:
    """Of that many bytes, in a ring, if `together` programs share a processor."""
    return max(2, (shared_bytes() // together - _SPARE - taken) // stage)


def pace_for(stage: int, count: int, programs: int) -> int:
    """How many of its `count` stages of weights, of that many bytes, a program asks for at once.

    If all filled their rings at once, the kernels still running would queue behind them for
    microseconds. A small matrix has the time to come slowest.
    """
    is_small = programs <= processors() and count * stage <= _SMALL_SHARE
    return max(1, (_SMALL_IN_FLIGHT if is_small else _IN_FLIGHT) // stage)


def suits_chunks(inputs: int, itemsize: int) -> bool:
    """A last chunk that is not whole would bring what lies behind a row, in place of zeros."""
    return inputs * itemsize % _CHUNK_BYTES == 0


def worth_timing(tiles: Sequence[Tile], rows: int, outputs: int) -> list[Tile]:
    """A product is timed alone, which hides two things that a layer shows.

    Programs that can share a processor crowd onto the first few that earlier kernels leave, and so
    are only for products that need every one. And few rows in several tiles take processors on
    which the next kernel could be loading.
    """
    least = min((tile.rows for tile in tiles if tile.rows >= min(rows, 32)), default=rows)
    most = least if rows <= 32 else 2 * rows - 1
    return [
        tile
        for tile in tiles
        if max(least, rows / 4) <= tile.rows <= most
        and (tile.together == 1 or -(-rows // tile.rows) * outputs > processors() * tile.columns)
    ]


def registers_for(each: int, groups: int) -> int:
    """Of `groups` warp groups, if threads have `each` on average and the loader keeps only 24."""
    return (each * (groups + 1) - 24) // groups // 8 * 8


@gluon.jit
def ring_for(source: gl.tensor, STAGES: gl.constexpr) -> gl.shared_memory_descriptor:
    """[STAGES, height, depth] for what `tiles_of` describes."""
    BLOCK: gl.constexpr = source.block_type.shape
    CHUNKED: gl.constexpr = source.layout
    LAYOUT: gl.constexpr = gl.NVMMASharedLayout(
        CHUNKED.swizzle_byte_width, CHUNKED.element_bitwidth, rank=2
    )
    SHAPE: gl.constexpr = [STAGES, BLOCK[-2], BLOCK[-3] * BLOCK[-1]]
    return gl.allocate_shared_memory(source.dtype, SHAPE, LAYOUT)


@gluon.jit
def load_tile(
    source: gl.tensor,
    outer: "tuple[gl.tensor, ...]",
    row: gl.tensor,
    index: gl.tensor,  # of the tile, along its rows
    done: gl.shared_memory_descriptor,
    target: gl.shared_memory_descriptor,
) -> None:
    """What lies outside the tensor becomes zeros. A tile lies in shared memory chunk by chunk."""
    BLOCK: gl.constexpr = source.block_type.shape
    chunks = _reinterpret(target, source.dtype, BLOCK, source.layout)
    tma_load(source, outer + (index * BLOCK[-3], row, 0), done, chunks)  # noqa: RUF005


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """They must be in use to the kernel's end. Else their memory is reused, and they corrupt it."""
    each = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(each.index(index), count=ARRIVALS)
    fence_async_shared()
    return each


@gluon.jit
def release(free: gl.shared_memory_descriptor) -> None:
    """Hand back a stage that was read into registers.

    A barrier does not order such reads with the copy engine, which could overwrite them in flight.
    A read that a finished warp-group product has used is over, and needs only an arrival.
    """
    fence_async_shared()
    thread_barrier()
    mbarrier.arrive(free)


@gluon.jit
def store_transposed(
    total: gl.tensor,  # [OUTPUTS, rows]
    target: "tuple[Any, ...]",
    row: gl.tensor,
    column: gl.tensor,
    bias: gl.tensor,
    EPILOGUE: gl.constexpr,
) -> None:
    out, m, n, stride = target
    ROWS: gl.constexpr = total.shape[1]
    IN_MEMORY: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    result = gl.convert_layout(total.to(out.dtype.element_ty).permute(1, 0), IN_MEMORY)
    if bias is not None:
        at = column + gl.arange(0, OUTPUTS, gl.SliceLayout(0, IN_MEMORY))[None, :]
        result = result.to(gl.float32) + gl.load(bias + at, at < n, 0).to(gl.float32)
    result = finished(result, EPILOGUE, False)
    SHARE: gl.constexpr = OUTPUTS // result.shape[1]
    RESULTS: gl.constexpr = gl.BlockedLayout([1, 8 // SHARE], [4, 8], [4, 1], [1, 0])
    rows = row + gl.arange(0, ROWS, gl.SliceLayout(1, RESULTS))[:, None]
    columns = column // SHARE + gl.arange(0, result.shape[1], gl.SliceLayout(0, RESULTS))[None, :]
    targets = out + rows.to(gl.int64) * stride + columns
    real = (rows < m) & (columns < n // SHARE)
    gl.store(targets, gl.convert_layout(result.to(out.dtype.element_ty), RESULTS), real)
