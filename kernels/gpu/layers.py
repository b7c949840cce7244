"""The operations between the products: embedding, norm and a gate.

A row's sums happen inside one program whose shape depends on the model alone, and the row count
is never an argument, so every batch size runs the very same code. Arithmetic is fp32, and
portable if the activations are.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..tensors import Norm
from .formulas import inverse_root, mean, times_sigmoid
from .launch import begin, new_rows, options

_PIECE = 1024  # elements for each program of an elementwise kernel


@triton.jit
def _embed(
    table: tl.tensor,
    tokens: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    scale: tl.tensor,
    PIECE: tl.constexpr,
) -> None:
    begin()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    source = table + tl.load(tokens + row).to(tl.int64) * stride
    x = tl.load(source + columns, columns < width).to(tl.float32) * scale
    tl.store(out + row * stride + columns, x, columns < width)


def embed(table: Tensor, tokens: Tensor, dtype: torch.dtype, scale: float = 1.0) -> Tensor:
    rows = len(tokens)
    width = table.shape[1]
    out = new_rows(table, rows, width, dtype)
    assert table.stride(0) == out.stride(0)
    grid = rows, triton.cdiv(width, _PIECE)
    _embed[grid](table, tokens, out, width, out.stride(0), scale, _PIECE, **options())
    return out


@triton.jit
def _norm(
    residual: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    bias: tl.tensor,
    scale: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    CENTRED: tl.constexpr,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    PORTABLE: tl.constexpr = out.dtype.element_ty == tl.float32
    columns = tl.arange(0, LANES)[None, :]
    at = tl.program_id(0).to(tl.int64) * STRIDE + columns
    real = columns < WIDTH
    gains = tl.load(gain + columns, real, 0)
    begin()
    x = tl.load(residual + at, real, 0)
    if update is not None:
        x = (x.to(tl.float32) + tl.load(update + at, real, 0).to(tl.float32)).to(x.dtype)
    if scale is not None:
        x = (x.to(tl.float32) * tl.load(scale)).to(x.dtype)
    if update is not None or scale is not None:
        tl.store(residual + at, x, real)
    x = x.to(tl.float32)
    if CENTRED:
        x = tl.where(real, x - mean(x, WIDTH, PORTABLE), 0)
    x = x * inverse_root(mean(x * x, WIDTH, PORTABLE) + eps, PORTABLE) * gains.to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, real, 0).to(tl.float32)
    tl.store(out + at, x, real)


def norm(residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
    rows, width = residual.shape
    out = new_rows(residual, rows, width)
    lanes = triton.next_power_of_2(width)
    assert residual.stride(0) == out.stride(0) == (out if update is None else update).stride(0)
    _norm[(rows,)](
        *(residual, update, norm.gain, norm.bias, norm.residual_scale, out, norm.eps, norm.centred),
        *(width, out.stride(0), lanes),
        **options(num_warps=min(max(lanes // 512, 1), 16)),
    )
    return out


@triton.jit
def _gate(
    x: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    gate_stride: tl.tensor,
    PIECE: tl.constexpr,
) -> None:
    begin()
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    values = tl.load(x + row * stride + columns, columns < width, 0).to(tl.float32)
    z = tl.load(gates + row * gate_stride + columns, columns < width, 0).to(tl.float32)
    tl.store(out + row * stride + columns, times_sigmoid(values, z, True), columns < width)


def gate(x: Tensor, gates: Tensor) -> Tensor:
    rows, width = x.shape
    out = new_rows(x, rows, width)
    assert x.stride(0) == out.stride(0)
    _gate[rows, triton.cdiv(width, _PIECE)](
        x, gates, out, width, out.stride(0), gates.stride(0), _PIECE, **options()
    )
    return out
