"""Follow each writer's chain through a file, in the order of its lines."""

from collections.abc import Mapping
from typing import Any

from ..record.chain import Link


class Chains:
    def __init__(self, whole: bool) -> None:
        """Unless the file is `whole`, each line is checked against its own digest alone."""
        self.lines = 0  # that have a link
        self._whole = whole
        self._last: dict[str, tuple[int, Link]] = {}  # by writer, with its line's number

    def problem(self, number: int, link: Link, fields: Mapping[str, Any]) -> str | None:
        self.lines += 1
        misplaced = self._follow(number, link) if self._whole else None
        return misplaced if link.seals(fields) else "the line was edited after it was written"

    def _follow(self, number: int, link: Link) -> str | None:
        if link.writer not in self._last:
            self._last[link.writer] = number, link
            return _missing(link.index, "before it") if link.index else None
        before, last = self._last[link.writer]
        if link.index == last.index:
            return f"it repeats line {before}"
        if link.index < last.index:
            return f"it is out of order: it was written before line {before}"
        self._last[link.writer] = number, link
        if skipped := link.index - last.index - 1:
            return _missing(skipped, f"after line {before}")
        return None if link.previous == last.digest else f"line {before} is not the one it followed"


def _missing(count: int, place: str) -> str:
    lines = "1 line of its writer is" if count == 1 else f"{count} lines of its writer are"
    return f"{lines} missing {place} (for lines picked by hand, pass --excerpt)"
