"""What each kind of layer loads itself with. Only a rank's share of a tensor is read."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from ...kernels.ops import PLAIN, Epilogue, Matrix, Norm
from .layers.rope import Rope
from .shard import Shard, Share
from .table import Source, WeightTable


@dataclass(frozen=True)
class NormSpec:
    eps: float
    centred: bool = False  # a LayerNorm, which has a bias, rather than an RMS norm
    offset: float = 0.0  # added to the stored gain


@dataclass(frozen=True)
class Loader:
    table: WeightTable
    shard: Shard
    max_length: int
    width: int  # of the residual
    norms: NormSpec
    transposed: bool  # a layer's weights are stored as [inputs, outputs]
    _angles: dict[tuple[Rope, int], Tensor] = field(default_factory=dict)

    def product(
        self,
        modules: Sequence[str],
        inputs: int,
        shares: Sequence[Share],
        bias: bool,
        epilogue: Epilogue = PLAIN,
    ) -> Matrix:
        """One matrix for the `shares` of several products, stored apart or fused in one module."""
        totals = [share.total for share in shares]
        if len(modules) == len(shares):
            places = [(module, total, 0) for module, total in zip(modules, totals, strict=True)]
        else:
            starts = itertools.accumulate(totals[:-1], initial=0)
            places = [(modules[0], sum(totals), start) for start in starts]
        weights = []
        biases = []
        for (module, outputs, start), share in zip(places, shares, strict=True):
            take = partial(_take, self.table.ops.device, self.table.dtype, share, start)
            if self.transposed:
                weight = Source(f"{module}.weight", (inputs, outputs), partial(take, dim=1))
            else:
                weight = Source(f"{module}.weight", (outputs, inputs), take)
            weights.append(weight)
            biases.append(Source(f"{module}.bias", (outputs,), take))
        return self.table.matrix(weights, biases if bias else (), epilogue)

    def head(self, module: str, count: int, epilogue: Epilogue) -> Matrix:
        """Ranks share its rows, which are never stored transposed."""
        take = partial(_take, self.table.ops.device, self.table.dtype, self.shard.columns(count), 0)
        return self.table.matrix(
            [Source(f"{module}.weight", (count, self.width), take)], (), epilogue
        )

    def embedding(self, module: str, count: int) -> Matrix:
        """Ranks share its columns."""
        share = self.shard.columns(self.width)
        take = partial(_take, self.table.ops.device, self.table.dtype, share, 0, dim=1)
        source = Source(f"{module}.weight", (count, self.width), lambda stored: take(stored).T)
        return self.table.matrix([source])

    def norm(self, module: str, width: int) -> Norm:
        def vector(name: str, offset: float) -> Tensor:
            shifted = partial(_shifted, self.table.dtype, offset)
            return self.table.vector(Source(f"{module}.{name}", (width,), shifted))

        spec = self.norms
        gain = vector("weight", spec.offset)
        return Norm(gain, spec.eps, vector("bias", 0) if spec.centred else None, spec.centred)

    def angles(self, rope: Rope, head_width: int) -> Tensor:
        """Layers with the same RoPE share one table."""
        if (rope, head_width) not in self._angles:
            table = torch.from_numpy(rope.table(head_width, self.max_length))
            self._angles[rope, head_width] = table.to(self.table.ops.device)
        return self._angles[rope, head_width]


def _take(
    device: torch.device, dtype: torch.dtype, share: Share, start: int, stored: Tensor, dim: int = 0
) -> Tensor:
    """A share of the product that begins at `start` along `dim`, as rows."""
    whole = stored.movedim(dim, 0)[start : start + share.total]
    part = whole[share.start : share.start + share.count].to(device, dtype)
    if len(part) < share.count:
        part = torch.cat([part, part.new_zeros(share.count - len(part), *part.shape[1:])])
    if share.order is not None:
        part = part.unflatten(0, (-1, len(share.order)))[:, list(share.order)].flatten(0, 1)
    return part


def _shifted(dtype: torch.dtype, offset: float, stored: Tensor) -> Tensor:
    """An offset is added in fp32, since 16 bits would round the stored gain away."""
    return stored.to(dtype).float() + offset if offset else stored.to(dtype)
