"""Random weights from a config alone: gains are 1, and the rest near normal with deviation 0.02.

They are made by integer arithmetic and one multiplication, so every device gets the same bits.
"""

import hashlib
import math
from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from ...kernels.ops import Quantised
from .formats.format import Quantisation
from .formats.quantise import quantise, wanted
from .weights import Product

# The sum of four uniform 16-bit integers has this mean and deviation.
_MEAN = 2 * 65535
_DEVIATION = math.sqrt(4 * (65536**2 - 1) / 12)


class DummyWeights:
    digest = "dummy: four uniforms from a hash of name and index, deviation 0.02"

    def __init__(
        self, dtype: torch.dtype, quantisation: Quantisation | None = None, damped: bool = False
    ) -> None:
        """`damped` makes attention's updates 64 times smaller, for a model with experts.

        Random attention averages a text's tokens. At full strength they would soon all be alike,
        and a router would send them all to the same few experts.
        """
        self.dtype = dtype
        self.used = self.unused = list[str]()
        self.formats: dict[str, object] = {}
        self._quantisation = quantisation
        self._damped = damped

    def size(self, held_as: torch.dtype) -> int:
        return 0

    def digest_of(self, names: Collection[str]) -> str:
        return f"{self.digest}, {self.dtype}"

    def is_own(self, name: str, tied_to: str) -> bool:
        return False

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
        if len(shape) == 1 and not name.endswith("bias"):
            return torch.ones(shape, dtype=self.dtype, device=device)
        return self.stack([name], shape, device)[0]

    def stack(self, names: Sequence[str], shape: tuple[int, ...], device: torch.device) -> Tensor:
        size = math.prod(shape)
        seeds = torch.tensor(list(map(_seed, names)), device=device)[:, None]
        flat = torch.empty(len(names), size, dtype=self.dtype, device=device)
        slab = 1 << (24 if device.type == "cuda" else 17)
        deviation = 0.02 / (64 if self._damped and ".self_attn.o_proj." in names[0] else 1)
        together = max(slab // size, 1)
        for start in range(0, size, slab):
            places = torch.arange(start, min(start + slab, size), device=device)
            for rows, first in zip(flat.split(together), seeds.split(together), strict=True):
                rows[:, start : start + slab] = _noise(first + places, deviation)
        return flat.view(len(names), *shape)

    def holds(self, product: Product) -> bool:
        return True

    def quantised(
        self, product: Product, device: torch.device, dtype: torch.dtype
    ) -> Quantised | None:
        if (format := wanted(self._quantisation, product)) is None:
            return None
        self.formats[product.module] = format.describe()
        return quantise(self, product, format, device, dtype)


def _seed(name: str) -> int:
    return int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "little")


def _noise(counters: Tensor, deviation: float) -> Tensor:
    z = counters.mul_(0x1E3779B97F4A7C15)
    for factor in 0x3F58476D1CE4E5B9, 0x14D049BB133111EB:
        z.bitwise_xor_((z >> 31) & (2**33 - 1)).mul_(factor)
    z.bitwise_xor_((z >> 32) & (2**32 - 1))
    pairs = (z & 0xFFFF0000FFFF) + ((z >> 16) & 0xFFFF0000FFFF)
    return ((pairs & 0xFFFFFFFF) + (pairs >> 32) - _MEAN).float() * (deviation / _DEVIATION)
