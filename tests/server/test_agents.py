"""Tools and reasoning in chat, and what holds on all three routes that agents use."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import jsonschema
import pydantic
import pytest
from agents import SEED, TWO_CALLS, call_text
from openai import pydantic_function_tool
from servers import CHAT

from isotoken.server.lines import read_lines
from isotoken.server.record.format import record_on
from isotoken.server.verify.recompute import recompute

RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
USER = [{"role": "user", "content": "Tea?"}]
SCHEMA = {
    "type": "object",
    "properties": {"cups": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["cups"],
    "additionalProperties": False,
}
FUNCTION = {"name": "brew", "parameters": SCHEMA, "strict": True}
TOOLS = [{"type": "function", "function": FUNCTION}]


@pytest.mark.parametrize("step", [1, 7, 1000])
def test_a_chat_is_split_alike_whole_and_streamed(agent, step):
    agent.bridge.script = TWO_CALLS
    agent.bridge.step = step
    chat = agent.openai.chat.completions
    request = {"model": "tiny", "messages": USER, "tools": TOOLS}
    [plain] = chat.parse(**request).choices
    message = plain.message
    assert (message.reasoning, message.content) == ("Two pots.", "At once.")
    assert [call.function.parsed_arguments for call in message.tool_calls] == [
        {"cups": n} for n in (2, 3)
    ]
    assert (
        plain.finish_reason == "tool_calls" and len({call.id for call in message.tool_calls}) == 2
    )
    with chat.stream(**request) as stream:
        [streamed] = stream.get_final_completion().choices
    unindexed = {"tool_calls": {"__all__": {"index"}}}
    assert streamed.message.model_dump(exclude=unindexed) == message.model_dump()
    assert streamed.finish_reason == "tool_calls"


def test_a_streamed_call_opens_with_its_name_and_goes_on_with_arguments_alone(agent):
    agent.bridge.script = call_text("brew", {"cups": 2})
    agent.bridge.step = 1
    create = agent.openai.chat.completions.create
    request = {"model": "tiny", "messages": USER, "tools": TOOLS}
    deltas = [chunk.choices[0].delta.to_dict() for chunk in create(**request, stream=True)]
    first, *rest = [call for delta in deltas for call in delta.get("tool_calls", [])]
    assert first["function"] == {"name": "brew", "arguments": ""} and len(first["id"]) == 9
    assert len(rest) > 1 and all(set(call) == {"index", "function"} for call in rest)
    assert not any("name" in call["function"] for call in rest)
    assert not any(delta.get("content") is not None for delta in deltas)
    assert create(**request).choices[0].message.content is None


def test_a_plain_chat_keeps_its_content_whole(agent):
    agent.bridge.script = TWO_CALLS
    neutral = {"tool_choice": "auto", "parallel_tool_calls": False, "tools": []}
    [choice] = agent.ask(CHAT, messages=USER, **neutral)["choices"]
    assert choice["message"] == {"role": "assistant", "content": TWO_CALLS, "refusal": None}


def test_what_the_sdk_parsed_can_be_sent_back(agent):
    class Brew(pydantic.BaseModel):
        cups: int

    parse = agent.openai.chat.completions.parse
    request = {"model": "tiny", "tools": [pydantic_function_tool(Brew)], "response_format": Brew}
    agent.bridge.script = call_text("Brew", {"cups": 2})
    called = parse(messages=USER, **request).choices[0].message
    history = [
        *USER,
        called,
        {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "hot"},
    ]
    agent.bridge.script = '{"cups": 4}'
    answered = parse(messages=history, **request).choices[0].message
    assert answered.parsed == Brew(cups=4)
    agent.ask(
        CHAT,
        messages=[
            *USER,
            called.model_dump(),
            history[-1],
            answered.model_dump(warnings=False),
            *USER,
        ],
    )
    assert call_text("Brew", {"cups": 2}) in agent.prompt and '{"cups": 4}' in agent.prompt


def thinking(agent):
    """Has the random model choose `<think>` over `<tool_call>`, for six tokens."""
    pieces = agent.bridge.engine.intake.tokenizer.pieces
    bias = {token: -30 for token, piece in enumerate(pieces) if b"o" in piece}
    return {"extra_body": {"logit_bias": bias, "thinking_token_budget": 6}}


def chat_turn(agent, history, stream):
    request = {"messages": history, "tools": TOOLS, "tool_choice": "required"}
    request |= {"model": "tiny", "parallel_tool_calls": False, **thinking(agent)}
    if stream:
        with agent.openai.chat.completions.stream(**request) as events:
            reply = events.get_final_completion()
    else:
        reply = agent.openai.chat.completions.create(**request)
    message = reply.choices[0].message
    [call] = message.tool_calls
    history += message, {"role": "tool", "tool_call_id": call.id, "content": "ok"}
    return message.reasoning, call.id, json.loads(call.function.arguments)


def responses_turn(agent, history, stream):
    request = {"input": history, "tools": [{"type": "function", **FUNCTION}], "model": "tiny"}
    request |= {"tool_choice": "required", "parallel_tool_calls": False, **thinking(agent)}
    if stream:
        with agent.openai.responses.stream(**request) as events:
            thought, call = events.get_final_response().output
    else:
        thought, call = agent.openai.responses.create(**request).output
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "ok"}
    history += thought, call, result
    return thought.content[0].text, call.call_id, json.loads(call.arguments)


def messages_turn(agent, history, stream):
    tools = [{"name": "brew", "input_schema": SCHEMA, "strict": True}]
    request = {"messages": history, "tools": tools, "model": "tiny", "max_tokens": 32000}
    request |= {"tool_choice": {"type": "any", "disable_parallel_tool_use": True}}
    request |= thinking(agent)
    if stream:
        with agent.anthropic.messages.stream(**request) as events:
            thought, call = events.get_final_message().content
    else:
        thought, call = agent.anthropic.messages.create(**request).content
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "ok"}
    history += (
        {"role": "assistant", "content": [thought, call]},
        {"role": "user", "content": [result]},
    )
    return thought.thinking, call.id, call.input


def verdicts(agent):
    with agent.file.open("rb") as file:
        records = [(line, record_on(line)) for line in read_lines(file)]
    return [(each.outcome.value, each.detail) for each in recompute(agent.bridge.engine, records)]


def two_turns(agent, turn, stream, question):
    history = [{"role": "user", "content": question}]
    return [turn(agent, history, stream) for _ in range(2)]


def test_a_run_is_the_same_on_every_route_streamed_or_not_under_load_and_speculation(
    agent, monkeypatch
):
    """No client sends a seed, so each turn takes the server's."""
    engine = agent.bridge.engine
    questions = "Tea?", "Coffee for the whole house, please."
    with monkeypatch.context() as patch:
        patch.setattr(engine, "speculator", None)
        alone = {each: two_turns(agent, chat_turn, False, each) for each in questions}
    assert len({id_ for run in alone.values() for _, id_, _ in run}) == 4
    for reasoning, _, arguments in alone["Tea?"]:
        assert reasoning
        jsonschema.validate(arguments, SCHEMA)

    runs = list(product([chat_turn, responses_turn, messages_turn], [False, True], questions))
    monkeypatch.setattr(agent.bridge, "together", len(runs))
    before = engine.stats.accepted_guesses
    with ThreadPoolExecutor(len(runs)) as threads:
        together = list(threads.map(lambda run: two_turns(agent, *run), runs))
    assert together == [alone[question] for _, _, question in runs]
    assert engine.stats.accepted_guesses > before
    assert verdicts(agent) == [("match", "")] * 2 * (len(questions) + len(runs))


BODIES = {
    CHAT: {"messages": USER, "max_tokens": 12, "reasoning_effort": "low"},
    RESPONSES: {"input": USER, "max_output_tokens": 12},
    MESSAGES: {"messages": USER, "max_tokens": 12},
}


@pytest.mark.parametrize("route", BODIES)
def test_the_bodys_seed_wins_over_the_headers_and_that_over_the_servers(agent, route):
    def record(headers, **fields):
        assert agent.http.post(route, json=BODIES[route] | fields, headers=headers).is_success
        last = json.loads(agent.file.read_text().splitlines()[-1])
        return last["request"], last["drawn_token_ids"]

    assert record({}) == record({"X-Seed": "3"}, seed=SEED) != record({"X-Seed": "3"})
    assert record({"X-Seed": "3"}) == record({}, seed=3)


def test_a_change_to_any_routes_record_is_found(agent):
    for route, body in BODIES.items():
        agent.ask(route, **body)
    agent.ask(f"{MESSAGES}/count_tokens", messages=USER)
    assert verdicts(agent) == [("match", "")] * 4
    text = agent.file.read_text().replace('"assistant"', '"user"')
    agent.file.write_text(text.replace('{"input_tokens":', '{"input_tokens":1'))
    assert [outcome for outcome, _ in verdicts(agent)] == ["different"] * 4
