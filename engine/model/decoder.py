"""The decoder: one definition over `Ops`, for every family. A layer is a mixer and a feed-forward.

A position's result depends only on the tokens up to it, since every operation keeps rows apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import repeat

from torch import Tensor

from ...kernels.ops import Arithmetic, Batch, Cache, CacheSpec, Matrix, Norm, Ops, States
from ..routed import Routers
from .layers.attention import SelfAttention
from .layers.delta_net import DeltaNet
from .layers.experts import Experts
from .layers.mlp import Mlp
from .layers.mlp_with_experts import MlpWithExperts
from .layers.own_input import OwnInput, OwnInputs
from .shard import Shard
from .table import WeightTable


@dataclass(frozen=True)
class Layer:
    """Each half reads the normed residual, and gives an update, which may be normed in turn."""

    before_mixer: Norm
    mixer: SelfAttention | DeltaNet
    after_mixer: Norm | None
    before_feed_forward: Norm
    feed_forward: Mlp | Experts | MlpWithExperts
    after_feed_forward: Norm | None
    own_input: OwnInput | None

    @property
    def matrices(self) -> list[Matrix]:
        parts = self.mixer, self.feed_forward, self.own_input
        return [matrix for part in parts if part for matrix in part.matrices]


@dataclass(frozen=True)
class Decoder:
    ops: Ops
    shard: Shard
    table: WeightTable
    width: int
    vocabulary: int
    embedding: Matrix
    embedding_scale: float
    positions: Matrix | None
    own_inputs: OwnInputs | None
    layers: Sequence[Layer]
    cache_of: Sequence[int]  # each layer's place among the caches, which some share
    final_norm: Norm
    head: Matrix
    routers: Routers | None

    @property
    def arithmetic(self) -> Arithmetic:
        return self.ops.arithmetic

    @property
    def cache_specs(self) -> list[CacheSpec]:
        pairs = zip(self.cache_of, self.layers, strict=True)
        return list({place: layer.mixer.cache_spec for place, layer in pairs}.values())

    @property
    def widths(self) -> list[int]:
        own = [self.own_inputs.width] if self.own_inputs else []
        return [self.width, self.layers[-1].mixer.mixed_width, *own]

    @property
    def matrices(self) -> list[Matrix]:
        own = [self.own_inputs.projection] if self.own_inputs else []
        return own + [matrix for layer in self.layers for matrix in layer.matrices]

    def check(self, max_length: int, sizes: Sequence[int] | None, deterministic: bool) -> None:
        """Nothing runs here but kernels, whose check must still be told what could be fused."""
        pairs = [(layer.before_mixer, layer.mixer.inputs) for layer in self.layers]
        for layer in self.layers:
            if isinstance(layer.feed_forward, Mlp):
                pairs.append((layer.before_feed_forward, layer.feed_forward.up))
        self.ops.choose_fusions(pairs)

    def can_be_captured(self, max_length: int, sizes: Sequence[int] | None) -> bool:
        return True

    def trunk(
        self,
        tokens: Tensor,
        batch: Batch,
        caches: Sequence[Cache | States],
        routed: list[Tensor] | None = None,
    ) -> list[Tensor]:
        """Returns the residual, what the last layer has mixed, and any input of its own.

        The rest of that layer reaches no other position, so only rows that are read need it.
        """
        residual = self._embed(self.embedding, tokens, self.embedding_scale)
        update = None if self.positions is None else self._embed(self.positions, batch.positions)
        inputs = self.own_inputs.of(tokens, residual) if self.own_inputs else repeat(None)
        *earlier, last = zip(self.layers, self.cache_of, inputs, strict=False)
        for layer, place, own in earlier:
            cache = caches[place]
            residual, update = self.through(layer, residual, update, own, cache, batch, routed)
        layer, place, own = last
        residual, mixed = self._mixed(layer, residual, update, caches[place], batch)
        return [residual, mixed] if own is None else [residual, mixed, self.ops.as_rows(own)]

    def through(
        self,
        layer: Layer,
        residual: Tensor,
        update: Tensor | None,
        own: Tensor | None,
        cache: Cache | States,
        batch: Batch,
        routed: list[Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        """One whole layer. Returns the residual, perhaps changed in place, and its next update."""
        residual, mixed = self._mixed(layer, residual, update, cache, batch)
        return self._rest_of(layer, residual, mixed, own, batch.slots, routed)

    def final(
        self,
        hidden: Sequence[Tensor],
        routed: list[Tensor] | None = None,
        slots: Tensor | None = None,
    ) -> Tensor:
        """The head's input, for some rows of the trunk's results."""
        residual, mixed = hidden[:2]
        own = hidden[2] if self.own_inputs else None
        residual, update = self._rest_of(self.layers[-1], residual, mixed, own, slots, routed)
        return self.ops.norm(residual, update, self.final_norm)

    def logits(
        self,
        hidden: Sequence[Tensor],
        routed: list[Tensor] | None = None,
        slots: Tensor | None = None,
    ) -> Tensor:
        logits = self.ops.linear(self.final(hidden, routed, slots), self.head)
        return self.shard.join(self.ops, logits, self.vocabulary)

    def _mixed(
        self,
        layer: Layer,
        residual: Tensor,
        update: Tensor | None,
        cache: Cache | States,
        batch: Batch,
    ) -> tuple[Tensor, Tensor]:
        mixer = layer.mixer
        residual, x = self.ops.linear_after_norm(residual, update, layer.before_mixer, mixer.inputs)
        return residual, mixer.mix(x, cache, batch)

    def _rest_of(
        self,
        layer: Layer,
        residual: Tensor,
        mixed: Tensor,
        own: Tensor | None,
        slots: Tensor | None,
        routed: list[Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        """The residual with the layer's updates but for the last, and that one."""
        update = self._normed(layer.mixer.project(mixed), layer.after_mixer)
        norm = layer.before_feed_forward
        residual, update = layer.feed_forward.forward(residual, update, norm, slots, routed)
        update = self._normed(update, layer.after_feed_forward)
        if layer.own_input is None or own is None:
            return residual, update
        return residual, layer.own_input.forward(residual, update, own)

    def _normed(self, update: Tensor, norm: Norm | None) -> Tensor:
        return update if norm is None else self.ops.norm(update, None, norm)

    def _embed(self, table: Matrix, ids: Tensor, scale: float = 1.0) -> Tensor:
        return self.shard.join(self.ops, self.ops.embed(table, ids, scale), self.width)
