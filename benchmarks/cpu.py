"""Output tokens a second on the CPU, prefill included, with transformers in the same run."""

import random
import statistics
import time
from collections.abc import Callable

import torch
from transformers import AutoModelForCausalLM

from isotoken import LLM, SamplingParams
from isotoken.engine.config import DEFAULT_MODEL

PROMPT, OUTPUT, RUNS = 128, 64, 3

Prompts = list[list[int]]


def rate(generate: Callable[[Prompts], object], requests: int) -> float:
    rates = []
    for _ in range(RUNS):
        prompts = [random.choices(range(10, 40_000), k=PROMPT) for _ in range(requests)]
        began = time.perf_counter()
        generate(prompts)
        rates.append(requests * OUTPUT / (time.perf_counter() - began))
    return statistics.median(rates)


def main() -> None:
    llm = LLM(DEFAULT_MODEL, device="cpu")
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.bfloat16)

    def ours(prompts: Prompts) -> object:
        return llm.generate(
            prompts, SamplingParams(temperature=0, max_tokens=OUTPUT, ignore_eos=True)
        )

    def theirs(prompts: Prompts) -> object:
        ids, lengths = torch.tensor(prompts), {"min_new_tokens": OUTPUT, "max_new_tokens": OUTPUT}
        return model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)

    for requests in 1, 16:
        print(f"{requests:2} at once: isotoken {rate(ours, requests):.0f}", end=", ", flush=True)
        print(f"transformers in bf16 {rate(theirs, requests):.0f}")


if __name__ == "__main__":
    main()
