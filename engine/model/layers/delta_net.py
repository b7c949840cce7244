"""A gated delta net, the recurrent mixer: it keeps a state of fixed size in place of a cache.

Ranks share its heads, and the columns of its output.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from ....kernels.ops import Batch, Cache, DeltaHeads, DeltaWeights, Matrix, Ops, States
from ..loader import Loader, Part
from ..shard import HeadCounts, Shard, Share

_MODULE = "linear_attn"


@dataclass(frozen=True)
class DeltaNet:
    ops: Ops
    shard: Shard
    width: int  # of the residual
    cache_spec: DeltaHeads  # this rank's heads
    inputs: Matrix  # gives the queries, keys, values, output gates, write gates and decays
    weights: DeltaWeights
    out: Matrix

    @property
    def matrices(self) -> list[Matrix]:
        return [self.inputs, self.out]

    @property
    def mixed_width(self) -> int:
        return self.out.inputs

    def mix(self, inputs: Tensor, cache: Cache | States, batch: Batch) -> Tensor:
        """Carry each span's state through its rows, and return what each row reads from it."""
        assert isinstance(cache, States)
        ops = self.ops
        mixed = ops.delta_net(inputs, self.weights, cache, batch)
        return self.shard.join(ops, mixed, self.out.inputs)

    def project(self, mixed: Tensor) -> Tensor:
        """The residual's update, for any of the rows that `mix` gave."""
        return self.shard.join(self.ops, self.ops.linear(mixed, self.out), self.width)


@dataclass(frozen=True)
class DeltaNetSpec:
    heads: DeltaHeads
    by_key_head: bool = False  # its inputs are stored fused: all of one key head's, then the next's

    @property
    def head_counts(self) -> HeadCounts:
        return HeadCounts(self.heads.value, "value", self.heads.key, "key")

    def describe(self) -> dict[str, object]:
        """For the fingerprint, so the keys are fixed."""
        heads = self.heads
        return {
            "kind": "delta net",
            "keys": [heads.key, heads.key_width],
            "values": [heads.value, heads.value_width],
            "taps": heads.taps,
            "by_key_head": self.by_key_head,
        }

    def load(self, loader: Loader, at: str) -> DeltaNet:
        at = f"{at}.{_MODULE}"
        heads = self.heads
        shard = loader.shard
        keys = shard.head_columns(heads.key, heads.key_width)
        values = shard.head_columns(heads.value, heads.value_width)
        gates = shard.head_columns(heads.value, 1)
        weights = DeltaWeights(
            conv=loader.convolution(f"{at}.conv1d", [keys, keys, values], heads.taps),
            a_log=loader.floats(f"{at}.A_log", gates),
            dt_bias=loader.floats(f"{at}.dt_bias", gates),
            gain=loader.floats(f"{at}.norm.weight", Share.whole(heads.value_width)),
            eps=loader.norms.eps,
        )
        inputs = loader.product_of(self._parts(at, keys, values, gates), loader.width, bias=False)
        columns = [shard.columns(loader.width)]
        out = loader.product([f"{at}.out_proj"], values.total, columns, bias=False)
        held = replace(heads, key=shard.held(heads.key), value=shard.held(heads.value))
        return DeltaNet(loader.table.ops, shard, loader.width, held, inputs, weights, out)

    def _parts(self, at: str, keys: Share, values: Share, gates: Share) -> list[Part]:
        if self.by_key_head:
            return [
                Part(f"{at}.in_proj_qkvz", [keys, keys, values, values], turns=self.heads.key),
                Part(f"{at}.in_proj_ba", [gates, gates], turns=self.heads.key),
            ]
        return [
            Part(f"{at}.in_proj_qkv", [keys, keys, values]),
            Part(f"{at}.in_proj_z", [values]),
            Part(f"{at}.in_proj_b", [gates]),
            Part(f"{at}.in_proj_a", [gates]),
        ]
