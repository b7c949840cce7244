"""Beam search against transformers, and with penalties against a search that has no cache."""

import re

import pytest
import torch
from models import random_tokens, write_tiny
from traffic import among, crowd, generate, promised, record_steps
from transformers import AutoModelForCausalLM

from isotoken import LLM, RequestError, SamplingParams
from isotoken.engine.tasks.beam import BeamSearch

EOS = [2, *range(40, 75)]  # so many that beams finish at all lengths


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    changes = {"vocab_size": 330, "eos_token_id": EOS}
    return write_tiny(tmp_path_factory.mktemp("beams"), "llama", torch.float32, **changes)


@pytest.fixture(scope="module")
def llm(folder, device):
    with LLM(folder, device=device, kv_cache_tokens=8192, max_num_seqs=32) as llm:
        yield llm


@pytest.fixture(scope="module")
def model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, use_kernels=False)


def beams(llm, prompt, **fields):
    return llm.generate([prompt], SamplingParams(**fields))[0].outputs


def transformers_beams(model, prompt, width, max_tokens, **options):
    options |= {"num_beams": width, "num_return_sequences": width, "max_new_tokens": max_tokens}
    rows = model.generate(torch.tensor([prompt]), pad_token_id=2, **options)[:, len(prompt) :]
    ends = [next((i for i, t in enumerate(row) if t in EOS), len(row)) for row in rows.tolist()]
    return [row[: end + 1].tolist() for row, end in zip(rows, ends, strict=True)]


def test_it_returns_transformers_beams(llm, model):
    seen = set()
    for length_penalty in -1.0, 0.0, 1.0, 2.5:
        for early_stopping in False, True, "never":
            options = {"length_penalty": length_penalty, "early_stopping": early_stopping}
            found = []
            for seed, width in enumerate([2, 3, 5]):
                prompt = random_tokens(seed, 55)
                ours = beams(llm, prompt, n=width, use_beam_search=True, max_tokens=30, **options)
                found.append([output.token_ids for output in ours])
                assert found[-1] == transformers_beams(model, prompt, width, 30, **options)
            seen.add(str(found))
    assert len(seen) >= 5  # the options mattered


def test_the_widest_search_returns_transformers_beams(llm, model):
    ours = beams(llm, [9, 8, 7], n=32, beam_width=32, max_tokens=8)
    assert [output.token_ids for output in ours] == transformers_beams(model, [9, 8, 7], 32, 8)
    assert {output.seed for output in ours} == {None}
    for output in ours:
        assert output.finish_reason == ("stop" if output.token_ids[-1] in EOS else "length")


def reference_beams(model, prompt, width, steps, adjust):
    """(tokens, logprobs) of each beam, when no token ends one."""
    live = [([], [])]
    for _ in range(steps):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens for tokens, _ in live])).logits[:, -1]
        longer = [
            ([*tokens, token], [*logprobs, logprob])
            for (tokens, logprobs), row in zip(live, logits.double(), strict=True)
            for token, logprob in enumerate(adjust(row, tokens).log_softmax(0).tolist())
        ]
        live = sorted(longer, key=lambda beam: -sum(beam[1]))[:width]
    return live


@pytest.mark.parametrize(
    ("r", "f", "a"), [(1.8, 0.0, 0.0), (1.0, 0.9, 0.0), (1.0, 0.0, 1.5), (1.3, 0.4, -0.6)]
)
def test_masks_bias_and_penalties_follow_each_beams_own_history(llm, model, r, f, a):
    prompt = random_tokens(1, 58, vocabulary=12)
    allowed = list(range(8, 20))

    def adjust(z, output):
        z[9] += 1.5
        for token in set(prompt + output):
            z[token] = z[token] / r if z[token] > 0 else z[token] * r
            z[token] -= f * output.count(token) + a * (token in output)
        return torch.where(torch.isin(torch.arange(len(z)), torch.tensor(allowed)), z, -torch.inf)

    fields = {"n": 4, "beam_width": 4, "max_tokens": 14, "logprobs": 0, "logit_bias": {9: 1.5}}
    fields |= {"allowed_token_ids": allowed, "logprobs_mode": "processed"}
    penalties = {"repetition_penalty": r, "frequency_penalty": f, "presence_penalty": a}
    ours = beams(llm, prompt, **fields, **penalties)
    expected = reference_beams(model, prompt, 4, 14, adjust)
    assert [output.token_ids for output in ours] == [tokens for tokens, _ in expected]
    for output, (_, logprobs) in zip(ours, expected, strict=True):
        assert output.token_logprobs == pytest.approx(logprobs, abs=1e-3)
    assert ours[0].token_ids != beams(llm, prompt, **fields)[0].token_ids


def test_raw_logprobs_and_the_echo_are_those_of_scoring(llm):
    prompt = random_tokens(2, 70)
    scoring = {"echo": True, "logprobs": 2}
    params = SamplingParams(n=2, beam_width=3, max_tokens=9, repetition_penalty=2.0, **scoring)
    [result] = llm.generate([prompt], params)
    for output in result.outputs:
        [echo] = llm.generate([prompt + output.token_ids], SamplingParams(max_tokens=0, **scoring))
        assert echo.prompt_logprobs == result.prompt_logprobs + output.token_logprobs
        assert echo.prompt_top_logprobs == result.prompt_top_logprobs + output.top_logprobs


@pytest.mark.parametrize("mode", ["raw", "processed"])
def test_a_narrow_search_reports_as_many_top_logprobs_as_were_asked_for(llm, mode):
    fields = {"beam_width": 2, "max_tokens": 3, "ignore_eos": True}
    [output] = beams(llm, [5], logprobs=20, logprobs_mode=mode, **fields)
    assert list(map(len, output.top_logprobs)) == [20] * 3
    assert output.token_ids == beams(llm, [5], **fields)[0].token_ids


def test_stops_min_tokens_and_grammars_apply_to_each_beam(llm):
    fields = {"n": 4, "beam_width": 4, "max_tokens": 30, "length_penalty": 0.0}
    assert min(len(output.token_ids) for output in beams(llm, [5], **fields)) < 6
    assert min(len(output.token_ids) for output in beams(llm, [5], min_tokens=6, **fields)) > 6
    stopped = beams(llm, [5], stop=["e", "t"], ignore_eos=True, **fields)
    assert "stop" in [output.finish_reason for output in stopped]
    assert not re.search("[et]", "".join(output.text for output in stopped))
    texts = [o.text for o in beams(llm, [5], structured_outputs={"regex": "[0-9]{3}"}, **fields)]
    assert len(texts) == 4
    assert all(re.fullmatch("[0-9]{3}", text) for text in texts)


def test_a_search_with_fewer_outcomes_than_n_returns_those_there_are(llm):
    outputs = beams(llm, [5], n=4, beam_width=4, max_tokens=1, allowed_token_ids=[7, 8])
    assert sorted(output.token_ids for output in outputs) == [[7], [8]]


def test_beams_share_their_blocks_and_compute_one_position_a_round(llm):
    engine = llm.engine
    steps = record_steps(llm)
    used = []
    params = SamplingParams(beam_width=8, max_tokens=20, ignore_eos=True)
    engine.add(engine.intake.request(random_tokens(3, 650), params.per_prompt(1)[0]))
    while engine.busy:
        engine.step()
        used.append(engine.stats.used_blocks)
    assert sum(steps) == 650 + 19 * 8
    assert max(used) <= 10 + 8  # the prompt's full blocks, and one for each beam
    assert used[-1] == 0


def record_rounds(monkeypatch):
    """From now on, whether the device's guess held, for each round that it decided."""
    held = []
    follow = BeamSearch._follow_device

    def recording(search, going_on):
        is_decided = search.round and search.round.outcome
        result = follow(search, going_on)
        held.extend([result] if is_decided else [])
        return result

    monkeypatch.setattr(BeamSearch, "_follow_device", recording)
    return held


def test_a_search_launches_each_step_before_it_has_seen_the_last(llm, monkeypatch):
    monkeypatch.setattr(llm.engine, "overlap", True)
    held = record_rounds(monkeypatch)
    steps = record_steps(llm)
    beams(llm, random_tokens(4, 70), beam_width=4, max_tokens=30, ignore_eos=True)
    assert held == [True] * 28  # all but the first, which forks, and the last
    assert steps == [70] + [4] * 29


@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3_5_text"])
@pytest.mark.parametrize(
    "capacity",
    [{}, {"max_num_seqs": 7}, {"max_num_batched_tokens": 9}, {"kv_cache_tokens": 768}],
    ids=str,
)
def test_running_ahead_changes_no_bit(tiny_of, device, family, capacity, monkeypatch):
    settings = [
        {"beam_width": 2, "ignore_eos": True},
        {"beam_width": 2, "stop_token_ids": list(range(100, 160)), "length_penalty": 3}
        | {"early_stopping": "never"},
        {"beam_width": 3, "repetition_penalty": 1.5, "frequency_penalty": 0.3, "ignore_eos": True},
        {"beam_width": 3, "structured_outputs": {"regex": "([a-c]{2}x|[0-9]y)+"}},
        {"beam_width": 5, "stop": ["e"], "early_stopping": "never", "echo": True},
        # The stop token is soon the likeliest, and the device does not know that it ends a beam.
        {"beam_width": 5, "allowed_token_ids": [7, 8, 9, 10], "frequency_penalty": 0.5}
        | {"stop_token_ids": [10], "min_tokens": 9, "early_stopping": "never", "length_penalty": 3},
    ]
    shared = {"n": 2, "max_tokens": 80, "logprobs": 2, "logprobs_mode": "processed"}
    requests = [
        (random_tokens(length, length), SamplingParams(**shared, **own))
        for length, own in zip([64, 64, 127, 127, 3, 60], settings, strict=True)
    ]
    options = {"kv_cache_tokens": 8192, "max_num_batched_tokens": 256, "max_model_len": 256}
    with LLM(tiny_of(family), device=device, **options | capacity) as llm:
        llm.engine.overlap = False
        results = generate(llm, requests)
        more = SamplingParams(seed=0, max_tokens=2, logprobs=2)
        sequels = [(each.prompt_token_ids + each.outputs[0].token_ids, more) for each in results]
        expected = among(llm, sequels, [])
        llm.reset_prefix_cache()
        llm.engine.overlap = True
        held = record_rounds(monkeypatch)
        assert among(llm, requests, crowd(0, 4)) == list(map(promised, results))
        assert among(llm, sequels, []) == expected  # from the pages that the beams left
        assert llm.engine.stats.used_blocks == 0
    assert set(held) == (set() if family == "qwen3_5_text" else {False, True})


def test_width_one_is_ordinary_sampling(llm):
    fields = {"seed": 3, "n": 2, "top_k": 20, "presence_penalty": 1.0}
    assert beams(llm, [5], beam_width=1, **fields) == beams(llm, [5], **fields)


def test_a_width_that_can_never_fit_is_refused(folder):
    with pytest.raises(RequestError, match=r"beam_width: is 4, but only 2 .* --max-num-seqs"):
        beams(LLM(folder, device="cpu", max_num_seqs=2), [5], n=4, use_beam_search=True)


@pytest.mark.parametrize(
    "fields",
    [
        {"temperature": 0.5},
        {"top_k": 5},
        {"top_p": [1.0, 0.9]},
        {"min_p": 0.1},
        {"top_p_decay": 0.9},
        {"best_of": 3},
        {"n": 4},
        {"use_beam_search": False},
    ],
    ids=str,
)
def test_what_beams_cannot_honour_is_refused_by_name(fields):
    with pytest.raises(RequestError) as refusal:
        SamplingParams.checked(beam_width=3, **fields)
    assert [refusal.value.param] == list(fields)
