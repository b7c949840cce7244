"""The sampler as docs/sampling.md states it, in plain float64 with a sort."""

from collections import Counter

import numpy as np


def log_softmax(z):
    shifted = z - z.max()
    return shifted - np.log(np.exp(shifted).sum())


def scores(logits, sampling, tokens, prompt_length, eos_ids=(2,)):
    z = logits.double().numpy().copy()
    if sampling.allowed_token_ids is not None:
        z[np.setdiff1d(np.arange(len(z)), sampling.allowed_token_ids)] = -np.inf
    if len(tokens) - prompt_length < sampling.min_tokens:
        z[[*eos_ids, *sampling.stop_token_ids]] = -np.inf
    for token, bias in sampling.logit_bias.items():
        z[token] += bias
    r = sampling.repetition_penalty
    for token in set(tokens):
        z[token] = z[token] / r if z[token] > 0 else z[token] * r
    ignored = sampling.prompt_ignore_length
    start = prompt_length if ignored is None else min(ignored, prompt_length)
    for token, count in Counter(tokens[start:]).items():
        z[token] -= sampling.frequency_penalty * count + sampling.presence_penalty
    return z


def top_p(sampling, output):
    p = np.float32(sampling.top_p)
    for token in output:
        decayed = max(p * np.float32(sampling.top_p_decay), np.float32(sampling.top_p_min))
        p = np.float32(sampling.top_p) if token == sampling.top_p_reset_ids else decayed
    return float(p)


def kept(z, sampling, p, slack=0.0):
    """The ids that survive truncation, likeliest first. `slack` loosens each inequality."""
    order = np.lexsort((np.arange(len(z)), -z))
    order = order[z[order] > -np.inf]
    if sampling.temperature == 0:
        return order[:1]
    mass = np.exp((z[order] - z.max()) / sampling.temperature)
    count = max(1, np.count_nonzero(mass >= sampling.min_p * (1 - slack)))
    if sampling.top_k > 0:
        count = min(count, sampling.top_k)
    if p < 1:
        ahead = np.cumsum(np.r_[0, mass[: count - 1]]) / mass[:count].sum()
        count = max(1, np.count_nonzero(ahead < p + slack))
    return order[:count]


def distribution(z, ids, temperature):
    """Logprobs of the distribution drawn from."""
    tempered = np.full_like(z, -np.inf)
    tempered[ids] = (z[ids] - z.max()) / (temperature or 1)
    return log_softmax(tempered)
