"""The central test: a reply is the same bits alone and under every disturbance.

Each test also checks that its disturbance really happened.
"""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import families
import pytest
import torch
import traffic
from models import TINY_LENGTH, random_tokens, write_draft, write_wide_tokenizer
from traffic import (
    alone,
    among,
    crowd,
    generate,
    kept_and_wasted,
    overlap_as_on_a_gpu,
    plain_probes,
    probes,
    promised,
    record_chains,
    record_copies,
    record_steps,
)

from isotoken import LLM, SamplingParams
from isotoken.engine.grammar import masks
from isotoken.engine.schedule.padding import Ladder

LLAMA_8B_LAYER = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 1,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": TINY_LENGTH,
    "dtype": "bfloat16",
}


# Gemma 2 has windows, and Qwen3.5 recurrent states.
IN_FULL = "cpu-llama", "cpu-gemma2", "cuda-gemma2", "cuda-qwen3_5_text", "cuda-8b"
# A CPU is slow to put states through every disturbance, so they meet those that go back to one.
OF_STATES = (
    "test_on_prefix_cache_hits",
    "test_on_a_prefix_that_was_cached_by_decoding",
    "test_whether_forks_copy_their_blocks_or_masks_come_late",
    "test_with_chains_of_guesses",
    "test_echoing_generated_ids_returns_the_generated_logprobs",
)


def pytest_generate_tests(metafunc):
    """Every model meets the disturbances all at once, and some also meet each in turn."""
    every = families.ALL | families.HYBRID
    names = [f"{device}-{family}" for device in ("cpu", "cuda") for family in every]
    names += ["cuda-8b", "portable-8b"]
    everything = metafunc.config.getoption("every_family")
    if not everything and metafunc.function is not test_under_all_disturbances_at_once:
        of_states = metafunc.function.__name__ in OF_STATES
        names = [*IN_FULL, "cpu-qwen3_5_text"] if of_states else IN_FULL
    cases = [pytest.param(n, marks=() if "cpu" in n else pytest.mark.gpu) for n in names]
    metafunc.parametrize("options", cases, indirect=True, scope="module")


@pytest.fixture(scope="module")
def options(request, tiny_of, tmp_path_factory):
    device, model = request.param.split("-")
    shared = {"device": device, "kv_cache_tokens": 32768, "max_num_batched_tokens": 2048}
    if device == "portable":
        shared |= {"device": "cuda", "portable": True}
    if model != "8b":
        return {"model": str(tiny_of(model)), **shared}
    folder = tmp_path_factory.mktemp("llama-8b-layer")
    (folder / "config.json").write_text(json.dumps(LLAMA_8B_LAYER))
    write_wide_tokenizer(folder, LLAMA_8B_LAYER["vocab_size"])
    return {"model": str(folder), "load_format": "dummy", **shared}


@pytest.fixture(scope="module")
def quiet(options):
    """An engine with no prefix cache, so that every run really computes."""
    with LLM(**options, enable_prefix_caching=False) as llm:
        yield llm


@pytest.fixture(scope="module")
def expected(quiet):
    return alone(quiet, probes())


@pytest.fixture
def start(options, quiet):
    """Starts another engine, and checks that its fingerprint is the same."""
    started = []

    def start(**changes):
        started.append(LLM(**options | changes))
        assert started[-1].fingerprint == quiet.fingerprint
        return started[-1]

    yield start
    for llm in started:
        llm.close()


def test_under_all_disturbances_at_once(start, quiet, expected):
    assert among(quiet, probes(), crowd(0, 60)) == expected
    capacity = {"kv_cache_tokens": TINY_LENGTH, "max_num_batched_tokens": 47, "max_num_seqs": 12}
    llm = start(**capacity, spec_method="ngram", enforce_eager=True, threads=1)
    overlap_as_on_a_gpu(llm)
    chains = record_chains(llm)
    steps = record_steps(llm)
    copies = record_copies(llm)
    # The crowd has no seeds, and windows free their blocks, so one crowd may preempt nothing.
    for seed in range(1, 6):
        assert among(llm, probes(), crowd(seed, 20, max_tokens=70 * seed)) == expected
        if llm.engine.stats.preemptions:
            break
    cold, warm = (generate(llm, probes()[4:5])[0] for _ in range(2))
    assert [promised(cold), promised(warm)] == expected[4:5] * 2
    repeating = traffic.repeating()[:1]
    assert among(llm, repeating, crowd(0, 3)) == alone(quiet, repeating)
    stats = llm.engine.stats
    assert max(steps) == 47 and warm.usage.cached_tokens == 448 and copies
    assert stats.preemptions and 0 < stats.accepted_guesses < stats.guesses
    assert min(kept_and_wasted(chains)) > 0


def test_under_load(quiet, expected):
    for seed, count in enumerate([0, 3, 40, 100]):
        before = quiet.engine.stats.steps
        assert among(quiet, probes(), crowd(seed, count), seed) == expected
        assert quiet.engine.stats.steps - before < 24 * len(probes())


def test_at_every_padded_size(start, expected):
    llm = start(enable_prefix_caching=False)
    ladder = Ladder(2048)
    steps = record_steps(llm)
    prompt, params = probes()[1]
    for size in (size for size in ladder.sizes if size > 64):
        spare = size - len(prompt)
        fillers = [
            (random_tokens(size, length), SamplingParams(max_tokens=1))
            for length in (spare // 2, spare - spare // 2)
        ]
        assert promised(generate(llm, [*fillers, (prompt, params)])[-1]) == expected[1]
    for size in ladder.up_to(256):
        decoders = [
            ([5 + i], SamplingParams(max_tokens=6, ignore_eos=True)) for i in range(size - 1)
        ]
        assert promised(generate(llm, [*decoders, (prompt, params)])[-1]) == expected[1]
    assert set(steps) >= set(ladder.sizes)


@pytest.mark.parametrize("budget", [1, 7, 64, 100, 513])
def test_for_every_chunking(start, expected, budget):
    llm = start(max_num_batched_tokens=budget)
    steps = record_steps(llm)
    assert among(llm, probes(), crowd(budget, 3)) == expected
    assert max(steps) == budget


def test_on_prefix_cache_hits(start, expected):
    llm = start()
    cold = generate(llm, probes())
    warm = generate(llm, probes())
    assert (
        [promised(result) for result in cold] == [promised(result) for result in warm] == expected
    )
    assert not any(result.usage.cached_tokens for result in cold)
    # A hit stops short of the first position to be read, which for the echo is position 0.
    hits = [result.usage.cached_tokens for result in warm]
    assert hits == [0, 0, 0, 64, 448, 960, 0, 0, 64, 0, 0, 0, 0, 128]


def test_on_a_prefix_that_was_cached_by_decoding(start, quiet):
    llm = start()
    prompt = random_tokens(0, 40)
    params = SamplingParams(seed=1, max_tokens=100, ignore_eos=True, logprobs=2)
    longer = prompt + llm.generate([prompt], params)[0].outputs[0].token_ids
    [result] = llm.generate([longer], params)
    assert result.usage.cached_tokens == 128
    assert [promised(result)] == alone(quiet, [(longer, params)])


def test_as_one_of_a_prompts_rollouts(start, quiet):
    llm = start()
    llm.engine.overlap = True
    fields = {"max_tokens": 8, "ignore_eos": True, "logprobs": 2}
    prompts = [random_tokens(length, length) for length in (128, 150) for _ in range(3)]
    twins = [(prompt, SamplingParams(seed=i, **fields)) for i, prompt in enumerate(prompts)]
    results = generate(llm, twins)
    assert [promised(result) for result in results] == alone(quiet, twins)
    hits = [64, 128] if llm.engine.runner.layout.state_blocks else [127, 149]
    assert [result.usage.cached_tokens for result in results[2::3]] == hits


@pytest.mark.parametrize("overlap", [False, True])
def test_after_preemption(start, quiet, expected, overlap):
    llm = start(kv_cache_tokens=TINY_LENGTH)
    llm.engine.overlap = overlap
    growers = [
        (random_tokens(i, 60), SamplingParams(seed=i, max_tokens=150, logprobs=1, **settings))
        for i, settings in enumerate(traffic.SETTINGS * 2)
    ]
    assert among(llm, growers + probes(), crowd(0, 10)) == among(quiet, growers, []) + expected
    assert llm.engine.stats.preemptions >= 5
    assert llm.engine.stats.used_blocks == 0


def test_with_few_slots_and_requests_that_come_and_go(start, expected):
    llm = start(max_num_seqs=3)
    engine = llm.engine
    step = llm.engine.step
    aborted = []
    engine.overlap = True

    def step_with_a_visitor():
        if len(aborted) < 60 and engine.stats.steps % 3 == 0:
            visitor = traffic.admit(llm, *crowd(len(aborted), 1)[0])
            engine.add(visitor)
            aborted.append(visitor.id)
            engine.abort(aborted[len(aborted) // 2])
        return [update for update in step() if update.request_id not in aborted]

    engine.step = step_with_a_visitor
    assert among(llm, probes(), []) == expected
    assert len(aborted) > 20
    assert engine.stats.used_blocks == 0


def delay_masks(llm, monkeypatch):
    """In every third step a mask is late. The returned list gains its sequence."""
    in_time = masks.Masks._in_time
    late = []

    def impatient(self, guides):
        ready = in_time(self, guides)
        if ready and llm.engine.stats.steps % 3 == 0:
            late.append(sequence := next(iter(ready)))
            del ready[sequence]
        return ready

    monkeypatch.setattr(masks.Masks, "_in_time", impatient)
    return late


@pytest.mark.parametrize("overlap", [False, True])
def test_whether_forks_copy_their_blocks_or_masks_come_late(start, expected, overlap, monkeypatch):
    llm = start()
    llm.engine.overlap = overlap
    copies = record_copies(llm)
    late = delay_masks(llm, monkeypatch)
    assert among(llm, probes(), crowd(1, 10)) == expected
    assert len(late) > 5
    assert len(copies) > 5


@pytest.mark.parametrize("held", [1, 3])
def test_when_streamed(quiet, expected, held):
    engine = quiet.engine
    given = probes()
    requests = [replace(traffic.admit(quiet, *probe), stream=True) for probe in given]
    updates = {request.id: [] for request in requests}
    for request in requests:
        engine.add(request)
    while engine.busy:
        for update in engine.step(hold=engine.stats.steps % held > 0):
            updates[update.request_id].append(update)
    results = [
        own[-1].selection or quiet._result(prompt, request, joined(own))
        for (prompt, _), request, own in zip(given, requests, updates.values(), strict=True)
    ]
    assert list(map(promised, results)) == expected
    assert max(map(len, updates.values())) >= 24 // held


def joined(updates):
    """A stream's updates as one."""
    choices = {}
    for output in (output for update in updates for output in update.outputs):
        if so_far := choices.get(output.index):
            columns = "text", "token_ids", "token_logprobs", "top_logprobs"
            sums = {name: getattr(so_far, name) + getattr(output, name) for name in columns}
            output = replace(output, **sums)
        choices[output.index] = output
    outputs = [choices[index] for index in sorted(choices)]
    return replace(updates[-1], outputs=outputs, prompt_logprobs=updates[0].prompt_logprobs)


@pytest.fixture(params=["ngram", "draft"])
def speculation(request, options, tmp_path):
    if request.param == "ngram":
        return {"spec_method": "ngram"}
    return {"spec_model": write_draft(options["model"], tmp_path)}


@pytest.mark.parametrize(
    ("overlap", "changes"),
    [
        (False, {"spec_tokens": 1}),
        (True, {"spec_tokens": 7, "max_num_batched_tokens": 21}),
        (True, {"kv_cache_tokens": TINY_LENGTH, "max_num_seqs": 12}),
    ],
    ids=["shallow", "deep-and-chunked", "preempted"],
)
def test_with_speculation(start, expected, speculation, overlap, changes):
    llm = start(**speculation, **changes)
    llm.engine.overlap = overlap
    assert alone(llm, probes()) == expected
    others = crowd(0, 25, max_tokens=70) + traffic.swelling(12) + traffic.repeating()[:2]
    assert among(llm, probes(), others) == expected
    stats = llm.engine.stats
    assert 5 < stats.accepted_guesses < stats.guesses
    assert stats.preemptions or "kv_cache_tokens" not in changes
    assert stats.used_blocks == 0


def test_with_chains_of_guesses(start, quiet, monkeypatch):
    requests = traffic.repeating()
    expected = among(quiet, requests, [])
    llm = start(spec_method="ngram", kv_cache_tokens=TINY_LENGTH, max_num_batched_tokens=93)
    overlap_as_on_a_gpu(llm)
    chains = record_chains(llm)
    assert alone(llm, requests) == expected
    assert min(kept_and_wasted(chains)) > 3
    chains.clear()
    late = delay_masks(llm, monkeypatch)
    assert among(llm, requests * 3, []) == expected * 3
    assert min(kept_and_wasted(chains)) > 0
    assert late and llm.engine.stats.preemptions and llm.engine.stats.used_blocks == 0


def test_for_any_number_of_threads_or_without_graphs(start, quiet, options, expected):
    if options["device"] == "cuda":
        llm = start(enforce_eager=True)
        assert len(llm.engine.runner.graphs) == 0 < len(quiet.engine.runner.graphs)
        assert among(llm, probes(), crowd(0, 20)) == expected
        return
    import numba

    for threads in 1, 2, 3:
        assert among(start(threads=threads), probes(), crowd(0, 20)) == expected
        assert numba.get_num_threads() == threads


def test_under_torchs_deterministic_algorithms(start, expected):
    torch.use_deterministic_algorithms(True)  # which also fills new tensors with NaN
    try:
        assert among(start(), probes(), crowd(0, 20)) == expected
    finally:
        torch.use_deterministic_algorithms(False)


def test_after_a_restart(options, quiet, expected):
    script = (
        "import json, sys, traffic, isotoken; llm = isotoken.LLM(**json.loads(sys.argv[1]));"
        "print(json.dumps([llm.fingerprint, traffic.among(llm, traffic.probes(), [])]))"
    )
    command = [sys.executable, "-c", script, json.dumps(options)]
    output = subprocess.check_output(command, cwd=Path(traffic.__file__).parent)
    assert json.loads(output) == [quiet.fingerprint, expected]


def test_echoing_generated_ids_returns_the_generated_logprobs(quiet):
    raw = [(prompt, params) for prompt, params in plain_probes() if params.logprobs_mode == "raw"]
    for (prompt, _), result in zip(raw, generate(quiet, raw), strict=True):
        choice = result.outputs[-1]
        scoring = SamplingParams(echo=True, logprobs=3, max_tokens=0)
        [scored] = quiet.generate([prompt + choice.token_ids], scoring)
        assert scored.prompt_logprobs[len(prompt) :] == choice.token_logprobs
        assert scored.prompt_top_logprobs[len(prompt) :] == choice.top_logprobs


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.5},
        {"temperature": 0},
        {"temperature": 1.3, "top_k": 40, "top_p": 0.9, "min_p": 0.01, "logit_bias": {7: 2.0}},
        {"allowed_token_ids": list(range(5, 90)), "top_p": 0.8},
        {"beam_width": 2, "temperature": 0},
    ],
    ids=lambda fields: "-".join(fields),
)
def test_echoing_returns_the_generated_processed_logprobs_too(quiet, fields):
    prompt = random_tokens(0, 60)
    fields = {"echo": True, "logprobs": 3, "logprobs_mode": "processed", **fields}
    [result] = quiet.generate([prompt], SamplingParams(max_tokens=12, ignore_eos=True, **fields))
    [choice] = result.outputs
    [scored] = quiet.generate([prompt + choice.token_ids], SamplingParams(max_tokens=0, **fields))
    assert scored.prompt_logprobs == result.prompt_logprobs + choice.token_logprobs
    assert scored.prompt_top_logprobs == result.prompt_top_logprobs + choice.top_logprobs


def test_a_call_with_many_prompts_holds_up_no_other(quiet):
    engine = quiet.engine
    short = SamplingParams(max_tokens=1)
    slots = engine.runner.capacity.sequences
    for _ in range(4 * slots):
        engine.add(replace(traffic.admit(quiet, [5], short), call=-1))
    engine.add(last := traffic.admit(quiet, [6], short))
    engine.step()
    scheduled = list(engine.milestones.scheduled)
    engine.reset()
    assert scheduled.index(last.id) == slots // 4


def test_the_same_comparison_sees_differences_without_deterministic_mode(options, quiet):
    if options["device"] == "cuda" and "load_format" not in options:
        pytest.skip("cuBLAS has no reason to split such narrow products")
    with LLM(**options, deterministic=False, enable_prefix_caching=False) as llm:
        assert llm.fingerprint != quiet.fingerprint
        assert among(llm, plain_probes(), crowd(0, 150)) != alone(llm, plain_probes())
