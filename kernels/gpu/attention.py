"""Paged causal attention on the GPU.

The promise: a query walks its keys in blocks of 64, inside segments of 512, both at fixed
positions. Each segment starts from an empty softmax state, and the states merge in order. Masked
keys leave a state unchanged. So a query gets the same bits in a whole tile, which merges as it
goes, and in a split one, whose segments run side by side and are merged by `_merge_parts`. They
are the CPU's bits too: a dot of fp32 values is a chain of FMAs, and `cpu/tensor_cores/` follows
Hopper's dot of 16-bit ones.

A tile's rows are (token, query head) pairs that share one key-value head.
"""

import math
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import constants
from ..batch import Batch, Tiling
from ..tensors import AttentionSpec, Cache, Heads
from .arithmetic import LOG2_E, MASKED, exp, fma
from .attention_job import Job, WholeTile
from .formulas import divide, grid_weights, power_of_two, soft_cap
from .launch import admit_next, begin, new_rows, options, wait
from .layers import key_places

BLOCK = tl.constexpr(constants.BLOCK)
SEGMENT = tl.constexpr(constants.SEGMENT)
NO_SCORE = tl.constexpr(constants.NO_SCORE)

State = tuple[tl.tensor, tl.tensor, tl.tensor]  # top [rows], mass [rows], total [rows, lanes]

_MAX_PARTS = 4096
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
    if (behind < BLOCK - 1) | (behind + offsets.shape[0] > window):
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


@triton.jit(do_not_specialize=["window"])
def _attend(
    qkv: tl.tensor,
    keys: tl.tensor,  # [blocks · kv heads · BLOCK, width]
    values: tl.tensor,
    blocks: tl.tensor,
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
    ROWS: tl.constexpr,
    SPLIT: tl.constexpr,
) -> None:
    PORTABLE: tl.constexpr = qkv.dtype.element_ty == tl.float32
    # Some GPUs' shared memory holds only one of a block's keys and values, so they take turns.
    IN_TURN: tl.constexpr = PORTABLE and LANES > 128
    admit_next()
    head = tl.program_id(0)
    columns = tl.arange(0, LANES)[None, :]
    offsets = tl.arange(0, ROWS) // GROUP
    query_heads = head * GROUP + tl.arange(0, ROWS) % GROUP
    within = tl.arange(0, BLOCK)[:, None]
    for index in range(tl.program_id(1), tl.load(used + SPLIT), tl.num_programs(1)):
        tile = tiles + index * (6 if SPLIT else 4)
        rows = tl.load(tile).to(tl.int64) + offsets
        count = tl.load(tile + 1)
        position = tl.load(tile + 2)
        table = blocks + tl.load(tile + 3)
        real = (offsets < count)[:, None] & (columns < WIDTH)
        first = tl.maximum(position + 1 - window, 0) // BLOCK * BLOCK
        stop = position + count
        if SPLIT:
            segment = tl.load(tile + 4)
            parts = tl.load(tile + 5) + offsets * tl.cdiv(stop, SEGMENT) + segment
            first = tl.maximum(first, segment * SEGMENT)
            stop = tl.minimum(stop, (segment + 1) * SEGMENT)
        state = _empty(ROWS, LANES)
        part = _empty(ROWS, LANES)
        block = tl.load(table + first // BLOCK)
        wait()
        queries = tl.load(qkv + (rows * STRIDE + query_heads * WIDTH)[:, None] + columns, real, 0)
        for opening in range(first // SEGMENT * SEGMENT, stop, SEGMENT):
            top, _, total = _empty(ROWS, LANES)
            # Within a segment the mass has equal columns, as few as a product can have.
            running = top, tl.zeros((ROWS, 1 if PORTABLE else 8), tl.float32), total
            ending = tl.minimum(stop, opening + SEGMENT)
            for start in range(tl.maximum(first, opening), ending, BLOCK):
                # A block's number is fetched a turn early, or it would cost a pipeline stage.
                page = (block * KV_HEADS + head).to(tl.int64) * BLOCK * CACHE_STRIDE
                block = tl.load(table + start // BLOCK + 1, start + BLOCK < stop, 0)
                known = (start + within < stop) & (columns < WIDTH)
                # Keys past `stop` are masked later. Skipping them here only saves reading them.
                wanted = columns < WIDTH if PORTABLE else known
                ks = tl.load(key_places(keys + page, within, columns, CACHE_STRIDE), wanted, 0)
                value_places = values + page + (within * CACHE_STRIDE + columns)
                if not IN_TURN:
                    vs = tl.load(value_places, known, 0)
                behind = position - start
                top, weights = _weigh(running[0], queries, ks, behind, offsets, scale, window, CAP)
                if IN_TURN:
                    vs = tl.load(value_places, known, 0)
                running = _absorb(running, top, weights, vs)
            part = running[0], tl.max(running[1], 1), running[2]
            if not SPLIT:
                state = _merge(state, part, PORTABLE)
        if SPLIT:
            target = out + (parts * (KV_HEADS * GROUP) + query_heads) * (LANES + 4)
            tl.store(target[:, None] + columns, part[2], (offsets < count)[:, None])
            tl.store(target + LANES, part[0], offsets < count)
            tl.store(target + LANES + 1, part[1], offsets < count)
        else:
            target = out + (rows * OUT_STRIDE + query_heads * WIDTH)[:, None] + columns
            tl.store(target, _result(state, sinks, query_heads, queries.dtype), real)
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

    def __call__(self, job: Job, out: Tensor) -> None:
        """Attend in the batch's whole tiles."""
        self._launch(job, out, len(job.batch.whole), split=False)

    def in_parts(self, job: Job, out: Tensor) -> None:
        """Attend in its split tiles."""
        heads = job.heads
        batch = job.batch
        lanes = _lanes(heads)
        room = len(batch.split) * (self.rows // heads.group)
        parts = out.new_empty((min(room, _MAX_PARTS), heads.query, lanes + 4), dtype=torch.float32)
        # A graph's grid cannot follow the contexts' lengths, so programs loop over the tiles.
        programs = min(len(batch.split), 2 * min(len(batch.merges), 256) + 32)
        self._launch(job, parts, programs, split=True)
        # Few merges want many programs. Many would spend their time starting them.
        together = math.gcd(heads.query, 8) if len(batch.merges) > 128 else 1
        _merge_parts[len(batch.merges), heads.query // together](
            *(parts, batch.merges, batch.used, out, job.spec.sinks, out.stride(0)),
            *(heads.query, heads.width, lanes, together),
            **options(num_warps=together),
        )

    def _launch(self, job: Job, out: Tensor, programs: int, split: bool) -> None:
        heads, qkv, cache, batch, spec = job
        _attend[heads.kv, min(programs, _MAX_PROGRAMS)](
            *(qkv, cache.keys, cache.values, batch.blocks, batch.split if split else batch.whole),
            *(batch.used, out, spec.sinks, spec.scale, spec.window, heads.cap),
            *(qkv.stride(0), cache.keys.stride(0), out.stride(0)),
            *(heads.kv, heads.group, heads.width, _lanes(heads), self.rows, int(split)),
            **options(num_warps=self.warps, num_stages=self.stages),
        )


@dataclass(frozen=True)
class Attention:
    """Attention with one choice of tiles. Without a split tile, every span is whole."""

    heads: Heads
    whole: WholeTile
    split: Tile | None = None

    @property
    def tiling(self) -> Tiling:
        whole_tokens = self.whole.rows // self.heads.group
        if self.split is None:
            return Tiling(whole_tokens)
        return Tiling(whole_tokens, self.split.rows // self.heads.group, _MAX_PARTS)

    def __call__(self, qkv: Tensor, cache: Cache, batch: Batch, spec: AttentionSpec) -> Tensor:
        job = Job(self.heads, qkv, cache, batch, spec)
        out = new_rows(qkv, qkv.shape[0], self.heads.query * self.heads.width)
        if len(batch.whole):
            self.whole(job, out)
        if self.split is not None:
            self.split.in_parts(job, out)
        return out


def _lanes(heads: Heads) -> int:
    return max(16, int(triton.next_power_of_2(heads.width)))


def _plain_tile(heads: Heads, dtype: torch.dtype) -> Tile:
    group = int(triton.next_power_of_2(heads.group))
    if dtype == torch.float32:  # its sums are chains, which any tile walks alike
        return Tile(max(16, group), warps=4, stages=1)
    # Each warp keeps whole rows, so that no maximum crosses warps.
    return Tile(max(64, group), warps=max(64, group) // 16, stages=2 if heads.width <= 128 else 1)


def reference(heads: Heads, dtype: torch.dtype) -> Attention:
    """The choice that defines the bits."""
    return Attention(heads, _plain_tile(heads, dtype))


def candidates(heads: Heads, dtype: torch.dtype) -> list[Attention]:
    """Choices in order of speed, as measured on an H100."""
    plain = _plain_tile(heads, dtype)
    choices = [Attention(heads, plain, plain), Attention(heads, plain)]
    if dtype == torch.float32:  # without tensor cores, an idle row costs as much as a used one
        few = replace(plain, rows=max(4, int(triton.next_power_of_2(heads.group))))
        many = replace(plain, rows=max(plain.rows, 32 if heads.width <= 128 else 16))
        choices.insert(0, Attention(heads, many, few))
    else:
        deep = replace(plain, stages=plain.stages + 1)
        choices.insert(0, Attention(heads, deep, deep))
        if heads.width > 128 and plain.rows == 64:  # only one program fits, so it takes more rows
            choices.insert(0, Attention(heads, replace(deep, rows=128, warps=8), deep))
        with suppress(ImportError, AttributeError):  # Gluon is experimental, and its names move
            from . import attention_hopper

            if attention_hopper.suits(heads):
                choices.insert(0, Attention(heads, attention_hopper.Tile(), deep))
    return choices
