"""Read a file of records one line at a time, and set lines aside for later."""

import codecs
import pickle
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from typing import IO

from ..record.format import Record, RecordError
from .verdict import Line

MAX_LINE_BYTES = 256 * 2**20


def read_lines(file: IO[bytes]) -> Iterator[Line]:
    """The lines that are not blank."""
    for number in count(1):
        rest = data = file.readline(MAX_LINE_BYTES + 1)
        if not (size := len(data)):
            return
        if size > MAX_LINE_BYTES:
            while not rest.endswith(b"\n") and (rest := file.readline(2**20)):
                size += len(rest)
            yield Line(number, size, None)
        elif data.removeprefix(codecs.BOM_UTF8).strip():
            yield Line(number, size, data)


def record_on(line: Line) -> Record:
    if line.data is None:
        raise RecordError(f"longer than the limit of {MAX_LINE_BYTES} bytes")
    return Record.parse(line.data)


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
