"""A sliding window: like full attention, but a sequence takes pages late and lets them go early.

It holds the window before its first page that is not final, and takes the rest span by span. A
passed entry stays published, but is the first to be evicted unless a junction's window needs it.
"""

from array import array

from ....kernels.ops import SCRATCH_BLOCK
from ..blocks import BlockPool, blocks_for
from ..sequence import Sequence
from .full import Columns, Full, Table
from .group import Claim


class Window(Full):
    def __init__(self, pool: BlockPool, columns: Columns, window: int) -> None:
        super().__init__(pool, columns)
        self._behind = blocks_for(window - 1)  # pages before its own that a position attends to
        self._scratch = array("i", [SCRATCH_BLOCK] * columns.width)

    def peak(self, length: int) -> int:
        """Spans can be cut at each page's end, but may run into a page before the last is final."""
        return min(blocks_for(length), self._behind + 2) * self._columns.width

    def cached(self, keys: list[bytes], pages: int) -> int:
        page = pages
        while page > self._first(pages):
            page -= 1
            if keys[page] not in self._published:
                pages = page
        return pages

    def open(self, sequence: Sequence, parent: Sequence | None, borrows: bool) -> Claim:
        """What it passes pays for what it takes, unless others hold that too."""
        whole = super().open(sequence, parent, borrows).blocks
        own = sum(len(entry.blocks) for entry in self._tables[sequence].entries if entry.users == 1)
        return Claim(min(whole, self.peak(sequence.target) - own))

    def _first(self, page: int) -> int:
        return max(page - self._behind, 0)

    def _end(self, sequence: Sequence, stop: int) -> int:
        return blocks_for(stop)

    def _let_go(self, sequence: Sequence, table: Table) -> None:
        progress = sequence.progress
        first, width, total, _ = self._columns
        passed = table.entries[: self._first(table.published) - table.first]
        self._pool.release(passed)
        for page, entry in enumerate(passed, table.first):
            start = page * total + first
            progress.blocks[start : start + width] = self._scratch
            if not any(page < junction <= page + self._behind for junction in progress.junctions):
                self._pool.demote(entry)
        del table.entries[: len(passed)]
        table.first += len(passed)
