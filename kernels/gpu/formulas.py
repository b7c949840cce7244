"""Activations, the soft cap and sums, on fp32 values.

With PORTABLE, each does the operations of `cpu/formulas.py` in the same order. Without it, the
GPU's own approximations and order of summing are faster, and as repeatable on one architecture.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .. import constants
from .arithmetic import LOG2_E, exp, fma

GELU_TANH = tl.constexpr(constants.GELU_TANH)
TAIL_RATE = tl.constexpr(constants.TAIL_RATE)
TAIL_SERIES = tl.constexpr(constants.TAIL_SERIES)


@triton.jit
def exp2(x: tl.tensor) -> tl.tensor:
    """Subnormal results become 0. `tl.exp2` keeps them, at four times the instructions."""
    if is_cuda():
        return tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    return tl.exp2(x)


@triton.jit
def _exp(x: tl.tensor, PORTABLE: tl.constexpr) -> tl.tensor:
    return exp(x) if PORTABLE else exp2(x * LOG2_E)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor, PORTABLE: tl.constexpr) -> tl.tensor:
    a, b = tl.broadcast(tl.cast(a, tl.float32), tl.cast(b, tl.float32))
    return tl.div_rn(a, b) if PORTABLE else a / b


@triton.jit
def mean(x: tl.tensor, COUNT: tl.constexpr, PORTABLE: tl.constexpr) -> tl.tensor:
    """[rows, 1] from [rows, lanes], where the lanes past COUNT hold zeros."""
    if PORTABLE:
        for _ in tl.static_range(20):  # enough halvings for any width
            if x.shape[1] > 1:
                x = tl.sum(x.reshape(x.shape[0], 2, x.shape[1] // 2), 1)
    else:
        x = tl.sum(x, 1, keep_dims=True)
    return divide(x, COUNT, PORTABLE)


@triton.jit
def inverse_root(x: tl.tensor, PORTABLE: tl.constexpr) -> tl.tensor:
    return divide(1.0, tl.sqrt_rn(x), True) if PORTABLE else tl.rsqrt(x)


@triton.jit
def _times_sigmoid(x: tl.tensor, z: tl.tensor, PORTABLE: tl.constexpr) -> tl.tensor:
    if PORTABLE:
        small = exp(-tl.abs(z))
        result = tl.div_rn(tl.where(z < 0, x * small, x), 1 + small)
    else:
        result = x / (1 + _exp(-z, False))
    return result


@triton.jit
def _gelu(x: tl.tensor, PORTABLE: tl.constexpr) -> tl.tensor:
    t = divide(1.0, fma(tl.abs(x), TAIL_RATE, 1.0), PORTABLE)
    series = fma(t, TAIL_SERIES[0], TAIL_SERIES[1])
    for i in tl.static_range(2, 5):
        series = fma(series, t, TAIL_SERIES[i])
    tail = series * t * _exp(x * x * -0.5, PORTABLE)
    return x * tl.where(x < 0, tail, 1 - tail)


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr, PORTABLE: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = _times_sigmoid(x, x, PORTABLE)
    elif ACTIVATION == "gelu":
        x = _gelu(x, PORTABLE)
    elif ACTIVATION == "gelu_tanh":
        x = _times_sigmoid(x, x * fma(x * x, GELU_TANH[0], GELU_TANH[1]), PORTABLE)
    return x


@triton.jit
def soft_cap(x: tl.tensor, CAP: tl.constexpr, PORTABLE: tl.constexpr) -> tl.tensor:
    small = _exp(tl.abs(x) * (-2 / CAP), PORTABLE)
    size = divide(1 - small, 1 + small, PORTABLE) * CAP
    return tl.where(x < 0, -size, size)
