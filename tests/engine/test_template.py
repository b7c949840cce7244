"""From a conversation to a prompt, with no engine."""

import pickle
from dataclasses import replace

import jinja2
import pytest
from dialects import PLAIN, TEMPLATES, intake_for, turn_of

from isotoken import RequestError, StartupError, ToolCall
from isotoken.engine.text import sandbox
from isotoken.engine.text.messages import Chat
from isotoken.engine.text.searches import with_breaks
from isotoken.engine.text.template import ChatTemplate

USER = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Yes."}
TOOL = {"type": "function", "function": {"name": "add", "description": "Adds."}}
EACH = "{% for m in messages %}@{% endfor %}"


def system(text):
    return {"role": "system", "content": text}


def called(*ids, arguments='{"b": 1, "a": 2}', **fields):
    calls = [{"id": id_, "function": {"name": "add", "arguments": arguments}} for id_ in ids]
    return {"role": "assistant", "content": None, "tool_calls": calls, **fields}


def result(id_, text):
    return {"role": "tool", "tool_call_id": id_, "content": text}


def rendered(source, messages=(USER,), **fields):
    return intake_for(source).render(Chat.checked(messages=messages, **fields))


def test_a_template_gets_a_fixed_date_unless_it_is_given_another():
    source = "{{ strftime_now('%a %A %d %b %B %Y %p') }} {{ messages[0].content }}"
    assert rendered(source) == "Wed Wednesday 01 Jan January 2025 AM Hi"
    later = rendered(source, chat_template_kwargs={"today": "2030-12-08"})
    assert later == "Sun Sunday 08 Dec December 2030 AM Hi"


def test_the_date_does_not_follow_the_locale(monkeypatch):
    class German(sandbox.date):  # few machines have a second locale installed
        def strftime(self, format_):
            return "Mai" if format_[-1] in "aAbBcpxX" else super().strftime(format_)

    monkeypatch.setattr(sandbox, "date", German)
    source = "{{ strftime_now('%a %A %b %B %p') }}{{ messages[0].content }}"
    assert rendered(source) == "Wed Wednesday Jan January AMHi"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_may_be_saved_on_windows(tmp_path, encoding):
    (tmp_path / "chat.jinja").write_text("é\n{{ messages[0].content }}\n", encoding, newline="\r\n")
    assert rendered(str(tmp_path / "chat.jinja")) == "é\nHi"


@pytest.mark.parametrize(
    ("source", "variables", "reason"),
    [
        (None, {}, "no chat template"),
        ("{{ raise_exception('roles must alternate') }}", {}, "roles must alternate"),
        ("{{ messages.__class__.__mro__ }}", {}, "unsafe"),
        ("{{ 1 }}", {"chat_template": "{{ 2 }}"}, "cannot set chat_template"),
        ("{{ enable_thinking }}", {"enable_thinkng": False}, "does not use enable_thinkng"),
        ("{{ 1 }}", {"today": 5}, "today"),
        (PLAIN, {"enable_thinking": True}, "does not use enable_thinking"),
    ],
)
def test_a_template_runs_sandboxed_and_fails_clearly(source, variables, reason):
    with pytest.raises(RequestError, match=reason):
        rendered(source, chat_template_kwargs=variables)


@pytest.mark.parametrize("name", ["enable_thinking", "thinking"])
def test_thinking_may_be_switched_off_where_it_is_never_on(name):
    for source in PLAIN, PLAIN + "</think>":
        assert rendered(source, chat_template_kwargs={name: False}) == rendered(source)


@pytest.mark.parametrize(
    "body",
    [
        "{% for part in m.content %}{{ part.text }}{% endfor %};",
        "{{ m.content[0].text }};",
        "{% for p in m.content | selectattr('type', 'eq', 'text') %}{{ p.text }}{% endfor %};",
        "{{ m.content[0].text if m.role == 'user' else m.content + '' }};",
        "{{ m.content | trim }};",
    ],
)
def test_a_template_gets_text_in_the_form_that_it_reads(body):
    in_parts = {"role": "user", "content": [{"type": "text", "text": "Name a boat."}]}
    messages = [system("Be brief."), USER, ANSWER, in_parts]
    assert rendered(EACH.replace("@", body), messages) == "Be brief.;Hi;Yes.;Name a boat.;"


def test_a_message_that_the_template_leaves_out_is_named():
    source = EACH.replace("@", "{{ m.content if m.role == 'user' }}")
    # Its text does occur in the prompt, but as another message's.
    with pytest.raises(RequestError, match=r"at messages\[1\]: .* assistant message"):
        rendered(source, [USER, {**ANSWER, "content": "Hi"}, USER])
    with pytest.raises(RequestError, match=r"at messages\[20\]"):
        rendered(source, [*[USER] * 20, {**ANSWER, "content": "Hi"}, USER])


def test_a_template_may_quote_a_text_and_strip_reasoning():
    source = EACH.replace("@", "{{ m.content.split('</think>')[-1] | upper | tojson }}")
    thought = {**ANSWER, "content": '<think>Hm.</think>"a"', "reasoning": "More."}
    assert rendered(source, [USER, thought]) == '"HI""\\"A\\""'


@pytest.mark.parametrize(
    ("otherwise", "first"),
    [("{{ raise_exception('no') }}", True), ("", True), ("{{ raise_exception('no') }}", False)],
)
def test_a_system_message_that_has_no_place_joins_a_user_turn(otherwise, first):
    shown = f"m.role != 'system' or (loop.first and {first})"
    body = "{% if " + shown + " %}{{ m.role }}:{{ m.content }};{% else %}" + otherwise
    body += "{% endif %}"
    messages = [system("A"), {"role": "developer", "content": "B"}, USER, ANSWER, system("C"), USER]
    opening = "system:A\n\nB;user:Hi;" if first else "user:A\n\nB\n\nHi;"
    assert rendered(EACH.replace("@", body), messages) == opening + "assistant:Yes.;user:C\n\nHi;"


def test_a_message_may_come_back_as_an_sdk_gave_it():
    part = {"type": "text", "text": "Yes.", "cache_control": {"type": "ephemeral"}}
    extras = {"parsed": {"a": 1}, "reasoning_content": "", "function_call": None, "refusal": None}
    extras |= {"annotations": [], "tool_calls": [], "provider_specific_fields": {"a": None}}
    chat = Chat.checked(messages=[USER, {**ANSWER, "content": [part], **extras}])
    assert chat.is_plain
    assert intake_for(PLAIN).render(chat) == rendered(PLAIN, [USER, ANSWER])

    [call] = called("a")["tool_calls"]
    from_sdk = {**call, "index": 0, "function": {**call["function"], "parsed_arguments": {}}}
    as_object = {**call, "function": {"name": "add", "arguments": {"b": 1, "a": 2}}}
    for form in from_sdk, as_object, ToolCall("a", "add", '{"b": 1, "a": 2}'):
        chat = Chat.checked(messages=[USER, {**called(), "tool_calls": [form]}], tools=[TOOL])
        assert Chat.checked(**chat.model_dump(exclude_unset=True)) == chat
        assert intake_for(PLAIN).render(chat) == rendered(PLAIN, [USER, called("a")], tools=[TOOL])


def test_a_template_without_tools_gets_them_as_text():
    history = [system("Be brief."), USER, called("a", "b"), result("b", "2"), result("a", "1")]
    offer, rest = rendered(PLAIN, history, tools=[TOOL]).split("</s>", 1)
    assert offer.startswith("<s>system:Be brief.\n\n") and '"description": "Adds."' in offer
    call = '<tool_call>\n{"name": "add", "arguments": {"b": 1, "a": 2}}\n</tool_call>'
    results = "<tool_response>\n1\n</tool_response>\n\n<tool_response>\n2\n</tool_response>"
    turns = "user:Hi", f"assistant:{call}\n{call}", f"user:{results}", "assistant:"
    assert rest == "<s>" + "</s><s>".join(turns)


def test_a_template_that_hides_only_some_parts_gets_those_as_text_in_its_own_syntax():
    history = [USER, called("a"), result("a", "1")]
    prompt = rendered(TEMPLATES["deepseek_v31"], history, tools=[TOOL])
    assert "Adds." in prompt and "<tool_call>" not in prompt and "<s>tool:1" in prompt
    offers = "{{ tools | tojson }} Answer with <|tool_call|>." + PLAIN
    assert '<|tool_call|>[{"name": "add"' in rendered(offers, history, tools=[TOOL])


def test_parallel_calls_take_a_turn_each_where_a_turn_holds_one():
    history = [USER, called("a", "b", arguments=""), result("b", "2"), result("a", "1")]
    call = '<s>assistant:{"name": "add", "parameters": {}}</s>'
    assert f"{call}<s>tool:1</s>{call}<s>tool:2</s>" in rendered(TEMPLATES["llama3_json"], history)


@pytest.mark.parametrize("source", [PLAIN, *TEMPLATES.values()], ids=["fallback", *TEMPLATES])
def test_each_turn_extends_the_prompt_of_the_last(source):
    history = [system("A"), USER, called("a"), result("a", "1"), system("B"), called("b")]
    history += [result("b", "2"), ANSWER, USER]
    prompts = [rendered(source, history[:end], tools=[TOOL]) for end in (2, 5, 7, 9)]
    assert all(map(str.startswith, prompts[1:], prompts))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"messages": [USER, result("x", "1")]}, r"messages\[1\].tool_call_id: no earlier .*'x'"),
        ({"messages": [USER, {"role": "tool", "content": "1"}]}, "tool_call_id: is required"),
        ({"messages": [USER, called("a", arguments='{"a":')]}, r"\[1\].tool_calls: .* not a JSON"),
        ({"messages": [{**called("a"), "role": "user"}]}, "tool_calls: goes only with"),
        ({"messages": [{"role": "assistant"}]}, "content: is required"),
        (
            {"messages": [{**USER, "content": [{"type": "image_url", "image_url": {}}]}]},
            "image_url",
        ),
        ({"tools": [TOOL, TOOL]}, "tools: 2 tools have the name add"),
        ({"tools": [TOOL] * 513}, "tools: .* at most 512"),
        ({"tools": [{**TOOL, "function": {"name": "a b"}}]}, r"tools\[0\].function.name"),
        ({"tools": [{**TOOL, "function": {"name": "a", "description": "x" * 10**6}}]}, "limit is"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\].type"),
        ({"tool_choice": "required"}, "tool_choice: is required, but there are no tools"),
        ({"tool_choice": "any"}, "tool_choice: .*'required'"),
        ({"tools": [TOOL], "tool_choice": {**TOOL, "function": {"name": "x"}}}, "names x, which"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tools_and_histories_are_refused_by_name(fields, message):
    with pytest.raises(RequestError, match=message):
        rendered(PLAIN, **fields)


@pytest.mark.parametrize(
    ("closing", "ends"),
    [
        ("</s>", []),
        ("<|end|></s>", []),
        ("<|end|>\n", ["<|end|>"]),
        ("<|end|>{{ '</s>' if loop.last }}", ["<|end|>"]),
        ("{{ '</s>' if loop.last else '<|end|>' }}", []),
        (";", []),
    ],
)
def test_the_templates_own_end_of_a_turn_ends_a_reply(closing, ends):
    intake = intake_for(EACH.replace("@", "{{ m.role }}{{ m.content }}" + closing))
    tokens = turn_of(intake).request.sampling.end_token_ids
    assert [intake.tokenizer.piece(token).decode() for token in tokens] == ends


def test_effort_becomes_the_templates_own_switch_and_nearest_level():
    levels = "{{ reasoning_effort if reasoning_effort in ['low', 'high'] }} {{ enable_thinking }}"
    source = levels + "{{ messages[0].content }}"
    efforts = {"minimal": "low", "low": "low", "medium": "high", "max": "high"}
    for effort, level in efforts.items():
        assert rendered(source, reasoning_effort=effort) == f"{level} TrueHi"
    assert rendered(source, reasoning_effort="none", tools=[TOOL]).startswith("low False")
    assert rendered(source, reasoning_effort="none") == rendered(source)  # as it has always been
    given = {"reasoning_effort": "high", "chat_template_kwargs": {"enable_thinking": False}}
    assert rendered(source, **given) == "high FalseHi"


def test_a_parser_may_be_chosen_by_name():
    tokenizer = intake_for(PLAIN).tokenizer
    template = pickle.loads(
        pickle.dumps(ChatTemplate.load(tokenizer, PLAIN, "qwen3_coder", "qwen3"))
    )
    assert "<function=tool_name>" in template.render(Chat.checked(messages=[USER], tools=[TOOL]))
    assert template.thinking.style.open == "<think>"
    with pytest.raises(StartupError, match=r"tool_call_parser='x': must be auto or .* hermes"):
        ChatTemplate.load(tokenizer, PLAIN, tool_call_parser="x")
    with pytest.raises(StartupError, match="reasoning_parser needs a chat template"):
        ChatTemplate.load(tokenizer, None, reasoning_parser="auto")


@pytest.mark.parametrize(
    ("second", "syntax"), [(TEMPLATES["qwen3_xml"], "qwen3_xml"), (PLAIN + "Action:", "hermes")]
)
def test_a_stored_template_for_tools_is_used_if_it_shows_calls(monkeypatch, second, syntax):
    plain = intake_for(PLAIN)
    stored = {"default": PLAIN, "tool_use": "{% for _ in tools %}{% endfor %}" + second}
    monkeypatch.setattr(plain.tokenizer.pretrained, "chat_template", stored)
    intake = replace(plain, chat_template=ChatTemplate.load(plain.tokenizer, None))
    offered = [{"type": "function", "function": {"name": "add"}}]
    turn = turn_of(intake, tools=offered)
    assert turn.template.layout.tools.syntax.name == syntax
    assert turn.prompt == turn_of(intake_for(second.removesuffix("Action:")), tools=offered).prompt
    assert turn_of(intake).prompt == turn_of(plain).prompt
    assert ChatTemplate.load(plain.tokenizer, PLAIN).tool_use is None


FIND = "{%- if i == 2 -%}{%- set ns.done = true -%}{%- endif -%}{{ i }}"


@pytest.mark.parametrize(
    ("body", "steps"),
    [
        (f"{{%- if not ns.done -%}}{FIND}{{%- endif -%}}", 4),
        (f"{{%- if ns.done -%}}\n{{%- else -%}}{FIND}{{%- endif -%}}", 4),
        (f"{{%- if ns.done -%}}.{{%- else -%}}{FIND}{{%- endif -%}}", 9),
        (f"{{%- if not ns.done -%}}{FIND}{{%- else -%}}.{{%- endif -%}}", 9),
        (f"{{%- if not ns.done -%}}{FIND}{{%- endif -%}}.", 9),
    ],
)
def test_a_search_stops_early_only_where_that_changes_nothing(body, steps):
    source = "{%- set ns = namespace(done=false) -%}\n{%- for i in range(9) -%}\n"
    source += body + "{%- endfor -%}"
    jinja = jinja2.Environment(extensions=["jinja2.ext.loopcontrols"])
    numbers = iter(range(9))
    shown = jinja.from_string(with_breaks(source)).render(range=lambda _: numbers)
    assert (shown, next(numbers, 9)) == (jinja.from_string(source).render(), steps)


def test_a_lost_text_is_noticed_though_the_prompt_has_its_letters_elsewhere():
    source = EACH.replace("@", "{% if m.role == 'user' %}{{ m.content }} answer:{% endif %}")
    quiz = [USER | {"content": "Which is right, (1) or (2)?"}, ANSWER | {"content": "a"}] * 7
    with pytest.raises(RequestError, match=r"messages\[1\].*leaves out"):
        rendered(source, quiz)


@pytest.mark.parametrize("name", TEMPLATES)
def test_text_beside_a_call_reaches_the_prompt_with_the_call(name):
    rounds = [
        message
        for id_ in "xy"
        for message in (called(id_, content=f"I will add {id_}."), result(id_, f"It gave {id_}."))
    ]
    prompt = rendered(TEMPLATES[name], [USER, *rounds], tools=[TOOL])
    for id_ in "xy":
        assert "add" in prompt.partition(f"I will add {id_}.")[2].partition(f"It gave {id_}.")[0]


def test_so_it_does_under_a_template_that_shows_only_the_call():
    source = (
        "{{ tools | tojson }}{% for m in messages %}{% if m.tool_calls %}"
        '{"name": "{{ m.tool_calls[0].function.name }}", '
        '"parameters": {{ m.tool_calls[0].function.arguments | tojson }}}'
        "{% else %}{{ m.content }}{% endif %}|{% endfor %}"
    )
    messages = [USER, called("x", content="One moment."), result("x", "3")]
    expected = 'Hi|One moment.\n{"name": "add", "parameters": {"b": 1, "a": 2}}|3|'
    assert rendered(source, messages, tools=[TOOL]).endswith(expected)
