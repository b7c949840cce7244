"""Give a step tokens that earlier steps, of any runner on its device, are still drawing.

The device takes them from the very memory in which the host will read them, so both see the same.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ...kernels.ops import PENDING, Ints, Ops, uploaded
from ...sampler.sampler import Fetched, tokens_on
from ..schedule.sequence import Sequence, Span
from .launched import Draw

Feed = Mapping[Sequence, list[Draw]]  # the tokens that follow each one's own


@dataclass(frozen=True)
class Fed:
    slices: list[Fetched]
    moves: Ints  # [2, _] rows of all those slices together, and the step's rows that take them


def announce(feed: Feed) -> None:
    """Make them the sequences' guesses, so that a step can be planned."""
    for sequence, draws in feed.items():
        sequence.guess([PENDING] * len(draws))


def reveal(feed: Feed) -> None:
    """Make their values the guesses. It waits for the steps that draw them, and for no later."""
    for sequence, draws in feed.items():
        sequence.guess([draw.token() for draw in draws])


def plan(spans: list[Span], feed: Feed) -> Fed | None:
    offsets: dict[Fetched, int] = {}
    moves = []
    total = 0
    end = 0
    for sequence, start, _, stop in spans:
        end += stop - start
        for position, draw in enumerate(feed.get(sequence, ()), len(sequence.tokens)):
            if start <= position < stop:
                if draw.fetched not in offsets:
                    offsets[draw.fetched] = total
                    total += len(draw.fetched.data)
                moves.append((offsets[draw.fetched] + draw.row, end - (stop - position)))
    return Fed(list(offsets), np.array(moves).T.copy()) if moves else None


def fill(fed: Fed, ops: Ops, tokens: Tensor) -> None:
    sources, targets = uploaded(ops, fed.moves)
    tokens.index_copy_(0, targets, tokens_on(ops.device, fed.slices).index_select(0, sources))
