"""Read a config.json, and refuse in one line the kinds of model that no route can serve."""

import math
from typing import Any

from ...kernels.ops import Heads, StartupError

_EXPERTS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"
_STATES = "state_size", "ssm_state_size", "mamba_d_state", "lru_width", "rescale_every"
_GENERATORS = "ForCausalLM", "LMHeadModel", "Gemma3ForConditionalGeneration"


def unsupported(what: str) -> StartupError:
    return StartupError(f"this model uses {what}, which isotoken does not support")


def invalid(problem: object) -> StartupError:
    return StartupError(f"config.json is not valid: {one_line(problem)}")


def one_line(problem: object) -> str:
    return " ".join(str(problem).split())[:300]


def is_positive(value: object) -> bool:
    return isinstance(value, int | float) and 0 < value < math.inf


def positive(config: Any, name: str) -> Any:
    value = getattr(config, name, None)
    if not is_positive(value):
        raise invalid(f"{name} is {value!r}")
    return value


def check_heads(heads: Heads) -> Heads:
    if heads.width % 2 or not 0 < heads.width <= 256:
        raise unsupported(f"heads of width {heads.width}")
    if heads.query % heads.kv:
        raise unsupported(f"{heads.query} query heads over {heads.kv} key-value heads")
    return heads


def parse_config(stored: dict[str, Any]) -> Any:
    """transformers' reading of a config.json: it has the defaults, and knows older spellings."""
    from transformers import CONFIG_MAPPING, AutoConfig

    kind = stored.get("model_type")
    if not isinstance(kind, str) or kind not in CONFIG_MAPPING:
        remote = ", and isotoken does not run a repository's own code" * ("auto_map" in stored)
        raise StartupError(f"model type {kind!r} is unknown to the installed transformers{remote}")
    try:
        config = AutoConfig.for_model(**stored)
        text = config.get_text_config()
    except Exception as error:  # its validators raise types of their own
        raise invalid(error) from error
    for part in config, text:
        _refuse_other_kinds(part)
    names = config.architectures or ["ForCausalLM"]
    if not any(str(name).endswith(_GENERATORS) for name in names):
        raise StartupError(
            f"{names[0]} is not a decoder-only text generator; "
            "encoders, classifiers and models for images or audio are not supported"
        )
    return config


def _refuse_other_kinds(config: Any) -> None:
    def setting(name: str) -> Any:
        return getattr(config, name, None)

    kinds = set(setting("layer_types") or ()) - {"full_attention", "sliding_attention"}
    refused = {
        "quantised weights": setting("quantization_config") or setting("quantization"),
        "a mixture of experts": any(setting(name) not in (None, 0, 1) for name in _EXPERTS),
        "state-space or recurrent layers": any(map(setting, _STATES)),
        "an encoder": setting("is_encoder_decoder") or setting("add_cross_attention"),
        "attention to later tokens": (
            setting("use_bidirectional_attention") or setting("is_causal") is False
        ),
        f"layers of type {min(map(str, kinds), default='')}": kinds,
    }
    for what, present in refused.items():
        if present:
            raise unsupported(what)
