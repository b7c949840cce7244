"""Build a text from tokens' bytes, ending it at a stop string.

A stop string matches the text. One that holds a special token also matches where that token was
drawn, even if the text leaves it out.
"""

import codecs
import copy
from collections.abc import Sequence
from typing import NamedTuple, Self

_Match = tuple[int, int, str]  # a stop string, after its start and its end


class _Spelt(NamedTuple):
    """The text's last characters with skipped tokens spelt out, for the stops that hold one."""

    stops: Sequence[str]
    tail: str
    places: Sequence[int]  # in the text: where each character starts, and where the last ends


class TextStream:
    """A token costs the same however long the text is."""

    def __init__(self, stops: Sequence[str] = (), keep_stop: bool = False) -> None:
        self.length = 0
        self.stop: str | None = None  # the one that ended the text
        self._stops = stops
        self._keep_stop = keep_stop
        self._closed = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._parts: list[str] = []  # the text from `_taken` on
        self._taken = 0
        self._reach = max(map(len, stops), default=0)
        self._tail = ""  # at least as much of the text as the longest stop
        self._spelt: _Spelt | None = None

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._decoder = copy.copy(self._decoder)
        twin._parts = self._parts.copy()
        return twin

    def add(self, piece: bytes, may_stop: bool = True) -> bool:
        """Append a token. True if that completed a stop string, which closes the text."""
        new = self._decoder.decode(piece)
        self._parts.append(new)
        self.length += len(new)
        if not self._stops:
            return False
        tail = self._tail = self._tail[-self._reach :] + new
        found = _matches(self._stops, tail, len(new), self.length - len(tail))
        if self._spelt is not None:
            ends = range(self.length - len(new) + 1, self.length + 1)
            found += self._spell(self._spelt, new, ends)
        return self._end_at(min(found)) if found and may_stop else False

    def skip(self, piece: bytes, may_stop: bool = True) -> bool:
        """Like `add`, for a special token that the text leaves out."""
        name = piece.decode(errors="replace")
        holders = [stop for stop in self._stops if name in stop]
        if not (name and holders):
            return False
        places = range(self.length - len(self._tail), self.length + 1)
        spelt = self._spelt or _Spelt((), self._tail, places)
        spelt = spelt._replace(stops=sorted({*spelt.stops, *holders}))
        found = self._spell(spelt, name, [self.length] * len(name))
        return self._end_at(min(found)) if found and may_stop else False

    def close(self) -> None:
        """End the text. A character that was cut short becomes U+FFFD."""
        if not self._closed:
            self._parts.append(rest := self._decoder.decode(b"", final=True))
            self.length += len(rest)
            self._closed = True

    def take(self) -> str:
        """The text since the last call, less any ending that could grow into a stop string."""
        settled = self.length
        if self._stops and not (self._closed or self._keep_stop):
            settled -= len(self._tail) - _undecided(self._stops, self._tail)
            if spelt := self._spelt:
                settled = min(settled, spelt.places[_undecided(spelt.stops, spelt.tail)])
        text = "".join(self._parts)
        count = settled - self._taken
        self._parts = [text[count:]]
        self._taken = settled
        return text[:count]

    def _spell(self, spelt: _Spelt, new: str, ends: Sequence[int]) -> list[_Match]:
        tail = spelt.tail[-self._reach :] + new
        places = [*spelt.places[-self._reach - 1 :], *ends]
        self._spelt = _Spelt(spelt.stops, tail, places)
        found = _matches(spelt.stops, tail, len(new), 0)
        return [(places[start], places[end], stop) for start, end, stop in found]

    def _end_at(self, match: _Match) -> bool:
        start, end, self.stop = match
        self.length = end if self._keep_stop else start
        self._closed = True
        return True


def _matches(stops: Sequence[str], tail: str, new: int, offset: int) -> list[_Match]:
    """The stops that end in the last `new` characters. `tail` starts at `offset`."""
    old = len(tail) - new
    return [
        (offset + at, offset + at + len(stop), stop)
        for stop in stops
        if (at := tail.find(stop, max(0, old - len(stop) + 1))) >= 0
    ]


def _undecided(stops: Sequence[str], tail: str) -> int:
    """Where the longest ending that could grow into a stop starts."""
    first = len(tail)
    for stop in stops:
        at = tail.find(stop[0], max(0, len(tail) - len(stop) + 1))
        while 0 <= at < first and not stop.startswith(tail[at:]):
            at = tail.find(stop[0], at + 1)
        if at >= 0:
            first = min(first, at)
    return first
