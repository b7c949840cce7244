"""Keep each slot's tokens, and fold the settled ones into its counts, hash and top-p.

An upload of rows comes before each read, and no kernel is chained across a copy. So until a read's
own commit, its kernels may look at the history before they wait.
"""

import triton
import triton.language as tl
from torch import Tensor

from ... import batch as batches
from ... import slots
from ...batch import Batch
from ...slots import History, Rows, Settings
from ..arithmetic import mix
from ..launch import admit_next, begin, options, wait

NO_SLOT = tl.constexpr(batches.NO_SLOT)
PENDING = tl.constexpr(batches.PENDING)
PROMPT_TOO = tl.constexpr(slots.PROMPT_TOO)
SEEN = tl.constexpr(slots.SEEN)
_PIECE = tl.constexpr(512)
_FEW = tl.constexpr(4)  # tokens, which are quicker to hash one by one


@triton.jit(do_not_specialize=["size", "max_length"])
def _exchange_tokens(
    known: tl.tensor,
    last_draw: tl.tensor,
    tokens: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    out: tl.tensor,
    size: tl.tensor,
    max_length: tl.tensor,
) -> None:
    begin()
    rows = tl.program_id(0) * _PIECE + tl.arange(0, _PIECE)
    slot = tl.load(slots + rows, rows < size, NO_SLOT)
    token = tl.load(tokens + rows, rows < size, 0)
    token = tl.load(last_draw + slot, token == PENDING, token)
    tl.store(out + rows, token, rows < size)
    position = tl.load(positions + rows, rows < size, 0)
    tl.store(known + slot.to(tl.int64) * max_length + position, token, slot != NO_SLOT)


def exchange_tokens(history: History[Tensor], batch: Batch) -> Tensor:
    size = len(batch.tokens)
    out = batch.tokens.new_empty(size)
    _exchange_tokens[(triton.cdiv(size, _PIECE.value),)](
        *(history.tokens, history.last_draw, batch.tokens, batch.slots, batch.positions),
        *(out, size, history.tokens.shape[1]),
        **options(),
    )
    return out


@triton.jit
def slot_of(rows: "Rows[tl.tensor]", row: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A slot that can be read, and whether it is the row's, which padding has none of.

    Only the host writes rows and settings, so a kernel may read them before it waits.
    """
    slot = tl.load(rows.slot + row)
    return tl.maximum(slot, 0).to(tl.int64), slot != NO_SLOT


@triton.jit
def _mixed(known: tl.tensor, start: tl.tensor, length: tl.tensor) -> tl.tensor:
    """What a piece of the tokens before `length` adds to the hash."""
    positions = start + tl.arange(0, _PIECE)
    tokens = tl.load(known + positions, positions < length, 0)
    return tl.sum(tl.where(positions < length, mix(positions, tokens), 0))


@triton.jit
def context_at(
    history: "History[tl.tensor]", known: tl.tensor, slot: tl.tensor, length: tl.tensor
) -> tl.tensor:
    """The hash of the slot's first `length` tokens, if no more than those are committed."""
    start = tl.load(history.committed + slot)
    context = tl.where(start > 0, tl.load(history.context + slot), 0)
    while length - start > _FEW:
        context += _mixed(known, start, length)
        start += _PIECE
    for position in range(start, length):
        context += mix(position, tl.load(known + position))
    return context


@triton.jit
def top_p_at(
    settings: "Settings[tl.tensor]",
    history: "History[tl.tensor]",
    known: tl.tensor,
    slot: tl.tensor,
    length: tl.tensor,
) -> tl.tensor:
    """The top-p that follows the slot's first `length` tokens."""
    committed = tl.load(history.committed + slot)
    initial = tl.load(settings.top_p + slot)
    decay = tl.load(settings.top_p_decay + slot)
    least = tl.load(settings.top_p_min + slot)
    reset = tl.load(settings.top_p_reset + slot)
    top_p = tl.where(committed > 0, tl.load(history.top_p + slot), initial)
    for position in range(tl.maximum(committed, tl.load(settings.prompt_length + slot)), length):
        decayed = tl.maximum(top_p * decay, least)
        top_p = tl.where(tl.load(known + position) == reset, initial, decayed)
    return top_p


@triton.jit(do_not_specialize=["max_length"])
def commit(
    settings: "Settings[tl.tensor]",
    history: "History[tl.tensor]",
    rows: "Rows[tl.tensor]",
    max_length: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> None:
    """One program for each row. No program of its launch may read what it writes."""
    admit_next()
    slot, is_real = slot_of(rows, tl.program_id(0))
    settled = tl.load(rows.settled + tl.program_id(0))
    marked = tl.load(settings.marked + slot) != 0
    length = tl.maximum(settled, tl.load(settings.prompt_length + slot))
    count_from = tl.load(settings.count_from + slot)
    known = history.tokens + slot * max_length
    committed = tl.load(history.committed + slot)
    stop = tl.where(is_real & (settled > 0), length, 0)
    context = context_at(history, known, slot, stop)
    top_p = top_p_at(settings, history, known, slot, stop)
    wait()
    if committed < stop:
        if marked:  # integer atomics commute, so their order cannot matter
            marks = history.marks + slot * VOCABULARY
            for start in range(committed, stop, _PIECE):
                positions = start + tl.arange(0, _PIECE)
                real = positions < stop
                tokens = tl.load(known + positions, real, 0)
                tl.atomic_add(marks + tokens, 1, real & (positions >= count_from), sem="relaxed")
                tl.atomic_or(marks + tokens, SEEN, real & (positions < count_from), sem="relaxed")
        tl.debug_barrier()  # every thread has read what is overwritten below
        tl.store(history.context + slot, context)
        tl.store(history.top_p + slot, top_p)
        tl.store(history.committed + slot, stop)
