"""Requests for the central test, and a way to disturb them."""

import random
import struct
from functools import partial

from models import PROSE, random_tokens

from isotoken import SamplingParams, Selection
from isotoken.engine.speculation.cost import StepTime, gap_on_gpu, on_gpu
from isotoken.engine.text.question import Question

SETTINGS = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.3},
    {"frequency_penalty": 0.7, "presence_penalty": 0.2, "prompt_ignore_length": 5, "min_tokens": 9},
    {"top_p": 0.99, "top_p_decay": 0.97, "min_p": 0.001, "logprobs_mode": "processed"},
    {"n": 2, "best_of": 3, "logit_bias": {7: 3.0}},
    {"echo": True, "n": 2},
]


SCHEMA = {
    "type": "object",
    "properties": {
        "flags": {"type": "array", "items": {"type": "boolean"}, "minItems": 4, "maxItems": 6},
        "name": {"type": "string", "maxLength": 5},
    },
    "required": ["flags", "name"],
    "additionalProperties": False,
}
# Beams and grammars, alone and together. The small alphabets make texts repeat, for n-gram lookup.
FEATURES = [
    {"beam_width": 3, "n": 2, "repetition_penalty": 1.2, "frequency_penalty": 0.3, "echo": True},
    {"beam_width": 2, "structured_outputs": {"json": SCHEMA}, "logprobs_mode": "processed"},
    {"structured_outputs": {"json": SCHEMA}, "n": 2, "presence_penalty": 0.4, "echo": True},
    {"structured_outputs": {"regex": "(xq|zz)+"}, "top_p": 0.99, "top_p_decay": 0.99},
    {"allowed_token_ids": [5, 6], "temperature": 0.4, "frequency_penalty": 0.02},
]
METHODS = "token_length_normalized", "unconditional_likelihood_normalized"


def question(length, method):
    choices = [" tea", " the old stone bridge", " tea for two", "s" * 70]
    return (PROSE * 9)[:length], {"choices": choices, "method": method}


def plain_probes():
    """Prompts that end at and around the borders of blocks and segments, or grow across them."""
    lengths = [1, 63, 64, 65, 500, 1010, 130]
    return [
        (
            random_tokens(index, length),
            SamplingParams(seed=index, max_tokens=24, logprobs=3, ignore_eos=True, **settings),
        )
        for index, (length, settings) in enumerate(zip(lengths, SETTINGS, strict=True))
    ]


def probes():
    """Every kind of request. A dict in place of the settings makes it a select."""
    featured = [
        (
            random_tokens(10 + index, length),
            SamplingParams(seed=index, max_tokens=24, logprobs=3, **settings),
        )
        for index, (length, settings) in enumerate(zip([55, 120, 60, 3, 50], FEATURES, strict=True))
    ]
    return [*plain_probes(), *featured, question(20, METHODS[0]), question(300, METHODS[1])]


def repeating():
    """Replies that repeat themselves, but not exactly. The first does so with any model."""
    few = {"allowed_token_ids": [5, 6, 7], "logit_bias": {5: 3.0}, "temperature": 1.0}
    settings = [
        {"structured_outputs": {"regex": "".join(f"(xq){{12}}{end}" for end in "ABCD")}},
        {"structured_outputs": {"regex": "(xqxqxq|zzzzzz){30}"}, "presence_penalty": 0.1},
        {"structured_outputs": {"regex": "(abcdefg|abcdefh){20}"}, "echo": True},
        few,
        few | {"frequency_penalty": 0.02, "repetition_penalty": 1.1, "min_tokens": 50, "n": 2},
        few | {"top_p": 0.999, "top_p_decay": 0.999, "logprobs_mode": "processed"},
    ]
    params = partial(SamplingParams, max_tokens=90, logprobs=2)
    return [(random_tokens(i, 50 + i), params(seed=i, **own)) for i, own in enumerate(settings, 1)]


def crowd(seed, count, longest=150, max_tokens=30):
    """Other people's requests, unseeded and of all kinds."""
    draw = random.Random(seed)
    return [
        question(draw.randint(5, longest), draw.choice(METHODS))
        if draw.random() < 0.1
        else (
            random_tokens(draw.random(), draw.randint(1, longest)),
            SamplingParams(
                max_tokens=draw.randint(9, max_tokens), **draw.choice(SETTINGS * 2 + FEATURES)
            ),
        )
        for _ in range(count)
    ]


def swelling(choices):
    """Choices that start on one block, and grow side by side to three each.

    A crowd may end early, and a sequence that awaits its mask gives way without a preemption.
    These do neither, so they preempt in a cache that cannot hold them all.
    """
    params = SamplingParams(seed=0, n=choices, max_tokens=80, ignore_eos=True)
    return [(random_tokens(choices, 60), params)]


def _bits(value):
    if isinstance(value, float):
        return struct.pack("<d", value).hex()
    if isinstance(value, dict):
        return [[key, _bits(item)] for key, item in value.items()]
    return [_bits(item) for item in value] if isinstance(value, list) else value


def promised(result):
    """All of a reply that the promise covers, with floats as their bits."""
    if isinstance(result, Selection):
        scores = [[each.score, each.token_ids, each.token_logprobs] for each in result.scores]
        return _bits([result.index, scores, result.usage.prompt_tokens])
    choices = [
        [c.token_ids, c.text, c.finish_reason, c.seed, c.token_logprobs, c.top_logprobs]
        for c in result.outputs
    ]
    prompt = [result.prompt_logprobs, result.prompt_top_logprobs]
    return _bits([choices, prompt, result.usage.prompt_tokens, result.usage.completion_tokens])


def admit(llm, prompt, params):
    intake = llm.engine.intake
    if isinstance(params, dict):
        return intake.select_request(Question(prompt=prompt, **params))
    return intake.request(prompt, params.per_prompt(1)[0])


def generate(llm, requests):
    """Like `llm.generate`, but selects may run among the rest."""
    admitted = [admit(llm, *request) for request in requests]
    updates = llm._run(admitted)
    assert not [update.failure for update in updates if update.failure]
    return [
        update.selection or llm._result(prompt, request, update)
        for (prompt, _), request, update in zip(requests, admitted, updates, strict=True)
    ]


def alone(llm, requests):
    return [promised(generate(llm, [request])[0]) for request in requests]


def among(llm, requests, others, seed=0):
    """The replies to `requests`, when they are shuffled in with `others`."""
    everyone = [*requests, *others]
    order = random.Random(seed).sample(range(len(everyone)), len(everyone))
    results = dict(zip(order, generate(llm, [everyone[i] for i in order]), strict=True))
    return [promised(results[index]) for index in range(len(requests))]


def _record(runner, entries_of):
    entries = []
    launch = runner.launch

    def recording(step, feed):
        entries.extend(entries_of(step))
        return launch(step, feed)

    runner.launch = recording
    return entries


def record_steps(llm, runner=None):
    """From now on, the returned list gains each step's number of tokens."""
    runner = runner or llm.engine.runner
    return _record(runner, lambda step: [sum(span.stop - span.start for span in step.spans)])


def overlap_as_on_a_gpu(llm):
    """Each step is launched before the last is collected, and guesses are priced for that.

    At these prices a sequence starts with chains, waits after a miss, and stops after several.
    """
    engine = llm.engine
    engine.overlap = True
    if engine.speculator:
        engine.speculator.step_time = StepTime(partial(on_gpu, 1e9, 12), gap_on_gpu)


def record_chains(llm):
    """From now on, the returned list gains each span that starts with a guess, once it is read.

    One that was taken back meanwhile has nothing to read.
    """
    runner = llm.engine.runner
    read = runner.read
    chained = _record(runner, lambda step: [s.sequence for s in step.spans if _is_chained(s)])
    spans = []

    def recording(trunk, masks):
        spans.extend(span for span in trunk.spans if span.sequence in chained)
        chained.clear()
        return read(trunk, masks)

    runner.read = recording
    return spans


def _is_chained(span):
    return span.sequence.tentative and span.start >= len(span.sequence.tokens)


def kept_and_wasted(spans):
    kept = sum(span.read_from < span.stop for span in spans)
    return kept, len(spans) - kept


def record_copies(llm):
    """From now on, the returned list gains each block that is copied for a fork."""
    return _record(llm.engine.runner, lambda step: step.copies)
