"""What every attention tile is given."""

from typing import NamedTuple, Protocol

from torch import Tensor

from ...cache import Cache
from ...tensors import AttentionSpec, HeadNorms
from ...tiles import Tiles


class Job(NamedTuple):
    qkv: Tensor
    cache: Cache
    blocks: Tensor
    tiles: Tiles
    spec: AttentionSpec


class WholeTile(Protocol):
    @property
    def rows(self) -> int: ...

    def __call__(self, job: Job, out: Tensor) -> None:
        """Attend in the batch's whole tiles."""


class LoneTile(Protocol):
    @property
    def rows(self) -> int: ...

    def __call__(self, job: Job, angles: Tensor | None, norms: HeadNorms | None) -> Tensor:
        """All of a step whose spans are lone, from the heads' norms on."""
