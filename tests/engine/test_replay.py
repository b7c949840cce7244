"""Replay gives the bits that generating gave, in a few steps, and never believes a claim."""

import pytest
from models import random_tokens
from traffic import FEATURES, SETTINGS, admit, promised, record_steps

from isotoken import LLM, SamplingParams

LONG = {"max_tokens": 600, "ignore_eos": True}  # more than one span of guesses
CASES = [
    *({"max_tokens": 90, **settings} for settings in SETTINGS + FEATURES),
    {"top_p_decay": 0.9, "top_p_min": 0.3, "top_p_reset_ids": 6, "logit_bias": {6: 4.0}, **LONG},
    {"frequency_penalty": 0.1, "repetition_penalty": 1.1, "logprobs_mode": "processed", **LONG},
    {"min_tokens": 20, "logit_bias": {2: 100.0}, "max_tokens": 90},
    {"stop": ["e", "t"], "stop_token_ids": [9], "min_tokens": 5, "n": 3, "max_tokens": 90},
    {"structured_outputs": {"regex": "[a-z]{3}(,[0-9]{2}){400}"}, "max_tokens": 530},
    {"max_tokens": 1},
    {"max_tokens": 0, "echo": True},
]
REQUESTS = [
    (random_tokens(index, 1 + 37 * index % 140), SamplingParams(seed=index, logprobs=2, **case))
    for index, case in enumerate(CASES)
]


@pytest.fixture(scope="module")
def llm(tiny_llama, device):
    with LLM(tiny_llama, device=device, kv_cache_tokens=16384, max_num_batched_tokens=1024) as llm:
        yield llm


def run(llm, requests, claims=None):
    """For each request, what its candidates drew, and all that is promised of its reply."""
    admitted = [admit(llm, *request) for request in requests]
    if claims is not None:
        admitted = list(map(llm.engine.intake.replay, admitted, claims))
    return [
        (
            update.candidates or [output.token_ids for output in update.outputs],
            promised(llm._result(request.prompt, request, update)),
        )
        for request, update in zip(admitted, llm._run(admitted), strict=True)
    ]


@pytest.fixture(scope="module")
def generated(llm):
    return run(llm, REQUESTS)


@pytest.mark.parametrize(("overlap", "budget"), [(False, 1024), (True, 1024), (True, 23)])
def test_a_true_claim_gives_the_generated_bits(tiny_llama, device, generated, overlap, budget):
    capacity = {"kv_cache_tokens": 1280, "max_num_batched_tokens": budget}
    with LLM(tiny_llama, device=device, **capacity) as llm:
        llm.engine.overlap = overlap
        assert run(llm, REQUESTS, [drawn for drawn, _ in generated]) == generated
        assert llm.engine.stats.used_blocks == 0


@pytest.mark.parametrize("overlap", [False, True])
def test_a_replay_survives_preemption(tiny_llama, device, overlap):
    settings = {"frequency_penalty": 0.1, "top_p_decay": 0.999, "n": 2, "logprobs": 1}
    requests = [([5, 6], SamplingParams(seed=1, max_tokens=800, ignore_eos=True, **settings))]
    with LLM(tiny_llama, device=device, kv_cache_tokens=1280, max_num_batched_tokens=999) as llm:
        llm.engine.overlap = overlap
        [expected] = run(llm, requests)
        before = llm.engine.stats.preemptions
        assert run(llm, requests, [expected[0]]) == [expected]
        assert llm.engine.stats.preemptions > before


def test_each_position_is_computed_once_in_spans_of_hundreds(llm, generated):
    steps = record_steps(llm)
    for request, (drawn, _) in zip(REQUESTS, generated, strict=True):
        if request[1].beam_width is None:
            llm.engine.reset()
            steps.clear()
            run(llm, [request], [drawn])
            assert len(steps) <= -(-max(map(len, drawn), default=0) // 512) or not drawn[0]
            assert sum(steps) <= sum(len(request[0]) + len(tokens) - 1 for tokens in drawn)


@pytest.mark.parametrize("case", [-7, -3])  # the second has a grammar
def test_a_false_claim_ends_with_the_true_token_where_it_departs(llm, generated, case):
    [true], _ = generated[case]
    claims = [
        (at, [*true[:at], wrong, *true[at + 1 :]])
        for at in (0, 100, 511, 512, len(true) - 1)
        for wrong in (true[at] ^ 1, 2, 10**30, -1)
        if wrong != true[at]
    ]
    claims += [(0, []), (40, true[:40]), (len(true) - 1, true + true)]
    replayed = run(llm, [REQUESTS[case]] * len(claims), [[claim] for _, claim in claims])
    assert [drawn for drawn, _ in replayed] == [[true[: at + 1]] for at, _ in claims]


def test_the_losers_of_best_of_are_reported_in_the_order_of_their_seeds(llm):
    settings = {"seed": 3, "max_tokens": 8}
    [(candidates, _)] = run(llm, [([5], SamplingParams(best_of=4, **settings))])
    [plain] = llm.generate([[5]], SamplingParams(n=4, **settings))
    assert candidates == [output.token_ids for output in plain.outputs]
