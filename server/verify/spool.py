"""Set lines aside for later."""

import pickle
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO

from ..lines import Line


class Spool:
    """Lines that wait in a nameless temporary file, since the input may be a pipe."""

    def __init__(self) -> None:
        self._file: IO[bytes] | None = None

    def add(self, line: Line) -> None:
        self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
        pickle.dump(line, self._file)

    def drain(self) -> Iterator[Line]:
        if self._file is not None:
            with self._file as file, suppress(EOFError):
                file.seek(0)
                while True:
                    yield pickle.load(file)
