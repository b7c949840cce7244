"""Recurrent states. A state cannot be taken back, so going back means having kept an earlier one.

Nothing is ever copied. A span reads its *source*, and stores a state at each of its *marks*: at the
sequence's anchors, and at its stop. The latter overwrites a *spare* if there is one: a state that
nobody will need again, which is usually the source itself. A *snapshot* is one more mark, at a
page's end, that is published. It is made only from blocks that the step leaves over.
"""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from ....kernels.ops import BLOCK, PENDING, SCRATCH_BLOCK
from ..blocks import BlockPool, Entry, blocks_for, extend_keys
from ..sequence import Sequence, Step
from .group import Claim

_SPARSE = 64  # pages between the snapshots that nothing else calls for


@dataclass(slots=True)
class Walk:
    """A span that does more than overwrite a spare."""

    start: int
    stop: int
    source: Entry | None  # none at position 0
    marks: dict[int, Entry]  # by position: those that the sequence will hold
    keys: dict[int, bytes]  # of the pages that end from its start on, and before its stop
    snapshots: dict[int, Entry] = field(default_factory=dict)  # its other marks


class State:
    def __init__(self, pool: BlockPool, blocks: int) -> None:
        self._pool = pool
        self._blocks = blocks
        self._scratch = array("i", [SCRATCH_BLOCK] * blocks)
        self._published: dict[bytes, Entry] = {}
        self._held: dict[Sequence, dict[int, Entry]] = {}  # each one's states, by position
        self._latest: dict[Sequence, Entry] = {}  # the last snapshot of each one's reply
        # The rest is of this step.
        self._spares: dict[Sequence, int] = {}  # the state that each one's stop may overwrite
        self._walks: dict[Sequence, Walk] = {}
        self._passed: set[bytes] = set()  # keys whose snapshot can be had for the asking
        self._awaited: dict[Sequence, bytes] = {}
        self._spent: list[Entry] = []  # released last, so that no span of this step takes them

    def peak(self, length: int) -> int:
        return 3 * self._blocks  # a source, published or an anchor's; an anchor's; the stop's

    def prepare(self) -> Iterable[Sequence]:
        """A sequence that holds just a spare and any anchors' states goes on with nothing new."""
        lost = []
        for sequence, held in self._held.items():
            progress = sequence.progress
            anchors = sequence.anchors
            others = [position for position in held if position not in anchors]
            if (
                len(others) == 1
                and len(held) == len(anchors) + 1
                and max(held) == progress.computed
                and held[others[0]].private
                and not sequence.paused
            ):
                self._spares[sequence] = others[0]
            elif not self._resume(sequence):
                lost.append(sequence)
        return lost

    def cached(self, keys: list[bytes], pages: int) -> int:
        while pages and not (keys[pages - 1] in self._published or keys[pages - 1] in self._passed):
            pages -= 1
        return pages

    def inherited(self, parent: Sequence, position: int) -> int:
        spare = self._spares.get(parent)
        return max([0, *(at for at in self._held[parent] if at <= position and at != spare)])

    def open(self, sequence: Sequence, parent: Sequence | None, borrows: bool) -> Claim:
        start = sequence.progress.computed
        held = self._held[sequence] = {}
        if parent is not None:
            held[start] = self._held[parent][start]
        elif start and (key := sequence.progress.keys[start // BLOCK - 1]) in self._published:
            held[start] = self._published[key]
        elif start:
            snapshot = 0 if key in self._awaited.values() else self._blocks
            self._awaited[sequence] = key
            return Claim(snapshot + self.need(sequence, sequence.target), ready=False)
        self._pool.share(held.values())
        return Claim(self.need(sequence, sequence.target))

    def need(self, sequence: Sequence, stop: int) -> int:
        return len(self._new_marks(sequence, stop)) * self._blocks

    def grow(self, sequence: Sequence, stop: int, step: Step) -> None:
        start = sequence.progress.computed
        held = self._held[sequence]
        marks = {at: self._pool.take(self._blocks) for at in self._new_marks(sequence, stop)}
        source = held.get(start)
        if sequence in self._spares:
            marks[stop] = held.pop(self._spares[sequence])
        elif source and start not in sequence.anchors:
            self._spent.append(held.pop(start))
        walk = self._walks[sequence] = Walk(start, stop, source, marks, _keys(sequence, stop))
        self._passed.update(walk.keys.values())

    def finish(self, step: Step) -> None:
        owed = set(self._awaited.values())
        sources, counts, stops, targets = step.states
        for sequence, start, _, stop in step.spans:
            held = self._held[sequence]
            if walk := self._walks.get(sequence):
                self._make_snapshots(sequence, walk, owed)
                held.update(walk.marks)
                marks = sorted((walk.marks | walk.snapshots).items())
                sources += walk.source.blocks if walk.source else self._scratch
            else:
                sources += held[start].blocks
                held[stop] = held.pop(self._spares[sequence])
                marks = [(stop, held[stop])]
            counts.append(len(marks))
            for position, entry in marks:
                stops.append(position)
                targets += entry.blocks
        for sequence, key in self._awaited.items():
            entry = self._held[sequence][sequence.progress.computed] = self._published[key]
            self._pool.share([entry])
        self._pool.release(self._spent)
        for each in self._spares, self._walks, self._passed, self._awaited, self._spent:
            each.clear()

    def close(self, sequence: Sequence) -> None:
        self._pool.release(self._held.pop(sequence).values())
        self._latest.pop(sequence, None)
        self._spares.pop(sequence, None)
        self._awaited.pop(sequence, None)

    def _resume(self, sequence: Sequence) -> bool:
        """Go back to the last state that still holds. False if there is none."""
        progress = sequence.progress
        held = self._held[sequence]
        start = max([0, *(position for position in held if position <= progress.computed)])
        if progress.computed and not start:
            return False
        progress.computed = start
        progress.room = 0
        anchors = sequence.anchors
        stale = [at for at in held if at > start or (at < start and at not in anchors)]
        self._pool.release(map(held.pop, stale))
        if start and start not in anchors and held[start].private and not sequence.paused:
            self._spares[sequence] = start
        return True

    def _new_marks(self, sequence: Sequence, stop: int) -> list[int]:
        """The positions of a span's marks, but for one that overwrites a spare."""
        marks = [] if sequence in self._spares else [stop]
        return marks + [at for at in sequence.anchors if sequence.progress.computed < at < stop]

    def _make_snapshots(self, sequence: Sequence, walk: Walk, owed: set[bytes]) -> None:
        """Those that are owed, and those worth having. A reply's latest demotes the one before."""
        last = max(walk.keys, default=0)
        for page, key in walk.keys.items():
            lasting = key in owed or page in sequence.progress.junctions or page % _SPARSE == 0
            latest = page == last and page * BLOCK >= sequence.prompt_length
            if key in self._published or not (lasting or latest):
                continue
            owed.discard(key)
            if entry := self._keep(walk, page * BLOCK, reserved=len(owed) * self._blocks):
                self._pool.publish(entry, self._published, key)
                if not lasting:
                    if earlier := self._latest.get(sequence):
                        self._pool.demote(earlier)
                    self._latest[sequence] = entry

    def _keep(self, walk: Walk, position: int, reserved: int) -> Entry | None:
        """An entry that will hold the state at this position after the step, if there is room."""
        entry = walk.source if position == walk.start else walk.marks.get(position)
        if entry and entry is not walk.marks[walk.stop]:
            return entry
        if self._pool.free - reserved < self._blocks:
            return None
        if entry:  # the source stays as it is, and the sequence moves on to a new entry
            walk.marks[walk.stop] = self._pool.take(self._blocks)
        else:
            entry = walk.snapshots[position] = self._pool.take(self._blocks)
        self._spent.append(entry)
        return entry


def _keys(sequence: Sequence, stop: int) -> dict[int, bytes]:
    """For a span's `Walk`. Keys that cover guesses are true to those, and are not remembered."""
    keys = sequence.progress.keys
    tokens = sequence.tokens
    guesses = [] if PENDING in sequence.tentative else sequence.tentative
    known = len(tokens) + len(guesses)
    pages = range(max(blocks_for(sequence.progress.computed), 1), min(stop - 1, known) // BLOCK + 1)
    if not pages:
        return {}
    extend_keys(keys, tokens, sequence.salt, min(pages[-1], len(tokens) // BLOCK))
    if len(keys) < pages[-1]:
        keys = keys.copy()
        extend_keys(keys, tokens + guesses, sequence.salt, pages[-1])
    return {page: keys[page - 1] for page in pages}
