"""Describe a model to the decoder, and refuse what the decoder would get wrong."""

import math
from dataclasses import dataclass
from typing import Any

from ...kernels.ops import Heads, StartupError
from .rope import Rope


@dataclass(frozen=True)
class Family:
    """How a family departs from Llama."""

    head_norms: bool = False  # each query and key head is normed before RoPE


FAMILIES = {"llama": Family(), "qwen3": Family(head_norms=True)}


@dataclass(frozen=True)
class ModelSpec:
    family: Family
    layers: int
    width: int
    mlp_width: int
    heads: Heads
    vocabulary: int
    norm_eps: float
    rope: Rope
    max_positions: int
    tied_embeddings: bool


def parse_config(stored: dict[str, Any]) -> Any:
    """transformers' reading of a config.json: it has the defaults, and knows older spellings."""
    from transformers import AutoConfig

    kind = stored.get("model_type")
    if not isinstance(kind, str) or kind not in FAMILIES:
        raise StartupError(f"model type {kind!r} is not supported, only {' and '.join(FAMILIES)}")
    try:
        return AutoConfig.for_model(**stored)
    except Exception as error:  # its validators raise types of their own
        raise StartupError(f"config.json is not valid: {' '.join(str(error).split())}") from error


def describe(config: Any) -> ModelSpec:
    spec = ModelSpec(
        family=FAMILIES[config.model_type],
        layers=config.num_hidden_layers,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        heads=Heads(config.num_attention_heads, config.num_key_value_heads, config.head_dim),
        vocabulary=config.vocab_size,
        norm_eps=float(config.rms_norm_eps),
        rope=Rope.from_config(config.rope_parameters),
        max_positions=config.max_position_embeddings,
        tied_embeddings=bool(config.tie_word_embeddings),
    )
    _refuse_unsupported(config, spec)
    return spec


def _refuse_unsupported(config: Any, spec: ModelSpec) -> None:
    heads, layer_types = spec.heads, set(getattr(config, "layer_types", None) or ())
    sizes = spec.layers, spec.width, spec.mlp_width, spec.vocabulary, heads.query, heads.kv
    if min(*sizes, heads.width, spec.max_positions) < 1:
        raise StartupError("config.json is not valid: every size must be positive")
    if not 0 <= spec.norm_eps < math.inf:
        raise StartupError(f"config.json is not valid: rms_norm_eps is {spec.norm_eps}")
    names = config.architectures or ["ForCausalLM"]
    unsupported = {
        f"the architecture {names[0]}": not any(name.endswith("ForCausalLM") for name in names),
        "quantised weights": getattr(config, "quantization_config", None),
        f"the activation {config.hidden_act}": config.hidden_act not in ("silu", "swish"),
        "biases": config.attention_bias or getattr(config, "mlp_bias", False),
        "sliding-window attention": layer_types - {"full_attention"},
        f"heads of width {heads.width}": heads.width % 2 or heads.width > 256,
        f"{heads.query} query heads over {heads.kv} key-value heads": heads.query % heads.kv,
    }
    for what, present in unsupported.items():
        if present:
            raise StartupError(f"this model uses {what}, which isotoken does not support")
