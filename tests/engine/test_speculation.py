"""Speculation guesses well, stops when it does not pay, and never shows in a reply."""

import random
from dataclasses import replace
from functools import partial
from itertools import takewhile

import pytest
from models import random_tokens, sentencepiece_tokenizer, write_draft, write_tiny
from traffic import kept_and_wasted, overlap_as_on_a_gpu, record_chains, record_steps

from isotoken import LLM, SamplingParams, StartupError
from isotoken.engine.schedule.sequence import Sequence
from isotoken.engine.speculation.cost import on_cpu, on_gpu
from isotoken.engine.speculation.ngram import Lookup
from isotoken.engine.speculation.speculator import Pace, Record, guess_prices

LONG = {"max_tokens": 200, "ignore_eos": True, "logprobs": 1}


@pytest.fixture(scope="module")
def start(tiny_llama, device):
    return lambda **options: LLM(tiny_llama, device=device, kv_cache_tokens=4096, **options)


@pytest.fixture(scope="module")
def plain(start):
    return start()


@pytest.fixture(scope="module", params=["waiting", "overlapping"])
def self_drafted(start, tiny_llama, request):
    llm = start(spec_model=tiny_llama, spec_tokens=6)
    llm.engine.overlap = request.param == "overlapping"
    return llm


@pytest.mark.parametrize(
    ("tokens", "expected"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 1, 2], [3, 4, 5, 6]),
        ([1, 2, 3, 9, 9, 9, 9, 8, 2, 3, 4, 1, 2, 3], [9, 9, 9, 9]),  # the longer match wins
        ([1, 2, 3, 1, 2, 4, 5, 6, 7, 1, 2], [4, 5, 6, 7]),  # and then the later one
        ([5, 1, 2, 1, 2], [1, 2, 1, 2]),
        ([0xD800, 0xD800, 0xD800], [0xD800] * 4),
        ([1, 2, 3, 2], []),
        ([1], []),
    ],
)
def test_lookup_continues_the_best_earlier_match_whichever_tokens_are_guesses(tokens, expected):
    lookup = Lookup()
    for known in range(1, len(tokens) + 1):
        sequence = Sequence(tokens[:known], 0, 99, tentative=tokens[known:])
        lookup.add(sequence, None)
        lookup.guess({sequence: 4})
        assert sequence.tentative == tokens[known:] + expected


def test_guesses_that_are_always_right_never_make_the_device_wait(start, plain):
    llm = start(spec_method="ngram")
    overlap_as_on_a_gpu(llm)
    chains = record_chains(llm)
    params = SamplingParams(seed=0, logit_bias={9: 100}, **LONG)
    assert llm.generate([[9] * 9], params) == plain.generate([[9] * 9], params)
    stats = llm.engine.stats
    assert stats.steps == 2 + 198 // 5 + 1 and stats.accepted_guesses == stats.guesses
    assert kept_and_wasted(chains) == (stats.steps - 2, 0)


def test_a_reply_may_end_anywhere_inside_a_chain(start, plain):
    llm = start(spec_method="ngram")
    overlap_as_on_a_gpu(llm)
    chains = record_chains(llm)
    for count in range(1, 20):
        at_once = {"min_tokens": count, "logit_bias": {9: 50, 8: 100}, "stop_token_ids": [8]}
        for ending in {"max_tokens": count, "logit_bias": {9: 50}}, at_once:
            params = SamplingParams(seed=0, **LONG | ending)
            assert llm.generate([[9] * 9], params) == plain.generate([[9] * 9], params)
    assert min(kept_and_wasted(chains)) > 10 and llm.engine.stats.used_blocks == 0


@pytest.mark.parametrize("delay", [0, 0.09, 0.45, 1])
@pytest.mark.parametrize("chance", [0.1, 0.3, 0.6, 0.9, 0.97, 0.995])
def test_the_pace_is_the_one_that_draws_fastest(chance, delay):
    """Against a count of tokens and steps, over spans of four guesses that are right at random."""
    draw = random.Random(0)
    runs = [len(list(takewhile(lambda _: draw.random() < chance, range(5)))) for _ in range(20000)]
    tokens = sum(min(run, 4) + 1 for run in runs)
    misses = sum(run < 5 for run in runs)
    speeds = {
        Pace.PLAIN: 1,
        Pace.WAIT: tokens / (len(runs) * (1.04 + delay)),
        Pace.CHAIN: tokens / ((len(runs) + misses) * 1.04),
    }
    record = Record(1e6 * chance, 1e6 * (1 - chance))
    assert record.pace([0.01] * 4, delay) == max(speeds, key=speeds.get)


def test_a_draft_shares_the_noise_the_penalties_and_the_decay(plain, self_drafted):
    settings = {"frequency_penalty": 0.5, "top_p": 0.99, "top_p_decay": 0.998, "n": 2}
    before = self_drafted.engine.stats
    [result] = self_drafted.generate([[5]], SamplingParams(**LONG, **settings))  # unseeded
    after = self_drafted.engine.stats
    seed = result.outputs[0].seed
    assert [result] == plain.generate([[5]], SamplingParams(seed=seed, **LONG, **settings))
    assert after.guesses - before.guesses == after.accepted_guesses - before.accepted_guesses > 300
    assert after.steps - before.steps < 40


def record_stalls(llm):
    """From now on, the returned list gains each wait for a step with no later one behind it."""
    runners = llm.engine.runner, llm.engine.speculator._drafter._runner
    steps = [record_steps(llm, runner) for runner in runners]
    stalls = []

    def reading(read, trunk, masks):
        launched = read(trunk, masks)
        place = sum(map(len, steps))

        def wait():
            stalls.extend([place] if place == sum(map(len, steps)) else [])
            launched.wait()

        return replace(launched, wait=wait)

    for runner in runners:
        runner.read = partial(reading, runner.read)
    return stalls


@pytest.mark.parametrize("most", [1, 4])
def test_a_draft_idles_the_device_only_to_start_and_end(start, plain, tiny_llama, tmp_path, most):
    llm = start(spec_model=write_draft(tiny_llama, tmp_path), spec_tokens=most)
    llm.engine.speculator._drafter.cost = 0
    stalls = record_stalls(llm)
    params = SamplingParams(seed=3, **LONG)
    counts = {}
    for llm.engine.overlap in False, True:
        stalls.clear()
        assert llm.generate([[5]], params) == plain.generate([[5]], params)
        counts[llm.engine.overlap] = len(stalls)
    stats = llm.engine.stats
    assert 100 < stats.accepted_guesses < stats.guesses
    assert counts[True] == 2 and counts[False] > 100


@pytest.mark.parametrize("family", ["llama", "qwen3_5_text", "gemma4_text"])
@pytest.mark.parametrize("overlap", [False, True])
def test_each_guess_is_what_the_draft_would_draw_there(tiny_of, device, tmp_path, family, overlap):
    """Against the draft served alone, with the reply so far as its prompt."""
    draft = write_draft(tiny_of(family), tmp_path)
    options = {"device": device, "kv_cache_tokens": 4096}
    guessed = []
    with LLM(tiny_of(family), spec_model=draft, **options) as llm:
        llm.engine.overlap = overlap
        llm.engine.speculator._drafter.cost = 0
        read = llm.engine.runner.read

        def reading(trunk, masks):
            guessed.extend((list(s.tokens), s.tentative) for s, *_ in trunk.spans if s.tentative)
            return read(trunk, masks)

        llm.engine.runner.read = reading
        prompts = [random_tokens(index, 50 + index) for index in range(3)]
        llm.generate(prompts, SamplingParams(seed=2, max_tokens=90, ignore_eos=True))
        assert 50 < llm.engine.stats.accepted_guesses < llm.engine.stats.guesses
    with LLM(draft, **options) as alone:
        each = [SamplingParams(seed=2, max_tokens=len(own), ignore_eos=True) for _, own in guessed]
        results = alone.generate([tokens for tokens, _ in guessed], each)
    assert [own for _, own in guessed] == [result.outputs[0].token_ids for result in results]


def test_a_reply_may_end_anywhere_inside_a_run_of_guesses(plain, self_drafted):
    [whole] = plain.generate([[5]], SamplingParams(seed=4, **LONG))[0].outputs
    words = [text for text in whole.text[8:40] if text.isascii() and text.isprintable()]
    endings = [
        *({"max_tokens": count} for count in range(1, 12)),
        *({"stop_token_ids": [token]} for token in whole.token_ids[:12]),
        *({"stop": word} for word in words),
    ]
    for ending in endings:
        params = SamplingParams(seed=4, **LONG | ending)
        assert self_drafted.generate([[5]], params) == plain.generate([[5]], params)


def test_guesses_fill_the_context_to_its_last_position(plain, self_drafted):
    seed = int(self_drafted.engine.overlap)  # `plain` must not have the prompt cached
    prompt = random_tokens(seed, 1260)
    params = SamplingParams(seed=1, **LONG | {"max_tokens": 20})
    assert self_drafted.generate([prompt], params) == plain.generate([prompt], params)


def test_guesses_that_a_grammar_forbids_do_no_harm(plain, self_drafted):
    params = SamplingParams(seed=1, n=8, max_tokens=90, structured_outputs={"regex": "[a-z ]{50}"})
    before = self_drafted.engine.stats
    assert self_drafted.generate([[5]], params) == plain.generate([[5]], params)
    after = self_drafted.engine.stats
    assert after.guesses - before.guesses > after.accepted_guesses - before.accepted_guesses


def test_a_useless_draft_is_rarely_asked(start, plain, tiny_qwen3):
    llm = start(spec_model=tiny_qwen3)
    params = SamplingParams(temperature=0, seed=0, **LONG)
    assert llm.generate([[5]], params) == plain.generate([[5]], params)
    assert 1 < llm.engine.stats.guesses < 30


def test_guessing_backs_off_after_misses_and_returns_later():
    record = Record()
    assert record.worth([0.2] * 4) == 4
    for _ in range(20):
        record.note(guessed=4, accepted=0)
    assert record.worth([0.2] * 4) == 0
    for _ in range(30):
        record.note(guessed=0, accepted=0)
    assert record.worth([0.2] * 4) == 1


@pytest.mark.parametrize("device", [on_cpu, on_gpu])
@pytest.mark.parametrize("running", [1, 2, 4, 8, 64, 256])
@pytest.mark.parametrize("right", [0, 2, 5, 9, 10])
def test_the_number_of_guesses_is_the_one_that_draws_fastest(device, running, right):
    step_time = partial(device, 3.4e9, 24)
    chance = (right + 1.6) / 12

    def speed(count):
        return sum(chance**n for n in range(count + 1)) / step_time(running * (1 + count))

    prices = guess_prices(step_time, running, most=8, cost=0)
    assert Record(right, 10 - right).worth(prices) == max(range(9), key=speed)


def test_a_dear_draft_is_used_unless_the_cpu_has_no_arithmetic_to_spare():
    prices = partial(guess_prices, partial(on_cpu, 3.4e9, 24), most=4, cost=1)
    assert Record(right=10).worth(prices(running=1)) > 0
    assert Record(right=10).worth(prices(running=64)) == 0


def test_a_draft_with_another_vocabulary_is_refused(tiny_llama, tmp_path):
    wider = write_tiny(tmp_path / "wider", "llama", vocab_size=400)
    sentencepiece_tokenizer().save_pretrained(wider)
    sentencepiece_tokenizer().save_pretrained(
        respelt := write_draft(tiny_llama, tmp_path / "other")
    )
    for draft in wider, respelt:
        with pytest.raises(StartupError, match="another vocabulary"):
            LLM(tiny_llama, spec_model=draft)


@pytest.mark.parametrize(
    "options",
    [
        {"spec_tokens": 3},
        {"spec_method": "eagle"},
        {"spec_method": "draft_model"},
        {"spec_method": "ngram", "spec_model": "x"},
        {"spec_method": "ngram", "spec_tokens": 0},
    ],
    ids=str,
)
def test_half_a_setting_is_refused(tiny_llama, options):
    with pytest.raises(StartupError, match="spec_"):
        LLM(tiny_llama, **options)
