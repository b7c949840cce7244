"""Quantised weights, in the one form that every stored format is read into.

A weight means its dequantised value: `(code - zero) · scale`, worked out in fp32 and rounded once.
Kernels multiply by that value, so a model has the bits of its plain twin. The exception is a scheme
with FP8 activations, which docs/quantisation.md defines.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Self

import torch
from torch import Tensor

Codes = Literal["int4", "int8", "e2m1", "e4m3"]
# What one scale of FP8 activations covers: STRETCH inputs, a row, or all by `input_scale`.
InputScales = Literal["group", "token", "stored"]

STRETCH = 128  # inputs whose FP8 products are summed before they are scaled
E4M3_LARGEST = 448.0
LEAST_PEAK = 1e-10  # so that activations that are all zero have a scale

_E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class Scheme:
    codes: Codes  # integers are unsigned
    group: int  # inputs that share a scale; the last group may be short
    dtype: torch.dtype  # that values are rounded to
    divided: bool = False  # scales are divided by their factors, not multiplied
    input_scales: InputScales | None = None  # needs e4m3, in one group or groups of STRETCH

    @property
    def bits(self) -> int:
        return 4 if self.codes in ("int4", "e2m1") else 8

    @property
    def usual_zero(self) -> int:
        return 2 ** (self.bits - 1) if self.codes in ("int4", "int8") else 0


@dataclass(frozen=True)
class Quantised:
    """A weight of [outputs, inputs]. The shapes are those before `Ops.pack` rearranges them."""

    scheme: Scheme
    inputs: int
    codes: Tensor  # uint8 [outputs, inputs]; of 4 bits, two to a byte with the low half first
    scales: Tensor  # [outputs, groups] in a float type, e4m3 included. A uint8 s means 2^(s - 127)
    zeros: Tensor | None = None  # uint8 [outputs, groups], in place of the usual zero
    factors: Tensor | None = None  # fp32 [outputs]: a second level of scale
    group_of: Tensor | None = None  # int32 [experts or 1, inputs], if groups are not in order
    input_scale: float | None = None

    def __len__(self) -> int:
        return len(self.codes)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self), self.inputs

    def by_output(self, change: Callable[[Tensor], Tensor]) -> Self:
        """With `change` applied to each tensor whose first axis is the outputs."""
        return replace(
            self,
            codes=change(self.codes),
            scales=change(self.scales),
            zeros=None if self.zeros is None else change(self.zeros),
            factors=None if self.factors is None else change(self.factors),
        )

    def each_code(self) -> Tensor:
        """uint8 [outputs, inputs]."""
        if self.scheme.bits == 8:
            return self.codes
        return torch.stack([self.codes & 15, self.codes >> 4], 2).flatten(1)[:, : self.inputs]

    def values(self) -> Tensor:
        """The plain twin's weight."""
        scheme = self.scheme
        codes = self.each_code()
        groups = self.group_of
        if groups is None:
            groups = torch.arange(self.inputs, device=codes.device)[None] // scheme.group
        groups = groups.long().repeat_interleave(len(self) // len(groups), 0)
        scales = scales_of(self.scales)
        if self.factors is not None:
            scales = (torch.div if scheme.divided else torch.mul)(scales, self.factors[:, None])
        if (table := numbers_of(scheme.codes)) is not None:
            numbers = table.to(codes.device)[codes.long()]
        else:
            zeros = scheme.usual_zero if self.zeros is None else self.zeros.gather(1, groups)
            numbers = codes.float() - zeros
        return (numbers * scales.gather(1, groups)).to(scheme.dtype)


Weight = Tensor | Quantised


@cache
def numbers_of(codes: Codes) -> Tensor | None:
    """What each code of a float type means, in fp32."""
    if codes == "e4m3":
        return torch.arange(256).byte().view(torch.float8_e4m3fn).float()
    return torch.tensor([*_E2M1, *(-size for size in _E2M1)]) if codes == "e2m1" else None


def scales_of(stored: Tensor) -> Tensor:
    """In fp32."""
    return (stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored).float()


def joined(parts: Sequence[Weight]) -> Weight | None:
    """The parts' outputs, one after another. None if they are not stored alike."""
    first = parts[0]
    if len(parts) == 1:
        return first
    if len(plain := [part for part in parts if isinstance(part, Tensor)]) == len(parts):
        return torch.cat(plain)
    coded = [part for part in parts if isinstance(part, Quantised)]
    if plain or not all(_are_alike(coded[0], part) for part in coded[1:]):
        return None
    fields = {
        name: torch.cat([getattr(part, name) for part in coded])
        for name in ("codes", "scales", "zeros", "factors")
        if getattr(first, name) is not None
    }
    return replace(coded[0], **fields)  # type: ignore[arg-type]


def _are_alike(a: Quantised, b: Quantised) -> bool:
    def form(weight: Quantised) -> tuple[object, ...]:
        absent = weight.zeros is None, weight.factors is None, weight.group_of is None
        return weight.scheme, weight.scales.dtype, weight.input_scale, absent

    if form(a) != form(b):
        return False
    return a.group_of is None or b.group_of is None or torch.equal(a.group_of, b.group_of)
