"""Gather a step's masks without letting any of them hold up the other rows for long."""

from collections import deque
from collections.abc import Mapping
from concurrent import futures
from contextlib import suppress

from ..kernels.ops import Ints
from ..sampler.grammar import QUICK_THREADS, Grammars
from .decode.guide import SLOW, Guide
from .schedule.sequence import Sequence

_SECONDS_EACH = 0.0002  # a step waits this long for each sequence, on top of SLOW
_ALONE = 0.0025  # seconds before more threads join in


class Masks:
    def __init__(self, grammars: Grammars | None) -> None:
        self.late: dict[Sequence, futures.Future[list[Ints]]] = {}
        self._grammars = grammars

    def gather(self, guides: Mapping[Sequence, Guide]) -> dict[Sequence, list[Ints]]:
        """The masks that come in time. The other sequences are added to `late`."""
        assert self._grammars is not None
        awaited = [guide.masks for guide in guides.values() if not guide.slow]
        queue = deque[Guide]()
        for sequence, guide in guides.items():
            if guide.guesses is None:
                guide.guesses = sequence.tentative
                if guide.slow or guide.at_start:
                    self._grammars.slow_threads.submit(guide.work)
                else:
                    queue.append(guide)
        patience = SLOW + _SECONDS_EACH * len(awaited)
        # Most masks take less time than passing the GIL around, so one thread starts alone.
        for threads, seconds in (1, _ALONE), (QUICK_THREADS - 1, patience - _ALONE):
            for _ in range(min(threads, len(queue))):
                self._grammars.quick_threads.submit(_work_through, queue)
            futures.wait(awaited, seconds)
        masks = {each: guide.masks.result() for each, guide in guides.items() if guide.masks.done()}
        self.late.update((each, guide.masks) for each, guide in guides.items() if each not in masks)
        return masks

    def arrived(self, idle: bool) -> list[Sequence]:
        """Those that are late no longer. With nothing else to do, wait a little for one."""
        if idle:
            futures.wait(self.late.values(), SLOW, futures.FIRST_COMPLETED)
        ready = [sequence for sequence, job in self.late.items() if job.done()]
        for sequence in ready:
            del self.late[sequence]
        return ready

    def forget(self, sequence: Sequence) -> None:
        if job := self.late.pop(sequence, None):
            job.cancel()


def _work_through(queue: deque[Guide]) -> None:
    with suppress(IndexError):
        while True:
            queue.popleft().work()
