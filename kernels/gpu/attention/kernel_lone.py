"""RoPE, the cache write, attention and its merge in one Hopper kernel, for a step of lone tokens.

Such a step is bound by latency. Its earlier keys are not written meanwhile, so one warp loads them
while earlier kernels still run, and the newest key and value are patched in from registers. Keys
are the left factor, which leaves no idle rows. The last segment of a query to finish merges all.

The arithmetic is that of `rope.py` and `kernel.py`.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, mma_v2

from ...tensors import HeadNorms, Heads
from ..arithmetic import LOG2_E, MASKED
from ..formulas import divide, grid_weights, inverse_root, mean, power_of_two, soft_cap
from ..hopper import barriers, load_tile, ring_for, stages_for, thread_barrier
from ..launch import admit_next, is_hopper, new_rows, options, processors, wait
from .job import Job
from .kernel import BLOCK, MAX_PARTS, NO_SCORE, SEGMENT
from .kernel_hopper import pages_of
from .rope import storable

PAGES = gl.constexpr(SEGMENT.value // BLOCK.value)  # in a segment

# A product's columns are the query heads that share a key-value head.
SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
LEFT = gl.constexpr(gl.DotOperandLayout(0, SUMS.value, 2))
RIGHT = gl.constexpr(gl.DotOperandLayout(1, SUMS.value, 2))
BY_HEAD = gl.constexpr(gl.SliceLayout(0, SUMS.value))

State = tuple[gl.tensor, gl.tensor, gl.tensor]  # top, mass, total [width, heads]
Bundle = tuple[Any, ...]


@gluon.jit
def _blocks_of(plan: "Bundle", tile: gl.tensor) -> "tuple[gl.tensor, ...]":
    """A split tile's table, and its first and last page. Behind a window, it has none."""
    _, _, blocks, step, window = plan
    position = gl.load(tile + 2)
    opening = gl.load(tile + 4) * PAGES
    first = gl.maximum(gl.maximum(position + 1 - window, 0) // BLOCK, opening)
    last = gl.minimum(position // BLOCK, opening + PAGES - 1)
    return blocks + gl.load(tile + 3) * step, first, last


@gluon.jit
def _shift(behind: gl.tensor) -> gl.tensor:
    """A query's own page is loaded so many rows further down, and its unused end is not read.

    Zeros come first instead. They are whole groups of a sum, and so change no bit.
    """
    return gl.maximum(BLOCK - 1 - behind, 0) // 16 * 16


@gluon.jit
def _load(
    plan: "Bundle",
    ring: "Bundle",
    keys: gl.tensor,
    values: gl.tensor,
    KV_HEADS: gl.constexpr,
) -> None:
    tiles, jobs, _, step, _ = plan
    ks, vs, full, free = ring
    STAGES: gl.constexpr = full.shape[0]
    turn = 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        tile = tiles + job // KV_HEADS * 7
        table, first, last = _blocks_of(plan, tile)
        position = gl.load(tile + 2)
        for page in range(first, last + 1):
            at = gl.load(table + page * step), job % KV_HEADS
            row = -_shift(position - page * BLOCK)
            stage = turn % STAGES
            mbarrier.wait(free.index(stage), turn // STAGES & 1 ^ 1)
            mbarrier.expect(full.index(stage), 2 * keys.block_type.nbytes)
            load_tile(keys, at, row, 0, full.index(stage), ks.index(stage))
            load_tile(values, at, row, 0, full.index(stage), vs.index(stage))
            turn += 1


@gluon.jit
def _halves(start: gl.tensor, real: gl.tensor) -> "tuple[gl.tensor, gl.tensor]":
    HALF: gl.constexpr = start.shape[1]
    return gl.load(start, real, 0).to(gl.float32), gl.load(start + HALF, real, 0).to(gl.float32)


@gluon.jit
def _normed(halves: "Bundle", gains: "Bundle", eps: gl.tensor) -> "Bundle":
    a, b = halves
    squares = gl.convert_layout(mean(a * a + b * b, 2 * a.shape[1], False), a.type.layout)
    scale = inverse_root(squares + eps, False)
    return a * scale * gains[0], b * scale * gains[1]


@gluon.jit
def _rotated(halves: "Bundle", cos: gl.tensor, sin: gl.tensor) -> "Bundle":
    a, b = halves
    return a * cos - b * sin, b * cos + a * sin


@gluon.jit
def _joined(halves: "Bundle") -> gl.tensor:
    a, b = halves
    return gl.join(a, b).permute(0, 2, 1).reshape(a.shape[0], 2 * a.shape[1])


@gluon.jit
def _newest(
    row: gl.tensor, head: gl.tensor, position: gl.tensor, rope: "Bundle", SHAPE: gl.constexpr
) -> "tuple[gl.tensor, ...]":
    """A row's queries, key and value for one key-value head. It waits for the kernel before."""
    rotates, angles, is_normed, query_gain, key_gain, eps = rope
    WIDTH: gl.constexpr = SHAPE.width
    KIND: gl.constexpr = row.dtype.element_ty
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, WIDTH // 32], [2, 16], [4, 1], [1, 0])
    columns = gl.arange(0, WIDTH // 2, gl.SliceLayout(0, LAYOUT))[None, :]
    heads = gl.arange(0, SHAPE.columns, gl.SliceLayout(1, LAYOUT))[:, None]
    turns = _halves(angles + position.to(gl.int64) * WIDTH + columns, rotates)
    query_gains = _halves(query_gain + columns, is_normed)
    key_gains = _halves(key_gain + columns, is_normed)
    wait()
    queries = _halves(row + (head * SHAPE.group + heads) * WIDTH + columns, heads < SHAPE.group)
    key = _halves(row + (SHAPE.kv * SHAPE.group + head) * WIDTH + columns, True)
    value = _halves(row + (SHAPE.kv * (SHAPE.group + 1) + head) * WIDTH + columns, True)
    if is_normed:
        queries = _normed(queries, query_gains, eps)
        key = _normed(key, key_gains, eps)
    if SHAPE.norms_values:
        value = _normed(value, (1.0, 1.0), eps)
    if rotates:
        queries = _rotated(queries, *turns)
        key = _rotated(key, *turns)
    key, value = storable(_joined(key), _joined(value))
    return (
        gl.convert_layout(_joined(queries).to(KIND).permute(1, 0), RIGHT),
        gl.convert_layout(key.to(KIND).reshape(WIDTH), gl.SliceLayout(0, LEFT)),
        gl.convert_layout(value.to(KIND).reshape(WIDTH), gl.SliceLayout(1, LEFT)),
    )


@gluon.jit
def _scores(ring: "Bundle", turn: gl.tensor, queries: gl.tensor) -> gl.tensor:
    ks, _, full, _ = ring
    stage = turn % full.shape[0]
    mbarrier.wait(full.index(stage), turn // full.shape[0] & 1)
    nothing = gl.zeros([BLOCK, queries.shape[1]], gl.float32, SUMS)
    return mma_v2(ks.index(stage).load(LEFT), queries, nothing)


@gluon.jit
def _seen(
    scores: gl.tensor, behind: gl.tensor, window: gl.tensor, scale: gl.tensor, CAP: gl.constexpr
) -> gl.tensor:
    """Capped, masked, and given whole to every warp. The first key is `behind` the query."""
    if CAP is not None:
        scores = soft_cap(scores * scale, CAP, False)
    distance = behind - gl.arange(0, BLOCK, gl.SliceLayout(1, SUMS))[:, None]
    scores = gl.where(distance.to(gl.uint32) < window.to(gl.uint32), scores, MASKED)
    return gl.convert_layout(scores, RIGHT)


@gluon.jit
def _absorb(state: "State", scores: gl.tensor, values: gl.tensor, rate: gl.tensor) -> "State":
    top = gl.maximum(state[0], gl.ceil(gl.max(scores, 0) * rate))
    shrink = gl.convert_layout(power_of_two(state[0] - top), BY_HEAD)[None, :]
    weights = grid_weights(scores, rate, top[None, :], values.dtype)
    mass = mma_v2(gl.full([16, BLOCK], 1, values.dtype, LEFT), weights, state[1] * shrink)
    return top, mass, mma_v2(values, weights, state[2] * shrink)


@gluon.jit
def _segment(
    ring: "Bundle",
    turn: gl.tensor,
    newest: "Bundle",
    behind: gl.tensor,
    count: gl.tensor,
    window: gl.tensor,
    scale: gl.tensor,
    CAP: gl.constexpr,
) -> "State":
    """Walk `count` blocks. One's scores are found while the one before is absorbed."""
    _, vs, _, free = ring
    queries, key, value = newest
    STAGES: gl.constexpr = free.shape[0]
    WIDTH: gl.constexpr = queries.shape[0]
    COLUMNS: gl.constexpr = queries.shape[1]
    rate = scale * LOG2_E if CAP is None else LOG2_E
    state = (
        gl.full([COLUMNS], NO_SCORE, gl.float32, gl.SliceLayout(0, RIGHT)),
        gl.zeros([16, COLUMNS], gl.float32, SUMS),
        gl.zeros([WIDTH, COLUMNS], gl.float32, SUMS),
    )
    scores = _scores(ring, turn, queries)
    own = mma_v2(key[None, :].broadcast_to(BLOCK, WIDTH), queries, gl.zeros_like(scores))
    for _block in range(count - 1):
        seen = _seen(scores, behind, window, scale, CAP)
        scores = _scores(ring, turn + 1, queries)
        state = _absorb(state, seen, vs.index(turn % STAGES).permute((1, 0)).load(LEFT), rate)
        thread_barrier()
        mbarrier.arrive(free.index(turn % STAGES))
        behind -= BLOCK
        turn += 1
    window = gl.minimum(window, behind + 1)
    behind += _shift(behind)
    scores = gl.where(gl.arange(0, BLOCK, gl.SliceLayout(1, SUMS))[:, None] == behind, own, scores)
    seen = _seen(scores, behind, window, scale, CAP)
    values = vs.index(turn % STAGES).permute((1, 0)).load(LEFT)
    is_own = gl.arange(0, BLOCK, gl.SliceLayout(0, LEFT))[None, :] == behind
    top, mass, total = _absorb(state, seen, gl.where(is_own, value[:, None], values), rate)
    thread_barrier()
    mbarrier.arrive(free.index(turn % STAGES))
    return gl.convert_layout(top, BY_HEAD), gl.max(mass, 0), total


@gluon.jit
def _merge(state: "State", part: "State") -> "State":
    top = gl.maximum(state[0], part[0])
    old = power_of_two(state[0] - top)
    new = power_of_two(part[0] - top)
    total = gl.fma(state[2], old[None, :], part[2] * new[None, :])
    return top, gl.fma(state[1], old, part[1] * new), total


@gluon.jit
def _places(COLUMNS: gl.constexpr, LAYOUT: gl.constexpr, SHAPE: gl.constexpr) -> "Bundle":
    """Each column's head, whether it is one, and each row's lane."""
    heads = gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))
    return heads, heads < SHAPE.group, gl.arange(0, SHAPE.width, gl.SliceLayout(1, LAYOUT))[:, None]


@gluon.jit
def _empty(COLUMNS: gl.constexpr, WIDTH: gl.constexpr, LAYOUT: gl.constexpr) -> "State":
    top = gl.full([COLUMNS], NO_SCORE, gl.float32, gl.SliceLayout(0, LAYOUT))
    return top, gl.zeros_like(top), gl.zeros([WIDTH, COLUMNS], gl.float32, LAYOUT)


@gluon.jit
def _merged(parts: gl.tensor, count: gl.tensor, SHAPE: gl.constexpr) -> Any:
    """Stored parts, without the idle columns, so that many can be on their way at once."""
    WIDTH: gl.constexpr = SHAPE.width
    COLUMNS: gl.constexpr = SHAPE.heads
    LAYOUT: gl.constexpr = gl.BlockedLayout([4, 1], [16, 2], [WIDTH // 64, 256 // WIDTH], [0, 1])
    TOGETHER: gl.constexpr = max(2, min(16, 8192 // (WIDTH * COLUMNS)))
    heads, real, lanes = _places(COLUMNS, LAYOUT, SHAPE)
    state = _empty(COLUMNS, WIDTH, LAYOUT)
    for start in range(0, count, TOGETHER):
        for more in gl.static_range(TOGETHER):
            source = parts + ((start + more) * SHAPE.kv * SHAPE.group + heads) * (WIDTH + 16)
            there = real & (start + more < count)
            top = gl.load(source + WIDTH, there, NO_SCORE)
            mass = gl.load(source + WIDTH + 1, there, 0)
            state = _merge(state, (top, mass, gl.load(source[None, :] + lanes, there[None, :], 0)))
    return state


@gluon.jit
def _store_result(state: "State", sinks: gl.tensor, out: gl.tensor, SHAPE: gl.constexpr) -> None:
    LAYOUT: gl.constexpr = state[2].type.layout
    heads, real, lanes = _places(state[2].shape[1], LAYOUT, SHAPE)
    if sinks is not None:
        sink = gl.load(sinks + heads, real, 0)
        top = gl.ceil(sink * LOG2_E)
        weight = grid_weights(sink, LOG2_E, top, out.dtype.element_ty).to(gl.float32)
        state = _merge(state, (top, weight, gl.zeros_like(state[2])))
    result = state[2] * divide(gl.full_like(state[1], 1.0), state[1])[None, :]
    gl.store(out + heads[None, :] * SHAPE.width + lanes, result, real[None, :])


@gluon.jit
def _finish(
    part: "State",
    own: gl.tensor,  # this part's place among its query's
    count: gl.tensor,
    parts: gl.tensor,  # the first, at this key-value head
    arrivals: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    WIDTH: gl.constexpr = SHAPE.width
    if count == 1:
        _store_result(_merge(_empty(SHAPE.columns, WIDTH, SUMS), part), sinks, out, SHAPE)
    else:
        heads, real, lanes = _places(SHAPE.columns, SUMS, SHAPE)
        target = parts + (own * SHAPE.kv * SHAPE.group + heads) * (WIDTH + 16)
        gl.store(target + WIDTH, part[0], real)
        gl.store(target + WIDTH + 1, part[1], real)
        gl.store(target[None, :] + lanes, part[2], real[None, :])
        thread_barrier()
        if gl.atomic_add(arrivals, 1, sem="acq_rel") == count - 1:
            gl.store(arrivals, 0)  # for the next layer
            _store_result(_merged(parts, count, SHAPE), sinks, out, SHAPE)


@gluon.jit
def _attend(
    plan: "Bundle",
    ring: "Bundle",
    rows: "Bundle",
    cache: "Bundle",
    rope: "Bundle",
    sinks: gl.tensor,
    scale: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:
    tiles, jobs, _, step, window = plan
    qkv, stride, out, parts, arrivals = rows
    keys, values, block_stride = cache
    WIDTH: gl.constexpr = SHAPE.width
    QUERY_HEADS: gl.constexpr = SHAPE.kv * SHAPE.group
    turn = 0
    for job in range(gl.program_id(0), jobs, gl.num_programs(0)):
        tile = tiles + job // SHAPE.kv * 7
        head = job % SHAPE.kv
        table, first, last = _blocks_of(plan, tile)
        row = gl.load(tile)
        position = gl.load(tile + 2)
        opening = gl.maximum(position + 1 - window, 0) // SEGMENT  # the first that it sees
        own = gl.load(tile + 4) - opening
        first_part = gl.load(tile + 5)
        if first <= last:
            block = gl.load(table + last * step)
            source = qkv + row * stride
            newest = _newest(source, head, position, rope, SHAPE)
            if last == position // BLOCK:
                at = block.to(gl.int64) * block_stride + (head * BLOCK + position % BLOCK) * WIDTH
                gl.store(keys + at + gl.arange(0, WIDTH, newest[1].type.layout), newest[1])
                gl.store(values + at + gl.arange(0, WIDTH, newest[2].type.layout), newest[2])
            walk = position - first * BLOCK, last + 1 - first, window
            part = _segment(ring, turn, newest, *walk, scale, SHAPE.cap)
            turn += last + 1 - first
            _finish(
                part,
                own,
                position // SEGMENT + 1 - opening,
                parts + (first_part * QUERY_HEADS + head * SHAPE.group) * (WIDTH + 16),
                arrivals + row * SHAPE.kv + head,
                None if sinks is None else sinks + head * SHAPE.group,
                out + (row * QUERY_HEADS + head * SHAPE.group) * WIDTH,
                SHAPE,
            )
    if gl.program_id(0) == 0:  # even with no job; the other idle programs make room at once
        wait()


@gluon.jit(do_not_specialize=["column", "step", "window", "rotates", "is_normed"])
def _attend_lone(
    qkv: gl.tensor,
    stride: gl.tensor,
    rotates: gl.tensor,
    angles: gl.tensor,
    is_normed: gl.tensor,
    query_gain: gl.tensor,
    key_gain: gl.tensor,
    eps: gl.tensor,
    key_pages: gl.tensor,
    value_pages: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    block_stride: gl.tensor,
    blocks: gl.tensor,
    column: gl.tensor,
    step: gl.tensor,
    tiles: gl.tensor,
    used: gl.tensor,
    arrivals: gl.tensor,
    parts: gl.tensor,
    out: gl.tensor,
    sinks: gl.tensor,
    scale: gl.tensor,
    window: gl.tensor,
    SHAPE: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    admit_next()
    plan = tiles, gl.load(used + 1) * SHAPE.kv, blocks + column, step, window
    full, free = barriers(STAGES, 1)
    ring = ring_for(key_pages, STAGES), ring_for(value_pages, STAGES), full, free
    rows = qkv, stride, out, parts, arrivals
    cache = keys, values, block_stride
    rope = rotates != 0, angles, is_normed != 0, query_gain, key_gain, eps
    KV_HEADS: gl.constexpr = SHAPE.kv
    gl.warp_specialize(
        [
            (_attend, (plan, ring, rows, cache, rope, sinks, scale, SHAPE)),
            (_load, (plan, ring, key_pages, value_pages, KV_HEADS)),
        ],
        [1],
        [24],
    )


@dataclass(frozen=True)
class _Shape:
    """What the kernel is compiled for."""

    kv: int
    group: int
    heads: int  # the group, padded to a power of two
    columns: int  # of its products: at least 8
    width: int
    cap: float | None
    norms_values: bool


@dataclass(frozen=True)
class Tile:
    rows: int  # the most in a step
    together: int  # programs that share a processor, and hide one another's waits

    def __call__(self, job: Job, angles: Tensor | None, norms: HeadNorms | None) -> Tensor:
        """Flags say what there is, so that the kernel which was checked serves every layer."""
        qkv, cache, blocks, tiles, spec = job
        heads = cache.heads
        padded = int(triton.next_power_of_2(heads.group))
        sizes = heads.kv, heads.group, padded, max(8, padded), heads.width
        shape = _Shape(*sizes, heads.cap, bool(norms and norms.values))
        out = new_rows(qkv, len(qkv), heads.query * heads.width)
        room = min(len(tiles.split), MAX_PARTS), heads.query, heads.width + 16
        parts = qkv.new_empty(room, dtype=torch.float32)
        stages = stages_for(2 * BLOCK.value * heads.width * qkv.itemsize, self.together)
        programs = max(self.together * processors(), SPREAD * len(qkv) * heads.kv)
        _attend_lone[(min(programs, len(tiles.split) * heads.kv),)](
            *(qkv, qkv.stride(0), int(angles is not None), parts if angles is None else angles),
            *((1, norms.query, norms.key, norms.eps) if norms else (0, qkv, qkv, 0.0)),
            *(*pages_of(cache), cache.keys, cache.values, cache.keys.stride(0)),
            *(blocks, cache.column, blocks.shape[1], tiles.split, tiles.used, tiles.arrivals),
            *(parts, out, spec.sinks, spec.scale, spec.window, shape, min(stages, PAGES.value)),
            **options(num_warps=4, maxnreg=min(128, 256 // self.together // 8 * 8)),
        )
        return out


SPREAD = 2


def tiles(heads: Heads) -> tuple[Tile, ...]:
    """As measured on an H100. Two programs with heads of 256 do not fit one processor."""
    if not is_hopper() or heads.width not in (64, 128, 256) or heads.group > 16:
        return ()
    return (Tile(16, 1),) if heads.width == 256 else (Tile(8, 1), Tile(32, 2), Tile(256, 3))
