"""What ends a reply: stop strings, stop tokens and end tokens, with a grammar and without."""

import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from traffic import admit

from isotoken import LLM, SamplingParams
from isotoken.engine.text.stops import TextStream

BOS, EOS = 1, 2  # spelt <s> and </s>
PIECES = [b"a", b"b", b"ab", b"ba", b"\xe2", b"\x82\xac", b"\x82\xacb"]


@given(
    pieces=st.lists(st.sampled_from(PIECES), max_size=12),
    stops=st.lists(st.text("ab€", min_size=1, max_size=4), max_size=3),
    keep=st.booleans(),
)
def test_the_text_that_is_taken_adds_up_and_never_shows_a_stop(pieces, stops, keep):
    stream = TextStream(stops, keep)
    whole = b""
    sent = ""
    expected = b"".join(pieces).decode(errors="replace")
    for piece in pieces:
        whole += piece
        text = whole.removesuffix(b"\xe2").decode(errors="replace")
        hits = [(text.find(stop), len(stop), stop) for stop in stops if stop in text]
        assert stream.add(piece) == bool(hits)
        if hits:
            start, length, stop = min(hits)
            expected = text[: start + keep * length]
            assert stream.stop == stop
            break
        sent += stream.take()
    stream.close()
    assert sent + stream.take() == expected


def test_only_what_could_become_a_stop_is_held_back():
    stream = TextStream(["abc"])
    taken = [(stream.add(piece), stream.take())[1] for piece in (b"xa", b"b", b"a", b"x")]
    assert taken == ["x", "", "ab", "ax"]


@given(
    tokens=st.text("abS", max_size=14),
    stop=st.tuples(st.text("abS", max_size=2), st.text("abS", max_size=2)).map("S".join),
    keep=st.booleans(),
)
def test_a_stop_matches_across_the_skipped_tokens_that_it_holds(tokens, stop, keep):
    stream = TextStream([stop.replace("S", "<s>")], keep)
    sent = ""
    drawn = ""
    for token in tokens:
        drawn += token
        if stream.skip(b"<s>") if token == "S" else stream.add(token.encode()):
            break
        sent += stream.take()
    stream.close()
    before, found, _ = tokens.partition(stop)
    assert drawn == before + found
    assert sent + stream.take() == (before + found * keep).replace("S", "")


@pytest.fixture(scope="module")
def llm(tiny_llama):
    with LLM(tiny_llama, device="cpu", kv_cache_tokens=4096) as llm:
        yield llm


def reply(llm, end_ids=(), **fields):
    request = admit(llm, [5], SamplingParams(**{"seed": 0, "max_tokens": 40} | fields))
    request = replace(request, sampling=replace(request.sampling, end_token_ids=end_ids))
    [update] = llm._run([request])
    return update.outputs[0]


def token_of(llm, text):
    return llm.engine.intake.tokenizer.pieces.index(text.encode())


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize(
    ("stop", "tokens", "text"),
    [("<s>", 3, "xy"), ("y<s>z", 4, "x"), ("z</s>", 5, "xy<s>"), ("q", 5, "xy<s>z")],
)
def test_a_stop_string_may_be_or_span_a_special_token(llm, stop, tokens, text, skip):
    spelling = {"grammar": f'start: "xy" <[{BOS}]> "z"'}
    output = reply(llm, structured_outputs=spelling, stop=stop, skip_special_tokens=skip)
    assert output.text == (text.replace("<s>", "") if skip else text)
    assert (len(output.token_ids), output.finish_reason) == (tokens, "stop")
    assert output.stop_string == (None if stop == "q" else stop)


def test_other_stop_strings_do_not_see_a_skipped_token(llm):
    spelling = {"grammar": f'start: "xy" <[{BOS}]> "z"'}
    assert reply(llm, structured_outputs=spelling, stop=["s", "<", "s>z"]).text == "xyz"
    assert reply(llm, structured_outputs=spelling, stop="yz").text == "x"


@pytest.mark.parametrize("beams", [{}, {"beam_width": 2}], ids=str)
@pytest.mark.parametrize("keep", [False, True])
def test_a_stop_token_that_a_grammar_needs_does_not_cut_it_short(llm, keep, beams):
    stops = [token_of(llm, mark) for mark in ",]"]
    fields = {"stop_token_ids": stops, "include_stop_str_in_output": keep, **beams}
    output = reply(llm, structured_outputs={"regex": r"\[\[1,2\],3\]"}, **fields)
    assert (json.loads(output.text), output.finish_reason) == ([[1, 2], 3], "stop")
    assert output.token_ids[-1] == (stops[1] if keep else EOS)


def test_a_stop_token_ends_a_grammar_that_is_complete(llm):
    comma = token_of(llm, ",")
    fields = {"stop_token_ids": [comma], "logit_bias": {comma: 100}}
    output = reply(llm, structured_outputs={"regex": "1,2(,3)*"}, **fields)
    assert (output.text, output.token_ids[-1], output.finish_reason) == ("1,2", comma, "stop")


def test_an_end_token_counts_as_eos(llm):
    eager = {"logit_bias": {BOS: 100}, "skip_special_tokens": False}
    output = reply(llm, (BOS,), include_stop_str_in_output=True, **eager)
    assert (output.token_ids, output.text, output.finish_reason) == ([BOS], "", "stop")
    assert reply(llm, (BOS,), min_tokens=3, **eager).token_ids.index(BOS) == 3
    assert reply(llm, (BOS,), ignore_eos=True, **eager).token_ids == [BOS] * 40
    assert reply(llm, (BOS,), beam_width=2, **eager).token_ids == [BOS]


@pytest.mark.parametrize("grammar", ['start: "xyz"', f'start: "xyz" <[{BOS}]>'])
def test_an_end_token_ends_a_grammar_but_only_at_its_end(llm, grammar):
    output = reply(llm, (BOS,), structured_outputs={"grammar": grammar}, logit_bias={BOS: 100})
    assert (output.text, output.token_ids[-1], output.finish_reason) == ("xyz", BOS, "stop")
