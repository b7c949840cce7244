"""The queue for slots, in which calls take turns. So one with many prompts holds up no other."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from itertools import chain

from .sequence import Sequence


class Turns:
    """Sequences that are under way come first. Then each call starts `turn` of its own, in order.

    A turn is several sequences, so that a request's candidates mostly start together and share
    their prompt.
    """

    def __init__(self, turn: int) -> None:
        self._turn = turn
        self._taken = 0  # of the first call's turn
        self._under_way: OrderedDict[Sequence, None] = OrderedDict()
        self._calls: OrderedDict[Hashable, OrderedDict[Sequence, None]] = OrderedDict()
        self._call_of: dict[Sequence, Hashable] = {}

    def __len__(self) -> int:
        return len(self._under_way) + len(self._call_of)

    def __iter__(self) -> Iterator[Sequence]:
        """Starts with the sequence that is next."""
        return chain(self._under_way, chain.from_iterable(self._calls.values()))

    def add(self, sequence: Sequence, call: Hashable) -> None:
        self._calls.setdefault(call, OrderedDict())[sequence] = None
        self._call_of[sequence] = call

    def put_first(self, sequence: Sequence) -> None:
        self._under_way[sequence] = None
        self._under_way.move_to_end(sequence, last=False)

    def start(self, sequence: Sequence) -> None:
        """Remove the sequence that is next, and count it against its call's turn."""
        if sequence in self._call_of:
            self._taken += 1
        self.remove(sequence)
        if self._taken == self._turn:
            self._calls.move_to_end(next(iter(self._calls)))
            self._taken = 0

    def remove(self, sequence: Sequence) -> None:
        if sequence not in self._call_of:
            self._under_way.pop(sequence, None)
            return
        call = self._call_of.pop(sequence)
        del self._calls[call][sequence]
        if not self._calls[call]:
            if call == next(iter(self._calls)):
                self._taken = 0
            del self._calls[call]
