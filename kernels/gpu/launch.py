"""What every launch shares: compiler options, and rows that tensor descriptors can address."""

from typing import Any

import torch
from torch import Tensor

from ..tensors import round_up

# By default Triton fuses multiplies with adds where it sees fit, which can differ from tile to
# tile, and lets library functions flush subnormals, which the CPU does not.
EXACT: dict[str, Any] = {"enable_fp_fusion": False, "enable_reflect_ftz": False}


def new_rows(like: Tensor, rows: int, width: int, dtype: torch.dtype | None = None) -> Tensor:
    """An empty [rows, width] whose stride is aligned at any width. The slack is never read."""
    padded = like.new_empty((rows, round_up(width, 16)), dtype=dtype)
    return padded if padded.shape[1] == width else padded[:, :width]


def aligned_copy(x: Tensor) -> Tensor:
    return new_rows(x, *x.shape).copy_(x)
