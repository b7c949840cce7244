"""A private file of lines. Once `append` returns, its line is whole and on the disk.

The file is opened and locked for each line. So threads and processes can share it, and it can be
rotated by renaming.
"""

import errno
import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ...kernels.errors import StartupError

_OWNER_ALONE = 0o600
_BUFFER = 2**18  # bytes; most lines take one write


@dataclass(frozen=True)
class Journal:
    path: Path

    @classmethod
    def create(cls, name: str) -> Self:
        """Make the file unless it exists, and refuse one that cannot be appended to."""
        journal = cls(Path(os.path.expanduser(name)).absolute())
        try:
            with journal._opened():
                return journal
        except OSError as error:
            raise StartupError(f"cannot record to {journal.path}: {error.strerror}") from error

    def append(self, *pieces: bytes) -> None:
        """Write one line. Blocks. Raises OSError, and then leaves no part of it behind."""
        with self._opened() as (descriptor, on_disk):
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            size = os.fstat(descriptor).st_size
            if size and os.pread(descriptor, 1, size - 1) != b"\n":  # a crash cut a line short
                pieces = b"\n", *pieces
            try:
                with open(descriptor, "ab", buffering=_BUFFER, closefd=False) as file:
                    file.writelines(pieces)
            except OSError:
                with suppress(OSError):  # or else the next line starts with a line feed
                    os.ftruncate(descriptor, size)
                raise
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # first, so that lines can share a flush
            if on_disk:
                os.fsync(descriptor)

    @contextmanager
    def _opened(self) -> Iterator[tuple[int, bool]]:
        """The descriptor, and whether it is a file's and not a device's."""
        descriptor = os.open(self.path, os.O_RDWR | os.O_APPEND | os.O_CREAT, _OWNER_ALONE)
        try:
            mode = os.fstat(descriptor).st_mode
            if stat.S_ISFIFO(mode):
                raise OSError(errno.ESPIPE, "it is a pipe, whose lines a crash could lose")
            if stat.S_ISREG(mode) and mode & (stat.S_IRWXG | stat.S_IRWXO):
                os.fchmod(descriptor, _OWNER_ALONE)
            yield descriptor, stat.S_ISREG(mode)
        finally:
            os.close(descriptor)
