"""A front door: the usual routes, over the replicas of one identity.

It keeps to that identity while any replica has it. When none has, as after a new model has been
rolled out, later requests go to the commonest. Those that are open never change sides.
"""

import asyncio
import logging
from dataclasses import dataclass, replace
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
        return cls(create_app(service, api_key, config.allowed_origins), bridge, replicas, config)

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
        service = self.app.state.service
        earlier = {*service.earlier_fingerprints, *_earlier(self.bridge.identity, identities)}
        self.app.state.service = replace(service, earlier_fingerprints=earlier)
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
        identity.name,
        identity.fingerprint,
        intake,
        bridge,
        metrics,
        seed=config.seed,
        earlier_fingerprints=_earlier(identity, identities),
        fingerprint_parts=identity.parts,
    )
    return service, bridge


def _earlier(identity: Identity, identities: list[Identity]) -> set[str]:
    """The older names of this identity's bits, which a request may still carry."""
    return {name for each in identities if each == identity for name in each.earlier}
