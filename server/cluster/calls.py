"""What passes between a front door and the replicas."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from prometheus_client import Metric

if TYPE_CHECKING:  # they import torch
    from ...engine.intake import Intake
    from ...engine.request import Request, Update


@dataclass(frozen=True, order=True)
class Identity:
    """Replicas with equal identities take the same requests, and give the same replies."""

    name: str
    fingerprint: str
    max_num_seqs: int
    # Earlier releases' fingerprints covered the files' bytes, so equal identities may differ here.
    earlier: tuple[str, ...] = field(default=(), compare=False)
    parts: dict[str, str] = field(default_factory=dict, compare=False)  # of the fingerprint


@dataclass(frozen=True)
class Call:
    identity: Identity  # that the replica must have
    request: Request
    waited: float  # seconds since it arrived, as two machines' clocks cannot be compared


class Lost(Exception):
    """The replica has died, or cannot be reached."""


class Replicas(Protocol):
    """A front door's view of the cluster. Any one replica answers a call."""

    def generate(self, call: Call) -> AsyncGenerator[list[Update], None]:
        """As `Replica.generate`, or raises Lost. Closing the generator frees the work."""

    async def intake(self, identity: Identity) -> Intake | None:
        """None if the replica that was asked has another identity, or is lost."""

    async def identities(self) -> list[Identity] | None:
        """Of each running replica. None if one is so slow that they could not be counted."""

    async def metrics(self) -> list[Metric]:
        """Of every replica and every front door."""
