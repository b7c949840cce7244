"""What the routes share: the model's identity, its intake and the bridge to its engine."""

import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request

from ...engine.intake import Intake
from ..api.bodies import Addressed
from ..api.errors import ApiError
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

    def check_name(self, name: str) -> None:
        if name != self.name:
            message = f"model: {name!r} is not served here; this server has {self.name!r}"
            raise ApiError(404, message, "model", "model_not_found")

    def check_address(self, body: Addressed) -> None:
        self.check_name(body.model or self.name)
        if body.system_fingerprint not in (None, self.fingerprint, *self.earlier_fingerprints):
            message = (
                f"system_fingerprint: this server's is {self.fingerprint}, so replies may differ"
            )
            raise ApiError(400, message, "system_fingerprint", "fingerprint_mismatch")


async def _service(request: Request) -> Service:
    service: Service = request.app.state.service
    return service


TheService = Annotated[Service, Depends(_service)]
