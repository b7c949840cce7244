"""FP8 activations. A scale reads one row alone, and `cpu/quantised.py` gives the same bits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import quantised
from ...tensors import Matrix, round_up
from ..formulas import divide
from ..launch import begin, new_rows, options
from .weights import STRETCH

LARGEST = tl.constexpr(quantised.E4M3_LARGEST)
LEAST_PEAK = tl.constexpr(quantised.LEAST_PEAK)

_TOGETHER = 16  # stretches for each program


@triton.jit
def _to_e4m3(x: tl.tensor) -> tl.tensor:
    """The nearest of its values, in fp32. Adding the rounder leaves three bits of fraction."""
    size = tl.minimum(tl.abs(x), LARGEST, propagate_nan=tl.PropagateNan.ALL)
    power = tl.maximum(size, 2.0**-6).to(tl.int32, bitcast=True) & 0x7F800000
    rounder = power.to(tl.float32, bitcast=True) * 2.0**20
    size = size + rounder - rounder
    return tl.where(x < 0, -size, size)


@triton.jit
def _quantise(
    x: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,  # [stretches, rows]
    k: tl.tensor,
    stride: tl.tensor,
    scale_stride: tl.tensor,
    stored: tl.tensor,
    SCALES: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    begin()
    row = tl.program_id(0).to(tl.int64)
    within = tl.arange(0, TOGETHER)[:, None] * STRETCH + tl.arange(0, STRETCH)[None, :]
    inputs = tl.program_id(1) * (TOGETHER * STRETCH) + within
    xs = tl.load(x + row * stride + inputs, inputs < k, 0).to(tl.float32)
    if SCALES == "stored":
        scale = tl.zeros((TOGETHER, 1), tl.float32) + stored
        inverse = divide(1.0, stored)
    else:
        peak = tl.maximum(tl.max(tl.abs(xs), 1, keep_dims=True), LEAST_PEAK)
        if SCALES == "token":
            for at in range(0, k, TOGETHER * STRETCH):
                others = tl.load(x + row * stride + at + within, at + within < k, 0)
                peak = tl.maximum(peak, tl.max(tl.abs(others.to(tl.float32))))
        scale = peak * (1 / LARGEST)
        inverse = divide(LARGEST, peak)
    xs *= inverse
    if not out.dtype.element_ty.is_fp8():  # whose conversion saturates and rounds alike
        xs = _to_e4m3(xs)
    tl.store(out + row * stride + inputs, xs, inputs < k)
    stretches = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)[:, None]
    tl.store(scales + stretches * scale_stride + row, scale, stretches * STRETCH < k)


def quantised_inputs(x: Tensor, weight: Matrix) -> tuple[Tensor, Tensor]:
    """FP8 values and their scales. Without FP8 products, the values keep the type of `x`."""
    coded = weight.quantised
    assert coded is not None
    rows, k = x.shape
    stretches = triton.cdiv(k, quantised.STRETCH)
    out = new_rows(x, rows, k, weight.data.dtype if weight.data.is_floating_point() else x.dtype)
    scales = x.new_empty((stretches, round_up(rows, 16)), dtype=torch.float32)
    assert x.stride(0) == out.stride(0)
    _quantise[rows, triton.cdiv(stretches, _TOGETHER)](
        *(x, out, scales, k, x.stride(0), scales.stride(0), float(coded.input_scale or 0)),
        *(coded.scheme.input_scales, _TOGETHER),
        **options(),
    )
    return out, scales
