"""RoPE, the cache write, attention and its merge in one launch, with the bits of the three.

A step of lone tokens writes none of the earlier keys that it reads. So one warp loads them into a
ring while earlier kernels still run. A *job* is one segment of one key-value head.
"""

from dataclasses import dataclass

import torch
import triton
import triton.experimental.gluon.language as gl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ....tensors import HeadNorms, Heads
from ...hopper import barriers, load_tile, ring_for, stages_for
from ...launch import admit_next, is_hopper, new_rows, options, processors, wait
from ..job import Job
from ..kernel import BLOCK, MAX_PARTS, SEGMENT
from ..kernel_hopper import pages_of
from .merge import finish
from .newest import newest_of
from .segment import Bundle, shift_of, walk_segment

PAGES = gl.constexpr(SEGMENT.value // BLOCK.value)  # in a segment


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
            row = -shift_of(position - page * BLOCK)
            stage = turn % STAGES
            mbarrier.wait(free.index(stage), turn // STAGES & 1 ^ 1)
            mbarrier.expect(full.index(stage), 2 * keys.block_type.nbytes)
            load_tile(keys, at, row, 0, full.index(stage), ks.index(stage))
            load_tile(values, at, row, 0, full.index(stage), vs.index(stage))
            turn += 1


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
            newest = newest_of(source, head, position, rope, SHAPE)
            if last == position // BLOCK:
                at = block.to(gl.int64) * block_stride + (head * BLOCK + position % BLOCK) * WIDTH
                gl.store(keys + at + gl.arange(0, WIDTH, newest[1].type.layout), newest[1])
                gl.store(values + at + gl.arange(0, WIDTH, newest[2].type.layout), newest[2])
            walk = position - first * BLOCK, last + 1 - first, window
            part = walk_segment(ring, turn, newest, *walk, scale, SHAPE.cap)
            turn += last + 1 - first
            finish(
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
    full = barriers(STAGES, 1)
    free = barriers(STAGES, 1)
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
        # A graph's grid cannot follow the contexts' lengths, so programs loop over the jobs.
        programs = max(self.together * processors(), 2 * len(qkv) * heads.kv)
        _attend_lone[(min(programs, len(tiles.split) * heads.kv),)](
            *(qkv, qkv.stride(0), int(angles is not None), parts if angles is None else angles),
            *((1, norms.query, norms.key, norms.eps) if norms else (0, qkv, qkv, 0.0)),
            *(*pages_of(cache), cache.keys, cache.values, cache.keys.stride(0)),
            *(blocks, cache.column, blocks.shape[1], tiles.split, tiles.used, tiles.arrivals),
            *(parts, out, spec.sinks, spec.scale, spec.window, shape, min(stages, PAGES.value)),
            **options(num_warps=4, maxnreg=min(128, 256 // self.together // 8 * 8)),
        )
        return out


def tiles(heads: Heads) -> tuple[Tile, ...]:
    """As measured on an H100. Two programs with heads of 256 do not fit one processor."""
    if not is_hopper() or heads.width not in (64, 128, 256) or heads.group > 16:
        return ()
    if heads.width == 256:
        return (Tile(16, together=1),)
    few = max(8, 64 // heads.kv)
    return Tile(few, together=1), Tile(2 * few, together=2), Tile(256, together=3)
