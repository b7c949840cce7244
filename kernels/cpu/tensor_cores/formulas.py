"""The formulas that differ from the portable ones. `gpu/formulas.py` does the same operations."""

from ...constants import (
    EXP2_SERIES,
    GELU_TANH,
    LOG2_E,
    RECIPROCAL_SERIES,
    ROOT_GUESS_BITS,
    ROOT_STEPS,
    ROUNDER,
    SIGMOID_LIMIT,
    SWISH_RATE,
)
from ..arithmetic import f32, fma, from_bits, i32, to_bits
from ..formulas import CODES
from ..formulas import activate as activate_portably
from ..jit import Array, Scalar, helper, inline

_SILU = CODES.index("silu")
_SWISH = CODES.index("swish")
_GELU_TANH = CODES.index("gelu_tanh")


@inline
def power_of_two(whole: Scalar) -> Scalar:
    """2 to a whole number that is at most 0. Under -126 it is 0."""
    return from_bits(i32(to_bits(max(whole, f32(-127)) + f32(ROUNDER + 127)) << 23))


@helper
def mean(terms: Array, count: int, divisor: int) -> Scalar:
    """The promise: `count` terms are padded with zeros to a power of two, and neighbours added."""
    terms[count:] = 0
    left = len(terms) // 2
    while left:
        for j in range(left):
            terms[j] = terms[2 * j] + terms[2 * j + 1]
        left //= 2
    return terms[0] * f32(1 / divisor)


@inline
def inverse_root(x: Scalar) -> Scalar:
    root = from_bits(i32(ROOT_GUESS_BITS - (to_bits(x) >> 1)))
    for _ in range(ROOT_STEPS):
        root *= fma(x * f32(-0.5) * root, root, f32(1.5))
    return root


@inline
def _decay(z: Scalar) -> tuple[Scalar, Scalar]:
    """e = exp(-|z|), and 1 / (1 + e). A NaN stays one."""
    size = f32(SIGMOID_LIMIT) if abs(z) > SIGMOID_LIMIT else abs(z)
    biased = fma(size, f32(-LOG2_E), f32(ROUNDER + 127))
    f = fma(size, f32(-LOG2_E), f32(ROUNDER + 127) - biased)
    series = f32(EXP2_SERIES[0])
    for coefficient in EXP2_SERIES[1:]:
        series = fma(series, f, f32(coefficient))
    small = fma(series, f, f32(1)) * from_bits(i32(to_bits(biased) << 23))
    series = f32(RECIPROCAL_SERIES[0])
    for coefficient in RECIPROCAL_SERIES[1:]:
        series = fma(series, small, f32(coefficient))
    return small, series


@inline
def _times_sigmoid(x: Scalar, z: Scalar) -> Scalar:
    small, share = _decay(z)
    return fma(-abs(x), small * share, max(x, f32(0)))


@helper
def soft_cap(x: Array, cap: float) -> None:
    """cap · tanh(x / cap), in place."""
    for j in range(len(x)):
        small, share = _decay(x[j] * f32(2 / cap))
        size = fma(small, f32(-cap), f32(cap)) * share
        x[j] = -size if x[j] < 0 else size


@helper
def activate(x: Array, activation: int) -> None:
    """In place. Each has a loop of its own, so that it vectorises."""
    if activation == _SILU:
        for j in range(len(x)):
            x[j] = _times_sigmoid(x[j], x[j])
    elif activation == _SWISH:
        for j in range(len(x)):
            x[j] = _times_sigmoid(x[j], x[j] * f32(SWISH_RATE))
    elif activation == _GELU_TANH:
        for j in range(len(x)):
            z = x[j] * fma(x[j] * x[j], f32(GELU_TANH[0]), f32(GELU_TANH[1]))
            x[j] = _times_sigmoid(x[j], z)
    else:
        activate_portably(x, activation)
