"""The scheduler, on a model cache: each cell holds the prefix that was computed into it."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from isotoken.engine.schedule.blocks import blocks_for
from isotoken.engine.schedule.padding import Ladder
from isotoken.engine.schedule.scheduler import Scheduler
from isotoken.engine.schedule.sequence import Sequence
from isotoken.kernels.ops import BLOCK, SCRATCH_BLOCK


def draw_after(prefix):
    return hash(tuple(prefix)) % 3


class Simulation:
    """Runs steps in order, as a device would, and collects each one step late if `overlap`."""

    def __init__(self, blocks, slots, budget, overlap):
        self.scheduler = Scheduler(blocks, slots, budget)
        self.slots = slots
        self.budget = budget
        self.overlap = overlap
        self.cells = {}
        self.last_draw = {}
        self.read = {}
        self.in_flight = []
        self.published = set()  # by an earlier step, and not evicted since
        take = self.scheduler.pool.take
        self.scheduler.pool.take = lambda: self.published.discard(block := take()) or block

    def add(self, prompt, new_tokens, salt=b"", echo=False, call=None):
        last = len(prompt) - 1
        sequence = Sequence(list(prompt), 0 if echo else last, last + new_tokens, salt)
        self.read[sequence] = []
        self.scheduler.add(sequence, call)
        return sequence

    def remove(self, sequence):
        sequence.finish()
        self.scheduler.remove(sequence)

    def step(self):
        step = self.scheduler.schedule()
        for sequence, start, _, stop in step.spans:
            written = sequence.progress.blocks[start // BLOCK : blocks_for(stop)]
            assert self.published.isdisjoint(written)
        self.published = set(self.scheduler.pool._key_of)
        spans = step.spans
        for source, target in step.copies:
            self.cells.update({(target, at): self.cells.get((source, at)) for at in range(BLOCK)})
        assert sum(span.stop - span.start for span in spans) <= self.budget
        assert len({span.sequence.progress.slot for span in spans}) == len(spans) <= self.slots
        texts = [self.write(span) for span in spans]  # all writes come before any attention
        launched = [self.attend(span, text) for span, text in zip(spans, texts, strict=True)]
        if self.overlap:
            launched, self.in_flight = self.in_flight, launched
        for sequence, readings in launched:
            if readings and not sequence.finished:
                self.digest(sequence, readings)

    def digest(self, sequence, readings):
        for position, token in readings:
            self.read[sequence].append(position)
            if position == len(sequence.tokens) - 1:
                sequence.tokens.append(token)
            if position == sequence.limit - 1:
                self.remove(sequence)

    def write(self, span):
        sequence = span.sequence
        unknown = sequence.tentative or [self.last_draw.get(sequence.progress.slot)]
        text = [*sequence.tokens, *unknown][: span.stop]
        assert len(text) == span.stop and SCRATCH_BLOCK not in sequence.progress.blocks
        for position in range(span.start, span.stop):
            cell = sequence.progress.blocks[position // BLOCK], position % BLOCK
            self.cells[cell] = sequence.salt, text[: position + 1]
        return text

    def attend(self, span, text):
        sequence = span.sequence
        for position in {
            span.stop - 1,
            max(span.start - 1, 0),
            *range(BLOCK - 1, span.stop, BLOCK),
        }:
            cell = sequence.progress.blocks[position // BLOCK], position % BLOCK
            assert self.cells[cell] == (sequence.salt, text[: position + 1])
        readings = [(at, draw_after(text[: at + 1])) for at in range(span.read_from, span.stop)]
        if readings:
            self.last_draw[sequence.progress.slot] = readings[-1][1]
        return sequence, readings


@settings(max_examples=150)
@given(
    blocks=st.integers(5, 12),
    slots=st.integers(1, 8),
    budget=st.sampled_from([3, 50, 64, 500]),
    overlap=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_every_position_is_read_once_from_its_own_prefix(blocks, slots, budget, overlap, seed):
    draw = random.Random(seed)
    world = Simulation(blocks, slots, budget, overlap)
    expected = {}
    for _ in range(10):
        prompt = [0] * draw.choice([0, 64, 130]) + draw.choices([0, 1], k=draw.randint(1, 70))
        count = draw.randint(1, 100)
        echo = draw.random() < 0.2
        sequence = world.add(
            prompt, count, draw.choice([b"", b"", b"salt"]), echo, draw.randrange(3)
        )
        positions = list(range(sequence.progress.read_from, sequence.limit))
        expected[sequence] = positions, prompt, count
        for _ in range(draw.choice([0, 0, 1, 20])):
            world.step()
        if draw.random() < 0.2:
            world.remove(aborted := draw.choice(list(expected)))
            del expected[aborted]
    for _ in range(5000):
        if all(sequence.finished for sequence in expected):
            break
        world.step()
    for sequence, (positions, text, count) in expected.items():
        for _ in range(count):
            text.append(draw_after(text))
        assert (world.read[sequence], sequence.tokens) == (positions, text)
    assert world.scheduler.pool.used == len(world.scheduler.running) == 0


class Branching(Simulation):
    """Families of sequences that wait for one another, and then guess, fork or end at random."""

    def __init__(self, draw, *settings):
        super().__init__(*settings)
        self.draw = draw
        self.families = {}
        self.rounds = 0

    def found(self, prompt):
        sequence = self.add(prompt, 80)
        sequence.run_ahead(False)
        self.families[sequence] = {sequence: None}

    def digest(self, sequence, readings):
        drawn = []
        for _, token in readings:
            assert token == draw_after(sequence.tokens + drawn)
            drawn.append(token)
            if drawn != sequence.tentative[: len(drawn)]:
                break
        family = self.families[sequence]
        sequence.pause()
        family[sequence] = drawn
        self.scheduler.update(sequence)
        if all(family.values()):
            self.rounds += 1
            for member in list(family):
                self.go_on(member, family)

    def go_on(self, sequence, family):
        draw = self.draw
        drawn = family.pop(sequence)
        known = len(sequence.tokens)
        if known + len(drawn) >= sequence.limit or (family and draw.random() < 0.2):
            return self.remove(sequence)
        heirs = [sequence]
        if len(family) < 4 and draw.random() < 0.4:
            heirs.append(sequence.fork(7))
        sequence.settle(drawn)
        for heir in heirs:
            heir.pause(False)
            heir.guess(draw.choices([0, 1, 2], k=draw.randrange(4)))
            family[heir] = None
            self.families[heir] = family
            self.scheduler.update(heir)
        return None


@settings(max_examples=60)
@given(
    blocks=st.integers(4, 30),
    slots=st.integers(1, 12),
    budget=st.sampled_from([20, 64, 500]),
    overlap=st.booleans(),
    seed=st.integers(0, 2**32),
)
def test_forks_and_guesses_see_their_own_prefix_and_never_deadlock(
    blocks, slots, budget, overlap, seed
):
    draw = random.Random(seed)
    world = Branching(draw, blocks, slots, budget, overlap)
    for _ in range(3):
        world.found([0] * draw.choice([0, 64]) + draw.choices([0, 1], k=draw.randint(1, 70)))
    for _ in range(30000):
        if not any(world.families.values()):
            break
        world.step()
    assert all(sequence.finished for sequence in world.families)
    assert world.rounds > 60
    assert world.scheduler.pool.used == len(world.scheduler.running) == 0


def test_sequences_that_start_together_compute_their_common_prefix_once():
    world = Simulation(blocks=20, slots=4, budget=1000, overlap=False)
    for salt in b"", b"", b"other":
        world.add([1] * 200, 5, salt)
    assert [span.start for span in world.scheduler.schedule().spans] == [0, 192, 0]


def test_the_youngest_is_preempted_and_is_first_to_resume():
    world = Simulation(blocks=2, slots=3, budget=1000, overlap=False)
    old, young, queued = (world.add([token] * 64, 9) for token in range(3))
    world.step()
    world.step()
    assert list(world.scheduler.running) == [old]
    assert list(world.scheduler.waiting) == [young, queued]


@pytest.mark.parametrize("length", [63, 64, 65, 128])
def test_a_draw_that_is_made_again_writes_no_published_block(length):
    scheduler = Scheduler(blocks=9, max_sequences=2, max_tokens=1000)
    scheduler.add(late := Sequence([1] * length, length - 1, 200))
    scheduler.schedule()
    late.rewind()  # as when its mask is late
    scheduler.add(other := Sequence([1] * 150, 149, 200))
    again, _ = scheduler.schedule().spans
    assert (again.sequence, again.start) == (late, length - 1)
    assert late.progress.blocks[again.start // BLOCK] not in other.progress.blocks


def test_calls_take_turns_for_free_slots():
    world = Simulation(blocks=20, slots=16, budget=1000, overlap=False)
    many = [world.add([token], 1, call="many") for token in range(100)]
    world.step()
    few = [world.add([token], 1, call="few") for token in range(6)]
    one = world.add([7], 1, call="one")
    started = []
    while world.scheduler.waiting:
        started += (step := world.scheduler.schedule()).started
        for sequence in step.started:
            world.remove(sequence)
    assert started == [*many[16:20], *few[:4], one, *many[20:24], *few[4:], *many[24:]]


@given(most=st.integers(1, 20000), data=st.data())
def test_padding_wastes_at_most_a_quarter(most, data):
    rows = data.draw(st.integers(1, most))
    ladder = Ladder(most)
    assert rows <= ladder.pad(rows) <= max(rows + 15, rows * 1.25)
    assert ladder.up_to(rows)[-1] == ladder.pad(rows)
