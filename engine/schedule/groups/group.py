"""What the cache asks of each of its groups."""

from collections.abc import Iterable
from typing import NamedTuple, Protocol

from ..sequence import Sequence, Step


class Claim(NamedTuple):
    blocks: int  # that a new sequence will still need at once, to get through its known tokens
    ready: bool = True  # if not, it starts from something that this very step computes


class GroupCache(Protocol):
    """One group's entries. A step is a `prepare`, any other calls, and a `finish`.

    A *page* is 64 positions, and a sequence's page r has the key `progress.keys[r]`.
    """

    def peak(self, length: int) -> int:
        """The most blocks that a sequence of this length cannot do without."""

    def prepare(self) -> Iterable[Sequence]:
        """Let go of what the last step has passed. Returns the sequences that must start afresh."""

    def cached(self, keys: list[bytes], pages: int) -> int:
        """After how many of its first pages a sequence could start from what is published."""

    def inherited(self, parent: Sequence, position: int) -> int:
        """The last position, up to this one, at which a fork could start from its parent."""

    def open(self, sequence: Sequence, parent: Sequence | None, borrows: bool) -> Claim:
        """Share what it needs to start at `progress.computed`, and take nothing.

        If it borrows, this step fills the parent's last page, and ours is that one for the step.
        """

    def need(self, sequence: Sequence, stop: int) -> int:
        """The blocks that `grow` would take."""

    def grow(self, sequence: Sequence, stop: int, step: Step) -> None:
        """Provide for a span up to `stop`, and for any more in the page where it ends."""

    def finish(self, step: Step) -> None: ...

    def close(self, sequence: Sequence) -> None: ...
