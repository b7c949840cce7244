"""A tensor core product whose fp32 sums are kept."""

import torch
import triton
import triton.language as tl


@triton.jit
def _product(x, w, out, n, k, ROWS: tl.constexpr):
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(1) * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros((ROWS, 64), tl.float32)
    for at in range(0, k, 16):
        xs = tl.load(x + rows * k + at + tl.arange(0, 16)[None, :])
        total = tl.dot(xs, tl.load(w + columns * k + at + tl.arange(0, 16)[:, None]), total)
    tl.store(out + rows * n + columns, total)


def on_gpu(x, weight, rows):
    """Hopper takes another instruction for a tile of 16 rows than for one of 64."""
    out = torch.empty(len(x), len(weight), device="cuda")
    _product[len(x) // rows, len(weight) // 64](x.cuda(), weight.cuda(), out, *weight.shape, rows)
    return out
