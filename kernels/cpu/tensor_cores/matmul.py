"""Matrix products as tensor cores make them, a panel of outputs to a vector.

The promise: an output takes its products in groups, in order along the inputs, as `add_group`
defines. Where a group's largest exponent is far from both ends of fp32's range, every step of that
is exact in fp32 and int32, and is vectorised. Any other group goes through the definition itself.
"""

from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

from ..arithmetic import i64
from ..jit import Array, helper, parallel_kernel
from ..matmul import BAND, PANEL, widen
from .definition import NO_EXPONENT, Rule, add_group, exponent

_LOWEST = -100  # of the exponents that the vectors handle
_HIGHEST = 120

_FLOATS = ir.VectorType(ir.FloatType(), PANEL)
_DOUBLES = ir.VectorType(ir.DoubleType(), PANEL)
_INTS = ir.VectorType(ir.IntType(32), PANEL)
_LONGS = ir.VectorType(ir.IntType(64), PANEL)


class _Vectors:
    """Emits operations on vectors of PANEL lanes."""

    def __init__(self, context: Any, builder: Any) -> None:
        self._context = context
        self._builder = builder

    def start(self, kind: Any, array: Any, offset: Any) -> Any:
        data = self._context.make_array(kind)(self._context, self._builder, array).data
        return self._builder.gep(data, [offset])

    def row(self, start: Any, index: Any, kind: Any) -> Any:
        return self._builder.gep(self._builder.bitcast(start, kind.as_pointer()), [index])

    def spread(self, scalar: Any) -> Any:
        blank = ir.Constant(ir.VectorType(scalar.type, PANEL), None)
        first = self._builder.insert_element(blank, scalar, _INTS.element(0))
        return self._builder.shuffle_vector(first, blank, ir.Constant(_INTS, None))

    def maximum(self, a: Any, b: Any) -> Any:
        return self._builder.select(self._builder.icmp_signed(">", a, b), a, b)

    def power_of_two(self, power: Any) -> Any:
        biased = self._builder.add(power, _INTS(127))
        return self._builder.bitcast(self._builder.shl(biased, _INTS(23)), _FLOATS)


def _emit_group(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    vectors = _Vectors(context, builder)
    group, term_bits, sum_bits, *_ = cgutils.unpack_tuple(builder, args[7])
    zero = group.type(0)
    xs, x_exponents, ws, w_exponents, out = (
        vectors.start(signature.args[index], args[index], offset)
        for index, offset in [(0, args[2]), (1, args[2]), (3, zero), (4, zero), (5, args[6])]
    )

    def factors(x: Any, w: Any, k: Any, kind: Any) -> tuple[Any, Any]:
        one = builder.load(builder.gep(x, [k]))
        return vectors.spread(one), builder.load(vectors.row(w, k, kind), align=4)

    home = vectors.row(out, zero, _FLOATS)
    total = builder.load(home, align=4)
    stored = builder.and_(builder.lshr(builder.bitcast(total, _INTS), _INTS(23)), _INTS(255))
    is_zero = builder.fcmp_ordered("==", total, _FLOATS(0))
    highest = cgutils.alloca_once_value(builder, _INTS(NO_EXPONENT))
    with cgutils.for_range(builder, group) as loop:
        both = builder.add(*factors(x_exponents, w_exponents, loop.index, _INTS))
        builder.store(vectors.maximum(builder.load(highest), both), highest)
    own = builder.select(is_zero, _INTS(NO_EXPONENT), builder.sub(stored, _INTS(127)))
    top = vectors.maximum(builder.load(highest), own)
    top = builder.select(builder.icmp_signed("<", top, _INTS(NO_EXPONENT // 2)), _INTS(0), top)
    far = builder.icmp_unsigned(">", builder.sub(top, _INTS(_LOWEST)), _INTS(_HIGHEST - _LOWEST))
    far = builder.bitcast(far, ir.IntType(PANEL))
    handled = builder.icmp_unsigned("==", far, far.type(0))

    with builder.if_then(handled, likely=True):
        unit = builder.sub(top, vectors.spread(builder.trunc(term_bits, _INTS.element)))
        scale = vectors.power_of_two(builder.neg(unit))
        units = cgutils.alloca_once_value(builder, _INTS(0))
        with cgutils.for_range(builder, group) as loop:
            term = builder.fmul(builder.fmul(*factors(xs, ws, loop.index, _FLOATS)), scale)
            builder.store(builder.add(builder.load(units), builder.fptosi(term, _INTS)), units)
        # The products' sum just fits an int32. With the accumulator's it may not.
        parts = builder.load(units), builder.fptosi(builder.fmul(total, scale), _INTS)
        exact = builder.fadd(*(builder.sitofp(part, _DOUBLES) for part in parts))
        kept = builder.shl(sum_bits.type(-1), builder.sub(sum_bits.type(52), sum_bits))
        cut = builder.and_(builder.bitcast(exact, _LONGS), vectors.spread(kept))
        cut = builder.fptrunc(builder.bitcast(cut, _DOUBLES), _FLOATS)
        builder.store(builder.fmul(cut, vectors.power_of_two(unit)), home, align=4)
    return handled


@intrinsic
def _add_group_to_panel(
    _: Any,
    xs: Any,
    x_exponents: Any,
    x_offset: Any,
    ws: Any,  # [group · PANEL]
    w_exponents: Any,
    out: Any,
    out_offset: Any,
    rule: Any,
) -> Any:
    """False, with nothing written, if a lane's exponent is out of range."""
    kinds = xs, x_exponents, numba.int64, ws, w_exponents, out, numba.int64, rule
    return numba.boolean(*kinds), _emit_group


@intrinsic
def _widen_row(_: Any, source: Any, offset: Any, target: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        vectors = _Vectors(context, builder)
        row = widen(builder, vectors.start(source, *args[:2]), source.dtype, PANEL)
        first = vectors.start(target, args[2], args[3].type(0))
        builder.store(row, vectors.row(first, args[3], _FLOATS), align=4)

    return numba.void(source, numba.int64, target, numba.int64), emit


@helper
def _find_exponents(values: Array, exponents: Array, subnormal: int) -> None:
    for i in range(len(values)):
        exponents[i] = exponent(values[i], subnormal)


@helper
def _add_group_by_lane(xs: Array, ws: Array, out: Array, rule: Rule) -> None:
    for lane in range(PANEL):
        out[lane] = add_group(out[lane], xs, ws[lane::PANEL], rule)


@helper
def accumulate(
    x: Array, depth: int, panels: int, w: Any, out: Array, first: int, rule: Rule
) -> None:
    """out[r, first + c] += Σ x[r, k] · w[k, c], over `depth` inputs and so many panels of outputs.

    `w` is (array, offset, step between inputs, step between panels), and is not bounds-checked.
    """
    group = rule.group
    xs = np.empty(len(x) * group, np.float32)
    ws = np.empty(group * PANEL, np.float32)
    x_exponents = np.empty(len(xs), np.int32)
    w_exponents = np.empty(len(ws), np.int32)
    sums = out.reshape(-1)
    for start in range(0, depth, group):
        count = min(group, depth - start)
        if count < group:
            xs[:] = 0
            ws[:] = 0
        for row in range(len(x)):
            for k in range(count):
                xs[np.uint64(row * group + k)] = x[row, np.uint64(start + k)]
        _find_exponents(xs, x_exponents, rule.subnormal)
        for panel in range(panels):
            for k in range(count):
                _widen_row(w[0], w[1] + (start + k) * w[2] + panel * w[3], ws, k)
            _find_exponents(ws, w_exponents, rule.subnormal)
            for row in range(len(x)):
                at = row * group
                to = row * out.shape[1] + first + panel * PANEL
                if not _add_group_to_panel(xs, x_exponents, at, ws, w_exponents, sums, to, rule):
                    _add_group_by_lane(xs[at:], ws, sums[to:], rule)


@helper
def _band(x: Array, panels: Array, band: int, out: Array, rule: Rule) -> None:
    depth = x.shape[1]
    width = BAND * PANEL
    sums = np.zeros((len(x), width), np.float32)  # apart from `out`, they fit the L1 cache
    w = panels, band * width * depth, i64(PANEL), depth * PANEL
    accumulate(x, depth, i64(BAND), w, sums, i64(0), rule)
    column = band * width % out.shape[1]
    for row in range(len(x)):
        for lane in range(width):
            out[row, column + lane] = sums[row, lane]


@parallel_kernel
def product(x: Array, panels: Array, tiles: Array, out: Array, rule: Array) -> None:
    """Like the portable `product`. Threads cannot share tuples, so the `Rule` is an array."""
    bands = out.shape[1] // (BAND * PANEL)
    for job in numba.prange(len(tiles) * bands):
        first, stop, expert = tiles[i64(job) // bands]
        band = expert * bands + i64(job) % bands
        own = Rule(rule[0], rule[1], rule[2], rule[3], rule[4])
        _band(x[first:stop], panels, band, out[first:stop], own)
