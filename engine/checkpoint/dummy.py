"""Random weights from a config alone: gains are 1, and the rest near normal with deviation 0.02.

They are made by integer arithmetic and one multiplication, so every device gets the same bits.
"""

import hashlib
import math
from collections.abc import Collection

import torch
from torch import Tensor

# The sum of four uniform 16-bit integers has this mean and deviation.
_MEAN = 2 * 65535
_DEVIATION = math.sqrt(4 * (65536**2 - 1) / 12)


class DummyWeights:
    digest = "dummy: four uniforms from a hash of name and index, deviation 0.02"
    count = 0

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.used = self.unused = list[str]()

    def digest_of(self, names: Collection[str]) -> str:
        return f"{self.digest}, {self.dtype}"

    def is_own(self, name: str, tied_to: str) -> bool:
        return False

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
        if len(shape) == 1 and not name.endswith("bias"):
            return torch.ones(shape, dtype=self.dtype, device=device)
        seed = int.from_bytes(hashlib.sha256(name.encode()).digest()[:7], "little")
        flat = torch.empty(math.prod(shape), dtype=self.dtype, device=device)
        slab = 1 << (24 if device.type == "cuda" else 17)
        for start in range(0, len(flat), slab):
            part = flat[start : start + slab]
            part.copy_(_noise(torch.arange(len(part), device=device).add_(seed + start)))
        return flat.view(shape)


def _noise(counters: Tensor) -> Tensor:
    z = counters.mul_(0x1E3779B97F4A7C15)
    for factor in 0x3F58476D1CE4E5B9, 0x14D049BB133111EB:
        z.bitwise_xor_((z >> 31) & (2**33 - 1)).mul_(factor)
    z.bitwise_xor_((z >> 32) & (2**32 - 1))
    pairs = (z & 0xFFFF0000FFFF) + ((z >> 16) & 0xFFFF0000FFFF)
    return ((pairs & 0xFFFFFFFF) + (pairs >> 32) - _MEAN).float() * (0.02 / _DEVIATION)
