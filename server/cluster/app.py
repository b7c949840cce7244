"""The Ray Serve application: `FrontDoor` and `Engine` deployments, and the calls between them.

Building it imports no torch, and a replica imports its own while its engine's process starts.
"""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import AsyncGenerator
from contextlib import AsyncExitStack, aclosing
from typing import TYPE_CHECKING, Any

import ray
from prometheus_client import Metric
from ray import serve
from ray.exceptions import ObjectLostError, RayActorError
from ray.serve.exceptions import DeploymentUnavailableError

from ...kernels.errors import StartupError
from ..bridge.process import engine_process, starting
from ..logs import configure_logging
from .calls import Call, Identity, Lost
from .metrics import labelled
from .options import ClusterConfig

if TYPE_CHECKING:
    from fastapi import FastAPI

    from ...engine.intake import Intake
    from ...engine.request import Update

_log = logging.getLogger(__name__)

_GONE = RayActorError, ObjectLostError, DeploymentUnavailableError
_ANSWER_SECONDS = 5.0  # for every replica to answer a question that needs no engine
_INTAKE_SECONDS = 60.0
_SHARED = {
    # Requests wait in the engines, and the doors limit them. A limit here would also hold up the
    # questions behind /health and /metrics.
    "max_ongoing_requests": 100_000,
    "graceful_shutdown_timeout_s": 30,
    "health_check_period_s": 2,
}


def build(args: dict[str, Any]) -> Any:
    """The `import_path` of a Serve config."""
    config = ClusterConfig.checked(args)
    engines = serve.deployment(Engine, **_SHARED).options(
        ray_actor_options=config.resources, logging_config={"enable_access_log": False}
    )
    doors = serve.deployment(serve.ingress()(FrontDoor), **_SHARED)
    return doors.bind(config, engines.bind(config))


class Engine:
    """Lives exactly as long as its engine's process, so a door sees only one kind of loss."""

    async def __init__(self, config: ClusterConfig) -> None:  # type: ignore[misc]
        configure_logging()
        self._stack = AsyncExitStack()
        wanted = config.resources["num_gpus"]
        given = len(ray.get_gpu_ids())
        if given < wanted:
            raise StartupError(f"Engine's ray_actor_options need num_gpus: {wanted}, not {given}")
        streams = await self._stack.enter_async_context(engine_process())
        with starting():
            from .replica import Replica

            self._replica = await Replica.open(config, streams)
        self._stack.callback(asyncio.create_task(self._relay()).cancel)
        await self._advertise(self._replica.identity.fingerprint)

    async def __del__(self) -> None:
        await self._stack.aclose()

    async def _relay(self) -> None:
        try:
            await self._replica.bridge.relay()
        except Exception:
            _log.exception("The engine's report could not be passed on")
        _log.error("The engine's process has died, so this replica ends")
        os._exit(1)  # a failed health check would keep its requests waiting for three periods

    @serve.multiplexed(max_num_models_per_replica=1)  # type: ignore[untyped-decorator]
    async def _advertise(self, fingerprint: str) -> str:
        """Serve routes by model id. Else an idle replica of another kind would draw every call."""
        return fingerprint

    async def generate(self, call: Call) -> AsyncGenerator[list[Update], None]:
        async with aclosing(self._replica.generate(call)) as batches:
            async for batch in batches:
                yield batch

    async def identity(self) -> Identity:
        return self._replica.identity

    async def intake(self, identity: Identity) -> Intake | None:
        return self._replica.intake if identity == self._replica.identity else None

    async def metrics(self) -> list[Metric]:
        return labelled(self._replica.metrics.registry.collect(), _own_name())


class FrontDoor:
    async def __init__(self, config: ClusterConfig, engines: Any) -> None:  # type: ignore[misc]
        configure_logging()
        with starting():
            from .door import Door
        self._door = await Door.open(_Handles(engines), config)
        self._watching = asyncio.create_task(self._door.watch())

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._door.app

    async def metrics(self) -> list[Metric]:
        return labelled(self._door.bridge.metrics.own(), _own_name())


class _Handles:
    """`Replicas`, by Serve's handles."""

    def __init__(self, engines: Any) -> None:
        context = serve.get_replica_context()
        self._engines = engines
        self._doors = serve.get_deployment_handle(context.deployment, context.app_name)

    async def generate(self, call: Call) -> AsyncGenerator[list[Update], None]:
        response = self._those_with(call.identity, stream=True).generate.remote(call)
        try:
            async for batch in response:
                yield batch
        except _GONE as error:
            raise Lost from error
        except BaseException:
            response.cancel()
            raise

    async def intake(self, identity: Identity) -> Intake | None:
        response = self._those_with(identity).intake.remote(identity)
        try:
            intake: Intake | None = await asyncio.wait_for(response, _INTAKE_SECONDS)
        except (*_GONE, TimeoutError):
            response.cancel()
            return None
        return intake

    async def identities(self) -> list[Identity] | None:
        return await _ask_all(self._engines, "identity")

    async def metrics(self) -> list[Metric]:
        parts = [_ask_all(handle, "metrics") for handle in (self._engines, self._doors)]
        answers = [answer for part in await asyncio.gather(*parts) for answer in part or ()]
        return [family for answer in answers for family in answer]

    def _those_with(self, identity: Identity, stream: bool = False) -> Any:
        return self._engines.options(multiplexed_model_id=identity.fingerprint, stream=stream)


async def _ask_all(handle: Any, method: str) -> list[Any] | None:
    """The answers of the replicas that are alive, or None if one of them is too slow."""
    try:
        response = handle.broadcast(method)
        answers = await response.results_async(timeout_s=_ANSWER_SECONDS, return_exceptions=True)
    except DeploymentUnavailableError:
        return []
    except TimeoutError:
        return None
    return [answer for answer in answers if not isinstance(answer, BaseException)]


def _own_name() -> str:
    context = serve.get_replica_context()
    return f"{context.deployment}-{context.replica_id.unique_id}"
