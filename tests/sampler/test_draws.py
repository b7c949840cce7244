"""Draws follow the distribution, and are independent. Seeds are fixed, so nothing here is flaky."""

import formulas
import numpy as np
import pytest
import torch
from harness import Bench, noise, ops_for, sampling
from scipy import stats

from isotoken.sampler.seeds import choice_seed

ROWS = 2048
SIGNIFICANCE = 1e-3


def draws_along(bench, logits, settings, prompt=(0,)):
    """A draw at each of ROWS positions of a fixed text."""
    bench.sampler.admit(0, settings, [*prompt, *[1] * ROWS], len(prompt))
    positions = np.arange(ROWS) + len(prompt) - 1
    readings = bench.read_rows(logits.expand(ROWS, -1), [0] * ROWS, positions, positions + 1)
    return np.array([reading.token for reading in readings])


def bench_for(device, vocabulary):
    return Bench(ops_for(device), vocabulary, slots=ROWS, max_length=ROWS + 8)


@pytest.mark.parametrize(
    "fields",
    [{}, {"temperature": 0.6}, {"temperature": 1.5, "top_k": 40, "top_p": 0.9, "min_p": 0.01}],
    ids=str,
)
def test_draws_follow_the_distribution(device, fields):
    bench = bench_for(device, 333)
    logits = noise(0, 333) * 1.5
    runs = [draws_along(bench, logits, sampling(seed=seed, **fields)) for seed in range(40)]
    counts = np.bincount(np.concatenate(runs), minlength=333)
    settings = sampling(**fields)
    z = logits.double().numpy()
    kept = formulas.kept(z, settings, settings.top_p)
    expected = np.exp(formulas.distribution(z, kept, settings.temperature)) * counts.sum()
    assert counts[kept].sum() == counts.sum()
    common = np.flatnonzero(expected >= 10)[1:]  # the rest are pooled
    observed, wanted = ([*x[common], x.sum() - x[common].sum()] for x in (counts, expected))
    assert stats.chisquare(observed, wanted).pvalue > SIGNIFICANCE


def test_a_long_tail_of_very_unlikely_tokens_gets_its_share(device):
    logits = torch.full((8192,), -15.0)  # each has a probability of 3e-7
    logits[0] = 0
    logits[4096:] = -13.5
    bench = bench_for(device, 8192)
    drawn = np.concatenate([draws_along(bench, logits, sampling(seed=s)) for s in range(16)])
    borders = [0, 1, 4096, 6144]
    expected = np.add.reduceat(logits.double().softmax(0).numpy(), borders) * len(drawn)
    observed = np.add.reduceat(np.bincount(drawn, minlength=8192), borders)
    assert stats.chisquare(observed, expected).pvalue > SIGNIFICANCE


@pytest.mark.parametrize(
    "across", ["near seeds", "high bits of seeds", "choices", "prompts", "token order", "positions"]
)
def test_draws_are_independent_across(device, across):
    bench = bench_for(device, 8)

    def run(seed, prompt=(3, 4)):
        return draws_along(bench, torch.zeros(8), sampling(seed=seed), prompt)

    table = np.zeros((8, 8))
    for seed in range(0, 16, 2):
        first = run(seed)
        second = {
            "near seeds": lambda seed: run(seed + 1),
            "high bits of seeds": lambda seed: run(seed + 2**32),
            "choices": lambda seed: run(choice_seed(seed, 1)),
            "prompts": lambda seed: run(seed, prompt=(3, 5)),
            "token order": lambda seed: run(seed, prompt=(4, 3)),
            "positions": lambda seed: np.roll(run(seed), 1),
        }[across](seed)
        np.add.at(table, (first, second), 1)
    assert stats.chi2_contingency(table).pvalue > SIGNIFICANCE
