"""The engine's process. It lives exactly as long as its socket to the server."""

import gc
import logging
import os
import socket
import threading
from collections import deque
from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from queue import SimpleQueue
from typing import Any, NoReturn, assert_never

from ...engine.adapters.adapter import Adapter
from ...engine.adapters.errors import AdapterError, UnknownAdapter
from ...engine.adapters.loaded import Loaded
from ...engine.children import resume_collecting
from ...engine.engine import Engine
from ...engine.errors import ControlError
from ...engine.intake import Intake
from ...engine.ranks.group import RankLost
from ...engine.start.assembly import Chore
from ...engine.start.startup import start_engine
from ...engine.stats import Milestones
from ...kernels.errors import StartupError
from ..logs import configure_logging
from . import channel, commands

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

    chores: list[Chore] = []
    try:
        engine = start_engine(inbox.get(), share, _give_up, chores.append)
    except Exception as error:
        connection.sendall(channel.frame(_explained(error)))
        return
    gc.freeze()  # or each full collection would walk every object that torch has made
    connection.sendall(channel.frame(state_of(engine)))
    try:
        _Loop(engine, connection, chores).run(inbox)
    except RankLost as error:
        _give_up(str(error))


def _explained(error: Exception) -> StartupError:
    """Only what cannot be a mistake in set-up gets a traceback."""
    if isinstance(error, StartupError):
        return error
    if not isinstance(error, OSError | MemoryError):
        _log.error("The engine failed while starting", exc_info=error)
    return StartupError(f"the engine cannot start: {type(error).__name__}: {error}")


class _Loop:
    """While the server is behind, streams get fewer and longer chunks, and nothing slows down."""

    def __init__(
        self, engine: Engine, connection: socket.socket, chores: Iterable[Chore] = ()
    ) -> None:
        self._engine = engine
        self._connection = connection
        self._chores = deque(chores)
        self._commands: deque[commands.Command] = deque()
        self._reading: Future[tuple[Loaded, Adapter]] | None = None  # for the first command
        self._frozen = False
        self._undelivered = 0

    def run(self, inbox: SimpleQueue[channel.Message]) -> NoReturn:
        engine = self._engine
        while True:
            while self._chores and not self._stepping and inbox.empty():
                self._chores.popleft()()
            if not self._stepping:
                self._take(inbox.get())
            for _ in range(inbox.qsize()):
                self._take(inbox.get())
            updates = []
            milestones = Milestones()
            if self._stepping:
                updates = engine.step(hold=self._undelivered >= _UNDELIVERED)
                milestones = engine.milestones
            self._undelivered += bool(updates)
            self._send(channel.Report(updates, milestones, engine.stats))
            while self._commands and not self._must_wait(self._commands[0]):
                self._send(self._outcome(self._commands.popleft()))
                self._reading = None

    @property
    def _stepping(self) -> bool:
        awaited = bool(self._commands) and isinstance(self._commands[0], commands.NeedsIdle)
        return self._engine.busy and (awaited or not self._frozen)

    def _must_wait(self, command: commands.Command) -> bool:
        """On a GPU, a step may still be in flight when the last request has ended."""
        if isinstance(command, commands.LoadAdapter):  # with no step to take, `_obey` can block
            return self._stepping and not self._read(command).done()
        return isinstance(command, commands.NeedsIdle) and self._engine.busy

    def _read(self, command: commands.LoadAdapter) -> Future[tuple[Loaded, Adapter]]:
        """Beside the steps, on a thread that ends with it, and so do any that torch starts."""
        if self._reading is None:
            reader = ThreadPoolExecutor(1)
            self._reading = reader.submit(self._engine.adapters.read, command.name, command.folder)
            reader.shutdown(wait=False)
        return self._reading

    def _take(self, message: channel.Message) -> None:
        match message:
            case channel.Submit(requests):
                for request in requests:
                    self._engine.add(request)
            case channel.Abort(request_ids):
                for request_id in request_ids:
                    self._engine.abort(request_id)
            case channel.Delivered():
                self._undelivered -= 1
            case _:
                self._commands.append(message)

    def _outcome(self, command: commands.Command) -> commands.Outcome:
        refusal = None
        try:
            self._obey(command)
        except (ControlError, AdapterError) as error:
            status = 404 if isinstance(error, UnknownAdapter) else 400
            refusal = commands.Refusal(str(error), status)
        except Exception:
            if not isinstance(command, commands.OnlyReads):
                raise
            _log.exception("%s failed", command)
            refusal = commands.Refusal("the folder could not be read; the log has the details", 500)
        return commands.Outcome(state_of(self._engine), refusal)

    def _obey(self, command: commands.Command) -> None:
        engine = self._engine
        match command:
            case commands.CheckWeights(folder):
                engine.check_weights(folder)
            case commands.UpdateWeights(folder):
                engine.update_weights(folder)
            case commands.LoadAdapter():
                engine.adapters.add(*self._read(command).result(), command.replace)
            case commands.UnloadAdapter(name):
                engine.unload_lora(name)
            case commands.Freeze(frozen):
                self._frozen = frozen
            case commands.ResetPrefixCache():
                engine.reset_prefix_cache()
            case commands.Sleep(level):
                engine.sleep(level)
            case commands.WakeUp(tags):
                engine.wake_up(tags)
            case _:
                assert_never(command)

    def _send(self, message: channel.Report | commands.Outcome) -> None:
        self._connection.sendall(channel.frame(message))


def state_of(engine: Engine) -> commands.State:
    return commands.State(engine.provenances, engine.dtype, engine.is_sleeping, engine.unready)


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
