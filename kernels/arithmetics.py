"""The arithmetics that a backend can follow, as the fingerprint names them."""

from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .constants import GRID_STEPS

# A change to an arithmetic's bits raises its version, and no other's.
NUMERICS_VERSIONS = {
    "portable": 3,
    "hopper": 1,
    "tensor cores": 4,  # of a GPU that has no entry in TENSOR_CORES
    "unchecked": 3,
    "unchecked gpu": 4,
}


@dataclass(frozen=True)
class Arithmetic:
    """Everything about a backend that can change a bit."""

    name: str
    libraries: str | None = None  # those that its bits depend on, with the processor

    @property
    def version(self) -> int:
        return NUMERICS_VERSIONS[self.name]

    def __str__(self) -> str:
        return self.name if self.libraries is None else f"{self.name}, {self.libraries}"


PORTABLE = Arithmetic("portable")


class Sums(NamedTuple):
    """How one instruction adds products. docs/hopper.md explains the fields."""

    group: int
    term_bits: int
    sum_bits: int
    lowest_top: int = -133


class TensorCores(NamedTuple):
    """Those of one generation of GPUs."""

    capability: int  # 90 for sm_90
    of_16_bits: Sums
    of_fp8: Sums


# By the name of their arithmetic. All else in it is common to every GPU.
TENSOR_CORES = {"hopper": TensorCores(90, Sums(16, 25, 23), Sums(32, 13, 13))}

GRID_LIMIT = 128  # beyond this exponent, either way, an attention weight is 0 or infinite


@cache
def grid_powers(dtype: torch.dtype) -> Tensor:
    """Attention's weights: 2^x rounded to `dtype`, for each x of the grid from -128 to 128.

    But for 2^-25 in fp16, which is exact, none is within 2 fp32 units of a tie. So neither the
    library's last bits nor the way through fp32 can change one.
    """
    powers, steps = np.divmod(np.arange(2 * GRID_LIMIT * GRID_STEPS + 1), GRID_STEPS)
    exact = np.ldexp(np.exp2(steps / GRID_STEPS), powers - GRID_LIMIT)
    return torch.from_numpy(np.where(exact < 2.0**-126, 0, exact)).to(dtype)
