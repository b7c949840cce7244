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
SHAPES: dict[str, Shape] = {**MODELS, "tiny": TINY}
