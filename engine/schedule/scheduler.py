"""Continuous batching: first come, first served, within a budget of tokens for each step.

Every step that is scheduled must be launched, and steps run on the device in that order. So a
block can be published as soon as its last position is scheduled, and reused as soon as it is
released: whoever comes next is behind the earlier work in the same queue.

A paused sequence keeps its slot and blocks only while nobody else needs them. So sequences that
wait for one another cannot deadlock, however little room there is.
"""

from array import array
from collections import OrderedDict

from ...kernels.ops import BLOCK
from .blocks import BlockPool, blocks_for, extend_keys
from .sequence import Sequence, Span, Step


class Scheduler:
    def __init__(self, blocks: int, max_sequences: int, max_tokens: int) -> None:
        self.pool = BlockPool(blocks)
        self.running: dict[Sequence, None] = {}  # oldest first
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.preemptions = 0
        self._paused: dict[Sequence, None] = {}  # of the running
        self._max_tokens = max_tokens
        self._slots = list(reversed(range(max_sequences)))

    def add(self, sequence: Sequence) -> None:
        assert blocks_for(sequence.limit) <= self.pool.size, "it could never finish"
        self.waiting[sequence] = None

    def update(self, sequence: Sequence) -> None:
        """Take note that a sequence is paused or resumed, or is new to a request under way."""
        if sequence not in self.running:
            self.waiting.pop(sequence, None)
            if not sequence.paused:
                self._requeue(sequence)
        elif sequence.paused:
            self._paused[sequence] = None
        else:
            self._paused.pop(sequence, None)

    def set_paused(self, sequence: Sequence, paused: bool) -> None:
        sequence.paused = paused
        self.update(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._evict(sequence)
        else:
            self.waiting.pop(sequence, None)

    def schedule(self) -> Step:
        step = Step()
        budget = self._max_tokens
        preemptions = self.preemptions
        for sequence in list(self.running):
            target = sequence.target
            count = min(target - sequence.computed, budget)
            if count and sequence.slot is not None and self._make_room(sequence, target):
                step.spans.append(self._advance(sequence, count))
                budget -= count
        # A step that had to preempt has no room to spare, and its victim may still await a draw.
        while budget and self.waiting and self.preemptions == preemptions:
            sequence = next(iter(self.waiting))
            if self._slots and self._admit(sequence, step):
                if count := min(sequence.target - sequence.computed, budget):
                    step.spans.append(self._advance(sequence, count))
                    budget -= count
            elif self._paused:
                self._evict(next(reversed(self._paused)))
            else:
                break
        return step

    def _admit(self, sequence: Sequence, step: Step) -> bool:
        """Start a sequence if all its known tokens fit."""
        source, computed = self._computed_elsewhere(sequence)
        shared = source[: computed // BLOCK]
        missing = blocks_for(sequence.target) - len(shared)
        if missing > self.pool.free_after_sharing(shared):
            return False
        self.pool.share(shared)
        sequence.blocks.extend([*shared, *(self.pool.take() for _ in range(missing))])
        if computed % BLOCK:  # both sequences will write to this block, so each needs its own
            step.copies.append((source[len(shared)], sequence.blocks[len(shared)]))
        step.admitted[sequence] = sequence.computed = computed
        sequence.published = len(shared)
        sequence.slot = self._slots.pop()
        sequence.origin = None
        del self.waiting[sequence]
        self.running[sequence] = None
        return True

    def _computed_elsewhere(self, sequence: Sequence) -> tuple[list[int], int]:
        """Blocks that hold its first positions, and how many. They stop short of any reading."""
        if sequence.origin is not None and sequence.origin.blocks:
            return sequence.origin.blocks.tolist(), sequence.origin.positions
        reusable = min(sequence.read_from, sequence.target, len(sequence.tokens)) // BLOCK
        extend_keys(sequence.keys, sequence.tokens, sequence.salt, reusable)
        hits = self.pool.find(sequence.keys[:reusable])
        return hits, len(hits) * BLOCK

    def _make_room(self, sequence: Sequence, positions: int) -> bool:
        """Find blocks by preempting the youngest. False if that turns out to be this sequence."""
        while len(sequence.blocks) * BLOCK < positions:
            if self.pool.free:
                sequence.blocks.append(self.pool.take())
                continue
            victim = next(reversed(self._paused or self.running))
            self._evict(victim)
            if not victim.paused:
                self._requeue(victim)
                self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _requeue(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def _advance(self, sequence: Sequence, count: int) -> Span:
        start, stop = sequence.computed, sequence.computed + count
        span = Span(sequence, start, min(sequence.read_from, stop), stop)
        sequence.computed = stop
        sequence.read_from = max(sequence.read_from, stop)
        if span.read_from < stop and stop >= sequence.length:
            sequence.length += 1  # the next span can take this draw straight from the device
        self._publish(sequence)
        return span

    def _publish(self, sequence: Sequence) -> None:
        full = min(sequence.computed, len(sequence.tokens)) // BLOCK
        if full > sequence.published:
            extend_keys(sequence.keys, sequence.tokens, sequence.salt, full)
            for index in range(sequence.published, full):
                self.pool.publish(sequence.blocks[index], sequence.keys[index])
            sequence.published = full

    def _evict(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._publish(sequence)
        self.pool.release(sequence.blocks)
        self._slots.append(sequence.slot)
        self._paused.pop(sequence, None)
        del self.running[sequence], sequence.blocks[:]  # which tells forks that it is gone
        sequence.blocks = array("i")
        sequence.slot = None
        sequence.computed = 0
        sequence.published = 0
