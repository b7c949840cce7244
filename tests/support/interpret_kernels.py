"""Run the Triton kernels under TRITON_INTERPRET=1: `python interpret_kernels.py CHECK`."""

import sys

import numpy as np
import torch
from harness import SOME_HEADS, ops_for
from kernel_checks import AttentionCase, assert_close, check_norm_and_gate, check_product
from sampler_cases import everything_read

from isotoken.kernels.gpu import attention


def layers():
    ops = ops_for("triton")
    assert len(list(check_product(ops, torch.float32))) == 3
    check_norm_and_gate(ops, torch.float32)


def paged_attention():
    ops = ops_for("triton")
    ops._attention = attention.Attention(SOME_HEADS, *[attention.Tile(n, 4, 2) for n in (256, 16)])
    ops.tiling = ops._attention.tiling
    case = AttentionCase(ops, torch.float32, length=530)
    spans = [(0, 509), (509, 5), (514, 15), (529, 1)]  # whole and split, across a segment's border
    assert_close(case.run(spans, padding=3), case.expected())


def sampler():
    for seed in range(2):
        shape = {"seed": seed, "vocabulary": 9001, "rows": 24}
        actual = everything_read(ops_for("triton"), **shape)
        for row, expected in enumerate(everything_read(ops_for("cpu"), **shape)):
            assert actual[row] == expected, (seed, row, actual[row], expected)


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        {"layers": layers, "attention": paged_attention, "sampler": sampler}[sys.argv[1]]()
