"""Activations, the soft cap, sums and attention's weights, on fp32 values.

With PORTABLE, each does the operations of `cpu/formulas.py` in the same order. Without it, those
of `cpu/tensor_cores/formulas.py`, which are quicker and exact enough for 16-bit results.
"""

import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from .. import constants
from .arithmetic import LOG2_E, ROUNDER, exp, fma

EXP2_SERIES = tl.constexpr(constants.EXP2_SERIES)
GELU_TANH = tl.constexpr(constants.GELU_TANH)
GRID_ROUNDER = tl.constexpr(constants.GRID_ROUNDER)
RECIPROCAL_SERIES = tl.constexpr(constants.RECIPROCAL_SERIES)
ROOT_GUESS_BITS = tl.constexpr(constants.ROOT_GUESS_BITS)
ROOT_STEPS = tl.constexpr(constants.ROOT_STEPS)
SIGMOID_LIMIT = tl.constexpr(constants.SIGMOID_LIMIT)
TAIL_RATE = tl.constexpr(constants.TAIL_RATE)
TAIL_SERIES = tl.constexpr(constants.TAIL_SERIES)


@triton.jit
def power_of_two(whole: tl.tensor) -> tl.tensor:
    """2 to a whole number that is at most 0. Under -126 it is 0."""
    biased = tl.maximum(whole, -127.0) + (ROUNDER + 127)
    return (biased.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)


@triton.jit
def grid_weights(
    scores: tl.tensor, rate: tl.tensor, top: tl.tensor, KIND: tl.constexpr
) -> tl.tensor:
    """2^(scores · rate - top), with the exponent rounded to the grid and the power to KIND.

    The instruction is approximate, but no point of the grid is near enough to a tie for its error
    to survive the rounding. The start-up check tries them all.
    """
    x = fma(scores, rate, GRID_ROUNDER.value - top) - GRID_ROUNDER
    if is_cuda():  # `tl.exp2` keeps subnormal results, at four times the instructions
        x = tl.inline_asm_elementwise(
            "ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    else:
        x = tl.exp2(x)
    return x.to(KIND)


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """Correctly rounded, which `/` is not."""
    a, b = tl.broadcast(tl.cast(a, tl.float32), tl.cast(b, tl.float32))
    return tl.div_rn(a, b)


@triton.jit
def folded(x: tl.tensor) -> tl.tensor:
    """The portable sum of each row: [rows, 1] from [rows, lanes], folded in halves."""
    for _ in tl.static_range(20):  # enough halvings for any width
        if x.shape[1] > 1:
            x = tl.sum(x.reshape(x.shape[0], 2, x.shape[1] // 2), 1)
    return x


@triton.jit
def mean(x: tl.tensor, COUNT: tl.constexpr, PORTABLE: tl.constexpr) -> tl.tensor:
    """[rows, 1] from [rows, lanes], where the lanes past COUNT hold zeros.

    The promise: each sum has two terms. In 16 bits they are neighbours, which share a thread or a
    warp until few terms are left.
    """
    if PORTABLE:
        x = divide(folded(x), COUNT)
    else:
        for _ in tl.static_range(20):
            if x.shape[1] > 1:
                x = tl.sum(x.reshape(x.shape[0], x.shape[1] // 2, 2), 2)
        x *= 1 / COUNT
    return x


@triton.jit
def inverse_root(x: tl.tensor, PORTABLE: tl.constexpr) -> tl.tensor:
    if PORTABLE:
        root = divide(1.0, tl.sqrt_rn(x))
    else:
        guess = ROOT_GUESS_BITS.value - (x.to(tl.int32, bitcast=True) >> 1)
        root = guess.to(tl.float32, bitcast=True)
        for _ in tl.static_range(ROOT_STEPS):
            root *= fma(x * -0.5 * root, root, 1.5)
    return root


@triton.jit
def _decay(z: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """e = exp(-|z|), and 1 / (1 + e). An exact division would branch for every element."""
    size = tl.minimum(tl.abs(z), SIGMOID_LIMIT, propagate_nan=tl.PropagateNan.ALL)
    biased = fma(size, -LOG2_E, ROUNDER + 127)
    f = fma(size, -LOG2_E, ROUNDER.value + 127 - biased)
    series = fma(f, EXP2_SERIES[0], EXP2_SERIES[1])
    for i in tl.static_range(2, 4):
        series = fma(series, f, EXP2_SERIES[i])
    scale = (biased.to(tl.int32, bitcast=True) << 23).to(tl.float32, bitcast=True)
    small = fma(series, f, 1.0) * scale
    series = fma(small, RECIPROCAL_SERIES[0], RECIPROCAL_SERIES[1])
    for i in tl.static_range(2, 6):
        series = fma(series, small, RECIPROCAL_SERIES[i])
    return small, series


@triton.jit
def times_sigmoid(x: tl.tensor, z: tl.tensor, PORTABLE: tl.constexpr) -> tl.tensor:
    """Unless PORTABLE, `z` must have the sign of `x`."""
    if PORTABLE:
        small = exp(-tl.abs(z))
        result = tl.div_rn(tl.where(z < 0, x * small, x), 1 + small)
    else:
        small, share = _decay(z)
        result = fma(tl.abs(x) * -1.0, small * share, tl.maximum(x, 0.0))
    return result


@triton.jit
def _gelu(x: tl.tensor) -> tl.tensor:
    t = divide(1.0, fma(tl.abs(x), TAIL_RATE, 1.0))
    series = fma(t, TAIL_SERIES[0], TAIL_SERIES[1])
    for i in tl.static_range(2, 5):
        series = fma(series, t, TAIL_SERIES[i])
    tail = series * t * exp(x * x * -0.5)
    return x * tl.where(x < 0, tail, 1 - tail)


@triton.jit
def activated(x: tl.tensor, ACTIVATION: tl.constexpr, PORTABLE: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x = times_sigmoid(x, x, PORTABLE)
    elif ACTIVATION == "gelu":
        x = _gelu(x)
    elif ACTIVATION == "gelu_tanh":
        x = times_sigmoid(x, x * fma(x * x, GELU_TANH[0], GELU_TANH[1]), PORTABLE)
    return x


@triton.jit
def soft_cap(x: tl.tensor, CAP: tl.constexpr, PORTABLE: tl.constexpr) -> tl.tensor:
    if PORTABLE:
        small = exp(tl.abs(x) * (-2 / CAP))
        size = divide(1 - small, 1 + small) * CAP
    else:
        small, share = _decay(x * (2 / CAP))
        size = fma(small, -CAP, CAP) * share
    return tl.where(x < 0, -size, size)
