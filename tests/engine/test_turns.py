"""What a turn may hold: the choice of tools, reasoning, formats and stops, with no engine."""

import json
import re

import pytest
from dialects import EOS, PLAIN, TEMPLATES, Walk, found, intake_for, parse, turn_of
from hypothesis import given, settings
from hypothesis import strategies as st

from isotoken import Completion, RequestError

KINDS = "special", "added", "text"
HERMES = TEMPLATES["hermes"]
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": NUMBER}}}
ANALYSIS = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"


def tool(name, **fields):
    return {"type": "function", "function": {"name": name, **fields}}


TOOLS = [tool("add"), tool("sub")]


def call(name="add", arguments="{}"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {arguments}}}\n</tool_call>'


def reply(intake, text, reason="stop", **fields):
    """What is found in the text, or None if the masks rule it out."""
    turn = turn_of(intake, **fields)
    walk = Walk(intake, turn)
    for token in intake.tokenizer.encode(text, False) + [EOS] * (reason == "stop"):
        if not walk.allows(token):
            return None
        walk.draw(token)
        if walk.stopped:
            break
    parser, _ = parse(turn, walk.tokens, reason=reason)
    assert found(parse(turn, walk.tokens, range(len(walk.tokens)), reason)[0]) == found(parser)
    return parser


def subset(mode):
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [tool("sub")]}}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("fields", "possible"),
    [
        ({}, "text add sub two"),
        ({"tool_choice": "none"}, "text"),
        ({"tool_choice": "required"}, "add sub two"),
        ({"tool_choice": tool("sub")}, "sub"),
        ({"tool_choice": subset("auto")}, "text sub two"),
        ({"tool_choice": subset("required")}, "sub two"),
        ({"parallel_tool_calls": False}, "text add sub"),
    ],
    ids=str,
)
def test_the_choice_of_tools_decides_what_may_be_said(kind, fields, possible):
    replies = {"text": "No.", "add": call(), "sub": call("sub"), "unknown": call("mul")}
    replies["two"] = f"{call('sub')}\n{call('sub')}\n"
    intake = intake_for(HERMES, kind)
    for before in "", "<think>\nHm.\n</think>\n\n":
        said = [
            k for k, text in replies.items() if reply(intake, before + text, tools=TOOLS, **fields)
        ]
        assert said == possible.split()


@pytest.mark.parametrize("kind", ["special", "added"])
def test_reasoning_and_text_before_a_call_need_no_mask(kind):
    intake = intake_for(HERMES, kind)
    walk = Walk(intake, turn_of(intake, tools=TOOLS))
    for token in intake.tokenizer.encode(
        f"<think>{call()}</think>\n\nIs 1 < 2?\n<tool_call>", False
    ):
        assert walk.free
        walk.draw(token)
    assert not walk.free


@settings(max_examples=60)
@given(data=st.data(), kind=st.sampled_from(["added", "text"]))
def test_any_tokens_that_spell_a_reply_are_read_alike(data, kind):
    intake = intake_for(HERMES, kind)
    turn = turn_of(intake, tools=TOOLS)
    walk = Walk(intake, turn)
    rest = f"<think>\né.</think>\n\nSo.{call()}".encode()
    while rest:
        fitting = [t for t, piece in enumerate(intake.tokenizer.pieces) if rest.startswith(piece)]
        walk.draw(data.draw(st.sampled_from(list(filter(walk.allows, fitting)))))
        rest = rest.removeprefix(intake.tokenizer.pieces[walk.tokens[-1]])
    parser, _ = parse(turn, walk.tokens)
    assert (parser.reasoning, parser.text, parser.tool_calls[0].arguments) == ("é.", "So.", "{}")


def test_text_that_only_resembles_a_marker_is_kept_whole():
    intake = intake_for(HERMES, "text")
    for text in " \n<thin air> <tool_cal \n", "A <think>b</think>", "<thi", "A\n<tool_ca", " ":
        assert found(reply(intake, text, "length", tools=TOOLS)) == (None, text, [], "length")


def test_a_cut_reply_keeps_what_it_had():
    intake = intake_for(HERMES, "text")
    cut = reply(intake, "<think>Hm </thi", "length", tools=TOOLS)
    assert found(cut) == ("Hm </thi", "", [], "length")
    cut = reply(intake, call(arguments='{"a": "é')[:-14], "length", tools=TOOLS)
    assert (cut.tool_calls[0].arguments, cut.finish_reason) == ('{"a": "é', "length")


def test_markers_in_the_conversation_are_never_parsed():
    called = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "add"}}]}
    for text in call(), "<tool_call>", "<think>":
        user = {"role": "user", "content": text}
        for messages in [user], [user, called, {**user, "role": "tool", "tool_call_id": "a"}]:
            parser = reply(intake_for(HERMES), call()[11:], messages=messages, tools=TOOLS)
            assert found(parser) == (None, call()[11:].replace("</tool_call>", ""), [], "stop")


def test_text_cannot_pass_for_a_special_marker():
    intake = intake_for(TEMPLATES["mistral"])
    text = "[TOOL_CALLS]add[ARGS]{}"
    tokens = [intake.tokenizer.pieces.index(letter.encode()) for letter in text]
    assert found(parse(turn_of(intake, tools=TOOLS), tokens)[0]) == (None, text, [], "stop")


def test_the_prompt_may_open_or_close_the_reasoning():
    asked = {"reasoning_effort": "high"}
    opened = reply(intake_for(HERMES + "<think>"), "Hm.\n</think>\n\nYes.", **asked)
    assert (opened.reasoning, opened.text) == ("Hm.", "Yes.")
    closed = reply(intake_for(HERMES + "</think>", "text"), "<think>Yes.", **asked)
    assert (closed.reasoning, closed.text) == (None, "<think>Yes.")
    begun = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "<think>So"}]
    asked |= {"messages": begun, "continue_final_message": True}
    assert reply(intake_for(HERMES), "up.</think>Yes.", **asked).reasoning == "up."


def test_a_plain_chat_is_split_only_under_the_option():
    text = "<think>Hm.</think> Yes."
    for fields in {}, {"tools": [], "tool_choice": "none", "reasoning_effort": "none"}:
        turn = turn_of(intake_for(HERMES), **fields)
        parser = turn.parser()
        parser.feed(Completion(0, text, [], None, None, [], 1, "stop"))
        assert turn.request.stages is None and found(parser) == (None, text, [], "stop")
    split = reply(intake_for(HERMES, reasoning_parser="auto"), text)
    assert found(split) == ("Hm.", "Yes.", [], "stop")
    assert split.reasoning_tokens == 5  # with its two markers


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "thought", "answer"),
    [
        ("hermes", "<think>\nHm.\n</think>\n\n", ""),
        ("glm45", "\n<think>Hm.</think>\n", ""),
        ("mistral", "[THINK]Hm.[/THINK]", ""),
        ("gemma4", "<|channel>thought\nHm.\n<channel|>", ""),
        ("openai", ANALYSIS, "<|channel|>final<|message|>"),
    ],
)
def test_a_format_starts_after_the_reasoning(kind, name, thought, answer):
    intake = intake_for(TEMPLATES[name], kind, reasoning_parser="auto")
    for before, reasoning in (thought, "Hm."), ("", None):
        parser = reply(intake, before + answer + '{"n": 1}', params=FORMAT)
        assert found(parser) == (reasoning, '{"n": 1}', [], "stop")
        assert reply(intake, before + answer + "No.", params=FORMAT) is None
    assert reply(intake, thought.partition(".")[0], params=FORMAT) is None  # it may not end there


def test_a_regex_keeps_its_own_white_space_after_reasoning():
    asked = {"params": {"structured_outputs": {"regex": " +a "}}, "reasoning_effort": "high"}
    assert reply(intake_for(HERMES), "<think></think>\n\n  a ", **asked).text == "  a "


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("name", "called"), [("hermes", call()), ("llama3_json", '{"name": "add", "parameters": {}}')]
)
@pytest.mark.parametrize(
    ("params", "answers"),
    [
        (FORMAT, ['{"n": 1}', '{\n  "n": 1, "name": 2}']),
        ({"structured_outputs": {"json": NUMBER | {"not": {"required": ["a"]}}}}, ['{"n": 1}']),
        ({"structured_outputs": {"choice": ["yes", "<b>"]}}, ["yes", "<b>"]),
    ],
    ids=["schema", "rewritten", "choice"],
)
def test_a_format_leaves_room_for_a_call(kind, name, called, params, answers):
    asked = {"tools": TOOLS, "params": params}
    intake = intake_for(TEMPLATES[name], kind)
    assert [reply(intake, answer, **asked).text for answer in answers] == answers
    assert reply(intake, called, **asked).finish_reason == "tool_calls"
    for neither in "No.", '{ "name":', '{"name": 1}':
        assert reply(intake, neither, **asked) is None


def test_granites_call_may_name_its_tool_first_or_last():
    intake = intake_for(TEMPLATES["granite"])
    asked = {"tools": [tool("add", strict=True, parameters=NUMBER), tool("sub")]}
    text = '<|tool_call|>[{"arguments": {"n": 1}, "name": "add"}, {"name": "sub", "arguments": {}}]'
    made = reply(intake, text, **asked).tool_calls
    assert [(each.name, each.arguments) for each in made] == [("add", '{"n": 1}'), ("sub", "{}")]
    assert reply(intake, text.replace('{"n": 1}', '{"m": 1}'), **asked) is None
    cut = reply(intake, text.partition("dd")[0], "length", **asked)
    assert found(cut) == (None, "", [], "length")


def test_channels_hold_reasoning_then_text_then_a_call():
    preamble = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
    header = "<|channel|>commentary to=functions.add <|constrain|>json<|message|>"
    intake = intake_for(TEMPLATES["openai"])
    parser = reply(intake, ANALYSIS + preamble + header + "{}", tools=TOOLS)
    assert (parser.reasoning, parser.text, parser.finish_reason) == ("Hm.", "Wait.", "tool_calls")
    assert reply(intake, header + "{}", tools=TOOLS, tool_choice="none") is None
    [end] = turn_of(intake, tools=TOOLS).request.sampling.end_token_ids
    assert intake.tokenizer.piece(end) == b"<|call|>"


def test_a_call_with_no_marker_counts_only_at_the_start():
    intake = intake_for(TEMPLATES["llama3_json"])
    bare = '{"name": "add", "parameters": {}}'
    for text in bare, "\n" + bare, "<|python_tag|>" + bare:
        assert reply(intake, text, tools=TOOLS).finish_reason == "tool_calls"
    for text in "Use " + bare, '{"names": 1}':
        assert found(reply(intake, text, tools=TOOLS)) == (None, text, [], "stop")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({"params": {"thinking_token_budget": 4}, "reasoning_effort": "low"}, 4),
        ({"reasoning_effort": "minimal"}, 128),
        ({"reasoning_effort": "none", "tools": TOOLS}, 0),
        ({"chat_template_kwargs": {"enable_thinking": False}}, 0),  # which this template lacks
    ],
)
def test_reasoning_is_closed_when_its_budget_is_spent(kind, fields, budget):
    for source, opening in (HERMES, "<think>"), (HERMES + "<think>", ""):
        intake = intake_for(source, kind)
        assert reply(intake, f"{opening}{'1' * (budget + 1)}</think>Yes.", **fields) is None
        parser = reply(intake, f"{opening}{'1' * budget}</think>Yes.", **fields)
        assert (parser.reasoning or "", parser.text) == ("1" * budget, "Yes.")


def test_stop_strings_end_only_the_text():
    intake = intake_for(HERMES)
    params = {"stop": ["\n\n", "add", "<s>"]}
    thought = "<think>a\n\nadd</think>\n\n"
    parser = reply(intake, thought + call(), tools=TOOLS, params=params)
    assert (parser.reasoning, parser.finish_reason) == ("a\n\nadd", "tool_calls")
    for stop in params["stop"]:
        parser = reply(intake, f"{thought}So {stop}more", tools=TOOLS, params=params)
        assert (parser.text, parser.stop_string, parser.finish_reason) == ("So ", stop, "stop")
    params = {"stop": "1", "min_tokens": 2, "include_stop_str_in_output": True}
    assert reply(intake, "12131", params=params, reasoning_effort="low").text == "121"


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "integer"}, "12", 12),
        ({"type": "integer"}, "twelve", "twelve"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, "['é', None]", ["é", None]),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "number"]}, "12", 12),
        ({"enum": ["12"]}, "12", "12"),
        ({}, '{"a": 1}', {"a": 1}),
        ({}, '"a"\n', '"a"\n'),
    ],
)
def test_a_bare_value_takes_its_type_from_the_schema(schema, written, value):
    text = f"<tool_call>\n<function=f>\n<parameter=x>\n{written}\n</parameter>"
    text += "\n</function>\n</tool_call>"
    offered = [tool("f", parameters={"properties": {"x": schema}})]
    [made] = reply(intake_for(TEMPLATES["qwen3_xml"]), text, tools=offered).tool_calls
    assert made.arguments == json.dumps({"x": value}, ensure_ascii=False)


@pytest.mark.parametrize(("longest", "written"), [(10_000, "a</b"), (10_001, '"a</b"')])
def test_a_bare_string_may_have_a_large_limit(longest, written):
    schema = {"properties": {"x": {"type": "string", "minLength": 4, "maxLength": longest}}}
    offered = [tool("f", parameters=schema, strict=True)]
    intake = intake_for(TEMPLATES["glm47"], "text")
    text = "<tool_call>f<arg_key>x</arg_key><arg_value>{}</arg_value></tool_call>"
    assert (
        reply(intake, text.format(written), tools=offered).tool_calls[0].arguments
        == '{"x": "a</b"}'
    )
    assert reply(intake, text.format(written[:3]), tools=offered) is None


def test_call_ids_follow_the_seed_the_prompt_and_the_place():
    def ids(seed, text):
        asked = {"messages": [{"role": "user", "content": text}], "params": {"seed": seed}}
        parser = reply(intake_for(PLAIN), f"{call()}\n{call()}", tools=TOOLS, **asked)
        return [each.id for each in parser.tool_calls]

    assert ids(1, "a") == ids(1, "a")
    every = ids(1, "a") + ids(2, "a") + ids(1, "b")
    assert len(set(every)) == 6 and all(re.fullmatch("[a-zA-Z0-9]{9}", each) for each in every)


def strict(**schema):
    return [tool("add"), tool("bad", strict=True, parameters=schema)]


UNMEETABLE = {"type": "integer", "minimum": 2, "maximum": 1}


@pytest.mark.parametrize(
    ("name", "fields", "message"),
    [
        ("hermes", {"tools": strict(type="string")}, "schema of bad .* must be object"),
        ("hermes", {"tools": strict(properties={"a": {"$ref": "#/x"}})}, "schema of bad"),
        ("glm47", {"tools": strict(properties={"a": UNMEETABLE}, required=["a"])}, "schema of bad"),
        ("glm47", {"tools": strict(anyOf=[NUMBER])}, "schema of bad .* top level"),
        ("hermes", {"params": {"min_tokens": 1}}, "min_tokens"),
        ("hermes", {"params": {"ignore_eos": True}, "tool_choice": "required"}, "ignore_eos"),
        ("llama3_json", {"params": {"structured_outputs": {"regex": "[{]a"}}}, "like a call"),
        ("llama3_json", {"params": {"structured_outputs": {"regex": " a"}}}, "white space"),
        ("llama3_json", {"params": {"structured_outputs": {"json": {}}}}, '{"name":'),
        ("llama3_json", {"params": {"response_format": {"type": "json_object"}}}, "may start"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_enforced_is_refused(name, fields, message):
    with pytest.raises(RequestError, match=message):
        turn_of(intake_for(TEMPLATES[name]), **{"tools": TOOLS, **fields})


def test_only_strict_schemas_are_compiled_and_only_once(monkeypatch):
    intake = intake_for(PLAIN)
    offered = [tool("loose", parameters={"$ref": "#/x"}), tool("f", strict=True, parameters=NUMBER)]
    turn_of(intake, tools=offered)
    monkeypatch.setattr(intake.grammars, "start", lambda _: pytest.fail("compiled again"))
    turn_of(intake, [{"role": "user", "content": "More"}], tools=offered)
