"""The decoder: one definition over `Ops`, for every family.

A position's result depends only on the tokens up to it, since every operation keeps rows apart.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.ops import Batch, Cache, HeadNorms, Matrix, Ops
from .families import ModelSpec
from .weights import EMBEDDING, HEAD, Weights


@dataclass(frozen=True)
class Layer:
    attention_norm: Tensor
    qkv: Matrix
    head_norms: HeadNorms | None
    attention_out: Matrix
    mlp_norm: Tensor
    gate_and_up: Matrix
    mlp_out: Matrix


@dataclass(frozen=True)
class Decoder:
    spec: ModelSpec
    ops: Ops
    embedding: Matrix
    angles: Tensor
    layers: list[Layer]
    final_norm: Tensor
    head: Matrix

    def trunk(self, tokens: Tensor, batch: Batch, caches: Sequence[Cache]) -> tuple[Tensor, Tensor]:
        """Write the batch's keys and values. Returns the residual, and the last attention's result.

        The rest of the last layer reaches no other position, so only rows that are read need it.
        """
        ops, eps = self.ops, self.spec.norm_eps
        residual, update = ops.embed(self.embedding, tokens), None
        for layer, cache in zip(self.layers, caches, strict=True):
            qkv = ops.linear(ops.norm(residual, update, layer.attention_norm, eps), layer.qkv)
            ops.rope_and_cache(qkv, self.angles, layer.head_norms, cache, batch)
            attended = ops.attend(qkv, cache, batch)
            if layer is not self.layers[-1]:
                update = self._rest_of(layer, residual, attended)
        return residual, attended

    def logits(self, residual: Tensor, attended: Tensor) -> Tensor:
        """For some rows of the trunk's results."""
        ops, update = self.ops, self._rest_of(self.layers[-1], residual, attended)
        return ops.linear(
            ops.norm(residual, update, self.final_norm, self.spec.norm_eps), self.head
        )

    def _rest_of(self, layer: Layer, residual: Tensor, attended: Tensor) -> Tensor:
        """Add the attention's share to the residual, and return the MLP's."""
        ops, update = self.ops, self.ops.linear(attended, layer.attention_out)
        x = ops.norm(residual, update, layer.mlp_norm, self.spec.norm_eps)
        return ops.linear(ops.linear(x, layer.gate_and_up), layer.mlp_out)

    def layer_matrices(self) -> list[Matrix]:
        return [
            matrix
            for layer in self.layers
            for matrix in (layer.qkv, layer.attention_out, layer.gate_and_up, layer.mlp_out)
        ]


@dataclass(frozen=True)
class Loader:
    """Builds a decoder from tensors with transformers' names."""

    spec: ModelSpec
    ops: Ops
    weights: Weights
    dtype: torch.dtype

    def decoder(self, max_length: int, layer_done: Callable[[], None]) -> Decoder:
        spec = self.spec
        embedding = self._matrix(spec.width, {EMBEDDING: spec.vocabulary})
        tied = spec.tied_embeddings and not self.weights.has_own_head
        head = embedding if tied else self._matrix(spec.width, {HEAD: spec.vocabulary})
        layers = []
        for index in range(spec.layers):
            layers.append(self._layer(f"model.layers.{index}"))
            layer_done()
        angles = torch.from_numpy(spec.rope.table(spec.heads.width, max_length))
        norm = self._vector("model.norm.weight", spec.width)
        return Decoder(spec, self.ops, embedding, angles.to(self.ops.device), layers, norm, head)

    def _layer(self, prefix: str) -> Layer:
        def name(part: str) -> str:
            return f"{prefix}.{part}.weight"

        spec, heads = self.spec, self.spec.heads
        query, kv = heads.query * heads.width, heads.kv * heads.width
        norms = None
        if spec.family.head_norms:
            gains = [self._vector(name(f"self_attn.{x}_norm"), heads.width) for x in "qk"]
            norms = HeadNorms(gains[0], gains[1], spec.norm_eps)
        qkv = {name(f"self_attn.{x}_proj"): query if x == "q" else kv for x in "qkv"}
        gate_and_up = {name(f"mlp.{x}_proj"): spec.mlp_width for x in ("gate", "up")}
        return Layer(
            attention_norm=self._vector(name("input_layernorm"), spec.width),
            qkv=self._matrix(spec.width, qkv),
            head_norms=norms,
            attention_out=self._matrix(query, {name("self_attn.o_proj"): spec.width}),
            mlp_norm=self._vector(name("post_attention_layernorm"), spec.width),
            gate_and_up=self._matrix(spec.width, gate_and_up, gated=True),
            mlp_out=self._matrix(spec.mlp_width, {name("mlp.down_proj"): spec.width}),
        )

    def _matrix(self, inputs: int, outputs: dict[str, int], gated: bool = False) -> Matrix:
        """The named weights, stacked so that they take one product."""
        parts = [self._tensor(name, (count, inputs)) for name, count in outputs.items()]
        return self.ops.pack(torch.cat(parts) if len(parts) > 1 else parts[0], gated)

    def _vector(self, name: str, width: int) -> Tensor:
        return self.ops.pack_vector(self._tensor(name, (width,)))

    def _tensor(self, name: str, shape: tuple[int, ...]) -> Tensor:
        return self.weights.tensor(name, shape, self.ops.device).to(self.dtype)
