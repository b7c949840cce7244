"""Which norms run inside the product after them: those that pass the start-up check.

It pays only for one row. With more, every program would norm them all.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from ..tensors import Matrix, Norm
from . import check, layers
from .launch import aligned_copy
from .matmul import choice as matmul

# Of the residual, its update, a norm and a weight. It gives the new residual and the product.
Fused = Callable[[Tensor, Tensor, Norm, Matrix], tuple[Tensor, Tensor]]

_TRIALS = 512  # rows: about one in 100 shows a change in the last place of its sum of squares


class Fusions:
    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._admitted: dict[Hashable, Fused] = {}

    def best(self, rows: int, norm: Norm, weight: Matrix) -> Fused | None:
        return self._admitted.get(_kind(norm, weight)) if rows == 1 else None

    def choose(self, pairs: Sequence[tuple[Norm, Matrix]]) -> None:
        if self._dtype == torch.float32:
            return
        with suppress(ImportError, AttributeError):  # Gluon is experimental, and its names move
            from .matmul import after_norm_hopper as kernel

            for kind, (norm, weight) in {_kind(*pair): pair for pair in pairs}.items():
                if kind and kernel.suits(weight) and has_the_bits(kernel.product, norm, weight):
                    self._admitted[kind] = kernel.product


def _kind(norm: Norm, weight: Matrix) -> Hashable:
    """Pairs of one kind use the same kernel. It is None unless both are of the simplest sort."""
    extras = norm.bias, norm.residual_scale, weight.quantised, weight.adapters
    if norm.centred or weight.parts or any(extra is not None for extra in extras):
        return None
    return norm.gain.dtype, weight.kind


def has_the_bits(fused: Fused, norm: Norm, like: Matrix) -> bool:
    """Inputs and gains repeat in the same places, so the exact product is still zero."""
    x, weight = check.cancelling_product(like, _TRIALS + 2)
    norm = replace(norm, gain=x[-1].tanh().to(norm.gain.dtype))
    summed = aligned_copy(x[:_TRIALS])
    product = matmul.reference(x.dtype)(layers.norm(summed, x[1:-1], norm), weight)

    def row_by_row() -> Tensor:
        results = (fused(x[at : at + 1], x[at + 1 : at + 2], norm, weight) for at in range(_TRIALS))
        return torch.cat([torch.cat(each) for each in zip(*results, strict=True)], 1)

    return check.matches(row_by_row, torch.cat([summed, product], 1))
