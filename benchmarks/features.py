"""What beams, grammars, guesses and a draft cost on a GPU, on random weights at a real shape."""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import typer

from isotoken import LLM, SamplingParams

from .engine import card
from .support.traffic import sized
from .text import write_model

WIDTH = 4
GUESSES = 4
PROMPT = 128
OUTPUT = 128
# It cannot be completed within a reply, and its masks change every few tokens.
RECORDS = {
    "type": "array",
    "minItems": 100,
    "items": {
        "type": "object",
        "properties": {
            "name": {"type": "string", "maxLength": 40},
            "age": {"type": "integer", "minimum": 0, "maximum": 120},
            "role": {"enum": ["owner", "member", "guest"]},
            "active": {"type": "boolean"},
        },
        "required": ["name", "age", "role", "active"],
        "additionalProperties": False,
    },
}


def start(model: str, **options: Any) -> LLM:
    with tempfile.TemporaryDirectory() as folder:
        guessing = {"spec_method": "ngram", "spec_tokens": GUESSES}
        return LLM(write_model(folder, model), load_format="dummy", **guessing | options)


def prompts(count: int, length: int) -> list[list[int]]:
    return [ids for ids, _ in sized([(length, 1)] * count, {})]


def median_seconds(run: Callable[[], object], runs: int) -> float:
    times = []
    for _ in range(runs):
        began = time.perf_counter()
        run()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def generating(llm: LLM, count: int, length: int, **fields: Any) -> Callable[[], None]:
    def run() -> None:
        results = llm.generate(prompts(count, length), SamplingParams(**fields))
        assert {result.usage.completion_tokens for result in results} == {fields["max_tokens"]}

    return run


def beams(llm: LLM, runs: int) -> float:
    fields = {"beam_width": WIDTH, "max_tokens": OUTPUT, "ignore_eos": True}
    return median_seconds(generating(llm, 1, PROMPT, **fields), runs)


def transformers_beams(model: str, runs: int) -> float:
    from .support import baseline  # slow to import

    built = baseline.build_model(model)

    def search(tokens: int = OUTPUT) -> None:
        baseline.generate(built, prompts(1, PROMPT), tokens, num_beams=WIDTH, do_sample=False)

    search(tokens=4)
    return median_seconds(search, runs)


def report_json(llm: LLM, runs: int) -> None:
    speculator = llm.engine.speculator
    llm.engine.speculator = None  # it would guess the keys
    llm.engine.intake.grammars.prepare()
    before = llm.engine.stats.steps
    free, constrained = (
        median_seconds(generating(llm, 32, PROMPT, temperature=0.8, max_tokens=256, **more), runs)
        for more in ({"ignore_eos": True}, {"structured_outputs": {"json": RECORDS}})
    )
    llm.engine.speculator = speculator
    repeated = (llm.engine.stats.steps - before) / runs - 2 * 256
    print(f"late masks added {repeated:.0f} steps to 256")
    print(f"32 requests: {free:.3f} s free, {constrained:.3f} s as JSON: {constrained / free:.3f}")


def step_ms(llm: LLM, runs: int, bias: float, tokens: int) -> float:
    fields = {"logit_bias": {500: bias}, "max_tokens": tokens, "ignore_eos": True}
    before = llm.engine.stats
    seconds = median_seconds(generating(llm, 1, PROMPT, **fields), runs)
    steps = llm.engine.stats.steps - before.steps
    each = (llm.engine.stats.guesses - before.guesses) / steps
    milliseconds = 1000 * seconds * runs / steps
    print(f"a step with {each:.2f} guesses: {milliseconds:.3f} ms")
    return milliseconds


def report_guesses(llm: LLM, runs: int) -> None:
    """Random tokens never repeat, and get no guess. A forced token gets every guess right."""
    forced = partial(step_ms, llm, runs, 100, OUTPUT * (1 + GUESSES))
    plain = step_ms(llm, runs, 0.1, OUTPUT)
    print(f"checking guesses costs {forced() / plain:.3f} plain steps in a chain")
    speculator = llm.engine.speculator
    step_time = speculator.step_time
    speculator.step_time = replace(step_time, gap=lambda _: 0)  # as if waiting were free
    print(f"and {forced() / plain:.3f} when each step is waited for")
    speculator.step_time = step_time


def report_draft(model: str, draft: str, runs: int) -> None:
    """Random models agree only through their noise, hence the high temperature."""
    with tempfile.TemporaryDirectory() as folder:
        llm = start(model, spec_method="draft_model", spec_model=write_model(folder, draft))
    with llm:
        engine = llm.engine
        ways = (None, True), (engine.speculator, True), (engine.speculator, False)
        params = SamplingParams(temperature=2, seed=0, max_tokens=256, ignore_eos=True)
        for count in 1, 8:
            run = partial(llm.generate, prompts(count, PROMPT), params)
            before = engine.stats
            times = []
            for engine.speculator, engine.overlap in ways:
                engine.reset_prefix_cache()
                times.append(median_seconds(run, runs))
            right = engine.stats.accepted_guesses - before.accepted_guesses
            share = right / (engine.stats.guesses - before.guesses)
            text = "{} at once: {:.3f} s plain, {:.3f} with a draft, {:.3f} if each is waited for"
            print(text.format(count, *times) + f"; {share:.0%} of the guesses were kept")


def main(model: str = "llama-8b", runs: int = 3, draft: str = "llama-1b") -> None:
    print(f"{model} on {card()}")
    with start(model) as llm:
        report_json(llm, runs)
        report_guesses(llm, runs)
        ours = beams(llm, runs)
        llm.engine.overlap = False
        waiting = beams(llm, runs)
    print(f"{WIDTH} beams: {ours:.3f} s, or {waiting:.3f} if each step is waited for", flush=True)
    report_draft(model, draft, runs)
    theirs = transformers_beams(model, runs)
    print(f"transformers takes {theirs:.3f} s, {theirs / ours:.2f} times as long")


if __name__ == "__main__":
    typer.run(main)
