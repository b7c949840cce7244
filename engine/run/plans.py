"""What a runner is told to do, as plain data that can be sent to another rank."""

from array import array
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np

from ...kernels.ops import BLOCK, NO_ADAPTER, PENDING, Ints, Layout, Spans, StateSpans
from ...sampler.params import Sampling
from ..adapters.adapter import Pair
from ..schedule.sequence import Sequence, Span, Step
from .feeds import Fed
from .rounds import Rounds


@dataclass(frozen=True)
class AdmitSlot:
    """Set up a slot for a sequence."""

    slot: int
    sampling: Sampling
    tokens: list[int]
    prompt_length: int
    adapter: int = NO_ADAPTER  # its slot in the bank


@dataclass(frozen=True)
class WriteAdapter:
    """Put an adapter in a slot of the bank."""

    slot: int
    pairs: Mapping[str, Pair]


@dataclass(frozen=True)
class Compute:
    """Run the trunk, after clearing some blocks, copying some, and deciding some beams' rounds."""

    clears: Ints
    copies: Ints  # [2, _] sources and targets, which have no block in common
    spans: Spans
    rounds: tuple[Rounds, ...] = ()
    fed: Fed | None = None  # never in a plan for another rank


@dataclass(frozen=True)
class Read:
    """Run the head on rows of the last `Compute`."""

    read_from: Ints  # [spans] the first position to read
    settled: Ints  # [spans] how many tokens will never be taken back
    masks: dict[int, Ints]  # by a row's place among those that are read


Plan = AdmitSlot | WriteAdapter | Compute | Read


def admit_slot(sequence: Sequence, sampling: Sampling, adapter: int) -> AdmitSlot:
    slot = sequence.progress.slot
    assert slot is not None
    return AdmitSlot(slot, sampling, list(sequence.tokens), sequence.prompt_length, adapter)


def compute(
    step: Step, layout: Layout, rounds: Iterable[Rounds] = (), fed: Fed | None = None
) -> Compute:
    """This runs on every step, so a span that only takes its last draw makes few calls."""
    columns = layout.columns
    runs = list[int | None]()  # each span's slot, start and stop
    tokens = array("i")
    blocks = array("i")
    for sequence, start, _, stop in step.spans:
        progress = sequence.progress
        runs += progress.slot, start, stop
        known = len(sequence.tokens)
        if start < known:
            tokens.extend(sequence.tokens[start:stop])
        if stop > known:
            if sequence.tentative:
                tokens.extend(sequence.tentative[max(start - known, 0) : stop - known])
            else:
                tokens.append(PENDING)
        blocks += progress.blocks[: -(-stop // BLOCK) * columns]
    slots, starts, stops = np.array(runs, np.int32).reshape(-1, 3).T.copy()
    states = _states(step, layout.state_blocks) if layout.state_blocks else None
    spans = Spans(slots, starts, stops - starts, _ints(tokens), _ints(blocks), states)
    return Compute(_ints(step.clears), _copies(step), spans, tuple(rounds), fed)


def read(spans: list[Span], masks: Mapping[Sequence, list[Ints]]) -> Read:
    """A sequence's masks start at its first draw."""
    placed: dict[int, Ints] = {}
    end = 0
    for sequence, _, read_from, stop in spans if masks else ():
        end += stop - read_from
        if sequence in masks:
            first = end - (stop - len(sequence.tokens) + 1)
            placed.update(zip(range(first, end), masks[sequence], strict=False))
    settled = np.array([len(span.sequence.tokens) for span in spans], np.int32)
    return Read(np.array([span.read_from for span in spans], np.int32), settled, placed)


def _copies(step: Step) -> Ints:
    """They are made at once, so a copy of a copy is one of the original."""
    sources: dict[int, int] = {}
    for source, target in step.copies:
        sources[target] = sources.get(source, source)
    return np.array([list(sources.values()), list(sources)], np.int32)


def _states(step: Step, blocks: int) -> StateSpans:
    sources, marks, stops, targets = map(_ints, step.states)
    return StateSpans(sources.reshape(-1, blocks), marks, stops, targets.reshape(-1, blocks))


def _ints(values: "array[int]") -> Ints:
    return np.array(values, np.int32)
