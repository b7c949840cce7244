"""Select's scores are those of echo scoring, by each method's formula."""

import itertools
import statistics

import pytest
from models import PROSE
from traffic import record_steps

from isotoken import LLM, RequestError, SamplingParams
from isotoken.engine.tasks.select import _positions_kept

CHOICES = [" the", " the old bridge", " water", " t", " two children were waiting"]


@pytest.fixture(scope="module")
def llm(tiny_llama, device):
    with LLM(tiny_llama, device=device, kv_cache_tokens=8192, enable_prefix_caching=False) as llm:
        yield llm


def echo(llm, prompt):
    [result] = llm.generate([prompt], SamplingParams(echo=True, logprobs=0, max_tokens=0))
    return result.prompt_token_ids, result.prompt_logprobs


def test_each_method_follows_its_formula_on_the_logprobs_of_echo(llm):
    prompt = PROSE.strip()
    border = len(echo(llm, prompt)[0])
    expected = []
    for choice in CHOICES:
        tokens, logprobs = (part[border:] for part in echo(llm, prompt + choice))
        alone = [0, *echo(llm, tokens)[1][1:]]
        gains = [a - b for a, b in zip(logprobs, alone, strict=True)]
        scores = {
            "sum": sum(logprobs),
            "token_length_normalized": statistics.fmean(logprobs),
            "unconditional_likelihood_normalized": statistics.fmean(gains),
        }
        expected.append((tokens, logprobs, scores))
    for method in expected[0][2]:
        selection = llm.select(prompt, CHOICES, method)
        wanted = [(ids, logprobs, scores[method]) for ids, logprobs, scores in expected]
        assert [(s.token_ids, s.token_logprobs, s.score) for s in selection.scores] == wanted
        assert selection.text == CHOICES[selection.index]
        assert wanted[selection.index][2] == max(score for *_, score in wanted)
    assert llm.select(prompt, CHOICES) == llm.select(prompt, CHOICES, "token_length_normalized")
    greedy = llm.select(prompt, CHOICES, "greedy_token_selection")
    padded = [(row + [statistics.fmean(row)] * 99)[:99] for _, row, _ in expected]
    assert greedy.index == padded.index(max(padded))


def test_greedy_selection_pads_a_short_choice_with_its_mean():
    rows = [[-1.0, -3.0, 0.0], [-1.0], [-2.0, 0.0], [-1.0, -0.5, -9.0]]
    assert _positions_kept(rows, list(map(statistics.fmean, rows))) == [1, 1, 0, 3]
    assert _positions_kept(rows[:3], list(map(statistics.fmean, rows[:3]))) == [1, 3, 0]


def test_the_order_of_the_choices_changes_nothing_and_the_first_wins_a_tie(llm):
    def by_text(choices):
        return dict(zip(choices, llm.select("Outside, a", choices).scores, strict=True))

    assert all(
        by_text(order) == by_text(CHOICES[:3]) for order in itertools.permutations(CHOICES[:3])
    )
    assert llm.select("Outside, a", [" boat", " boat"]).index == 0


def test_a_space_at_the_border_does_no_harm(llm):
    spaced = llm.select("she warmed ", ["the pot", "tea"])
    assert spaced.scores == llm.select("she warmed", [" the pot", " tea"]).scores


def test_the_prompt_is_computed_once(llm):
    steps = record_steps(llm)
    selection = llm.select(PROSE.strip(), CHOICES)
    # Each choice reads the prompt's last position for itself, and its own last is not needed.
    assert sum(steps) == selection.usage.prompt_tokens - 1
    assert llm.engine.stats.used_blocks == 0


def test_more_choices_than_slots_get_the_same_scores(llm, tiny_llama, device):
    choices = [f" {number}" for number in range(40)]
    with LLM(tiny_llama, device=device, kv_cache_tokens=1280, max_num_seqs=1) as narrow:
        assert narrow.select(PROSE, choices).scores == llm.select(PROSE, choices).scores


def test_a_conversation_is_scored_after_its_template(tiny_sentencepiece):
    llm = LLM(tiny_sentencepiece, device="cpu")
    messages = [{"role": "user", "content": "tea"}]
    written = llm.select("<s>user: tea;assistant:", CHOICES, add_special_tokens=False)
    assert (
        llm.select(messages, CHOICES) == llm.select(messages=messages, choices=CHOICES) == written
    )


@pytest.mark.parametrize(
    ("param", "arguments"),
    [
        ("choices", ("Tea", [])),
        ("choices", ("Tea", ["a", ""])),
        ("choices", ("Tea", "ab")),
        ("choices", ("Tea", ["\ud800"])),
        ("choices", ("Tea", ["x" * 1280])),
        ("choices", ("Tea", ["a"] * 1025)),
        ("prompt", (None, ["a"])),
        ("prompt", ("", ["a"])),
        ("prompt", (" t", ["he"])),
        ("prompt", ("x" * 1281, ["a"])),
        ("method", ("Tea", ["a"], "best")),
    ],
)
def test_a_bad_question_is_refused_by_name(llm, param, arguments):
    with pytest.raises(RequestError) as refusal:
        llm.select(*arguments)
    assert refusal.value.param == param
