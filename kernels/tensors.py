"""The weights and cache that a backend stores in a layout of its own."""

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


@dataclass(frozen=True)
class Matrix:
    """A weight of shape [outputs, inputs], packed by `Ops.pack`."""

    data: Tensor
    outputs: int
    inputs: int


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
