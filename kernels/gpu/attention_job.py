"""What every attention tile is given."""

from typing import NamedTuple, Protocol

from torch import Tensor

from ..batch import Batch
from ..tensors import AttentionSpec, Cache, Heads


class Job(NamedTuple):
    heads: Heads
    qkv: Tensor
    cache: Cache
    batch: Batch
    spec: AttentionSpec


class WholeTile(Protocol):
    @property
    def rows(self) -> int: ...

    def __call__(self, job: Job, out: Tensor) -> None:
        """Attend in the batch's whole tiles."""
