"""The known answers of each arithmetic that is defined. A machine that gives others is refused.

A driver, a compiler or a library that flushes subnormals could change a bit with no other sign.
"""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
    Matrix,
    Norm,
    Ops,
    Quantised,
    Router,
    Scheme,
    Spans,
    Wanted,
)
from ...sampler.params import SamplingParams
from ...sampler.sampler import Sampler, Vocabulary
from ..checkpoint.dummy import DummyWeights
from ..model.layers.rope import Rope
from .known_answers import KNOWN

_HEADS = Heads(query=4, kv=2, width=24, cap=3.0)
_ROWS = kernels.BLOCK * 9  # two segments
_WIDTH = 192  # that of all the heads


def run(
    device: torch.device,
    threads: int | None,
    arithmetic: Arithmetic,
    dtype: torch.dtype,
    matrices: Sequence[Matrix] | None = None,
) -> None:
    """Test what every model uses or, given a loaded model's `matrices`, what they add to that.

    `dtype` is the weights'. An arithmetic that is tied to libraries has no answers to meet.
    """
    if arithmetic == PORTABLE:
        dtype = torch.bfloat16  # its activations are the same for any
    if not (known := KNOWN.get((arithmetic.name, dtype))):
        return
    if matrices is not None and not any(m.experts or m.quantised or m.parts for m in matrices):
        return
    ops = kernels.open_ops(device, dtype, _HEADS, cast(Wanted, arithmetic.name), threads)
    for name, digest in answers(ops, dtype, general=matrices is not None):
        if digest != known[name]:
            raise kernels.StartupError(
                f"this machine fails the {arithmetic.name} arithmetic's self-test ({name}), so its "
                "replies would differ from other machines'; --no-deterministic runs without that "
                "promise"
            )


def answers(ops: Ops, dtype: torch.dtype, general: bool) -> Iterator[tuple[str, str]]:
    results = _results_of_experts_and_codes(ops, dtype) if general else _results(ops, dtype)
    if ops.arithmetic != PORTABLE and not general:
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


def _results_of_experts_and_codes(ops: Ops, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    noise = partial(_noise, dtype)
    experts = 12
    outputs = experts * 32
    x = ops.as_rows(noise("x", 64, _WIDTH, scale=64).to(ops.device))
    logits = ops.as_rows(x[:, :experts].contiguous())
    yield "sigmoid router", ops.route(logits, Router(3, "sigmoid"), None).weights
    yield (
        "softmax router",
        (routing := ops.route(logits, Router(3, normalised=False), None)).weights,
    )
    codes = noise("codes", outputs, _WIDTH).view(torch.uint8)[:, ::2] & 0xFE  # none is NaN in FP8
    scales = noise("scales", outputs, 2, scale=1).abs() / 64
    scheme = Scheme("e4m3", kernels.STRETCH, dtype, input_scales="group")
    fp8 = Quantised(scheme, _WIDTH, codes, scales.float())
    int4 = replace(fp8, scheme=Scheme("int4", 128, dtype), codes=codes[:, ::2], scales=scales * 64)
    for name, weight in ("FP8 activations", fp8), ("4-bit experts", int4):
        matrix = ops.pack(weight, None, Epilogue("silu", gated=True, limit=1.0), experts)
        yield name, ops.combine(ops.linear_by_expert(x, matrix, routing), routing)
    qkv = ops.as_rows(noise("qkv", _ROWS, _WIDTH, scale=64).to(ops.device))
    gain = ops.pack_vector(noise("h", _HEADS.width, scale=64))
    sinks = ops.pack_vector(noise("sinks", _HEADS.query, scale=128).float())
    yield "sinks", _attended(ops, qkv, gain, sinks)


def _attended(ops: Ops, qkv: Tensor, gain: Tensor, sinks: Tensor | None = None) -> Tensor:
    blocks = np.arange(_ROWS // kernels.BLOCK, dtype=np.int32)
    zero = np.zeros(1, np.int32)
    layout = BatchFormat(ops.tiling, 1, _ROWS)
    packed = layout.pack(Spans(zero, zero, zero + _ROWS, zero.repeat(_ROWS), blocks), _ROWS)
    batch = layout.view(torch.from_numpy(packed.data).to(ops.device), _ROWS)
    angles = torch.from_numpy(Rope(1e4, _HEADS.width).table(_HEADS.width, _ROWS)).to(ops.device)
    cache = ops.new_cache(1, len(blocks)).layer(0)
    ops.rope_and_cache(qkv, angles, HeadNorms(gain, gain, 1e-6), cache, batch)
    return ops.attend(qkv, cache, batch, AttentionSpec(0.2, 300, sinks))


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
