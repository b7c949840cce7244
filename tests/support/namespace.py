"""The first process in a test cluster's namespaces: `python namespace.py FOLDER`.

It starts Ray, runs FOLDER/serve.yaml, and relays FOLDER/http to Serve's port, which cannot be
reached from outside. When it ends, the kernel ends every other process in the namespace.
"""

import asyncio
import fcntl
import os
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress

SIOCSIFFLAGS = 0x8914
IFF_UP = 1


def bring_up_loopback():
    assert os.getpid() == 1 and [name for _, name in socket.if_nameindex()] == ["lo"]
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


async def copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(2**16):
            writer.write(data)
    writer.close()


async def relay(path):
    async def connect(reader, writer):
        try:
            inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", 8000)
        except OSError:
            writer.close()
        else:
            await asyncio.gather(copy(reader, inner_writer), copy(inner_reader, writer))

    await (await asyncio.start_unix_server(connect, path)).serve_forever()


def main(folder):
    bring_up_loopback()
    threading.Thread(target=asyncio.run, args=[relay(f"{folder}/http")], daemon=True).start()
    head = [sys.executable, "-m", "isotoken.server.cluster.head"]
    subprocess.run([*head, *sys.argv[2:]], check=True)
    serve = [sys.executable, "-c", "from ray.serve.scripts import cli; cli()"]
    running = subprocess.Popen([*serve, "run", "--address=auto", f"{folder}/serve.yaml"])
    while os.wait()[0] != running.pid:  # orphans are ours to reap
        pass


if __name__ == "__main__":
    main(sys.argv[1])
