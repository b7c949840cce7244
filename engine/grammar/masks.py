"""Gather a step's masks without letting any of them hold up the other rows for long."""

from collections.abc import Mapping
from concurrent import futures

from ...kernels.ops import Ints
from ...sampler.grammar.matcher import Grammars
from ..schedule.sequence import Sequence
from .guide import Guide, work

_PATIENCE = 0.005  # seconds that a step waits
_PATIENCE_EACH = 0.0002  # and more for each sequence
_WATCHED_SPANS = 16


class Masks:
    """Masks are computed in one batch, which is many times cheaper than a job for each.

    A batch that is late cannot say who made it so. Its guides then go singly for a while, and no
    step waits for one that proves slow.
    """

    def __init__(self, grammars: Grammars | None) -> None:
        self.late: dict[Sequence, futures.Future[list[Ints]]] = {}
        self._grammars = grammars

    def gather(self, guides: Mapping[Sequence, Guide]) -> dict[Sequence, list[Ints]]:
        """The masks that come in time. The other sequences are added to `late`."""
        awaited = [guide.masks for guide in guides.values() if not guide.slow]
        patience = _PATIENCE + _PATIENCE_EACH * len(awaited)
        batch = self._submit(guides)
        futures.wait(awaited, patience)
        if essential := [guide.masks for guide in guides.values() if guide.essential]:
            futures.wait(essential)
        masks = {each: guide.masks.result() for each, guide in guides.items() if guide.masks.done()}
        self.late.update((each, guide.masks) for each, guide in guides.items() if each not in masks)
        if batch and not batch[-1].masks.done():
            for guide in batch:
                guide.watched = _WATCHED_SPANS
        return masks

    def _submit(self, guides: Mapping[Sequence, Guide]) -> list[Guide]:
        """Start those that are new, and return the batch."""
        grammars = self._grammars
        batch = []
        assert grammars is not None
        for sequence, guide in guides.items():
            if guide.guesses is None:
                guide.guesses = sequence.tentative
                if guide.slow or guide.move is None:
                    grammars.slow_threads.submit(work, grammars, [guide], _PATIENCE)
                elif guide.watched:
                    grammars.quick_threads.submit(work, grammars, [guide], _PATIENCE)
                else:
                    batch.append(guide)
        if batch:
            grammars.quick_threads.submit(work, grammars, batch)
        return batch

    def arrived(self, idle: bool) -> list[Sequence]:
        """Those that are late no longer. With nothing else to do, wait a little for one."""
        if idle:
            futures.wait(self.late.values(), _PATIENCE, futures.FIRST_COMPLETED)
        ready = [sequence for sequence, job in self.late.items() if job.done()]
        for sequence in ready:
            del self.late[sequence]
        return ready

    def forget(self, sequence: Sequence) -> None:
        if job := self.late.pop(sequence, None):
            job.cancel()
