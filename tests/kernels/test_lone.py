"""A step of lone tokens has one kernel from RoPE to the merge, and the same bits."""

from dataclasses import replace
from itertools import chain

import numpy as np
import pytest
import torch
from harness import OneSequence, ints, noise, ops_for, rows_of, same_bits
from kernel_checks import AttentionCase

from isotoken.kernels.cache import lay_out
from isotoken.kernels.ops import (
    BLOCK,
    NO_WINDOW,
    AttentionSpec,
    BatchFormat,
    Heads,
    KvSpec,
    Spans,
    Tiling,
)

POSITIONS = [0, 1, 63, 64, 65, 300, 511, 512, 513, 1023, 1100, 9000]


@pytest.mark.parametrize(
    ("spans", "size", "mix"),
    [
        ([(5, 1, [1]), (70, 1, [2, 3])], 8, "lone"),
        ([(70, 1, [1, 2]), (80, 1, [1, 3])], 8, "lone"),  # a page that neither writes
        ([(63, 1, [1]), (64, 1, [1, 2])], 8, "split"),  # one reads what the other writes
        ([(70, 1, [1, 2]), (70, 1, [1, 3]), (70, 1, [1, 4])], 8, "split"),  # siblings
        ([(5, 2, [1])], 8, "split"),
        ([(5, 1, [1])], 16, "split"),
        ([(5, 1, [1]), (0, 5, [2])], 8, "any"),
        ([(5, 1, [1])], 32, "any"),  # so many rows always have a whole tile, but for padding
    ],
)
def test_a_step_is_lone_only_if_no_span_reads_what_it_writes(spans, size, mix):
    tiling = Tiling(16, split_tokens=4, split_tile=4, max_parts=64, crowd=3, lone_rows=8)
    heads = Heads(2, 1, 16)
    packer = BatchFormat(lay_out([KvSpec(heads)], lambda _: 4096), lambda _: tiling, 4, 128)
    starts, counts, tables = zip(*spans, strict=True)
    starts, counts = ints(starts), ints(counts)
    described = Spans(starts * 0, starts, counts, ints([0] * sum(counts)), ints([*chain(*tables)]))
    assert packer.pack(described, size).mix == mix
    assert mix in packer.mixes(size)
    arrivals = packer.batch_of(described, size, torch.device("cpu")).tiles[heads].arrivals
    assert arrivals.tolist() == [[0]] * size * (mix == "lone")


def both_ways(case, qkv):
    """The results and the cache, from the one kernel and from the three that it stands for."""
    ops = case.ops
    starts = ints(POSITIONS)
    pages = int((starts // BLOCK + 1).sum())
    blocks = np.random.default_rng(0).permutation(pages).astype(np.int32) + 1
    pool = OneSequence(ops, [KvSpec(case.heads)], range(pages + 1))
    packer = BatchFormat(pool.layout, ops.tiling, len(starts), max(POSITIONS) + 1)
    packed = packer.pack(Spans(starts * 0, starts, starts * 0 + 1, starts * 0, blocks), len(qkv))
    assert packed.mix == "lone"
    data = torch.from_numpy(packed.data).to(ops.device)
    for mix in "lone", "lone", "split":  # the second shows that the first left its counts at zero
        pool.arena.view(ops.dtype).normal_(generator=torch.Generator(ops.device).manual_seed(0))
        batch = packer.view(data, len(qkv), mix)
        rope = case.angles, case.norms
        result = ops.self_attend(rows_of(ops, qkv), *rope, pool.caches[0], batch, case.spec)
        yield result[: len(starts)], pool.arena[1:].view(ops.dtype).clone()


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("heads", "window", "dtype", "feature"),
    [
        (Heads(16, 8, 128), NO_WINDOW, torch.bfloat16, "head norms"),
        (Heads(14, 2, 64), 700, torch.float16, "sinks"),
        (Heads(4, 4, 256, cap=4.0), 70, torch.bfloat16, "normed values"),
        (Heads(12, 1, 128), 1, torch.bfloat16, "no rotation"),
    ],
    ids=str,
)
def test_the_one_kernel_has_the_bits_of_the_three(heads, window, dtype, feature):
    ops = ops_for("cuda", dtype)
    sinks = 3 * noise(9, heads.query) if feature == "sinks" else None
    case = AttentionCase(ops, dtype, 16, heads, window, sinks=sinks, checked=True)
    turns = noise(2, max(POSITIONS) + 1, heads.width // 2)
    case.angles = torch.cat([turns.cos(), turns.sin()], 1).to(ops.device)
    case.norms = replace(case.norms, values=feature == "normed values")
    if feature == "no rotation":
        case.angles = case.norms = None
    case.qkv[4, -1] = float("inf")
    *lone, (expected, cache) = both_ways(case, case.qkv)
    assert expected[4].isnan().any() and expected[5:].isfinite().all()
    for result, stored in lone:
        assert same_bits(result.nan_to_num(7), expected.nan_to_num(7))
        assert same_bits(stored.nan_to_num(7), cache.nan_to_num(7))


@pytest.mark.hopper
@pytest.mark.parametrize("tokens", [1, 256], ids=["lone", "whole"])
def test_no_page_is_overwritten_while_it_is_being_read(tokens):
    """Every span has the same 67 pages, which the L2 cache gives back as fast as can be."""
    ops = ops_for("cuda")
    heads = Heads(32, 8, 128)
    ops.choose_attention([KvSpec(heads)])
    count = 256 if tokens == 1 else 8
    blocks = ints([[*range(1, 68), *range(68 + 5 * i, 73 + 5 * i)] for i in range(count)])
    starts = ints([67 * BLOCK + 8] * count)
    blocks = blocks[:, : (starts[0] + tokens - 1) // BLOCK + 1].ravel()
    pool = OneSequence(ops, [KvSpec(heads)], range(blocks.max() + 1))
    pool.arena.view(ops.dtype).normal_(generator=torch.Generator(ops.device).manual_seed(0))
    spans = Spans(starts * 0, starts, starts * 0 + tokens, ints([0] * count * tokens), blocks)
    apart = replace(ops.tiling(heads), crowd=10**6)
    packer = BatchFormat(pool.layout, lambda _: apart, count, 8192)
    batch = packer.batch_of(spans, count * tokens, ops.device)
    assert bool(len(batch.tiles[heads].arrivals)) == (tokens == 1)
    qkv = rows_of(ops, noise(0, count * tokens, 48 * 128))
    job = qkv, None, None, pool.caches[0], batch, AttentionSpec(0.09)
    results = (ops.self_attend(*job).view(torch.int16) for _ in range(300))
    first = next(results)
    assert first.any() and all(result.equal(first) for result in results)
