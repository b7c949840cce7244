"""A sequence's place in its grammar, worked out on other threads while the device computes."""

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future
from functools import partial
from typing import Self

from ...kernels.ops import Ints
from ...sampler.grammar import Grammars, GrammarState, explain
from ...sampler.structured import Grammar

PATIENCE = 0.005  # seconds that a step waits for its masks


class Guide:
    """Gives the masks of one span: for its first draw, and for the draw after each guess.

    A state goes through the same calls with and without guesses, so even llguidance's limits are
    met at the same token.
    """

    def __init__(
        self,
        grammars: Grammars,
        grammar: Grammar,
        reach: Callable[[], GrammarState],
        threads: Executor,
        slow: bool,
    ) -> None:
        self.grammar = grammar
        self.slow = slow  # the last masks took longer than a step will wait
        self._grammars, self._reach, self._threads = grammars, reach, threads
        self._job: Future[list[Ints]] | None = None
        self._states: list[GrammarState] = []
        self._at_start = threads is grammars.compilers

    @classmethod
    def start(cls, grammars: Grammars, grammar: Grammar) -> Self:
        return cls(grammars, grammar, partial(grammars.start, grammar), grammars.compilers, False)

    def masks(self, guesses: list[int]) -> Future[list[Ints]]:
        """They end at the first guess that the grammar forbids, which no draw can equal."""
        if self._job is None:
            self._job = self._threads.submit(self._walk, guesses)
        return self._job

    @property
    def rows(self) -> int:
        """How many of the span's draws had masks."""
        return len(self._states)

    def after(self, drawn: list[int], last_use: bool) -> "Guide":
        """The guide for the next span. All of `drawn` but the last are this one's guesses."""
        state, shared = self._states[len(drawn) - 1], self._at_start and len(drawn) == 1
        reach = partial(state.after, drawn[-1], last_use and not shared)
        return Guide(self._grammars, self.grammar, reach, self._grammars.workers, self.slow)

    def dead_end(self, guesses: int) -> str:
        """Why nothing could be drawn after that many guesses."""
        if error := self._states[guesses].error:
            return f"the grammar failed partway: {explain(error)}"
        return "no token is left to draw: the grammar and allowed_token_ids rule out every one"

    def _walk(self, guesses: list[int]) -> list[Ints]:
        began, states = time.thread_time(), [self._reach()]
        for guess in guesses:
            if not states[-1].allows(guess):
                break
            states.append(states[-1].after(guess))
        self._states = states
        self.slow = not self._at_start and time.thread_time() - began > PATIENCE
        return [state.mask for state in states]
