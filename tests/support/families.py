"""A tiny config for each family, with every feature that it can have switched on.

No width is a multiple of a tile, and windows are shorter than the tests' texts.
"""


def _shape(width, mlp, query, kv, head=None):
    sizes = {"hidden_size": width, "intermediate_size": mlp, "num_attention_heads": query}
    return {**sizes, "num_key_value_heads": kv, **({"head_dim": head} if head else {})}


def rope(kind, **more):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 1e4, **more}}


def longrope(pairs, **more):
    short, long = ([1 + rise * pair for pair in range(pairs)] for rise in (0.05, 0.4))
    return rope("longrope", short_factor=short, long_factor=long, **more)


_MIXED = ["sliding_attention", "full_attention"]

OWN = {
    "llama": {**_shape(102, 170, 6, 2, 24), "tie_word_embeddings": False},
    "mistral": {**_shape(72, 131, 2, 1, 128), "sliding_window": 530},
    "qwen2": {
        **_shape(96, 131, 4, 2),
        **rope("yarn", factor=5.0, original_max_position_embeddings=256),
        "use_sliding_window": True,
        "sliding_window": 64,
        "max_window_layers": 1,
    },
    "qwen3": {**_shape(72, 131, 4, 2, 40), "tie_word_embeddings": True},
    "phi3": {
        **_shape(96, 131, 4, 2),
        **longrope(9, partial_rotary_factor=0.75),
        "original_max_position_embeddings": 256,
        "sliding_window": 127,
    },
    "gemma2": {
        **_shape(72, 131, 4, 2, 64),
        "query_pre_attn_scalar": 50,
        "sliding_window": 70,
        "attn_logit_softcapping": 4.0,
        "final_logit_softcapping": 6.0,
    },
    "gemma3_text": {
        **_shape(72, 131, 4, 1, 256),
        "query_pre_attn_scalar": 168,
        "sliding_window": 33,
        "layer_types": _MIXED,
        "rope_parameters": {
            "sliding_attention": {"rope_type": "default", "rope_theta": 1e3},
            "full_attention": {"rope_type": "linear", "rope_theta": 1e5, "factor": 8.0},
        },
    },
    "gpt2": {"hidden_size": 88, "n_inner": 131, "num_attention_heads": 4},
}

# Through transformers' own code.
VIA_TRANSFORMERS = {
    "olmo2": _shape(96, 131, 4, 2),
    "granite": {
        **_shape(96, 131, 4, 2),
        "embedding_multiplier": 3.0,
        "attention_multiplier": 0.1,
        "residual_multiplier": 0.6,
        "logits_scaling": 0.8,
        "tie_word_embeddings": True,
    },
    "stablelm": {**_shape(96, 131, 4, 2), "use_qkv_bias": True},
    "gpt_neox": {"hidden_size": 96, "intermediate_size": 131, "num_attention_heads": 4},
}

ALL = OWN | VIA_TRANSFORMERS
