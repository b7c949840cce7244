"""Every stage of the sampler against its float64 formula."""

import formulas
import numpy as np
import pytest
import torch
from harness import Bench, mask_of, noise, ops_for, sampling
from hypothesis import given, settings
from hypothesis import strategies as st
from sampler_cases import KINDS, logits_of

from isotoken.kernels.ops import BAD_LOGITS, NOTHING_ALLOWED

VOCABULARIES = 49_152, 50_257, 128_256, 262_144
SMALL = 50_257


@pytest.fixture(scope="module", params=VOCABULARIES)
def sized(request, device):
    return Bench(ops_for(device), request.param), request.param


@pytest.fixture(scope="module")
def bench(device):
    return Bench(ops_for(device), SMALL)


def read_one(bench, logits, tokens=(5,), prompt_length=1, **fields):
    return bench.read(logits[None], [(sampling(**fields), list(tokens), prompt_length)])[0]


TOKENS = st.lists(st.integers(0, 30), min_size=1, max_size=60)
ADJUSTMENTS = st.fixed_dictionaries(
    {},
    optional={
        "repetition_penalty": st.floats(0.2, 5),
        "frequency_penalty": st.floats(-2, 2),
        "presence_penalty": st.floats(-2, 2),
        "prompt_ignore_length": st.integers(0, 70),
        "logit_bias": st.dictionaries(st.integers(0, 30), st.floats(-20, 20), max_size=5),
        "allowed_token_ids": st.lists(st.integers(0, 40), max_size=30).map(lambda ids: [*ids, 41]),
        "min_tokens": st.integers(0, 40),
        "stop_token_ids": st.lists(st.integers(0, 30), max_size=4),
    },
)
TRUNCATIONS = st.fixed_dictionaries(
    {"temperature": st.floats(0.05, 2)},
    optional={
        "min_p": st.floats(0, 1),
        "top_k": st.integers(-1, 200) | st.integers(200, 300_000),
        "top_p": st.floats(0, 1) | st.floats(0.9, 1),
        "top_p_decay": st.floats(0.9, 1),
        "top_p_min": st.floats(0, 0.8),
        "top_p_reset_ids": st.integers(0, 30),
    },
)


@settings(max_examples=15)
@given(kind=st.sampled_from(KINDS), seed=st.integers(0, 999), fields=TRUNCATIONS)
def test_raw_logprobs_are_the_log_softmax_whatever_the_settings(sized, kind, seed, fields):
    bench, vocabulary = sized
    logits = logits_of(kind, seed, vocabulary)
    reading = read_one(bench, logits, logprobs=20, presence_penalty=1.0, **fields)
    expected = formulas.log_softmax(logits.double().numpy())
    assert list(reading.top) == np.argsort(-logits.numpy(), kind="stable")[:20].tolist()
    np.testing.assert_allclose(list(reading.top.values()), expected[list(reading.top)], atol=4e-6)
    assert (
        reading.logprob == reading.raw_logprob == pytest.approx(expected[reading.token], abs=4e-6)
    )


@settings(max_examples=30)
@given(seed=st.integers(0, 999), tokens=TOKENS, split=st.integers(1, 60), fields=ADJUSTMENTS)
def test_masks_bias_and_penalties_follow_their_formulas(sized, seed, tokens, split, fields):
    bench, vocabulary = sized
    logits = noise(seed, vocabulary) - 12
    prompt_length = min(split, len(tokens))
    logits[:31] = noise(seed + 1, 31) * 3  # the tokens in play are among the likeliest
    fields |= {"logprobs": 20, "logprobs_mode": "processed"}
    reading = read_one(bench, logits, tokens, prompt_length, **fields)
    z = formulas.scores(logits, sampling(**fields), tokens, prompt_length)
    expected = formulas.log_softmax(z)
    best = np.sort(expected)[::-1][:20]
    np.testing.assert_allclose(list(reading.top.values()), best[best > -np.inf], atol=1e-4)
    np.testing.assert_allclose(list(reading.top.values()), expected[list(reading.top)], atol=1e-4)
    assert reading.logprob == pytest.approx(expected[reading.token], abs=1e-4)


@settings(max_examples=40)
@given(kind=st.sampled_from(KINDS), seed=st.integers(0, 999), tokens=TOKENS, fields=TRUNCATIONS)
def test_truncation_keeps_what_a_sort_keeps(sized, kind, seed, tokens, fields):
    bench, vocabulary = sized
    logits = logits_of(kind, seed, vocabulary)
    chosen = sampling(**fields)
    reading = read_one(bench, logits, tokens, logprobs=1, logprobs_mode="processed", **fields)
    z = logits.double().numpy()
    p = formulas.top_p(chosen, tokens[1:])
    # The best token's logprob reveals the mass that was kept. fp32 may put a token that lies
    # within 1e-6 of a threshold on either side of it.
    fewest, most = (formulas.kept(z, chosen, p, slack) for slack in (-1e-6, 1e-6))
    high, low = (formulas.distribution(z, ids, chosen.temperature).max() for ids in (fewest, most))
    assert list(reading.top) == [most[0]]
    assert low - 3e-6 <= reading.top[most[0]] <= high + 3e-6
    assert reading.token in most


@pytest.mark.parametrize(
    ("fields", "count"),
    [({"top_k": 7}, 7), ({"top_p": 0.5, "top_k": 16}, 8), ({"top_p": 9.5 / SMALL}, 10)],
)
def test_among_ties_the_lowest_ids_are_kept(bench, fields, count):
    logits = logits_of("equal", 0, SMALL)
    reading = read_one(bench, logits, logprobs=20, logprobs_mode="processed", **fields)
    assert reading.top == dict.fromkeys(range(count), pytest.approx(-np.log(count)))
    assert reading.token < count


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0},
        {"temperature": 1e-30},
        {"temperature": 5e-324},
        {"temperature": 1e-30, "top_p": 0.9},
        {"top_p": 0},
        {"top_p": 1e-30},
        {"top_k": 1},
        {"min_p": 1},
    ],
    ids=str,
)
@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_extreme_settings_give_the_greedy_token(bench, fields, mode):
    logits = noise(0, SMALL) * 3
    reading = read_one(bench, logits, logprobs=2, logprobs_mode=mode, **fields)
    assert reading.token == logits.argmax()
    assert (reading.logprob == 0) == (mode == "processed")


@pytest.mark.parametrize("penalty", [5e-324, 1e300])
def test_an_extreme_repetition_penalty_gives_a_legal_token(bench, penalty):
    logits = torch.full((SMALL,), 1e20)
    logits[4] = -1e20
    fields = {"repetition_penalty": penalty, "allowed_token_ids": [4, 5], "top_p": 0.9}
    reading = read_one(bench, logits, [4, 5], logprobs=0, logprobs_mode="processed", **fields)
    assert (reading.token, reading.logprob) == (5, 0)


def test_a_certain_tokens_logprob_is_plus_zero(bench):
    logits = torch.full((SMALL,), -1000.0)
    logits[7] = -0.0
    reading = read_one(bench, logits, logprobs=1)
    assert repr((reading.logprob, reading.top)) == "(0.0, {7: 0.0})"


def test_greedy_takes_the_lowest_id_on_a_tie(bench):
    logits = noise(0, SMALL)
    logits[[40_000, 9000, 9001]] = 9
    assert read_one(bench, logits, temperature=0).token == 9000


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_a_masked_token_never_wins(bench, top_p):
    logits = torch.full((16, SMALL), 1e30)
    logits[:, SMALL - 1] = -1e30
    cases = [(sampling(seed=seed, temperature=2, top_p=top_p), [1], 1) for seed in range(16)]
    masks = dict.fromkeys(range(16), mask_of([SMALL - 1], SMALL))
    assert {reading.token for reading in bench.read(logits, cases, masks)} == {SMALL - 1}


def test_an_id_beyond_the_tokenizer_never_wins(device):
    logits = noise(0, SMALL)
    logits[50_000:] = 100
    bench = Bench(ops_for(device), SMALL, drawable=50_000)
    assert read_one(bench, logits, temperature=0).token == logits[:50_000].argmax()


@pytest.mark.parametrize("top_p", [1.0, 0.9])
def test_a_bad_row_fails_alone(bench, top_p):
    logits = noise(0, 6, SMALL)
    usual = sampling(top_p=top_p, logprobs=3)
    cases = [(usual, [1], 1)] * 5 + [(sampling(allowed_token_ids=[2], min_tokens=1), [1], 1)]
    clean = bench.read(logits, cases)
    logits[1, 123] = np.nan
    logits[2] = np.nan
    logits[3, -1] = np.inf
    logits[4] = -np.inf
    readings = bench.read(logits, cases)
    assert readings[0] == clean[0]
    assert [reading.token for reading in readings[1:]] == [BAD_LOGITS] * 4 + [NOTHING_ALLOWED]
