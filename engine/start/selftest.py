"""The known answers of each arithmetic that is defined. A machine that gives others is refused.

A driver, a compiler or a library that flushes subnormals could change a bit with no other sign.
"""

import hashlib
from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import cast

import numpy as np
import torch
from torch import Tensor

from ...kernels import ops as kernels
from ...kernels.ops import (
    PORTABLE,
    Arithmetic,
    AttentionSpec,
    BatchFormat,
    Epilogue,
    HeadNorms,
    Heads,
    Norm,
    Ops,
    Spans,
    Wanted,
)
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

KNOWN_OF_TENSOR_CORES = {
    ("hopper", torch.bfloat16): {
        "norm": "a18d10331891",
        "product": "963e6d2384c3",
        "subnormals": "43344c3a2688",
        "silu": "e73bdd85ed11",
        "gelu": "97920d4b18ca",
        "gelu_tanh": "85a4022c5a6d",
        "soft cap": "e10a8e507d5e",
        "attention": "3c5d9de3ddb3",
        "sampler": "38e8982a12be",
        "sums": "b2266dc806a0",
        "every silu": "10e5197494b7",
        "every gelu": "efdb351d6228",
        "every gelu_tanh": "4207ee94d2db",
    },
    ("hopper", torch.float16): {
        "norm": "51ada2fa0c92",
        "product": "6c5e41602d9a",
        "subnormals": "e26cb524f71c",
        "silu": "8375fb1bd14b",
        "gelu": "be0ab12a80ff",
        "gelu_tanh": "df9d9155b3e3",
        "soft cap": "ccde2526f010",
        "attention": "c18dbc8d6026",
        "sampler": "a0e6597f91be",
        "sums": "cf4daabf8155",
        "every silu": "9ae253dd129b",
        "every gelu": "4465c6939282",
        "every gelu_tanh": "3e06a97c1119",
    },
}

_HEADS = Heads(query=4, kv=2, width=24, cap=3.0)
_ROWS = kernels.BLOCK * 9  # two segments
_WIDTH = 192  # that of all the heads


def run(
    device: torch.device,
    threads: int | None,
    arithmetic: Arithmetic = PORTABLE,
    dtype: torch.dtype = torch.bfloat16,
) -> None:
    """`dtype` is the weights'. An arithmetic that is tied to libraries has no answers to meet."""
    if arithmetic.name == "portable":
        dtype = torch.bfloat16  # its answers are the same for any
        known = KNOWN
    elif not (known := KNOWN_OF_TENSOR_CORES.get((arithmetic.name, dtype), {})):
        return
    ops = kernels.open_ops(device, dtype, _HEADS, cast(Wanted, arithmetic.name), threads)
    for name, digest in answers(ops, dtype):
        if digest != known[name]:
            raise kernels.StartupError(
                f"this machine fails the {arithmetic.name} arithmetic's self-test ({name}), so its "
                "replies would differ from other machines'; --no-deterministic runs without that "
                "promise"
            )


def answers(ops: Ops, dtype: torch.dtype) -> Iterator[tuple[str, str]]:
    results = _results(ops, dtype)
    if ops.arithmetic != PORTABLE:
        results = chain(results, _results_that_rounding_hides(ops, dtype))
    for name, result in results:
        values = result.float().cpu().numpy() + np.float32(0)  # the sign of a zero reaches no reply
        yield name, hashlib.sha256(values.tobytes()).hexdigest()[:12]


def _noise(dtype: torch.dtype, name: str, *shape: int, scale: int = 8) -> Tensor:
    """Its deviation is 0.02 times a power of two."""
    return DummyWeights(dtype).tensor(f"{name}.bias", shape, torch.device("cpu")) * scale


def _results(ops: Ops, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    noise = partial(_noise, dtype)
    rows = torch.arange(_ROWS, dtype=torch.int32, device=ops.device)
    table = ops.pack(noise("x", _ROWS, _WIDTH))
    weight = noise("w", _WIDTH, _WIDTH)
    gain, bias = (ops.pack_vector(noise(name, _WIDTH, scale=32)) for name in "gb")
    x = ops.norm(ops.embed(table, rows, 3.3), None, Norm(gain, 1e-5, bias, centred=True))
    yield "norm", x
    yield "product", (qkv := ops.linear(x, ops.pack(weight)))
    tiny = ops.embed(table, rows[:16], torch.finfo(dtype).smallest_normal)
    yield "subnormals", ops.linear(tiny, ops.pack(weight))
    for activation in kernels.ACTIVATIONS:
        yield activation, ops.activated(qkv, activation)
    yield "soft cap", (logits := ops.linear(x, ops.pack(weight, bias, Epilogue(cap=5.0))))
    yield "attention", _attended(ops, qkv, ops.pack_vector(noise("h", _HEADS.width, scale=64)))
    yield "sampler", _drawn(ops, logits[:16])


def _results_that_rounding_hides(ops: Ops, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """A 16-bit result seldom shows a change in fp32's last place. These cases do."""
    x = _noise(dtype, "x", _ROWS, _WIDTH, scale=2048)
    weight = _noise(dtype, "w", _WIDTH, _WIDTH, scale=2048)
    # The exact product is zero, so an output is nothing but the error of its sum.
    x = ops.as_rows(torch.cat([x, x.flip(1)], 1).to(ops.device))
    yield "sums", ops.linear(x, ops.pack(torch.cat([weight, -weight.flip(1)], 1)))
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype).view(256, 256)
    values = ops.as_rows(values.where(values.isfinite(), 0).to(ops.device))
    for activation in kernels.ACTIVATIONS:
        yield f"every {activation}", ops.activated(values, activation)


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
