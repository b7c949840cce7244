"""Rank 0's runner, which has every other rank do as it does.

Only rank 0 schedules, so every decision that depends on time is made once. Each rank samples for
itself from the same logits, and its next step goes on from its own draw.
"""

import weakref
from contextlib import ExitStack
from typing import Any

import torch

from ...sampler.sampler import Fetched
from ..run.plans import AdmitSlot, Plan
from ..run.runner import Runner
from .group import Group


class Leader(Runner):
    def __init__(self, group: Group, ranks: ExitStack, *args: Any) -> None:
        """Closing `ranks` ends the others."""
        super().__init__(*args)
        self._group = group
        self._unsent = list[Plan]()
        ranks.callback(self.graphs.clear)  # NCCL cannot shut down while a graph holds it
        self._end_ranks = weakref.finalize(self, ranks.close)  # also if nobody calls `close`
        self.overlaps = True  # so that a plan says "your last draw", and names no token
        self.takes_feeds = False  # the other ranks have no draft to take them from

    def carry_out(self, plan: Plan) -> list[Fetched]:
        self._unsent.append(plan)
        try:
            # Admitting needs no other rank, so it can wait for a step.
            if not isinstance(plan, AdmitSlot):
                unsent = self._unsent
                self._unsent = []
                self._group.tell(unsent)
            return super().carry_out(plan)
        except BaseException:
            self._group.lost = self._group.lost or "the ranks were interrupted in mid-step"
            self.close()
            raise

    def close(self) -> None:
        self._end_ranks()

    def _wait(self, done: torch.cuda.Event | None) -> None:
        super()._wait(done)
        self._group.check()  # once a rank is lost, what the GPU gives back was never gathered
