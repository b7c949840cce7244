"""Guess with a smaller model. It has the request's settings and seed, so it meets the same noise.

The draft has a scheduler and a cache of its own, with a *shadow* for each sequence. A shadow
catches up only when guesses are wanted, so a draft that is not used costs no time.

On one GPU it keeps the device busy. Behind a step that checks guesses, the draft *follows* all of
that step's draws, and draws after each. However many of them the reply keeps, one of those is the
next first guess. The host digests the step meanwhile, and the next takes its guesses by a feed.
"""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from ...sampler.params import Sampling
from ..model.model import Model
from ..run.feeds import Feed, announce, reveal
from ..run.launched import Draw, Launched
from ..run.runner import Runner
from ..schedule.sequence import Sequence
from .cost import step_time


class Trail(NamedTuple):
    """What a shadow was last given after its tokens."""

    given: list[Draw]
    drawn: list[Draw]  # if those were the served model's: its own draw after each


class DraftModel:
    chains = False  # it follows a step instead

    def __init__(self, runner: Runner, served: Model) -> None:
        self.cost = step_time(runner.model).busy(1) / step_time(served).busy(1)
        self._runner = runner
        self.reset()

    def reset(self) -> None:
        self._scheduler = self._runner.new_scheduler()
        self._shadows: dict[Sequence, Sequence] = {}
        self._settings: dict[Sequence, Sampling] = {}  # by shadow
        self._trails: dict[Sequence, Trail] = {}  # by shadow

    def add(self, sequence: Sequence, sampling: Sampling) -> None:
        shadow = Sequence(list(sequence.tokens), 0, 0, sequence.salt, paused=True)
        self._shadows[sequence] = shadow
        self._trails[shadow] = Trail([], [])
        self._settings[shadow] = replace(
            sampling, logprobs=None, best_of=None, return_routed_experts=False
        )

    def remove(self, sequence: Sequence) -> None:
        shadow = self._shadows.pop(sequence)
        del self._settings[shadow], self._trails[shadow]
        self._scheduler.remove(shadow)

    def can_guess(self, sequence: Sequence) -> bool:
        return True

    def guess(self, wanted: Mapping[Sequence, int]) -> Feed:
        """Queues as many steps as the most guesses missing. A shadow far behind gets none."""
        first = {}
        steps = 0
        for sequence, count in wanted.items():
            shadow = self._shadows[sequence]
            first[shadow] = self._catch_up(shadow, sequence.tokens[len(shadow.tokens) :])
            shadow.pin(len(shadow.tokens))  # all that it draws may be taken back
            shadow.allow_draws(count)
            steps = max(steps, count - len(first[shadow]))
        for shadow, later in self._run(first, steps).items():
            self._trails[shadow] = Trail(first[shadow] + later, [])
        feed = {sequence: self._trails[self._shadows[sequence]].given for sequence in wanted}
        announce(feed)
        return feed

    def follow(self, step: Launched) -> None:
        if not any(span.sequence.tentative for span in step.spans):
            return
        feed = {}
        for sequence, draws in step.draws():
            shadow = self._shadows.get(sequence)
            if shadow and sequence.tentative and len(shadow.tokens) == len(sequence.tokens):
                feed[shadow] = draws[: sequence.limit - len(shadow.tokens)]
                shadow.take_back(len(shadow.tokens))
                shadow.allow_draws(1 + len(feed[shadow]))
        announce(feed)
        for shadow, drawn in self._run(feed, steps=1).items():
            self._trails[shadow] = Trail(feed[shadow], drawn)
            shadow.guess([])

    def _catch_up(self, shadow: Sequence, new: list[int]) -> list[Draw]:
        """Give it the reply's new tokens. Returns its draw after them, if it has made that one."""
        given, drawn = self._trails[shadow]
        reveal({shadow: given})
        if not 0 < len(new) <= len(drawn) or shadow.tentative[: len(new)] != new:
            shadow.settle(new)
            return []
        shadow.guess([])
        shadow.extend(new)
        shadow.take_back(len(shadow.tokens))
        return [drawn[len(new) - 1]]

    def _run(self, feed: Feed, steps: int) -> dict[Sequence, list[Draw]]:
        """Queue steps for the feed's shadows, back to back, and return what each one draws."""
        scheduler = self._scheduler
        runner = self._runner
        drawn = {shadow: list[Draw]() for shadow in feed}
        preemptions = scheduler.preemptions
        self._set_paused(feed, False)
        for _ in range(steps):
            step = scheduler.schedule()
            for shadow in step.admitted:
                runner.admit(shadow, self._settings[shadow])
            if not step.spans:
                break
            for shadow, draws in runner.read(runner.launch(step, feed), {}).draws():
                drawn[shadow] += draws
            if scheduler.preemptions > preemptions:
                break
        self._set_paused(feed, True)
        return drawn

    def _set_paused(self, shadows: Collection[Sequence], paused: bool) -> None:
        for shadow in shadows:
            self._scheduler.set_paused(shadow, paused)
