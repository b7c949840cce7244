"""Compile Triton kernels for a GPU that is not here: `python compile_kernels.py 90`.

The backend runs as usual on host tensors, but each launch stops after compiling, and fails as it
would on that GPU if it needs too much shared memory.
"""

import sys

import torch
import triton
from adapter_cases import CASES
from delta_cases import QWEN, DeltaCase
from harness import Bench, OneSequence, ops_for, sampling
from quantised_cases import quantised
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from isotoken.kernels.gpu import adapters, check
from isotoken.kernels.gpu.attention import choice as attention
from isotoken.kernels.gpu.attention.job import Job
from isotoken.kernels.gpu.launch import options
from isotoken.kernels.gpu.matmul import choice as matmul
from isotoken.kernels.gpu.matmul_general import choice
from isotoken.kernels.ops import AttentionSpec, Epilogue, HeadNorms, Heads, KvSpec, Norm, Router

# The most for one program, by compute capability.
SHARED_BYTES = {80: 166912, 86: 101376, 89: 101376, 90: 232448, 100: 232448, 120: 101376}


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability
        self.utils = self

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": SHARED_BYTES[self.capability], "multiprocessor_count": 132}


def compile_only(kernel, grid):
    def launch(*args, **given):
        capability = triton.runtime.driver.active.capability
        compiled = kernel.warmup(*args, grid=grid, **given)
        code = compiled.asm["ptx"]
        assert compiled.asm["cubin"]
        assert ("griddepcontrol.wait" in code) == given["launch_pdl"] == (capability >= 90)
        assert "tf32" not in code, compiled.name
        assert compiled.name != "_product" or "cp.async" in code
        assert compiled.metadata.shared <= SHARED_BYTES[capability], (compiled.name, given)
        print(compiled.name)

    return launch


def launch_what_every_gpu_needs():
    """The references, which each mode can fall back on, and the largest of the faster products.

    A head takes the tile of the next power of two, and fp16 that of bf16.
    """
    for mode in "portable", "deterministic":
        for width in 64, 128, 256:
            ops = ops_for("triton", torch.bfloat16, mode)
            sequence = OneSequence(ops, [KvSpec(Heads(16, 2, width))], [1])
            [cache] = sequence.caches
            batch = sequence.batch([(0, 16)])
            ops.attend(ops.new_rows(16, 20 * width), cache, batch, AttentionSpec(0.1))
        x = ops.new_rows(16, 256)
        weight = ops.pack(torch.zeros(256, 256, dtype=torch.bfloat16))
        ops.linear(x, weight)
    launch_general("deterministic", ["group"])
    for rows in 16, 256:
        tiles = matmul.candidates(weight, ops.dtype, rows)[:-1]
        max(tiles, key=lambda t: t.stages * t.depth * (t.rows + t.columns))(x, weight)


def launch_layers(mode, heads, epilogue, centred):
    ops = ops_for("triton", torch.bfloat16, mode)
    x = ops.new_rows(16, 192)
    gain = torch.ones(250, dtype=torch.bfloat16)
    bias = gain if centred else None
    weight = ops.pack(torch.zeros(250, 192, dtype=gain.dtype), bias, epilogue)
    for rows in 1 if mode == "portable" else 16, 256:
        matmul.candidates(weight, ops.dtype, rows)[0](x, weight)
    ops.linear(x, weight)
    ops.norm(x, x if centred else None, Norm(gain, 1e-5, bias, centred))
    ops.activated(x, epilogue.activation or "gelu")
    qkv = ops.new_rows(32, 10 * heads.width)
    fastest = ops._attentions[heads] = attention.candidates(heads, ops.dtype)[0]
    sequence = OneSequence(ops, [KvSpec(heads)], [1])
    [cache] = sequence.caches
    batch = sequence.batch([(0, 32)])
    norms = HeadNorms(gain, gain, 1e-6, values=centred)
    ops.rope_and_cache(qkv, None if centred else torch.zeros(64, heads.width), norms, cache, batch)
    spec = AttentionSpec(0.1, sinks=torch.zeros(6) if centred else None)
    fastest(qkv, cache, batch, spec)
    for tile in fastest.lone[:1]:
        job = Job(qkv, cache, batch.blocks, batch.tiles[heads], spec)
        tile(job._replace(tiles=job.tiles._replace(arrivals=batch.tokens)), None, norms)
    return ops, weight, batch


def launch_general(mode, forms):
    """Experts and quantised weights: the reference, and the first of the faster kernels."""
    ops = ops_for("triton", torch.bfloat16, mode=mode)
    x = ops.new_rows(16, 384)
    routing = ops.route(ops.new_rows(16, 6), Router(2, "sigmoid", groups=3, kept_groups=2), None)
    gate = Epilogue("silu", gated=True, limit=7.0)
    for form in forms:
        stack = ops.pack(quantised(form, torch.bfloat16, 64, 6, 384), torch.zeros(384), gate, 6)
        ops.combine(ops.linear_by_expert(x, stack, routing), routing)
        if mode != "portable":
            weight = ops.pack(quantised(form, torch.bfloat16, 64, inputs=384))
            for tile in choice.candidates(weight, x, 1, 16)[:2]:
                tile(x, weight)


def launch_adapters():
    """Few rows and many, and the portable form."""
    launches = [("deterministic", 16), ("deterministic", 528), ("portable", 16)]
    for (mode, rows), case in zip(launches, [CASES[1], CASES[0], CASES[3]], strict=True):
        ops = ops_for("triton", torch.bfloat16, mode)
        matrix = case.matrix(ops, rows)
        x, product = (ops.new_rows(rows, width) for width in (matrix.inputs, matrix.outputs))
        adapters.plan_for(rows, ops.dtype)(x, product, matrix)


def launch_fusion():
    """The widest that it takes, which must fit shared memory."""
    from isotoken.kernels.gpu.matmul import after_norm_hopper

    ops = ops_for("triton", torch.bfloat16)
    ones = torch.ones(1536, dtype=torch.bfloat16)
    weight = ops.pack(ones.repeat(250, 1), ones[:250], Epilogue("silu", gated=True))
    assert after_norm_hopper.suits(weight)
    after_norm_hopper.product(ones[None], ones[None], Norm(ones, 1e-6), weight)


def launch_everything(dtype=torch.bfloat16):
    launch_layers("portable", Heads(6, 2, 24, cap=3.0), Epilogue("gelu_tanh", gated=True), True)
    launch_layers("deterministic", Heads(6, 2, 128, cap=50.0), Epilogue(cap=30.0), True)
    ops, weight, batch = launch_layers(
        "deterministic", Heads(6, 2, 72), Epilogue("silu", True), False
    )
    check._powers_on_grid[(1,)](weight.data, 1024, 1024, **options())
    launch_general("deterministic", ["int4, zeros, short groups", "mxfp4", "group"])
    ops.clear_blocks(torch.zeros(2, 1024, dtype=torch.uint8), batch.tokens)
    ops.copy_blocks(torch.zeros(2, 1024, dtype=torch.uint8), batch.tokens, batch.tokens)
    ops.times_sigmoid(weight.data, weight.data)
    DeltaCase(ops, QWEN).in_chunks(150)
    bench = Bench(ops, 50257)
    ops.embed(weight, ops.exchange_tokens(bench.sampler.history, batch))
    for top_k in 0, 5:
        bench.read(torch.zeros(1, 50257, dtype=dtype), [(sampling(top_k=top_k), [1], 1)])


if __name__ == "__main__":
    capability = int(sys.argv[1])
    triton.runtime.driver.set_active(AbsentGpu(capability))
    JITFunction.__getitem__ = compile_only
    if capability in (80, 90):  # one with and one without the copy engine and chained launches
        launch_everything()
        launch_adapters()
    if capability == 90:
        launch_fusion()
    else:
        launch_what_every_gpu_needs()
    if capability == 100:  # where an fp32 tile could become TF32
        launch_general("portable", ["group"])
