"""A model's cache, as the scheduler sees it: every group at once, over one pool of blocks.

A sequence can start only where all the groups can, and a span runs only if all can provide for it.

*Twins* have the same prompt and start in the same step, as its rollouts do. The first computes it.
Each other *borrows* even its last page, and computes just the last position, with the same bits.
A sequence that has drawn tokens is no twin, since a beam's may be overwritten with another's.
"""

from array import array
from collections.abc import Callable, Iterable

from ...kernels.ops import BLOCK, NO_WINDOW, Group, Layout
from .blocks import BlockPool, blocks_for, extend_keys
from .groups.full import Columns, Full
from .groups.group import Claim, GroupCache
from .groups.state import State
from .groups.window import Window
from .sequence import Sequence, Step

# A chat's prompt ends with a few tokens, such as `<think>`, that its next turn may leave out.
_PROMPT_TAIL = 16


class CacheManager:
    def __init__(self, groups: Iterable[Group], blocks: int) -> None:
        self.pool = BlockPool(blocks)
        self._groups = _open_groups(list(groups), self.pool)
        # The rest is of this step.
        self._promised = 0  # blocks, to sequences that will take them only in the next
        self._lenders: dict[tuple[bytes, tuple[int, ...]], Sequence] = {}  # by salt and tokens
        self._borrowers: list[Sequence] = []

    def peak(self, length: int) -> int:
        """With this many blocks, a sequence of that length can always go on."""
        return sum(group.peak(length) for group in self._groups)

    def prepare(self) -> list[Sequence]:
        """Returns the sequences that must start afresh.

        The state's group is the last, and goes first: it decides how far back a sequence goes.
        """
        self._promised = 0
        return [sequence for group in reversed(self._groups) for sequence in group.prepare()]

    def open(self, sequence: Sequence) -> Claim | None:
        """Start a sequence as far on as possible, unless its known tokens would not fit."""
        twin = self._find_twin(sequence)
        parent = twin or self._find_start(sequence)
        claims = [group.open(sequence, parent, borrows=bool(twin)) for group in self._groups]
        claim = Claim(sum(each.blocks for each in claims), all(each.ready for each in claims))
        if claim.blocks > self.pool.free - self._promised:
            self.close(sequence)
            return None
        if twin or not claim.ready:
            self._promised += claim.blocks
        if twin:
            sequence.progress.room = sequence.target
            self._borrowers.append(sequence)
        return claim

    def grow(self, sequence: Sequence, count: int, step: Step) -> int:
        """Provide for a span of `count` positions, or for fewer if blocks are short.

        Returns how many. A span is cut no shorter than the end of its first page, or else to 0.
        """
        progress = sequence.progress
        start = progress.computed
        stop = start + count
        least = min(stop, blocks_for(start + 1) * BLOCK)
        free = self.pool.free - self._promised
        while sum(group.need(sequence, stop) for group in self._groups) > free:
            if stop == least:
                return 0
            stop = max((start + stop) // 2 // BLOCK * BLOCK, least)
        for group in self._groups:
            group.grow(sequence, stop, step)
        progress.room = blocks_for(stop) * BLOCK
        if start + 1 < stop == len(sequence.tokens) == sequence.prompt_length and stop % BLOCK != 1:
            self._lenders[sequence.salt, tuple(sequence.tokens)] = sequence
        return stop - start

    def finish(self, step: Step) -> None:
        for group in self._groups:
            group.finish(step)
        self._lenders.clear()
        while self._borrowers:
            self._borrowers.pop().progress.room = 0

    def close(self, sequence: Sequence) -> None:
        for group in self._groups:
            group.close(sequence)
        progress = sequence.progress
        progress.blocks = array("i")  # which tells forks that it is gone
        progress.computed = 0
        progress.room = 0

    def _find_twin(self, sequence: Sequence) -> Sequence | None:
        """If it has one to borrow from, set `computed`. A recurrent state cannot be borrowed."""
        progress = sequence.progress
        last = sequence.prompt_length - 1
        if not self._lenders or not progress.read_from == sequence.target - 1 == last:
            return None
        twin = self._lenders.get((sequence.salt, tuple(sequence.tokens)))
        if not twin or any(group.inherited(twin, last) < last for group in self._groups):
            return None
        progress.computed = last
        progress.keys = twin.progress.keys[: last // BLOCK]
        progress.junctions = twin.progress.junctions
        return twin

    def _find_start(self, sequence: Sequence) -> Sequence | None:
        """Set `computed`, short of any reading. Returns its parent, if it starts from that."""
        progress = sequence.progress
        pages = min(progress.read_from, sequence.target, len(sequence.tokens) - 1) // BLOCK
        last = sequence.prompt_length - 1
        progress.junctions = {pages, last // BLOCK, (last - _PROMPT_TAIL) // BLOCK}
        parent = None
        if (origin := progress.origin) and origin.blocks is origin.parent.progress.blocks:
            progress.computed = self._agreed(
                lambda group, position: group.inherited(origin.parent, position), origin.positions
            )
            parent = origin.parent if progress.computed else None
        if progress.computed >= pages * BLOCK:
            return parent
        keys = progress.keys
        extend_keys(keys, sequence.tokens, sequence.salt, pages)
        parting = max(group.cached(keys, pages) for group in self._groups)
        hit = self._agreed(lambda group, most: group.cached(keys, most), parting)
        progress.junctions |= {hit, parting}
        if hit * BLOCK <= progress.computed:
            return parent
        progress.computed = hit * BLOCK
        return None

    def _agreed(self, reach: Callable[[GroupCache, int], int], most: int) -> int:
        """The furthest that every group reaches. One that falls short sends the others back."""
        while (least := min(reach(group, most) for group in self._groups)) < most:
            most = least
        return most


def peak_of(layout: Layout, length: int) -> int:
    return CacheManager(layout.groups, blocks=0).peak(length)


def blocks_in(layout: Layout, pages: int, length: int = 0) -> int:
    """What `pages` of 64 tokens take in every attention layer, beside one sequence's states.

    It is never too few for a sequence of `length`.
    """
    return max(pages * max(layout.columns, 1) + peak_of(layout, 0), peak_of(layout, length))


def _open_groups(groups: list[Group], pool: BlockPool) -> list[GroupCache]:
    total = sum(group.blocks for group in groups if not group.is_state)
    opened: list[GroupCache] = []
    first = 0
    for group in groups:
        columns = Columns(first, group.blocks, total, cleared=len(groups) > 1)
        first += group.blocks
        if group.is_state:
            opened.append(State(pool, group.blocks))
        elif group.window == NO_WINDOW:
            opened.append(Full(pool, columns))
        else:
            opened.append(Window(pool, columns, group.window))
    return opened
