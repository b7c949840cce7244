"""min-p, top-k and top-p on the CPU, by a pivot search over ranks.

Ranks and masses are integers, so the result is exact, and any search finds the same one.
"""

import numpy as np

from ..arithmetic import f32, fma, i64, log, rank, score_of, weight
from ..jit import Array, Scalar, helper

_LOWEST = np.iinfo(np.int64).min
_HIGHEST = np.iinfo(np.int64).max


@helper
def _boundary(keys: Array, weights: Array, goal: Scalar) -> Scalar:
    """The highest key such that it and those above weigh at least `goal`. Consumes both arrays."""
    low = keys.min()
    high = keys.max()
    count = len(keys)
    while low < high:
        pivot = (low >> 1) + (high >> 1) + ((low | high) & 1)
        above = 0
        for i in range(count):
            above += weights[i] if keys[i] >= pivot else 0
        upper = above >= goal
        if not upper:
            goal -= above
        low = _HIGHEST
        high = _LOWEST
        kept = 0
        for i in range(count):
            key = keys[i]
            if (key >= pivot) == upper:
                keys[kept] = key
                weights[kept] = weights[i]
                low = min(low, key)
                high = max(high, key)
                kept = kept + 1
        count = kept
    return low


@helper
def truncate(
    scores: Array, peak: Scalar, temperature: Scalar, min_p: Scalar, top_k: int, top_p: Scalar
) -> None:
    """Set the scores that are not kept to -inf. `peak` is the highest, and is finite."""
    floor = fma(temperature, log(min_p), peak) if min_p > 0 else np.finfo(np.float32).min
    keys = np.empty(len(scores), np.int64)
    count = 0
    for token, score in enumerate(scores):
        keys[count] = rank(score, token)
        count += score >= floor
    keys = keys[:count]
    cut = keys.min()
    if 0 < top_k < count:
        cut = _boundary(keys.copy(), np.ones(count, np.int64), i64(top_k))
        keys = keys[keys >= cut]
    if top_p < 1:
        weights = np.empty(len(keys), np.int64)
        coldness = f32(1) / temperature
        for i in range(len(keys)):
            weights[i] = weight(score_of(keys[i]), peak, coldness)
        goal = np.ceil(np.float64(weights.sum()) * np.float64(top_p))
        cut = _boundary(keys, weights, max(i64(goal), 1))
    for token in range(len(scores)):
        if rank(scores[token], token) < cut:
            scores[token] = -np.inf
