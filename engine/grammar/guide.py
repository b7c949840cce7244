"""A sequence's place in its grammar, worked out on other threads while the device computes."""

import math
import time
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ...kernels.ops import Ints
from ...sampler.grammar.formats import Grammar
from ...sampler.grammar.matcher import Grammars, GrammarState, Move, explain


class Ban(NamedTuple):
    """One mask for every draw of a span. It needs no thread, so it is never late."""

    mask: Ints


@lru_cache(64)
def ban(tokens: frozenset[int], vocabulary: int) -> Ban:
    mask = np.full(-(-vocabulary // 32), -1, np.int32)
    return Ban(mask & ~_allowing(np.zeros_like(mask), tokens))


@dataclass(eq=False, slots=True)
class Guide:
    """Gives the masks of one span: for its first draw, and for the draw after each guess."""

    grammar: Grammar
    eos: int
    end_ids: tuple[int, ...]  # are allowed wherever `eos` is
    move: Move | None = None  # from the last span's state; at the start there is none
    slow: bool = False  # the last span's masks took long
    watched: int = 0  # spans for which its masks will still be timed on their own
    essential: bool = False  # its span is too long to compute again, so the step waits for it
    guesses: list[int] | None = None  # set when its masks are asked for
    # These end at the first guess that the grammar forbids, or where it is near its limits.
    states: list[GrammarState] = field(default_factory=list)
    masks: Future[list[Ints]] = field(default_factory=Future)

    def after(self, drawn: list[int], last_use: bool) -> "Guide":
        """The guide for the next span. All of `drawn` but the last are this one's guesses."""
        move = Move(self.states[len(drawn) - 1], drawn[-1], last_use)
        watched = self.watched if self.slow else max(self.watched - 1, 0)
        return Guide(self.grammar, self.eos, self.end_ids, move, self.slow, watched)

    def dead_end(self, guesses: int) -> str:
        """Why nothing could be drawn after that many guesses."""
        if error := self.states[guesses].error:
            return f"the grammar failed partway: {explain(error)}"
        return "no token is left to draw: the grammar and allowed_token_ids rule out every one"

    def mask(self, state: GrammarState) -> Ints:
        if self.end_ids and state.allows(self.eos):
            return _allowing(state.mask, self.end_ids)
        return state.mask

    def next_move(self) -> Move | None:
        if not self.states:
            return self.move
        if self.states[-1].near_limits and not self.essential:
            return None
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
        guide.masks.set_result(list(map(guide.mask, guide.states)))


def _allowing(mask: Ints, tokens: Iterable[int]) -> Ints:
    """A copy that also allows these."""
    words = mask.view(np.uint32).copy()
    for token in tokens:
        words[token >> 5] |= 1 << (token & 31)
    return words.view(np.int32)
