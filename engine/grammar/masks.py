"""Gather a step's masks without letting any of them hold up the other rows for long.

A row whose mask is late is drawn without it, and that draw is void. Its sequence is paused until
the mask comes, and then reads the same position again.
"""

from collections.abc import Mapping
from concurrent import futures

from ...kernels.ops import Ints
from ...sampler.grammar.matcher import Grammars
from ...sampler.reading import Reading
from ..schedule.scheduler import Scheduler
from ..schedule.sequence import Sequence, Span
from .guide import Ban, Guide, work

_PATIENCE = 0.005  # seconds that a step waits
_PATIENCE_EACH = 0.0002  # and more for each sequence
_WATCHED_SPANS = 16

Collected = tuple[Span, list[Reading]]


class Masks:
    """Masks are computed in one batch, which is many times cheaper than a job for each.

    A batch that is late cannot say who made it so. Its guides then go singly for a while, and no
    step waits for one that proves slow.
    """

    def __init__(self, grammars: Grammars | None, scheduler: Scheduler) -> None:
        self._grammars = grammars
        self._scheduler = scheduler
        self._late: dict[Sequence, futures.Future[list[Ints]]] = {}
        self._void: set[Sequence] = set()  # in the step that has been read but not collected

    def gather(self, rules: Mapping[Sequence, Guide | Ban]) -> dict[Sequence, list[Ints]]:
        """A step's masks. Call it just before the step is read, once the last is collected."""
        guides = {each: rule for each, rule in rules.items() if isinstance(rule, Guide)}
        masks = self._in_time(guides) if guides else {}
        for sequence, rule in rules.items():
            if isinstance(rule, Ban):
                masks[sequence] = [rule.mask] * (1 + len(sequence.tentative))
            elif sequence not in masks:
                self._late[sequence] = rule.masks
                self._void.add(sequence)
                sequence.rewind()
                self._scheduler.set_paused(sequence, True)
        return masks

    def valid(self, collected: list[Collected]) -> list[Collected]:
        """A step's readings without its void draws. Those of a prompt needed no mask."""
        void = self._void
        if not void:
            return collected
        self._void = set()
        return [
            (span, readings[: len(span.sequence.tokens) - 1 - span.read_from])
            if span.sequence in void
            else (span, readings)
            for span, readings in collected
        ]

    def resume(self, idle: bool) -> None:
        """Wake the sequences whose masks have come. With nothing else to do, wait a little."""
        if idle and self._late:
            futures.wait(self._late.values(), _PATIENCE, futures.FIRST_COMPLETED)
        for sequence in [each for each, job in self._late.items() if job.done()]:
            del self._late[sequence]
            self._scheduler.set_paused(sequence, False)

    def forget(self, sequence: Sequence) -> None:
        if job := self._late.pop(sequence, None):
            job.cancel()

    def _in_time(self, guides: Mapping[Sequence, Guide]) -> dict[Sequence, list[Ints]]:
        awaited = [guide.masks for guide in guides.values() if not guide.slow]
        patience = _PATIENCE + _PATIENCE_EACH * len(awaited)
        batch = self._submit(guides)
        futures.wait(awaited, patience)
        if essential := [guide.masks for guide in guides.values() if guide.essential]:
            futures.wait(essential)
        masks = {each: guide.masks.result() for each, guide in guides.items() if guide.masks.done()}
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
