"""The scheduler and the cache's groups, on a simulated device that checks every read."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from simulation import Simulation, draw_after

from isotoken.engine.schedule.cache import CacheManager
from isotoken.engine.schedule.padding import Ladder
from isotoken.engine.schedule.scheduler import Scheduler
from isotoken.engine.schedule.sequence import Sequence, common_length, standing
from isotoken.kernels.ops import BLOCK, Group

FULL = Group(1)
STATE = Group(3, is_state=True)
HYBRID = FULL, STATE
WINDOWED = Group(2, window=100), FULL
LAYOUTS = [
    (FULL,),
    HYBRID,
    WINDOWED,
    (Group(1, window=65),),
    (STATE,),
    (Group(1, window=9), Group(2), Group(1, window=64), Group(2, is_state=True)),
]


def worlds(longest):
    """A simulation's arguments. Often the pool is the least that a sequence so long is promised."""
    return st.builds(
        lambda spare, *rest: (CacheManager(rest[-1], 0).peak(longest) + spare, *rest),
        st.sampled_from([0, 0, 1, 3, 8, 30, 200]),
        st.integers(1, 10),
        st.sampled_from([7, 50, 64, 500]),
        st.booleans(),
        st.sampled_from(LAYOUTS),
    )


def text(seed, length):
    return random.Random(seed).choices(range(3), k=length)


class LateMasks(Simulation):
    """Some draws are void. Their sequences then sit out a step, and read the position again."""

    def __init__(self, draw, chance, *settings):
        super().__init__(*settings)
        self.is_late = lambda: draw.random() < chance
        self.late = []
        self.voided = 0

    def mask(self, launched):
        while self.late:
            if not (sequence := self.late.pop()).finished:
                self.scheduler.set_paused(sequence, False)
        for (sequence, _, _, stop), readings in launched:
            last = len(sequence.tokens) - 1
            if stop > last and not sequence.finished and self.is_late():
                readings[:] = [reading for reading in readings if reading[0] < last]
                sequence.rewind()
                self.scheduler.set_paused(sequence, True)
                self.late.append(sequence)
                self.voided += 1
        return launched


@settings(max_examples=120)
@given(world=worlds(330), late=st.sampled_from([0, 0.05]), seed=st.integers(0, 2**32))
def test_every_position_is_read_once_from_its_own_prefix(world, late, seed):
    draw = random.Random(seed)
    world = LateMasks(draw, late, *world)
    expected = {}
    prompt = [0] * 128
    for _ in range(8):
        if draw.random() < 0.6:  # or else it may be a twin
            tail = draw.choice([64, draw.randint(1, 68)])
            prompt = [0] * draw.choice([0, 64, 130, 192]) + draw.choices([0, 1], k=tail)
        count = draw.randint(1, 70)
        salt = draw.choice([b"", b"", b"salt"])
        echo = draw.random() < 0.2
        revisits = draw.random() < 0.5
        sequence = world.add(prompt, count, salt, echo, draw.randrange(3), revisits=revisits)
        if not late and draw.random() < 0.3:
            sequence.pin(draw.randrange(len(prompt)))
        positions = list(range(sequence.progress.read_from, sequence.limit))
        expected[sequence] = positions, list(prompt), count
        for _ in range(draw.choice([0, 0, 1, 20])):
            world.step()
        if draw.random() < 0.2:
            world.remove(aborted := draw.choice(list(expected)))
            del expected[aborted]
    world.finish(expected)
    for sequence, (positions, tokens, count) in expected.items():
        for _ in range(count):
            tokens.append(draw_after(tokens))
        assert (world.read[sequence], sequence.tokens) == (positions, tokens)
    world.assert_nothing_leaked()


class Branching(Simulation):
    """Families of sequences that wait for one another, and then guess, fork or end at random."""

    def __init__(self, draw, *settings):
        super().__init__(*settings)
        self.draw = draw
        self.families = {}
        self.rounds = 0

    def found(self, prompt, revisits):
        sequence = self.add(prompt, 80, revisits=revisits)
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
            heir.guess(self.guesses(heir, draw.choice([0, 1, 2, 3, 3, 70])))
            family[heir] = None
            self.families[heir] = family
            self.scheduler.update(heir)
        return None

    def guesses(self, sequence, count):
        text = list(sequence.tokens)
        for _ in range(count):
            text.append(draw_after(text) if self.draw.random() > 0.7 / count else 7)
        return text[len(sequence.tokens) :]


@settings(max_examples=60)
@given(world=worlds(280), seed=st.integers(0, 2**32))
def test_forks_and_guesses_see_their_own_prefix_and_never_deadlock(world, seed):
    draw = random.Random(seed)
    world = Branching(draw, *world)
    prompt = [0] * 128
    for _ in range(3):
        if draw.random() < 0.6:
            prompt = [0] * draw.choice([0, 64, 130]) + draw.choices([0, 1], k=draw.randint(1, 70))
        world.found(prompt, revisits=draw.random() < 0.7)
    world.finish(world.families)
    assert world.rounds >= 6
    world.assert_nothing_leaked()


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("groups", LAYOUTS)
def test_a_sequence_alone_in_its_peak_computes_each_position_once(groups, overlap):
    world = LateMasks(
        random.Random(0), 0.1, CacheManager(groups, 0).peak(1200), 2, 500, overlap, groups
    )
    world.run(text(0, 1000), 200, revisits=True)
    assert world.voided > 10 and world.scheduler.preemptions == 0
    assert world.computed == 1199 + world.voided


def test_a_window_holds_only_what_it_will_attend_to():
    world = Simulation(1000, 2, 256, groups=WINDOWED)
    sequence = world.add(text(0, 6400), 130)
    held = []
    while not sequence.finished:
        world.step()
        held.append(world.scheduler.pool.used)
    assert max(held) == 100 + 2 * (2 + 256 // BLOCK)
    assert held[-10] == 102 + 2 * 3


def test_long_prompts_are_not_let_in_only_to_be_preempted():
    world = Simulation(3 * CacheManager(WINDOWED, 0).peak(2000) + 5, 8, 1500, groups=WINDOWED)
    world.finish([world.add(text(seed, 1990), 10) for seed in range(8)])
    assert (world.computed, world.scheduler.preemptions) == (8 * 1999, 0)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("groups", LAYOUTS)
def test_a_next_turn_resumes_near_the_end_of_what_it_repeats(groups, overlap):
    world = Simulation(200, 2, 500, overlap, groups)
    prompt = text(0, 5 * BLOCK + 3)
    first = world.run(prompt, 200)
    turns = [first.tokens, prompt, prompt[:-5]]  # with the reply, without, and without `<think>`
    hits = [world.run([*turn, *[7] * 99], 1).progress.cached for turn in turns]
    assert hits == [8 * BLOCK, 5 * BLOCK, 4 * BLOCK]


@pytest.mark.parametrize("groups", [HYBRID, WINDOWED])
def test_what_a_long_sequence_passes_does_not_flush_the_cache(groups):
    world = Simulation(90, 2, 128, groups=groups)
    kept = world.run(text(0, 600), 1).tokens
    world.run(text(1, 1000), 2000)
    assert world.run(kept, 1).progress.cached == 576


def test_a_snapshot_is_made_where_prefixes_part_and_sparsely_between():
    world = Simulation(300, 2, 2000, groups=HYBRID)
    system = text(0, 5000)
    hits = [world.run(system + [7 + i] * 300, 1).progress.cached for i in range(3)]
    assert hits == [0, 4096, 4992]


@pytest.mark.parametrize("groups", [HYBRID, (STATE,)])
def test_sequences_that_start_together_wait_a_step_for_their_common_state(groups):
    world = Simulation(200, 8, 4000, groups=groups)
    sequences = [world.add(text(0, 700) + [7 + i // 2] * 200, 1) for i in range(4)]
    world.step()
    assert [sequence.progress.cached for sequence in sequences] == [0, 896, 640, 640]
    world.step()
    assert all(sequence.finished for sequence in sequences)


@pytest.mark.parametrize("blocks", [13, 16, 20, 27])
def test_those_that_wait_for_a_snapshot_are_sure_of_their_room(blocks):
    world = Simulation(blocks, 8, 4000, groups=HYBRID)
    world.finish([world.add(text(0, 200), 9) for _ in range(8)])
    assert world.scheduler.preemptions == 0


def test_snapshots_give_way_to_running_sequences():
    world = Simulation(4 * (5 + STATE.blocks), 4, 2000, True, HYBRID)
    sequences = [world.add(text(seed, 200), 120) for seed in range(4)]
    world.step()
    assert len(world.scheduler.running) == 4
    world.finish(sequences)
    assert (world.computed, world.scheduler.preemptions) == (4 * 319, 0)


class Guessing(Simulation):
    """Guesses the next few tokens, and gets the last of them wrong in every `period`-th step."""

    def __init__(self, period, *settings):
        super().__init__(*settings)
        self.period = period
        self.rounds = 0

    def digest(self, sequence, readings):
        drawn = [token for _, token in readings]
        sequence.settle(drawn[: len(drawn) - (7 in sequence.tentative)])
        if len(sequence.tokens) > sequence.limit:
            return self.remove(sequence)
        self.rounds += 1
        ahead = list(sequence.tokens)
        for _ in range(min(3, sequence.limit - len(ahead))):
            ahead.append(draw_after(ahead))
        guesses = ahead[len(sequence.tokens) :]
        if guesses and self.rounds % self.period == 0:
            guesses[-1] = 7
        return sequence.guess(guesses)


@pytest.mark.parametrize(("period", "rows_a_round"), [(1000, 4), (1, 7)])
def test_a_miss_computes_only_the_accepted_guesses_again(period, rows_a_round):
    world = Guessing(period, 100, 1, 500, False, HYBRID)
    sequence = world.run(text(0, 101), 300, runs_ahead=False)
    assert world.computed <= 101 + world.rounds * rows_a_round
    assert world.run(sequence.tokens, 1, runs_ahead=False).progress.cached == 384


class Chaining(LateMasks):
    """Guesses are added while a span is under way, so the next rests on all of them being right."""

    def __init__(self, draw, wrong, counts, *settings):
        super().__init__(draw, *settings)
        self.draw = draw
        self.wrong = wrong
        self.counts = counts
        self.chained = 0
        self.wasted = 0

    def launch(self):
        for sequence in self.scheduler.running:
            text = sequence.tokens + sequence.tentative
            wanted = sequence.progress.length + self.draw.choice(self.counts)
            while len(text) < min(wanted, sequence.limit):
                text.append(7 if self.draw.random() < self.wrong else draw_after(text))
            sequence.guess(text[len(sequence.tokens) :])
        launched = super().launch()
        for (sequence, start, _, _), _ in launched:
            self.chained += bool(sequence.tentative) and start >= len(sequence.tokens)
        return launched

    def mask(self, launched):
        spans = standing([span for span, _ in launched])
        kept = [pair for pair, span in zip(launched, spans, strict=True) if span == pair[0]]
        self.wasted += len(launched) - len(kept)
        return super().mask(kept)

    def digest(self, sequence, readings):
        assert readings[0][0] == len(sequence.tokens) - 1
        drawn = [token for _, token in readings]
        right = common_length(sequence.tentative, drawn)
        if right == len(drawn) or not sequence.tentative:
            sequence.extend(drawn)
        else:
            sequence.settle(drawn[: right + 1])
        if len(sequence.tokens) > sequence.limit:
            self.remove(sequence)


def continued(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(draw_after(tokens))
    return tokens


@settings(max_examples=150)
@given(
    world=worlds(350),
    wrong=st.sampled_from([0, 0.03, 0.3]),
    late=st.sampled_from([0, 0.05]),
    seed=st.integers(0, 2**32),
)
def test_chains_of_guesses_draw_what_plain_decoding_draws(world, wrong, late, seed):
    draw = random.Random(seed)
    blocks, slots, budget, _, groups = world
    counts = -1, -1, 0, 1, 4, 4, 16, 70
    world = Chaining(draw, wrong, counts, late, blocks, slots, budget, True, groups)
    expected = {}
    for _ in range(6):
        # A prompt may be another's reply so far, and then starts from what that has published.
        prompt = [0] * draw.choice([1, 64, 130]) + draw.choices([0, 1], k=draw.choice([0, 0, 60]))
        prompt = continued(prompt, draw.choice([0, 70]))
        count = draw.randint(40, 90)
        sequence = world.add(prompt, count, revisits=draw.random() < 0.5)
        expected[sequence] = continued(prompt, count)
        for _ in range(draw.choice([0, 0, 1, 20])):
            world.step()
        if len(expected) > 3 and draw.random() < 0.3:
            world.remove(aborted := draw.choice(list(expected)))
            del expected[aborted]
    world.finish(expected)
    assert [sequence.tokens for sequence in expected] == list(expected.values())
    assert world.chained and (world.wasted or wrong < 0.3)
    world.assert_nothing_leaked()


@pytest.mark.parametrize("wrong", [0, 0.1])
@pytest.mark.parametrize("groups", LAYOUTS)
def test_a_chain_fits_the_peak_and_a_miss_costs_no_more_than_two_spans(groups, wrong):
    peak = CacheManager(groups, 0).peak(1200)
    world = Chaining(random.Random(0), wrong, [4], 0, peak, 1, 1000, True, groups)
    world.run(text(0, 700), 500)
    assert world.scheduler.preemptions == 0 and world.chained > 95
    assert (world.wasted > 20) == (wrong > 0)
    assert world.computed <= 1199 + 10 * world.wasted + 10


@pytest.mark.parametrize("revisits", [True, False])
@pytest.mark.parametrize("groups", LAYOUTS)
def test_a_fork_starts_where_its_parent_stands_unless_that_is_overwritten(groups, revisits):
    world = Simulation(100, 2, 500, groups=groups)
    parent = world.add(text(0, 300), 9, revisits=revisits)
    world.step()
    token = parent.tokens.pop()
    fork = parent.fork(7)
    parent.settle([token])
    world.scheduler.update(fork)
    start = 256 if groups[-1].is_state and not revisits else 300
    assert [(span.start, span.stop) for span, _ in world.launch()] == [(300, 301), (start, 301)]


def test_sequences_that_start_together_compute_their_common_prefix_once():
    world = Simulation(blocks=20, slots=4, budget=1000)
    for salt, last in (b"", 1), (b"", 2), (b"other", 1), (b"", 2):
        world.add([1] * 199 + [last], 5, salt)
    assert [span.start for span in world.scheduler.schedule().spans] == [0, 192, 0, 199]


@pytest.mark.parametrize("late", [0, 0.5])
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("groups", [(FULL,), WINDOWED])
@pytest.mark.parametrize("length", [2, 127, 128, 129, 150])
def test_twins_compute_only_their_last_position_and_then_go_their_own_ways(
    length, groups, overlap, late
):
    world = LateMasks(random.Random(length), late, 100, 8, 1000, overlap, groups)
    twins = [world.add(text(0, length), 70 - 9 * index, revisits=True) for index in range(8)]
    world.step()
    assert world.computed == length + 7
    world.finish(twins)
    assert all(twin.tokens == continued(text(0, length), twin.limit + 1 - length) for twin in twins)
    world.assert_nothing_leaked()


def test_twins_go_on_sharing_a_last_page_that_is_full():
    world = Simulation(blocks=20, slots=4, budget=1000)
    for _ in range(4):
        world.add(text(0, 128), 9)
    world.step()
    world.step()
    assert world.scheduler.pool.used == 2 + 4


def test_a_twins_fork_copies_the_page_that_the_twin_is_copying():
    world = Simulation(blocks=20, slots=4, budget=1000)
    _, twin = (world.add(text(0, 100), 9, revisits=True) for _ in range(2))
    world.step()
    token = twin.tokens.pop()
    world.scheduler.update(twin.fork(7))
    twin.settle([token])
    assert [(span.start, span.stop) for span, _ in world.launch()] == [(100, 101)] * 3


@pytest.mark.parametrize("prompt_lengths", [(100, 128), (128, 100)])
def test_a_page_with_drawn_tokens_is_neither_lent_nor_borrowed(prompt_lengths):
    """The device may overwrite a beam's last page with another beam's."""
    world = Simulation(blocks=20, slots=4, budget=1000)
    for length in prompt_lengths:
        world.add(text(0, 128), 9, prompt_length=length)
    assert [span.start for span in world.scheduler.schedule().spans] == [0, 64]


def test_twins_are_let_in_only_with_room_for_a_page_of_their_own():
    world = Simulation(blocks=5, slots=8, budget=1000)
    world.finish([world.add(text(0, 100), 9) for _ in range(8)])
    assert world.scheduler.preemptions == 0


def test_the_youngest_is_preempted_and_is_first_to_resume():
    world = Simulation(blocks=2, slots=3, budget=1000)
    old, young, queued = (world.add([token] * 64, 9) for token in range(3))
    world.step()
    world.step()
    assert list(world.scheduler.running) == [old]
    assert list(world.scheduler.waiting) == [young, queued]


@pytest.mark.parametrize("length", [63, 64, 65, 128])
def test_a_draw_that_is_made_again_writes_no_published_block(length):
    scheduler = Scheduler(CacheManager([Group(1)], 9), max_sequences=2, max_tokens=1000)
    scheduler.add(late := Sequence([1] * length, length - 1, 200))
    scheduler.schedule()
    late.rewind()  # as when its mask is late
    scheduler.add(other := Sequence([1] * 150, 149, 200))
    again, _ = scheduler.schedule().spans
    assert (again.sequence, again.start) == (late, length - 1)
    assert late.progress.blocks[again.start // BLOCK] not in other.progress.blocks


def test_calls_take_turns_for_free_slots():
    world = Simulation(blocks=20, slots=16, budget=1000)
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


@pytest.mark.parametrize("tensor_cores", [True, False])
def test_no_rung_is_above_the_one_that_sizes_the_buffers(tensor_cores):
    for most in range(1, 300):
        ladder = Ladder(most, tensor_cores)
        assert ladder.sizes[-1] == ladder.pad(most)
