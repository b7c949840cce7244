"""Start the engine's process, and make sure that it ends with us."""

import asyncio
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


@asynccontextmanager
async def engine_process() -> AsyncIterator[Streams]:
    ours, theirs = socket.socketpair()
    with theirs:
        # -P keeps the working directory off its import path.
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno())]
        process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL)
    try:
        reader, writer = await asyncio.open_connection(sock=ours, limit=2**22)
        try:
            yield reader, writer
        finally:
            writer.close()
    finally:
        process.kill()  # it holds nothing that needs saving
        process.wait()
