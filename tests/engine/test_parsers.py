"""Every syntax of tool calls: its grammar and its parser, with no engine."""
# ruff: noqa: RUF001

import json
import random
import re

import jsonschema
import pytest
from dialects import (
    EOS,
    PLAIN,
    TEMPLATES,
    Walk,
    found,
    intake_for,
    markers_in,
    parse,
    real_templates,
    turn_of,
)
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from isotoken.engine.text.messages import Chat
from isotoken.engine.text.parsers.events import Arguments, CallStart

USER = {"role": "user", "content": "Hi"}
KINDS = "special", "added", "text"
PLACE = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "within": {"$ref": "#/$defs/Maybe"}},
    "required": ["name"],
    "additionalProperties": False,
}
SCHEMA = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": 3},
        "flag": {"type": "boolean"},
        "label": {"type": "string", "maxLength": 4},
        "maybe": {"type": ["string", "null"]},
        "place": {"$ref": "#/$defs/Place"},
        "tags": {"type": "array", "items": {"type": "string"}},
        "text": {"type": "string"},
        "unit": {"enum": ["1", "km", "kmh"]},
    },
    "required": ["count", "text"],
    "additionalProperties": False,
    "$defs": {"Place": PLACE, "Maybe": {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]}},
}
# Rules that no syntax's own way of writing values can be held to.
AWKWARD = {
    "properties": {
        "code": {"type": "string", "pattern": "^[a-c]{2}$"},
        "either": {"type": ["string", "integer"], "minimum": 50, "maxLength": 2},
        "same": {"type": "array", "items": {"$ref": "#/properties/code"}, "maxItems": 2},
    },
    "required": ["code", "either", "same"],
}


def in_order(given):
    return dict(sorted(given.items()))


# Texts that look like JSON, or like the start of a marker.
fragments = ["a", "é", "😀", " ", "\n", '"', "'", "\\", "1", "true", "{", "}", "]", ",", ")", "</"]
texts = st.lists(st.sampled_from(fragments), max_size=4).map("".join)
places = st.recursive(
    st.fixed_dictionaries({"name": texts}),
    lambda inner: st.fixed_dictionaries({"name": texts, "within": inner | st.none()}).map(in_order),
    max_leaves=2,
)
arguments = st.fixed_dictionaries(
    {"count": st.integers(3, 999), "text": texts},
    optional={
        "flag": st.booleans(),
        "label": texts.map(lambda text: text[:4]),
        "maybe": texts | st.none(),
        "place": places,
        "tags": st.lists(texts, max_size=2),
        "unit": st.sampled_from(["1", "km", "kmh"]),
    },
).map(in_order)


def tools(strict, **schemas):
    schemas = schemas or {"get": SCHEMA, "get.all": SCHEMA}
    functions = [{"name": name, "parameters": s, "strict": strict} for name, s in schemas.items()]
    return [{"type": "function", "function": function} for function in functions]


def assistant(calls, **fields):
    listed = [
        {
            "id": f"call_{index}",
            "function": {"name": name, "arguments": json.dumps(given, ensure_ascii=False)},
        }
        for index, (name, given) in enumerate(calls)
    ]
    return {"role": "assistant", "tool_calls": listed, **fields}


def calls_in(parser):
    return [(call.name, json.loads(call.arguments)) for call in parser.tool_calls]


def test_each_syntax_is_found_from_its_template():
    for name, source in TEMPLATES.items():
        for kind in KINDS:
            assert (
                intake_for(source, kind).chat_template.layout.tools.syntax.name == name.split()[0]
            )


@pytest.mark.parametrize("name", [*TEMPLATES, "fallback"])
@settings(max_examples=8, phases=[Phase.generate])
@given(
    calls=st.lists(
        st.tuples(st.sampled_from(["get", "get.all"]), arguments), min_size=1, max_size=2
    ),
    seed=st.integers(0, 2**32),
)
def test_what_a_template_renders_the_grammar_allows_and_the_parser_reads_back(name, calls, seed):
    rng = random.Random(seed)
    intake = intake_for(TEMPLATES.get(name, PLAIN), rng.choice(KINDS))
    syntax = intake.chat_template.layout.tools.syntax
    calls = calls if syntax.next else calls[:1]
    offered = tools(strict=rng.random() < 0.5)
    choice = rng.choice(["auto", "required"])
    thinks = "think" in intake.chat_template.source.lower() or name.startswith(("openai", "gemma"))
    reasoning = f"Say {syntax.marker} é" if thinks and rng.random() < 0.5 else None
    text = "So, 1 < 2" if choice == "auto" and syntax.place == "text" and rng.random() < 0.5 else ""
    turn = turn_of(intake, params={"skip_special_tokens": False}, tools=offered, tool_choice=choice)
    history = [USER, assistant(calls, content=text, reasoning=reasoning)]
    whole = intake.render(
        Chat.checked(messages=history, tools=offered, add_generation_prompt=False)
    )
    assert whole.startswith(turn.prompt)

    tokens = Walk(intake, turn).write(whole.removeprefix(turn.prompt)).tokens
    parser, _ = parse(turn, tokens)
    assert (parser.reasoning, parser.text, parser.finish_reason) == (reasoning, text, "tool_calls")
    assert json.dumps(calls_in(parser)) == json.dumps(calls)
    for cuts in range(len(tokens)), rng.sample(range(len(tokens)), 3):
        assert found(parse(turn, tokens, cuts)[0]) == found(parser)
    cut, _ = parse(turn, tokens[: rng.randrange(len(tokens))], reason="length")
    assert cut.finish_reason == "length"
    for short, full in zip(cut.tool_calls, parser.tool_calls, strict=False):
        assert (short.id, short.name) == (full.id, full.name)
        assert full.arguments.startswith(short.arguments)


def wander(intake, turn, rng):
    """Any allowed tokens, leaning towards those that close something."""
    walk = Walk(intake, turn)
    pieces = intake.tokenizer.pieces
    ends = [intake.tokenizer.encode(end, False) for end in CLOSERS]
    while EOS not in walk.tokens[-1:] and len(walk.tokens) < 400:
        allowed = walk.allowed()
        assert allowed
        if len(allowed) > 100 and rng.random() < 0.4:
            for token in rng.choice(ends):
                if walk.allows(token):
                    walk.draw(token)
            continue
        marks = [token for token in allowed if not pieces[token].strip().isalnum()]
        walk.draw(rng.choice(marks if marks and rng.random() < 0.5 else allowed))
    return walk.tokens


CLOSERS = [
    *(
        '"',
        "'",
        ":",
        "=",
        ">\n",
        '<|"|>',
        "</parameter>",
        "\n</parameter>",
        "</｜DSML｜ parameter>",
    ),
    *("</arg_key>", "</arg_value>", "</think>", "[/THINK]", "<channel|>", "<|end|>"),
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_whatever_the_masks_allow_is_a_valid_call_of_a_real_tool(name):
    finished = 0
    for seed in range(9):
        rng = random.Random(seed)
        intake = intake_for(TEMPLATES[name], KINDS[seed % 3])
        schemas = {"get": SCHEMA, "get.all": AWKWARD}
        strict = seed < 6
        options = {"tool_choice": "required", "params": {"thinking_token_budget": 3}}
        turn = turn_of(intake, tools=tools(strict, **schemas), **options)
        tokens = wander(intake, turn, rng)
        done = tokens[-1] == EOS
        parser, events = parse(turn, tokens, range(len(tokens)), "stop" if done else "length")
        assert parser.finish_reason == ("tool_calls" if done else "length")
        for index, call in enumerate(parser.tool_calls[: None if done else -1]):
            schema = schemas[call.name]
            jsonschema.validate(
                json.loads(call.arguments), schema if strict else {"type": "object"}
            )
            assert CallStart(index, call.id, call.name) in events
            pieces = [e.text for e in events if isinstance(e, Arguments) and e.index == index]
            assert "".join(pieces) == call.arguments
            finished += 1
    assert finished >= 3


@pytest.mark.parametrize("kind", KINDS)
def test_beside_a_format_whatever_the_masks_allow_is_a_valid_call_or_a_valid_answer(kind):
    """Llama's calls start as the answer does, and here their first keys do too."""
    schema = {"properties": {"nap": {"type": "boolean"}}, "required": ["nap"], "type": "object"}
    schema["additionalProperties"] = False
    intake = intake_for(TEMPLATES["llama3_json"], kind)
    params = {"structured_outputs": {"json": schema}}
    turn = turn_of(intake, tools=tools(strict=True, get=schema), params=params)
    for seed in range(12):
        parser, _ = parse(turn, wander(intake, turn, random.Random(seed)))
        [written] = [call.arguments for call in parser.tool_calls] or [parser.text]
        jsonschema.validate(json.loads(written), schema)


def test_real_templates_lose_no_text_and_their_calls_are_read_back():
    # One of each family's near copies, since compiling a template is slow.
    sources = {re.sub(r"_v\d+$", "", name): text for name, text in real_templates().items()}
    if not sources:
        pytest.skip("needs trl's templates")
    markers = markers_in(*sources.values())
    given = {"count": 3, "flag": True, "place": {"name": "é"}, "tags": ["a"], "text": "x, 1"}
    offered = tools(strict=False)
    history = [
        {"role": "system", "content": "First rule."},
        USER,
        assistant([("get", given), ("get.all", given)], reasoning="Hm."),
        {"role": "tool", "tool_call_id": "call_1", "content": "Second result."},
        {"role": "tool", "tool_call_id": "call_0", "content": "First result."},
        {"role": "assistant", "content": "An answer."},
        {"role": "system", "content": "Late rule."},
        {"role": "user", "content": "A question."},
    ]
    said = "First result.", "Second result.", "An answer.", "Late rule.", "A question."
    for name, source in sources.items():
        intake = intake_for(source, "special", markers)
        prompt = turn_of(intake, history, tools=offered, reasoning_effort="low").prompt
        assert "First rule." in prompt and "get.all" in prompt, name
        assert sorted(said, key=prompt.index) == list(said), name

        whole = intake.render(
            Chat.checked(messages=[USER, assistant([("get", given)])], tools=offered)
        )
        marker = intake.chat_template.layout.tools.syntax.marker
        reply = whole[whole.rindex(marker, 0, whole.rindex("count")) :]
        turn = turn_of(intake, tools=offered)
        walk = Walk(intake, turn)
        if turn.stages.first == "reasoning":
            walk.write(intake.chat_template.thinking.style.close)
        for token in intake.tokenizer.encode(reply, False):
            if not walk.allows(token):
                break
            walk.draw(token)
        if not walk.allows(EOS):  # DeepSeek's templates leave a lone call's list open
            walk.write("<｜tool▁calls▁end｜>")
        assert calls_in(parse(turn, walk.tokens)[0]) == [("get", given)], name
