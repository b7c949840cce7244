"""The kernels that a plain product may use. The start-up check times those that pass."""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from ...tensors import Matrix
from ..epilogue import with_epilogue
from ..launch import new_rows, shared_bytes
from .kernel import Tile

Product = Callable[[Tensor, Matrix], Tensor]


def torch_product(x: Tensor, weight: Matrix) -> Tensor:
    """Whatever torch picks for this shape, and then a pass for the epilogue."""
    out = torch.mm(x, weight.data.T, out=new_rows(x, len(x), weight.outputs))
    return out if weight.is_plain else with_epilogue(out, weight.bias, weight.epilogue)


def cublaslt_product(x: Tensor, weight: Matrix) -> Tensor:
    """cuBLASLt with split-K off. torch's switches are global, so they are put back."""
    cuda = torch.backends.cuda
    kind = "bf16" if x.dtype == torch.bfloat16 else "fp16"
    switch = f"allow_{kind}_reduced_precision_reduction"
    library = cuda.preferred_blas_library()
    allowed = getattr(cuda.matmul, switch), getattr(cuda.matmul, f"{switch}_split_k")
    cuda.preferred_blas_library("cublaslt")
    setattr(cuda.matmul, switch, (False, False))
    try:
        return torch_product(x, weight)
    finally:
        setattr(cuda.matmul, switch, allowed)
        cuda.preferred_blas_library(library)


_TILES = (
    Tile(16, 64, 128, warps=4, stages=5, swap=True),
    Tile(16, 64, 256, warps=4, stages=5, swap=True),
    Tile(16, 128, 128, warps=4, stages=5, swap=True),
    Tile(32, 64, 256, warps=4, stages=4, swap=True),
    Tile(32, 128, 128, warps=4, stages=5, swap=True),
    Tile(64, 16, 256, warps=4, stages=4),
    Tile(64, 32, 256, warps=4, stages=4),
    Tile(64, 64, 128, warps=4, stages=6),
    Tile(64, 128, 128, warps=4, stages=4),
    Tile(128, 64, 128, warps=4, stages=4),
    Tile(128, 128, 64, warps=4, stages=5),
)
# On many rows, cuBLASLt is beaten only by saving the epilogue's pass.
_WIDE = Tile(128, 256, 64, warps=8, stages=4)
# Up to so many rows, loading weights during the kernels before is worth more than a timing shows.
_CHAINED = 128


def reference(dtype: torch.dtype) -> Tile:
    """The tile that defines the bits. It fits the shared memory of any supported GPU."""
    if dtype == torch.float32:
        return Tile(32, 32, 16, warps=4, stages=3)  # with 64 rows, sm_100 would round to TF32
    return Tile(64, 64, 64, warps=4, stages=4)


def candidates(like: Matrix, dtype: torch.dtype, rows: int) -> list[Product]:
    """Products that might be the fastest for this many rows of `dtype`."""
    if dtype == torch.float32:
        with suppress(ImportError, AttributeError):  # Gluon is experimental, and its names move
            from . import kernel_fp32

            return [*kernel_fp32.tiles(like, rows)]
        return []
    streamed = _streamed(like, rows)
    if streamed and rows <= _CHAINED:
        return streamed
    near = [tile for tile in _TILES if rows / 4 <= tile.rows < 2 * max(rows, 16)]
    tiles = [tile for tile in near if not streamed or min(tile.rows, tile.columns) >= 128]
    if rows > _WIDE.rows and not like.is_plain:
        tiles.append(_WIDE)
    fitted = filter(None, (tile.fitted(shared_bytes()) for tile in tiles))
    return [*streamed, *fitted, cublaslt_product]


def _streamed(like: Matrix, rows: int) -> list[Product]:
    """They are the narrower of our tiles, done better."""
    with suppress(ImportError, AttributeError):
        from . import kernel_hopper

        return [*kernel_hopper.tiles(like, rows)]
    return []
