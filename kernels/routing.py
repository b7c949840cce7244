"""How a mixture of experts chooses, and what it chose.

The promise: a row's choice reads that row alone. Experts are ranked by score, and then by lowest
index. Each has a *cell* for its output, at `row · chosen + rank`. A row's cells are weighted and
added in that order. So it does not matter which rows an expert works on together.
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from torch import Tensor

NO_EXPERT = -1  # of a padding row


@dataclass(frozen=True)
class Router:
    chosen: int  # experts for each row
    # A softmax ranks by logit. A sigmoid ranks by its value plus the correction.
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    normalised: bool = True  # the chosen weights add up to 1; else a softmax is over every expert
    scale: float = 1.0  # then multiplies them
    correction: Tensor | None = None  # fp32 [experts]
    # A sigmoid may first keep only some groups of experts, by the sum of each one's two best.
    groups: int = 1
    kept_groups: int = 1


class Routing(NamedTuple):
    experts: Tensor  # int32 [rows, chosen], best first
    weights: Tensor  # fp32 [rows, chosen]
    # Which cells each expert has, in the backend's own form.
    members: Tensor
    counts: Tensor
