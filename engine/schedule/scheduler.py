"""Continuous batching: the oldest sequence first, within a budget of tokens for each step.

Every step that is scheduled must be launched, and steps run on the device in that order. So an
entry can be published as soon as its last write is scheduled, and reused as soon as it is
released: whoever comes next is behind the earlier work in the same queue.

A paused sequence keeps its slot and blocks only while nobody else needs them. So sequences that
wait for one another cannot deadlock, however little room there is.
"""

from collections.abc import Hashable

from .cache import CacheManager
from .sequence import Sequence, Span, Step
from .turns import Turns


class Scheduler:
    def __init__(self, cache: CacheManager, max_sequences: int, max_tokens: int) -> None:
        self.pool = cache.pool
        self.running: dict[Sequence, None] = {}  # oldest first
        self.waiting = Turns(turn=max(1, max_sequences // 4))
        self.preemptions = 0
        self._cache = cache
        self._crowded = False  # this step has had to preempt, or to cut a span short
        self._paused: dict[Sequence, None] = {}  # of the running
        self._max_tokens = max_tokens
        self._slots = list(reversed(range(max_sequences)))

    def add(self, sequence: Sequence, call: Hashable = None) -> None:
        assert self._cache.peak(sequence.limit) <= self.pool.size, "it could never finish"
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
        self._crowded = False
        for sequence in self._cache.prepare():
            self._requeue(sequence)
        budget = self._max_tokens
        for sequence in list(self.running):
            if sequence.progress.slot is not None:  # or it was preempted in this very loop
                budget -= self._advance(sequence, budget, step)
        # A crowded step has no room to spare, and its victim may still await a draw.
        while budget and self.waiting and not self._crowded:
            sequence = next(iter(self.waiting))
            if self._slots and (claim := self._cache.open(sequence)):
                self._admit(sequence, step)
                if claim.ready:
                    budget -= self._advance(sequence, budget, step)
            elif self._paused:
                self._evict(next(reversed(self._paused)))
            else:
                break
        self._cache.finish(step)
        return step

    def _admit(self, sequence: Sequence, step: Step) -> None:
        progress = sequence.progress
        step.admitted.append(sequence)
        if progress.cached is None:
            progress.cached = progress.computed
            step.started.append(sequence)
        progress.slot = self._slots.pop()
        progress.origin = None
        self.waiting.start(sequence)
        self.running[sequence] = None

    def _advance(self, sequence: Sequence, budget: int, step: Step) -> int:
        """Add its next span to the step, if it has one. Returns the span's length."""
        progress = sequence.progress
        start = progress.computed
        count = sequence.target - start
        if count > budget:
            count = budget
        if count and start + count > progress.room:
            count = self._make_room(sequence, count, step)
        if not count:
            return 0
        stop = progress.computed = start + count
        read_from = progress.read_from
        if read_from < stop:
            progress.read_from = stop
            if stop >= progress.length:
                progress.length = stop + 1  # the next span can take the last draw, or a guess at it
        else:
            read_from = stop
        step.spans.append(Span(sequence, start, read_from, stop))
        return count

    def _make_room(self, sequence: Sequence, count: int, step: Step) -> int:
        """Preempt the youngest until some of a span fits. None does, if that is this sequence."""
        while not (fitting := self._cache.grow(sequence, count, step)):
            victim = next(reversed(self._paused or self.running))
            self._requeue(victim)
            if not victim.paused:
                self.preemptions += 1
                self._crowded = True
            if victim is sequence:
                return 0
        self._crowded |= fitting < count
        return fitting

    def _requeue(self, sequence: Sequence) -> None:
        self._evict(sequence)
        self.update(sequence)

    def _evict(self, sequence: Sequence) -> None:
        progress = sequence.progress
        assert progress.slot is not None
        self._cache.close(sequence)
        self._slots.append(progress.slot)
        self._paused.pop(sequence, None)
        del self.running[sequence]
        progress.slot = None
