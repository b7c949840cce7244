"""Build a decoder from tensors with transformers' names, reading only a rank's share of each."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.ops import PLAIN, Epilogue, HeadNorms, Matrix, Norm, Ops
from ..checkpoint.weights import Weights
from .decoder import Decoder, Layer
from .shard import Shard, Share
from .spec import LayerSpec, ModelSpec

_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class Loader:
    spec: ModelSpec
    ops: Ops
    weights: Weights
    dtype: torch.dtype
    shard: Shard

    def decoder(self, max_length: int, layer_done: Callable[[], None]) -> Decoder:
        spec = self.spec
        names = self.spec.names
        device = self.ops.device
        embedding, head = self._embedding_and_head()
        positions = None
        if names.positions:
            positions = self._table(f"{names.body}.{names.positions}.weight", spec.max_positions)
        angles = {
            rope: torch.from_numpy(rope.table(spec.heads.width, max_length)).to(device)
            for rope in {layer.rope for layer in spec.layers if layer.rope}
        }
        layers = []
        for index, layer in enumerate(spec.layers):
            layers.append(
                self._layer(
                    f"{names.body}.{names.layers}.{index}",
                    layer,
                    angles[layer.rope] if layer.rope else None,
                )
            )
            layer_done()
        norm = self._norm(f"{names.body}.{names.final_norm}", spec.width)
        return Decoder(spec, self.ops, self.shard, embedding, positions, layers, norm, head)

    def _embedding_and_head(self) -> tuple[Matrix, Matrix]:
        spec = self.spec
        epilogue = Epilogue(cap=self.spec.logit_cap)
        name = f"{spec.names.body}.{spec.names.embedding}.weight"
        tied = spec.tied_embeddings and not self.weights.is_own(_HEAD, tied_to=name)
        stored = self._stored(name if tied else _HEAD, spec.vocabulary, spec.width)
        head = self.ops.pack(
            self._take(stored, self.shard.columns(spec.vocabulary)), None, epilogue
        )
        del stored  # its pages count as ours for as long as it is mapped
        return head if tied and self.shard.ranks == 1 else self._table(name, spec.vocabulary), head

    def _table(self, name: str, count: int) -> Matrix:
        stored = self._stored(name, count, self.spec.width)
        return self.ops.pack(self._take(stored.T, self.shard.columns(self.spec.width)).T)

    def _layer(self, at: str, layer: LayerSpec, angles: Tensor | None) -> Layer:
        def norm(name: str | None) -> Norm | None:
            return self._norm(f"{at}.{name}", spec.width) if name else None

        spec = self.spec
        names = self.spec.names
        heads = self.spec.heads
        head_norms = None
        if names.head_norms:
            query, key = (self._norm(f"{at}.{name}", heads.width) for name in names.head_norms)
            head_norms = HeadNorms(query.gain, key.gain, spec.norm_eps)
        out = self.shard.columns(spec.width)
        inner = self.shard.columns(spec.mlp_width)
        attention_out = self._parts(
            at, [names.attention_out], heads.query * heads.width, [out], spec.attention_out_bias
        )
        mlp_in = self._parts(
            at, names.mlp_in, spec.width, [inner] * (1 + spec.gated), spec.mlp_bias
        )
        mlp_out = self._parts(at, [names.mlp_out], spec.mlp_width, [out], spec.mlp_bias)
        return Layer(
            attention_norm=self._norm(f"{at}.{names.attention_norm}", spec.width),
            qkv=self._qkv(at, layer),
            head_norms=head_norms,
            angles=angles,
            attention=layer.attention,
            attention_out=self._stack(attention_out),
            after_attention=norm(names.after_attention),
            mlp_norm=self._norm(f"{at}.{names.mlp_norm}", spec.width),
            mlp_in=self._stack(mlp_in, Epilogue(spec.activation, spec.gated)),
            mlp_out=self._stack(mlp_out),
            after_mlp=norm(names.after_mlp),
        )

    def _qkv(self, at: str, layer: LayerSpec) -> Matrix:
        spec = self.spec
        heads = self.spec.heads
        shares = [
            self.shard.head_columns(n, heads.width) for n in (heads.query, heads.kv, heads.kv)
        ]
        parts = self._parts(at, spec.names.qkv, spec.width, shares, spec.qkv_bias)
        if layer.rope and layer.rope.width < heads.width:
            order = layer.rope.pairing(heads.width)
            for kind in parts:
                kind[:2] = (
                    x.unflatten(0, (-1, heads.width))[:, order].flatten(0, 1) for x in kind[:2]
                )
        return self._stack(parts)

    def _parts(
        self, at: str, names: Sequence[str], inputs: int, shares: list[Share], bias: bool
    ) -> list[list[Tensor]]:
        """The weights, and then any biases, of products that are stored apart or fused."""

        def weight(name: str, outputs: int) -> Tensor:
            if self.spec.transposed:
                return self._stored(f"{at}.{name}.weight", inputs, outputs).T
            return self._stored(f"{at}.{name}.weight", outputs, inputs)

        def offset(name: str, outputs: int) -> Tensor:
            return self._stored(f"{at}.{name}.bias", outputs)

        def parts(read: Callable[[str, int], Tensor]) -> list[Tensor]:
            totals = [share.total for share in shares]
            fused = len(names) < len(shares)
            whole = read(names[0], sum(totals)).split(totals) if fused else map(read, names, totals)
            return list(map(self._take, whole, shares))

        return [parts(weight), parts(offset)] if bias else [parts(weight)]

    def _stack(self, parts: list[list[Tensor]], epilogue: Epilogue = PLAIN) -> Matrix:
        """So that they take one product."""
        weight, *bias = (torch.cat(kind) if len(kind) > 1 else kind[0] for kind in parts)
        return self.ops.pack(weight, bias[0] if bias else None, epilogue)

    def _norm(self, name: str, width: int) -> Norm:
        spec = self.spec
        pack = self.ops.pack_vector
        gain = self._stored(f"{name}.weight", width).to(self.dtype)
        if spec.gain_offset:  # in fp32, since 16 bits would round the stored gain away
            gain = gain.float() + spec.gain_offset
        bias = (
            pack(self._stored(f"{name}.bias", width).to(self.dtype)) if spec.layer_norms else None
        )
        return Norm(pack(gain), spec.norm_eps, bias, centred=spec.layer_norms)

    def _take(self, whole: Tensor, share: Share) -> Tensor:
        part = whole[share.start : share.start + share.count].to(self.ops.device, self.dtype)
        if len(part) < share.count:
            part = torch.cat([part, part.new_zeros(share.count - len(part), *part.shape[1:])])
        return part

    def _stored(self, name: str, *shape: int) -> Tensor:
        return self.weights.tensor(name, shape, self.ops.device)
