"""A streaming HTTP client that does almost nothing while it measures.

Each request has a connection of its own. As bytes arrive they are only stamped and kept, and the
events are decoded afterwards. Many streams are shared out over several processes, whose stamps all
come from the system's one monotonic clock.
"""

import asyncio
import math
import os
import pickle
import ssl
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from urllib.parse import urlsplit

import httptools

from .latency import Reply, StreamError, read_reply

_STREAMS_A_PROCESS = 32
_TIMEOUT = 1800  # seconds for one reply


@dataclass(frozen=True)
class Post:
    url: str
    headers: dict[str, str]
    body: bytes
    due: float = 0.0  # seconds into the run


def send_all(posts: Sequence[Post], concurrency: int, processes: int | None = None) -> list[Reply]:
    """The replies, in order, with at most `concurrency` open at once."""
    lanes = min(concurrency, len(posts))
    usual = min(math.ceil(lanes / _STREAMS_A_PROCESS), max(1, (os.cpu_count() or 1) // 2))
    if (count := min(processes or usual, lanes)) == 1:
        return asyncio.run(_send(posts, lanes))
    # A process takes posts in proportion to its lanes, and in turn, so that the order is kept.
    shares = [[i for i in range(len(posts)) if i % lanes % count == n] for n in range(count)]
    jobs = [([posts[i] for i in s], len(range(n, lanes, count))) for n, s in enumerate(shares)]
    replies: dict[int, Reply] = {}
    for share, outcome in zip(shares, _in_processes(jobs), strict=True):
        if isinstance(outcome, StreamError):
            raise outcome
        replies.update(zip(share, outcome, strict=True))
    return [replies[i] for i in range(len(posts))]


def _in_processes(jobs: list[tuple[list[Post], int]]) -> list[list[Reply] | StreamError]:
    """Not `multiprocessing`, which would fork the caller's GPU state or rerun its script."""
    command = [sys.executable, "-c", f"from {__name__} import work; work()"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with ExitStack() as stack:
        workers = []
        for _ in jobs:
            workers.append(stack.enter_context(subprocess.Popen(command, env=environment, **pipes)))
            stack.callback(workers[-1].kill)
        for worker, job in zip(workers, jobs, strict=True):
            pickle.dump(job, worker.stdin)
            worker.stdin.flush()
        for worker in workers:
            worker.stdout.readline()  # it is ready
        for worker in workers:
            worker.stdin.close()  # so all start together
        return [pickle.load(worker.stdout) for worker in workers]


def work() -> None:
    """The other side of `_in_processes`."""
    posts, lanes = pickle.load(sys.stdin.buffer)
    print(flush=True)
    sys.stdin.buffer.read()
    try:
        outcome: list[Reply] | StreamError = asyncio.run(_send(posts, lanes))
    except StreamError as error:
        outcome = error
    pickle.dump(outcome, sys.stdout.buffer)
    sys.stdout.buffer.flush()


async def _send(posts: Sequence[Post], lanes: int) -> list[Reply]:
    secure = any(post.url.startswith("https:") for post in posts)
    tls = ssl.create_default_context() if secure else None
    streams = [_Stream(post) for post in posts]
    waiting = iter(streams)
    began = time.monotonic()

    async def lane() -> None:
        for stream in waiting:
            await asyncio.sleep(began + stream.post.due - time.monotonic())
            await stream.run(tls)

    await asyncio.gather(*(lane() for _ in range(lanes)))
    return [read_reply(stream.sent, stream.pieces) for stream in streams]


class _Stream(asyncio.Protocol):
    """asyncio calls the protocol's methods, and httptools those that start with `on_`."""

    def __init__(self, post: Post) -> None:
        self.post = post
        self.sent = 0.0
        self.pieces: list[tuple[float, bytes]] = []  # of the body, each with when it came
        self._parser = httptools.HttpResponseParser(self)
        self._ended = asyncio.Event()

    async def run(self, tls: ssl.SSLContext | None) -> None:
        url = urlsplit(self.post.url)
        loop = asyncio.get_running_loop()
        headers = self.post.headers | {
            "Host": url.netloc,
            "Content-Type": "application/json",
            "Content-Length": str(len(self.post.body)),
            "Connection": "close",
        }
        head = f"POST {url.path} HTTP/1.1", *map(": ".join, headers.items()), "", ""
        port = url.port or (443 if tls else 80)
        self.sent = time.monotonic()
        try:
            async with asyncio.timeout(_TIMEOUT):
                transport, _ = await loop.create_connection(
                    lambda: self, url.hostname, port, ssl=tls
                )
                try:
                    transport.write("\r\n".join(head).encode() + self.post.body)
                    await self._ended.wait()
                finally:
                    transport.abort()
        except OSError as error:  # a timeout is one
            raise StreamError(f"no reply from {self.post.url}: {error!r}") from error
        if (status := self._parser.get_status_code()) != 200:
            detail = b"".join(piece for _, piece in self.pieces)[:300].decode(errors="replace")
            raise StreamError(f"{self.post.url} answered {status or 'nothing'}: {detail}")

    def data_received(self, data: bytes) -> None:
        self._parser.feed_data(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended.set()

    def on_body(self, piece: bytes) -> None:
        self.pieces.append((time.monotonic(), piece))

    def on_message_complete(self) -> None:
        self._ended.set()
