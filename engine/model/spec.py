"""What a family's description tells the decoder. The defaults are Llama's."""

from dataclasses import dataclass

from ...kernels.ops import Activation, AttentionSpec, Heads
from .layers.rope import Rope


@dataclass(frozen=True)
class Names:
    """Of a checkpoint's modules. Those from `attention_norm` on are inside a layer."""

    body: str = "model"
    embedding: str = "embed_tokens"
    positions: str | None = None  # a learned embedding of each position
    final_norm: str = "norm"
    layers: str = "layers"
    attention_norm: str = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or fused
    head_norms: tuple[str, str] | None = None  # of each query and key head, before RoPE
    attention_out: str = "self_attn.o_proj"
    after_attention: str | None = None  # a norm of its result, before the residual takes it
    mlp_norm: str = "post_attention_layernorm"
    mlp_in: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or fused
    mlp_out: str = "mlp.down_proj"
    after_mlp: str | None = None


@dataclass(frozen=True)
class LayerSpec:
    attention: AttentionSpec
    rope: Rope | None


@dataclass(frozen=True)
class ModelSpec:
    layers: tuple[LayerSpec, ...]
    width: int
    mlp_width: int
    heads: Heads
    vocabulary: int
    max_positions: int
    tied_embeddings: bool
    norm_eps: float
    activation: Activation
    names: Names = Names()
    gated: bool = True
    layer_norms: bool = False  # centred and with a bias, rather than RMS norms
    gain_offset: float = 0.0  # added to each norm's stored gain
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    transposed: bool = False  # a layer's weights are stored as [inputs, outputs]
    embedding_scale: float = 1.0
    logit_cap: float | None = None

    @property
    def longest(self) -> int:
        """The most that `max_model_len` may be. Some RoPE scalings reach past `max_positions`."""
        reaches = [layer.rope.reach if layer.rope else 0 for layer in self.layers]
        return max(self.max_positions, min(reaches))

    def describe(self) -> dict[str, object]:
        """For the fingerprint, so the keys are fixed."""
        names = self.names
        return {
            "layers": list(map(self._describe_layer, self.layers)),
            "width": self.width,
            "vocabulary": self.vocabulary,
            "tied_embeddings": self.tied_embeddings,
            "norm": {"eps": self.norm_eps, "centred": self.layer_norms, "offset": self.gain_offset},
            "transposed": self.transposed,
            "embedding_scale": self.embedding_scale,
            "logit_cap": self.logit_cap,
            "names": {
                "body": names.body,
                "embedding": names.embedding,
                "positions": names.positions,
                "final_norm": names.final_norm,
                "layers": names.layers,
            },
        }

    def _describe_layer(self, layer: LayerSpec) -> dict[str, object]:
        names = self.names
        mixer = {
            "kind": "attention",
            "heads": [self.heads.query, self.heads.kv, self.heads.width],
            "cap": self.heads.cap,
            "scale": layer.attention.scale,
            "window": layer.attention.window,
            "rope": layer.rope.describe() if layer.rope else None,
            "qkv_bias": self.qkv_bias,
            "out_bias": self.attention_out_bias,
            "names": {"qkv": names.qkv, "head_norms": names.head_norms, "out": names.attention_out},
        }
        feed_forward = {
            "kind": "mlp",
            "width": self.mlp_width,
            "activation": self.activation,
            "gated": self.gated,
            "bias": self.mlp_bias,
            "names": {"up": names.mlp_in, "down": names.mlp_out},
        }
        norms = {
            "before_mixer": names.attention_norm,
            "after_mixer": names.after_attention,
            "before_feed_forward": names.mlp_norm,
            "after_feed_forward": names.after_mlp,
        }
        return {"mixer": mixer, "feed_forward": feed_forward, "norms": norms}
