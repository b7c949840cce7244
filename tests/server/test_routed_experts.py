"""`return_routed_experts` over HTTP: vLLM's encoding, streams, records and the limit."""

import base64
import io
import json

import agents
import models
import numpy as np
import pytest
from servers import CHAT, COMPLETIONS, joined

from isotoken import LLM, SamplingParams
from isotoken.engine.config import EngineConfig
from isotoken.server.api import limits
from isotoken.server.lines import read_lines
from isotoken.server.record.format import record_on
from isotoken.server.verify.recompute import recompute

USER = [{"role": "user", "content": "Tea?"}]
INPUTS = {COMPLETIONS: {"prompt": "Tea is"}, CHAT: {"messages": USER}}
ASKS = {"return_routed_experts": True, "seed": 1, "n": 2, "ignore_eos": True}


@pytest.fixture(scope="module")
def served(tiny_of, tmp_path_factory):
    options = {"model": tiny_of("qwen3_moe"), "device": "cpu", "chat_template": agents.TEMPLATE}
    file = tmp_path_factory.mktemp("routed") / "records.jsonl"
    with (
        LLM(**options, kv_cache_tokens=4096) as llm,
        agents.serving(llm.engine, EngineConfig(**options), file) as server,
    ):
        yield llm, server


def decoded(choice):
    return np.load(io.BytesIO(base64.b64decode(choice["routed_experts"])))


def verdicts(llm, lines):
    records = [(line, record_on(line)) for line in read_lines(io.BytesIO(lines))]
    return [(each.outcome.value, each.detail) for each in recompute(llm.engine, records)]


@pytest.mark.parametrize("route", INPUTS)
def test_whole_streamed_and_recorded_they_are_those_of_python(served, route):
    llm, server = served
    server.file.write_bytes(b"")
    body = {**INPUTS[route], **ASKS, "max_tokens": 6}
    params = SamplingParams(**ASKS, max_tokens=6)
    [result] = llm.chat(USER, params) if route == CHAT else llm.generate("Tea is", params)
    expected = [output.routed_experts.tolist() for output in result.outputs]
    assert np.shape(expected) == (2, len(result.prompt_token_ids) + 5, 2, 3)
    assert [decoded(each).tolist() for each in server.ask(route, **body)["choices"]] == expected

    events = server.post(route, {**body, "stream": True}).text.split("\n\n")[:-2]
    chunks = [json.loads(event.removeprefix("data: ")) for event in events]
    parts = [part for chunk in chunks for part in chunk["choices"]]
    assert all(("routed_experts" in part) == bool(part["finish_reason"]) for part in parts)
    assert [decoded(choice).tolist() for choice in joined(chunks)] == expected

    lines = server.file.read_bytes()
    assert [outcome for outcome, _ in verdicts(llm, lines)] == ["match"] * 2
    record = json.loads(lines.splitlines()[0])
    first, second = record["reply"]["choices"]
    first["routed_experts"] = second["routed_experts"]
    [(_, detail)] = verdicts(llm, json.dumps(record).encode())
    assert detail.startswith("reply.choices[0].routed_experts")


def test_a_choice_has_no_such_field_unless_it_asks(served):
    _, server = served
    assert "routed_experts" not in server.ask(COMPLETIONS, prompt="Tea")["choices"][0]


def test_their_size_is_limited_before_any_work(served, monkeypatch):
    _, server = served
    monkeypatch.setattr(limits, "MAX_REPLY_EXPERT_BYTES", 2 * 40 * 6)
    body = {"prompt": models.random_tokens(0, 35), **ASKS}
    assert len(decoded(server.ask(COMPLETIONS, **body, max_tokens=6)["choices"][0])) == 40
    server.ask(COMPLETIONS, **body, max_tokens=7, routed_experts_prompt_start=1)
    assert len(decoded(server.ask(CHAT, messages=USER, **ASKS)["choices"][0])) == 40
    started = len(server.bridge.requests)
    too_long = {"messages": [{"role": "user", "content": "Tea? " * 50}], **ASKS}
    for route, fields in (COMPLETIONS, {**body, "max_tokens": 7}), (CHAT, too_long):
        error = server.post(route, fields).json()["error"]
        assert (error["param"], error["code"]) == ("return_routed_experts", "reply_too_large")
    assert len(server.bridge.requests) == started


@pytest.mark.parametrize("route", INPUTS)
def test_a_dense_model_refuses_by_name(agent, route):
    response = agent.post(route, {**INPUTS[route], "return_routed_experts": True})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, "return_routed_experts")
    assert "dense" in error["message"]
