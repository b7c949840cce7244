"""Choose each row's experts, and add up their outputs, with the bits of `cpu/routing.py`.

Nothing is sorted: each cell takes the next place in its expert's list. That order varies from run
to run, and changes no bit.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import batch, routing
from ..routing import Router, Routing
from .arithmetic import INFINITY, exp, flip, fma
from .formulas import divide, folded, times_sigmoid
from .launch import begin, new_rows, options

COUNT_STRIDE = tl.constexpr(32)  # a cache line for each expert's count, so that few atomics queue
NO_EXPERT = tl.constexpr(routing.NO_EXPERT)
NO_SLOT = tl.constexpr(batch.NO_SLOT)
TAKEN = tl.constexpr(-(2**31))  # under every key

_PIECE = 1024


@triton.jit
def _clear(counts: tl.tensor, LANES: tl.constexpr) -> None:
    """torch's own kernel would break the chain of launches."""
    begin()
    tl.store(counts + tl.arange(0, LANES) * COUNT_STRIDE, 0)


@triton.jit
def _ordered(scores: tl.tensor) -> tl.tensor:
    return flip((scores + 0.0).to(tl.int32, bitcast=True))


@triton.jit
def _score(key: tl.tensor) -> tl.tensor:
    return flip(key).to(tl.float32, bitcast=True)


@triton.jit
def _best(keys: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The highest key, and a mask of its first place."""
    lanes = tl.arange(0, keys.shape[0])
    best = tl.max(keys)
    return best, lanes == tl.min(tl.where(keys == best, lanes, keys.shape[0]))


@triton.jit
def _in_kept_groups(
    keys: tl.tensor, SIZE: tl.constexpr, GROUPS: tl.constexpr, KEPT: tl.constexpr
) -> tl.tensor:
    groups = tl.arange(0, keys.shape[0]) // SIZE
    scores = tl.full(keys.shape, TAKEN, tl.int32)  # each expert's group's
    for group in range(GROUPS):
        own = tl.where(groups == group, keys, TAKEN)
        best, place = _best(own)
        score = _score(best) + _score(tl.max(tl.where(place, TAKEN, own)))
        scores = tl.where(groups == group, _ordered(score), scores)
    kept = tl.full(keys.shape, TAKEN, tl.int32)
    for _ in range(KEPT):
        is_next = groups == tl.max(tl.where(_best(scores)[1], groups, 0))
        kept = tl.where(is_next, keys, kept)
        scores = tl.where(is_next, TAKEN, scores)
    return kept


@triton.jit(do_not_specialize=["rows"])
def _route(
    logits: tl.tensor,
    correction: tl.tensor,
    slots: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    members: tl.tensor,
    counts: tl.tensor,
    rows: tl.tensor,
    scale: tl.tensor,
    STRIDE: tl.constexpr,
    COUNT: tl.constexpr,
    LANES: tl.constexpr,
    CHOSEN: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISED: tl.constexpr,
    GROUPS: tl.constexpr,
    KEPT: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    lanes = tl.arange(0, LANES)
    begin()
    live = True if slots is None else tl.load(slots + row) != NO_SLOT
    scores = tl.load(logits + row * STRIDE + lanes, lanes < COUNT, 0).to(tl.float32)
    if SIGMOID:
        scores = times_sigmoid(1.0, scores, True)
    keys = scores if correction is None else scores + tl.load(correction + lanes, lanes < COUNT, 0)
    keys = tl.where(lanes < COUNT, _ordered(tl.where(keys != keys, INFINITY, keys)), TAKEN)
    if GROUPS > 1:
        keys = _in_kept_groups(keys, COUNT // GROUPS, GROUPS, KEPT)
    masses = scores if SIGMOID else tl.where(lanes < COUNT, exp(scores - _score(tl.max(keys))), 0)
    mass = 1e-20
    ranks = tl.full((LANES,), CHOSEN, tl.int32)
    for rank in tl.static_range(CHOSEN):
        place = _best(keys)[1]
        keys = tl.where(place, TAKEN, keys)
        ranks = tl.where(place, rank, ranks)
        bits = tl.sum(tl.where(place, masses.to(tl.int32, bitcast=True), 0))
        mass += bits.to(tl.float32, bitcast=True)
    if not NORMALISED:
        mass = 1.0 if SIGMOID else folded(masses[None, :]).reshape(1)
    cell = row * CHOSEN + ranks
    chosen = ranks < CHOSEN
    places = tl.atomic_add(counts + lanes * COUNT_STRIDE, 1, chosen & live, sem="relaxed")
    tl.store(experts + cell, tl.where(live, lanes, NO_EXPERT), chosen)
    tl.store(weights + cell, divide(masses, mass) * scale, chosen)
    tl.store(members + lanes * rows + places, cell, chosen & live)


def route(logits: Tensor, router: Router, slots: Tensor | None) -> Routing:
    rows, count = logits.shape
    lanes = triton.next_power_of_2(count)
    experts = logits.new_empty((rows, router.chosen), dtype=torch.int32)
    weights = logits.new_empty(experts.shape, dtype=torch.float32)
    members = experts.new_empty((count, rows))
    counts = experts.new_empty((lanes, COUNT_STRIDE.value))
    _clear[(1,)](counts, lanes, **options(num_warps=1))
    _route[(rows,)](
        *(logits, router.correction, slots, experts, weights, members, counts, rows),
        *(float(router.scale), logits.stride(0), count, lanes, router.chosen),
        *(router.scoring == "sigmoid", router.normalised, router.groups, router.kept_groups),
        **options(num_warps=1),
    )
    return Routing(experts, weights, members, counts[:count, 0])


@triton.jit
def _combine(
    cells: tl.tensor,
    experts: tl.tensor,
    weights: tl.tensor,
    shared: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    STRIDE: tl.constexpr,
    GATE_STRIDE: tl.constexpr,
    CHOSEN: tl.constexpr,
    PIECE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * PIECE + tl.arange(0, PIECE)
    real = columns < WIDTH
    begin()
    total = tl.zeros((PIECE,), tl.float32)
    for rank in tl.static_range(CHOSEN):
        cell = row * CHOSEN + rank
        total = fma(tl.load(cells + cell * STRIDE + columns, real), tl.load(weights + cell), total)
    if shared is not None:
        share = 1.0
        if gates is not None:
            share = times_sigmoid(1.0, tl.load(gates + row * GATE_STRIDE).to(tl.float32), True)
        total = fma(tl.load(shared + row * STRIDE + columns, real), share, total)
    is_padding = tl.load(experts + row * CHOSEN) == NO_EXPERT  # whose cells were never written
    tl.store(out + row * STRIDE + columns, tl.where(is_padding, 0, total), real)


def combine(cells: Tensor, routing: Routing, shared: Tensor | None, gates: Tensor | None) -> Tensor:
    rows, chosen = routing.experts.shape
    width = cells.shape[1]
    out = new_rows(cells, rows, width)
    assert cells.stride(0) == out.stride(0) == (out if shared is None else shared).stride(0)
    _combine[rows, triton.cdiv(width, _PIECE)](
        *(cells, routing.experts, routing.weights, shared, gates, out),
        *(width, out.stride(0), 0 if gates is None else gates.stride(0), chosen, _PIECE),
        **options(),
    )
    return out
