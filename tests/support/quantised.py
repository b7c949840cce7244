"""Tiny quantised checkpoints, around the tensors that `quantisers.py` had their makers write."""

import hashlib
import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

FOLDER = Path(__file__).parents[1] / "engine" / "quantised"
CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 160,  # a block of 128, and a short one
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "vocab_size": 50,
    "max_position_embeddings": 128,
    "eos_token_id": 1,
}
LAYER = "model.layers.0"
SHAPES = {
    f"{LAYER}.self_attn.q_proj": (32, 64),
    f"{LAYER}.self_attn.k_proj": (16, 64),
    f"{LAYER}.self_attn.v_proj": (16, 64),
    f"{LAYER}.self_attn.o_proj": (64, 32),
    f"{LAYER}.mlp.gate_proj": (160, 64),
    f"{LAYER}.mlp.up_proj": (160, 64),
    f"{LAYER}.mlp.down_proj": (64, 160),
    "lm_head": (50, 64),
}
DENSE = sorted(file.stem for file in FOLDER.iterdir() if not file.stem.startswith("fused"))


def digest(weight):
    """Libraries differ in the sign of a zero, which no sum shows."""
    data = (weight.cpu() + 0.0).contiguous().view(torch.uint8).numpy().tobytes()
    return hashlib.sha256(data).hexdigest()[:16]


def about(case):
    with safe_open(FOLDER / f"{case}.safetensors", "pt") as opened:
        return json.loads(opened.metadata()["about"])


def tensors(case):
    return load_file(FOLDER / f"{case}.safetensors")


def write(folder, stored, settings, dtype="bfloat16", **changes):
    """A whole checkpoint, with random plain weights for the modules that `stored` lacks."""
    generator = torch.Generator().manual_seed(0)
    norms = "model.norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm"
    shapes = SHAPES | {"model.embed_tokens": (50, 64)} | dict.fromkeys(norms, (64,))
    whole = {name: tensor.contiguous().clone() for name, tensor in stored.items()}
    for module, shape in shapes.items():
        weight = torch.randn(shape, generator=generator) / 6 + (module in norms)
        if not any(name.startswith(f"{module}.") for name in stored):
            whole[f"{module}.weight"] = weight.to(getattr(torch, dtype))
    folder.mkdir(exist_ok=True)
    save_file(whole, folder / "model.safetensors")
    config = CONFIG | {"dtype": dtype, "quantization_config": settings} | changes
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def write_case(folder, case, stored=None, **changes):
    made = about(case)
    settings = made["quantization_config"] | changes
    return write(folder, tensors(case) if stored is None else stored, settings, made["dtype"])
