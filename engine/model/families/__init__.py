"""The families of our own decoder. Each is a function from transformers' config to a `ModelSpec`.

A description must use or refuse every setting that transformers' code for that family reads.
"""

from collections.abc import Callable
from typing import Any

from ..spec import ModelSpec
from . import dense, sparse

FAMILIES: dict[str, Callable[[Any], ModelSpec]] = {
    "llama": dense.llama,
    "mistral": dense.mistral,
    "ministral": dense.mistral,
    "qwen2": dense.qwen2,
    "qwen3": dense.qwen3,
    "phi3": dense.phi3,
    "gemma2": dense.gemma2,
    "gemma3_text": dense.gemma3,
    "gemma3": dense.gemma3_with_images,
    "gpt2": dense.gpt2,
    "qwen3_moe": sparse.qwen3_moe,
    "qwen2_moe": sparse.qwen2_moe,
    "mixtral": sparse.mixtral,
    "granitemoe": sparse.granitemoe,
    "olmoe": sparse.olmoe,
    "glm4_moe": sparse.glm4_moe,
    "gpt_oss": sparse.gpt_oss,
}
