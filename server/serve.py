"""The server's life: bind, start the engine, serve, and drain."""

import asyncio
import contextlib
import gc
import importlib
import logging
import os
import signal
import socket
from collections.abc import Iterator
from typing import TYPE_CHECKING

import uvicorn

from ..engine.children import under_torchrun
from ..engine.config import EngineConfig
from ..kernels.errors import StartupError
from .bridge.process import Streams, engine_process, starting
from .config import ServerConfig
from .http.connection import raise_file_limit, uvicorn_config
from .logs import configure_logging
from .record.journal import Journal

if TYPE_CHECKING:
    from .bridge.bridge import Bridge
    from .http.service import Service

_log = logging.getLogger(__name__)

_SIGNALS = signal.SIGINT, signal.SIGTERM
_LAST_WORDS = 2.0  # seconds for errors to reach clients before their connections are cut
# A step's updates are thousands of objects, which are gone by the next. Python collects at 700.
_YOUNG_OBJECTS = 20_000


def serve(config: ServerConfig, engine: EngineConfig) -> int:
    """Run until a signal or the engine's death, and return the exit status."""
    configure_logging()
    if engine.tensor_parallel_size > 1 and under_torchrun() and os.environ["RANK"] != "0":
        with starting():
            from ..engine.start.startup import follow_unless_first

        follow_unless_first(engine)
    raise_file_limit()
    gc.set_threshold(_YOUNG_OBJECTS)
    factory = uvicorn.Config("unused", log_config=None).get_loop_factory()  # uvloop, if installed
    with _bind(config) as listener, asyncio.Runner(loop_factory=factory) as runner:
        try:
            return runner.run(_run(config, engine, listener))
        except asyncio.CancelledError:  # a signal came during start-up
            return 0


@contextlib.contextmanager
def _bind(config: ServerConfig) -> Iterator[socket.socket]:
    """Bound at once, so that a busy port is reported before the model loads."""
    with contextlib.ExitStack() as stack:
        with _port_errors(config):
            found = socket.getaddrinfo(config.host, config.port, type=socket.SOCK_STREAM)
            family, kind, protocol, _, address = min(
                found, key=lambda entry: entry[0]
            )  # IPv4 first
            listener = stack.enter_context(socket.socket(family, kind, protocol))
            listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            listener.bind(address)
        yield listener


@contextlib.contextmanager
def _port_errors(config: ServerConfig) -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        raise StartupError(f"cannot listen on {config.host} port {config.port}: {error}") from error


async def _run(config: ServerConfig, engine: EngineConfig, listener: socket.socket) -> int:
    loop = asyncio.get_running_loop()
    task = asyncio.current_task()
    assert task is not None
    for number in _SIGNALS:
        loop.add_signal_handler(number, task.cancel)
    journal = None if config.record is None else Journal.create(config.record)
    async with engine_process() as streams:
        with starting():
            service, bridge = await _connect(config, engine, streams, journal)
            server = _Server(service, bridge, config)
        with _port_errors(config):
            listener.listen()
        host = f"[{config.host}]" if ":" in config.host else config.host
        port = listener.getsockname()[1]
        _log.info("Serving %s at http://%s:%d", bridge.catalog.name, host, port)
        return await server.run_with_engine(listener)


async def _connect(
    config: ServerConfig, engine: EngineConfig, streams: Streams, journal: Journal | None
) -> "tuple[Service, Bridge]":
    # These are slow to import. Doing it here lets the engine's process start meanwhile.
    from .bridge import channel
    from .bridge.bridge import Bridge
    from .bridge.metrics import Metrics
    from .http.service import Service
    from .record.recorder import Recorder

    reader, writer = streams
    writer.write(channel.frame(engine))
    # These are slow to import, and needed once the engine answers.
    importlib.import_module(f"{__package__}.http.app")
    from transformers import PreTrainedTokenizerFast  # noqa: F401

    intake = await channel.receive_while_starting(reader)
    state = await channel.receive_while_starting(reader)
    name = config.served_model_name or engine.model
    metrics = Metrics(name)
    bridge = Bridge(streams, name, state, metrics, engine.max_num_seqs + config.max_queued_requests)
    recorder = None
    if journal is not None:
        recorder = Recorder(journal, engine, intake, bridge.catalog.base, config.record_metadata)
    return Service(engine, intake, bridge, metrics, recorder=recorder, seed=config.seed), bridge


class _Server(uvicorn.Server):
    def __init__(self, service: "Service", bridge: "Bridge", config: ServerConfig) -> None:
        from .bridge.control import Control
        from .http.access import Admin
        from .http.app import create_app

        admin = None
        if config.admin_key or config.admin_on_loopback:
            admin = Admin(Control(bridge).carry_out, config.admin_key, config.admin_on_loopback)
        app = create_app(service, config.api_key, config.allowed_origins, config.root_path, admin)
        super().__init__(uvicorn_config(app, config.forwarded_allow_ips))
        self._bridge = bridge
        self._drain_seconds = config.drain_seconds

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        for number in _SIGNALS:
            asyncio.get_running_loop().add_signal_handler(number, self._drain)
        yield

    async def run_with_engine(self, listener: socket.socket) -> int:
        serving = asyncio.create_task(self.serve([listener]))
        relaying = asyncio.create_task(self._bridge.relay())
        await asyncio.wait([serving, relaying], return_when=asyncio.FIRST_COMPLETED)
        if died := relaying.done():
            _log.error("The engine's process has died", exc_info=relaying.exception())
            self._stop("the engine's process has died")
        await serving
        return int(died)

    def _drain(self) -> None:
        """Take no more connections, and let open requests finish. A second signal ends them."""
        reason = "the server is shutting down"
        if self.should_exit:
            self._stop(reason)
        else:
            _log.info("Draining for at most %g s", self._drain_seconds)
            self.should_exit = True
            asyncio.get_running_loop().call_later(self._drain_seconds, self._stop, reason)

    def _stop(self, reason: str) -> None:
        self._bridge.close(reason)
        self.should_exit = True
        asyncio.get_running_loop().call_later(_LAST_WORDS, self._cut_connections)

    def _cut_connections(self) -> None:
        self.force_exit = True
        for connection in list(self.server_state.connections):
            connection.transport.abort()
