"""Self-attention, the mixer: the only part of a layer that reads other positions.

Ranks share its heads, and the columns of its output.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from ....kernels.ops import AttentionSpec, Batch, Cache, HeadNorms, Heads, Matrix, Ops
from ..loader import Loader
from ..shard import Shard
from .rope import Rope


@dataclass(frozen=True)
class SelfAttention:
    ops: Ops
    shard: Shard
    width: int  # of the residual
    qkv: Matrix
    head_norms: HeadNorms | None
    angles: Tensor | None
    scores: AttentionSpec
    out: Matrix

    @property
    def matrices(self) -> list[Matrix]:
        return [self.qkv, self.out]

    @property
    def mixed_width(self) -> int:
        return self.out.inputs

    def mix(self, x: Tensor, cache: Cache, batch: Batch) -> Tensor:
        """Write the cache, and return what each row takes from the positions up to its own."""
        ops = self.ops
        qkv = ops.linear(x, self.qkv)
        ops.rope_and_cache(qkv, self.angles, self.head_norms, cache, batch)
        return self.shard.join(ops, ops.attend(qkv, cache, batch, self.scores), self.out.inputs)

    def project(self, mixed: Tensor) -> Tensor:
        """The residual's update, for any of the rows that `mix` gave."""
        return self.shard.join(self.ops, self.ops.linear(mixed, self.out), self.width)


@dataclass(frozen=True)
class AttentionNames:
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or fused
    head_norms: tuple[str, str] | None = None  # of each query and key head, before RoPE
    out: str = "self_attn.o_proj"


@dataclass(frozen=True)
class SelfAttentionSpec:
    heads: Heads
    scores: AttentionSpec
    rope: Rope | None
    qkv_bias: bool = False
    out_bias: bool = False
    names: AttentionNames = AttentionNames()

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
            "names": {"qkv": names.qkv, "head_norms": names.head_norms, "out": names.out},
        }

    def load(self, loader: Loader, at: str) -> SelfAttention:
        mixed = self.heads.query * self.heads.width
        columns = loader.shard.columns(loader.width)
        return SelfAttention(
            ops=loader.table.ops,
            shard=loader.shard,
            width=loader.width,
            qkv=self._load_qkv(loader, at),
            head_norms=self._load_head_norms(loader, at),
            angles=loader.angles(self.rope, self.heads.width) if self.rope else None,
            scores=self.scores,
            out=loader.product([f"{at}.{self.names.out}"], mixed, [columns], self.out_bias),
        )

    def _load_qkv(self, loader: Loader, at: str) -> Matrix:
        heads = self.heads
        query = loader.shard.head_columns(heads.query, heads.width)
        key = value = loader.shard.head_columns(heads.kv, heads.width)
        if self.rope and self.rope.width < heads.width:
            order = self.rope.pairing(heads.width)
            query = replace(query, order=order)
            key = replace(key, order=order)
        modules = [f"{at}.{name}" for name in self.names.qkv]
        return loader.product(modules, loader.width, [query, key, value], self.qkv_bias)

    def _load_head_norms(self, loader: Loader, at: str) -> HeadNorms | None:
        if self.names.head_norms is None:
            return None
        query, key = (loader.norm(f"{at}.{n}", self.heads.width) for n in self.names.head_norms)
        return HeadNorms(query.gain, key.gain, query.eps)
