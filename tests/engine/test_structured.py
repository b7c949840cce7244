"""Structured replies pass an independent validator, and what cannot be enforced is refused."""

import hashlib
import json
import re
import threading
import time

import jsonschema
import pytest
from llguidance import LLParserLimits
from traffic import SCHEMA, admit

from isotoken import LLM, GenerationError, RequestError, SamplingParams
from isotoken.sampler.grammar import matcher
from isotoken.sampler.grammar.limits import MAX_GRAMMAR_LENGTH
from isotoken.sampler.grammar.matcher import Grammars, Move

TREE = {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}
SCHEMAS = [
    SCHEMA,
    TREE,
    {"type": "string", "pattern": "^[a-z]+$", "maxLength": 3},
    {"type": "string", "minLength": 2, "maxLength": 4},
    {"enum": ['é猫\n\t\b\\"', None, 7, {"a": [1]}]},
    {"type": "integer", "exclusiveMinimum": -20, "maximum": 300, "multipleOf": 7},
    {"anyOf": [{"type": "string", "format": "ipv4"}, {"type": "boolean"}]},
    {"type": "array", "prefixItems": [{"const": 1}, {"type": "null"}], "items": False},
    {"type": "array", "items": {"type": "boolean"}, "maxItems": 2, "uniqueItems": False},
    {"type": "array", "items": {"enum": [1, "a", None]}, "uniqueItems": True, "minItems": 2},
    {"type": "integer", "not": {"enum": [0, 2]}, "minimum": -9, "maximum": 9},
    {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
    {
        "properties": {"x-guidance": {"type": "boolean"}, "b": {"const": {"minProperties": 5}}},
        "required": ["x-guidance", "b"],
        "minProperties": 2,
        "additionalProperties": False,
        "type": "object",
    },
]


@pytest.fixture(scope="module", params=["llama", "sentencepiece"])
def llm(request, device):
    folder = request.getfixturevalue(f"tiny_{request.param}")
    with LLM(folder, device=device, kv_cache_tokens=16384) as llm:
        yield llm


def texts(llm, count=24, **structured):
    params = SamplingParams(seed=0, n=count, max_tokens=250, structured_outputs=structured)
    outputs = llm.generate([[5, 6]], params)[0].outputs
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


@pytest.mark.parametrize("schema", SCHEMAS, ids=lambda schema: json.dumps(schema)[:40])
def test_every_seed_gives_a_valid_document(llm, schema):
    replies = texts(llm, json=schema)
    for reply in replies:
        jsonschema.validate(json.loads(reply), schema, format_checker=jsonschema.FormatChecker())
    assert len(set(replies)) > 1
    assert texts(llm, json=json.dumps(schema)) == replies


def test_regexes_choices_and_both_grammar_syntaxes(llm):
    assert all(re.fullmatch(r"[0-9]{2}/猫?", text) for text in texts(llm, regex=r"\d{2}/猫?"))
    choices = ["", "a|b", '"\n', "</s>", "a\x7f"]
    assert set(texts(llm, choice=choices)) <= set(choices)
    assert [texts(llm, 1, choice=[choice])[0] for choice in choices] == choices
    for text in 'start: "(" start? ")"', 'root ::= "(" root? ")"':
        assert all(t == "(" * (len(t) // 2) + ")" * (len(t) // 2) for t in texts(llm, grammar=text))


def test_a_mask_allows_exactly_the_tokens_that_can_continue_the_text(llm):
    words = [b" the", b" the pot", b" tea"]
    intake = llm.engine.intake
    structured = {"choice": [word.decode() for word in words]}
    state = intake.grammars.start(SamplingParams(structured_outputs=structured).grammar)
    pieces = intake.tokenizer.pieces
    text = b""
    for byte in b" the ":
        allowed = {token for token in range(333) if state.allows(token)}
        going_on = {t for t, p in enumerate(pieces) if any(w.startswith(text + p) for w in words)}
        assert allowed == going_on | ({2} if text in words else set())
        [state] = intake.grammars.advance([Move(state, pieces.index(bytes([byte])))])
        text += bytes([byte])


@pytest.mark.parametrize(
    ("structured", "reason"),
    [
        ({"regex": "([a-"}, "unclosed character class"),
        ({"regex": "ab\\"}, "backslash"),
        ({"grammar": 'start: x\nx [stop="]", temperature=0.5]: "a"'}, "temperature"),
        ({"json": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json": {"$ref": "#"}}, "no token"),
        ({"grammar": "nonsense"}, "GBNF"),
        ({"grammar": "start: absent"}, "absent"),
        ({"grammar": 'start: x\nx[temperature=0.5]: "a"'}, "temperature"),
        ({"regex": "a" * MAX_GRAMMAR_LENGTH}, "limit"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_or_unenforceable_grammar_is_refused_with_the_reason(tiny_on_cpu, structured, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        tiny_on_cpu.generate([[5]], SamplingParams.checked(structured_outputs=structured))
    assert refusal.value.param == "structured_outputs"
    assert "\n" not in str(refusal.value)


@pytest.fixture(scope="module")
def tiny_on_cpu(tiny_llama):
    return LLM(tiny_llama, device="cpu")


@pytest.mark.parametrize("nesting", [0, 20])
def test_the_deepest_grammar_that_fits_does_not_overflow_the_stack(tiny_on_cpu, nesting):
    count = MAX_GRAMMAR_LENGTH // (15 + 2 * nesting)
    rules = "".join(f"r{i}:{'(' * nesting}r{i + 1}{')' * nesting}\n" for i in range(count))
    assert texts(tiny_on_cpu, 1, grammar=f'start: r0\n{rules}r{count}: "a"') == ["a"]


@pytest.mark.parametrize(
    "fields",
    [{"min_tokens": [0, 1]}, {"ignore_eos": True}, {"structured_outputs": {"regex": "a"}}],
    ids=str,
)
def test_a_grammar_must_be_the_only_one_and_free_to_end(fields):
    with pytest.raises(RequestError) as refusal:
        SamplingParams.checked(response_format={"type": "json_object"}, **fields)
    assert [refusal.value.param] == list(fields)


def test_a_dead_end_fails_its_own_request_only(llm):
    letter = llm.engine.intake.tokenizer.pieces.index(b"a")
    stuck = SamplingParams(structured_outputs={"regex": "aab"}, allowed_token_ids=[letter])
    with pytest.raises(GenerationError, match="no token is left") as failure:
        llm.generate([[5], [6]], [stuck, SamplingParams(seed=1)])
    assert failure.value.results == [None, *llm.generate([[6]], SamplingParams(seed=1))]


def test_a_grammars_limits_are_spent_by_its_own_sequence_alone(tiny_on_cpu, monkeypatch):
    limits = LLParserLimits(max_lexer_states=300, precompute_large_lexemes=False)
    monkeypatch.setattr(matcher, "_LIMITS", limits)
    monkeypatch.setattr(matcher, "_UNSHARED_LIMITS", limits)
    digits = [tiny_on_cpu.engine.intake.tokenizer.pieces.index(digit) for digit in (b"0", b"1")]
    fields = {"structured_outputs": {"regex": "[01]*1[01]{12}"}, "allowed_token_ids": digits}
    short = SamplingParams(seed=0, n=12, max_tokens=60, **fields)  # each digit makes new states
    expected = tiny_on_cpu.generate([[5]], short)
    with pytest.raises(GenerationError, match="the grammar failed partway"):
        tiny_on_cpu.generate([[5]], SamplingParams(seed=0, max_tokens=1000, **fields))
    assert tiny_on_cpu.generate([[5]], short) == expected


def test_a_slow_grammar_is_left_out_of_the_batch_and_not_waited_for(tiny_on_cpu, monkeypatch):
    engine = tiny_on_cpu.engine
    advance = Grammars.advance
    batches = []
    digit = engine.intake.tokenizer.pieces.index(b"7")

    def dawdling(self, moves):
        batches.append([move.token == digit for move in moves])
        end = time.thread_time() + 0.03 * any(batches[-1])
        while time.thread_time() < end:
            hashlib.sha256(bytes(100_000))  # which releases the GIL, as llguidance does
        return advance(self, moves)

    regexes = "7{99}", "[a-z]{99}"
    both = [SamplingParams(seed=0, structured_outputs={"regex": regex}) for regex in regexes]
    expected = tiny_on_cpu.generate([[5], [6]], both)
    monkeypatch.setattr(Grammars, "advance", dawdling)
    assert tiny_on_cpu.generate([[5], [6]], both) == expected
    assert sum(any(batch) and len(batch) > 1 for batch in batches) <= 1


def test_other_requests_run_while_a_mask_is_stuck(llm, monkeypatch):
    engine = llm.engine
    release = threading.Event()
    advance = Grammars.advance
    params = SamplingParams(seed=2, structured_outputs={"regex": "[a-z]{9}"})
    [expected] = llm.generate([[5]], params)
    monkeypatch.setattr(Grammars, "advance", lambda *given: release.wait() and advance(*given))
    engine.add(admit(llm, [5], params))
    engine.add(free := admit(llm, [6], SamplingParams(max_tokens=40, ignore_eos=True)))
    try:
        ended = [update.request_id for _ in range(45) for update in engine.step()]
    finally:
        release.set()
    assert ended == [free.id]
    while not (updates := engine.step()):
        pass
    assert updates[0].outputs == expected.outputs
