"""What one tensor core instruction does to one output. `matmul.py` must give these bits."""

import math
from typing import NamedTuple

import numpy as np

from ..arithmetic import f32, from_bits, i32, to_bits
from ..jit import Array, Scalar, helper, inline

NO_EXPONENT = -8000  # of zero: a product with it is below every other
NOT_FINITE = 16000  # and a product with this is above every other, even one with zero


class Rule(NamedTuple):
    """`Sums`, for factors of one type."""

    group: int
    term_bits: int
    sum_bits: int
    lowest_top: int
    subnormal: int  # the exponent of a subnormal factor


@inline
def exponent(x: Scalar, subnormal: Scalar) -> Scalar:
    stored = i32(i32(to_bits(x) >> 23) & i32(255))
    finite = max(i32(stored - i32(127)), i32(subnormal))
    return i32(NO_EXPONENT) if x == 0 else i32(NOT_FINITE) if stored == 255 else finite


@helper
def add_group(total: Scalar, xs: Array, ws: Array, rule: Rule) -> Scalar:
    """total + xs · ws. Every step is exact in float64, but for the two cuts towards zero."""
    top = max(exponent(total, -126), rule.lowest_top)
    rough = np.float64(total)
    for k in range(rule.group):
        top = max(top, exponent(xs[k], rule.subnormal) + exponent(ws[k], rule.subnormal))
        rough += np.float64(xs[k]) * ws[k]
    if not np.isfinite(rough):
        return f32(rough)
    unit = math.ldexp(1.0, top - rule.term_bits)
    units = np.trunc(total / unit)
    for k in range(rule.group):
        units += np.trunc(np.float64(xs[k]) * ws[k] / unit)
    exact = units * unit
    nearest = f32(exact)
    if abs(exact) < abs(nearest) and abs(exact) < 2.0**128:
        nearest = from_bits(i32(to_bits(nearest) - 1))
    return from_bits(i32(to_bits(nearest) & (-1 << (23 - rule.sum_bits)))) + f32(0)
