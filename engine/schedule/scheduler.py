"""Continuous batching: the oldest sequence first, within a budget of tokens for each step.

Every step that is scheduled must be launched, and steps run on the device in that order. So a
block can be published as soon as its last write is scheduled, and reused as soon as it is
released: whoever comes next is behind the earlier work in the same queue.

A paused sequence keeps its slot and blocks only while nobody else needs them. So sequences that
wait for one another cannot deadlock, however little room there is.
"""

from array import array
from collections.abc import Hashable

from ...kernels.ops import BLOCK
from .blocks import BlockPool, blocks_for, extend_keys
from .sequence import Sequence, Span, Step
from .turns import Turns


class Scheduler:
    def __init__(self, blocks: int, max_sequences: int, max_tokens: int) -> None:
        self.pool = BlockPool(blocks)
        self.running: dict[Sequence, None] = {}  # oldest first
        self.waiting = Turns(turn=max(1, max_sequences // 4))
        self.preemptions = 0
        self._paused: dict[Sequence, None] = {}  # of the running
        self._max_tokens = max_tokens
        self._slots = list(reversed(range(max_sequences)))

    def add(self, sequence: Sequence, call: Hashable = None) -> None:
        assert blocks_for(sequence.limit) <= self.pool.size, "it could never finish"
        self.waiting.add(sequence, call)

    def update(self, sequence: Sequence) -> None:
        """Take note that a sequence is paused or resumed, or is new to a request under way."""
        if sequence not in self.running:
            self.waiting.remove(sequence)
            if not sequence.paused:
                self.waiting.put_first(sequence)
        elif sequence.paused:
            self._paused[sequence] = None
        else:
            self._paused.pop(sequence, None)

    def set_paused(self, sequence: Sequence, paused: bool) -> None:
        sequence.pause(paused)
        self.update(sequence)

    def remove(self, sequence: Sequence) -> None:
        if sequence in self.running:
            self._evict(sequence)
        else:
            self.waiting.remove(sequence)

    def schedule(self) -> Step:
        step = Step()
        budget = self._max_tokens
        preemptions = self.preemptions
        for sequence in list(self.running):
            progress = sequence.progress
            target = sequence.target
            count = min(target - progress.computed, budget)
            if not count or progress.slot is None:  # the second: preempted in this very loop
                continue
            if target <= len(progress.blocks) * BLOCK or self._make_room(sequence, target):
                step.spans.append(self._advance(sequence, count))
                budget -= count
        # A step that had to preempt has no room to spare, and its victim may still await a draw.
        while budget and self.waiting and self.preemptions == preemptions:
            sequence = next(iter(self.waiting))
            if self._slots and self._admit(sequence, step):
                if count := min(sequence.target - sequence.progress.computed, budget):
                    step.spans.append(self._advance(sequence, count))
                    budget -= count
            elif self._paused:
                self._evict(next(reversed(self._paused)))
            else:
                break
        return step

    def _admit(self, sequence: Sequence, step: Step) -> bool:
        """Start a sequence if all its known tokens fit."""
        progress = sequence.progress
        source, computed = self._computed_elsewhere(sequence)
        shared = source[: computed // BLOCK]
        missing = blocks_for(sequence.target) - len(shared)
        if missing > self.pool.free_after_sharing(shared):
            return False
        self.pool.share(shared)
        progress.blocks.extend([*shared, *(self.pool.take() for _ in range(missing))])
        if computed % BLOCK:  # both sequences will write to this block, so each needs its own
            step.copies.append((source[len(shared)], progress.blocks[len(shared)]))
        step.admitted.append(sequence)
        if progress.cached is None:
            progress.cached = computed
            step.started.append(sequence)
        progress.computed = computed
        progress.published = len(shared)
        progress.slot = self._slots.pop()
        progress.origin = None
        self.waiting.start(sequence)
        self.running[sequence] = None
        return True

    def _computed_elsewhere(self, sequence: Sequence) -> tuple[list[int], int]:
        """Blocks that hold its first positions, and how many. They stop short of any reading."""
        progress = sequence.progress
        if progress.origin is not None and progress.origin.blocks:
            return progress.origin.blocks.tolist(), progress.origin.positions
        reusable = min(progress.read_from, sequence.target, len(sequence.tokens) - 1) // BLOCK
        extend_keys(progress.keys, sequence.tokens, sequence.salt, reusable)
        hits = self.pool.find(progress.keys[:reusable])
        return hits, len(hits) * BLOCK

    def _make_room(self, sequence: Sequence, positions: int) -> bool:
        """Find blocks by preempting the youngest. False if that turns out to be this sequence."""
        blocks = sequence.progress.blocks
        while len(blocks) * BLOCK < positions:
            if self.pool.free:
                blocks.append(self.pool.take())
                continue
            victim = next(reversed(self._paused or self.running))
            self._evict(victim)
            if not victim.paused:
                self.waiting.put_first(victim)
                self.preemptions += 1
            if victim is sequence:
                return False
        return True

    def _advance(self, sequence: Sequence, count: int) -> Span:
        progress = sequence.progress
        start = progress.computed
        stop = progress.computed = start + count
        read_from = progress.read_from
        if read_from < stop:
            progress.read_from = stop
            if stop >= progress.length:
                progress.length += 1  # the next span can take this draw straight from the device
        else:
            read_from = stop
        if stop // BLOCK > progress.published:
            self._publish(sequence)
        return Span(sequence, start, read_from, stop)

    def _publish(self, sequence: Sequence) -> None:
        """Offer the blocks that are final. `rewind` may yet take back the last token's position."""
        progress = sequence.progress
        full = min(progress.computed, len(sequence.tokens) - 1) // BLOCK
        if full > progress.published:
            extend_keys(progress.keys, sequence.tokens, sequence.salt, full)
            for index in range(progress.published, full):
                self.pool.publish(progress.blocks[index], progress.keys[index])
            progress.published = full

    def _evict(self, sequence: Sequence) -> None:
        progress = sequence.progress
        assert progress.slot is not None
        self._publish(sequence)
        self.pool.release(progress.blocks)
        self._slots.append(progress.slot)
        self._paused.pop(sequence, None)
        del self.running[sequence]
        del progress.blocks[:]  # which tells forks that it is gone
        progress.blocks = array("i")
        progress.slot = None
        progress.computed = 0
        progress.published = 0
