"""The model's kernels are right, and give a row the same bits whatever comes with it."""

import math
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch
from harness import SOME_HEADS, noise, ops_for, rows_of, same_bits
from kernel_checks import (
    AttentionCase,
    assert_close,
    check_epilogues,
    check_norms,
    check_product,
)

from isotoken.kernels.ops import NO_WINDOW, Heads


def pytest_generate_tests(metafunc):
    if "dtype" in metafunc.fixturenames:
        cases = [
            pytest.param(device, dtype, marks=[pytest.mark.gpu] * (device == "cuda"))
            for device in ("cpu", "hopper", "cuda")
            for dtype in (torch.bfloat16, torch.float16, torch.float32)
            if (device, dtype) != ("hopper", torch.float32)
        ]
        metafunc.parametrize(("device", "dtype"), cases, ids=str)


@pytest.fixture
def ops(device, dtype):
    return ops_for(device, dtype)


def test_a_product_is_right_and_the_same_at_every_batch_size(ops, dtype):
    for x, weight, whole in check_product(ops, dtype):
        for count in 1, 2, 3, 5, 6, 7, 13, 97:
            assert same_bits(
                ops.linear(rows_of(ops, x[3 : 3 + count]), weight), whole[3 : 3 + count]
            )


def test_a_cpu_product_is_one_chain_of_fused_multiply_adds():
    def rounded(value):  # to fp32, ties to even, in exact arithmetic
        unit = Fraction(2) ** (math.frexp(value)[1] - 24)
        return round(value / unit) * unit

    ops = ops_for("cpu")
    x = noise(0, 2, 300)
    weight = noise(1, 5, 300).bfloat16()
    actual = ops.linear(x, ops.pack(weight))
    for row, column in np.ndindex(2, 5):
        total = Fraction(0)
        for a, b in zip(x[row].tolist(), weight[column].tolist(), strict=True):
            total = rounded(Fraction(a) * Fraction(b) + total)
        assert actual[row, column].item() == total


def test_norms_biases_activations_gates_and_caps_are_right(ops, dtype):
    assert len([*check_norms(ops, dtype), *check_epilogues(ops, dtype)]) == 6


@pytest.mark.parametrize(
    ("heads", "window"), [(SOME_HEADS, NO_WINDOW), (SOME_HEADS, 1), (Heads(4, 2, 64, cap=4.0), 70)]
)
def test_attention_is_right_and_the_same_for_every_chunking(ops, dtype, heads, window):
    case = AttentionCase(ops, dtype, heads=heads, window=window, checked=True)
    whole = case.run([(0, 600)])
    assert_close(ops, whole, case.expected())
    for chunk in 1, 2, 5, 63, 64, 65, 511:
        spans = [(start, min(chunk, 600 - start)) for start in range(0, 600, chunk)]
        assert same_bits(case.run(spans, padding=chunk % 7), whole), chunk


def test_heads_of_512_with_normed_values_are_right_and_the_same_for_every_chunking(ops, dtype):
    case = AttentionCase(ops, dtype, 140, Heads(4, 1, 512), scale=0.04, checked=True)
    case.norms = replace(case.norms, values=True)
    whole = case.run([(0, 140)])
    assert_close(ops, whole, case.expected())
    assert same_bits(case.run([(0, 1), (1, 130), (131, 8), (139, 1)], padding=2), whole)


def test_a_layer_that_stores_nothing_reads_the_keys_of_another(ops, dtype):
    case = AttentionCase(ops, dtype, length=100)
    expected = case.run([(0, 100)])
    before = case.sequence.arena.clone()
    queries = rows_of(ops, case.qkv[:, : SOME_HEADS.query * SOME_HEADS.width])
    batch = case.sequence.batch([(0, 100)])
    ops.rope_and_cache(queries, case.angles, case.norms, case.cache, batch, store=False)
    assert same_bits(ops.attend(queries, case.cache, batch, case.spec), expected)
    assert torch.equal(case.sequence.arena, before)


def test_blocks_are_copied_and_cleared_and_the_rest_are_untouched(ops):
    arena = (100 * noise(0, 5, 17 * 1024)).to(ops.device, torch.int8).view(torch.uint8)
    expected = arena[[0, 3, 2, 3, 4]]
    expected[[2, 4]] = 0
    pairs = torch.tensor([[3, 3, 0], [1, 3, 0]], dtype=torch.int32, device=ops.device)
    ops.copy_blocks(arena, *pairs)
    ops.clear_blocks(arena, torch.tensor([4, 2], dtype=torch.int32, device=ops.device))
    assert torch.equal(arena, expected)


@pytest.mark.parametrize("stale", [float("nan"), float("inf"), 3e38, 6e4])
def test_what_a_block_held_before_cannot_reach_its_next_owner(ops, dtype, stale):
    case = AttentionCase(ops, dtype, length=200, checked=True)
    clean = case.run([(0, 70)])
    case.run([(0, 200)], source=torch.full(case.qkv.shape, stale))
    assert same_bits(case.run([(0, 69), (69, 1)]), clean)


def test_a_nan_value_reaches_the_queries_that_see_it_and_no_others(ops, dtype):
    case = AttentionCase(ops, dtype, length=100, checked=True)
    clean = case.run([(0, 100)])
    case.qkv[40, -1] = float("nan")
    out = case.run([(0, 100)])
    assert same_bits(out[:40], clean[:40])
    assert out[40:].isnan().any(dim=1).all()
