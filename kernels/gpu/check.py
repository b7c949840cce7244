"""The start-up check: a kernel is used only after it has given the reference's bits on this GPU."""

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.errors import TritonError
from triton.runtime.errors import OutOfResources

from ..arithmetics import grid_powers
from ..batch import Batch, BatchFormat, Mix, Spans
from ..cache import Cache, KvSpec, lay_out
from ..constants import BLOCK, GRID_STEPS, SEGMENT
from ..errors import StartupError
from ..tensors import NO_WINDOW, AttentionSpec, Heads, Matrix, round_up
from ..tiles import Tiling, enumerate_runs
from .arena import page_bytes
from .attention.choice import Attention
from .attention.job import Job, LoneTile
from .formulas import grid_weights
from .launch import aligned_copy, begin, new_rows, options
from .matmul.choice import Product

_log = logging.getLogger(__name__)

_GRID_STEP = tl.constexpr(1 / GRID_STEPS)
_SLAB = 8192
_ATTENTION_LENGTH = 2 * SEGMENT + 2 * BLOCK  # three segments, so that the order of merging shows
_ATTENTION_WINDOW = SEGMENT + 37  # the last queries then skip a whole segment
# Rounding to 16 bits shows a change in fp32's last place in about one output in 30,000.
_ATTENTION_OUTPUTS = 4_000_000


def same_bits(a: Tensor, b: Tensor) -> bool:
    kind = torch.int32 if a.element_size() == 4 else torch.int16
    return torch.equal(a.view(kind), b.view(kind))


def cancelling_inputs(like: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """x and a weight shaped like `like`, whose exact product is zero.

    With x = [a, a] and w = [b, -b], shuffled alike, an output is nothing but the rounding error of
    its sum, so another order of summing gives another output even after rounding to 16 bits.
    """
    outputs, inputs = like.shape
    generator = torch.Generator(like.device).manual_seed(0)
    order = torch.randperm(inputs, generator=generator, device=like.device)
    pairs = inputs // 2
    # Uneven columns make even a short sum round, and keep the error above fp16's subnormals.
    gains = torch.logspace(0, 6, pairs, base=2, device=like.device).to(like.dtype)

    def doubled(count: int, sign: int) -> Tensor:
        both = new_rows(like, count, inputs).zero_()
        for slab in both.split(_SLAB):  # an output head is too large to copy whole
            half = like.new_empty(len(slab), pairs).normal_(generator=generator).mul_(gains)
            slab[:, :pairs] = half
            slab[:, pairs : 2 * pairs] = half * sign
            slab.copy_(slab[:, order])
        return both

    return doubled(rows, 1), doubled(outputs, -1)


def cancelling_product(like: Matrix, rows: int) -> tuple[Tensor, Matrix]:
    """`cancelling_inputs`, with the weight as a matrix of that kind."""
    x, data = cancelling_inputs(like.data, rows)
    bias = None if like.bias is None else torch.zeros_like(like.bias)  # any other would hide errors
    return x, replace(like, data=data, bias=bias)


def admitted_products(
    like: Matrix,
    dtype: torch.dtype,
    sizes: Sequence[int],
    reference: Product,
    candidates: Callable[[int], list[Product]],
) -> Iterator[tuple[Tensor, list[Product]]]:
    """For each size: inputs of that many rows, and the candidates that match the reference.

    If none does, the reference itself must give those rows the bits that it gave them among more.
    """
    x, weight = cancelling_product(like, max(sizes) + 1)
    x = new_rows(x, len(x), like.inputs, dtype).copy_(x)
    expected = reference(x, weight)
    for size in sizes:
        rows = x[1 : size + 1]  # shifted, so that each row has another place in its tile
        matching = partial(_matching, rows, weight, expected[1 : size + 1])
        if not (admitted := matching(candidates(size)) or matching([reference])):
            raise refusal(f"matrix product of {size} rows by {tuple(weight.data.shape)}")
        yield rows, admitted


def _matching(x: Tensor, weight: Matrix, wanted: Tensor, products: list[Product]) -> list[Product]:
    return [product for product in products if matches(partial(product, x, weight), wanted)]


def admitted_attention(
    reference: Attention, candidates: Sequence[Attention], like: Tensor, has_sinks: bool = False
) -> Attention:
    """The first candidate that gives the reference's bits, however the queries are chunked."""
    heads = reference.heads
    length = _ATTENTION_LENGTH
    generator = torch.Generator(like.device).manual_seed(0)
    count = max(2, -(-_ATTENTION_OUTPUTS // (length * heads.query * heads.width)))
    sinks = None
    if has_sinks:
        sinks = 4 * torch.randn(heads.query, generator=generator, device=like.device)
    trials = [
        (
            *_attention_inputs(heads, like, generator, cancel=i == 0),
            AttentionSpec(heads.width**-0.5, window, sinks),
        )
        for i, window in enumerate([NO_WINDOW] * count + [_ATTENTION_WINDOW])
    ]
    try:
        expected = [_attend_in_chunks(reference, *trial, chunk=length) for trial in trials]
    except OutOfResources as error:
        raise _too_wide(heads, like) from error
    for attention in candidates:
        if all(
            matches(partial(way, *trial), wanted)
            for way in _ways(attention)
            for trial, wanted in zip(trials, expected, strict=True)
        ):
            return attention
    raise refusal("attention kernel")


def runnable_attention(candidates: Sequence[Attention], like: Tensor) -> Attention:
    """The first candidate that compiles and fits, whatever its bits."""
    heads = candidates[0].heads
    trial = _attention_inputs(heads, like, torch.Generator(like.device), cancel=False)
    for attention in candidates:
        runs = (partial(way, *trial, AttentionSpec(1.0)) for way in _ways(attention))
        if all(_attempt(run) is not None for run in runs):
            return attention
    raise _too_wide(heads, like)


def _ways(attention: Attention) -> list[Callable[[Tensor, Cache, AttentionSpec], Tensor]]:
    """Between them, they use each of its kernels."""
    chunks = {1, max(attention.tiling.split_tokens, 1), 101}
    return [
        *(partial(_attend_in_chunks, attention, chunk=chunk) for chunk in chunks),
        *(partial(_attend_as_lone, attention.tiling, tile) for tile in attention.lone),
    ]


def _too_wide(heads: Heads, like: Tensor) -> StartupError:
    problem = f"heads of width {heads.width} in {like.dtype}"
    return StartupError(f"this GPU has too little shared memory for {problem}")


def _attention_inputs(
    heads: Heads, like: Tensor, generator: torch.Generator, cancel: bool
) -> tuple[Tensor, Cache]:
    def normal(*shape: int) -> Tensor:
        return like.new_empty(shape).normal_(generator=generator)

    blocks = _ATTENTION_LENGTH // BLOCK
    keys, values = normal(2, blocks * heads.kv, BLOCK, round_up(heads.width, 16))
    if cancel:  # each key twice in its block, with opposite values
        order = torch.randperm(BLOCK, generator=generator, device=like.device)
        keys[:, BLOCK // 2 :] = keys[:, : BLOCK // 2]
        values[:, BLOCK // 2 :] = -values[:, : BLOCK // 2]
        keys, values = keys[:, order], values[:, order] * 1024
    pages = [part.unflatten(0, (blocks, -1))[..., : heads.width] for part in (keys, values)]
    rows = (part.transpose(1, 2).reshape(_ATTENTION_LENGTH, -1) for part in pages)
    qkv = torch.cat([normal(_ATTENTION_LENGTH, heads.query * heads.width), *rows], 1)
    return aligned_copy(qkv), Cache(heads, 0, *pages)


def _attend_in_chunks(
    attention: Attention, qkv: Tensor, cache: Cache, spec: AttentionSpec, chunk: int
) -> Tensor:
    return attention(qkv, cache, _in_chunks(attention.tiling, qkv, cache, chunk, "any"), spec)


def _attend_as_lone(
    tiling: Tiling, tile: LoneTile, qkv: Tensor, cache: Cache, spec: AttentionSpec
) -> Tensor:
    """Unrotated, a token writes what the cache holds already, so here they can share pages."""
    batch = _in_chunks(replace(tiling, lone_rows=len(qkv)), qkv, cache, 1, "lone")
    return tile(Job(qkv, cache, batch.blocks, batch.tiles[cache.heads], spec), None, None)


def _in_chunks(tiling: Tiling, qkv: Tensor, cache: Cache, chunk: int, mix: Mix) -> Batch:
    """One sequence, as if each chunk of it were a span of its own."""
    length = len(qkv)
    starts = np.arange(0, length, chunk, dtype=np.int32)
    counts = np.minimum(length - starts, chunk)
    _, blocks = enumerate_runs(-(-(starts + counts) // BLOCK))
    spans = Spans(np.zeros_like(starts), starts, counts, np.zeros(length, np.int32), blocks)
    layout = lay_out([KvSpec(cache.heads)], partial(page_bytes, dtype=qkv.dtype))
    packer = BatchFormat(layout, lambda _: tiling, len(starts), length)
    return packer.view(
        torch.from_numpy(packer.pack(spans, length).data).to(qkv.device), length, mix
    )


def matches(run: Callable[[], Tensor], expected: Tensor) -> bool:
    result = _attempt(run)
    return result is not None and same_bits(result, expected)


def _attempt(run: Callable[[], Tensor]) -> Tensor | None:
    """None if the kernel does not compile, or does not fit this GPU."""
    try:
        return run()
    except OutOfResources:
        return None
    except (torch.OutOfMemoryError, torch.AcceleratorError):
        raise
    except (TritonError, RuntimeError) as error:  # a failed pass of the compiler is the latter
        reason = str(error).strip().rpartition("\n")[2]
        _log.warning("One of the faster kernels does not compile or run here: %s", reason)
        return None


def check_grid(like: Tensor) -> None:
    """The GPU's approximate powers of two must round to the exact ones, on the whole grid."""
    expected = grid_powers(like.dtype).to(like.device)
    found = torch.empty_like(expected)
    _powers_on_grid[(triton.cdiv(len(found), 1024),)](found, len(found), 1024, **options())
    if not same_bits(found, expected):
        raise StartupError(
            "this GPU's powers of two are not those of its arithmetic's definition; "
            "--portable does without them"
        )


@triton.jit
def _powers_on_grid(out: tl.tensor, count: tl.tensor, PIECE: tl.constexpr) -> None:
    begin()
    at = tl.program_id(0) * PIECE + tl.arange(0, PIECE)
    steps = (at - count // 2).to(tl.float32)
    tl.store(out + at, grid_weights(steps, _GRID_STEP, 0.0, out.dtype.element_ty), at < count)


def refusal(what: str) -> StartupError:
    return StartupError(
        f"no {what} gives a row the same bits in every batch on this GPU; "
        "--no-deterministic runs without that promise"
    )
