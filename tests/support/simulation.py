"""A scheduler over a simulated device, whose memory holds the prefix that was computed into it."""

from itertools import accumulate, islice

from isotoken.engine.run import plans
from isotoken.engine.schedule.blocks import blocks_for
from isotoken.engine.schedule.cache import CacheManager
from isotoken.engine.schedule.scheduler import Scheduler
from isotoken.engine.schedule.sequence import Sequence
from isotoken.kernels.ops import BLOCK, PENDING, SCRATCH_BLOCK, Group, Layout

POISON = None


def draw_after(prefix):
    return hash(tuple(prefix)) % 3


class Device:
    """Carries out plans, and fails if one reads what it should not, or breaks the kernels' rules.

    A block is a dict of positions, a state's piece, or poison. Each value names its whole prefix.
    """

    def __init__(self, layout, blocks):
        self.layout = layout
        self.memory = {block: {} for block in range(SCRATCH_BLOCK + 1, blocks + 1)}
        self.windows = [g.window for g in layout.groups if not g.is_state for _ in range(g.blocks)]
        self.written = set()  # by the last plan
        self._names = {}  # by slot: of each prefix, by its length
        self._texts = {}
        self._last_draw = {}

    def admit(self, slot, salt, tokens):
        self._texts[slot] = list(tokens)
        self._names[slot] = list(accumulate(tokens, _name, initial=hash(salt)))

    def run(self, plan, read_from):
        """Each span's readings."""
        sources, targets = plan.copies.tolist()
        assert set(sources).isdisjoint(targets)
        self.written = {*plan.clears.tolist(), *targets}
        self.memory.update({block: {} for block in plan.clears.tolist()})
        for source, target in zip(sources, targets, strict=True):
            self.memory[target] = dict(self.memory[source])
        spans = list(self._spans(plan.spans))
        for slot, start, stop, table in spans:  # all writes come before any attention
            self._write(self._names[slot], start, stop, table)
        if plan.spans.states is not None:
            self._walk(spans, plan.spans.states)
        for slot, start, stop, table in spans:
            self._attend(self._names[slot], start, stop, table)
        readings = []
        for (slot, _, stop, _), first in zip(spans, read_from, strict=True):
            text = self._texts[slot]
            readings.append([(at, draw_after(text[: at + 1])) for at in range(first, stop)])
            if readings[-1]:
                self._last_draw[slot] = readings[-1][-1][1]
        return readings

    def _spans(self, spans):
        tokens = iter(spans.tokens.tolist())
        blocks = iter(spans.blocks.tolist())
        columns = spans.slots.tolist(), spans.starts.tolist(), spans.counts.tolist()
        for slot, start, count in zip(*columns, strict=True):
            own = [self._last_draw[slot] if t == PENDING else t for t in islice(tokens, count)]
            names = self._names[slot]
            names[start:] = accumulate(own, _name, initial=names[start])
            self._texts[slot][start:] = own
            rows = range(blocks_for(start + count))
            table = [list(islice(blocks, self.layout.columns)) for _ in rows]
            yield slot, start, start + count, table

    def _write(self, names, start, stop, table):
        for position in range(start, stop):
            for column, block in enumerate(table[position // BLOCK]):
                self.memory[block][position % BLOCK] = column, names[position + 1]
                self.written.add(block)

    def _attend(self, names, start, stop, table):
        for column, window in enumerate(self.windows):
            first = max(start + 1 - window, 0)
            ends = range(first // BLOCK * BLOCK + BLOCK - 1, stop, BLOCK)
            for position in {first, max(start - 1, first), stop - 1, *ends}:
                page = self.memory[table[position // BLOCK][column]]
                assert page[position % BLOCK] == (column, names[position + 1])

    def _walk(self, spans, states):
        width = self.layout.state_blocks
        sources = states.sources.tolist()
        marks = zip(states.stops.tolist(), states.targets.tolist(), strict=True)
        read = [block for span, source in zip(spans, sources) if span[1] for block in source]  # noqa: B905
        stored = {}
        for (slot, start, stop, _), source, count in zip(spans, sources, states.marks, strict=True):
            names = self._names[slot]
            if start:
                assert [self.memory[b] for b in source] == [(i, names[start]) for i in range(width)]
            own = list(islice(marks, count))
            positions = [position for position, _ in own]
            assert positions == sorted(set(positions)) and start < positions[0]
            assert positions[-1] == stop and sum(at % BLOCK > 0 for at in positions) <= 2
            for position, target in own:
                for piece, block in enumerate(target):
                    in_place = start > 0 and position == stop and target == source
                    assert read.count(block) == in_place and block not in self.written
                    stored[block] = piece, names[position]
                    self.written.add(block)
        assert stored.keys() <= self.memory.keys()
        self.memory.update(stored)


def _name(prefix, token):
    return hash((prefix, token))


class Simulation:
    """Runs steps in order, and collects each one step late if `overlap`. Freed blocks rot."""

    def __init__(self, blocks, slots, budget, overlap=False, groups=(Group(1),)):  # noqa: B008
        self.layout = Layout((), 0, tuple(groups), ())
        self.cache = CacheManager(groups, blocks)
        self.scheduler = Scheduler(self.cache, slots, budget)
        self.device = Device(self.layout, blocks)
        self.slots = slots
        self.budget = budget
        self.overlap = overlap
        self.read = {}  # positions, by sequence
        self.computed = 0  # rows in all
        self.in_flight = []

    def add(self, prompt, new_tokens, salt=b"", echo=False, call=None, **fields):
        last = len(prompt) - 1
        sequence = Sequence(list(prompt), 0 if echo else last, last + new_tokens, salt, **fields)
        self.read[sequence] = []
        self.scheduler.add(sequence, call)
        return sequence

    def remove(self, sequence):
        sequence.finish()
        self.scheduler.remove(sequence)

    def run(self, prompt, new_tokens, **fields):
        """One sequence, to its end."""
        sequence = self.add(prompt, new_tokens, **fields)
        self.finish([sequence])
        return sequence

    def finish(self, sequences):
        for _ in range(30000):
            if all(sequence.finished for sequence in sequences):
                return
            self.step()
        raise AssertionError("no progress")

    def step(self):
        launched = self.launch()
        if self.overlap:
            self.collect(self.in_flight)
            self.in_flight = self.mask(launched)
        else:
            self.collect(self.mask(launched))

    def launch(self):
        published = self.published()
        step = self.scheduler.schedule()
        for sequence in step.admitted:
            self.device.admit(sequence.progress.slot, sequence.salt, sequence.tokens)
        spans = step.spans
        rows = sum(span.stop - span.start for span in spans)
        self.computed += rows
        assert rows <= self.budget and (spans or not (step.clears or step.copies))
        assert len({span.sequence.progress.slot for span in spans}) == len(spans) <= self.slots
        readings = self.device.run(plans.compute(step, self.layout), [s.read_from for s in spans])
        for entry in published & self.published():
            assert self.device.written.isdisjoint(entry.blocks)
        if len(self.layout.groups) > 1:
            self.device.memory.update(dict.fromkeys(self.scheduler.pool._blank, POISON))
        return list(zip(spans, readings, strict=True))

    def mask(self, launched):
        """A subclass may make some draws void here, as when their masks are late."""
        return launched

    def collect(self, launched):
        for span, readings in launched:
            if readings and not span.sequence.finished:
                self.digest(span.sequence, readings)

    def digest(self, sequence, readings):
        for position, token in readings:
            self.read[sequence].append(position)
            if position == len(sequence.tokens) - 1:
                sequence.extend([token])
            if position == sequence.limit - 1:
                self.remove(sequence)

    def published(self):
        return {entry for group in self.cache._groups for entry in group._published.values()}

    def assert_nothing_leaked(self):
        pool = self.scheduler.pool
        assert pool.used == len(self.scheduler.running) == len(self.scheduler.waiting) == 0
        assert set(pool._idle) == self.published()
        blocks = [*pool._blank, *(block for entry in pool._idle for block in entry.blocks)]
        assert sorted(blocks) == list(self.device.memory)
