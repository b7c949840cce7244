"""Build a text from tokens' bytes, ending it at a stop string."""

import codecs
import copy
from collections.abc import Sequence
from typing import Self


class TextStream:
    """`text[:settled]` never changes, so it can be sent while more is to come."""

    def __init__(self, stops: Sequence[str] = (), keep_stop: bool = False) -> None:
        self.text = ""
        self._stops = stops
        self._keep_stop = keep_stop
        self._closed = False
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def fork(self) -> Self:
        twin = copy.copy(self)
        twin._decoder = copy.copy(self._decoder)
        return twin

    def add(self, piece: bytes, may_stop: bool = True) -> bool:
        """Append a token. True if that completed a stop string, which closes the text."""
        before = len(self.text)
        self.text += self._decoder.decode(piece)
        if not (self._stops and may_stop):
            return False
        found = [
            (start, start + len(stop))
            for stop in self._stops
            if (start := self.text.find(stop, max(0, before - len(stop) + 1))) >= 0
        ]
        if found:
            start, end = min(found)
            self.text = self.text[: end if self._keep_stop else start]
            self._closed = True
        return self._closed

    def close(self) -> None:
        """End the text. A character that was cut short becomes U+FFFD."""
        if not self._closed:
            self.text += self._decoder.decode(b"", final=True)
            self._closed = True

    @property
    def settled(self) -> int:
        """The text's length, less any ending that could grow into a stop string."""
        settled = len(self.text)
        for stop in () if self._closed or self._keep_stop else self._stops:
            start = self.text.find(stop[0], max(0, len(self.text) - len(stop) + 1))
            while 0 <= start < settled and not stop.startswith(self.text[start:]):
                start = self.text.find(stop[0], start + 1)
            if start >= 0:
                settled = min(settled, start)
        return settled
