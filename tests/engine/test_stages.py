"""A reply in stages is the same as its parts asked for one by one, under every disturbance."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import pytest
from dialects import TEMPLATES
from models import random_tokens, write_draft
from traffic import (
    admit,
    crowd,
    kept_and_wasted,
    overlap_as_on_a_gpu,
    promised,
    record_chains,
    record_steps,
    swelling,
)

from isotoken import LLM, SamplingParams
from isotoken.engine.grammar.masks import Masks
from isotoken.engine.text.messages import Chat
from isotoken.sampler.grammar.matcher import Grammars

EOS = 2
MARKER = 1
CALL = {"regex": "(12|21){2,4};"}
GRAMMAR = SamplingParams(structured_outputs=CALL).grammar
BANNED = frozenset(range(0, 333, 2))
SETTINGS = {"logprobs": 2, "logprobs_mode": "processed", "top_p": 0.95, "logit_bias": {MARKER: 4.0}}
THINKS = {"chat_template": TEMPLATES["hermes"] + "<think>"}
FLAG = {
    "properties": {"on": {"type": "boolean"}},
    "required": ["on"],
    "additionalProperties": False,
}
TOOL = {"name": "set", "parameters": {"type": "object", **FLAG}, "strict": True}


class Place(NamedTuple):
    """Rounds of free text, a marker, a call, and three tokens of which none is banned."""

    rounds: int
    stage: int = 0
    has_grammar = True

    @property
    def grammar(self):
        return GRAMMAR if self.stage == 1 else None

    @property
    def banned(self):
        return BANNED if self.stage > 1 else frozenset()

    @property
    def stopped(self):
        return self.rounds == 0

    def start(self):
        return self

    def after(self, token, tokenizer):
        if self.stage == 4:
            return Place(self.rounds - 1)
        moves = [token == MARKER, tokenizer.piece(token) == b";", True, True][self.stage]
        return Place(self.rounds, self.stage + moves)


def staged(llm, index, stages=None, **fields):
    params = SamplingParams(
        **{"seed": index, "max_tokens": 150, "ignore_eos": True} | SETTINGS | fields
    )
    request = admit(llm, random_tokens(index, 58 + index), params)
    return replace(request, stages=stages or Place(rounds=3))


def thinking(llm, budget):
    """A chat turn with a parser's own stages: reasoning within a budget, and then one call."""
    chat = Chat.checked(
        messages=[{"role": "user", "content": "Set it."}],
        tools=[{"type": "function", "function": TOOL}],
        tool_choice="required",
        parallel_tool_calls=False,
    )
    params = SamplingParams(seed=0, max_tokens=120, logprobs=2, thinking_token_budget=budget)
    return llm.engine.intake.turn(chat, params.per_prompt(1)[0]).request


def requests(llm):
    kinds = [{}, {}, {"n": 2, "frequency_penalty": 0.1}, {"beam_width": 2, "top_p": 1}]
    return [*(staged(llm, index, **fields) for index, fields in enumerate(kinds)), thinking(llm, 9)]


def replies(llm, own, others=()):
    updates = llm._run([*(admit(llm, *other) for other in others), *own])[len(others) :]
    return [
        llm._result(each.prompt, each, update) for each, update in zip(own, updates, strict=True)
    ]


@pytest.fixture(scope="module")
def llm(tiny_llama, device):
    with LLM(tiny_llama, device=device, kv_cache_tokens=4096, **THINKS) as llm:
        yield llm


@pytest.fixture(scope="module")
def alone(llm):
    return [replies(llm, [request])[0] for request in requests(llm)]


def test_each_stage_draws_what_a_request_of_its_own_would(llm, alone):
    [output] = alone[0].outputs
    prompt = alone[0].prompt_token_ids
    free = {"stop_token_ids": [MARKER], "max_tokens": 150, "ignore_eos": True}
    odd = {"allowed_token_ids": list(range(1, 333, 2)), "max_tokens": 3}
    tokens = []
    logprobs = []
    for fields in [free, {"structured_outputs": CALL, "stop": ";"}, odd] * 3:
        [part] = llm.generate([prompt + tokens], SamplingParams(seed=0, **SETTINGS, **fields))
        tokens += part.outputs[0].token_ids
        logprobs += part.outputs[0].token_logprobs
    assert (output.token_ids, output.token_logprobs) == (tokens, logprobs)
    assert output.finish_reason == "stop"


def test_free_text_costs_no_mask_and_no_compiling(llm, monkeypatch):
    monkeypatch.delattr(Masks, "gather")
    monkeypatch.delattr(Grammars, "start")
    first, second = (staged(llm, 0, logit_bias={MARKER: -100.0}, max_tokens=20) for _ in range(2))
    in_stages, plain = replies(llm, [first, replace(second, stages=None)])
    assert promised(in_stages) == promised(plain)


@pytest.mark.parametrize("drafter", ["ngram", "draft"])
def test_under_load_preemption_speculation_and_late_masks(
    tiny_llama, device, alone, drafter, tmp_path, monkeypatch
):
    guessing = {"spec_method": "ngram"}
    if drafter == "draft":
        guessing = {"spec_model": write_draft(tiny_llama, tmp_path)}
    capacity = {"kv_cache_tokens": 512, "max_model_len": 512, "max_num_batched_tokens": 47}
    in_time = Masks._in_time
    late = []

    def impatient(self, guides):
        ready = in_time(self, guides)
        if ready and llm.engine.stats.steps % 3 == 0:
            late.append(ready.popitem())
        return ready

    monkeypatch.setattr(Masks, "_in_time", impatient)
    with LLM(tiny_llama, device=device, **capacity, **guessing, **THINKS) as llm:
        llm.engine.overlap = True
        disturbed = replies(llm, requests(llm), crowd(0, 5) + swelling(5))
        assert list(map(promised, disturbed)) == list(map(promised, alone))
        assert promised(replies(llm, requests(llm)[:1])[0]) == promised(alone[0])
        stats = llm.engine.stats
    assert late and stats.preemptions and 0 < stats.accepted_guesses < stats.guesses
    assert stats.used_blocks == 0


def test_chains_of_guesses_may_cross_the_stages_borders(tiny_llama, device, llm):
    """Biases make every round the same, so the guesses are right wherever they are read."""
    pieces = llm.engine.intake.tokenizer.pieces
    bias = {MARKER: 100.0, pieces.index(b"1"): 50.0, pieces.index(b";"): 80.0}
    request = partial(staged, llm, 0, Place(rounds=12), logit_bias=bias)
    lookup = {"spec_method": "ngram", "spec_tokens": 1}  # a longer span would always cross one
    with LLM(tiny_llama, device=device, kv_cache_tokens=4096, **lookup) as guessing:
        overlap_as_on_a_gpu(guessing)
        chains = record_chains(guessing)
        [result] = replies(guessing, [request()])
    assert promised(result) == promised(replies(llm, [request()])[0])
    assert result.outputs[0].finish_reason == "stop" and min(kept_and_wasted(chains)) > 0


def test_a_replay_gives_the_same_bits_and_computes_each_position_once(llm, alone):
    for request, result in zip(requests(llm)[:3], alone, strict=False):
        llm.engine.reset()
        steps = record_steps(llm)
        claims = [output.token_ids for output in result.outputs]
        [replayed] = replies(llm, [llm.engine.intake.replay(request, claims)])
        assert promised(replayed) == promised(result)
        assert sum(steps) <= sum(len(request.prompt) + len(claim) - 1 for claim in claims)
        assert len(steps) <= 9  # one for each stage


@pytest.mark.parametrize("budget", [0, 1, 8])
def test_reasoning_is_closed_once_its_budget_is_spent(llm, alone, budget):
    tokenizer = llm.engine.intake.tokenizer
    [result] = replies(llm, [thinking(llm, budget)])
    [output] = result.outputs
    assert output.token_ids[:budget] == alone[-1].outputs[0].token_ids[:budget]
    rest = b"".join(map(tokenizer.piece, output.token_ids[budget:]))
    assert rest.startswith(b"</think>\n\n<tool_call>") and output.finish_reason == "stop"
    replay = llm.engine.intake.replay(thinking(llm, budget), [output.token_ids])
    assert promised(replies(llm, [replay])[0]) == promised(result)


def test_with_ignore_eos_a_finished_grammar_allows_only_eos(llm):
    class Calling(Place):
        def after(self, token, tokenizer):
            return self

    request = staged(llm, 0, Calling(1, stage=1), max_tokens=15)
    request = replace(request, sampling=replace(request.sampling, end_token_ids=(MARKER,)))
    [output] = replies(llm, [request])[0].outputs
    assert output.token_ids[-6:] == [EOS] * 6
    assert (output.text[-1], output.finish_reason) == (";", "length")
