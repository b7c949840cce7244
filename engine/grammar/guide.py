"""A sequence's place in its grammar, worked out on other threads while the device computes."""

import math
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Self

from ...kernels.ops import Ints
from ...sampler.grammar.formats import Grammar
from ...sampler.grammar.matcher import Grammars, GrammarState, Move, explain
from ...sampler.params import Sampling


@dataclass(eq=False, slots=True)
class Guide:
    """Gives the masks of one span: for its first draw, and for the draw after each guess."""

    grammar: Grammar
    move: Move | None = None  # from the last span's state; at the start there is none
    slow: bool = False  # the last span's masks took long
    watched: int = 0  # spans for which its masks will still be timed on their own
    essential: bool = False  # its span is too long to compute again, so the step waits for it
    guesses: list[int] | None = None  # set when its masks are asked for
    # These end at the first guess that the grammar forbids, which no draw can equal.
    states: list[GrammarState] = field(default_factory=list)
    masks: Future[list[Ints]] = field(default_factory=Future)

    @classmethod
    def start(cls, sampling: Sampling) -> Self | None:
        return cls(sampling.grammar) if sampling.grammar else None

    def after(self, drawn: list[int], last_use: bool) -> "Guide":
        """The guide for the next span. All of `drawn` but the last are this one's guesses."""
        move = Move(self.states[len(drawn) - 1], drawn[-1], last_use)
        watched = self.watched if self.slow else max(self.watched - 1, 0)
        return Guide(self.grammar, move, self.slow, watched)

    def dead_end(self, guesses: int) -> str:
        """Why nothing could be drawn after that many guesses."""
        if error := self.states[guesses].error:
            return f"the grammar failed partway: {explain(error)}"
        return "no token is left to draw: the grammar and allowed_token_ids rule out every one"

    def next_move(self) -> Move | None:
        if not self.states:
            return self.move
        guesses = (self.guesses or [])[len(self.states) - 1 :]
        allowed = guesses and self.states[-1].allows(guesses[0])
        return Move(self.states[-1], guesses[0]) if allowed else None


def work(grammars: Grammars, guides: list[Guide], limit: float = math.inf) -> None:
    """Fill in the guides' masks. Past `limit` seconds, they count as slow."""
    guides = [guide for guide in guides if guide.masks.set_running_or_notify_cancel()]
    try:
        for guide in guides:
            if guide.move is None:
                guide.states.append(grammars.start(guide.grammar))
        began = time.perf_counter()
        used = time.thread_time()
        while moves := {guide: move for guide in guides if (move := guide.next_move())}:
            for guide, state in zip(moves, grammars.advance(list(moves.values())), strict=True):
                guide.states.append(state)
        # The first clock also counts waiting for the GIL, and the second may tick coarsely.
        slow = min(time.perf_counter() - began, time.thread_time() - used) > limit
    except BaseException as error:  # the step loop raises it, or it would wait for ever
        for guide in guides:
            guide.masks.set_exception(error)
        return
    for guide in guides:
        guide.slow = slow
        guide.masks.set_result([state.mask for state in guide.states])
