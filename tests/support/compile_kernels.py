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
from isotoken.kernels.ops import HeadNorms, Heads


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


def launch_everything(heads=Heads(query=6, kv=2, width=72), dtype=torch.bfloat16):  # noqa: B008
    ops = ops_for("triton", dtype, heads)
    x, gain = ops.new_rows(16, 100), torch.ones(100, dtype=dtype)
    weight = ops.pack(torch.zeros(250, 100, dtype=dtype))
    tiles = [tile for tile in matmul.candidates(dtype, 64, True) if isinstance(tile, matmul.Tile)]
    for tile in tiles[0], tiles[-1]:
        tile(x, weight.data)
    ops.norm(x, ops.norm(x, None, gain, 1e-5), gain, 1e-5)
    ops.linear(x, ops.pack(weight.data, gated=True))
    qkv, cache = ops.new_rows(16, 10 * heads.width), ops.new_cache(1, 2).layer(0)
    ops.copy_block(ops.new_cache(1, 2), 0, 1)
    choice = attention.candidates(heads, dtype)[0]
    ops.tiling = choice.tiling
    batch, norms = batch_of(ops, [(0, 16)], [1]), HeadNorms(gain, gain, 1e-6)
    ops.rope_and_cache(qkv, torch.zeros(64, heads.width), norms, cache, batch)
    choice(qkv, cache, batch)
    wide = ops_for("triton", dtype, Heads(query=6, kv=2, width=128))
    attention.candidates(wide._heads, dtype)[0](
        ops.new_rows(16, 1280), wide.new_cache(1, 2).layer(0), batch
    )
    bench = Bench(ops, 50257)
    ops.embed(weight, ops.exchange_tokens(bench.sampler.history, batch))
    for top_k in 0, 5:
        bench.read(torch.zeros(1, 50257, dtype=dtype), [(sampling(top_k=top_k), [1], 1)])


if __name__ == "__main__":
    triton.runtime.driver.set_active(AbsentGpu())
    JITFunction.__getitem__ = compile_only
    launch_everything()
