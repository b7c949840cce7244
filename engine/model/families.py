"""The families of our own decoder. Each is a function from transformers' config to a `ModelSpec`.

A description must use or refuse every setting that transformers' code for that family reads.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...kernels.ops import NO_WINDOW, Activation, AttentionSpec, Heads
from ..checkpoint.config import check_heads, invalid, positive, unsupported
from .layers.rope import Rope
from .spec import LayerSpec, ModelSpec, Names

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_HEAD_NORMS = "self_attn.q_norm", "self_attn.k_norm"


def _llama(config: Any) -> ModelSpec:
    return replace(_base(config, windows=False), mlp_bias=config.mlp_bias, **_biases(config))


def _mistral(config: Any) -> ModelSpec:
    return _base(config)


def _qwen2(config: Any) -> ModelSpec:
    return replace(_base(config), qkv_bias=True)


def _qwen3(config: Any) -> ModelSpec:
    return replace(_base(config), names=Names(head_norms=_HEAD_NORMS), **_biases(config))


def _phi3(config: Any) -> ModelSpec:
    if getattr(config, "layer_types", None):  # transformers ignores them
        raise unsupported("layer_types in Phi-3")
    names = Names(qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",))
    return replace(_base(config, partial_rope=True), names=names)


def _gemma2(config: Any) -> ModelSpec:
    scale = 1 / math.sqrt(positive(config, "query_pre_attn_scalar"))
    spec = _base(config, activation=config.hidden_activation, scale=scale)
    return replace(
        spec,
        names=Names(
            after_attention="post_attention_layernorm",
            mlp_norm="pre_feedforward_layernorm",
            after_mlp="post_feedforward_layernorm",
        ),
        heads=replace(spec.heads, cap=_cap(config, "attn_logit_softcapping")),
        logit_cap=_cap(config, "final_logit_softcapping"),
        gain_offset=1.0,
        embedding_scale=math.sqrt(spec.width),
        **_biases(config),
    )


def _gemma3(config: Any) -> ModelSpec:
    spec = _gemma2(config)
    if spec.heads.cap is not None:  # transformers ignores it, so there is no telling what is meant
        raise unsupported("attn_logit_softcapping in Gemma 3")
    return replace(spec, names=replace(spec.names, head_norms=_HEAD_NORMS))


def _gemma3_with_images(config: Any) -> ModelSpec:
    """Its text model alone."""
    return replace(_gemma3(config.text_config), tied_embeddings=bool(config.tie_word_embeddings))


def _gpt2(config: Any) -> ModelSpec:
    width = positive(config, "n_embd")
    count = positive(config, "n_head")
    scale = 1 / math.sqrt(width / count) if config.scale_attn_weights else 1.0
    divisors = range(1, positive(config, "n_layer") + 1)
    scales = [scale / d if config.scale_attn_by_inverse_layer_idx else scale for d in divisors]
    return ModelSpec(
        layers=tuple(LayerSpec(AttentionSpec(scale), rope=None) for scale in scales),
        width=width,
        mlp_width=4 * width if config.n_inner is None else positive(config, "n_inner"),
        heads=check_heads(Heads(count, count, width // count)),
        vocabulary=positive(config, "vocab_size"),
        max_positions=positive(config, "n_positions"),
        tied_embeddings=bool(config.tie_word_embeddings),
        norm_eps=float(positive(config, "layer_norm_epsilon")),
        activation=_activation(config.activation_function),
        names=Names(
            body="transformer",
            embedding="wte",
            positions="wpe",
            final_norm="ln_f",
            layers="h",
            attention_norm="ln_1",
            qkv=("attn.c_attn",),
            attention_out="attn.c_proj",
            mlp_norm="ln_2",
            mlp_in=("mlp.c_fc",),
            mlp_out="mlp.c_proj",
        ),
        gated=False,
        layer_norms=True,
        qkv_bias=True,
        attention_out_bias=True,
        mlp_bias=True,
        transposed=True,
    )


FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "llama": _llama,
    "mistral": _mistral,
    "ministral": _mistral,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3_text": _gemma3,
    "gemma3": _gemma3_with_images,
    "gpt2": _gpt2,
}


def _base(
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
    layers = []
    for kind in _layer_kinds(config, windows):
        window = positive(config, "sliding_window") if kind == "sliding_attention" else NO_WINDOW
        given = config.rope_parameters.get(kind, config.rope_parameters)
        rope = Rope.from_config(given, head, positions)
        if rope.width < head and not partial_rope:
            raise unsupported(f"partial_rotary_factor in the family {config.model_type}")
        layers.append(
            LayerSpec(AttentionSpec(scale or 1 / math.sqrt(head), min(window, NO_WINDOW)), rope)
        )
    return ModelSpec(
        layers=tuple(layers),
        width=width,
        mlp_width=positive(config, "intermediate_size"),
        heads=heads,
        vocabulary=positive(config, "vocab_size"),
        max_positions=positions,
        tied_embeddings=bool(config.tie_word_embeddings),
        norm_eps=float(positive(config, "rms_norm_eps")),
        activation=_activation(activation or config.hidden_act),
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


def _biases(config: Any) -> dict[str, Any]:
    return dict.fromkeys(["qkv_bias", "attention_out_bias"], config.attention_bias)


def _cap(config: Any, name: str) -> float | None:
    return None if getattr(config, name) is None else float(positive(config, name))


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise unsupported(f"the activation {name}")
    return _ACTIVATIONS[name]
