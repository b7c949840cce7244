"""A product's epilogue: bias, activation, gate and soft cap, in its own tile or in a pass after it.

Both start from outputs that are rounded to the activations' type, so they give the same bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from ..tensors import Epilogue
from .formulas import activated, soft_cap
from .launch import begin, new_rows, options

_PIECE = 2048  # inputs for each program


@triton.jit
def store_with_epilogue(
    x: tl.tensor,  # [rows, columns], in the activations' type
    targets: tl.tensor,  # [rows, 1] where each row of the result starts
    real: tl.tensor,  # [rows, 1]
    column: tl.tensor,
    width: tl.tensor,
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    CAP: tl.constexpr,
) -> None:
    """`x` starts at `column` of `width`. If GATED, gates and values alternate along it."""
    PORTABLE: tl.constexpr = x.dtype == tl.float32
    if bias is not None:
        at = column + tl.arange(0, x.shape[1])[None, :]
        x = x.to(tl.float32) + tl.load(bias + at, at < width, 0).to(tl.float32)
    if GATED:
        gates, values = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2).to(tl.float32))
        x = activated(gates, ACTIVATION, PORTABLE) * values
        column = column // 2
        width = width // 2
    elif ACTIVATION is not None:
        x = activated(x.to(tl.float32), ACTIVATION, PORTABLE)
    if CAP is not None:
        x = soft_cap(x.to(tl.float32), CAP, PORTABLE)
    columns = column + tl.arange(0, x.shape[1])[None, :]
    tl.store(targets + columns, x, real & (columns < width))


@triton.jit
def _epilogue(
    x: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    x_stride: tl.tensor,
    out_stride: tl.tensor,
    bias: tl.tensor,
    ACTIVATION: tl.constexpr,
    GATED: tl.constexpr,
    CAP: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    begin()
    pieces = tl.cdiv(width, PIECE)
    row = tl.program_id(0) // pieces
    first = tl.program_id(0) % pieces * PIECE
    rows, columns = row + tl.zeros((1, 1), tl.int64), first + tl.arange(0, PIECE)[None, :]
    piece = tl.load(x + rows * x_stride + columns, columns < width, 0)
    targets = out + rows * out_stride
    store_with_epilogue(piece, targets, True, first, width, bias, ACTIVATION, GATED, CAP)


def with_epilogue(x: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    rows, width = x.shape
    out = new_rows(x, rows, width // 2 if epilogue.gated else width)
    _epilogue[(rows * triton.cdiv(width, _PIECE),)](
        *(x, out, width, x.stride(0), out.stride(0)),
        *(bias, epilogue.activation, epilogue.gated, epilogue.cap, _PIECE),
        **options(),
    )
    return out
