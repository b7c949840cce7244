"""The models that a benchmark can name: the real shapes, and one small enough for a CPU."""

from typing import Any

from .workloads import LLAMA_8B, MODELS

Shape = dict[str, Any]  # the contents of a config.json

# For trying a benchmark out. It keeps the vocabulary and the context, so every workload fits.
TINY = LLAMA_8B | {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
}
# Our decoder's far end: heads of 256, windows, soft caps and four norms a layer.
GEMMA2_9B = {
    "model_type": "gemma2",
    "hidden_size": 3584,
    "intermediate_size": 14336,
    "num_hidden_layers": 42,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 256,
    "vocab_size": 256000,
    "max_position_embeddings": 32768,
    "dtype": "bfloat16",
}
# Five layers with a window of 1,024 to each global one.
GEMMA3_12B = GEMMA2_9B | {
    "model_type": "gemma3_text",
    "hidden_size": 3840,
    "intermediate_size": 15360,
    "num_hidden_layers": 48,
    "vocab_size": 262208,
    "sliding_window": 1024,
    "max_position_embeddings": 131072,
}
# A draft for llama-8b.
LLAMA_1B = LLAMA_8B | {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "tie_word_embeddings": True,
}
# llama-8b's very shape, through transformers' own code.
GRANITE_8B = LLAMA_8B | {"model_type": "granite", "architectures": ["GraniteForCausalLM"]}
SHAPES: dict[str, Shape] = {
    **MODELS,
    "gemma2-9b": GEMMA2_9B,
    "gemma3-12b": GEMMA3_12B,
    "granite-8b": GRANITE_8B,
    "llama-1b": LLAMA_1B,
    "tiny": TINY,
}
