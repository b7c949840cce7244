"""What n-gram speculation gains on the CPU, with real weights. Prefill is included."""

import statistics
import time

import typer

from isotoken import LLM, SamplingParams

CODE = '''def summarise(orders):
    """Return the total and the largest amount of each customer."""
    totals = {}
    largest = {}
    for order in orders:
        name = order["customer"]
        amount = order["price"] * order["quantity"]
        totals[name] = totals.get(name, 0) + amount
        if amount > largest.get(name, 0):
            largest[name] = amount
    return [(name, totals[name], largest[name]) for name in sorted(totals)]
'''
PROMPTS = {
    "copy and edit": f"Rename the function to `report`, and change nothing else.\n\n{CODE}",
    "free prose": "Write a story about a lighthouse keeper who finds a message in a bottle.",
}


def main(runs: int = 7, tokens: int = 128) -> None:
    plain, guessing = (
        LLM(device="cpu", enable_prefix_caching=False, spec_method=method)
        for method in (None, "ngram")
    )
    for name, prompt in PROMPTS.items():
        for temperature in 0, 0.8:
            params = SamplingParams(temperature=temperature, seed=0, max_tokens=tokens)
            before = guessing.engine.stats
            ratios = []
            for _ in range(runs):  # in turns, since a shared machine's speed drifts
                times = []
                replies = []
                for llm in plain, guessing:
                    began = time.perf_counter()
                    replies.append(llm.chat([{"role": "user", "content": prompt}], params))
                    times.append(time.perf_counter() - began)
                assert replies[0] == replies[1]
                ratios.append(times[0] / times[1])
            after = guessing.engine.stats
            accepted = (after.accepted_guesses - before.accepted_guesses) // runs
            print(
                f"{name}, temperature {temperature}: {statistics.median(ratios):.2f} times as fast "
                f"({min(ratios):.2f} to {max(ratios):.2f}); {accepted} of "
                f"{(after.guesses - before.guesses) // runs} guesses right in "
                f"{replies[0][0].usage.completion_tokens} tokens"
            )


if __name__ == "__main__":
    typer.run(main)
