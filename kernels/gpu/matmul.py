"""Matrix products on the GPU.

The promise: one fp32 accumulator for each output, walked along the inputs in order, and no
split-K. Tensor cores then give the same bits for any tile. That is observed, not guaranteed, so
`check.py` admits a product only after it has matched the reference tile.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .launch import admit_next, new_rows, options, wait
from .layers import gate, gated

Product = Callable[[Tensor, Tensor], Tensor]  # x [rows, inputs], weight [outputs, inputs]

_STRIP = tl.constexpr(2048)  # rows that sweep the weight together, so that it is read from L2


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
    GATED: tl.constexpr,
) -> None:
    admit_next()
    tall: tl.constexpr = _STRIP // ROWS
    per_strip = tall * tl.cdiv(n, COLUMNS)
    strip, index = tl.program_id(0) // per_strip * tall, tl.program_id(0) % per_strip
    height = tl.minimum(tl.cdiv(m, ROWS) - strip, tall)
    row, column = (strip + index % height) * ROWS, index // height * COLUMNS
    wait()
    total = tl.zeros((COLUMNS, ROWS) if SWAP else (ROWS, COLUMNS), tl.float32)
    for at in range(0, k, DEPTH):
        xs, ws = x.load([row, at]), w.load([column, at])  # zero beyond the edges
        if SWAP:
            total = tl.dot(ws, xs.T, total, input_precision="ieee")
        else:
            total = tl.dot(xs, ws.T, total, input_precision="ieee")
    result = (total.T if SWAP else total).to(out.dtype.element_ty)
    if GATED:
        result, column, n = gated(result.reshape(ROWS, COLUMNS // 2, 2)), column // 2, n // 2
    rows = row + tl.arange(0, ROWS)[:, None]
    columns = column + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + rows.to(tl.int64) * stride + columns, result, (rows < m) & (columns < n))


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    swap: bool = False  # weights on the left, where Hopper's wide instruction wants 64 rows
    gated: bool = False

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        m, (n, k) = x.shape[0], weight.shape
        out = new_rows(x, m, n // 2 if self.gated else n)
        _product[(triton.cdiv(m, self.rows) * triton.cdiv(n, self.columns),)](
            TensorDescriptor(x, [_readable_rows(x), k], [x.stride(0), 1], [self.rows, self.depth]),
            TensorDescriptor.from_tensor(weight, [self.columns, self.depth]),
            *(out, m, n, k, out.stride(0)),
            *(self.rows, self.columns, self.depth, self.swap, self.gated),
            **options(num_warps=self.warps, num_stages=self.stages),
        )
        return out


def _readable_rows(x: Tensor) -> int:
    """Those of `x` and any that follow in its storage. What they hold reaches no result.

    The copy engine is slow at filling in the part of a tile that lies beyond a tensor.
    """
    elements = x.untyped_storage().nbytes() // x.element_size() - int(x.storage_offset())
    return max(len(x), elements // x.stride(0))


@dataclass(frozen=True)
class ThenGate:
    product: Product

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return gate(self.product(x, weight))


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
# On many rows, cuBLASLt is beaten only by saving the gate's kernel.
_WIDE = Tile(128, 256, 64, warps=8, stages=4)


def reference(dtype: torch.dtype) -> Tile:
    """The tile that defines the bits. It fits the shared memory of any supported GPU."""
    if dtype == torch.float32:
        return Tile(32, 64, 32, warps=4, stages=2)
    return Tile(64, 64, 64, warps=4, stages=4)


def candidates(dtype: torch.dtype, rows: int, gated: bool = False) -> list[Product]:
    """Products that might be the fastest for this many rows. Tiles apply a gate themselves."""
    if dtype == torch.float32:  # no tensor cores, so little to gain
        return []
    tiles = [tile for tile in _TILES if rows / 4 <= tile.rows < 2 * rows]
    if not gated:
        return [*tiles, cublaslt_product]
    tiles += [_WIDE] if rows > _WIDE.rows else []
    return [*(replace(tile, gated=True) for tile in tiles), ThenGate(cublaslt_product)]
