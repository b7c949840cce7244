"""The families of our own decoder. Each is a function from transformers' config to a `ModelSpec`.

A description must use or refuse every setting that transformers' code for that family reads.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ...kernels.ops import NO_WINDOW, Activation, AttentionSpec, Heads
from ..checkpoint.config import check_heads, invalid, positive, unsupported
from .layers.attention import AttentionNames, SelfAttentionSpec
from .layers.mlp import MlpNames, MlpSpec
from .layers.rope import Rope
from .loader import NormSpec
from .spec import LayerSpec, ModelSpec, Names, NormNames

_ACTIVATIONS: dict[str, Activation] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_WITH_HEAD_NORMS = AttentionNames(head_norms=("self_attn.q_norm", "self_attn.k_norm"))


def _llama(config: Any) -> ModelSpec:
    spec = _base(config, windows=False).with_mixers(**_biases(config))
    return spec.with_feed_forwards(bias=bool(config.mlp_bias))


def _mistral(config: Any) -> ModelSpec:
    return _base(config)


def _qwen2(config: Any) -> ModelSpec:
    return _base(config).with_mixers(qkv_bias=True)


def _qwen3(config: Any) -> ModelSpec:
    return _base(config).with_mixers(names=_WITH_HEAD_NORMS, **_biases(config))


def _phi3(config: Any) -> ModelSpec:
    if getattr(config, "layer_types", None):  # transformers ignores them
        raise unsupported("layer_types in Phi-3")
    spec = _base(config, partial_rope=True)
    spec = spec.with_mixers(names=AttentionNames(qkv=("self_attn.qkv_proj",)))
    return spec.with_feed_forwards(names=MlpNames(up=("mlp.gate_up_proj",)))


def _gemma2(config: Any) -> ModelSpec:
    scale = 1 / math.sqrt(positive(config, "query_pre_attn_scalar"))
    spec = _base(config, activation=config.hidden_activation, scale=scale)
    heads = replace(spec.heads, cap=_cap(config, "attn_logit_softcapping"))
    spec = spec.with_mixers(heads=heads, **_biases(config)).with_norms(
        after_mixer="post_attention_layernorm",
        before_feed_forward="pre_feedforward_layernorm",
        after_feed_forward="post_feedforward_layernorm",
    )
    return replace(
        spec,
        norms=replace(spec.norms, offset=1.0),
        logit_cap=_cap(config, "final_logit_softcapping"),
        embedding_scale=math.sqrt(spec.width),
    )


def _gemma3(config: Any) -> ModelSpec:
    spec = _gemma2(config)
    if spec.heads.cap is not None:  # transformers ignores it, so there is no telling what is meant
        raise unsupported("attn_logit_softcapping in Gemma 3")
    return spec.with_mixers(names=_WITH_HEAD_NORMS)


def _gemma3_with_images(config: Any) -> ModelSpec:
    """Its text model alone."""
    return replace(_gemma3(config.text_config), tied_embeddings=bool(config.tie_word_embeddings))


def _gpt2(config: Any) -> ModelSpec:
    width = positive(config, "n_embd")
    count = positive(config, "n_head")
    scale = 1 / math.sqrt(width / count) if config.scale_attn_weights else 1.0
    divisors = range(1, positive(config, "n_layer") + 1)
    scales = [scale / d if config.scale_attn_by_inverse_layer_idx else scale for d in divisors]
    heads = check_heads(Heads(count, count, width // count))
    names = AttentionNames(qkv=("attn.c_attn",), out="attn.c_proj")
    mixers = [
        SelfAttentionSpec(
            heads, AttentionSpec(scale), rope=None, qkv_bias=True, out_bias=True, names=names
        )
        for scale in scales
    ]
    mlp = MlpSpec(
        width=4 * width if config.n_inner is None else positive(config, "n_inner"),
        activation=_activation(config.activation_function),
        gated=False,
        bias=True,
        names=MlpNames(up=("mlp.c_fc",), down="mlp.c_proj"),
    )
    norms = NormNames(before_mixer="ln_1", before_feed_forward="ln_2")
    return ModelSpec(
        layers=tuple(LayerSpec(mixer, mlp, norms) for mixer in mixers),
        width=width,
        vocabulary=positive(config, "vocab_size"),
        max_positions=positive(config, "n_positions"),
        tied_embeddings=bool(config.tie_word_embeddings),
        norms=NormSpec(float(positive(config, "layer_norm_epsilon")), centred=True),
        names=Names(
            body="transformer", embedding="wte", positions="wpe", final_norm="ln_f", layers="h"
        ),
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
    mlp = MlpSpec(
        positive(config, "intermediate_size"), _activation(activation or config.hidden_act)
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


def _biases(config: Any) -> dict[str, bool]:
    return dict.fromkeys(["qkv_bias", "out_bias"], bool(config.attention_bias))


def _cap(config: Any, name: str) -> float | None:
    return None if getattr(config, name) is None else float(positive(config, name))


def _activation(name: str) -> Activation:
    if name not in _ACTIVATIONS:
        raise unsupported(f"the activation {name!r}")
    return _ACTIVATIONS[name]
