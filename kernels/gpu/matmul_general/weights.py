"""How quantised weights lie on the GPU, and how a tile gets their values.

Each STRETCH of a row is stored as 16-bit words. Field f of word i is input i of the stretch's f-th
*piece*. So a piece comes from the words element by element, and stays in the registers that they
were loaded into.

Scales and zeros lie as [groups, outputs].
"""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad
from triton.language.target_info import cuda_capability_geq

from ... import quantised
from ...quantised import Quantised, Scheme
from ...tensors import Matrix
from ..formulas import divide
from ..launch import begin, new_rows, options

STRETCH = tl.constexpr(quantised.STRETCH)

_SLAB = 2**26  # codes that are rearranged at a time
_TYPES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.float8_e4m3fn: "e4m3",
    torch.uint8: "e8m0",
}


@dataclass(frozen=True)
class Form:
    """What a kernel is compiled for."""

    codes: str
    per_word: int
    usual_zero: int
    group: int  # 0 if a row has one
    run: int  # inputs of a stretch that surely share a scale; 1 if each looks up its own
    scales: str
    scale_bytes: int
    divided: bool
    values: str


def has_fp8_products(activations: torch.dtype) -> bool:
    return activations != torch.float32 and cuda_capability_geq(8, 9)


def pack(weight: Quantised, activations: torch.dtype) -> Quantised:
    def by_group(tensor: Tensor) -> Tensor:
        padded = pad(tensor.contiguous().view(torch.uint8), (0, 0, 0, -len(tensor) % 16))
        return padded.view(tensor.dtype).T.contiguous()

    if weight.scheme.input_scales and has_fp8_products(activations):
        codes = pad(weight.codes, (0, -weight.inputs % 16)).view(torch.float8_e4m3fn)
    else:
        slabs = weight.codes.split(max(1, _SLAB // weight.inputs))
        codes = torch.cat([_words(replace(weight, codes=slab)) for slab in slabs])
    zeros = None if weight.zeros is None else by_group(weight.zeros)
    return replace(weight, codes=codes, scales=by_group(weight.scales), zeros=zeros)


def _words(weight: Quantised) -> Tensor:
    bits = weight.scheme.bits
    codes = pad(weight.each_code(), (0, -weight.inputs % quantised.STRETCH))
    fields = codes.view(len(codes), -1, 16 // bits, 8 * bits).mT  # outputs, stretch, word, field
    if bits == 4:
        fields = fields[..., ::2] | fields[..., 1::2] << 4
    return fields.reshape(len(codes), -1).view(torch.int16)


def arguments(weight: Matrix) -> tuple[Any, ...]:
    """Scales, zeros, their stride, factors, each input's group, and the `Form`."""
    if (coded := weight.quantised) is None:
        return (None,) * 6
    in_order = coded.group_of is None
    form = _form(coded.scheme, coded.scales.dtype, coded.inputs, in_order)
    return coded.scales, coded.zeros, coded.scales.stride(0), coded.factors, coded.group_of, form


@cache
def _form(scheme: Scheme, scales: torch.dtype, inputs: int, in_order: bool) -> Form:
    group = 0 if scheme.group >= inputs else scheme.group
    run = math.gcd(group, quantised.STRETCH)
    run = run if in_order and run >= 16 else 1
    return Form(
        *(scheme.codes, 16 // scheme.bits, scheme.usual_zero, group, run),
        *(_TYPES[scales], scales.itemsize, scheme.divided, _TYPES[scheme.dtype]),
    )


@triton.jit
def floats(bits: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """fp32 from the low bits of int32 words."""
    if KIND == "bf16":
        bits <<= 16
    elif KIND == "fp16":
        bits = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif KIND == "e8m0":
        bits = tl.maximum((bits & 255) << 23, 1 << 22)
    elif KIND == "e4m3":  # laid in an fp32's fields, where its subnormals are fp32's
        size = tl.where(bits & 127 == 127, 0x7FC00000, (bits & 127) << 20)
        bits = (size | (bits & 128) << 24).to(tl.float32, bitcast=True) * 2.0**120
    elif KIND == "e2m1":
        bits = ((bits & 7) << 22 | (bits & 8) << 28).to(tl.float32, bitcast=True) * 2.0**126
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _field(start: tl.tensor, index: tl.tensor, BYTES: tl.constexpr) -> tl.tensor:
    """Loaded as part of an int32, since Triton fetches nothing narrower ahead of its use."""
    words = tl.load(start.to(tl.pointer_type(tl.int32)) + index // (4 // BYTES))
    return words >> index % (4 // BYTES) * (8 * BYTES)


@triton.jit
def scales_at(scales: tl.tensor, index: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    return floats(_field(scales, index, FORM.scale_bytes), tl.constexpr(FORM.scales))


@triton.jit
def numbers(words: tl.tensor, FIELD: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """What a piece's codes mean, in fp32, before any zero or scale."""
    BITS: tl.constexpr = 16 // FORM.per_word
    codes = words.to(tl.int32) >> FIELD * BITS & (2**BITS - 1)
    if FORM.usual_zero:  # an integer, by way of the low bits of 2^23
        found = (codes | 0x4B000000).to(tl.float32, bitcast=True) - 2.0**23
    else:
        found = floats(codes, tl.constexpr(FORM.codes))
    return found


@triton.jit
def _int4_values(
    words: tl.tensor, FIELD: tl.constexpr, zeros: tl.tensor, scales: tl.tensor
) -> tl.tensor:
    """Two at a time, in the scales' type. The difference is exact, so only the product rounds."""
    PAIR: tl.constexpr = "bf16x2" if scales.dtype == tl.bfloat16 else "f16x2"
    BASE: tl.constexpr = 0x4300 if scales.dtype == tl.bfloat16 else 0x6400  # its last bit is 1
    return tl.inline_asm_elementwise(
        f"{{ .reg .b32 t; shr.b32 t, $1, {4 * FIELD};"
        f"lop3.b32 t, t, 0xF000F, {BASE * 0x10001}, 0xEA;"
        f"sub.rn.{PAIR} t, t, $2; mul.rn.{PAIR} $0, t, $3; }}",
        "=r,r,r,r",
        [words, tl.cast(zeros | BASE, tl.int16), scales],
        scales.dtype,
        True,
        2,
    )


@triton.jit
def _mxfp4_values(words: tl.tensor, FIELD: tl.constexpr, scales: tl.tensor) -> tl.tensor:
    """Two at a time, in bf16. Laid in its fields, a code is its value times 2^-126."""
    return tl.inline_asm_elementwise(
        f"{{ .reg .b32 t, size, up; shr.b32 t, $1, {4 * FIELD};"
        "shl.b32 size, t, 6; and.b32 size, size, 0x01C001C0;"
        "shl.b32 t, t, 12; lop3.b32 t, t, 0x80008000, size, 0xEA;"
        "mov.b32 up, 0x7E807E80; mul.rn.bf16x2 t, t, up; mul.rn.bf16x2 $0, t, $2; }",
        "=r,r,r",
        [words, scales],
        tl.bfloat16,
        True,
        2,
    )


@triton.jit
def dequantised(
    words: tl.tensor,
    FIELD: tl.constexpr,
    scale: tl.tensor,
    zero: tl.tensor,
    AS_STORED: tl.constexpr,  # the scale has had no factor
    FORM: tl.constexpr,
) -> tl.tensor:
    KIND: tl.constexpr = tl.dtype(FORM.values)
    IN_PAIRS: tl.constexpr = AS_STORED and tl.float32 != KIND and cuda_capability_geq(9)
    if IN_PAIRS and FORM.codes == "int4" and FORM.scales == FORM.values:
        found = _int4_values(words, FIELD, zero, scale.to(KIND))
    elif IN_PAIRS and FORM.codes == "e2m1" and FORM.scales == "e8m0" and tl.bfloat16 == KIND:
        found = _mxfp4_values(words, FIELD, scale.to(KIND))
    else:
        found = numbers(words, FIELD, FORM)
        if FORM.usual_zero:
            found -= zero
        found = (found * scale).to(KIND)
    return found


@triton.jit
def _scale_and_zero(
    outputs: tl.tensor,
    inputs: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    stride: tl.tensor,
    factors: tl.tensor,
    group_of: tl.tensor,
    FORM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    if group_of is not None:
        index = tl.load(group_of + inputs) * stride + outputs
    else:
        index = inputs // FORM.group * stride + outputs if FORM.group else outputs
    scale = scales_at(scales, index, FORM)
    if factors is not None:
        factor = tl.load(factors + outputs)
        scale = divide(scale, factor) if FORM.divided else scale * factor
    if zeros is None:
        zero = tl.full(index.shape, FORM.usual_zero, tl.int32)
    else:
        zero = _field(zeros, index, 1) & 255
    return scale, zero


@triton.jit
def values(
    words: tl.tensor,  # [outputs, a piece's inputs]
    FIELD: tl.constexpr,
    outputs: tl.tensor,  # [outputs, 1], all inside the matrix
    at: tl.tensor,  # the stretch's first input
    k: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    stride: tl.tensor,
    factors: tl.tensor,
    group_of: tl.tensor,
    FORM: tl.constexpr,
) -> tl.tensor:
    """A piece of the plain twin. Past input `k` it is finite."""
    PIECE: tl.constexpr = words.shape[1]
    RUN: tl.constexpr = FORM.run
    within = tl.arange(0, PIECE)[None, :]
    first = at + FIELD * PIECE // RUN * RUN  # the same for pieces that share a scale
    inputs = tl.minimum(first + within if RUN == 1 else first, k - 1)
    scale, zero = _scale_and_zero(outputs, inputs, scales, zeros, stride, factors, group_of, FORM)
    if RUN > 1:
        for start in tl.static_range(RUN, max(PIECE, RUN), RUN):
            inputs = tl.minimum(first + start, k - 1)
            later = _scale_and_zero(outputs, inputs, scales, zeros, stride, factors, None, FORM)
            scale = tl.where(within < start, scale, later[0])
            zero = tl.where(within < start, zero, later[1])
    return dequantised(words, FIELD, scale, zero, factors is None, FORM)


@triton.jit
def _unpack(
    codes: tl.tensor,
    out: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    code_stride: tl.tensor,
    out_stride: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    stride: tl.tensor,
    factors: tl.tensor,
    group_of: tl.tensor,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    begin()
    stretches = tl.cdiv(k, STRETCH)
    outputs = tl.program_id(0) // stretches * ROWS + tl.arange(0, ROWS)[:, None]
    inside = tl.minimum(outputs, n - 1)
    at = tl.program_id(0) % stretches * STRETCH
    PIECE: tl.constexpr = STRETCH // FORM.per_word
    within = tl.arange(0, PIECE)[None, :]
    words = tl.load(codes + inside.to(tl.int64) * code_stride + at // FORM.per_word + within)
    for field in tl.static_range(STRETCH // PIECE):
        found = values(words, field, inside, at, k, scales, zeros, stride, factors, group_of, FORM)
        inputs = at + field * PIECE + within
        targets = out + outputs.to(tl.int64) * out_stride + inputs
        tl.store(targets, found, (outputs < n) & (inputs < k))


def unpacked(weight: Matrix) -> Matrix:
    """The plain twin; among experts, of the first."""
    data = weight.data[: weight.outputs]
    if (coded := weight.quantised) is not None:
        n = weight.outputs
        k = weight.inputs
        codes = data
        data = new_rows(codes, n, k, coded.scheme.dtype)
        _unpack[(triton.cdiv(n, 32) * triton.cdiv(k, quantised.STRETCH),)](
            codes, data, n, k, codes.stride(0), data.stride(0), *arguments(weight), 32, **options()
        )
    return replace(weight, data=data, quantised=None, experts=None)
