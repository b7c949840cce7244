"""Requests for the central test, and a way to disturb them."""

import random
import struct

from models import random_tokens

from isotoken import SamplingParams

SETTINGS = [
    {"temperature": 0},
    {"temperature": 1.0},
    {"temperature": 0.8, "top_p": 0.9, "top_k": 50, "repetition_penalty": 1.3},
    {"frequency_penalty": 0.7, "presence_penalty": 0.2, "prompt_ignore_length": 5, "min_tokens": 9},
    {"top_p": 0.99, "top_p_decay": 0.97, "min_p": 0.001, "logprobs_mode": "processed"},
    {"n": 2, "best_of": 3, "logit_bias": {7: 3.0}},
    {"echo": True, "n": 2},
]


def probes():
    """Prompts that end at and around the borders of blocks and segments, or grow across them."""
    lengths = [1, 63, 64, 65, 500, 1010, 130]
    return [
        (
            random_tokens(index, length),
            SamplingParams(seed=index, max_tokens=24, logprobs=3, ignore_eos=True, **settings),
        )
        for index, (length, settings) in enumerate(zip(lengths, SETTINGS, strict=True))
    ]


def crowd(seed, count, longest=150, max_tokens=30):
    """Other people's requests, unseeded and with all kinds of settings."""
    draw = random.Random(seed)
    return [
        (
            random_tokens(draw.random(), draw.randint(1, longest)),
            SamplingParams(max_tokens=draw.randint(9, max_tokens), **draw.choice(SETTINGS)),
        )
        for _ in range(count)
    ]


def _bits(value):
    if isinstance(value, float):
        return struct.pack("<d", value).hex()
    if isinstance(value, dict):
        return [[key, _bits(item)] for key, item in value.items()]
    return [_bits(item) for item in value] if isinstance(value, list) else value


def promised(result):
    """All of a reply that the promise covers, with floats as their bits."""
    choices = [
        [c.token_ids, c.text, c.finish_reason, c.seed, c.token_logprobs, c.top_logprobs]
        for c in result.outputs
    ]
    prompt = [result.prompt_logprobs, result.prompt_top_logprobs]
    return _bits([choices, prompt, result.usage.prompt_tokens, result.usage.completion_tokens])


def generate(llm, requests):
    return llm.generate([prompt for prompt, _ in requests], [params for _, params in requests])


def alone(llm, requests):
    return [promised(generate(llm, [request])[0]) for request in requests]


def among(llm, requests, others, seed=0):
    """The replies to `requests`, when they are shuffled in with `others`."""
    everyone = [*requests, *others]
    order = random.Random(seed).sample(range(len(everyone)), len(everyone))
    results = dict(zip(order, generate(llm, [everyone[i] for i in order]), strict=True))
    return [promised(results[index]) for index in range(len(requests))]


def record_steps(llm):
    """From now on, the returned list gains each step's number of tokens."""
    runner, counts = llm.engine.runner, []
    launch = runner.launch

    def counting(spans):
        counts.append(sum(span.stop - span.start for span in spans))
        return launch(spans)

    runner.launch = counting
    return counts
