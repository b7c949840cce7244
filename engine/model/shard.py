"""A rank's share of a model: some output columns of each product, and some heads.

Shares are joined by all-gather. No sum crosses ranks, so the bits are those of one rank.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from ...kernels.ops import Heads, Ops, StartupError


@dataclass(frozen=True)
class Share:
    """`count` of `total` columns, from `start`. Those past the total are padding."""

    total: int
    start: int
    count: int
    order: Sequence[int] | None = None  # of the columns within each head, if not as stored


@dataclass(frozen=True)
class Shard:
    rank: int = 0
    ranks: int = 1
    gather: Callable[[Tensor], Tensor] | None = None  # [rows, columns] to [ranks, rows, columns]

    def columns(self, total: int) -> Share:
        count = -(-total // self.ranks)
        return Share(total, self.rank * count, count)

    def heads(self, whole: Heads) -> Heads:
        """With fewer key-value heads than ranks, each is held by several."""
        return replace(whole, query=whole.query // self.ranks, kv=max(whole.kv // self.ranks, 1))

    def head_columns(self, count: int, width: int) -> Share:
        first = self.rank * count // self.ranks
        held = max(count // self.ranks, 1)
        return Share(count * width, first * width, held * width)

    def join(self, ops: Ops, x: Tensor, total: int) -> Tensor:
        if self.gather is None:
            return x
        return ops.as_rows(self.gather(x.contiguous()).transpose(0, 1).flatten(1)[:, :total])


def check_ranks(heads: Heads, ranks: int) -> None:
    def fits(size: int) -> bool:
        return heads.query % size == 0 and (heads.kv % size == 0 or size % heads.kv == 0)

    if not fits(ranks):
        sizes = ", ".join(map(str, filter(fits, range(1, heads.query + 1))))
        raise StartupError(
            f"tensor_parallel_size is {ranks}, but this model's {heads.query} query heads and "
            f"{heads.kv} key-value heads fit only the sizes {sizes}"
        )
