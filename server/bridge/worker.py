"""The engine's process. It lives exactly as long as its socket to the server."""

import gc
import logging
import os
import socket
import threading
from queue import SimpleQueue
from typing import Any, NoReturn, assert_never

from ...engine.children import resume_collecting
from ...engine.engine import Engine
from ...engine.intake import Intake
from ...engine.ranks.group import RankLost
from ...engine.start.startup import start_engine
from ...kernels.errors import StartupError
from ..logs import configure_logging
from . import channel

_log = logging.getLogger(__name__)

_UNDELIVERED = 2  # reports: one that the server is working on, and the next


def main(descriptor: str) -> None:
    configure_logging()
    connection = socket.socket(fileno=int(descriptor))
    connection.set_inheritable(False)
    inbox: SimpleQueue[Any] = SimpleQueue()
    threading.Thread(target=_listen, args=(connection, inbox), daemon=True).start()

    def share(intake: Intake) -> None:
        connection.sendall(channel.frame(intake))
        resume_collecting()

    try:
        engine = start_engine(inbox.get(), share, _give_up)
    except Exception as error:
        connection.sendall(channel.frame(_explained(error)))
        return
    gc.freeze()  # or each full collection would walk every object that torch has made
    connection.sendall(channel.frame(engine.provenance))
    try:
        _serve(engine, connection, inbox)
    except RankLost as error:
        _give_up(str(error))


def _explained(error: Exception) -> StartupError:
    """Only what cannot be a mistake in set-up gets a traceback."""
    if isinstance(error, StartupError):
        return error
    if not isinstance(error, OSError | MemoryError):
        _log.error("The engine failed while starting", exc_info=error)
    return StartupError(f"the engine cannot start: {type(error).__name__}: {error}")


def _serve(engine: Engine, connection: socket.socket, inbox: SimpleQueue[channel.Command]) -> None:
    """While the server is behind, streams get fewer and longer chunks, and nothing slows down."""
    undelivered = 0
    while True:
        commands = [] if engine.busy else [inbox.get()]
        commands += [inbox.get() for _ in range(inbox.qsize())]
        for command in commands:
            match command:
                case channel.Submit(requests):
                    for request in requests:
                        engine.add(request)
                case channel.Abort(request_ids):
                    for request_id in request_ids:
                        engine.abort(request_id)
                case channel.Delivered():
                    undelivered -= 1
                case _:
                    assert_never(command)
        updates = engine.step(hold=undelivered >= _UNDELIVERED)
        undelivered += bool(updates)
        connection.sendall(channel.frame(channel.Report(updates, engine.milestones, engine.stats)))


def _give_up(reason: str) -> NoReturn:
    """The server then fails its open requests and exits."""
    _log.error("Stopping: %s", reason)
    os._exit(1)


def _listen(connection: socket.socket, inbox: SimpleQueue[Any]) -> None:
    stream = connection.makefile("rb")
    try:
        while True:
            inbox.put(channel.read(stream))
    finally:  # the server has gone, however it went; this also cuts short a long start-up
        os._exit(0)
