"""The model of the records that commit 76c7c0d wrote, which any machine rebuilds bit for bit.

That commit's fingerprint hashes the bytes of the config and the tokenizer, so those files are kept.
"""

import shutil
import zlib
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file

FOLDER = Path(__file__).parents[1] / "server" / "released"
RECORDS = FOLDER / "records.jsonl"

_LAYER = {
    "input_layernorm": (64,),
    "self_attn.q_proj": (64, 64),
    "self_attn.k_proj": (32, 64),
    "self_attn.v_proj": (32, 64),
    "self_attn.o_proj": (64, 64),
    "post_attention_layernorm": (64,),
    "mlp.gate_proj": (96, 64),
    "mlp.up_proj": (96, 64),
    "mlp.down_proj": (64, 96),
}
_SHAPES = {
    "model.embed_tokens": (330, 64),
    **{f"model.layers.{n}.{name}": shape for n in range(2) for name, shape in _LAYER.items()},
    "model.norm": (64,),
    "lm_head": (330, 64),
}


def write_model(folder):
    shutil.copytree(FOLDER / "model", folder, dirs_exist_ok=True)
    weights = {}
    for name, shape in _SHAPES.items():
        steps = np.random.RandomState(zlib.crc32(name.encode())).randint(-99, 100, shape)
        weights[f"{name}.weight"] = torch.from_numpy(steps / 256 + (len(shape) == 1)).bfloat16()
    save_file(weights, folder / "model.safetensors")
    return folder
