"""A schema's grammar allows only valid values, and the ordinary ones among them."""

import itertools
import json
import random
import re
from enum import Enum
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from grammars import accepts, start, walk
from hypothesis import given, settings
from hypothesis import strategies as st
from openai.lib._pydantic import to_strict_json_schema

from isotoken import RequestError
from isotoken.sampler.grammar import limits
from isotoken.sampler.grammar.formats import StructuredOutputs
from isotoken.sampler.grammar.schema.convert import schema_rule

DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
DRAFT_7 = {"$schema": "http://json-schema.org/draft-07/schema#"}
INTEGER = {"type": "integer"}
STRING = {"type": "string"}
VALUES = [None, True, 0, 1, 2, -1, 1.5, "", "a", "b", "ab", 'a"\n', [], [1], [1, 1], ["a", 1]]
VALUES += [{}, {"a": 1}, {"b": "a"}, {"a": "a", "b": None}, {"ab": 2, "c": 1}]


def obj(required="", **properties):
    return {"type": "object", "properties": properties, "required": list(required)}


def array(items, **more):
    return {"type": "array", "items": items, **more}


def check_sound(schema, state, walks):
    validator = jsonschema.validators.validator_for(schema)(schema)
    generator = random.Random(0)
    texts = [walk(state, generator, 25) for _ in range(walks)]
    texts += [text for text in map(json.dumps, VALUES) if accepts(state, text)]
    for text in filter(None, texts):
        assert validator.is_valid(json.loads(text)), (schema, text)


# Each has values on both sides, and the validator says which is which.
KINDS = {
    "oneOf by $ref": (
        {
            "oneOf": [{"$ref": "#/$defs/a"}, {"$ref": "#/$defs/b~1c"}],
            "$defs": {"a": obj("k", k={"const": 1}, x=INTEGER), "b/c": obj("k", k={"enum": [2]})},
        },
        [{"k": 1, "x": 3}, {"k": 2, "x": "s"}, {"k": 1, "x": "s"}, {"k": 3}],
    ),
    "oneOf by required": (
        obj(a=INTEGER, b=INTEGER) | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}, {"a": 1, "b": 1}, {}],
    ),
    "oneOf that overlaps": ({"oneOf": [INTEGER, {"type": "number"}]}, [1.5, 1, 2.0]),
    "oneOf of ranges": (
        INTEGER | {"oneOf": [{"maximum": 5}, {"minimum": 3}]},
        [2, 3, 5, 6],
    ),
    "oneOf of strings": (
        STRING | {"oneOf": [{"pattern": "^a"}, {"maxLength": 2}]},
        ["abc", "b", "ab", "bcd"],
    ),
    "never": (obj(a={"not": {}}, b=INTEGER), [{"b": 1}, {"a": 1}]),
    "not": ({"not": {"enum": ["a", 3, None, [1]]}}, ["b", 2, 4, [2], "a", 3, 3.0, None, [1]]),
    "if": (
        obj("k", k=STRING, x=INTEGER)
        | {"if": obj(k={"const": "a"}), "then": {"required": ["x"]}, "else": obj(x=False)},
        [{"k": "a", "x": 1}, {"k": "b"}, {"k": "a"}, {"k": "b", "x": 1}],
    ),
    "dependencies": (
        DRAFT_7 | obj(a={}, b={}, c={}) | {"dependencies": {"a": ["b"], "c": obj(b=STRING)}},
        [{"a": 1, "b": 1}, {"b": "s", "c": 1}, {"a": 1}, {"b": 1, "c": 1}],
    ),
    "dependentRequired": (
        obj(a={}, b={}) | {"dependentRequired": {"b": ["a"]}},
        [{"a": 1}, {"a": 1, "b": 1}, {"b": 1}],
    ),
    "record": (
        {"type": "object", "propertyNames": STRING, "additionalProperties": INTEGER},
        [{'a"': 1, "": 2}, {"a": "s"}],
    ),
    "record with few keys": (
        {"type": "object", "propertyNames": {"enum": ["a", "b"]}, "required": ["b"]},
        [{"a": 1, "b": 2}, {"b": 1}, {"b": 1, "c": 1}, {"a": 1}],
    ),
    "overlapping patternProperties": (
        {"type": "object", "patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}},
        [{"ab": 5}, {"a": 1}, {"b": "s"}, {"ab": 1}, {"ab": "s"}],
    ),
    "line breaks in a key": (
        {"patternProperties": {"^a.*$": INTEGER}, "propertyNames": STRING},
        [{"ab": 1}, {"b\n": "s"}, {"a\n": "s"}, {"a\rb": "s"}],
    ),
    "unevaluatedProperties": (
        obj(a={}) | {"allOf": [obj(b={})], "unevaluatedProperties": False},
        [{"a": 1, "b": 1}, {"a": 1, "c": 1}],
    ),
    "unevaluatedProperties beside an enum": (
        {"enum": [{"a": 1}, {"a": "s"}], "unevaluatedProperties": INTEGER},
        [{"a": 1}, {"a": "s"}],
    ),
    "counted properties": (
        obj(a={}, b={}, c={}) | {"minProperties": 2, "maxProperties": 2},
        [{"a": 1, "c": 1}, {"b": 1, "z": 1}, {"y": 1, "z": 1}, {"a": 1}, {"a": 1, "b": 1, "z": 1}],
    ),
    "a set of choices": (
        array({"enum": ["a", "ab", 1]}, uniqueItems=True, minItems=2),
        [["ab", "a"], [1, "a", "ab"], ["a"], ["a", 1, "a"]],
    ),
    "a set of strings": (array(STRING, uniqueItems=True), [[], ["x", "", "y"], ["x", "y", "x"]]),
    "a set of integers": (array(INTEGER, uniqueItems=True, minItems=2), [[3, 1], [3, 3]]),
    "a set of objects": (array(obj(a={}), uniqueItems=True), [[{"a": 1}], [{}, {}]]),
    "contains": (array(INTEGER, contains={"const": 7}, maxContains=1), [[7, 1], [1], [7, 7]]),
    "a tuple split by an applicator": (
        DRAFT_7 | {"items": [INTEGER], "allOf": [{"type": "array"}], "additionalItems": False},
        [[1], [1, 2]],
    ),
    "recursion beside other keywords": (
        obj(next={"$ref": "#", "required": ["n"]}, n=INTEGER),
        [{"next": {"next": {"n": 1}, "n": 2}}, {"next": {}}],
    ),
    "anchors and ids": (
        {
            "$id": "https://example.com/a/root",
            "$defs": {"x": {"$id": "x", "$defs": {"y": {"$anchor": "y", "not": STRING}}}},
        }
        | array({"$ref": "x#y"}),
        [[1], ["s"]],
    ),
    "draft 4's exclusive bounds": (
        DRAFT_4 | {"type": "number", "minimum": 0, "exclusiveMinimum": True, "maximum": 0.5},
        [0.25, 0],
    ),
    "bounds in two places": (
        {"type": "number", "exclusiveMinimum": 0, "allOf": [{"maximum": 0.5}]},
        [0.25, 0],
    ),
    "constants that llguidance cannot spell": (
        {"enum": [2**60 + 1, "a\x01"]},
        [2**60 + 1, "a\x01", 2**60],
    ),
    "a format that is only a note": (STRING | {"format": "colour"}, ["teal", 1]),
}


@pytest.mark.parametrize(("schema", "values"), KINDS.values(), ids=KINDS)
def test_each_kind_of_keyword_is_enforced(schema, values):
    state = start(json=schema)
    validator = jsonschema.validators.validator_for(schema)(schema)
    valid = list(map(validator.is_valid, values))
    assert set(valid) == {True, False}
    for indent in (None, 2):
        assert [accepts(state, json.dumps(value, indent=indent)) for value in values] == valid
    check_sound(schema, state, walks=4)


def applicators(inner):
    names = st.sampled_from(["a", "b", "ab"])
    single = ["not", "items", "contains", "propertyNames", "additionalProperties"]
    lists = ["allOf", "anyOf", "oneOf", "prefixItems"]
    keyword = st.one_of(
        st.dictionaries(st.sampled_from([*single, "unevaluatedProperties"]), inner, max_size=1),
        st.dictionaries(
            st.sampled_from(lists), st.lists(inner, min_size=1, max_size=3), max_size=1
        ),
        st.fixed_dictionaries({"if": inner, "then": inner, "else": inner}),
        st.fixed_dictionaries({"properties": st.dictionaries(names, inner, max_size=2)}),
        st.fixed_dictionaries({"patternProperties": st.dictionaries(st.just("^a"), inner)}),
        st.fixed_dictionaries({"dependentSchemas": st.dictionaries(names, inner, max_size=1)}),
    )
    return st.builds(
        lambda *parts: {k: v for p in parts for k, v in p.items()}, inner, keyword, keyword
    )


ASSERTIONS = [{"type": kind} for kind in ("object", "array", "string", "integer", "number")]
ASSERTIONS += [{"enum": VALUES[first::5]} for first in range(5)]
ASSERTIONS += [
    {end + what: 1} for end in ("min", "max") for what in ("Length", "Items", "Properties")
]
ASSERTIONS += [{"required": ["a"]}, {"required": ["b"]}, {"pattern": "b"}, {"uniqueItems": True}]
ASSERTIONS += [{"minimum": 1}, {"exclusiveMaximum": 2}, {"multipleOf": 2}, {}]


@settings(max_examples=100, derandomize=True, deadline=None, database=None)
@given(st.recursive(st.sampled_from(ASSERTIONS), applicators, max_leaves=10))
def test_no_mix_of_keywords_allows_an_invalid_value(schema):
    try:
        state = start(json=schema)
    except RequestError as refusal:
        assert "allows no value" in str(refusal)
    else:
        check_sound(schema, state, walks=3)


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!\.)(?!.*\.\.)([a-b.]*)[a-b]@$",
        r"^(?=.*a)(?=.*\d).{3,}$",
        r"^((?!ab).)*$",
        r"^(?!-)[a-b-]{1,3}(?<!-)$",
        r"^a(?!$)(b(?=\d))?\d*$",
        r"(^|@)(?!a)[^\W\d]|\\(?=\")",
    ],
)
def test_a_pattern_with_lookaround_matches_what_python_finds(pattern):
    state = start(json=STRING | {"pattern": pattern})
    for letters in itertools.chain(*(itertools.product('ab1.@-"\\', repeat=n) for n in range(5))):
        text = "".join(letters)
        assert accepts(state, json.dumps(text)) == bool(re.search(pattern, text)), text


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Leaf(pydantic.BaseModel):
    kind: Literal["leaf"] = "leaf"
    uses: dict[Colour, bool] = {}


class Fork(pydantic.BaseModel):
    kind: Literal["fork"] = "fork"
    colours: set[Colour] = set()
    next: Annotated["Leaf | Fork", pydantic.Field(discriminator="kind")]


@pytest.mark.parametrize("write", [Fork.model_json_schema, lambda: to_strict_json_schema(Fork)])
def test_pydantic_parses_every_reply_to_its_tagged_unions_sets_and_dicts(write):
    state = start(json=write())
    generator = random.Random(0)
    replies = [text for _ in range(20) if (text := walk(state, generator, 150))]
    assert len({type(Fork.model_validate_json(text).next) for text in replies}) == 2
    reply = Fork(colours={Colour.RED}, next=Leaf(uses={Colour.RED: True, Colour.BLUE: False}))
    assert accepts(state, reply.model_dump_json())


def test_number_bounds_agree_with_the_validator():
    ends = [-2, -1.5, -1, -0.5, 0, 0.01, 0.5, 1, 1.5, 3]
    numbers = ["-0", "0.0", "-1.0", "1.00", "0.001", "-0.999", "1.25", *map(str, ends)]
    kinds = itertools.product(["minimum", "exclusiveMinimum"], ["maximum", "exclusiveMaximum"])
    for keys, values in itertools.product(kinds, itertools.combinations(ends, 2)):
        schema = {"type": "number", **dict(zip(keys, values, strict=True))}
        validator = jsonschema.Draft202012Validator(schema)
        state = start(json=schema)
        allowed = [text for text in numbers if accepts(state, text)]
        assert all(validator.is_valid(json.loads(text)) for text in allowed), (schema, allowed)
        assert accepts(state, str(sum(values) / 2)), schema


@pytest.mark.parametrize("more", [{}, {"propertyNames": STRING}], ids=["direct", "rewritten"])
def test_an_escaped_or_repeated_key_cannot_slip_past_and_space_cannot_loop(more):
    state = start(json=obj(a=INTEGER) | more)
    assert accepts(state, '{ "a" : 1 ,\n\t"b":"x\\n" }')
    for text in '{"a":1,"\\u0061":"x"}', '{"a":1,"a":"x"}', '{  "a":1}', "{  }":
        assert not accepts(state, text)


def test_a_schema_that_llguidance_enforces_reaches_it_unchanged():
    schema = obj("a", a={"oneOf": [STRING | {"format": "uuid"}, INTEGER]}, b={"$ref": "#"})
    compiled = json.loads(schema_rule(schema).removeprefix("%json "))
    assert compiled.pop("x-guidance")
    assert json.dumps(compiled) == json.dumps(schema)


@pytest.mark.parametrize(
    ("schema", "reason"),
    [
        (INTEGER | {"minimum": 5, "maximum": 3}, "Unsatisfiable"),
        (INTEGER | {"minimum": 2**53 + 1}, "minimum"),
        ({"oneOf": [STRING, STRING]}, "oneOf"),
        (obj("a", a={"$ref": "#"}) | {"not": STRING}, "no value"),
        (array(obj(), uniqueItems=True, minItems=2), "uniqueItems"),
        (STRING | {"pattern": r"(a)\1"}, "backreference"),
        (obj(a={"pattern": "(a"}), "unclosed group"),
        (obj(a={"$ref": "#/$defs/absent"}), "absent.*points to nothing"),
        (obj(a={"$ref": "https://example.com/a.json"}), "another document"),
        (obj(a={"required": True}), "required cannot be"),
        ({"not": STRING, "allOf": [{"$ref": "#"}]}, "loop"),
        ({"x-guidance": {"lenient": True}}, "x-guidance"),
        ({"maximum": float("nan")}, "JSON"),
        ({"const": "\ud800"}, "surrogate"),
        ({"const": "a" * limits.MAX_GRAMMAR_LENGTH}, "limit is 200000"),
        ({"description": "a" * limits.MAX_SCHEMA_LENGTH}, "limit is 2000000"),
        ("[" * 50000, "not valid JSON"),
        ("", "not valid JSON"),
        ([1], "must be an object"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_a_bad_or_unenforceable_schema_is_refused_with_the_reason(schema, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        StructuredOutputs(json=schema).as_grammar()
    assert "\n" not in str(refusal.value)


def test_descriptions_do_not_count_against_the_length_of_a_grammar():
    schema = obj("a", a={"const": {"title": "t"}}, title=INTEGER)
    state = start(json=schema | {"description": "a" * limits.MAX_GRAMMAR_LENGTH})
    assert accepts(state, '{"a":{"title":"t"},"title":1}')
    assert not accepts(state, '{"a":{"title":"t"},"title":"s"}')


def test_alternatives_that_would_multiply_are_thinned():
    pairs = [{"oneOf": [{"required": [f"a{n}"]}, {"required": [f"b{n}"]}]} for n in range(25)]
    schema = {"type": "object", "allOf": pairs, "additionalProperties": {"const": 1}}
    state = start(json=schema)
    jsonschema.validate(json.loads(walk(state, random.Random(0))), schema)


@pytest.mark.parametrize(
    "level",
    [
        lambda ref: obj(a=ref | {"type": "object"}, b=ref | {"type": "object"}),
        lambda ref: {"allOf": [obj(a=ref, b=ref), obj(a=obj(), b=obj())]},
        lambda ref: obj(a=ref | obj()) | {"anyOf": [obj("a"), obj("b")]},
    ],
)
def test_a_schema_that_llguidance_would_double_at_each_level_stays_small(level):
    levels = {f"{n}": level({"$ref": f"#/$defs/{n + 1}"}) for n in range(18)}
    lark = schema_rule({"$ref": "#/$defs/0", "$defs": levels | {"18": {}}})
    assert lark.startswith("%lark")
    assert len(lark) < 20_000


def test_rewriting_stops_at_its_limit_whether_or_not_a_schema_was_cached(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STEPS", 3000)
    doubling = {f"{n}": {"allOf": [{"$ref": f"#/$defs/{n + 1}"}] * 2} for n in range(60)}
    with pytest.raises(ValueError, match="3000 steps"):
        schema_rule({"not": STRING, "$ref": "#/$defs/0", "$defs": doubling | {"60": INTEGER}})
    for _ in range(2):
        budget = limits.Budget()
        with pytest.raises(ValueError, match="3000 steps"):
            [schema_rule(array(STRING, uniqueItems=True), budget) for _ in range(10)]


def test_the_cache_drops_what_was_used_longest_ago():
    cache = limits.Cache(5)
    for key in "abac":
        cache.put(key, key.upper(), 2)
    assert list(map(cache.get, "abc")) == ["A", None, "C"]
