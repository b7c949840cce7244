"""Beams, select, structured output and speculation over HTTP, where other servers have failed."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import pydantic
import pytest
from models import PROSE, SMOLLM2
from servers import CHAT, COMPLETIONS, Server, eventually, joined, without_nulls
from traffic import FEATURES, SETTINGS

SELECT = "/v1/select"
BOAT = [{"role": "user", "content": "Name a boat."}]
PETS = [" cat", " cat food", " catalog", " hippopotamus"]


def schema_format(schema):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": schema}}


@pytest.fixture(scope="module")
def guessing():
    with Server("--device", "cpu", "--spec-method", "ngram", "--spec-tokens", 6) as server:
        yield server


COMPASS = "Say it again: north south east west, north south east west, north"
REDS = {"prompt": " red" * 6, "frequency_penalty": 1.5, "logit_bias": {"2382": 12}}


@pytest.mark.parametrize(
    "body",
    [
        {"prompt": COMPASS, "temperature": 0.8},
        {"prompt": COMPASS, "temperature": 0},
        {**REDS, "temperature": 0},
        {**REDS, "structured_outputs": {"regex": "( red){3}( blue| red)+"}},
    ],
    ids=["seeded", "greedy", "penalty", "regex"],
)
def test_speculation_changes_no_bit(smol, guessing, body):
    body = {**body, "seed": 4, "logprobs": 1, "max_tokens": 24}
    before = guessing.metric("spec_decode_num_draft_tokens_total")
    plain = smol.ask(**body)
    guessed = guessing.ask(**body)
    for key in "choices", "usage", "system_fingerprint":
        assert guessed[key] == plain[key]
    assert joined(guessing.chunks(**body)) == [without_nulls(plain["choices"][0])]
    assert guessing.metric("spec_decode_num_draft_tokens_total") > before


def test_accepted_guesses_are_counted_and_beams_get_none(guessing):
    def counts():
        names = "drafts", "draft_tokens", "accepted_tokens"
        return [guessing.metric(f"spec_decode_num_{name}_total") for name in names]

    body = {"prompt": " red" * 6, "temperature": 0, "max_tokens": 8}
    before = counts()
    guessing.ask(**body, beam_width=2)
    assert counts() == before
    guessing.ask(**body, logit_bias={"2382": 100})
    assert [now - then for now, then in zip(counts(), before, strict=True)] == [1, 6, 6]


def test_a_character_of_several_tokens_is_whole_or_cut_alike_in_a_stream(smol):
    body = {"prompt": "Animals:", "structured_outputs": {"regex": "猫🦊"}, "temperature": 0}
    for max_tokens, reason in (12, "stop"), (2, "length"):
        plain = smol.choice(**body, seed=0, max_tokens=max_tokens)
        assert joined(smol.chunks(**body, seed=0, max_tokens=max_tokens)) == [without_nulls(plain)]
        assert (plain["finish_reason"], plain["text"] == "猫🦊") == (reason, reason == "stop")


def test_a_grammar_that_allows_one_token_gives_finite_logprobs(smol):
    body = {"prompt": "Tea is hot.", "logprobs": 5, "logprobs_mode": "processed"}
    logprobs = smol.choice(**body, structured_outputs={"regex": "7"})["logprobs"]
    assert logprobs["top_logprobs"] == [{"7": 0.0}, {"<|im_end|>": 0.0}]
    echoed = smol.post(COMPLETIONS, body | {"echo": True, "structured_outputs": {"regex": "7"}})
    assert (echoed.status_code, echoed.json()["error"]["param"]) == (400, "structured_outputs")


@pytest.mark.parametrize(
    "bad",
    [
        {"structured_outputs": {"regex": "([a-"}},
        {"structured_outputs": {"json": ""}},
        {"response_format": schema_format({"$ref": "#/$defs/missing"})},
        {"response_format": {"type": "json_schema"}},
    ],
    ids=str,
)
def test_a_bad_grammar_is_a_400_before_any_stream_and_disturbs_nobody(small, bad):
    body = {"prompt": "The kettle", "seed": 1, "max_tokens": 60, "logprobs": 1}
    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(small.choice, **body)
        response = small.post(COMPLETIONS, {"prompt": "Code:", "stream": True, **bad})
    assert response.status_code == 400
    assert [response.json()["error"]["param"]] == list(bad)
    assert beside.result() == small.choice(**body)


def test_beams_honour_stops_and_stream_their_result_at_the_end(smol):
    body = {"prompt": "Monday, Tuesday,", "use_beam_search": True, "n": 3, "stop": [","]}
    reply = smol.ask(**body, logprobs=1)
    assert [choice["seed"] for choice in reply["choices"]] == [None] * 3
    assert reply["choices"][0]["text"] == " Wednesday"
    assert not any("," in choice["text"] for choice in reply["choices"])
    chunks = smol.chunks(**body, logprobs=1, stream_options={"include_usage": True})
    assert joined(chunks) == [*map(without_nulls, reply["choices"])]
    assert (len(chunks), chunks[-1]["usage"]) == (4, reply["usage"])


def test_a_beam_wider_than_the_server_is_a_400_and_one_as_wide_finishes(small):
    body = {"prompt": "The kettle", "use_beam_search": True, "max_tokens": 8}
    assert small.post(COMPLETIONS, {**body, "n": 17}).json()["error"]["param"] == "beam_width"
    assert len(small.ask(**body, n=16)["choices"]) == 16


def test_a_client_that_leaves_frees_its_beams(small):
    body = {"prompt": ["The kettle"] * 9, "beam_width": 4, "ignore_eos": True, "max_tokens": 1200}
    with small.open_stream(**body):
        eventually(lambda: small.metric("num_requests_running") > 4)
    assert eventually(small.is_idle, seconds=10)


def test_json_closes_however_much_whitespace_is_wanted(smol):
    schema = {
        "type": "object",
        "properties": {"ok": {"type": "boolean"}},
        "required": ["ok"],
        "additionalProperties": False,
    }
    body = {"messages": BOAT, "logit_bias": {"198": 100, "216": 100}, "temperature": 0}
    choice = smol.choice(CHAT, **body, max_tokens=64, response_format=schema_format(schema))
    assert choice["finish_reason"] == "stop"
    jsonschema.validate(json.loads(choice["message"]["content"]), schema)
    cut = smol.choice(CHAT, **body, max_tokens=3, response_format={"type": "json_object"})
    assert (cut["finish_reason"], cut["message"]["content"][0]) == ("length", "{")


@pytest.mark.parametrize(
    "schema", [{"type": "string", "pattern": "^[a-z]+$", "maxLength": 3}, {"enum": ["é猫", "ß"]}]
)
def test_the_whole_schema_is_enforced_without_escapes(smol, schema):
    body = {"messages": BOAT, "seed": 1, "n": 12, "max_tokens": 32}
    for choice in smol.ask(CHAT, **body, response_format=schema_format(schema))["choices"]:
        text = choice["message"]["content"]
        assert "\\" not in text
        jsonschema.validate(json.loads(text), schema)


def test_the_sdk_parses_a_nested_model(smol):
    class Hull(pydantic.BaseModel):
        masts: int = pydantic.Field(ge=0, le=5)
        wooden: bool | None

    class Boat(pydantic.BaseModel):
        name: str = pydantic.Field(max_length=12)
        hull: Hull

    reply = smol.sdk().chat.completions.parse(
        model=SMOLLM2, messages=BOAT, response_format=Boat, seed=0, max_tokens=150
    )
    assert isinstance(reply.choices[0].message.parsed.hull, Hull)


def test_select_scores_whole_choices_as_echo_does_in_any_order(smol):
    reply = smol.ask(SELECT, prompt="My pet is a", choices=PETS, method="sum")
    assert (reply["index"], reply["text"]) == (0, " cat")
    for pet, score in zip(PETS, reply["scores"], strict=True):
        echo = smol.choice(prompt="My pet is a" + pet, echo=True, logprobs=0, max_tokens=0)
        assert score["token_logprobs"] == echo["logprobs"]["token_logprobs"][4:]
        assert score["score"] == sum(score["token_logprobs"])
    moved = [pet.lstrip() for pet in reversed(PETS)]
    other = smol.ask(SELECT, prompt="My pet is a ", choices=moved, method="sum")
    assert (other["index"], other["scores"]) == (3, reply["scores"][::-1])
    assert other["usage"] == reply["usage"]


def test_hundreds_of_selects_among_other_traffic_agree(small):
    question = {"prompt": PROSE, "choices": ["the river", "tea", "the old stone bridge"]}
    kinds = SETTINGS + FEATURES
    expected = small.ask(SELECT, **question)["scores"]

    def ask(index):
        if index % 5:
            return small.ask(SELECT, **question, cache_salt=str(index % 7))["scores"]
        small.ask(prompt=PROSE[index // 5 :], **kinds[index // 5 % len(kinds)])
        return expected

    with ThreadPoolExecutor(64) as pool:
        assert list(pool.map(ask, range(300))) == [expected] * 300


@pytest.mark.parametrize("page", ["beams", "select", "structured-output", "speculation"])
def test_the_manuals_examples_print_what_it_says(smol, page, capsys):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
    [(code, printed)] = re.findall(r"```python\n(.*?)```\s*```text\n(.*?)```", text, re.DOTALL)
    code = code.replace("http://127.0.0.1:8000", smol.url).replace("LLM(", 'LLM(device="cpu", ')
    exec(code, {"__name__": "example"})
    assert capsys.readouterr().out == printed
