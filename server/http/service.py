"""What the routes share: the model's identity, its intake and the bridge to its engine."""

import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from ...engine.intake import Intake
from ..api.address import check_address
from ..api.bodies import Addressed
from ..bridge.bridge import Admission
from ..bridge.metrics import Metrics
from ..record.recorder import Recorder


@dataclass(frozen=True)
class Service:
    name: str
    fingerprint: str
    intake: Intake
    bridge: Admission
    metrics: Metrics
    started: int = field(default_factory=lambda: int(time.time()))
    recorder: Recorder | None = None
    seed: int | None = None  # for requests that bring none
    earlier_fingerprints: Collection[str] = ()  # what earlier releases called these very bits
    fingerprint_parts: Mapping[str, str] = field(default_factory=dict)

    def check_address(self, body: Addressed) -> None:
        check_address(body, self.name, self.fingerprint, self.earlier_fingerprints)


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]
