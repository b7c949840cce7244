"""What the families' descriptions have in common."""

import math
from typing import Any

from ....kernels.ops import NO_WINDOW, Activation, AttentionSpec, Heads
from ...checkpoint.config import check_heads, invalid, positive, unsupported
from ..layers.attention import AttentionNames, SelfAttentionSpec
from ..layers.mlp import MlpSpec
from ..layers.rope import Rope
from ..loader import NormSpec
from ..spec import LayerSpec, ModelSpec

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
WITH_HEAD_NORMS = AttentionNames(head_norms=("self_attn.q_norm", "self_attn.k_norm"))


def base(
    config: Any,
    *,
    windows: bool = True,
    partial_rope: bool = False,
    activation: str | None = None,
    scale: float | None = None,
) -> ModelSpec:
    """The settings whose names all of Llama's relatives share."""
    width = positive(config, "hidden_size")
    query = positive(config, "num_attention_heads")
    has_own = getattr(config, "head_dim", None) is not None
    head = positive(config, "head_dim") if has_own else width // query
    heads = check_heads(Heads(query, positive(config, "num_key_value_heads"), head))
    positions = positive(config, "max_position_embeddings")
    mlp = MlpSpec(
        positive(config, "intermediate_size"), activation_named(activation or config.hidden_act)
    )
    layers = []
    for kind in _layer_kinds(config, windows):
        window = positive(config, "sliding_window") if kind == "sliding_attention" else NO_WINDOW
        given = config.rope_parameters.get(kind, config.rope_parameters)
        rope = Rope.from_config(given, head, positions)
        if rope.width < head and not partial_rope:
            raise unsupported(f"partial_rotary_factor in the family {config.model_type}")
        scores = AttentionSpec(scale or 1 / math.sqrt(head), min(window, NO_WINDOW))
        layers.append(LayerSpec(SelfAttentionSpec(heads, scores, rope), mlp))
    return ModelSpec(
        layers=tuple(layers),
        width=width,
        vocabulary=positive(config, "vocab_size"),
        max_positions=positions,
        tied_embeddings=bool(config.tie_word_embeddings),
        norms=NormSpec(float(positive(config, "rms_norm_eps"))),
    )


def _layer_kinds(config: Any, windows: bool) -> list[str]:
    count = positive(config, "num_hidden_layers")
    if windows and getattr(config, "layer_types", None):
        if len(config.layer_types) != count:
            raise invalid(f"there are {len(config.layer_types)} layer_types for {count} layers")
        return list(config.layer_types)
    sliding = windows and config.sliding_window is not None
    kind = "sliding_attention" if sliding else "full_attention"
    return [kind for _ in range(count)]


def biases(config: Any) -> dict[str, bool]:
    return dict.fromkeys(["qkv_bias", "out_bias"], bool(config.attention_bias))


def activation_named(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise unsupported(f"the activation {name!r}")
    return _ACTIVATIONS[name]
