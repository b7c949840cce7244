"""The Triton kernel, which defines attention's bits on a GPU.

The promise: a query walks its keys in blocks of 64, inside segments of 512, both at fixed
positions. Each segment starts from an empty softmax state, and the states merge in order. Masked
keys leave a state unchanged. So a query gets the same bits in a whole tile, which merges as it
goes, and in a split one, whose segments run side by side and are merged by `_merge_parts`. They
are the CPU's bits too: a dot of fp32 values is a chain of FMAs, and `cpu/tensor_cores/` follows
Hopper's dot of 16-bit ones.

A tile's rows are (token, query head) pairs that share one key-value head. Siblings walk their
common blocks together, and then each one's own, which are masked for the others.
"""

import math
from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from ... import constants
from ...tensors import Heads
from ..arithmetic import LOG2_E, MASKED, exp, fma
from ..formulas import divide, grid_weights, power_of_two, soft_cap
from ..launch import admit_next, begin, options, wait
from .job import Job
from .rope import key_places

BLOCK = tl.constexpr(constants.BLOCK)
SEGMENT = tl.constexpr(constants.SEGMENT)
NO_SCORE = tl.constexpr(constants.NO_SCORE)
FAR = tl.constexpr(-(2**30))  # a query with this offset comes before every key

State = tuple[tl.tensor, tl.tensor, tl.tensor]  # top [rows], mass [rows], total [rows, lanes]

MAX_PARTS = 4096
_MAX_PROGRAMS = 65535  # along a grid's second axis


@triton.jit
def _empty(ROWS: tl.constexpr, LANES: tl.constexpr) -> "State":
    top = tl.full((ROWS,), NO_SCORE, tl.float32)
    return top, tl.zeros((ROWS,), tl.float32), tl.zeros((ROWS, LANES), tl.float32)


@triton.jit
def _shrink(rise: tl.tensor, PORTABLE: tl.constexpr) -> tl.tensor:
    """What rescales a state whose top has risen. In 16 bits, a top is a whole number in base 2."""
    return exp(rise) if PORTABLE else power_of_two(rise)


@triton.jit
def _merge(state: "State", part: "State", PORTABLE: tl.constexpr) -> "State":
    top = tl.maximum(state[0], part[0])
    old = _shrink(state[0] - top, PORTABLE)
    new = _shrink(part[0] - top, PORTABLE)
    return (
        top,
        fma(state[1], old, part[1] * new),
        fma(state[2], old[:, None], part[2] * new[:, None]),
    )


@triton.jit
def _result(state: "State", sinks: tl.tensor, heads: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """A head's sink is merged last, as a part with one key and no value."""
    PORTABLE: tl.constexpr = tl.float32 == KIND
    if sinks is not None:
        sink = tl.load(sinks + heads)
        top = sink if PORTABLE else tl.ceil(sink * LOG2_E)
        weight = 1.0 if PORTABLE else grid_weights(sink, LOG2_E, top, KIND).to(tl.float32)
        state = _merge(state, (top, weight, 0.0), PORTABLE)
    mass = state[1][:, None]
    return divide(state[2], mass) if PORTABLE else state[2] * divide(1.0, mass)


@triton.jit
def _weigh(
    top: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    behind: tl.tensor,
    offsets: tl.tensor,
    is_private: tl.tensor,  # only some of the queries see it
    scale: tl.tensor,
    window: tl.tensor,
    CAP: tl.constexpr,
) -> "tuple[tl.tensor, tl.tensor]":
    """A block's new top and weights. Its first key is `behind + offsets[i]` before query i."""
    PORTABLE: tl.constexpr = queries.dtype == tl.float32
    scores = tl.dot(queries, keys.T, input_precision="ieee")
    if PORTABLE or CAP is not None:
        scores = scores * scale
        scale = 1.0
    if CAP is not None:
        scores = soft_cap(scores, CAP, PORTABLE)
    if (behind < BLOCK - 1) | (behind + offsets.shape[0] > window) | is_private:
        # Unsigned, a key that comes after its query is the farthest of all.
        distance = behind + offsets[:, None] - tl.arange(0, BLOCK)[None, :]
        scores = tl.where(distance.to(tl.uint32) < window.to(tl.uint32), scores, MASKED)
    if PORTABLE:
        top = tl.maximum(top, tl.max(scores, 1))
        weights = exp(scores - top[:, None])
    else:
        top = tl.maximum(top, tl.ceil(tl.max(scores, 1) * (scale * LOG2_E)))
        weights = grid_weights(scores, scale * LOG2_E, top[:, None], keys.dtype)
    return top, weights


@triton.jit
def _absorb(state: "State", top: tl.tensor, weights: tl.tensor, values: tl.tensor) -> "State":
    """The mass is the weights' product with a column of ones, which fixes the order of its sum."""
    shrink = _shrink(state[0] - top, values.dtype == tl.float32)[:, None]
    ones = tl.full((BLOCK, state[1].shape[1]), 1, values.dtype)
    mass = tl.dot(weights, ones, state[1] * shrink, input_precision="ieee")
    return top, mass, tl.dot(weights, values, state[2] * shrink, input_precision="ieee")


@triton.jit
def _turn(
    at: tl.tensor, end: tl.tensor, parting: tl.tensor, SPLIT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A turn's token and first key. From `end` on, later siblings take theirs from `parting`."""
    at = tl.cast(at, tl.int32)
    token = at * 0
    if SPLIT:
        own = tl.maximum(end - parting, BLOCK)
        token = tl.where(at < end, 0, (at - parting) // own)
        at -= token * own
    return token, at


@triton.jit(do_not_specialize=["column", "columns_in_table", "window"])
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,  # [blocks, kv heads, BLOCK, width]
    values: tl.tensor,
    block_stride: tl.tensor,
    blocks: tl.tensor,
    column: tl.tensor,
    columns_in_table: tl.tensor,
    tiles: tl.tensor,
    used: tl.tensor,
    out: tl.tensor,  # whole: the result. split: the parts, [parts, query heads, LANES + 4]
    sinks: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    CAP: tl.constexpr,
    STRIDE: tl.constexpr,
    CACHE_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    VALUES: tl.constexpr,  # the lanes of the result that one program takes
    ROWS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    PORTABLE: tl.constexpr = qkv.dtype.element_ty == tl.float32
    # Some GPUs' shared memory holds only one of a block's keys and values, so they take turns.
    IN_TURN: tl.constexpr = PORTABLE and LANES > 128
    admit_next()
    head = tl.program_id(0)
    columns = tl.arange(0, LANES)[None, :]
    own = columns if VALUES == LANES else tl.program_id(2) * VALUES + tl.arange(0, VALUES)[None, :]
    offsets = tl.arange(0, ROWS) // GROUP
    query_heads = head * GROUP + tl.arange(0, ROWS) % GROUP
    within = tl.arange(0, BLOCK)[:, None]
    for index in range(tl.program_id(1), tl.load(used + SPLIT), tl.num_programs(1)):
        tile = tiles + index * (7 if SPLIT else 4)
        rows = tl.load(tile).to(tl.int64) + offsets
        count = tl.load(tile + 1)
        position = tl.load(tile + 2)
        table = blocks + tl.load(tile + 3) * columns_in_table + column
        real = (offsets < count)[:, None]
        first = tl.maximum(position + 1 - window, 0) // BLOCK * BLOCK
        shared = tl.load(tile + 6) * BLOCK if SPLIT else count * 0
        stop = position + tl.where(shared > 0, 1, count)
        pages = tl.cdiv(stop, BLOCK)  # in each sibling's table
        ahead = offsets * tl.where(shared > 0, 0, 1)  # of the first query
        if SPLIT:
            segment = tl.load(tile + 4)
            parts = tl.load(tile + 5) + offsets * tl.cdiv(stop, SEGMENT) + segment
            first = tl.maximum(first, segment * SEGMENT)
            stop = tl.minimum(stop, (segment + 1) * SEGMENT)
        end = tl.cdiv(stop, BLOCK) * BLOCK
        parting = tl.minimum(tl.where(shared > 0, tl.maximum(shared, first), end), end)
        last = end + (count - 1) * (end - parting)
        state = _empty(ROWS, VALUES)
        part = _empty(ROWS, VALUES)
        block = tl.load(table + first // BLOCK * columns_in_table)
        wait()
        starts = qkv + (rows * STRIDE + query_heads * WIDTH)[:, None]
        queries = tl.load(starts + columns, real & (columns < WIDTH), 0)
        for opening in range(first // SEGMENT * SEGMENT, stop, SEGMENT):
            top, _, total = _empty(ROWS, VALUES)
            # Within a segment the mass has equal columns, as few as a product can have.
            running = top, tl.zeros((ROWS, 1 if PORTABLE else 8), tl.float32), total
            ending = last if SPLIT else tl.minimum(stop, opening + SEGMENT)
            for at in range(tl.maximum(first, opening), ending, BLOCK):
                token, start = _turn(at, end, parting, SPLIT)
                # A block's number is fetched a turn early, or it would cost a pipeline stage.
                page = block.to(tl.int64) * block_stride + head * (BLOCK * CACHE_STRIDE)
                sibling, coming = _turn(at + BLOCK, end, parting, SPLIT)
                entry = sibling * pages + coming // BLOCK
                block = tl.load(table + entry * columns_in_table, last > at + BLOCK, 0)
                known = (start + within < stop) & (own < WIDTH)
                # Keys past `stop` are masked later. Skipping them here only saves reading them.
                wanted = columns < WIDTH
                if not PORTABLE:
                    wanted = wanted & (start + within < stop)
                ks = tl.load(key_places(keys + page, within, columns, CACHE_STRIDE), wanted, 0)
                value_places = values + page + (within * CACHE_STRIDE + own)
                if not IN_TURN:
                    vs = tl.load(value_places, known, 0)
                seeing = ahead
                if SPLIT:
                    others = (offsets - token) * tl.where(start < parting, 0, 1)
                    seeing = tl.where(others == 0, ahead, FAR)
                place = position - start, seeing, start >= parting
                top, weights = _weigh(running[0], queries, ks, *place, scale, window, CAP)
                if IN_TURN:
                    vs = tl.load(value_places, known, 0)
                running = _absorb(running, top, weights, vs)
            part = running[0], tl.max(running[1], 1), running[2]
            if not SPLIT:
                state = _merge(state, part, PORTABLE)
        if SPLIT:
            target = out + (parts * (KV_HEADS * GROUP) + query_heads) * (LANES + 4)
            tl.store(target[:, None] + own, part[2], real)
            tl.store(target + LANES, part[0], offsets < count)
            tl.store(target + LANES + 1, part[1], offsets < count)
        else:
            target = out + (rows * OUT_STRIDE + query_heads * WIDTH)[:, None] + own
            result = _result(state, sinks, query_heads, queries.dtype)
            tl.store(target, result, real & (own < WIDTH))
    if tl.program_id(1) == 0:  # even with no tile; the other idle programs make room at once
        wait()


@triton.jit
def _merge_parts(
    parts: tl.tensor,
    merges: tl.tensor,
    used: tl.tensor,
    out: tl.tensor,
    sinks: tl.tensor,
    OUT_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    TOGETHER: tl.constexpr,
) -> None:
    PORTABLE: tl.constexpr = out.dtype.element_ty == tl.float32
    merge = merges + tl.program_id(0) * 3
    head = tl.program_id(1) * TOGETHER + tl.arange(0, TOGETHER)
    row = tl.load(merge).to(tl.int64)
    first = tl.load(merge + 1)
    count = tl.load(merge + 2)
    needed = tl.program_id(0) < tl.load(used + 2)
    begin()
    if needed:
        state = _empty(TOGETHER, LANES)
        columns = tl.arange(0, LANES)[None, :]
        for part in tl.range(first, first + count, loop_unroll_factor=8):
            source = parts + (part * HEADS + head) * (LANES + 4)
            top = tl.load(source + LANES)
            mass = tl.load(source + LANES + 1)
            state = _merge(state, (top, mass, tl.load(source[:, None] + columns)), PORTABLE)
        target = out + row * OUT_STRIDE + head[:, None] * WIDTH + columns
        tl.store(target, _result(state, sinks, head, out.dtype.element_ty), columns < WIDTH)


@dataclass(frozen=True)
class Tile:
    rows: int
    warps: int
    stages: int
    values: int = 256  # the most lanes of a head that a program sums; each finds the scores anew

    def __call__(self, job: Job, out: Tensor) -> None:
        """Attend in the batch's whole tiles."""
        self._launch(job, out, len(job.tiles.whole), split=False)

    def in_parts(self, job: Job, out: Tensor) -> None:
        """Attend in its split tiles."""
        heads = job.cache.heads
        tiles = job.tiles
        lanes = _lanes(heads)
        room = len(tiles.split) * (self.rows // heads.group)
        parts = out.new_empty((min(room, MAX_PARTS), heads.query, lanes + 4), dtype=torch.float32)
        # A graph's grid cannot follow the contexts' lengths, so programs loop over the tiles.
        programs = min(len(tiles.split), 2 * min(len(tiles.merges), 256) + 32)
        self._launch(job, parts, programs, split=True)
        # Few merges want many programs. Many would spend their time starting them.
        together = math.gcd(heads.query, 8) if len(tiles.merges) > 128 else 1
        _merge_parts[len(tiles.merges), heads.query // together](
            *(parts, tiles.merges, tiles.used, out, job.spec.sinks, out.stride(0)),
            *(heads.query, heads.width, lanes, together),
            **options(num_warps=together),
        )

    def _launch(self, job: Job, out: Tensor, programs: int, split: bool) -> None:
        qkv, cache, blocks, tiles, spec = job
        heads = cache.heads
        lanes = _lanes(heads)
        values = min(lanes, self.values)
        _attend[heads.kv, min(programs, _MAX_PROGRAMS), lanes // values](
            *(qkv, cache.keys, cache.values, cache.keys.stride(0)),
            *(blocks, cache.column, blocks.shape[1], tiles.split if split else tiles.whole),
            *(tiles.used, out, spec.sinks, spec.scale, spec.window, heads.cap),
            *(qkv.stride(0), cache.keys.stride(2), out.stride(0)),
            *(heads.kv, heads.group, heads.width, lanes, values, self.rows, int(split)),
            **options(num_warps=self.warps, num_stages=self.stages),
        )


def _lanes(heads: Heads) -> int:
    return max(16, int(triton.next_power_of_2(heads.width)))
