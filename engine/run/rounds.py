"""Decide rounds of beam search on the device, so that their next step need not wait for the host.

The device takes each search's best continuations. One that is not its parent's best goes to a beam
that has none, with a copy of the parent's last page. That is only a guess at what the search will
do, which also minds its endings. So the host is told the *outcome*, and may take the step back.
"""

from collections import defaultdict
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ...kernels.ops import BLOCK, Ints, Ops, uploaded
from ...sampler.sampler import Sampler
from ..schedule.sequence import Round, Step


@dataclass(frozen=True, eq=False)
class Rounds:
    """Some of one width, as plain data. Each array is [rounds, beams]."""

    totals: NDArray[np.float64]
    readings: Ints  # each beam's row in the sampler's last slice
    rows: Ints  # and in the step
    blocks: Ints  # [rounds, beams, columns] of its last token's page


def plan(step: Step, columns: int, sampled: Ints) -> dict[Rounds, list[Round]]:
    """Of the step's rounds, those whose beams were all just `sampled`, and all run ahead in it."""
    if not step.rounds:
        return {}
    ends = accumulate(span.stop - span.start for span in step.spans)
    rows = {
        sequence: end - 1
        for (sequence, start, _, _), end in zip(step.spans, ends, strict=True)
        if start == len(sequence.tokens)
    }
    readings: dict[int | None, int] = {slot: row for row, slot in enumerate(sampled.tolist())}
    by_width = defaultdict(list)
    for each in step.rounds:
        if all(beam in rows and beam.progress.slot in readings for beam in each.beams):
            by_width[len(each.beams)].append(each)
    planned = {}
    for rounds in by_width.values():
        beams = [beam for each in rounds for beam in each.beams]
        pages = ((beam.progress.blocks, (len(beam.tokens) - 1) // BLOCK) for beam in beams)
        blocks = [table[page * columns : (page + 1) * columns] for table, page in pages]
        shape = len(rounds), -1
        arrays = Rounds(
            totals=np.array([each.totals for each in rounds]),
            readings=np.array([readings[beam.progress.slot] for beam in beams]).reshape(shape),
            rows=np.array([rows[beam] for beam in beams]).reshape(shape),
            blocks=np.array(blocks).reshape(*shape, columns),
        )
        planned[arrays] = rounds
    return planned


def decide(rounds: Rounds, ops: Ops, sampler: Sampler, tokens: Tensor, arena: Tensor) -> Tensor:
    """Set the step's `tokens`, and copy the pages. Returns [rounds, beams, (parent, token)]."""
    width = rounds.totals.shape[1]
    columns = rounds.totals.view(np.int64), rounds.readings, rounds.rows, rounds.blocks
    table = uploaded(ops, np.dstack(columns))
    candidates, logprobs = sampler.likeliest(table[..., 1], width)
    picks = _picks(table[..., :1].view(torch.float64) + logprobs)
    parents = picks // width
    chosen = candidates.flatten(1).gather(1, picks).clamp_(min=0)  # there may be too few
    tokens[table[..., 2]] = chosen
    targets = table[..., 3:].int()
    sources = targets.gather(1, parents[..., None].expand_as(targets))
    ops.copy_blocks(arena, sources.flatten(), targets.flatten())
    return torch.stack([parents.int(), chosen], 2)


def _picks(scores: Tensor) -> Tensor:
    """For each beam, an index into its round's [parents, ranks], whose rows do not rise.

    A parent's best continuation stays in its place, so no page is both copied and overwritten.
    """
    width = scores.shape[1]
    order = scores.flatten(1).argsort(dim=1, descending=True, stable=True)
    is_out = order.argsort(1) >= width
    places = is_out[:, ::width].int().argsort(dim=1, stable=True)  # the parents, and then the rest
    best = order[:, :width]
    heirs_first = best.gather(1, (best + (best % width > 0) * width**2).argsort(1))
    return torch.empty_like(best).scatter_(1, places, heirs_first)
