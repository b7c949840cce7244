"""What the sampling kernels hand to one another within a step."""

from typing import Generic, NamedTuple

import torch
import triton
from torch import Tensor

from ...constants import CHUNK
from ...slots import A

GROUP = 128  # tokens summarised by one maximum, from which truncation bounds its search
LEVELS = 8  # scores above that bound, which top-p tries as tighter ones


class Summary(NamedTuple, Generic[A]):
    """[rows, chunks] each."""

    raw_peak: A  # the highest logit, or +inf if any is NaN
    raw_mass: A  # int64, against `raw_peak`
    kept_peak: A  # the same two for a processed row, of the scores that were kept
    kept_mass: A
    winner: A  # int64 rank of the highest score after noise


class Stage(NamedTuple, Generic[A]):
    """For staged rows. [rows] each, unless noted."""

    scores: A  # [rows, chunks · CHUNK]
    group_peaks: A  # [rows, chunks · CHUNK / GROUP]
    peak: A
    floor: A  # the lowest score that min-p keeps
    bound: A  # no token under this score is kept; at least `floor`
    top_p: A  # after decay
    mass: A  # int64, of all that min-p keeps
    masses: A  # int64 [rows, LEVELS] no more than the mass at or above each level
    found: A  # int32 candidates
    candidates: A  # int64 [rows, chunks · CHUNK] ranks at or above `bound`, in no order
    cut: A  # int64 the lowest rank kept


def new_summary(logits: Tensor) -> Summary[Tensor]:
    shape = len(logits), triton.cdiv(logits.shape[1], CHUNK)
    kinds = torch.float32, torch.int64, torch.float32, torch.int64, torch.int64
    return Summary(*(logits.new_empty(shape, dtype=kind) for kind in kinds))


def new_stage(logits: Tensor) -> Stage[Tensor]:
    def new(dtype: torch.dtype, width: int = 1) -> Tensor:
        return logits.new_empty((len(logits), width), dtype=dtype)

    width = triton.cdiv(logits.shape[1], CHUNK) * CHUNK
    return Stage(
        scores=new(torch.float32, width),
        group_peaks=new(torch.float32, width // GROUP),
        peak=new(torch.float32),
        floor=new(torch.float32),
        bound=new(torch.float32),
        top_p=new(torch.float32),
        mass=new(torch.int64),
        masses=new(torch.int64, LEVELS),
        found=new(torch.int32),
        candidates=new(torch.int64, width),
        cut=new(torch.int64),
    )
