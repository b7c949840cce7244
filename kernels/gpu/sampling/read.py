"""Read rows of logits on the GPU, with the bits of `cpu/sampling/read.py`.

The launches are the same for any number of rows and any settings:

    [commit] → _scan → [bound → weigh → sift → cut → _draw_staged] → _finish

`_scan` draws at once for a row that needs nothing from the rest of its vocabulary. A staged row
leaves its scores for the later bracketed kernels. When every row is plain, all in brackets are left
out: `_scan` makes its noise while the logits are still being computed, and `_finish` commits.
"""

import triton
import triton.language as tl
from torch import Tensor

from ... import constants, slots
from ...slots import History, Readings, Rows, Settings
from ..arithmetic import (
    HIGHEST_RANK,
    INFINITY,
    LOWEST_RANK,
    LOWEST_SCORE,
    MASKED,
    MASS_ONE,
    exp,
    fma,
    gumbel,
    log,
    logprob,
    philox,
    rank,
    score_of,
    token_of,
    weight,
)
from ..launch import admit_next, begin, options, wait
from . import truncation
from .history import NO_SLOT, PROMPT_TOO, SEEN, commit, context_at, slot_of
from .truncation import CHUNK, GROUP, chunk_peak, staged_slot
from .workspace import Stage, Summary, new_stage, new_summary

BAD_LOGITS = tl.constexpr(slots.BAD_LOGITS)
COUNT = tl.constexpr(slots.COUNT)
ENDS = tl.constexpr(slots.ENDS)
NO_TOKEN = tl.constexpr(slots.NO_TOKEN)
NOTHING_ALLOWED = tl.constexpr(slots.NOTHING_ALLOWED)
SCORE_LIMIT = tl.constexpr(constants.SCORE_LIMIT)


@triton.jit
def _penalise(
    scores: tl.tensor,
    marks: tl.tensor,
    settings: "Settings[tl.tensor]",
    slot: tl.tensor,
    length: tl.tensor,
) -> tl.tensor:
    repetition = tl.load(settings.repetition + slot)
    count = marks & COUNT
    repeated = tl.where(scores > 0, tl.div_rn(scores, repetition), scores * repetition)
    repeated = tl.minimum(tl.maximum(repeated, -SCORE_LIMIT), SCORE_LIMIT)
    counted = fma(-tl.load(settings.frequency + slot), count.to(tl.float32), repeated)
    penalised = tl.where(count != 0, counted - tl.load(settings.presence + slot), repeated)
    scores = tl.where(((marks & (SEEN | COUNT)) != 0) & (scores > MASKED), penalised, scores)
    too_short = length < tl.load(settings.min_length + slot)
    return tl.where(((marks & ENDS) != 0) & too_short, MASKED, scores)


@triton.jit
def _adjust(
    scores: tl.tensor,
    tokens: tl.tensor,
    settings: "Settings[tl.tensor]",
    history: "History[tl.tensor]",
    rows: "Rows[tl.tensor]",
    known: tl.tensor,
    row: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """Scores: the logits after masks, bias and penalties."""
    slot = tl.load(rows.slot + row).to(tl.int64)
    length = tl.load(rows.position + row) + 1
    real = tokens < VOCABULARY
    if tl.load(settings.biased + slot) != 0:
        scores += tl.load(history.bias + slot * VOCABULARY + tokens, real, 0)
    mask = tl.load(rows.masked + row) - 1
    if mask >= 0:
        words = tl.load(rows.mask + mask * ((VOCABULARY + 31) // 32) + (tokens >> 5), real, 0)
        scores = tl.where((words >> (tokens & 31)) & 1 != 0, scores, MASKED)
    if tl.load(settings.marked + slot) != 0:
        marks = tl.load(history.marks + slot * VOCABULARY + tokens, real, 0)
        for position in range(tl.load(history.committed + slot), length):
            marks += (tokens == tl.load(known + position)).to(tl.int32)
        scores = _penalise(scores, marks, settings, slot, length)
    return scores


@triton.jit
def _noise(
    chunk: tl.tensor, is_drawn: tl.tensor, seed: tl.tensor, context: tl.tensor
) -> "tuple[tl.tensor, ...]":
    """Token i takes word i % 4 of Philox at i // 4."""
    a = tl.zeros((CHUNK // 4,), tl.float32)
    b, c, d = a, a, a
    if is_drawn:
        words = philox(seed, chunk * (CHUNK // 4) + tl.arange(0, CHUNK // 4), context)
        a, b, c, d = gumbel(words[0]), gumbel(words[1]), gumbel(words[2]), gumbel(words[3])
    return a, b, c, d


@triton.jit
def _winner(
    scores: tl.tensor, chunk: tl.tensor, temperature: tl.tensor, noise: "tuple[tl.tensor, ...]"
) -> tl.tensor:
    """The highest rank in a chunk after noise."""
    if temperature > 0:
        even, odd = tl.split(scores.reshape(CHUNK // 4, 2, 2))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        even = tl.join(fma(temperature, noise[0], a), fma(temperature, noise[2], c))
        odd = tl.join(fma(temperature, noise[1], b), fma(temperature, noise[3], d))
        scores = tl.join(even, odd).reshape(CHUNK)
    best = tl.max(scores)
    return rank(best, chunk * CHUNK + tl.min(tl.where(scores == best, tl.arange(0, CHUNK), CHUNK)))


@triton.jit
def _mass(scores: tl.tensor, peak: tl.tensor, coldness: tl.tensor) -> tl.tensor:
    return tl.sum(weight(scores, tl.maximum(peak, LOWEST_SCORE), coldness))


@triton.jit(do_not_specialize=["max_length", "drawable"])
def _scan(
    logits: tl.tensor,
    settings: "Settings[tl.tensor]",
    history: "History[tl.tensor]",
    rows: "Rows[tl.tensor]",
    summary: "Summary[tl.tensor]",
    stage: "Stage[tl.tensor]",
    stride: tl.tensor,
    max_length: tl.tensor,
    drawable: tl.tensor,
    VOCABULARY: tl.constexpr,
    PLAIN: tl.constexpr,
) -> None:
    admit_next()
    chunk = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    slot, is_real = slot_of(rows, row)
    length = tl.load(rows.position + row) + 1
    shaped = length >= tl.load(settings.prompt_length + slot)
    if not PLAIN:
        shaped = shaped | (tl.load(settings.processed + slot) == PROMPT_TOO)
    staged = tl.load(settings.staged + slot) != 0
    logprobs = tl.load(settings.logprobs + slot)
    temperature = tl.load(settings.temperature + slot)
    seed = tl.load(settings.seed + slot)
    known = history.tokens + slot * max_length
    is_drawn = shaped & (temperature > 0)
    if PLAIN:
        noise = _noise(chunk, is_drawn, seed, context_at(history, known, slot, length))
    if is_real | (chunk == 0):  # without a branch, the assembler would wait before the noise
        wait()
    if is_real:
        at = row * tl.num_programs(0) + chunk
        # A thread takes runs of four, as Philox gives them, so no value changes threads.
        tokens = tl.max_contiguous(chunk * CHUNK + tl.arange(0, CHUNK), 4)
        raw = tl.load(logits + row * stride + tokens, tokens < VOCABULARY, MASKED).to(tl.float32)
        peak = tl.max(tl.where(raw < INFINITY, raw, INFINITY))
        tl.store(summary.raw_peak + at, peak)
        if logprobs >= 0:
            tl.store(summary.raw_mass + at, _mass(raw, peak, 1.0))
        if shaped:
            scores = raw
            if (peak == INFINITY) | (chunk >= drawable // CHUNK):
                scores = tl.where((raw < INFINITY) & (tokens < drawable), raw, MASKED)
            if not PLAIN:
                scores = _adjust(scores, tokens, settings, history, rows, known, row, VOCABULARY)
            if not PLAIN and staged:
                tl.store(stage.scores + at * CHUNK + tl.arange(0, CHUNK), scores)
                peaks = tl.max(scores.reshape(CHUNK // GROUP, GROUP), 1)
                groups = at * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)
                tl.store(stage.group_peaks + groups, peaks)
            else:
                if not PLAIN:
                    noise = _noise(chunk, is_drawn, seed, context_at(history, known, slot, length))
                tl.store(summary.winner + at, _winner(scores, chunk, temperature, noise))


@triton.jit(do_not_specialize=["max_length"])
def _draw_staged(
    settings: "Settings[tl.tensor]",
    history: "History[tl.tensor]",
    rows: "Rows[tl.tensor]",
    summary: "Summary[tl.tensor]",
    stage: "Stage[tl.tensor]",
    max_length: tl.tensor,
) -> None:
    begin()
    chunk = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    slot = staged_slot(settings, rows, row)
    if slot != NO_SLOT:
        at = row * tl.num_programs(0) + chunk
        cut = tl.load(stage.cut + row)
        processed = tl.load(settings.processed + slot) != 0
        temperature = tl.load(settings.temperature + slot)
        seed = tl.load(settings.seed + slot)
        length = tl.load(rows.position + row) + 1
        context = context_at(history, history.tokens + slot * max_length, slot, length)
        winner = rank(tl.cast(MASKED, tl.float32), 0)
        if processed | (chunk_peak(stage, at) >= score_of(cut)):
            source = stage.scores + at * CHUNK + tl.arange(0, CHUNK)
            scores = tl.load(source)
            kept = rank(scores, chunk * CHUNK + tl.arange(0, CHUNK)) >= cut
            scores = tl.where(kept, scores, MASKED)
            if processed:
                tl.store(source, scores)
                peak = tl.max(scores)
                coldness = tl.div_rn(1.0, temperature)
                tl.store(summary.kept_peak + at, peak)
                tl.store(summary.kept_mass + at, _mass(scores, peak, coldness))
            winner = _winner(
                scores, chunk, temperature, _noise(chunk, temperature > 0, seed, context)
            )
        tl.store(summary.winner + at, winner)


@triton.jit
def _report(
    scores: tl.tensor,
    peaks: tl.tensor,
    masses: tl.tensor,
    coldness: tl.tensor,
    token: tl.tensor,
    top: tl.tensor,
    named: tl.tensor,
    named_count: tl.tensor,
    tokens: tl.tensor,
    logprobs: tl.tensor,
    VOCABULARY: tl.constexpr,
) -> tl.tensor:
    """Store the named or the `top` likeliest from column 1 on; return the logprob of `token`."""
    peak = tl.max(peaks)
    total = tl.sum((masses.to(tl.float32) * exp((peaks - peak) * coldness)).to(tl.int64))
    log_mass = log(total.to(tl.float32) * (1 / MASS_ONE))
    if named_count > 0:
        columns = tl.arange(0, named.shape[0])
        wanted = columns < named_count
        names = tl.load(named, wanted, 0)
        values = logprob(tl.load(scores + names).to(tl.float32), peak, coldness, log_mass)
        tl.store(tokens + 1 + columns, names, wanted)
        tl.store(logprobs + 1 + columns, values, wanted)
    # Each chunk bids its best token not yet reported. Only the winning chunk is read again.
    chunks = tl.arange(0, peaks.shape[0])
    bids = rank(peaks, chunks * CHUNK)
    last = tl.cast(HIGHEST_RANK, tl.int64)
    for column in range(1, 1 + top):
        chunk = token_of(tl.max(bids)) // CHUNK
        ids = chunk * CHUNK + tl.arange(0, CHUNK)
        keys = rank(tl.load(scores + ids, ids < VOCABULARY, MASKED).to(tl.float32), ids)
        spent = rank(tl.cast(MASKED, tl.float32), chunk * CHUNK)
        last = tl.max(tl.where(keys < last, keys, spent))
        bids = tl.where(chunks == chunk, tl.max(tl.where(keys < last, keys, spent)), bids)
        tl.store(tokens + column, tl.where(score_of(last) > MASKED, token_of(last), NO_TOKEN))
        tl.store(logprobs + column, logprob(score_of(last), peak, coldness, log_mass))
    return logprob(tl.load(scores + token).to(tl.float32), peak, coldness, log_mass)


@triton.jit
def _place(logits: tl.tensor, given: tl.tensor, VOCABULARY: tl.constexpr) -> tl.tensor:
    own = rank(tl.load(logits + given).to(tl.float32), given)
    ahead = tl.zeros((CHUNK,), tl.int32)
    for start in range(0, VOCABULARY, CHUNK):
        ids = start + tl.arange(0, CHUNK)
        keys = rank(tl.load(logits + ids, ids < VOCABULARY, MASKED).to(tl.float32), ids)
        ahead += (keys > own).to(tl.int32)
    return 1 + tl.sum(ahead)


@triton.jit(do_not_specialize=["max_length"])
def _finish(
    logits: tl.tensor,
    settings: "Settings[tl.tensor]",
    history: "History[tl.tensor]",
    rows: "Rows[tl.tensor]",
    summary: "Summary[tl.tensor]",
    stage: "Stage[tl.tensor]",
    out: "Readings[tl.tensor]",
    stride: tl.tensor,
    out_stride: tl.tensor,
    max_length: tl.tensor,
    VOCABULARY: tl.constexpr,
    CHUNKS: tl.constexpr,
    LANES: tl.constexpr,
    NAMED: tl.constexpr,
) -> None:
    if tl.program_id(1) == 1:
        commit(settings, history, rows, max_length, VOCABULARY)
        return
    admit_next()
    row = tl.program_id(0).to(tl.int64)
    slot, is_real = slot_of(rows, row)
    length = tl.load(rows.position + row) + 1
    draws = length >= tl.load(settings.prompt_length + slot)
    mode = tl.load(settings.processed + slot)
    top = tl.load(settings.logprobs + slot)
    wait()
    if is_real:
        at = row * CHUNKS + tl.arange(0, LANES)
        real = tl.arange(0, LANES) < CHUNKS
        shaped = draws | (mode == PROMPT_TOO)
        processed = shaped & (mode != 0)
        peaks = tl.load(summary.raw_peak + at, real, MASKED)
        winner = tl.max(tl.load(summary.winner + at, real, LOWEST_RANK))
        token = tl.load(history.tokens + slot * max_length + length, ~draws, token_of(winner))
        token = tl.where(~shaped | (score_of(winner) > MASKED), token, NOTHING_ALLOWED)
        token = tl.where(tl.abs(tl.max(peaks)) < INFINITY, token, BAD_LOGITS)
        tokens = out.tokens + row * out_stride
        logprobs = out.logprobs + row * out_stride
        tl.store(tokens, token)
        tl.store(history.last_draw + slot, tl.maximum(token, 0), draws)
        place = tl.cast(0, tl.int32)
        if (token >= 0) & (top >= 0):
            raw = logits + row * stride
            masses = tl.load(summary.raw_mass + at, real, 0)
            placing = tl.load(settings.placing + slot) != 0
            named = history.named + slot * NAMED + tl.arange(0, NAMED)
            names = tl.where(draws & (tl.load(settings.naming + slot) != 0), top, 0)
            tops = top - names
            raw_names = tl.where(processed, 0, names)
            raw_tops = tl.where(processed, 0, tops)
            chosen = _report(
                raw, peaks, masses, 1.0, token, raw_tops, named, raw_names, tokens, logprobs,
                VOCABULARY,
            )  # fmt: skip
            tl.store(out.raw + row * out_stride, chosen)
            if processed:
                kept = stage.scores + row * CHUNKS * CHUNK
                peaks = tl.load(summary.kept_peak + at, real, MASKED)
                masses = tl.load(summary.kept_mass + at, real, 0)
                cold = tl.div_rn(1.0, tl.load(settings.temperature + slot))
                chosen = _report(
                    kept, peaks, masses, cold, token, tops, named, names, tokens, logprobs,
                    VOCABULARY,
                )  # fmt: skip
            tl.store(logprobs, chosen)
            if placing & ~draws:
                place = _place(raw, token, VOCABULARY)
        tl.store(out.place + row * out_stride, place)


def read(
    logits: Tensor,
    settings: Settings[Tensor],
    history: History[Tensor],
    rows: Rows[Tensor],
    out: Readings[Tensor],
    drawable: int,
    plain: bool,
) -> None:
    count, vocabulary = logits.shape
    max_length = history.tokens.shape[1]
    summary = new_summary(logits)
    stage = new_stage(logits[:1] if plain else logits)
    chunks = summary.winner.shape[1]
    stride = logits.stride(0)
    state = (settings, history, rows)
    if not plain:
        commit[(count,)](*state, max_length, vocabulary, **options())
    _scan[chunks, count](
        *(logits, *state, summary, stage, stride, max_length, drawable, vocabulary, plain),
        # Capping the registers lets more programs share an SM.
        **options(num_warps=8, maxnreg=80 if plain else 64),
    )
    if not plain:
        groups = stage.group_peaks.shape[1]
        lanes = triton.next_power_of_2(groups)
        truncation.bound[(count,)](*state, stage, max_length, groups, lanes, **options(num_warps=4))
        truncation.weigh[chunks, count](settings, rows, stage, **options(num_warps=8))
        truncation.sift[chunks, count](settings, rows, stage, **options(num_warps=4))
        width = stage.candidates.shape[1]
        truncation.cut[(count,)](settings, rows, stage, width, COLUMNS=512, **options(num_warps=8))
        _draw_staged[chunks, count](*state, summary, stage, max_length, **options(num_warps=4))
    _finish[count, 2 if plain else 1](
        *(logits, *state, summary, stage, out, stride, out.tokens.stride(0), max_length),
        *(vocabulary, chunks, triton.next_power_of_2(chunks), history.named.shape[1]),
        **options(),
    )
