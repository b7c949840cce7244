"""Read a text that is still arriving. A reader is a generator that yields when it needs more."""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from .stages import may_start

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], object]


class Cursor:
    def __init__(self) -> None:
        self.text = ""  # what has arrived and is not yet read

    def peek(self) -> Reading[str]:
        while not self.text:
            yield
        return self.text[0]

    def take(self, count: int = 1) -> Reading[str]:
        while len(self.text) < count:
            yield
        taken = self.text[:count]
        self.text = self.text[count:]
        return taken

    def skip(self, expected: str) -> Reading[bool]:
        """Take it if it comes next."""
        while len(self.text) < len(expected) and expected.startswith(self.text):
            yield
        found = self.text.startswith(expected)
        self.text = self.text.removeprefix(expected)
        return found

    def run(self, characters: re.Pattern[str], sink: Sink) -> Reading[None]:
        """Pass on the longest run that the pattern matches."""
        while True:
            if found := characters.match(self.text):
                sink(found[0])
                self.text = self.text[found.end() :]
            if self.text:
                return
            yield

    def until(self, *ends: str, sink: Sink = len) -> Reading[str]:
        """Pass on all before the first of the ends, and take that too. Gives which it was."""
        while not (found := [(at, end) for end in ends if (at := self.text.find(end)) >= 0]):
            settled = min(may_start(end, self.text) for end in ends)
            sink(self.text[:settled])
            self.text = self.text[settled:]
            yield
        at, end = min(found)
        sink(self.text[:at])
        self.text = self.text[at + len(end) :]
        return end
