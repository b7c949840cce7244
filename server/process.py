"""Start the engine's process, and make sure that it ends with us."""

import asyncio
import os
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]


def _environment() -> dict[str, str]:
    # By default an idle OpenMP thread spins for milliseconds. Where cores are shared, that starves
    # the thread that it waits for. OpenMP reads this once, when torch is imported.
    brief_spin = {} if "OMP_WAIT_POLICY" in os.environ else {"GOMP_SPINCOUNT": "2000"}
    return {**brief_spin, **os.environ}


@asynccontextmanager
async def engine_process() -> AsyncIterator[Streams]:
    ours, theirs = socket.socketpair()
    with theirs:
        # -P keeps the working directory off its import path.
        command = [sys.executable, "-P", "-m", f"{__package__}.worker", str(theirs.fileno())]
        process = subprocess.Popen(
            command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, env=_environment()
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
