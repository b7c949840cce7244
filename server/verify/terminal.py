"""What `verify` and `diff` put on a terminal besides their reports."""

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from rich.console import Console
from rich.progress import Progress, TextColumn

from ..logs import escaped

_LONGEST = 600  # characters of a detail, which may quote the record


class Bar:
    def __init__(self, title: str, size: int | None) -> None:
        """`size` is the bytes of all the lines, if that is known."""
        console = Console(stderr=True)
        self._records = 0
        self._bar = Progress(
            *Progress.get_default_columns(),
            TextColumn("{task.fields[records]} records"),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            redirect_stdout=sys.stdout.isatty(),  # above the bar, but never away from a file
        )
        self._task = self._bar.add_task(title, total=size, records=0)

    @contextmanager
    def shown(self) -> Iterator[None]:
        """Loading a model has bars of its own."""
        with self._bar:
            yield

    def advance(self, size: int) -> None:
        self._records += 1
        self._bar.update(self._task, advance=size, records=self._records)


def size_of(file: IO[bytes]) -> int | None:
    """None for a pipe, and for a file that is unpacked as it is read."""
    return os.fstat(file.fileno()).st_size or None if isinstance(file, io.BufferedReader) else None


def harmless(text: str) -> str:
    """A record can neither steer the terminal, nor forge a line of the report."""
    encoding = sys.stdout.encoding or "utf-8"
    return escaped(text[:_LONGEST]).encode(encoding, "backslashreplace").decode(encoding)
