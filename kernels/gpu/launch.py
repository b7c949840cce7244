"""What every launch shares: its options, its place in the chain, and aligned rows.

From Hopper on, kernels are *chained* by programmatic dependent launch: each may start while earlier
ones still run, which hides its launch and its first loads. So a kernel must `wait` before it
writes anything, or reads what another kernel writes. Its end then implies theirs.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl  # noqa: F401  Triton's interpreter looks for it here.
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

from ..tensors import round_up


def options(**tuning: Any) -> dict[str, Any]:
    # By default Triton fuses multiplies with adds where it sees fit, which can differ from tile to
    # tile, and lets library functions flush subnormals, which the CPU does not.
    exact = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
    return {**exact, "launch_pdl": cuda_capability_geq(9), **tuning}


def is_hopper() -> bool:
    return cuda_capability_geq(9) and not cuda_capability_geq(10)


def has_copy_engine() -> bool:
    return bool(cuda_capability_geq(9))


def shared_bytes() -> int:
    """The most shared memory that a program can have on the current GPU."""
    return _property("max_shared_mem")


def processors() -> int:
    return _property("multiprocessor_count")


def _property(name: str) -> int:
    driver = triton.runtime.driver.active
    return int(_properties(driver, driver.get_current_device())[name])


@cache
def _properties(driver: Any, device: int) -> Any:
    return driver.utils.get_device_properties(device)


@triton.jit
def admit_next() -> None:
    """Let the next kernel start, once every program of this one has."""
    if cuda_capability_geq(9):
        gdc_launch_dependents()


@triton.jit
def wait() -> None:
    """Until the kernel before has finished, and its writes are visible."""
    if cuda_capability_geq(9):
        gdc_wait()


@triton.jit
def begin() -> None:
    """The first line of a kernel that has nothing to do before its inputs are ready."""
    admit_next()
    wait()


def new_rows(like: Tensor, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
    """An empty [rows, width] whose stride is aligned at any width, with room for whole tiles."""
    stride = round_up(width, 16)
    room = like.new_empty(round_up(rows, 128) * stride, dtype=dtype)
    return room.as_strided((rows, width), (stride, 1))


def aligned_copy(x: Tensor) -> Tensor:
    return new_rows(x, *x.shape).copy_(x)
