"""Replies over HTTP on a tiny model: streams, load, and bad input."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from itertools import accumulate

import pytest
from servers import CHAT, COMPLETIONS, joined, without_nulls
from traffic import SETTINGS

from isotoken import LLM, SamplingParams
from isotoken.server.api.logprobs import Speller
from isotoken.server.api.table import ENDPOINTS

USER = [{"role": "user", "content": "Hi"}]
PROBE = {"prompt": "The kettle", "seed": 3, "logprobs": 5, "max_tokens": 150, "ignore_eos": True}


@pytest.mark.parametrize("seed", range(12))
def test_joined_chunks_equal_the_plain_reply(small, seed):
    """Most of this model's tokens are single bytes, so characters split and break all the time."""
    draw = random.Random(seed)
    body = {"seed": seed, "n": draw.randint(1, 3), "max_tokens": 60, "return_token_ids": True}
    text = small.choice(prompt="the", seed=seed, max_tokens=60, ignore_eos=True)["text"]
    body |= {
        "stop": [text[30:33], text[10:12] + "never"],
        "include_stop_str_in_output": seed % 3 == 0,
    }
    if seed % 2:
        route = CHAT
        body = body | {"messages": USER, "logprobs": True, "top_logprobs": 2}
    else:
        route = COMPLETIONS
        body = body | {"prompt": ["the", "é 猫"], "logprobs": 2, "echo": [seed > 5, True]}
    plain = small.ask(route, **body)
    *chunks, last = small.chunks(route, **body, stream_options={"include_usage": True})
    assert joined(chunks) == [without_nulls(choice) for choice in plain["choices"]]
    assert all(chunk["usage"] is None and len(chunk["choices"]) == 1 for chunk in chunks)
    assert (last["choices"], last["usage"]) == ([], plain["usage"])
    assert {chunk["system_fingerprint"] for chunk in chunks} == {plain["system_fingerprint"]}


def test_each_chunk_of_a_completion_has_tokens_and_their_running_count(small):
    """The first comes alone. Later ones are joined if the machine is so busy that HTTP lags."""
    options = {"include_usage": True, "continuous_usage_stats": True}
    fields = {"max_tokens": 5, "ignore_eos": True, "return_token_ids": True}
    *chunks, last = small.chunks(prompt="a", **fields, stream_options=options)
    sizes = [len(chunk["choices"][0]["token_ids"]) for chunk in chunks]
    assert sizes[0] == min(sizes) == 1
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(accumulate(sizes))
    assert sum(sizes) == last["usage"]["completion_tokens"] == 5


def test_running_usage_counts_what_was_sent_and_comes_only_when_asked(small):
    body = {"messages": USER, "n": 2, "max_tokens": 4, "ignore_eos": True, "return_token_ids": True}
    options = {"continuous_usage_stats": True}
    *chunks, _ = small.chunks(CHAT, **body, stream_options={**options, "include_usage": True})
    sizes = [len(chunk["choices"][0].get("token_ids", [])) for chunk in chunks]
    assert [chunk["usage"]["completion_tokens"] for chunk in chunks] == list(accumulate(sizes))
    assert sizes[0] == 0 and sum(sizes) == 8
    assert not any("usage" in chunk for chunk in small.chunks(CHAT, **body, stream_options=options))


def test_a_chat_has_its_prompts_ids_at_the_top_and_in_the_first_chunk(small):
    body = {"messages": USER, "max_tokens": 2}
    ids = small.ask("/tokenize", messages=USER)["tokens"]
    assert small.ask(CHAT, **body, return_token_ids=True)["prompt_token_ids"] == ids
    first, *rest = small.chunks(CHAT, **body, return_token_ids=True)
    assert first["prompt_token_ids"] == ids
    assert not any("prompt_token_ids" in reply for reply in [*rest, small.ask(CHAT, **body)])


def test_the_header_acts_as_a_seed_in_a_body_that_has_none(small):
    def reply(header, **fields):
        body = {"prompt": ["a", "b"], "n": 2, **fields}
        return small.http.post(COMPLETIONS, json=body, headers={"X-Seed": header}).json()

    assert reply("-7")["choices"] == reply("1", seed=-7)["choices"] != reply("1")["choices"]
    for bad in "", "seven", "1.5", str(2**64), "1, 2":
        assert reply(bad)["error"]["param"] == "X-Seed"


def test_the_server_and_llm_agree(small, tiny_sentencepiece, device):
    fields = {name: value for name, value in PROBE.items() if name != "prompt"}
    with LLM(tiny_sentencepiece, device=device, kv_cache_tokens=2048) as llm:
        [expected] = llm.generate("The kettle", SamplingParams(**fields))[0].outputs
        released = llm.engine.provenance.released_fingerprint
    reply = small.ask(prompt="a", max_tokens=1, system_fingerprint=released)
    assert reply["system_fingerprint"] == llm.fingerprint != released
    choice = small.choice(
        **PROBE, return_tokens_as_token_ids=True, system_fingerprint=llm.fingerprint
    )
    assert choice["text"] == expected.text
    assert choice["logprobs"]["tokens"] == [f"token_id:{token}" for token in expected.token_ids]
    assert choice["logprobs"]["token_logprobs"] == expected.token_logprobs


def test_a_reply_is_the_same_among_any_number_of_others(small):
    probe = PROBE | {"max_tokens": 30}
    expected = small.choice(**probe)
    preemptions = small.metric("num_preemptions_total")

    def other(index):
        return small.ask(prompt=[5 + index] * 60, max_tokens=12, **SETTINGS[index % 7])

    for count in range(1, 65):
        with ThreadPoolExecutor(count + 1) as pool:
            others = pool.map(other, range(count))
            assert small.choice(**probe) == expected
            assert len(list(others)) == count
    assert small.metric("num_preemptions_total") > preemptions


BAD_COMPLETIONS = [
    {"seed": 2**64},
    {"seed": -(2**63) - 1},
    {"seed": True},
    {"seed": 1.5},
    {"seed": [1, 2]},
    {"temperature": float("nan")},
    {"top_p": float("inf")},
    {"prompt": None},
    {"prompt": []},
    {"prompt": [[]]},
    {"prompt": [-1]},
    {"prompt": [333]},
    {"prompt": ["a", [1]]},
    {"prompt": "\ud800"},
    {"prompt": ["a"] * 2049},
    {"prompt": "a" * 3_000_000},
    {"prompt": ["a"] * 33, "n": 128},
    {"n": 129},
    {"logit_bias": {"-1": 1}},
    {"logit_bias": {"x": 1}},
    {"stop": ["\udfff"]},
    {"suffix": "the end"},
    {"sede": 1},
    {"stream_options": {"include_usage": True}},
    {"stream": True, "best_of": 2},
    {"system_fingerprint": "fp_other"},
    {"min_tokens": 1, "allowed_token_ids": [2]},  # found only when it runs
]
BAD_CHATS = [
    {"messages": []},
    {"messages": "Hi"},
    {"messages": [{"role": "user"}]},
    {"messages": [{"role": "user", "content": "\ud800"}]},
    {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]},
    {"messages": [{"role": "assistant", "content": "", "tool_calls": [{}]}]},
    {"tools": [{"type": "function"}]},
    {"chat_template": "{{ 1 }}"},
    {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
    {"top_logprobs": 2},
    {"logprobs": 2},
    {"logprobs": True, "top_logprobs": 21},
    {"prompt_logprobs": 21},
    {"stream": True, "prompt_logprobs": 1},
    {"stream": True, "logprobs": True, "echo": True},
    {"logprob_token_ids": [1]},
    {"max_completion_tokens": 2, "max_tokens": 3},
    {"max_completion_tokens": 0},
    {"max_completion_tokens": 5000},
]


def test_bad_input_gets_a_400_that_names_the_field_and_disturbs_nobody(small):
    long_probe = PROBE | {"max_tokens": 1000}
    expected = small.choice(**long_probe)
    cases = [(COMPLETIONS, {"prompt": "a"}, bad) for bad in BAD_COMPLETIONS]
    cases += [(CHAT, {"messages": USER}, bad) for bad in BAD_CHATS]
    with ThreadPoolExecutor(1) as pool:
        bystander = pool.submit(small.choice, **long_probe)
        for route, body, bad in cases:
            response = small.post(route, body | bad)
            field = list(bad)[-1]
            assert response.status_code == 400, field
            error = response.json()["error"]
            assert set(error) == {"message", "type", "param", "code"}
            assert error["param"] == field and field in error["message"]
        assert bystander.result() == expected


@pytest.mark.parametrize(
    ("content", "status", "reason"),
    [
        (b"", 400, "required"),
        (b"{", 400, "not valid JSON"),
        (b"\xff\xfe", 400, "not valid JSON"),
        (b"[1]", 400, "body"),
        (b'{"seed": ' + b"9" * 5000 + b"}", 400, "not valid JSON"),
        (b'{"prompt": "a", "\\ud800": 1}', 400, "invalid_request_error"),
        (b'{"metadata": ' + b"[" * 64 + b"]" * 64 + b"}", 400, "64 deep"),
        (b"[" + b"[]," * 300_000 + b"[]]", 400, "arrays and objects"),
        (b'"' + b'\\"' * 2_000_000, 400, "not valid JSON"),
        (b" " * (2**24 + 1), 413, "limit"),
        ([b" " * 2**20] * 17, 413, "limit"),
        (
            b"\xef\xbb\xbf" + json.dumps({"prompt": "[" * 200, "max_tokens": 1}).encode(),
            200,
            "choices",
        ),
    ],
    ids=lambda value: repr(value)[:20],
)
def test_a_body_is_checked_before_it_is_parsed(small, content, status, reason):
    headers = {"Content-Type": "application/json"}
    response = small.http.post(COMPLETIONS, content=content, headers=headers)
    assert (response.status_code, reason in json.dumps(response.json())) == (status, True)


@pytest.mark.parametrize(
    ("route", "body", "code", "words"),
    [
        (COMPLETIONS, {"prompt": [[5], [5] * 1281]}, "context_length_exceeded", "prompt 1"),
        (CHAT, {"messages": USER, "max_completion_tokens": 2000}, "context_length_exceeded", ""),
        (COMPLETIONS, {"prompt": "a", "model": "other"}, "model_not_found", "'other'"),
        (COMPLETIONS, {"prompt": "a", "sede": 1}, "unknown_parameter", "sede"),
        (COMPLETIONS, {"seed": 1}, "missing_required_parameter", "prompt"),
        (COMPLETIONS, {"prompt": "a", "n": "2"}, "invalid_type", "n"),
        (COMPLETIONS, {"prompt": "a", "n": 0}, "invalid_value", "n"),
        (CHAT, {"messages": USER, "guided_json": {}}, "invalid_value", "structured_outputs"),
        (CHAT, {"messages": [{}] * 190_000}, "invalid_value", "the limit is 20000"),
        ("/tokenize", {"messages": [{}] * 20_001}, "invalid_value", "the limit is 20000"),
        ("/detokenize", {"tokens": [5] * (2**20 + 1)}, "invalid_value", "limit"),
        ("/tokenize", {"prompt": "1 " * 2**20}, "invalid_value", "over 1048576 bytes"),
        ("/v1/embedings", {}, "unknown_url", "POST /v1/embedings"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_an_error_has_openais_code_and_says_where(small, route, body, code, words):
    error = small.post(route, body).json()["error"]
    assert error["code"] == code and words in error["message"]


def test_each_endpoint_is_described_with_its_body(small):
    paths = small.http.get("/openapi.json").json()["paths"]
    for path, endpoint in ENDPOINTS.items():
        schema = paths[path]["post"]["requestBody"]["content"]["application/json"]["schema"]
        assert set(schema["properties"]) == set(endpoint.body.model_fields)


def test_other_mistakes_get_errors_in_the_same_shape(small):
    form = small.http.post(COMPLETIONS, data={"prompt": "a"})
    assert "Content-Type" in form.json()["error"]["message"]
    for route, status in ("/v1/embeddings", 404), (COMPLETIONS, 405):
        response = small.http.get(route)
        assert (response.status_code, list(response.json())) == (status, ["error"])


def test_a_failure_in_a_stream_is_its_last_event(small):
    [event] = small.chunks(prompt="a", min_tokens=1, allowed_token_ids=[2])
    assert event["error"]["param"] == "allowed_token_ids"


def test_two_tokens_with_one_spelling_do_not_overwrite_each_other():
    class Twins:
        def piece(self, token):
            return b"a"

    keyed = Speller(Twins(), as_ids=False).keyed({1: -1.0, 2: -2.0}, 3, float("-inf"))
    assert keyed == {"token_id:1": -1.0, "token_id:2": -2.0, "a": -9999.0}
