"""What a runner asks of a model: our own decoder, or one of transformers' that we host."""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from ...kernels.ops import Batch, Cache, Matrix, Ops


class Model(Protocol):
    """A position's result depends only on the tokens up to it."""

    @property
    def ops(self) -> Ops: ...

    @property
    def depth(self) -> int:
        """How many layers have a cache."""

    @property
    def widths(self) -> Sequence[int]:
        """Of the trunk's results."""

    @property
    def matrices(self) -> Sequence[Matrix]:
        """All but the head."""

    @property
    def head(self) -> Matrix: ...

    def trunk(self, tokens: Tensor, batch: Batch, caches: Sequence[Cache]) -> Sequence[Tensor]:
        """Write the batch's keys and values, and return what `logits` needs of each row."""

    def logits(self, hidden: Sequence[Tensor]) -> Tensor:
        """For some rows of the trunk's results."""
