"""A sequence's place in its grammar, worked out on other threads while the device computes."""

import time
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from typing import Self

from ...kernels.ops import Ints
from ...sampler.grammar import Grammars, GrammarState, explain
from ...sampler.structured import Grammar

SLOW = 0.005  # seconds


class Guide:
    """Gives the masks of one span: for its first draw, and for the draw after each guess.

    A state goes through the same calls with and without guesses, so even llguidance's limits are
    met at the same token.
    """

    def __init__(self, grammar: Grammar, reach: Callable[[], GrammarState], at_start: bool) -> None:
        self.grammar = grammar
        self.at_start = at_start  # its grammar may still have to compile
        self.slow = False  # the last span's masks took long
        self.guesses: list[int] | None = None  # set when its masks are asked for
        # They end at the first guess that the grammar forbids, which no draw can equal.
        self.masks: Future[list[Ints]] = Future()
        self._reach = reach
        self._states: list[GrammarState] = []

    @classmethod
    def start(cls, grammars: Grammars, grammar: Grammar) -> Self:
        return cls(grammar, partial(grammars.start, grammar), at_start=True)

    def work(self) -> None:
        """Fill in `masks`, on one of the grammars' threads."""
        if self.masks.set_running_or_notify_cancel():
            try:
                self.masks.set_result(self._walk())
            except BaseException as error:
                self.masks.set_exception(error)

    @property
    def rows(self) -> int:
        """How many of the span's draws had masks."""
        return len(self._states)

    def after(self, drawn: list[int], last_use: bool) -> "Guide":
        """The guide for the next span. All of `drawn` but the last are this one's guesses."""
        state, shared = self._states[len(drawn) - 1], self.at_start and len(drawn) == 1
        reach = partial(state.after, drawn[-1], last_use and not shared)
        following = Guide(self.grammar, reach, at_start=False)
        following.slow = self.slow
        return following

    def dead_end(self, guesses: int) -> str:
        """Why nothing could be drawn after that many guesses."""
        if error := self._states[guesses].error:
            return f"the grammar failed partway: {explain(error)}"
        return "no token is left to draw: the grammar and allowed_token_ids rule out every one"

    def _walk(self) -> list[Ints]:
        began, used, states = time.perf_counter(), time.thread_time(), [self._reach()]
        for guess in self.guesses or ():
            if not states[-1].allows(guess):
                break
            states.append(states[-1].after(guess))
        # The first clock also counts waiting for the GIL, and the second may tick coarsely.
        seconds = min(time.perf_counter() - began, time.thread_time() - used)
        self._states, self.slow = states, seconds > SLOW and not self.at_start
        return [state.mask for state in states]
