"""Continuous batching: first come, first served, within a budget of tokens for each step.

Every step that is scheduled must be launched, and steps run on the device in that order. So a
block can be published as soon as its last position is scheduled, and reused as soon as it is
released: whoever comes next is behind the earlier work in the same queue.
"""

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
        self._max_tokens = max_tokens
        self._slots = list(reversed(range(max_sequences)))

    def add(self, sequence: Sequence) -> None:
        assert blocks_for(sequence.limit) <= self.pool.size, "it could never finish"
        self.waiting[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._evict(sequence)
        else:
            self.waiting.pop(sequence, None)

    def schedule(self) -> Step:
        spans, admitted, budget, preemptions = [], {}, self._max_tokens, self.preemptions
        for sequence in list(self.running):
            count = min(sequence.target - sequence.computed, budget)
            if count and sequence.slot is not None and self._make_room(sequence):
                spans.append(self._advance(sequence, count))
                budget -= count
        # A step that had to preempt has no room to spare, and its victim may still await a draw.
        while budget and self.waiting and self._slots and self.preemptions == preemptions:
            sequence = next(iter(self.waiting))
            if not self._admit(sequence):
                break
            admitted[sequence] = sequence.computed
            if count := min(sequence.target - sequence.computed, budget):
                spans.append(self._advance(sequence, count))
                budget -= count
        return Step(spans, admitted)

    def _admit(self, sequence: Sequence) -> bool:
        """Start a sequence if all its known tokens fit. A hit stops short of the next reading."""
        reusable = min(sequence.read_from, sequence.target) // BLOCK
        extend_keys(sequence.keys, sequence.tokens, sequence.salt, reusable)
        hits = self.pool.find(sequence.keys[:reusable])
        missing = blocks_for(sequence.target) - len(hits)
        if missing > self.pool.free_after_sharing(hits):
            return False
        self.pool.share(hits)
        sequence.blocks.extend([*hits, *(self.pool.take() for _ in range(missing))])
        sequence.computed, sequence.published = len(hits) * BLOCK, len(hits)
        sequence.slot = self._slots.pop()
        del self.waiting[sequence]
        self.running[sequence] = None
        return True

    def _make_room(self, sequence: Sequence) -> bool:
        """Find blocks by preempting the youngest. False if that turns out to be this sequence."""
        while len(sequence.blocks) * BLOCK < sequence.target:
            if self.pool.free:
                sequence.blocks.append(self.pool.take())
                continue
            victim = next(reversed(self.running))
            self._evict(victim)
            self.waiting[victim] = None
            self.waiting.move_to_end(victim, last=False)
            self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _advance(self, sequence: Sequence, count: int) -> Span:
        start, stop = sequence.computed, sequence.computed + count
        span = Span(sequence, start, min(sequence.read_from, stop), stop)
        sequence.computed, sequence.read_from = stop, max(sequence.read_from, stop)
        if span.read_from < stop == sequence.length:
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
        del self.running[sequence], sequence.blocks[:]
        sequence.slot, sequence.computed, sequence.published = None, 0, 0
