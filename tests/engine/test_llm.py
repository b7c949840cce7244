"""The public `LLM`, on a tiny model."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
import torch
from dialects import TEMPLATES
from models import TINY_LENGTH, random_tokens
from safetensors.torch import load_file, save_file
from traffic import crowd, generate, promised, record_steps

from isotoken import LLM, GenerationError, RequestError, SamplingParams

EOS = 2


@pytest.fixture(scope="module")
def llm(tiny_llama, device):
    with LLM(tiny_llama, device=device, kv_cache_tokens=8192, max_num_batched_tokens=256) as llm:
        yield llm


def choices(llm, prompt="The kettle", **fields):
    return llm.generate(prompt, SamplingParams(**fields))[0].outputs


def test_prompts_come_in_any_shape(llm):
    params = SamplingParams(seed=1)
    [expected] = llm.generate("The kettle", params)
    ids = expected.prompt_token_ids
    for shape in ["The kettle"], ids, [ids], np.array([ids]), torch.tensor(ids), (tuple(ids),):
        assert [promised(result) for result in llm.generate(shape, params)] == [promised(expected)]
    assert len(expected.outputs[0].token_ids) == 16
    assert llm.generate([]) == []


def test_per_prompt_values_equal_separate_requests(llm):
    seeds = [7692698082559361259, 5]
    penalties = [1.5, 1.0]
    params = SamplingParams(seed=torch.tensor(seeds), repetition_penalty=np.array(penalties))
    together = [result.outputs for result in llm.generate(["a", "b"], params)]
    rows = zip("ab", seeds, penalties, strict=True)
    assert together == [choices(llm, text, seed=s, repetition_penalty=r) for text, s, r in rows]
    assert together[0][0].seed == seeds[0]


def test_all_64_bits_of_a_seed_count(llm):
    seeds = 0, 1, 2**32 + 1, 2**63 + 1, 2**64 - 1
    assert len({tuple(choices(llm, seed=seed)[0].token_ids) for seed in seeds}) == len(seeds)
    assert choices(llm, seed=-5) == choices(llm, seed=2**64 - 5)


def test_each_choice_replays_alone_from_its_reported_seed(llm):
    outputs = choices(llm, n=5, logprobs=1, frequency_penalty=0.5)
    assert len({tuple(output.token_ids) for output in outputs}) == 5
    for output in outputs:
        replayed = choices(llm, seed=output.seed, logprobs=1, frequency_penalty=0.5)
        assert replayed == [replace(output, index=0)]


def test_a_prompt_with_part_of_its_reply_continues_the_same_sample(llm):
    [whole] = choices(llm, [5, 6], seed=3, max_tokens=20, ignore_eos=True)
    [rest] = choices(llm, [5, 6, *whole.token_ids[:8]], seed=3, max_tokens=12, ignore_eos=True)
    assert rest.token_ids == whole.token_ids[8:]


@pytest.mark.parametrize("reporting", [{}, {"logprobs": 0, "logprobs_mode": "processed"}], ids=str)
def test_best_of_returns_the_candidates_with_the_best_mean_raw_logprob(llm, reporting):
    shared = {"seed": 4, "temperature": 0.7, "top_k": 5}
    candidates = choices(llm, n=12, logprobs=0, **shared)
    ranked = sorted(candidates, key=lambda one: -math.fsum(one.token_logprobs) / len(one.token_ids))
    [result] = llm.generate("The kettle", SamplingParams(n=3, best_of=12, **shared, **reporting))
    assert [(c.index, c.seed) for c in result.outputs] == [(i, ranked[i].seed) for i in range(3)]
    assert (result.outputs[0].token_logprobs is not None) == bool(reporting)
    assert result.usage.completion_tokens == sum(len(one.token_ids) for one in candidates)


def test_choices_share_the_prompts_cache_even_without_prefix_caching(tiny_llama):
    with LLM(tiny_llama, device="cpu", enable_prefix_caching=False) as llm:
        steps = record_steps(llm)
        for _ in range(2):
            llm.generate(random_tokens(0, 650), SamplingParams(n=8, max_tokens=1))
    assert sum(steps) == 2 * (650 + 7)


def test_a_cache_salt_keeps_prefixes_apart(llm):
    prompt = random_tokens(9, 70)
    results = [llm.generate(prompt, SamplingParams(cache_salt=salt)) for salt in ("a", "b", "a")]
    assert [result.usage.cached_tokens for [result] in results] == [0, 0, 64]


def test_eos_is_counted_but_not_shown_and_waits_for_min_tokens(llm):
    eager = {"logit_bias": {EOS: 100}, "logprobs": 0, "skip_special_tokens": False}
    [at_once] = choices(llm, **eager)
    assert (at_once.token_ids, at_once.text, at_once.finish_reason) == ([EOS], "", "stop")
    assert len(at_once.token_logprobs) == 1
    assert choices(llm, min_tokens=5, **eager)[0].token_ids.index(EOS) == 5
    [ignoring] = choices(llm, ignore_eos=True, max_tokens=2, **eager)
    assert (ignoring.text, ignoring.finish_reason) == ("</s></s>", "length")


def test_stop_tokens_and_strings_end_a_reply(llm):
    [a] = llm.generate("a")[0].prompt_token_ids
    only_a = {"allowed_token_ids": [a]}
    for fields, text, count in [
        ({"stop_token_ids": [a]}, "", 1),
        ({"stop_token_ids": [a], "include_stop_str_in_output": True}, "a", 1),
        ({"stop": "aaa"}, "", 3),
        ({"stop": ["b", "aaa"], "include_stop_str_in_output": True}, "aaa", 3),
        ({"stop": "aa", "min_tokens": 4}, "aaa", 5),
    ]:
        [choice] = choices(llm, **only_a, **fields)
        assert (choice.text, len(choice.token_ids), choice.finish_reason) == (text, count, "stop")


def test_a_reply_may_fill_the_context_exactly(llm):
    [choice] = choices(llm, [5] * (TINY_LENGTH - 3), ignore_eos=True)
    assert (len(choice.token_ids), choice.finish_reason) == (3, "length")
    [scored] = llm.generate([5] * TINY_LENGTH, SamplingParams(echo=True, logprobs=0, max_tokens=0))
    assert len(scored.prompt_logprobs) == TINY_LENGTH
    [single] = llm.generate([5], SamplingParams(echo=True, logprobs=0, max_tokens=0))
    assert single.prompt_logprobs == [None]


def test_truncation_happens_only_on_request_and_keeps_the_end(llm):
    prompt = random_tokens(0, 2000)
    for keep, kept in (10, 10), (-1, TINY_LENGTH - 4):
        [result] = llm.generate(prompt, SamplingParams(truncate_prompt_tokens=keep, max_tokens=4))
        assert result.prompt_token_ids == prompt[-kept:]
    [result] = llm.generate(
        "abc", SamplingParams(truncate_prompt_tokens=2, echo=True, max_tokens=0)
    )
    assert result.outputs[0].text == "bc"


@pytest.mark.parametrize(
    ("param", "prompt", "fields"),
    [
        ("prompt", "", {}),
        ("prompt", [333], {}),
        ("prompt", [5, -1], {}),
        ("prompt", [5, True], {}),
        ("prompt", None, {}),
        ("prompt", "\ud800", {}),
        ("prompt", [5] * TINY_LENGTH, {}),
        ("prompt", "x" * 10**6, {}),
        ("max_tokens", [5], {"max_tokens": TINY_LENGTH}),
        ("min_tokens", [5], {"min_tokens": 17}),
        ("logit_bias", [5], {"logit_bias": {333: 1}}),
        ("allowed_token_ids", [5], {"allowed_token_ids": [333]}),
        ("stop_token_ids", [5], {"stop_token_ids": [333]}),
        ("top_p_reset_ids", [5], {"top_p_reset_ids": 333}),
        ("truncate_prompt_tokens", [5], {"truncate_prompt_tokens": 0}),
        ("seed", [5], {"seed": [1, 2]}),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_request_is_refused_before_anything_is_queued(llm, param, prompt, fields):
    steps = llm.engine.stats.steps
    with pytest.raises(RequestError) as refusal:
        llm.generate([[5], prompt], [SamplingParams(), SamplingParams(**fields)])
    assert refusal.value.param == param
    assert llm.engine.stats.steps == steps and not llm.engine.busy


def test_nan_logits_fail_their_own_request_only(tiny_llama, tmp_path, device, llm):
    folder = shutil.copytree(tiny_llama, tmp_path / "poisoned")
    weights = load_file(tiny_llama / "model.safetensors")
    weights["model.embed_tokens.weight"][332] = float("nan")
    save_file(weights, folder / "model.safetensors")
    params = SamplingParams(seed=1, logprobs=1, top_p=0.9)
    with LLM(folder, device=device, kv_cache_tokens=2048, max_num_batched_tokens=256) as poisoned:
        with pytest.raises(GenerationError, match=r"prompt 0 failed: .* NaN") as failure:
            poisoned.generate([[332] * 100, [5, 6]], params)
        afterwards = poisoned.generate([5, 6], params)  # in the blocks that held the NaNs
        assert poisoned.engine.stats.used_blocks == 0
    assert failure.value.results == [None, *llm.generate([5, 6], params)] == [None, *afterwards]


def test_a_row_with_no_allowed_token_fails_clearly(llm):
    with pytest.raises(GenerationError, match="no token is left"):
        choices(llm, allowed_token_ids=[EOS], min_tokens=1)


def test_an_interrupted_step_leaves_the_engine_sound(llm, monkeypatch):
    def interrupt(*_):  # after its blocks were published, and before they were computed
        raise KeyboardInterrupt

    prompt, fields = random_tokens(77, 200), {"seed": 1, "logprobs": 0}
    expected = choices(llm, prompt, cache_salt="elsewhere", **fields)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm.engine.runner, "launch", interrupt)
        choices(llm, prompt, **fields)
    assert choices(llm, prompt, **fields) == expected


@pytest.mark.gpu
def test_a_launch_replays_graphs_and_never_waits_for_the_gpu(tiny_llama, monkeypatch):
    with LLM(tiny_llama, device="cuda", kv_cache_tokens=8192, max_num_batched_tokens=256) as llm:
        launch = llm.engine._launch

        def launch_without_waiting():
            torch.cuda.set_sync_debug_mode("error")
            try:
                return launch()
            finally:
                torch.cuda.set_sync_debug_mode("default")

        monkeypatch.setattr(llm.engine, "_launch", launch_without_waiting)
        for eager in "_trunk", "_head":  # the second has the sampler
            monkeypatch.setattr(llm.engine.runner, eager, lambda *_: pytest.fail("not a graph"))
        assert len(generate(llm, crowd(0, 40))) == 40


def test_threads_may_share_an_llm(llm):
    with ThreadPoolExecutor(3) as pool:
        replies = list(pool.map(lambda seed: choices(llm, seed=seed), range(6)))
    assert replies == [choices(llm, seed=seed) for seed in range(6)]


def test_a_closed_llm_says_so(tiny_llama):
    with LLM(tiny_llama, device="cpu") as llm:
        pass
    with pytest.raises(RuntimeError, match="closed"):
        llm.generate("a")


def test_news_that_is_held_back_comes_in_fewer_chunks_and_none_is_lost(tiny_llama):
    llm = LLM(tiny_llama, device="cpu")
    params = SamplingParams(seed=1, max_tokens=30, ignore_eos=True)
    engine = llm.engine
    chunks = []
    engine.add(engine.intake.request([5], params.per_prompt(1)[0], stream=True))
    while engine.busy:
        chunks += [update.outputs[0] for update in engine.step(hold=engine.stats.steps != 9)]
    [whole] = llm.generate([[5]], params)[0].outputs
    assert [chunk.token_ids for chunk in chunks] == [whole.token_ids[:10], whole.token_ids[10:]]
    assert "".join(chunk.text for chunk in chunks) == whole.text


FLAGS = {
    "type": "object",
    "properties": {"on": {"type": "boolean"}, "level": {"enum": [1, 2, 3]}},
    "required": ["on", "level"],
    "additionalProperties": False,
}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": FLAGS, "strict": True}}
    for name in ("set", "unset")
]


def test_an_agents_run_is_the_same_alone_under_load_and_with_speculation(tiny_llama, device):
    def run(llm, others):
        messages = [{"role": "user", "content": "Set it."}]
        outputs = []
        for _ in range(2):
            params = SamplingParams(
                seed=list(range(1 + others)), thinking_token_budget=6, logprobs=0
            )
            asked = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
            [output] = llm.chat([messages] * (1 + others), params, **asked)[0].outputs
            [call] = output.tool_calls
            messages.append(
                {"role": "assistant", "reasoning": output.reasoning, "tool_calls": [call]}
            )
            messages.append({"role": "tool", "tool_call_id": call.id, "content": "Done."})
            outputs.append(output)
        return outputs

    options = {"chat_template": TEMPLATES["hermes"] + "<think>", "kv_cache_tokens": 8192}
    with LLM(tiny_llama, device=device, **options) as llm:
        alone = run(llm, others=0)
        assert run(llm, others=3) == alone
    with LLM(tiny_llama, device=device, spec_method="ngram", **options) as llm:
        assert run(llm, others=1) == alone
        assert llm.engine.stats.accepted_guesses > 0
    for output in alone:
        assert output.reasoning and (output.text, output.finish_reason) == ("", "tool_calls")
        jsonschema.validate(json.loads(output.tool_calls[0].arguments), FLAGS)


def test_a_chat_ends_with_the_turn_even_if_that_is_not_eos(tiny_llama):
    template = "{% for m in messages %}{{ m.role }}:{{ m.content }}<pad>{% endfor %}"
    params = SamplingParams(logit_bias={0: 100}, max_tokens=3)
    with LLM(tiny_llama, device="cpu", chat_template=template) as llm:
        [chat] = llm.chat([{"role": "user", "content": "Hi"}], params)[0].outputs
        assert (chat.token_ids, chat.finish_reason, chat.tool_calls) == ([0], "stop", [])
        assert llm.generate("Hi", params)[0].outputs[0].token_ids == [0, 0, 0]


def test_too_many_messages_are_refused_before_any_is_read(llm):
    with pytest.raises(RequestError, match="messages: has 20001 messages; the limit is 20000"):
        llm.chat([{"role": "none"}] * 20_001)


def test_logprobs_mode_is_the_default_of_requests_that_name_none(llm, tiny_llama, device):
    def logprobs(engine, **fields):
        params = SamplingParams(seed=0, temperature=0.5, logprobs=0, max_tokens=3, **fields)
        return [result.outputs[0].token_logprobs for result in engine.generate([[5], [5]], params)]

    raw, processed = logprobs(llm, logprobs_mode=["raw", "processed"])
    options = {"device": device, "kv_cache_tokens": 2048, "max_num_batched_tokens": 16}
    with LLM(tiny_llama, logprobs_mode="processed_logprobs", **options) as other:
        assert other.fingerprint == llm.fingerprint and raw != processed
        assert logprobs(other) == [processed, processed]
        assert logprobs(other, logprobs_mode="raw") == [raw, raw]
        assert logprobs(other, logprobs_mode=["raw", None]) == [raw, processed]


@pytest.mark.parametrize(
    ("lora", "problem"),
    [("a", "no adapter is loaded as 'a'"), ([None, None], "2 values for 1"), (3, "must be the")],
)
def test_a_bad_adapter_name_is_refused_before_anything_runs(llm, lora, problem):
    with pytest.raises(RequestError, match=f"lora: .*{problem}"):
        llm.generate([[5]], lora=lora)
    assert not llm.engine.busy
