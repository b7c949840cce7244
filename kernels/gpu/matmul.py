"""Matrix products on the GPU.

The promise: one fp32 accumulator for each output, walked along the inputs in order, and no
split-K. Tensor cores then give the same bits for any tile. That is observed, not guaranteed, so
`check.py` admits a product only after it has matched the reference tile.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .launch import EXACT, new_rows

Product = Callable[[Tensor, Tensor], Tensor]  # x [rows, inputs], weight [outputs, inputs]

_STRIP = tl.constexpr(8)  # row tiles that sweep the weight together, so that it is read from L2


@triton.jit(do_not_specialize=["m"])
def _product(
    x: tl.tensor_descriptor,
    w: tl.tensor_descriptor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    stride: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    SWAP: tl.constexpr,
) -> None:
    per_strip = _STRIP * tl.cdiv(n, COLUMNS)
    strip, index = tl.program_id(0) // per_strip * _STRIP, tl.program_id(0) % per_strip
    height = tl.minimum(tl.cdiv(m, ROWS) - strip, _STRIP)
    row, column = (strip + index % height) * ROWS, index // height * COLUMNS
    total = tl.zeros((COLUMNS, ROWS) if SWAP else (ROWS, COLUMNS), tl.float32)
    for at in range(0, k, DEPTH):
        xs, ws = x.load([row, at]), w.load([column, at])  # zero beyond the edges
        if SWAP:
            total = tl.dot(ws, xs.T, total, input_precision="ieee")
        else:
            total = tl.dot(xs, ws.T, total, input_precision="ieee")
    if SWAP:
        total = total.T
    rows, columns = row + tl.arange(0, ROWS)[:, None], column + tl.arange(0, COLUMNS)[None, :]
    tl.store(out + rows.to(tl.int64) * stride + columns, total, (rows < m) & (columns < n))


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    swap: bool = False  # weights on the left, where Hopper's wide instruction wants 64 rows

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        m, (n, k) = x.shape[0], weight.shape
        out = new_rows(x, m, n)
        _product[(triton.cdiv(m, self.rows) * triton.cdiv(n, self.columns),)](
            TensorDescriptor.from_tensor(x, [self.rows, self.depth]),
            TensorDescriptor.from_tensor(weight, [self.columns, self.depth]),
            *(out, m, n, k, out.stride(0), self.rows, self.columns, self.depth, self.swap),
            num_warps=self.warps,
            num_stages=self.stages,
            **EXACT,
        )
        return out


def torch_product(x: Tensor, weight: Tensor) -> Tensor:
    """Whatever torch picks for this shape."""
    out = new_rows(x, x.shape[0], weight.shape[0])
    return torch.mm(x, weight.T, out=out)


def cublaslt_product(x: Tensor, weight: Tensor) -> Tensor:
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
    Tile(16, 32, 256, warps=2, stages=6),
    Tile(16, 64, 256, warps=4, stages=5, swap=True),
    Tile(16, 128, 128, warps=4, stages=5, swap=True),
    Tile(32, 32, 256, warps=4, stages=6),
    Tile(32, 64, 256, warps=4, stages=4, swap=True),
    Tile(32, 128, 128, warps=4, stages=5, swap=True),
    Tile(64, 32, 256, warps=4, stages=4),
    Tile(64, 64, 128, warps=4, stages=6),
    Tile(64, 128, 128, warps=4, stages=4),
    Tile(128, 128, 64, warps=4, stages=5),
    Tile(128, 256, 64, warps=8, stages=4),
)


def reference(dtype: torch.dtype) -> Tile:
    """The tile that defines the bits. It fits the shared memory of any supported GPU."""
    if dtype == torch.float32:
        return Tile(32, 64, 32, warps=4, stages=2)
    return Tile(64, 64, 64, warps=4, stages=4)


def candidates(dtype: torch.dtype, rows: int) -> list[Product]:
    """Products that might be the fastest for this many rows."""
    if dtype == torch.float32:  # no tensor cores, so little to gain
        return [reference(dtype)]
    tiles = [t for t in _TILES if t.rows < 2 * rows and (rows <= 4 * t.rows or t.rows == 128)]
    return [reference(dtype), *tiles, cublaslt_product]
