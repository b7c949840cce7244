"""The portable arithmetic's known answers. A machine that gives others is refused.

A driver, a compiler or a library that flushes subnormals could change a bit with no other sign.
"""

import hashlib
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from ...kernels import ops as kernels
from ...kernels.ops import AttentionSpec, BatchFormat, Epilogue, HeadNorms, Heads, Norm, Ops, Spans
from ...sampler.params import SamplingParams
from ...sampler.sampler import Sampler, Vocabulary
from ..checkpoint.dummy import DummyWeights
from ..model.layers.rope import Rope

# Changing any of these changes replies, so it must raise the numerics version.
KNOWN = {
    "norm": "5b4c0c203343",
    "product": "1ba1e734ab94",
    "subnormals": "0c117a70d988",
    "silu": "baa5bcbcfda8",
    "gelu": "630d1404c2fc",
    "gelu_tanh": "83837f8a4ed4",
    "soft cap": "898da45788ed",
    "attention": "35e649d4c0ae",
    "sampler": "75b42f7169a9",
}

_HEADS = Heads(query=4, kv=2, width=24, cap=3.0)
_ROWS = kernels.BLOCK * 9  # two segments
_WIDTH = 192  # that of all the heads


def run(device: torch.device, threads: int | None) -> None:
    for name, digest in answers(
        kernels.open_ops(device, torch.bfloat16, _HEADS, "portable", threads)
    ):
        if digest != KNOWN[name]:
            raise kernels.StartupError(
                f"this machine fails the portable arithmetic's self-test ({name}), so its replies "
                "would differ from other machines'; --no-deterministic runs without that promise"
            )


def answers(ops: Ops) -> Iterator[tuple[str, str]]:
    for name, result in _results(ops):
        values = result.cpu().numpy() + np.float32(0)  # the sign of a zero reaches no reply
        yield name, hashlib.sha256(values.tobytes()).hexdigest()[:12]


def _results(ops: Ops) -> Iterator[tuple[str, Tensor]]:
    def noise(name: str, *shape: int, scale: int = 8) -> Tensor:
        """Its deviation is 0.02 times a power of two."""
        return (
            DummyWeights(torch.bfloat16).tensor(f"{name}.bias", shape, torch.device("cpu")) * scale
        )

    rows = torch.arange(_ROWS, dtype=torch.int32, device=ops.device)
    table = ops.pack(noise("x", _ROWS, _WIDTH))
    weight = noise("w", _WIDTH, _WIDTH)
    gain, bias = (ops.pack_vector(noise(name, _WIDTH, scale=32)) for name in "gb")
    x = ops.norm(ops.embed(table, rows, 3.3), None, Norm(gain, 1e-5, bias, centred=True))
    yield "norm", x
    yield "product", (qkv := ops.linear(x, ops.pack(weight)))
    yield "subnormals", ops.linear(ops.embed(table, rows[:16], 2.0**-126), ops.pack(weight))
    for activation in kernels.ACTIVATIONS:
        yield activation, ops.activated(qkv, activation)
    yield "soft cap", (logits := ops.linear(x, ops.pack(weight, bias, Epilogue(cap=5.0))))
    yield "attention", _attended(ops, qkv, ops.pack_vector(noise("h", _HEADS.width, scale=64)))
    yield "sampler", _drawn(ops, logits[:16])


def _attended(ops: Ops, qkv: Tensor, gain: Tensor) -> Tensor:
    blocks = np.arange(_ROWS // kernels.BLOCK, dtype=np.int32)
    zero = np.zeros(1, np.int32)
    layout = BatchFormat(ops.tiling, 1, _ROWS)
    packed = layout.pack(Spans(zero, zero, zero + _ROWS, zero.repeat(_ROWS), blocks), _ROWS)
    batch = layout.view(torch.from_numpy(packed.data).to(ops.device), _ROWS)
    angles = torch.from_numpy(Rope(1e4, _HEADS.width).table(_HEADS.width, _ROWS)).to(ops.device)
    cache = ops.new_cache(1, len(blocks)).layer(0)
    ops.rope_and_cache(qkv, angles, HeadNorms(gain, gain, 1e-6), cache, batch)
    return ops.attend(qkv, cache, batch, AttentionSpec(0.2, window=300))


def _drawn(ops: Ops, logits: Tensor) -> Tensor:
    count = len(logits)
    sampler = Sampler(ops, Vocabulary(_WIDTH, _WIDTH, ()), count, max_length=1, max_rows=count)
    params = SamplingParams(seed=0, top_p=0.9, logprobs=0, logprobs_mode="processed")
    for slot, sampling in enumerate(params.per_prompt(count)):
        sampler.admit(slot, sampling, [slot], prompt_length=1)
    slots = np.arange(count, dtype=np.int32)
    sampler.run(logits, sampler.load(slots, 0 * slots, 0 * slots + 1))
    fetched = sampler.fetch(slots)
    logits.cpu()  # waits for the device
    return torch.tensor([(reading.token, reading.logprob) for reading in fetched.readings()])
