"""A front door: the usual routes, over the replicas of one identity.

It keeps to that identity while any replica has it. When none has, as after a new model has been
rolled out, later requests go to the commonest. Those that are open never change sides.
"""

import asyncio
import logging
from dataclasses import dataclass
from statistics import mode
from typing import Self

from fastapi import FastAPI

from ..http.app import create_app
from ..http.service import Service
from .bridge import ClusterBridge
from .calls import Identity, Replicas
from .metrics import DoorMetrics
from .options import ClusterConfig

_log = logging.getLogger(__name__)

_WATCH_SECONDS = 1.0


@dataclass
class Door:
    app: FastAPI
    bridge: ClusterBridge
    _replicas: Replicas
    _config: ClusterConfig

    @classmethod
    async def open(cls, replicas: Replicas, config: ClusterConfig) -> Self:
        """Waits for a replica, from which the tokenizer comes: a door needs no model files."""
        api_key = config.api_key()
        while not (found := await _adopt(replicas, config, await replicas.identities() or [])):
            await asyncio.sleep(_WATCH_SECONDS)
        service, bridge = found
        return cls(create_app(service, api_key), bridge, replicas, config)

    async def watch(self) -> None:
        while True:
            try:
                await self.look()
            except Exception:
                _log.exception("The replicas could not be counted")
            await asyncio.sleep(_WATCH_SECONDS)

    async def look(self) -> None:
        if (identities := await self._replicas.identities()) is None:
            return
        if self.bridge.identity not in identities and (
            found := await _adopt(self._replicas, self._config, identities)
        ):
            self.app.state.service, self.bridge = found
        self.bridge.resize(identities.count(self.bridge.identity))


async def _adopt(
    replicas: Replicas, config: ClusterConfig, identities: list[Identity]
) -> tuple[Service, ClusterBridge] | None:
    if not identities:
        return None
    identity = mode(sorted(identities))  # sorted, so that every door breaks a tie alike
    if (intake := await replicas.intake(identity)) is None:
        return None
    _log.info("Serving %s with the fingerprint %s", identity.name, identity.fingerprint)
    metrics = DoorMetrics(identity.name, replicas)
    bridge = ClusterBridge(replicas, identity, metrics, config)
    service = Service(
        identity.name, identity.fingerprint, intake, bridge, metrics, seed=config.seed
    )
    return service, bridge
