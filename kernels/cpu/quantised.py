"""Products with quantised weights. A stretch of a band is unpacked, and then multiplied as usual.

Codes and scales lie in bands, [outputs / LANES, inputs or groups, LANES].
"""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from torch import Tensor
from torch.nn.functional import pad

from ..quantised import E4M3_LARGEST, LEAST_PEAK, STRETCH, Quantised, numbers_of, scales_of
from .arithmetic import f32, fma, from_bits, i32, i64, to_bits
from .jit import Array, Scalar, helper, inline, parallel_kernel
from .matmul import BAND, PANEL, accumulate
from .tensor_cores import matmul as tensor_cores
from .tensor_cores.definition import Rule

LANES = BAND * PANEL

_ROUNDINGS = (torch.float32, torch.bfloat16, torch.float16)
_BF16 = _ROUNDINGS.index(torch.bfloat16)
_FP16 = _ROUNDINGS.index(torch.float16)


class Coded(NamedTuple):
    """A `Quantised` as kernels take it. An empty array stands for one that is absent."""

    codes: Array
    numbers: Array  # what each code means, unless it is an integer
    scales: Array  # their bytes
    scale_values: Array  # what each scale of one or two bytes means
    zeros: Array
    factors: Array
    group_of: Array
    settings: Array  # bits, group, usual zero, whether divided, rounding


def pack(weight: Quantised, experts: int) -> Quantised:
    def banded(tensor: Tensor) -> Tensor:
        size = tensor.itemsize
        each = tensor.cpu().contiguous().view(torch.uint8).view(experts, len(weight) // experts, -1)
        each = pad(each, (0, 0, 0, -each.shape[1] % LANES))
        bands = each.view(-1, LANES, each.shape[2] // size, size).transpose(1, 2)
        return bands.contiguous().flatten(2).view(tensor.dtype)

    group_of = None if weight.group_of is None else weight.group_of.cpu().contiguous()
    return replace(weight.by_output(banded), group_of=group_of)


def coded(weight: Quantised) -> Coded:
    def array(tensor: Tensor | None, dimensions: int, kind: type) -> Array:
        return np.empty((0,) * dimensions, kind) if tensor is None else tensor.numpy()

    scheme = weight.scheme
    rounding = _ROUNDINGS.index(scheme.dtype)
    return Coded(
        weight.codes.numpy(),
        array(numbers_of(scheme.codes), 1, np.float32),
        weight.scales.view(torch.uint8).numpy(),
        _scale_values(weight.scales.dtype),
        array(weight.zeros, 3, np.uint8),
        array(weight.factors, 3, np.float32),
        array(weight.group_of, 2, np.int32),
        np.array([scheme.bits, scheme.group, scheme.usual_zero, scheme.divided, rounding]),
    )


@cache
def _scale_values(dtype: torch.dtype) -> Array:
    if dtype == torch.float32:
        return np.empty(0, np.float32)
    patterns = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}")
    return scales_of(torch.from_numpy(patterns).view(dtype)).numpy()


def quantised_inputs(x: Tensor, weight: Quantised) -> tuple[Tensor, Tensor]:
    """FP8 values [rows, inputs] and their scales [rows, stretches], both in fp32."""
    stretches = pad(x, (0, -x.shape[1] % STRETCH)).view(len(x), -1, STRETCH)
    peaks = stretches.abs().amax(2)
    if weight.scheme.input_scales == "stored":
        scales = torch.full_like(peaks, weight.input_scale or 0)
        inverses = torch.ones_like(scales) / scales
    else:
        if weight.scheme.input_scales == "token":
            peaks = peaks.amax(1, keepdim=True).expand_as(peaks)
        peaks = peaks.clamp_min(LEAST_PEAK)
        scales = peaks * (1 / E4M3_LARGEST)
        inverses = torch.full_like(peaks, E4M3_LARGEST) / peaks
    scaled = (stretches * inverses[:, :, None]).clamp(-E4M3_LARGEST, E4M3_LARGEST)
    values = scaled.to(torch.float8_e4m3fn).float().flatten(1)[:, : x.shape[1]]
    return values.contiguous(), scales.contiguous()


@intrinsic
def _to_fp16(_: Any, x: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.fpext(builder.fptrunc(args[0], ir.HalfType()), ir.FloatType())

    return numba.float32(numba.float32), emit


@inline
def _to_bf16(x: Scalar) -> Scalar:
    bits = to_bits(x)
    return from_bits(i32((bits + 0x7FFF + ((bits >> 16) & 1)) & -0x10000))


@helper
def _read_group(w: Coded, band: int, group: int, scales: Array, zeros: Array) -> None:
    stored = w.scales[band, group]
    if len(stored) == LANES:
        for lane in range(LANES):
            scales[lane] = w.scale_values[stored[lane]]
    elif len(stored) == 2 * LANES:
        for lane, bits in enumerate(stored.view(np.uint16)):
            scales[lane] = w.scale_values[bits]
    else:
        for lane, scale in enumerate(stored.view(np.float32)):
            scales[lane] = scale
    if len(w.factors):
        for lane in range(LANES):
            factor = w.factors[band, 0, lane]
            scales[lane] = scales[lane] / factor if w.settings[3] else scales[lane] * factor
    for lane in range(LANES):
        zeros[lane] = w.zeros[band, group, lane] if len(w.zeros) else w.settings[2]


@helper
def _unpack(w: Coded, expert: int, band: int, start: int, out: Array, scaled: bool) -> Array:
    """Fill `out` [inputs, LANES] from input `start`. Returns the last input's scales."""
    bits, size, _, _, rounding = w.settings
    scales = np.empty(LANES, np.float32)
    zeros = np.empty(LANES, np.float32)
    codes = w.codes
    numbers = w.numbers
    mask = np.uint32((1 << bits) - 1)
    current = -1
    for i in range(len(out)):
        k = start + i
        group = w.group_of[expert % len(w.group_of), k] if len(w.group_of) else k // size
        if group != current:
            _read_group(w, band, group, scales, zeros)
            current = group
        byte = np.uint64(k * bits // 8)
        shift = np.uint32(k * bits % 8)
        if len(numbers):
            for lane in range(LANES):
                out[i, lane] = numbers[np.uint32(codes[band, byte, lane] >> shift) & mask]
        else:
            for lane in range(LANES):
                out[i, lane] = f32(i32(codes[band, byte, lane] >> shift & mask)) - zeros[lane]
        if scaled:
            for lane in range(LANES):
                out[i, lane] *= scales[lane]
    values = out.reshape(-1)
    if scaled and rounding == _BF16:
        for j in range(len(values)):
            values[j] = _to_bf16(values[j])
    elif scaled and rounding == _FP16:
        for j in range(len(values)):
            values[j] = _to_fp16(values[j])
    return scales


@helper
def _multiply(x: Array, w: Array, sums: Array, rule: Rule) -> None:
    """Continue `sums`. A rule of no group stands for the portable chain."""
    rows, depth = x.shape
    zero = i64(0)
    weights = w, zero, i64(LANES), i64(PANEL)
    if rule.group:
        tensor_cores.accumulate(x, depth, i64(BAND), weights, sums, zero, rule)
    else:
        accumulate(rows, i64(BAND), depth, (x, zero, depth), weights, (sums, zero, i64(LANES)))


@helper
def _band(x: Array, x_scales: Array, w: Coded, expert: int, band: int, rule: Rule) -> Array:
    rows, depth = x.shape
    sums = np.zeros((rows, LANES), np.float32)
    unpacked = np.empty((STRETCH, LANES), np.float32)
    is_fp8 = x_scales.shape[1] > 0
    for start in range(0, depth, STRETCH):
        xs = x[:, start : start + STRETCH].copy()
        ws = unpacked[: xs.shape[1]]
        scales = _unpack(w, expert, band, start, ws, not is_fp8)
        part = np.zeros_like(sums) if is_fp8 else sums
        _multiply(xs, ws, part, rule)
        for row in range(rows * is_fp8):
            x_scale = x_scales[row, start // STRETCH]
            for lane in range(LANES):
                sums[row, lane] = fma(part[row, lane] * x_scale, scales[lane], sums[row, lane])
    return sums


@parallel_kernel
def product(
    x: Array,
    x_scales: Array,  # [rows, stretches] if x is FP8, else [rows, 0]
    codes: Array,
    numbers: Array,
    scales: Array,
    scale_values: Array,
    zeros: Array,
    factors: Array,
    group_of: Array,
    settings: Array,
    tiles: Array,
    out: Array,
    rule: Array,
) -> None:
    """Like `matmul.product`. Threads cannot share tuples, so `Coded` and `Rule` come apart."""
    bands = out.shape[1] // LANES
    for job in numba.prange(len(tiles) * bands):
        first, stop, expert = tiles[i64(job) // bands]
        band = i64(job) % bands
        sums = _band(
            x[first:stop],
            x_scales[first:stop],
            Coded(codes, numbers, scales, scale_values, zeros, factors, group_of, settings),
            expert,
            expert * bands + band,
            Rule(rule[0], rule[1], rule[2], rule[3], rule[4]),
        )
        for row in range(len(sums)):
            for lane in range(LANES):
                out[first + row, band * LANES + lane] = sums[row, lane]
