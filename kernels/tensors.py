"""The weights and cache that a backend stores in a layout of its own."""

import math
from collections.abc import Hashable
from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Heads:
    """The shape of a model's attention."""

    query: int
    kv: int
    width: int

    @property
    def group(self) -> int:
        """Query heads that share one key-value head."""
        return self.query // self.kv

    @property
    def scale(self) -> float:
        """Of a score, for a softmax in base 2."""
        return math.log2(math.e) / math.sqrt(self.width)


@dataclass(frozen=True)
class Matrix:
    """A weight of shape [outputs, inputs], packed by `Ops.pack`."""

    data: Tensor
    outputs: int
    inputs: int
    gated: bool = False  # its product is SiLU of the first half of the outputs, times the second

    @property
    def kind(self) -> Hashable:
        """Matrices of one kind can use the same kernels."""
        return self.outputs, self.inputs, self.gated


@dataclass(frozen=True)
class Cache:
    """Keys and values, indexed by layer and then by block. Kernels take one `layer` of it.

    Values are always finite. Attention gives a masked value a weight of zero, and 0 · NaN is NaN,
    so a stale NaN would reach whichever sequence took the block next. The cache write therefore
    stores a non-finite value as 0 and makes its key NaN, which only unmasked queries see.
    """

    keys: Tensor
    values: Tensor

    def layer(self, index: int) -> "Cache":
        return Cache(self.keys[index], self.values[index])


@dataclass(frozen=True)
class HeadNorms:
    """RMS norms applied to each query and key head before RoPE."""

    query: Tensor  # [head width]
    key: Tensor
    eps: float


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
