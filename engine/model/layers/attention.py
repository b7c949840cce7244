"""Self-attention, the mixer: the only part of a layer that reads other positions.

Ranks share its heads, and the columns of its output.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ....kernels.ops import (
    AttentionSpec,
    Batch,
    Cache,
    Epilogue,
    HeadNorms,
    Heads,
    KvSpec,
    Matrix,
    Norm,
    Ops,
    States,
)
from ..loader import Loader, Part
from ..shard import HeadCounts, Shard, Share
from .rope import Rope


@dataclass(frozen=True)
class WholeNorms:
    """A norm across all query heads, and one across all key heads. Every rank runs them whole."""

    norms: tuple[Norm, Norm]
    kept: tuple[Share, Share]  # this rank's heads

    def apply(self, ops: Ops, shard: Shard, qkv: Tensor) -> Tensor:
        """`qkv` has this rank's columns of the queries and keys. The result has its heads."""
        widths = [shard.columns(share.total).count for share in self.kept]
        *parts, values = qkv.tensor_split([widths[0], sum(widths)], dim=1)
        heads = []
        for part, norm, kept in zip(parts, self.norms, self.kept, strict=True):
            whole = ops.as_rows(shard.join(ops, part, kept.total))
            heads.append(ops.norm(whole, None, norm).narrow(1, kept.start, kept.count))
        return ops.as_rows(torch.cat([*heads, values], dim=1))


@dataclass(frozen=True)
class SelfAttention:
    ops: Ops
    shard: Shard
    width: int  # of the residual
    heads: Heads  # this rank's
    qkv: Matrix  # gives the queries, the keys and values if it stores any, and then any gates
    is_gated: bool
    stores: bool  # else it reads an earlier layer's cache
    whole_norms: WholeNorms | None
    clip: float | None
    head_norms: HeadNorms | None
    angles: Tensor | None
    scores: AttentionSpec
    out: Matrix

    @property
    def matrices(self) -> list[Matrix]:
        return [self.qkv, self.out]

    @property
    def inputs(self) -> Matrix:
        return self.qkv

    @property
    def mixed_width(self) -> int:
        return self.out.inputs

    @property
    def cache_spec(self) -> KvSpec:
        return KvSpec(self.heads, self.scores.window, self.scores.sinks is not None)

    def mix(self, qkv: Tensor, cache: Cache | States, batch: Batch) -> Tensor:
        """Write the cache, and return what each row takes from the positions up to its own."""
        assert isinstance(cache, Cache)
        ops = self.ops
        if self.whole_norms:
            qkv = self.whole_norms.apply(ops, self.shard, qkv)
        if self.clip:
            qkv = ops.as_rows(qkv.clamp_(-self.clip, self.clip))
        rope = self.angles, self.head_norms
        mixed = ops.self_attend(qkv, *rope, cache, batch, self.scores, self.stores)
        if self.is_gated:
            mixed = ops.times_sigmoid(mixed, qkv[:, -mixed.shape[1] :])
        return self.shard.join(ops, mixed, self.out.inputs)

    def project(self, mixed: Tensor) -> Tensor:
        """The residual's update, for any of the rows that `mix` gave."""
        return self.shard.join(self.ops, self.ops.linear(mixed, self.out), self.width)


@dataclass(frozen=True)
class AttentionNames:
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or fused
    head_norms: tuple[str, str] | None = None  # of each query and key head, before RoPE
    whole_norms: tuple[str, str] | None = None  # across the query heads, and across the key heads
    sinks: str | None = None  # a tensor: each query head's score for attending to nothing
    out: str = "self_attn.o_proj"


@dataclass(frozen=True)
class SelfAttentionSpec:
    heads: Heads
    scores: AttentionSpec
    rope: Rope | None
    qkv_bias: bool = False
    out_bias: bool = False
    clip: float | None = None  # queries, keys and values stay within ±clip, before RoPE
    out_scale: float | None = None
    gated: bool = False  # each query head is stored with gates, whose sigmoids multiply its result
    normed_values: bool = False  # beside the head norms, and with no gain
    cache_of: int | None = None  # an earlier layer whose keys and values it reads, having none
    names: AttentionNames = AttentionNames()

    @property
    def head_counts(self) -> HeadCounts:
        return HeadCounts(self.heads.query, "query", self.heads.kv, "key-value")

    def describe(self) -> dict[str, object]:
        """For the fingerprint, so the keys are fixed."""
        names = self.names
        return {
            "kind": "attention",
            "heads": [self.heads.query, self.heads.kv, self.heads.width],
            "cap": self.heads.cap,
            "scale": self.scores.scale,
            "window": self.scores.window,
            "rope": self.rope.describe() if self.rope else None,
            "qkv_bias": self.qkv_bias,
            "out_bias": self.out_bias,
            "clip": self.clip,
            "out_scale": self.out_scale,
            "gated": self.gated,
            "normed_values": self.normed_values,
            "cache_of": self.cache_of,
            "names": {
                "qkv": names.qkv,
                "head_norms": names.head_norms,
                "whole_norms": names.whole_norms,
                "sinks": names.sinks,
                "out": names.out,
            },
        }

    def load(self, loader: Loader, at: str) -> SelfAttention:
        return SelfAttention(
            ops=loader.table.ops,
            shard=loader.shard,
            width=loader.width,
            heads=loader.shard.heads(self.heads),
            qkv=self._load_qkv(loader, at),
            is_gated=self.gated,
            stores=self.cache_of is None,
            whole_norms=self._load_whole_norms(loader, at),
            clip=self.clip,
            head_norms=self._load_head_norms(loader, at),
            angles=loader.angles(self.rope, self.heads.width) if self.rope else None,
            scores=self._load_scores(loader, at),
            out=self._load_out(loader, at),
        )

    @property
    def _order(self) -> list[int] | None:
        """Of the values in a query or key head, if RoPE needs another than the stored one."""
        width = self.heads.width
        return self.rope.pairing(width) if self.rope and self.rope.width < width else None

    def _own_heads(self, shard: Shard) -> tuple[Share, Share]:
        """This rank's columns of the queries, and of the keys or values."""
        heads = self.heads
        query = shard.head_columns(heads.query, heads.width)
        return query, shard.head_columns(heads.kv, heads.width)

    def _load_qkv(self, loader: Loader, at: str) -> Matrix:
        query, value = self._own_heads(loader.shard)
        if self.names.whole_norms:  # ranks may hold the same key head, and a join would repeat it
            assert self._order is None
            scored = [loader.shard.columns(share.total) for share in (query, value)]
        else:
            scored = [replace(share, order=self._order) for share in (query, value)]
        modules = [f"{at}.{name}" for name in self.names.qkv]
        if self.cache_of is not None:
            return loader.product(modules[:1], loader.width, scored[:1], self.qkv_bias)
        if not self.gated:
            return loader.product(modules, loader.width, [*scored, value], self.qkv_bias)
        other = Share.none_of(query.total)
        parts = [
            Part(modules[0], [scored[0], other], turns=self.heads.query),
            Part(modules[1], [scored[1]]),
            Part(modules[2], [value]),
            Part(modules[0], [other, query], turns=self.heads.query),
        ]
        return loader.product_of(parts, loader.width, self.qkv_bias)

    def _load_whole_norms(self, loader: Loader, at: str) -> WholeNorms | None:
        if self.names.whole_norms is None:
            return None
        kept = self._own_heads(loader.shard)
        pairs = zip(self.names.whole_norms, kept, strict=True)
        query, key = (loader.norm(f"{at}.{name}", share.total) for name, share in pairs)
        return WholeNorms((query, key), kept)

    def _load_head_norms(self, loader: Loader, at: str) -> HeadNorms | None:
        if self.names.head_norms is None:
            return None
        names = self.names.head_norms if self.cache_of is None else self.names.head_norms[:1]
        gains = [loader.norm(f"{at}.{name}", self.heads.width, self._order).gain for name in names]
        return HeadNorms(gains[0], gains[-1], loader.norms.eps, values=self.normed_values)

    def _load_scores(self, loader: Loader, at: str) -> AttentionSpec:
        if self.names.sinks is None:
            return self.scores
        share = loader.shard.head_columns(self.heads.query, 1)
        return replace(self.scores, sinks=loader.floats(f"{at}.{self.names.sinks}", share))

    def _load_out(self, loader: Loader, at: str) -> Matrix:
        mixed = self.heads.query * self.heads.width
        columns = [loader.shard.columns(loader.width)]
        epilogue = Epilogue(scale=self.out_scale)
        return loader.product([f"{at}.{self.names.out}"], mixed, columns, self.out_bias, epilogue)
