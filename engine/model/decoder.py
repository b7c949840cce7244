"""The decoder: one definition over `Ops`, for every family.

A position's result depends only on the tokens up to it, since every operation keeps rows apart.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ...kernels.ops import AttentionSpec, Batch, Cache, HeadNorms, Matrix, Norm, Ops
from .shard import Shard
from .spec import ModelSpec


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    qkv: Matrix
    head_norms: HeadNorms | None
    angles: Tensor | None
    attention: AttentionSpec
    attention_out: Matrix
    after_attention: Norm | None
    mlp_norm: Norm
    mlp_in: Matrix
    mlp_out: Matrix
    after_mlp: Norm | None


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    ops: Ops
    shard: Shard
    embedding: Matrix
    positions: Matrix | None
    layers: list[Layer]
    final_norm: Norm
    head: Matrix

    @property
    def depth(self) -> int:
        return len(self.layers)

    @property
    def widths(self) -> tuple[int, int]:
        return self.spec.width, self.layers[-1].attention_out.inputs

    @property
    def matrices(self) -> list[Matrix]:
        return [
            matrix
            for layer in self.layers
            for matrix in (layer.qkv, layer.attention_out, layer.mlp_in, layer.mlp_out)
        ]

    def trunk(self, tokens: Tensor, batch: Batch, caches: Sequence[Cache]) -> tuple[Tensor, Tensor]:
        """Returns the residual, and the last attention's result.

        The rest of the last layer reaches no other position, so only rows that are read need it.
        """
        ops = self.ops
        spec = self.spec
        update = None
        residual = self._join(ops.embed(self.embedding, tokens, spec.embedding_scale), spec.width)
        if self.positions is not None:
            update = self._join(ops.embed(self.positions, batch.positions), spec.width)
        for layer, cache in zip(self.layers, caches, strict=True):
            qkv = ops.linear(ops.norm(residual, update, layer.attention_norm), layer.qkv)
            ops.rope_and_cache(qkv, layer.angles, layer.head_norms, cache, batch)
            attended = ops.attend(qkv, cache, batch, layer.attention)
            attended = self._join(attended, layer.attention_out.inputs)
            if layer is not self.layers[-1]:
                update = self._rest_of(layer, residual, attended)
        return residual, attended

    def logits(self, hidden: Sequence[Tensor]) -> Tensor:
        residual, attended = hidden
        update = self._rest_of(self.layers[-1], residual, attended)
        logits = self.ops.linear(self.ops.norm(residual, update, self.final_norm), self.head)
        return self._join(logits, self.spec.vocabulary)

    def _rest_of(self, layer: Layer, residual: Tensor, attended: Tensor) -> Tensor:
        """Add the attention's update to the residual, and return the MLP's."""
        update = self._update(attended, layer.attention_out, layer.after_attention)
        inner = self.ops.linear(self.ops.norm(residual, update, layer.mlp_norm), layer.mlp_in)
        return self._update(self._join(inner, self.spec.mlp_width), layer.mlp_out, layer.after_mlp)

    def _update(self, x: Tensor, weight: Matrix, norm: Norm | None) -> Tensor:
        update = self._join(self.ops.linear(x, weight), self.spec.width)
        return update if norm is None else self.ops.norm(update, None, norm)

    def _join(self, share: Tensor, width: int) -> Tensor:
        return self.shard.join(self.ops, share, width)
