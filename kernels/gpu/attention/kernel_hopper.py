"""Whole attention tiles for Hopper, in Gluon: the arithmetic of `kernel.py`, better scheduled.

One warp loads blocks into a ring. Two warp groups take 64 rows each and never wait for one another,
so the tensor cores work for one while the other does its softmax. The start-up check holds this
kernel to the reference's bits, and passes it over if a later Gluon cannot compile it.
"""

from dataclasses import dataclass
from typing import Any

import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ... import constants
from ...cache import Cache
from ...tensors import Heads
from ..formulas import divide, grid_weights, power_of_two, soft_cap
from ..hopper import barriers, load_tile, ring_for, tiles_of
from ..launch import admit_next, is_hopper, options, wait
from .job import Job

BLOCK = gl.constexpr(constants.BLOCK)
SEGMENT = gl.constexpr(constants.SEGMENT)
NO_SCORE = gl.constexpr(constants.NO_SCORE)
LOG2_E = gl.constexpr(constants.LOG2_E)
MASKED = gl.constexpr(float("-inf"))
ROWS = gl.constexpr(64)  # of a warp group
STAGES = gl.constexpr(4)  # of the ring
ONES = gl.constexpr(8)  # columns of ones, as few as a product can have; each gives the mass

State = tuple[gl.tensor, gl.tensor, gl.tensor]  # top, mass, total
# Keys, values, and for each stage a barrier that says it is full and one that says it is free.
Ring = tuple[gl.shared_memory_descriptor, ...]


@gluon.jit
def _load_blocks(
    keys: gl.tensor,
    values: gl.tensor,
    ring: "Ring",
    table: gl.tensor,
    step: gl.tensor,  # between its rows
    count: gl.tensor,
) -> None:
    ks, vs, full, free = ring
    for index in range(count):
        page = gl.load(table + index * step), gl.program_id(0)
        stage = index % STAGES
        mbarrier.wait(free.index(stage), index // STAGES & 1 ^ 1)  # the first round passes at once
        mbarrier.expect(full.index(stage), 2 * keys.block_type.nbytes)
        load_tile(keys, page, 0, 0, full.index(stage), ks.index(stage))
        load_tile(values, page, 0, 0, full.index(stage), vs.index(stage))


@gluon.jit
def _across(vector: gl.tensor, matrix: gl.tensor) -> gl.tensor:
    """A value for each row, in the matrix's layout."""
    return gl.convert_layout(vector, gl.SliceLayout(1, matrix.type.layout))[:, None]


@gluon.jit
def _merge(state: "State", part: "State") -> "State":
    top = gl.maximum(state[0], part[0])
    old = power_of_two(state[0] - top)
    new = power_of_two(part[0] - top)
    total = gl.fma(state[2], _across(old, part[2]), part[2] * _across(new, part[2]))
    return top, gl.fma(state[1], old, part[1] * new), total


@gluon.jit
def _multiply(weights: gl.tensor, right: gl.shared_memory_descriptor, onto: gl.tensor) -> gl.tensor:
    """Start a product, which must then be waited for."""
    left = gl.convert_layout(weights, gl.DotOperandLayout(0, onto.type.layout, 2))
    return hopper.warpgroup_mma(left, right, onto, is_async=True)


@gluon.jit
def _absorb(
    state: "State",
    queries: gl.shared_memory_descriptor,
    ones: gl.shared_memory_descriptor,
    ring: "Ring",
    index: gl.tensor,
    behind: gl.tensor,
    offsets: gl.tensor,
    scale: gl.tensor,
    window: gl.tensor,
    CAP: gl.constexpr,
    AT_EDGE: gl.constexpr,
) -> "State":
    ks, vs, full, free = ring
    stage = index % STAGES
    by_key: gl.constexpr = offsets.type.layout.parent
    mbarrier.wait(full.index(stage), index // STAGES & 1)
    scores = gl.zeros([ROWS, BLOCK], gl.float32, by_key)
    scores = hopper.warpgroup_mma(queries, ks.index(stage).permute((1, 0)), scores, use_acc=False)
    if CAP is not None:
        scores = soft_cap(scores * scale, CAP, False)
        scale = 1.0
    if AT_EDGE:
        keys = gl.arange(0, BLOCK, gl.SliceLayout(0, by_key))
        distance = behind + offsets[:, None] - keys[None, :]
        scores = gl.where(distance.to(gl.uint32) < window.to(gl.uint32), scores, MASKED)
    top = gl.maximum(state[0], gl.ceil(gl.max(scores, 1) * (scale * LOG2_E)))
    shrink = power_of_two(state[0] - top)
    weights = grid_weights(scores, scale * LOG2_E, top[:, None], ks.dtype)
    mass = _multiply(weights, ones.permute((1, 0)), state[1] * _across(shrink, state[1]))
    total = _multiply(weights, vs.index(stage), state[2] * _across(shrink, state[2]))
    mass, total = hopper.warpgroup_mma_wait(0, deps=[mass, total])
    mbarrier.arrive(free.index(stage))
    return top, mass, total


@gluon.jit
def _attend_rows(
    shared: "tuple[Any, ...]",
    sinks: gl.tensor,  # from this key-value head's first
    HALF: gl.constexpr,
    STRIDE: gl.constexpr,
    OUT_STRIDE: gl.constexpr,
    GROUP: gl.constexpr,
    CAP: gl.constexpr,
) -> None:
    ring, staging, ones, qkv, out, length, position, first, count, scale, window = shared
    queries = staging.index(HALF)
    width: gl.constexpr = queries.shape[1]
    by_key: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    by_lane: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, width, 16])
    by_one: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ONES, 16])
    in_memory: gl.constexpr = gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])
    rows = HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, in_memory))[:, None]
    columns = rows % GROUP * width + gl.arange(0, width, gl.SliceLayout(0, in_memory))[None, :]
    queries.store(gl.load(qkv + rows // GROUP * STRIDE + columns, rows // GROUP < length, 0))
    hopper.fence_async_shared()
    offsets = (HALF * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, by_key))) // GROUP
    no_top = gl.full([ROWS], NO_SCORE, gl.float32, gl.SliceLayout(1, by_key))
    no_total = gl.zeros([ROWS, width], gl.float32, by_lane)
    state = no_top, gl.zeros_like(no_top), no_total
    for opening in range(first - first % (SEGMENT // BLOCK), count, SEGMENT // BLOCK):
        part = no_top, gl.zeros([ROWS, ONES], gl.float32, by_one), no_total
        ending = gl.minimum(count, opening + SEGMENT // BLOCK)
        for index in range(gl.maximum(first, opening), ending):
            behind = position - index * BLOCK
            block = index - first, behind, offsets, scale, window
            # Around the mask alone, this branch would be compiled into selects for every block.
            if (behind < BLOCK - 1) | (behind + 2 * ROWS > window):
                part = _absorb(part, queries, ones, ring, *block, CAP, True)
            else:
                part = _absorb(part, queries, ones, ring, *block, CAP, False)
        mass = gl.convert_layout(gl.max(part[1], 1), no_top.type.layout)
        state = _merge(state, (part[0], mass, part[2]))
    if sinks is not None:
        sink = gl.load(sinks + (HALF * ROWS + gl.arange(0, ROWS, no_top.type.layout)) % GROUP)
        top = gl.ceil(sink * LOG2_E)
        weight = grid_weights(sink, LOG2_E, top, queries.dtype).to(gl.float32)
        state = _merge(state, (top, weight, no_total))
    queries.store((state[2] * _across(divide(1.0, state[1]), state[2])).to(queries.dtype))
    target = out + rows // GROUP * OUT_STRIDE + columns
    gl.store(target, queries.load(in_memory), rows // GROUP < length)


@gluon.jit(do_not_specialize=["column", "step", "window"])
def _attend_whole(
    qkv: gl.tensor,
    keys: gl.tensor,
    values: gl.tensor,
    blocks: gl.tensor,
    column: gl.tensor,
    step: gl.tensor,
    tiles: gl.tensor,
    used: gl.tensor,
    out: gl.tensor,
    sinks: gl.tensor,
    scale: gl.tensor,
    window: gl.tensor,
    CAP: gl.constexpr,
    STRIDE: gl.constexpr,
    OUT_STRIDE: gl.constexpr,
    GROUP: gl.constexpr,
    WIDTH: gl.constexpr,
) -> None:
    admit_next()
    tile = tiles + gl.program_id(1) * 4
    needed = gl.program_id(1) < gl.load(used)
    row = gl.load(tile).to(gl.int64)
    length = gl.load(tile + 1)
    position = gl.load(tile + 2)
    count = (position + length + BLOCK - 1) // BLOCK
    first = gl.maximum(position + 1 - window, 0) // BLOCK
    table = blocks + (gl.load(tile + 3) + first) * step + column
    ks = ring_for(keys, STAGES)
    vs = ring_for(values, STAGES)
    staging = gl.allocate_shared_memory(keys.dtype, [2, ROWS, WIDTH], ks.layout)
    spread: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    ones = gl.full([ONES, BLOCK], 1, keys.dtype, spread)
    ones = gl.allocate_shared_memory(keys.dtype, [ONES, BLOCK], ks.layout, ones)
    full = barriers(STAGES, 1)
    free = barriers(STAGES, 2)
    wait()
    if needed:
        ring = (ks, vs, full, free)
        heads = gl.program_id(0) * GROUP * WIDTH
        source = qkv + row * STRIDE + heads
        target = out + row * OUT_STRIDE + heads
        shared = ring, staging, ones, source, target, length, position, first, count, scale, window
        if sinks is not None:
            sinks += gl.program_id(0) * GROUP
        gl.warp_specialize(
            [
                (_attend_rows, (shared, sinks, 0, STRIDE, OUT_STRIDE, GROUP, CAP)),
                (_attend_rows, (shared, sinks, 1, STRIDE, OUT_STRIDE, GROUP, CAP)),
                (_load_blocks, (keys, values, ring, table, step, count - first)),
            ],
            [4, 1],  # warps of the last two
            [240, 24],  # and their registers
        )


def suits(heads: Heads) -> bool:
    return is_hopper() and heads.width in (64, 128) and heads.group <= 32


def pages_of(cache: Cache) -> list[TensorDescriptor]:
    """Of keys and of values. A tile is one head's page."""
    sizes = BLOCK.value, BLOCK.value, cache.heads.width
    return [tiles_of(stored, *sizes) for stored in (cache.keys, cache.values)]


@dataclass(frozen=True)
class Tile:
    rows: int = 2 * ROWS.value

    def __call__(self, job: Job, out: Tensor) -> None:
        qkv, cache, blocks, tiles, spec = job
        heads = cache.heads
        _attend_whole[heads.kv, len(tiles.whole)](
            *(qkv, *pages_of(cache), blocks, cache.column, blocks.shape[1]),
            *(tiles.whole, tiles.used, out, spec.sinks, spec.scale, spec.window, heads.cap),
            *(qkv.stride(0), out.stride(0), heads.group, heads.width),
            **options(num_warps=4),
        )
