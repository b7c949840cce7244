"""Runs that are cut short and chunked at random must add up to one whole run."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from isotoken import SamplingParams
from isotoken.engine.request import PromptLogprobs, Request, Update, Usage
from isotoken.engine.tasks.choice import Choice
from isotoken.sampler.reading import Reading
from isotoken.server.cluster.resume import Diverged, Sent

# Parts of stop strings, parts of a character, a token without text, and last the EOS.
PIECES = [b"a", b"b", b"ab", b"c", b"\xe2", b"\x82", b"\xac", b"\xaca", b"", b""]
EOS = len(PIECES) - 1
LENGTH = 10
TOKENIZER = SimpleNamespace(piece=lambda token, _: PIECES[token])
SCORES = PromptLogprobs([None, -1.0], [None, {}])

draws = st.lists(st.integers(0, EOS), min_size=LENGTH, max_size=LENGTH)
settings = st.fixed_dictionaries(
    {
        "stop": st.lists(st.sampled_from(["abc", "bab", "€b", "aaaa"]), max_size=2),
        "include_stop_str_in_output": st.booleans(),
        "logprobs": st.sampled_from([None, 1]),
    }
)


def run(tokens, options, schedule=()):
    """The engine's own choices. A step of `schedule` gives each some tokens, and then reports."""
    [sampling] = SamplingParams(seed=1, **options).per_prompt(1)
    choices = [Choice(Request(0, [1], sampling, LENGTH), 1, TOKENIZER, [EOS]) for _ in tokens]
    scores = SCORES
    for counts in [*schedule, [LENGTH] * len(tokens)]:
        for choice, own, count in zip(choices, tokens, counts, strict=False):
            for token in own[len(choice.tokens) :][:count]:
                if choice.finish_reason is None:
                    logprob = -1.0 - len(choice.tokens)
                    choice.append(Reading(token, logprob, logprob, {token: logprob}))
        done = all(choice.finish_reason for choice in choices)
        if outputs := [each.report(i) for i, each in enumerate(choices) if each.has_news]:
            yield Update(0, outputs, scores, Usage(1, 7, 0) if done else None)
            scores = None


def added(first, second):
    assert first.finish_reason is None
    columns = "text", "token_ids", "token_logprobs", "top_logprobs", "text_offsets"
    given = [name for name in columns if getattr(first, name) is not None]
    return replace(second, **{name: getattr(first, name) + getattr(second, name) for name in given})


schedules = st.lists(st.lists(st.integers(0, 3), min_size=3, max_size=3), max_size=12)


@given(
    st.lists(draws, min_size=1, max_size=3), settings, st.lists(schedules, max_size=4), st.data()
)
def test_nothing_is_repeated_or_lost(tokens, options, lost_runs, data):
    sent = Sent()
    received = []
    given_tokens = 0
    runs = [list(run(tokens, options, schedule))[:-1] for schedule in lost_runs]
    runs = [updates[: data.draw(st.integers(0, len(updates)))] for updates in runs]
    for updates in [*runs, list(run(tokens, options, data.draw(schedules)))]:
        received += filter(None, map(sent.news, updates))
        given_tokens += sum(len(each.token_ids) for update in updates for each in update.outputs)
        sent.rewind()

    choices = {}
    for output in (output for update in received for output in update.outputs):
        assert output.token_ids
        before = choices.get(output.index)
        choices[output.index] = added(before, output) if before else output
    [whole] = run(tokens, options)
    assert choices == dict(enumerate(whole.outputs))
    others = [None] * (len(received) - 1)
    assert [update.prompt_logprobs for update in received] == [SCORES, *others]
    assert [update.usage for update in received] == [*others, whole.usage]
    assert sent.repeated == given_tokens - sum(len(each.token_ids) for each in whole.outputs)


def test_text_that_was_held_back_is_sent_though_its_tokens_have_been():
    tokens = [[3, 0, 1, 4, 5, 6, EOS]]
    options = {"stop": ["abc"]}
    sent = Sent()
    [before] = sent.news(next(run(tokens, options, [[5]]))).outputs
    sent.rewind()
    [after] = sent.news(next(run(tokens, options))).outputs
    assert (before.token_ids, before.text) == ([3, 0, 1, 4, 5], "c")
    assert (after.token_ids, after.text) == ([6, EOS], "ab€")


@pytest.mark.parametrize(
    "change", [{"token_ids": [0, 0]}, {"text": "aa"}, {"token_logprobs": [-1.0, -2.0000002]}]
)
def test_a_run_that_differs_from_what_was_sent_is_noticed(change):
    update = next(run([[0, 1, EOS]], {"logprobs": 1}, [[2]]))
    sent = Sent()
    sent.news(update)
    sent.rewind()
    with pytest.raises(Diverged):
        sent.news(replace(update, outputs=[replace(update.outputs[0], **change)]))
