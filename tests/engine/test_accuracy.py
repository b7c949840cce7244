"""Logprobs against transformers."""

import json
import os
from pathlib import Path

import models
import pytest
import torch
from models import PROSE, SMOLLM2, random_tokens, reference_logprobs
from transformers import AutoModelForCausalLM, AutoTokenizer

from isotoken import LLM, SamplingParams


def errors(llm, tokens, reference):
    """Ours less the reference's, for each next token and the top 20 beside it."""
    [result] = llm.generate([tokens], SamplingParams(echo=True, logprobs=20, max_tokens=0))
    tops = result.prompt_top_logprobs[1:]
    ids = torch.tensor([[token, *top] for token, top in zip(tokens[1:], tops, strict=True)])
    pairs = zip(result.prompt_logprobs[1:], tops, strict=True)
    ours = torch.tensor([[logprob, *top.values()] for logprob, top in pairs], dtype=torch.float64)
    return ours - reference[:-1].gather(1, ids), ids


def test_smollm2_on_the_cpu_is_within_a_thousandth():
    tokens = AutoTokenizer.from_pretrained(SMOLLM2).encode(PROSE * 10)
    with LLM(SMOLLM2, device="cpu") as llm:
        error, _ = errors(llm, tokens, reference_logprobs(SMOLLM2, tokens))
    print(f"largest error over {len(tokens)} tokens: {error.abs().max():.1e}")
    assert len(tokens) > 512
    assert error.abs().max() < 1e-3


def test_each_family_in_fp32_is_within_a_thousandth(tiny, device):
    tokens = random_tokens(0, 1100)
    with LLM(tiny, device=device, dtype="float32", kv_cache_tokens=2048) as llm:
        error, _ = errors(llm, tokens, reference_logprobs(tiny, tokens))
    assert error.abs().max() < 1e-3


LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 256,
}


@pytest.mark.parametrize(
    "variant",
    [
        {"dtype": torch.float16},
        {"dtype": torch.float32, "shard": "100KB"},
        {"num_key_value_heads": 6, "tie_word_embeddings": True},
        {"num_key_value_heads": 1, "head_dim": 6},
        {"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4, "factor": 3.0}},
        {"rope_parameters": LLAMA3_ROPE},
    ],
    ids=lambda variant: "-".join(variant),
)
def test_checkpoints_of_other_kinds_are_within_a_thousandth(tmp_path, variant):
    folder, tokens = models.write_tiny(tmp_path, "llama", **variant), random_tokens(0, 600)
    with LLM(folder, device="cpu") as llm:
        error, _ = errors(llm, tokens, reference_logprobs(folder, tokens))
    assert error.abs().max() < 1e-3


@pytest.mark.parametrize("penalty", [1.0, 1.5, 0.8])
def test_greedy_tokens_with_a_repetition_penalty_are_those_of_transformers(tiny, penalty):
    prompt = random_tokens(1, 30)
    model = AutoModelForCausalLM.from_pretrained(tiny, dtype=torch.float32, use_kernels=False)
    expected = model.generate(
        torch.tensor([prompt]),
        do_sample=False,
        max_new_tokens=60,
        repetition_penalty=penalty,
        suppress_tokens=[330, 331, 332],  # beyond the tokenizer, so we never draw them
    )
    with LLM(tiny, device="cpu") as llm:
        params = SamplingParams(temperature=0, max_tokens=60, repetition_penalty=penalty)
        assert (
            prompt + llm.generate([prompt], params)[0].outputs[0].token_ids == expected[0].tolist()
        )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_the_gpus_error_is_at_most_one_and_a_half_times_that_of_transformers(tmp_path, dtype):
    folder = Path(os.environ.get("ISOTOKEN_TEST_CUT_MODEL") or models.write_cut_smollm2(tmp_path))
    tokens = json.loads((folder / "prose.json").read_text())
    exact = reference_logprobs(folder, tokens)
    with LLM(folder, device="cuda", dtype=dtype, kv_cache_tokens=8192) as llm:
        ours, ids = errors(llm, tokens, exact)
    theirs = (reference_logprobs(folder, tokens, dtype, "cuda") - exact)[:-1].gather(1, ids)
    ours, theirs = ours.square().mean().sqrt(), theirs.square().mean().sqrt()
    print(f"RMS error over {len(tokens)} tokens in {dtype}: ours {ours:.4f}, theirs {theirs:.4f}")
    assert ours <= 1.5 * theirs
