"""Gather a step's masks without letting any of them hold up the other rows for long."""

from collections.abc import Mapping
from concurrent import futures

from ..kernels.ops import Ints
from .decode.guide import PATIENCE, Guide
from .schedule.sequence import Sequence


class Masks:
    def __init__(self) -> None:
        self.late: dict[Sequence, futures.Future[list[Ints]]] = {}

    def gather(self, guides: Mapping[Sequence, Guide]) -> dict[Sequence, list[Ints]]:
        """The masks that come in time. The other sequences are added to `late`."""
        quick = [sequence for sequence, guide in guides.items() if not guide.slow]
        jobs = {sequence: guide.masks(sequence.tentative) for sequence, guide in guides.items()}
        futures.wait([jobs[sequence] for sequence in quick], PATIENCE)
        masks = {sequence: job.result() for sequence, job in jobs.items() if job.done()}
        self.late.update(item for item in jobs.items() if item[0] not in masks)
        return masks

    def arrived(self, idle: bool) -> list[Sequence]:
        """Those that are late no longer. With nothing else to do, wait a little for one."""
        if idle:
            futures.wait(self.late.values(), PATIENCE, futures.FIRST_COMPLETED)
        ready = [sequence for sequence, job in self.late.items() if job.done()]
        for sequence in ready:
            del self.late[sequence]
        return ready

    def forget(self, sequence: Sequence) -> None:
        if job := self.late.pop(sequence, None):
            job.cancel()
