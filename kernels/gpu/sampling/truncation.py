"""min-p, top-k and top-p on the GPU: find each row's lowest kept rank, with no sort.

`bound` takes a score under which nothing is kept from the maxima of groups of tokens, and
for top-p `weigh` tries some higher ones. `sift` gathers the candidates above the best, and `cut`
searches those by pivots. Ranks and masses are integers, so neither the bound nor the candidates'
order can change the result.
"""

import triton
import triton.language as tl

from ... import constants
from ...slots import History, Rows, Settings
from ..arithmetic import (
    HIGHEST_RANK,
    LOWEST_RANK,
    LOWEST_SCORE,
    MASKED,
    exp,
    flip,
    fma,
    log,
    rank,
    score_of,
    weight,
)
from ..launch import begin
from . import workspace
from .history import NO_SLOT, PROMPT_TOO, top_p_at
from .workspace import Stage

CHUNK = tl.constexpr(constants.CHUNK)
GROUP = tl.constexpr(workspace.GROUP)
LEVELS = tl.constexpr(workspace.LEVELS)
_COARSE = tl.constexpr(22)  # without so many low bits, a chunk's mass fits an int32
_FEW = tl.constexpr(128)  # candidates that are simply compared with one another
_DEPTH = tl.constexpr(8)  # rows of a grid; a thread holds whole columns, so their sums are cheap


@triton.jit
def staged_slot(
    settings: "Settings[tl.tensor]", rows: "Rows[tl.tensor]", row: tl.tensor
) -> tl.tensor:
    """The row's slot if its scores are staged, and otherwise NO_SLOT."""
    slot = tl.load(rows.slot + row).to(tl.int64)
    staged = tl.load(settings.staged + slot, slot != NO_SLOT, 0) != 0
    prompt_length = tl.load(settings.prompt_length + slot, slot != NO_SLOT, 0)
    prompt_too = tl.load(settings.processed + slot, slot != NO_SLOT, 0) == PROMPT_TOO
    shaped = (tl.load(rows.position + row) + 1 >= prompt_length) | prompt_too
    return tl.where(staged & shaped, slot, NO_SLOT)


@triton.jit
def _under_kth(peaks: tl.tensor, k: tl.tensor) -> tl.tensor:
    """A score that at least k of the peaks reach, within 2⁻⁹ of the highest such; else lowest."""
    orders = flip(peaks.to(tl.int32, bitcast=True)) >> 14
    found = -(1 << 17)
    for bit in range(17, -1, -1):
        trial = found + (1 << bit)
        found = tl.where(tl.sum((orders >= trial).to(tl.int32)) >= k, trial, found)
    score = flip(found << 14).to(tl.float32, bitcast=True)
    return tl.where(score > LOWEST_SCORE, score, LOWEST_SCORE)


@triton.jit(do_not_specialize=["max_length"])
def bound(
    settings: "Settings[tl.tensor]",
    history: "History[tl.tensor]",
    rows: "Rows[tl.tensor]",
    stage: "Stage[tl.tensor]",
    max_length: tl.tensor,
    GROUPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    begin()
    row = tl.program_id(0)
    slot = staged_slot(settings, rows, row)
    if slot != NO_SLOT:
        groups = tl.arange(0, LANES)
        peaks = tl.load(stage.group_peaks + row * GROUPS + groups, groups < GROUPS, MASKED)
        peak = tl.maximum(tl.max(peaks), LOWEST_SCORE)
        temperature = tl.load(settings.temperature + slot)
        min_p = tl.load(settings.min_p + slot)
        top_k = tl.load(settings.top_k + slot)
        length = tl.load(rows.position + row) + 1
        top_p = top_p_at(settings, history, history.tokens + slot * max_length, slot, length)
        floor = tl.where(min_p > 0, fma(temperature, log(min_p), peak), LOWEST_SCORE)
        lowest = floor
        if top_k > 0:
            lowest = _under_kth(peaks, top_k)
        elif top_p < 1:
            # The peaks weigh no more than the row. Were every token just under `lowest`, together
            # they would still weigh less than top-p drops. The 0.9 leaves room for rounding.
            known = tl.sum(tl.where(peaks >= floor, exp((peaks - peak) / temperature), 0.0))
            share = 0.9 * (1 - top_p) * tl.maximum(known, 1.0) / (GROUPS * GROUP)
            lowest = fma(temperature, log(share), peak)
        tl.store(stage.peak + row, peak)
        tl.store(stage.floor + row, floor)
        tl.store(stage.bound + row, tl.maximum(lowest, floor))
        tl.store(stage.top_p + row, top_p)
        tl.store(stage.mass + row, 0)
        tl.store(stage.masses + row * LEVELS + tl.arange(0, LEVELS), 0)
        tl.store(stage.found + row, 0)


@triton.jit
def chunk_peak(stage: "Stage[tl.tensor]", at: tl.tensor) -> tl.tensor:
    return tl.max(tl.load(stage.group_peaks + at * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)))


@triton.jit
def _grid(COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, _DEPTH)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _number(chosen: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Number the chosen cells of a grid from 0, column by column, and count them."""
    ones = chosen.to(tl.int32)
    counts = tl.sum(ones, 0)
    return (tl.cumsum(counts) - counts)[None, :] + tl.cumsum(ones, 0) - 1, tl.sum(counts)


@triton.jit
def _goal(mass: tl.tensor, top_p: tl.tensor) -> tl.tensor:
    return tl.maximum(tl.ceil(mass.to(tl.float64) * top_p.to(tl.float64)).to(tl.int64), 1)


@triton.jit
def _level(stage: "Stage[tl.tensor]", row: tl.tensor, index: tl.tensor) -> tl.tensor:
    """They lie in the lower half of the way from the bound to the peak, where most tokens are."""
    lowest = tl.load(stage.bound + row)
    step = tl.maximum(tl.load(stage.peak + row) - lowest, 0.0) * (0.5 / LEVELS)
    return fma(step, index + 1, lowest)


@triton.jit
def weigh(
    settings: "Settings[tl.tensor]", rows: "Rows[tl.tensor]", stage: "Stage[tl.tensor]"
) -> None:
    """After top-k, `cut` weighs the few tokens that are left instead."""
    begin()
    row = tl.program_id(1).to(tl.int64)
    slot = staged_slot(settings, rows, row)
    top_k = tl.load(settings.top_k + slot, slot != NO_SLOT, 1)
    if (top_k <= 0) & (tl.load(stage.top_p + row) < 1):
        first = (row * tl.num_programs(0) + tl.program_id(0)) * CHUNK
        scores = tl.load(stage.scores + first + tl.arange(0, CHUNK))
        coldness = tl.div_rn(1.0, tl.load(settings.temperature + slot))
        weights = weight(scores, tl.load(stage.peak + row), coldness)
        mass = tl.sum(tl.where(scores >= tl.load(stage.floor + row), weights, 0))
        coarse = (weights >> _COARSE).to(tl.int32)
        levels = tl.arange(0, LEVELS)
        masses = tl.zeros((LEVELS,), tl.int64)
        for index in tl.static_range(LEVELS):
            above = tl.sum(tl.where(scores >= _level(stage, row, index), coarse, 0))
            masses = tl.where(levels == index, above.to(tl.int64) << _COARSE, masses)
        tl.atomic_add(stage.mass + row, mass, sem="relaxed")
        tl.atomic_add(stage.masses + row * LEVELS + levels, masses, sem="relaxed")


@triton.jit
def _best_bound(stage: "Stage[tl.tensor]", row: tl.tensor) -> tl.tensor:
    """The highest level whose tokens are enough for top-p, or else the first bound."""
    levels = tl.arange(0, LEVELS)
    goal = _goal(tl.load(stage.mass + row), tl.load(stage.top_p + row))
    is_enough = tl.load(stage.masses + row * LEVELS + levels) >= goal
    return tl.max(tl.where(is_enough, _level(stage, row, levels), tl.load(stage.bound + row)))


@triton.jit
def sift(
    settings: "Settings[tl.tensor]", rows: "Rows[tl.tensor]", stage: "Stage[tl.tensor]"
) -> None:
    begin()
    chunk = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    slot = staged_slot(settings, rows, row)
    if slot != NO_SLOT:
        lowest = _best_bound(stage, row)
        is_cut = (tl.load(settings.top_k + slot) > 0) | (tl.load(stage.top_p + row) < 1)
        first = row * tl.num_programs(0)
        if is_cut & (chunk_peak(stage, first + chunk) >= lowest):
            tokens = chunk * CHUNK + _grid(CHUNK // _DEPTH)
            scores = tl.load(stage.scores + first * CHUNK + tokens)
            places, found = _number(scores >= lowest)
            start = first * CHUNK + tl.atomic_add(stage.found + row, found, sem="relaxed")
            tl.store(stage.candidates + start + places, rank(scores, tokens), scores >= lowest)


@triton.jit
def _weights(
    keys: tl.tensor, real: tl.tensor, peak: tl.tensor, coldness: tl.tensor, BY_MASS: tl.constexpr
) -> tl.tensor:
    return (
        tl.where(real, weight(score_of(keys), peak, coldness), 0) if BY_MASS else real.to(tl.int64)
    )


@triton.jit
def _load(
    candidates: tl.tensor, start: tl.tensor, count: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    places = start + _grid(COLUMNS)
    return tl.load(candidates + places, places < count, LOWEST_RANK)


@triton.jit
def _side(
    low: tl.tensor,
    high: tl.tensor,
    passed: tl.tensor,
    pivot: tl.tensor,
    over: tl.tensor,
    goal: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Keep one side of a pivot, given the weight `over` it. `passed` is the weight over `high`."""
    upper = over >= goal
    low = tl.where(upper, tl.maximum(low, pivot + 1), low)
    return low, tl.where(upper, high, pivot), tl.where(upper, passed, over)


@triton.jit
def _narrow(
    candidates: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    DROP: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Snap the bracket to the candidates in it, and optionally keep only those."""
    least = tl.full((COLUMNS,), HIGHEST_RANK, tl.int64)
    most = tl.full((COLUMNS,), LOWEST_RANK, tl.int64)
    kept = 0
    for start in range(0, count, _DEPTH * COLUMNS):
        keys = _load(candidates, start, count, COLUMNS)
        inside = (keys >= low) & (keys <= high)
        least = tl.minimum(least, tl.min(tl.where(inside, keys, HIGHEST_RANK), 0))
        most = tl.maximum(most, tl.max(tl.where(inside, keys, LOWEST_RANK), 0))
        if DROP:
            places, found = _number(inside)
            tl.debug_barrier()  # the piece is read before any of it is overwritten
            tl.store(candidates + kept + places, keys, inside)
            kept += found
    tl.debug_barrier()
    return tl.min(least), tl.max(most), kept if DROP else count


@triton.jit
def _boundary(
    candidates: tl.tensor,
    count: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    goal: tl.tensor,
    peak: tl.tensor,
    coldness: tl.tensor,
    BY_MASS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tl.tensor:
    """The highest rank in [low, high] such that it and those above weigh at least `goal`.

    Each round keeps the quarter of the bracket that holds it. A search by mass is the row's last,
    so it may also drop the candidates outside the bracket.
    """
    while (low < high) & (count > _FEW):
        step = tl.maximum((high >> 2) - (low >> 2), 1)
        first = high - step
        second = high - 2 * step
        third = high - 3 * step
        over_first = tl.zeros((COLUMNS,), tl.int64)
        over_second = over_first
        over_third = over_first
        for start in range(0, count, _DEPTH * COLUMNS):
            keys = _load(candidates, start, count, COLUMNS)
            weights = _weights(keys, (keys >= low) & (keys <= high), peak, coldness, BY_MASS)
            over_first += tl.sum(tl.where(keys > first, weights, 0), 0)
            over_second += tl.sum(tl.where(keys > second, weights, 0), 0)
            over_third += tl.sum(tl.where(keys > third, weights, 0), 0)
        low, high, passed = _side(low, high, 0, first, tl.sum(over_first), goal)
        low, high, passed = _side(low, high, passed, second, tl.sum(over_second), goal)
        low, high, passed = _side(low, high, passed, third, tl.sum(over_third), goal)
        goal -= passed
        low, high, count = _narrow(candidates, count, low, high, BY_MASS, COLUMNS)
    if low < high:
        few = tl.load(candidates + tl.arange(0, _FEW), tl.arange(0, _FEW) < count, LOWEST_RANK)
        within = (few >= low) & (few <= high)
        weights = _weights(few, within, peak, coldness, BY_MASS)
        ahead = tl.sum(tl.where(few[None, :] > few[:, None], weights[None, :], 0), 1)
        low = tl.min(tl.where(within & (ahead < goal), few, HIGHEST_RANK))
    return low


@triton.jit
def cut(
    settings: "Settings[tl.tensor]",
    rows: "Rows[tl.tensor]",
    stage: "Stage[tl.tensor]",
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    begin()
    row = tl.program_id(0).to(tl.int64)
    slot = staged_slot(settings, rows, row)
    if slot != NO_SLOT:
        candidates = stage.candidates + row * WIDTH
        count = tl.load(stage.found + row)
        top_k = tl.load(settings.top_k + slot)
        top_p = tl.load(stage.top_p + row)
        peak = tl.load(stage.peak + row)
        coldness = tl.div_rn(1.0, tl.load(settings.temperature + slot))
        low, high = rank(_best_bound(stage, row), 0x7FFFFFFF), rank(peak, 0)
        if (top_k > 0) & (count > top_k):
            goal = top_k.to(tl.int64)
            low = _boundary(candidates, count, low, high, goal, peak, coldness, False, COLUMNS)
        if (top_p < 1) & (count > 0):
            mass = tl.load(stage.mass + row)
            if top_k > 0:
                for start in range(0, count, _DEPTH * COLUMNS):
                    keys = _load(candidates, start, count, COLUMNS)
                    mass += tl.sum(_weights(keys, keys >= low, peak, coldness, True))
            goal = _goal(mass, top_p)
            low = _boundary(candidates, count, low, high, goal, peak, coldness, True, COLUMNS)
        tl.store(stage.cut + row, low)
