"""Guess with a smaller model. It has the request's settings and seed, so it meets the same noise.

The draft has a scheduler and a cache of its own, with a *shadow* for each sequence. A shadow
catches up only when guesses are wanted, so a draft that is not used costs no time.
"""

from collections.abc import Mapping
from dataclasses import replace
from itertools import takewhile

from ...sampler.params import Sampling
from ..model.model import Model
from ..run.runner import Launched, Runner
from ..schedule.sequence import Sequence
from .cost import step_time


class DraftModel:
    chains = False  # its draws come back only after the step under way

    def __init__(self, runner: Runner, served: Model) -> None:
        self.cost = step_time(runner.model).busy(1) / step_time(served).busy(1)
        self._runner = runner
        self.reset()

    def reset(self) -> None:
        self._scheduler = self._runner.new_scheduler()
        self._shadows: dict[Sequence, Sequence] = {}
        self._settings: dict[Sequence, Sampling] = {}  # by shadow

    def add(self, sequence: Sequence, sampling: Sampling) -> None:
        shadow = Sequence(list(sequence.tokens), 0, 0, sequence.salt, paused=True)
        self._shadows[sequence] = shadow
        self._settings[shadow] = replace(
            sampling, logprobs=None, best_of=None, return_routed_experts=False
        )

    def remove(self, sequence: Sequence) -> None:
        shadow = self._shadows.pop(sequence)
        del self._settings[shadow]
        self._scheduler.remove(shadow)

    def can_guess(self, sequence: Sequence) -> bool:
        return True

    def guess(self, wanted: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        """Takes as many steps as the most guesses wanted. A shadow that is far behind gets none."""
        drawn: dict[Sequence, list[int]] = {}
        for sequence, count in wanted.items():
            shadow = self._shadows[sequence]
            shadow.settle(sequence.tokens[len(shadow.tokens) :])
            shadow.pin(len(shadow.tokens) - 1)  # all that it draws may be taken back
            shadow.allow_draws(count)
            drawn[shadow] = []
            self._scheduler.set_paused(shadow, False)
        for launched in self._launch(max(wanted.values())):
            for span, readings in launched.collect():
                drawn[span.sequence] += [reading.token for reading in readings]
        for shadow, tokens in drawn.items():
            shadow.guess(list(takewhile(lambda token: token >= 0, tokens)))
            self._scheduler.set_paused(shadow, True)
        return {sequence: self._shadows[sequence].tentative for sequence in wanted}

    def _launch(self, steps: int) -> list[Launched]:
        """Queue the steps back to back. Each takes the last one's draws from the device."""
        scheduler = self._scheduler
        runner = self._runner
        launched = list[Launched]()
        preemptions = scheduler.preemptions
        while len(launched) < steps and scheduler.preemptions == preemptions:
            step = scheduler.schedule()
            for shadow in step.admitted:
                runner.admit(shadow, self._settings[shadow])
            if not step.spans:
                break
            launched.append(runner.read(runner.launch(step), {}))
        return launched
