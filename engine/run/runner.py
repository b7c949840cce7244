"""Run steps on the device: `launch` and `read` queue one, and `collect` waits for its readings.

`launch` queues the *trunk*, which computes every span's hidden states. `read` queues the *head*,
which projects and samples the positions to be read, in slices, since a long prompt times the
vocabulary is gigabytes. Between the two, the host has the trunk's time to work out masks.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import assert_never

import numpy as np
import torch

from ...kernels.ops import NO_ADAPTER, SCRATCH_BLOCK, BatchFormat, Ints, Matrix, Mix, uploaded
from ...sampler.params import Sampling
from ...sampler.sampler import Fetched, Sampler, Vocabulary
from ..adapters.bank import Bank
from ..model.model import Model
from ..schedule.cache import CacheManager, blocks_in
from ..schedule.padding import Ladder
from ..schedule.scheduler import Scheduler
from ..schedule.sequence import Sequence, Step
from . import feeds, plans, rounds
from .graphs import Graphs
from .launched import Launched, Trunk
from .routing import RoutedExperts

Call = tuple[Hashable, Callable[[], None]]  # a graph's key, and what it runs

_SLICE = {"cuda": 256, "cpu": 64}  # rows of logits at a time


@dataclass(frozen=True)
class Capacity:
    sequences: int
    tokens: int  # in a step
    length: int  # of a sequence


def matrix_uses(model: Model, ladder: Ladder) -> list[tuple[list[Matrix], list[int]]]:
    """The weights of each kind, and the padded sizes that they meet."""
    kinds = defaultdict(list)
    for matrix in model.matrices:
        kinds[matrix.kind].append(matrix)
    head = [model.head], ladder.up_to(_SLICE[model.ops.device.type])
    return [*((matrices, ladder.sizes) for matrices in kinds.values()), head]


class Runner:
    def __init__(
        self,
        model: Model,
        vocabulary: Vocabulary,
        capacity: Capacity,
        ladder: Ladder | None,
        bank: Bank | None = None,
    ) -> None:
        """Without a ladder, steps are not padded. There is no cache until `allocate`."""
        self.model = model
        self.bank = bank
        self._adapters = np.full(capacity.sequences, NO_ADAPTER, np.int32)  # of each slot
        self._admitted: dict[int, plans.AdmitSlot] = {}  # by slot, until the next plan needs them
        self._sampled = np.zeros(0, np.int32)  # the slots of the sampler's last slice
        self._ops = model.ops
        self._ladder = ladder
        ops = model.ops
        self.capacity = capacity
        self._on_gpu = ops.device.type == "cuda"
        self.overlaps = self._on_gpu  # a step should be launched before the last is collected
        self.takes_feeds = True
        self.graphs = Graphs()
        self._max_tokens = self._pad(capacity.tokens)
        self._max_rows = min(_SLICE[ops.device.type], self._max_tokens)
        self.sampler = Sampler(ops, vocabulary, capacity.sequences, capacity.length, self._max_rows)
        self.layout = ops.lay_out(model.cache_specs)
        self._format = BatchFormat(self.layout, ops.tiling, capacity.sequences, capacity.length)
        self._batch = ops.zeros((self._format.capacity(self._max_tokens),), torch.int32)
        self._hidden = [ops.new_rows(self._max_tokens, width) for width in model.widths]
        self._rows = ops.zeros((self._max_rows,), torch.int32)
        self._routed = model.routers and RoutedExperts(
            ops, model.routers, self._max_tokens, self._max_rows
        )
        self.allocate(pages=0)

    def activate(self) -> None:
        """Call this on any other thread before it launches steps."""
        self._ops.activate()

    def allocate(self, pages: int) -> None:
        """Make a cache of that many pages of 64 tokens. With 0, it has only the scratch block."""
        self.blocks = blocks_in(self.layout, pages, self.capacity.length) if pages else 0
        size = SCRATCH_BLOCK + 1 + self.blocks
        self._arena = self._ops.zeros((size, self.layout.block_bytes), torch.uint8)
        self._caches = self._ops.caches(self.layout, self._arena)

    def new_scheduler(self) -> Scheduler:
        """For our cache, of which it takes nothing to be known."""
        cache = CacheManager(self.layout.groups, self.blocks)
        return Scheduler(cache, self.capacity.sequences, self.capacity.tokens)

    def warm_up(self) -> None:
        """Run a step of pure padding, which compiles the kernels. On a GPU it is the largest."""
        size = self._max_tokens if self._on_gpu else 1
        padding = plans.compute(Step(), self.layout).spans
        self._upload(self._format.pack(padding, size).data, self._batch)
        scratch = uploaded(self._ops, np.array([SCRATCH_BLOCK], np.int32))
        self._ops.copy_blocks(self._arena, scratch, scratch)
        if len(self.layout.groups) > 1:
            self._ops.clear_blocks(self._arena, scratch)
        nothing = np.zeros(0, np.int32)
        self._trunk(size, "any", adapted=self._adapts(nothing, size, always=True))
        self.sampler.load(nothing, nothing, nothing)
        size = min(size, self._max_rows)
        self._head(size, plain=False, adapted=self._adapts(nothing, size, always=True))

    def graph_calls(self) -> list[Call]:
        """Every call that a padded step can make, largest first."""
        assert self._ladder is not None
        kinds = (True, False) if self.bank else (False,)
        trunks = [
            self._trunk_call(size, mix, adapted)
            for size in reversed(self._ladder.sizes)
            for adapted in kinds
            for mix in self._format.mixes(size)
        ]
        return trunks + [
            self._head_call(size, plain, adapted)
            for size in reversed(self._ladder.up_to(self._max_rows))
            for adapted in kinds
            for plain in (False, True)
        ]

    def admit(self, sequence: Sequence, sampling: Sampling, adapter: int = NO_ADAPTER) -> None:
        """Set up the slot that the scheduler has just given to a sequence."""
        self.carry_out(plans.admit_slot(sequence, sampling, adapter))

    def launch(self, step: Step, feed: feeds.Feed | None = None) -> Trunk:
        planned = rounds.plan(step, self.layout.columns, self._sampled)
        fed = feeds.plan(step.spans, feed) if feed else None
        self.carry_out(plans.compute(step, self.layout, planned, fed))
        outcomes, done = self._outcomes
        decided = list(zip(planned.values(), outcomes, strict=True))
        return Trunk(step.spans, decided, partial(self._wait, done))

    def read(self, trunk: Trunk, masks: Mapping[Sequence, list[Ints]]) -> Launched:
        """Call this before the next `launch`."""
        slices = self.carry_out(plans.read(trunk.spans, masks))
        return Launched(trunk.spans, slices, partial(self._wait, self._mark()))

    def carry_out(self, plan: plans.Plan) -> list[Fetched]:
        match plan:
            case plans.Read():
                self._set_up_slots()
                return self._read(plan)
            case plans.Compute():
                self._compute(plan)
                self._set_up_slots()
            case plans.AdmitSlot():
                self._adapters[plan.slot] = plan.adapter
                self._admitted[plan.slot] = plan
            case plans.WriteAdapter():
                assert self.bank is not None
                self.bank.write(plan.slot, plan.pairs)
            case _:
                assert_never(plan)
        return []

    def close(self) -> None:
        """End whatever would outlive the runner."""

    def _mark(self) -> torch.cuda.Event | None:
        return torch.cuda.current_stream().record_event() if self._on_gpu else None

    def _wait(self, done: torch.cuda.Event | None) -> None:
        if done is not None:
            done.synchronize()

    def _compute(self, plan: plans.Compute) -> None:
        if plan.clears.size:
            self._ops.clear_blocks(self._arena, uploaded(self._ops, plan.clears))
        if plan.copies.size:
            self._ops.copy_blocks(self._arena, *uploaded(self._ops, plan.copies))
        packed = self._format.pack(plan.spans, self._pad(len(plan.spans.tokens)))
        self._upload(packed.data, self._batch)
        if plan.fed:
            feeds.fill(plan.fed, self._ops, self._format.tokens(self._batch, packed.size))
        self._outcomes = self._decide(plan.rounds, packed.size)
        adapted = self._adapts(plan.spans.slots.repeat(plan.spans.counts), packed.size)
        self.graphs.run(*self._trunk_call(packed.size, packed.mix, adapted))
        self._computed = plan.spans, packed.positions

    def _decide(
        self, planned: tuple[rounds.Rounds, ...], size: int
    ) -> tuple[list[Ints], torch.cuda.Event | None]:
        if not planned:
            return [], None
        state = self._ops, self.sampler, self._format.tokens(self._batch, size), self._arena
        outcomes = [rounds.decide(each, *state).to("cpu", non_blocking=True) for each in planned]
        return [each.numpy() for each in outcomes], self._mark()

    def _set_up_slots(self) -> None:
        """Only the head needs them, so the trunk does not wait for their uploads."""
        for slot, plan in self._admitted.items():
            self.sampler.admit(slot, plan.sampling, plan.tokens, plan.prompt_length)
            if self._routed:
                self._routed.admit(slot, plan.sampling.return_routed_experts)
        self._admitted.clear()

    def _read(self, plan: plans.Read) -> list[Fetched]:
        spans, positions = self._computed
        slices = []
        slots = spans.slots.repeat(spans.counts)
        settled = plan.settled.repeat(spans.counts)
        rows = np.flatnonzero(positions >= plan.read_from.repeat(spans.counts))
        for start in range(0, len(rows), self._max_rows):
            part = rows[start : start + self._max_rows]
            own = {at - start: m for at, m in plan.masks.items() if 0 <= at - start < len(part)}
            self._upload(part.astype(np.int32), self._rows)
            plain = self.sampler.load(slots[part], positions[part], settled[part], own)
            size = self._pad(len(part))
            self.graphs.run(*self._head_call(size, plain, self._adapts(slots[part], size)))
            self._sampled = slots[part]
            fetched = self.sampler.fetch(slots[part])
            if self._routed:
                fetched = self._routed.fetch(fetched, slots[part], self._rows)
            slices.append(fetched)
        return slices

    def _adapts(self, slots: Ints, size: int, always: bool = False) -> bool:
        """Tell the bank each row's adapter. False if the model without adapters will do."""
        if self.bank is None:
            return False
        adapters = self._adapters[slots]
        if adapted := always or bool((adapters != NO_ADAPTER).any()):
            self.bank.group(adapters, size)
        return adapted

    def _model(self, adapted: bool) -> Model:
        return self.bank.model if adapted and self.bank else self.model

    def _trunk_call(self, size: int, mix: Mix, adapted: bool) -> Call:
        return ("trunk", size, mix, adapted), partial(self._trunk, size, mix, adapted)

    def _head_call(self, size: int, plain: bool, adapted: bool) -> Call:
        return ("head", size, plain, adapted), partial(self._head, size, plain, adapted)

    def _trunk(self, size: int, mix: Mix, adapted: bool) -> None:
        batch = self._format.view(self._batch, size, mix)
        tokens = self._ops.exchange_tokens(self.sampler.history, batch)
        routed: list[torch.Tensor] = []
        results = self._model(adapted).trunk(tokens, batch, self._caches, routed)
        if self._routed:
            self._routed.trunk.keep(routed)
        for hidden, result in zip(self._hidden, results, strict=True):
            hidden[:size].copy_(result)

    def _head(self, size: int, plain: bool, adapted: bool) -> None:
        taken = [self._ops.take_rows(hidden, self._rows[:size]) for hidden in self._hidden]
        routed: list[torch.Tensor] = []
        logits = self._model(adapted).logits(taken, routed, self.sampler.slots(size))
        self.sampler.run(logits, plain)
        if self._routed:
            self._routed.head.keep(routed)

    def _pad(self, rows: int) -> int:
        return self._ladder.pad(rows) if self._ladder else rows

    def _upload(self, source: Ints, target: torch.Tensor) -> None:
        self._ops.upload(torch.from_numpy(source), target[: len(source)])
