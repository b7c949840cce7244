"""`/v1/messages`, through Anthropic's SDK and as Claude Code speaks it."""

import itertools

import anthropic
import pytest
from agents import LOOKAHEAD, TWO_CALLS, call_text

ROUTE = "/v1/messages"
USER = [{"role": "user", "content": "Tea?"}]
BREW = {"name": "brew", "input_schema": {"type": "object"}}
REQUEST = {"model": "tiny", "max_tokens": 500, "messages": USER, "tools": [BREW]}


def both_ways(agent, **request):
    """The reply, once the SDK has rebuilt the same from a stream."""
    plain = agent.anthropic.messages.create(**request)
    with agent.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    shown = {"exclude": {"id"}, "exclude_none": True}
    assert streamed.model_dump(**shown) == plain.model_dump(**shown)
    return plain


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_a_reply_is_thinking_text_and_calls_whole_or_streamed(agent, step):
    agent.bridge.script = TWO_CALLS
    agent.bridge.step = step
    reply = both_ways(agent, **REQUEST)
    thought, text, *calls = reply.content
    assert (thought.thinking, text.text) == ("Two pots.", "At once.") and thought.signature
    assert [call.input for call in calls] == [{"cups": 2}, {"cups": 3}]
    assert reply.stop_reason == "tool_use"
    kinds = (e.get("delta", e).get("type", e["type"]) for e in agent.events(ROUTE, **REQUEST))
    deltas = ["thinking_delta", "signature_delta"], ["text_delta"], *[["input_json_delta"]] * 2
    blocks = [n for each in deltas for n in ("content_block_start", *each, "content_block_stop")]
    names = [name for name, _ in itertools.groupby(kinds)]
    assert names == ["message_start", *blocks, "message_delta", "message_stop"]


def test_blocks_that_are_sent_back_become_the_turn_that_made_them(agent):
    agent.bridge.script = TWO_CALLS
    content = agent.anthropic.messages.create(**REQUEST).content
    results = [
        {"type": "text", "text": "More?"},
        {
            "type": "tool_result",
            "tool_use_id": content[2].id,
            "content": [{"type": "text", "text": "hot"}],
        },
        {"type": "tool_result", "tool_use_id": content[3].id, "content": "dry", "is_error": True},
    ]
    turns = {"role": "assistant", "content": content}, {"role": "user", "content": results}
    request = {"model": "tiny", "tools": [BREW], "messages": [*USER, *turns]}
    reply = agent.anthropic.messages.create(**request, max_tokens=1)
    assert (
        f"{TWO_CALLS}</s><s>tool\nhot</s><s>tool\nError: dry</s><s>user\nMore?</s>" in agent.prompt
    )
    counted = agent.anthropic.messages.count_tokens(**request)
    assert counted.input_tokens == reply.usage.input_tokens == len(agent.bridge.requests[-1].prompt)


def test_what_claude_code_sends_is_taken_and_its_billing_line_changes_nothing(agent):
    cached = {"cache_control": {"type": "ephemeral"}}

    def reply(billing):
        system = f"x-anthropic-billing-header: cch={billing};", "Be brief."
        body = {
            "model": "tiny",
            "max_tokens": 32000,
            "system": [{"type": "text", "text": text, **cached} for text in system],
            "messages": [*USER, {"role": "system", "content": "It is late."}],
            "tools": [BREW | {"input_schema": LOOKAHEAD}, {"type": "web_search_1", "name": "web"}],
            "metadata": {"user_id": billing},
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": []},
            "logit_bias": {"2": 4},
            "next_release": True,
        }
        response = agent.http.post(f"{ROUTE}?beta=true", json=body, headers={"anthropic-beta": "a"})
        assert response.status_code == 200, response.text
        return response.json() | {"id": None}

    assert reply("a1") == reply("b2")
    request = agent.bridge.requests[-1]
    assert len(request.prompt) + request.max_tokens == 4096
    assert "Be brief." in agent.prompt and "It is late." in agent.prompt
    assert "billing" not in agent.prompt + agent.file.read_text() and "web" not in agent.prompt


def test_each_way_to_end_has_its_reason(agent):
    request = {"model": "tiny", "messages": USER, "thinking": {"type": "disabled"}}
    endless = {"max_tokens": 40, "extra_body": {"logit_bias": {"2": -100}}}
    cut = both_ways(agent, **request, **endless)
    assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 40)
    text = cut.content[0].text
    stop = next(letter for letter in text[10:] if letter.isascii() and letter not in text[:10])
    stopped = both_ways(agent, **request, **endless, stop_sequences=["never", stop])
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", stop)
    assert stopped.content[0].text == text.partition(stop)[0]
    ended = both_ways(agent, **request, max_tokens=40, extra_body={"logit_bias": {"2": 100}})
    assert (ended.stop_reason, ended.content) == ("end_turn", [])


def test_a_call_that_is_cut_short_has_the_arguments_that_are_whole(agent):
    agent.bridge.script = call_text("brew", {"cups": 2, "note": "z" * 99})
    reply = both_ways(agent, **REQUEST | {"max_tokens": 90})
    assert (reply.stop_reason, reply.content[0].input) == ("max_tokens", {"cups": 2})


def test_a_number_too_large_for_a_float_does_not_break_the_reply(agent):
    agent.bridge.script = call_text("brew", {"cups": 7}).replace("7", "1e999")
    assert agent.ask(ROUTE, **REQUEST)["content"][0]["input"] == {"cups": "Infinity"}


def test_a_final_assistant_message_is_continued(agent):
    agent.ask(ROUTE, max_tokens=1, messages=[*USER, {"role": "assistant", "content": "Yes, with"}])
    assert agent.prompt.endswith("<s>assistant\nYes, with")


def test_a_budget_ends_the_thinking_and_a_format_holds_after_it(agent):
    format_ = {"type": "json_schema", "schema": {"enum": ["yes"]}}
    body = {"messages": USER, "max_tokens": 200, "output_config": {"format": format_}}
    reply = agent.ask(ROUTE, **body, thinking={"type": "enabled", "budget_tokens": 5})
    assert reply["content"][-1] == {"type": "text", "text": '"yes"'}
    assert agent.bridge.requests[-1].sampling.thinking_token_budget == 5


def test_the_sdks_tool_runner_falls_back_from_a_thread_to_whole_conversations(agent):
    @anthropic.beta_tool
    def brew(cups: int) -> str:
        return f"{cups} are ready"

    agent.bridge.script = call_text("brew", {"cups": 2})
    request = {"model": "tiny", "messages": USER, "max_tokens": 200, "tools": [brew]}
    assert len(list(agent.anthropic.beta.messages.tool_runner(**request, max_iterations=2))) == 2
    assert USER[0]["content"] in agent.prompt and "2 are ready" in agent.prompt


def test_a_result_may_refer_to_a_deferred_tool(agent):
    """As after Claude Code's ToolSearch."""
    agent.bridge.script = "Yes."
    searched = {"type": "tool_use", "id": "t1", "name": "search", "input": {}}
    found = [{"type": "tool_reference", "tool_name": "brew"}]
    result = {"type": "tool_result", "tool_use_id": "t1", "content": found}
    messages = [
        *USER,
        {"role": "assistant", "content": [searched]},
        {"role": "user", "content": [result]},
    ]
    agent.ask(ROUTE, messages=messages, tools=[BREW | {"defer_loading": True}], max_tokens=9)
    assert '"name": "brew"' in agent.prompt and "The tool brew can now" in agent.prompt


def said(*blocks, role="user"):
    return {"messages": [{"role": role, "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": "a" * 5000}]}, "prompt is too long"),
        (said({"type": "image", "source": {}}), "messages[0].content[0]: the type 'image'"),
        (said({"type": "tool_result", "tool_use_id": "t1"}), "messages[0].content[0].tool_use_id"),
        (said({"type": "tool_use", "id": "t1", "name": "a", "input": {}}), "role assistant"),
        (said(5), "messages[0].content[0]"),
        ({"tools": [BREW, BREW]}, "brew"),
        ({"tools": [{"name": "brew"}]}, "tools[0].input_schema"),
        ({"tools": [BREW | {"input_schema": LOOKAHEAD, "strict": True}]}, "brew"),
        ({"tool_choice": {"type": "tool", "name": "pour"}}, "pour"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice"),
        ({"stop_sequences": [""]}, "stop_sequences"),
        ({"top_p": 2}, "top_p"),
        ({"thread": {"type": "continue", "previous_message_id": "msg_1"}}, "thread"),
        ({"compaction": {"type": "summarize"}}, "compaction"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_bad_input_gets_a_400_that_names_it(agent, bad, words):
    response = agent.post(ROUTE, REQUEST | bad)
    error = response.json()["error"]
    assert response.json() == {"type": "error", "error": error} and response.status_code == 400
    assert error["type"] == "invalid_request_error" and words in error["message"]


def test_every_error_on_this_path_has_anthropics_shape(agent):
    def kind(response):
        assert response.json()["type"] == "error"
        return response.json()["error"]["type"]

    with pytest.raises(anthropic.AuthenticationError) as refused:
        agent.anthropic.with_options(api_key="wrong").messages.create(**REQUEST)
    assert kind(refused.value.response) == "authentication_error"
    assert kind(agent.post(ROUTE, REQUEST | {"model": "other"})) == "not_found_error"
    assert kind(agent.post(f"{ROUTE}/batches", {})) == "not_found_error"
    assert kind(agent.post(f"{ROUTE}/count_tokens", [])) == "invalid_request_error"
    agent.file.unlink()
    agent.file.mkdir()
    try:
        last = agent.events(ROUTE, **REQUEST | {"max_tokens": 2})[-1]
    finally:
        agent.file.rmdir()
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")
