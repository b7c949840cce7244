"""Activations, the soft cap and sums. `gpu/formulas.py` does the same operations in order."""

import numpy as np

from ..constants import GELU_TANH, SWISH_RATE, TAIL_RATE, TAIL_SERIES
from ..tensors import ACTIVATIONS
from .arithmetic import exp, f32, fma
from .jit import Array, Scalar, helper, inline

CODES = (None, *ACTIVATIONS, "swish")  # kernels take an index into this
_SILU, _GELU, _GELU_TANH, _SWISH = map(CODES.index, ("silu", "gelu", "gelu_tanh", "swish"))


@inline
def times_sigmoid(x: Scalar, z: Scalar) -> Scalar:
    small = exp(-abs(z))
    return (x * small if z < 0 else x) / (f32(1) + small)


@inline
def _gelu(x: Scalar) -> Scalar:
    t = f32(1) / fma(abs(x), f32(TAIL_RATE), f32(1))
    series = f32(TAIL_SERIES[0])
    for coefficient in TAIL_SERIES[1:]:
        series = fma(series, t, f32(coefficient))
    tail = series * t * exp(x * x * f32(-0.5))
    return x * (tail if x < 0 else f32(1) - tail)


@helper
def activate(x: Array, activation: int) -> None:
    """In place. Each has a loop of its own, so that it vectorises."""
    if activation == _SILU:
        for j in range(len(x)):
            x[j] = times_sigmoid(x[j], x[j])
    elif activation == _GELU:
        for j in range(len(x)):
            x[j] = _gelu(x[j])
    elif activation == _SWISH:
        for j in range(len(x)):
            x[j] = times_sigmoid(x[j], x[j] * f32(SWISH_RATE))
    elif activation == _GELU_TANH:
        for j in range(len(x)):
            z = x[j] * fma(x[j] * x[j], f32(GELU_TANH[0]), f32(GELU_TANH[1]))
            x[j] = times_sigmoid(x[j], z)


@helper
def soft_cap(x: Array, cap: float) -> None:
    """cap · tanh(x / cap), in place."""
    rate = f32(-2 / cap)
    for j in range(len(x)):
        small = exp(abs(x[j]) * rate)
        size = (f32(1) - small) / (f32(1) + small) * f32(cap)
        x[j] = -size if x[j] < 0 else size


@helper
def new_terms(count: int) -> Array:
    """Room for that many terms of a `total`."""
    size = 1
    while size < count:
        size *= 2
    return np.empty(size, np.float32)


@helper
def total(terms: Array, count: int) -> Scalar:
    """The promise: terms are padded with zeros to a power of two, and folded in halves."""
    terms[count:] = 0
    half = len(terms) // 2
    while half:
        low, high = terms[:half], terms[half:]
        for j in range(half):
            low[j] += high[j]
        half //= 2
    return terms[0]
