"""Start the engine's process, and make sure that it ends with us."""

import asyncio
import gc
import socket
import subprocess
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager

from ...engine.children import resume_collecting, start_child

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@contextmanager
def starting() -> Iterator[None]:
    """For slow imports, which take a quarter less time without the garbage collector."""
    gc.disable()
    try:
        yield
    finally:
        resume_collecting()


@asynccontextmanager
async def engine_process() -> AsyncIterator[Streams]:
    ours, theirs = socket.socketpair()
    with theirs:
        descriptor = theirs.fileno()
        process = start_child(
            f"{__package__}.worker",
            str(descriptor),
            pass_fds=[descriptor],
            stdin=subprocess.DEVNULL,
        )
    try:
        reader, writer = await asyncio.open_connection(sock=ours, limit=2**22)
        try:
            yield reader, writer
        finally:
            writer.close()
    finally:
        process.kill()  # it holds nothing that needs saving
        process.wait()
