"""Compile every Triton kernel for a GPU that is not here: `python compile_kernels.py 90`.

The backend runs as usual on host tensors, but each launch stops after compiling.
"""

import sys

import torch
import triton
from harness import Bench, batch_of, ops_for, sampling
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from isotoken.kernels.gpu import attention, matmul
from isotoken.kernels.ops import AttentionSpec, Epilogue, HeadNorms, Heads, Norm


class AbsentGpu:
    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)


def compile_only(kernel, grid):
    def launch(*args, **options):
        compiled = kernel.warmup(*args, grid=grid, **options)
        assert compiled.asm["cubin"]
        chained = "griddepcontrol.wait" in compiled.asm["ptx"]
        assert chained == options["launch_pdl"] == (sys.argv[1] == "90"), compiled.name
        print(compiled.name)

    return launch


def launch_layers(mode, heads, epilogue, centred):
    ops = ops_for("triton", torch.bfloat16, heads, mode)
    x = ops.new_rows(16, 112)
    gain = torch.ones(250, dtype=torch.bfloat16)
    bias = gain if centred else None
    weight = ops.pack(torch.zeros(250, 112, dtype=gain.dtype), bias, epilogue)
    for rows in 1 if mode == "portable" else 16, 256:
        matmul.candidates(weight, ops.dtype, rows)[0](x, weight)
    ops.linear(x, weight)
    ops.norm(x, x if centred else None, Norm(gain, 1e-5, bias, centred))
    ops.activated(x, epilogue.activation or "gelu")
    qkv = ops.new_rows(16, 10 * heads.width)
    cache = ops.new_cache(1, 2).layer(0)
    choice = attention.candidates(heads, ops.dtype)[0]
    ops.tiling = choice.tiling
    batch = batch_of(ops, [(0, 16)], [1])
    norms = HeadNorms(gain, gain, 1e-6)
    ops.rope_and_cache(qkv, None if centred else torch.zeros(64, heads.width), norms, cache, batch)
    choice(qkv, cache, batch, AttentionSpec(0.1))
    return ops, weight, batch


def launch_everything(dtype=torch.bfloat16):
    launch_layers("portable", Heads(6, 2, 24, cap=3.0), Epilogue("gelu_tanh", gated=True), True)
    launch_layers("deterministic", Heads(6, 2, 128, cap=50.0), Epilogue(cap=30.0), True)
    ops, weight, batch = launch_layers(
        "deterministic", Heads(6, 2, 72), Epilogue("silu", True), False
    )
    ops.copy_block(ops.new_cache(1, 2), 0, 1)
    bench = Bench(ops, 50257)
    ops.embed(weight, ops.exchange_tokens(bench.sampler.history, batch))
    for top_k in 0, 5:
        bench.read(torch.zeros(1, 50257, dtype=dtype), [(sampling(top_k=top_k), [1], 1)])


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGpu())
    JITFunction.__getitem__ = compile_only
    launch_everything()
