"""The tiles of `kernel_hopper.py`, and their launch. Their sizes were measured on an H100."""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ...tensors import Matrix
from ..hopper import (
    OUTPUTS,
    pace_for,
    registers_for,
    stages_for,
    suits_chunks,
    tiles_of,
    worth_timing,
)
from ..launch import is_hopper, new_rows, options
from ..matmul.kernel import readable_rows
from .inputs import quantised_inputs
from .kernel_hopper import LEGS, packed_product
from .ring_hopper import VECTOR
from .weights import STRETCH, arguments


def _suits(weight: Matrix) -> bool:
    coded = weight.quantised
    if not is_hopper() or coded is None or weight.experts is not None:
        return False
    is_whole = suits_chunks(weight.inputs, weight.data.itemsize)  # which is that of the inputs
    return is_whole and bool(arguments(weight)[-1].run > 1)


def _vectors(tensor: Tensor | None, length: int, kind: torch.dtype | None = None) -> Any:
    if tensor is None:
        return None
    bits = kind or {1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize]
    layout = gl.NVMMASharedLayout(0, 8 * tensor.itemsize, rank=1)
    return TensorDescriptor.from_tensor(tensor.view(-1).view(bits), [length], layout)


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int  # 64 or 128
    span: int  # stretches in a stage
    together: int = 1  # programs that share a processor
    relay: bool = False  # two warp groups unpack for the same 64 outputs

    def __call__(self, x: Tensor, weight: Matrix) -> Tensor:
        m, k = x.shape
        n = weight.outputs
        data = weight.data
        scales, zeros, scale_stride, factors, _, form = arguments(weight)
        out = new_rows(x, m, weight.results)
        x_scales = None
        if data.is_floating_point():
            x, x_scales = quantised_inputs(x, weight)
        depth = self.span * STRETCH.value
        words = depth // (1 if data.is_floating_point() else form.per_word)
        groups = LEGS.value if self.relay else self.columns // OUTPUTS.value
        each = min(512 // (groups + 1) // self.together // 8 * 8, 136 if groups == 1 else 168)
        vector = max(self.rows, 32)
        stage = self.rows * depth * x.itemsize + self.columns * words * data.itemsize
        stage += depth // form.run * VECTOR.value * (form.scale_bytes + (zeros is not None))
        stage += 0 if x_scales is None else self.span * vector * x_scales.itemsize
        stages = stages_for(stage, self.together, taken=self.relay * 8 * self.rows * self.columns)
        programs = triton.cdiv(m, self.rows) * (n // self.columns)
        count = triton.cdiv(k, depth)
        pace = count  # a product that must unpack its weights was slower with them paced
        if x_scales is not None:
            pace = pace_for(self.columns * words * data.itemsize, count, programs)
        packed_product[(programs,)](
            tiles_of(x, readable_rows(x), self.rows, depth),
            tiles_of(data, len(data), self.columns, words),
            _vectors(x_scales, vector, torch.float32),
            *(_vectors(scales, VECTOR.value), _vectors(zeros, VECTOR.value), factors, weight.bias),
            *(out, m, n, count, out.stride(0), scale_stride),
            0 if x_scales is None else x_scales.stride(0),
            pace,
            *(form, weight.epilogue, stages, registers_for(each, groups), self.relay),
            **options(num_warps=4, maxnreg=each),
        )
        return out


_PACKED = (
    Tile(8, 64, span=4),
    Tile(8, 64, span=2, together=4),
    Tile(8, 64, span=4, relay=True),
    Tile(16, 64, span=4),
    Tile(16, 64, span=4, together=2),
    Tile(16, 64, span=4, relay=True),
    Tile(32, 64, span=4),
    Tile(32, 64, span=2, together=2),
    Tile(32, 64, span=4, relay=True),
    Tile(64, 64, span=2),
    Tile(64, 64, span=1, together=2),
    Tile(64, 128, span=2),
    Tile(128, 64, span=1),
    Tile(128, 128, span=1),
    Tile(256, 128, span=1),
)
_FP8 = (
    Tile(8, 64, span=4),
    Tile(16, 64, span=4),
    Tile(32, 64, span=2),
    Tile(32, 64, span=2, together=2),
    Tile(64, 64, span=2),
    Tile(64, 128, span=1, together=2),
    Tile(128, 64, span=1),
    Tile(128, 64, span=1, together=2),
    Tile(128, 128, span=1),
)


def tiles(like: Matrix, rows: int) -> list[Tile]:
    offered = () if not _suits(like) else _FP8 if like.data.is_floating_point() else _PACKED
    whole = [tile for tile in offered if like.outputs % tile.columns == 0]
    tallest = max((tile.rows for tile in whole), default=0)
    many = [tile for tile in whole if 2 * tile.rows >= tallest]
    return many if rows > 2 * tallest else worth_timing(whole, rows, like.outputs)
