"""The floor against figures worked out by hand."""

import pytest

from isotoken.benchmarks.support.floor import floor_seconds
from isotoken.benchmarks.support.workloads import LLAMA_8B, LLAMA_8B_W4A16, QWEN3_06B, QWEN3_30B_A3B

# Llama 3 8B's 8,030,261,248 parameters, less its embedding, its head and 65 norms.
HEAD = 128_256 * 4096
TRUNK = 8_030_261_248 - 2 * HEAD - 65 * 4096
WEIGHT_BYTES = 2 * (TRUNK + HEAD)
TOKEN_BYTES = 128 * 1024


def test_a_lone_request_is_bound_by_reading_the_weights_and_its_cache_for_each_token():
    moved = 256 * WEIGHT_BYTES + TOKEN_BYTES * sum(range(128, 384))
    assert floor_seconds(LLAMA_8B, [(128, 256)]) == pytest.approx(moved / 3e12)
    assert floor_seconds(LLAMA_8B, [(128, 256)]) == pytest.approx(1.28, abs=0.005)


def test_a_head_may_be_wider_than_its_share_of_the_model():
    weights = 2 * 596_049_920  # Qwen3 0.6B's, in bytes
    token = 112 * 1024
    assert floor_seconds(QWEN3_06B, [(1, 1)]) == pytest.approx((weights + token) / 3e12, rel=1e-3)


def test_long_prompts_are_bound_by_products_and_causal_attention():
    attention = 32 * 32 * (4 * 128) * sum(range(1, 4097))  # layers, heads, a pair, pairs
    operations = 16 * (2 * TRUNK * 4096 + 2 * HEAD + attention)
    assert floor_seconds(LLAMA_8B, [(4096, 1)] * 16) == pytest.approx(operations / 800e12)


def test_requests_share_the_weights_until_each_ends():
    moved = 3 * WEIGHT_BYTES + TOKEN_BYTES * ((10 + 11 + 12) + (20 + 21))
    assert floor_seconds(LLAMA_8B, [(10, 3), (20, 2)]) == pytest.approx(moved / 3e12)


def test_a_request_beyond_those_that_run_at_once_reads_the_weights_again():
    extra = floor_seconds(LLAMA_8B, [(1, 1)] * 257) - floor_seconds(LLAMA_8B, [(1, 1)] * 256)
    assert extra == pytest.approx((WEIGHT_BYTES + TOKEN_BYTES) / 3e12)


def test_packed_weights_count_with_their_scales():
    moved = TRUNK * (64 + 2) / 128 + 2 * HEAD + TOKEN_BYTES
    assert floor_seconds(LLAMA_8B_W4A16, [(1, 1)]) == pytest.approx(moved / 3e12)


def test_one_token_reads_only_its_own_experts():
    active = 3.35e9 - 151_936 * 2048  # those of Qwen3 30B-A3B, less its embedding
    assert floor_seconds(QWEN3_30B_A3B, [(1, 1)]) == pytest.approx(2 * active / 3e12, rel=0.01)


def test_a_shared_prompt_is_computed_and_read_once():
    moved = 2 * WEIGHT_BYTES + TOKEN_BYTES * (10 + 10 + 8)
    assert floor_seconds(LLAMA_8B, [(10, 2)] * 8, repeats=8) == pytest.approx(moved / 3e12)
