"""Run steps on the device: `launch` and `read` queue one, and `collect` waits for its readings.

`launch` queues the *trunk*, which computes every span's hidden states. `read` queues the *head*,
which projects and samples the positions to be read, in slices, since a long prompt times the
vocabulary is gigabytes. Between the two, the host has the trunk's time to work out masks.
"""

from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from ...kernels.ops import PENDING, SCRATCH_BLOCK, BatchFormat, Ints, Matrix, Spans
from ...sampler.params import Sampling
from ...sampler.reading import Reading
from ...sampler.sampler import Fetched, Sampler, Vocabulary
from ..schedule.blocks import blocks_for
from ..schedule.padding import Ladder
from ..schedule.sequence import Sequence, Span, Step
from .decoder import Decoder
from .graphs import Graphs

_SLICE = {"cuda": 256, "cpu": 64}  # rows of logits at a time


@dataclass(frozen=True)
class Capacity:
    sequences: int
    tokens: int  # in a step
    length: int  # of a sequence


@dataclass(frozen=True)
class Trunk:
    spans: list[Span]
    slots: Ints  # [spans]
    counts: Ints  # [spans]
    positions: Ints  # [rows]


@dataclass(frozen=True)
class Launched:
    spans: list[Span]
    slices: list[Fetched]
    done: torch.cuda.Event | None

    def collect(self) -> list[tuple[Span, list[Reading]]]:
        """Each span that reads any position, with its readings."""
        if self.done is not None:
            self.done.synchronize()
        readings = [reading for fetched in self.slices for reading in fetched.readings()]
        collected, start = [], 0
        for span in self.spans:
            if count := span.stop - span.read_from:
                collected.append((span, readings[start : start + count]))
                start += count
        return collected


def matrix_uses(decoder: Decoder, ladder: Ladder) -> list[tuple[list[Matrix], list[int]]]:
    """The weights of each kind, and the padded sizes that they meet."""
    kinds = defaultdict(list)
    for matrix in decoder.layer_matrices():
        kinds[matrix.kind].append(matrix)
    head = [decoder.head], ladder.up_to(_SLICE[decoder.ops.device.type])
    return [*((matrices, ladder.sizes) for matrices in kinds.values()), head]


class Runner:
    def __init__(
        self, decoder: Decoder, vocabulary: Vocabulary, capacity: Capacity, ladder: Ladder | None
    ) -> None:
        """Without a ladder, steps are not padded. There is no cache until `allocate`."""
        self.decoder, self._ops, self._ladder = decoder, decoder.ops, ladder
        ops, self.capacity = decoder.ops, capacity
        self.overlaps = ops.device.type == "cuda"  # `launch` returns before the work is done
        self.graphs = Graphs()
        self._max_tokens = self._pad(capacity.tokens)
        self._max_rows = min(_SLICE[ops.device.type], self._max_tokens)
        self.sampler = Sampler(ops, vocabulary, capacity.sequences, capacity.length, self._max_rows)
        self._format = BatchFormat(ops.tiling, capacity.sequences, capacity.length)
        self._batch = ops.zeros((self._format.capacity(self._max_tokens),), torch.int32)
        widths = decoder.spec.width, decoder.layers[-1].attention_out.inputs
        self._hidden = [ops.new_rows(self._max_tokens, width) for width in widths]
        self._rows = ops.zeros((self._max_rows,), torch.int32)
        self.allocate(blocks=0)

    def activate(self) -> None:
        """Call this on any other thread before it launches steps."""
        self._ops.activate()

    def allocate(self, blocks: int) -> None:
        layers = len(self.decoder.layers)
        self._cache = self._ops.new_cache(layers, SCRATCH_BLOCK + 1 + blocks)
        self._caches = [self._cache.layer(index) for index in range(layers)]

    def warm_up(self) -> None:
        """Run a step of pure padding, which compiles the kernels. On a GPU it is the largest."""
        size = self._max_tokens if self.overlaps else 1
        self._upload(self._format.pack(_gather([]), size).data, self._batch)
        self._ops.copy_block(self._cache, SCRATCH_BLOCK, SCRATCH_BLOCK)
        self._trunk(size, has_whole=True)
        nothing = np.zeros(0, np.int32)
        self.sampler.load(nothing, nothing, nothing)
        self._head(min(size, self._max_rows), plain=False)

    def graph_calls(self) -> list[tuple[Hashable, Callable[[], None]]]:
        """Every call that a padded step can make, largest first."""
        assert self._ladder is not None
        trunks = [
            self._trunk_call(size, has_whole)
            for size in reversed(self._ladder.sizes)
            for has_whole in (True, False)
            if has_whole or self._format.can_lack_whole(size)
        ]
        sizes = reversed(self._ladder.up_to(self._max_rows))
        return trunks + [self._head_call(size, plain) for size in sizes for plain in (False, True)]

    def admit(self, sequence: Sequence, sampling: Sampling) -> None:
        """Set up the slot that the scheduler has just given to a sequence."""
        assert sequence.slot is not None
        self.sampler.admit(sequence.slot, sampling, sequence.tokens, sequence.prompt_length)

    def launch(self, step: Step) -> Trunk:
        for source, target in step.copies:
            self._ops.copy_block(self._cache, source, target)
        gathered = _gather(step.spans)
        packed = self._format.pack(gathered, self._pad(len(gathered.tokens)))
        self._upload(packed.data, self._batch)
        has_whole = packed.has_whole or not self._format.can_lack_whole(packed.size)
        self.graphs.run(*self._trunk_call(packed.size, has_whole))
        return Trunk(step.spans, gathered.slots, gathered.counts, packed.positions)

    def read(self, trunk: Trunk, masks: Mapping[Sequence, list[Ints]]) -> Launched:
        """Call this before the next `launch`. A sequence's masks start at its first draw."""
        spans, counts, positions = trunk.spans, trunk.counts, trunk.positions
        slots = trunk.slots.repeat(counts)
        settled = np.array([len(span.sequence.tokens) for span in spans]).repeat(counts)
        rows = np.flatnonzero(positions >= np.array([s.read_from for s in spans]).repeat(counts))
        masked, slices = _by_reading(spans, masks) if masks else {}, []
        for start in range(0, len(rows), self._max_rows):
            part = rows[start : start + self._max_rows]
            own = {at - start: mask for at, mask in masked.items() if 0 <= at - start < len(part)}
            self._upload(part.astype(np.int32), self._rows)
            plain = self.sampler.load(slots[part], positions[part], settled[part], own)
            self.graphs.run(*self._head_call(self._pad(len(part)), plain))
            slices.append(self.sampler.fetch(slots[part]))
        done = torch.cuda.current_stream().record_event() if self.overlaps else None
        return Launched(spans, slices, done)

    def _trunk_call(self, size: int, has_whole: bool) -> tuple[Hashable, Callable[[], None]]:
        return ("trunk", size, has_whole), partial(self._trunk, size, has_whole)

    def _head_call(self, size: int, plain: bool) -> tuple[Hashable, Callable[[], None]]:
        return ("head", size, plain), partial(self._head, size, plain)

    def _trunk(self, size: int, has_whole: bool) -> None:
        batch = self._format.view(self._batch, size, has_whole)
        tokens = self._ops.exchange_tokens(self.sampler.history, batch)
        results = self.decoder.trunk(tokens, batch, self._caches)
        for hidden, result in zip(self._hidden, results, strict=True):
            hidden[:size].copy_(result)

    def _head(self, size: int, plain: bool) -> None:
        taken = [self._ops.take_rows(hidden, self._rows[:size]) for hidden in self._hidden]
        self.sampler.run(self.decoder.logits(*taken), plain)

    def _pad(self, rows: int) -> int:
        return self._ladder.pad(rows) if self._ladder else rows

    def _upload(self, source: Ints, target: torch.Tensor) -> None:
        self._ops.upload(torch.from_numpy(source), target[: len(source)])


def _gather(spans: list[Span]) -> Spans:
    slots, starts, counts, tokens, blocks = (array("i") for _ in range(5))
    for sequence, start, _, stop in spans:
        assert sequence.slot is not None
        slots.append(sequence.slot)
        starts.append(start)
        counts.append(stop - start)
        tokens.extend(sequence.tokens[start:stop])
        if stop > len(sequence.tokens):
            tokens.extend(sequence.tentative[: stop - len(sequence.tokens)] or [PENDING])
        blocks.extend(sequence.blocks[: blocks_for(stop)])
    return Spans(
        *(np.array(column, np.int32) for column in (slots, starts, counts, tokens, blocks))
    )


def _by_reading(spans: list[Span], masks: Mapping[Sequence, list[Ints]]) -> dict[int, Ints]:
    """Each mask, by its row's place among those that the step reads."""
    placed: dict[int, Ints] = {}
    end = 0
    for sequence, _, read_from, stop in spans:
        end += stop - read_from
        if sequence in masks:
            first = end - (stop - len(sequence.tokens) + 1)
            placed.update(zip(range(first, end), masks[sequence], strict=False))
    return placed
