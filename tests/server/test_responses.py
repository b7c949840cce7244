"""`/v1/responses`, through OpenAI's SDK and as Codex and the Agents SDK speak it."""

import itertools
import json

import pydantic
import pytest
from agents import LOOKAHEAD, call_text
from openai.types.responses import ResponseStreamEvent

ROUTE = "/v1/responses"
BREW = {"type": "function", "name": "brew", "parameters": {"type": "object"}, "strict": False}
PATCH = {
    "type": "custom",
    "name": "patch",
    "format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/"},
}
KITCHEN = {"type": "namespace", "name": "kitchen", "description": "", "tools": [BREW]}
CALL = {"type": "function_call", "call_id": "c1", "name": "brew", "arguments": "{}"}
SCRIPT = (
    "<think>Two pots.</think>At once."
    + call_text("kitchen__brew", {"cups": 2})
    + "\n"
    + call_text("patch", {"input": 'a "b"\nc'})
)
CODEX = {
    "model": "tiny",
    "instructions": "Be brief.",
    "input": [
        {"type": "message", "role": "user", "content": [{"type": "input_text", "text": "Tea?"}]}
    ],
    "tools": [KITCHEN, PATCH, {"type": "web_search"}, {"type": "tool_search"}],
    "tool_choice": "auto",
    "parallel_tool_calls": True,
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "reasoning": {"effort": "medium", "summary": "auto"},
    "text": {"verbosity": "low"},
    "prompt_cache_key": "k",
}


def lasting(response):
    return {name: value for name, value in response.items() if name not in ("id", "created_at")}


def test_a_reply_is_reasoning_a_message_and_calls_under_their_own_names(agent):
    agent.bridge.script = SCRIPT
    reply = agent.openai.responses.create(**CODEX)
    thought, _, call, custom = reply.output
    assert (thought.content[0].text, reply.output_text) == ("Two pots.", "At once.")
    assert (call.namespace, call.name, call.arguments) == ("kitchen", "brew", '{"cups": 2}')
    assert (custom.type, custom.input) == ("custom_tool_call", 'a "b"\nc')
    assert reply.status == "completed" and reply.system_fingerprint.startswith("fp_")
    assert 0 < reply.usage.output_tokens_details.reasoning_tokens < reply.usage.output_tokens
    assert "start: /.+/" in agent.prompt and "search" not in agent.prompt
    assert agent.openai.responses.create(**CODEX).output == reply.output
    other = agent.openai.responses.create(**CODEX | {"input": "Coffee?"})
    assert len({item.id for item in reply.output + other.output}) == 8


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_a_streams_events_come_in_order_and_add_up_to_the_reply(agent, step):
    agent.bridge.script = SCRIPT
    agent.bridge.step = step
    plain = agent.ask(ROUTE, **CODEX)
    events = agent.events(ROUTE, **CODEX)
    pydantic.TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    assert lasting(events[-1]["response"]) == lasting(plain)
    assert [e["item"] for e in events if e["type"].endswith("item.done")] == plain["output"]

    def item(stem, *part):
        inner = [f"{stem}.delta", f"{stem}.done"]
        inner = ["content_part.added", *inner, "content_part.done"] if part else inner
        return ["output_item.added", *inner, "output_item.done"]

    names = [name for name, _ in itertools.groupby(e["type"].partition(".")[2] for e in events)]
    assert names == [
        *["created", "in_progress", *item("reasoning_text", True), *item("output_text", True)],
        *[*item("function_call_arguments"), *item("custom_tool_call_input"), "completed"],
    ]
    texts = [
        "".join(e.get("delta", "") for e in events if e.get("output_index") == n) for n in range(4)
    ]
    assert texts == ["Two pots.", "At once.", '{"cups": 2}', 'a "b"\nc']
    with agent.openai.responses.stream(**CODEX) as stream:
        snapshots = [e.snapshot for e in stream if e.type == "response.output_text.delta"]
        assert snapshots[-1] == stream.get_final_response().output_text == "At once."


def test_items_that_are_sent_back_become_the_turn_that_made_them(agent):
    agent.bridge.script = SCRIPT
    output = agent.ask(ROUTE, **CODEX)["output"]
    results = [
        {"type": "function_call_output", "call_id": output[2]["call_id"], "output": "hot"},
        {"type": "custom_tool_call_output", "call_id": output[3]["call_id"], "output": "done"},
    ]
    for thought in output[0], output[0] | {"content": None}:  # some keep only the packed text
        agent.ask(ROUTE, **CODEX | {"input": [*CODEX["input"], thought, *output[1:], *results]})
        assert f"<s>assistant\n{SCRIPT}</s><s>tool\nhot</s><s>tool\ndone</s>" in agent.prompt


def test_a_reply_that_is_cut_short_is_incomplete_and_keeps_what_it_has(agent):
    agent.bridge.script = call_text("brew", {"note": "z" * 99})
    body = {"input": "Tea?", "tools": [BREW], "max_output_tokens": 70}
    last = agent.events(ROUTE, **body)[-1]
    [call] = last["response"]["output"]
    assert (last["type"], call["status"]) == ("response.incomplete", "incomplete")
    assert call["arguments"].startswith('{"note": "zz') and call["arguments"].endswith("z")
    assert agent.ask(ROUTE, **body)["incomplete_details"] == {"reason": "max_output_tokens"}


def test_an_empty_reply_is_an_empty_message(agent):
    agent.bridge.script = ""
    [message] = agent.openai.responses.create(model="tiny", input="Tea?").output
    assert (message.status, message.content[0].text) == ("completed", "")


def test_the_sdk_parses_a_typed_answer(agent):
    class Tea(pydantic.BaseModel):
        hot: bool

    request = {"model": "tiny", "input": "Tea?", "reasoning": {"effort": "none"}}
    assert isinstance(agent.openai.responses.parse(**request, text_format=Tea).output_parsed, Tea)


@pytest.mark.parametrize(
    "choice",
    [
        {"type": "function", "name": "pour"},
        {
            "type": "allowed_tools",
            "mode": "required",
            "tools": [{"type": "function", "name": "pour"}],
        },
    ],
)
def test_a_choice_names_the_tool_that_is_called(agent, choice):
    body = {"input": "Tea?", "tools": [BREW, BREW | {"name": "pour"}], "max_output_tokens": 60}
    reply = agent.ask(ROUTE, **body, tool_choice=choice, reasoning={"effort": "none"})
    assert (reply["output"][0]["name"], reply["tool_choice"]) == ("pour", choice)


IMAGE = {"role": "user", "content": [{"type": "input_image", "image_url": "data:"}]}


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"previous_response_id": "resp_1"}, "whole conversation"),
        ({"conversation": "c"}, "whole conversation"),
        ({"background": True}, "not supported"),
        ({"truncation": "auto"}, "not supported"),
        ({"temprature": 1}, "not a known field"),
        ({"temperature": 3}, "2"),
        ({"include": ["message.output_text.logprobs"]}, "logprobs"),
        ({"input": []}, "at least 1"),
        ({"input": [5]}, "input[0]"),
        ({"input": "\ud800"}, "surrogate"),
        ({"input": "a" * 5000}, "maximum context length"),
        ({"input": [IMAGE]}, "input[0].content[0]: the type 'input_image'"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "'item_reference'"),
        (
            {"input": [CALL, {"type": "function_call_output", "call_id": "c2", "output": ""}]},
            "input[1].call_id",
        ),
        ({"max_output_tokens": 5000}, "maximum context length"),
        ({"tools": [BREW, BREW]}, "brew"),
        ({"tools": [{"type": "function", "function": BREW}]}, "tools[0].name"),
        ({"tools": [BREW | {"parameters": LOOKAHEAD, "strict": True}]}, "brew"),
        ({"tool_choice": {"type": "function", "name": "pour"}}, "pour"),
        ({"tool_choice": {"type": "web_search"}}, "'web_search'"),
        ({"text": {"format": {"type": "json_schema", "schema": LOOKAHEAD}}}, ""),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_input_gets_a_400_that_names_it(agent, bad, words):
    response = agent.post(ROUTE, {"input": "Tea?", "stream": True} | bad)
    error = response.json()["error"]
    assert (response.status_code, [error["param"]]) == (400, list(bad))
    assert words in error["message"]


def test_a_failure_ends_the_stream_as_a_failed_response(agent):
    agent.file.unlink()
    agent.file.mkdir()
    try:
        *_, last = events = agent.events(ROUTE, input="Tea?", max_output_tokens=3)
    finally:
        agent.file.rmdir()
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "record_failed")
    assert "output_item.done" not in json.dumps(events)
