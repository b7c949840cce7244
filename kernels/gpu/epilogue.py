"""A product's epilogue: bias, activation, gate and soft cap, in its own tile or in a pass after it.

Both start from outputs that are rounded to the activations' type, so they give the same bits.
"""

import triton
import triton.language as tl
from torch import Tensor

from .. import constants
from ..tensors import Epilogue
from .formulas import activated, soft_cap, times_sigmoid
from .launch import begin, new_rows, options

SWISH_RATE = tl.constexpr(constants.SWISH_RATE)

_PIECE = 2048  # inputs for each program


@triton.jit
def finished(x: tl.tensor, EPILOGUE: tl.constexpr, PORTABLE: tl.constexpr) -> tl.tensor:
    """All that follows the bias. If gated, gates and values alternate along a row."""
    ACTIVATION: tl.constexpr = EPILOGUE.activation
    if EPILOGUE.gated:
        gates, values = tl.split(x.reshape(x.shape[0], x.shape[1] // 2, 2).to(tl.float32))
        if EPILOGUE.limit is None:
            x = activated(gates, ACTIVATION, PORTABLE) * values
        else:
            gates = tl.minimum(gates, EPILOGUE.limit, propagate_nan=tl.PropagateNan.ALL)
            values = tl.clamp(values, -EPILOGUE.limit, EPILOGUE.limit, tl.PropagateNan.ALL)
            x = times_sigmoid(gates, gates * SWISH_RATE, PORTABLE) * (values + 1)
    elif ACTIVATION is not None:
        x = activated(x.to(tl.float32), ACTIVATION, PORTABLE)
    if EPILOGUE.cap is not None:
        x = soft_cap(x.to(tl.float32), EPILOGUE.cap, PORTABLE)
    if EPILOGUE.scale is not None:
        x = x.to(tl.float32) * EPILOGUE.scale
    return x


@triton.jit
def store_with_epilogue(
    x: tl.tensor,  # [rows, columns], in the activations' type
    targets: tl.tensor,  # [rows, 1] where each row of the result starts
    real: tl.tensor,  # [rows, 1]
    column: tl.tensor,
    width: tl.tensor,
    bias: tl.tensor,
    EPILOGUE: tl.constexpr,
) -> None:
    """`x` starts at `column` of `width`."""
    PORTABLE: tl.constexpr = x.dtype == tl.float32
    if bias is not None:
        at = column + tl.arange(0, x.shape[1])[None, :]
        x = x.to(tl.float32) + tl.load(bias + at, at < width, 0).to(tl.float32)
    x = finished(x, EPILOGUE, PORTABLE)
    if EPILOGUE.gated:
        column = column // 2
        width = width // 2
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
    EPILOGUE: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    begin()
    pieces = tl.cdiv(width, PIECE)
    row = tl.program_id(0) // pieces
    first = tl.program_id(0) % pieces * PIECE
    rows = row + tl.zeros((1, 1), tl.int64)
    columns = first + tl.arange(0, PIECE)[None, :]
    piece = tl.load(x + rows * x_stride + columns, columns < width, 0)
    targets = out + rows * out_stride
    store_with_epilogue(piece, targets, True, first, width, bias, EPILOGUE)


def with_epilogue(x: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    rows, width = x.shape
    out = new_rows(x, rows, width // 2 if epilogue.gated else width)
    _epilogue[(rows * triton.cdiv(width, _PIECE),)](
        *(x, out, width, x.stride(0), out.stride(0)),
        *(bias, epilogue, _PIECE),
        **options(),
    )
    return out
