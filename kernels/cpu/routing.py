"""Choose each row's experts, and add up their outputs. `gpu/routing.py` gives the same bits.

Every arithmetic does this with the portable formulas.
"""

import numpy as np

from .arithmetic import exp, f32, fma
from .formulas import new_terms, times_sigmoid, total
from .jit import Array, helper, kernel


@helper
def _take_best(keys: Array, free: Array) -> int:
    """The highest free key's index, the lowest of equals. It is then no longer free."""
    best = -1
    for index in range(len(keys)):
        if free[index] and (best < 0 or keys[index] > keys[best]):
            best = index
    free[best] = False
    return best


@helper
def _keep_groups(keys: Array, free: Array, groups: int, kept: int) -> None:
    size = len(keys) // groups
    scores = np.empty(groups, np.float32)
    for group in range(groups):
        own = keys[group * size : (group + 1) * size]
        left = np.ones(size, np.bool_)
        scores[group] = own[_take_best(own, left)] + own[_take_best(own, left)]
    dropped = np.ones(groups, np.bool_)
    for _ in range(kept):
        _take_best(scores, dropped)
    for index in range(len(keys)):
        free[index] = not dropped[index // size]


@kernel
def route(
    logits: Array,
    correction: Array,  # empty for none
    is_sigmoid: bool,
    normalised: bool,
    scale: float,
    groups: int,
    kept_groups: int,
    experts: Array,
    weights: Array,
) -> None:
    count = logits.shape[1]
    keys = np.empty(count, np.float32)
    masses = new_terms(count)
    for row in range(len(logits)):
        for index in range(count):
            key = logits[row, index]
            if is_sigmoid:
                masses[index] = key = times_sigmoid(f32(1), key)
            if len(correction):
                key += correction[index]
            keys[index] = np.inf if np.isnan(key) else key  # chosen, so that it shows
        free = np.ones(count, np.bool_)
        if groups > 1:
            _keep_groups(keys, free, groups, kept_groups)
        for rank in range(experts.shape[1]):
            experts[row, rank] = _take_best(keys, free)
        if not is_sigmoid:
            for index in range(count):
                masses[index] = exp(logits[row, index] - keys[experts[row, 0]])
        mass = f32(1e-20)  # a sigmoid's masses may all be zero
        for rank in range(experts.shape[1]):
            weights[row, rank] = masses[experts[row, rank]]
            mass += weights[row, rank]
        if not normalised:
            mass = f32(1) if is_sigmoid else total(masses, count)
        for rank in range(experts.shape[1]):
            weights[row, rank] = weights[row, rank] / mass * f32(scale)


@kernel
def combine(cells: Array, weights: Array, shared: Array, gates: Array, out: Array) -> None:
    """`shared` and its `gates` are empty for none."""
    rows, chosen = weights.shape
    out[:] = 0
    for row in range(rows):
        for rank in range(chosen):
            for j in range(out.shape[1]):
                out[row, j] = fma(cells[row * chosen + rank, j], weights[row, rank], out[row, j])
        if len(shared):
            share = times_sigmoid(f32(1), gates[row, 0]) if len(gates) else f32(1)
            for j in range(out.shape[1]):
                out[row, j] = fma(shared[row, j], share, out[row, j])
