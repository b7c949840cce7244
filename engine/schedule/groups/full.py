"""Full attention: a sequence holds an entry for each page, and publishes those that are final."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import NamedTuple

from ....kernels.ops import BLOCK, SCRATCH_BLOCK
from ..blocks import BlockPool, Entry, blocks_for, extend_keys
from ..sequence import Sequence, Step
from .group import Claim


class Columns(NamedTuple):
    """A group's place in each row of `progress.blocks`."""

    first: int
    width: int
    total: int
    cleared: bool  # a block may hold another group's bytes, and attention must find finite ones


@dataclass(slots=True)
class Table:
    first: int  # the page of the first entry
    entries: list[Entry]
    published: int  # leading pages that have been offered to the prefix cache
    original: Entry | None = None  # a parent's partly filled entry, which the next one copies
    borrowed: int | None = None  # a page whose entry is a twin's, until we must write it again

    @property
    def end(self) -> int:
        return self.first + len(self.entries)


class Full:
    def __init__(self, pool: BlockPool, columns: Columns) -> None:
        self._pool = pool
        self._columns = columns
        self._published: dict[bytes, Entry] = {}
        self._tables: dict[Sequence, Table] = {}
        self._unsettled: dict[Sequence, None] = {}  # with a page before their last to publish
        self._copied: list[Entry] = []  # in this step

    def peak(self, length: int) -> int:
        return blocks_for(length) * self._columns.width

    def prepare(self) -> Iterable[Sequence]:
        for sequence in list(self._unsettled):
            table = self._tables[sequence]
            self._publish(sequence, table, sequence.progress.computed)
            self._let_go(sequence, table)
            if table.published + 1 >= table.end:
                del self._unsettled[sequence]
        return ()

    def cached(self, keys: list[bytes], pages: int) -> int:
        return len(list(takewhile(self._published.__contains__, islice(keys, pages))))

    def inherited(self, parent: Sequence, position: int) -> int:
        return position if self._tables[parent].first <= self._first(position // BLOCK) else 0

    def open(self, sequence: Sequence, parent: Sequence | None, borrows: bool) -> Claim:
        pages, rest = divmod(sequence.progress.computed, BLOCK)
        table = self._tables[sequence] = Table(self._first(pages), [], published=pages)
        if parent is None:
            keys = sequence.progress.keys[table.first : pages]
            shared = [self._published[key] for key in keys]
        else:
            theirs = self._tables[parent]
            shared = theirs.entries[table.first - theirs.first : pages - theirs.first]
            if borrows:
                shared.append(theirs.entries[pages - theirs.first])
                table.borrowed = pages
            elif rest:  # both sequences will write to this page, so each needs its own
                table.original = theirs.entries[pages - theirs.first]
        self._pool.share(shared)
        self._append(sequence, table, shared)
        return Claim(self.need(sequence, sequence.target))

    def need(self, sequence: Sequence, stop: int) -> int:
        table = self._tables[sequence]
        is_borrowed = table.borrowed == sequence.progress.computed // BLOCK
        missing = self._end(sequence, stop) - table.end + is_borrowed
        return max(missing, 0) * self._columns.width

    def grow(self, sequence: Sequence, stop: int, step: Step) -> None:
        table = self._tables[sequence]
        columns = self._columns
        if table.borrowed == sequence.progress.computed // BLOCK:
            table.borrowed = None
            table.original = table.entries.pop()
            self._copied.append(table.original)
        missing = range(table.end, self._end(sequence, stop))
        taken = [self._pool.take(columns.width) for _ in missing]
        self._append(sequence, table, taken)
        if columns.cleared:
            for entry in taken:
                step.clears.extend(entry.blocks)
        if original := table.original:
            step.copies.extend(zip(original.blocks, taken[0].blocks, strict=True))
            self._pool.share([original])
            self._copied.append(original)
            table.original = None
        self._publish(sequence, table, stop)
        self._unsettled[sequence] = None

    def finish(self, step: Step) -> None:
        self._pool.release(self._copied)
        self._copied.clear()

    def close(self, sequence: Sequence) -> None:
        table = self._tables.pop(sequence)
        self._unsettled.pop(sequence, None)
        self._publish(sequence, table, sequence.progress.computed)
        self._pool.release(reversed(table.entries))  # a prefix's tail is evicted before its head

    def _first(self, page: int) -> int:
        """The first page that the positions of this one attend to."""
        return 0

    def _end(self, sequence: Sequence, stop: int) -> int:
        """The pages to hold for a span: those of every known token, as it will keep them all."""
        return blocks_for(sequence.target)

    def _let_go(self, sequence: Sequence, table: Table) -> None:
        """Release the pages that will not be attended to again."""

    def _publish(self, sequence: Sequence, table: Table, computed: int) -> None:
        """Offer the pages that are final. `rewind` may yet take back the last token's position."""
        final = min(computed, len(sequence.tokens) - 1) // BLOCK
        if final > table.published:
            keys = sequence.progress.keys
            extend_keys(keys, sequence.tokens, sequence.salt, final)
            for page in range(table.published, final):
                entry = table.entries[page - table.first]
                if page != table.borrowed:  # its owner may not have finished with it
                    self._pool.publish(entry, self._published, keys[page])
            table.published = final

    def _append(self, sequence: Sequence, table: Table, entries: list[Entry]) -> None:
        blocks = sequence.progress.blocks
        first, width, total, _ = self._columns
        start = table.end * total + first
        table.entries += entries
        blocks.extend([SCRATCH_BLOCK] * (table.end * total - len(blocks)))
        for entry in entries:
            blocks[start : start + width] = entry.blocks
            start += total
