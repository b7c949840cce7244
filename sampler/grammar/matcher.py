"""Masks from grammars, through llguidance.

A mask allows exactly the tokens whose bytes keep the text a prefix of the grammar's language, and
EOS where the text is complete. It depends on nothing but the grammar and the tokens so far.
"""

import os
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits
from llguidance.numpy import fill_next_token_bitmask_par

from ...kernels.ops import Ints
from .formats import Grammar
from .limits import Cache
from .native import compile_lark, large_stacks, vocabulary
from .native import explain as explain

# llguidance's own limits count work, not time, so a grammar meets them on any machine or on none.
_LIMITS = LLParserLimits(verbose_errors=False)
_CHECKED = 16_000_000  # characters of the grammars whose verdict is remembered


class GrammarState(NamedTuple):
    """A place in a grammar. If `error` is set, its mask allows nothing."""

    matcher: LLMatcher
    mask: Ints
    error: str

    def allows(self, token: int) -> bool:
        return bool(self.mask[token >> 5] >> (token & 31) & 1)


class Move(NamedTuple):
    state: GrammarState
    token: int  # which must be allowed, since a matcher never recovers from one that is not
    last_use: bool = False  # saves a copy, whose cost grows with the text, and spoils the state


class Grammars:
    """Compiles grammars for one vocabulary, and owns the threads on which they run.

    llguidance releases the GIL. Compiling and slow masks have threads apart from the rest.
    """

    def __init__(
        self, pieces: Sequence[bytes], special: Collection[int], eos_ids: Collection[int], size: int
    ) -> None:
        self._arguments = pieces, special, eos_ids, size
        padded = [*pieces[:size], *[b""] * (size - len(pieces))]
        self._tokenizer = vocabulary(padded, special, eos_ids)
        self._words = -(-size // 32)
        self._problems: Cache[str] = Cache(_CHECKED)
        count = min(max(2, (os.cpu_count() or 1) // 2), 8)
        with large_stacks():
            self.slow_threads = _started(count, "grammar-slow")
            self.quick_threads = _started(count, "grammar")
            self._executor = LLExecutor(count)

    def __reduce__(self) -> tuple[Any, ...]:
        return Grammars, self._arguments

    def problem(self, grammar: Grammar) -> str:
        """Why a grammar cannot be served, or nothing. Waits while it compiles."""
        problem = self._problems.get(grammar.lark)
        if problem is None:
            problem = explain(self.slow_threads.submit(self.start, grammar).result().error)
            self._problems.put(grammar.lark, problem, len(grammar.lark) + 1000)
        return problem

    def start(self, grammar: Grammar) -> GrammarState:
        """Compile anew for each sequence, on one of our threads.

        A matcher's copies share its lexer, which has one lock, and one limit that spoils them all.
        """
        matcher = compile_lark(self._tokenizer, grammar.lark, _LIMITS)
        warnings = matcher.get_grammar_warnings()  # each is about something that it would ignore
        [state] = self._states([matcher])
        return state._replace(error=state.error or "; ".join(warnings))

    def advance(self, moves: Sequence[Move]) -> list[GrammarState]:
        """Make moves side by side, in native threads. Call it on one of our threads."""
        assert all(state.allows(token) for state, token, _ in moves)
        matchers = [
            state.matcher if last else state.matcher.deep_copy() for state, _, last in moves
        ]
        tokens = [move.token for move in moves]
        self._executor.consume_token_par(list(zip(matchers, tokens, strict=True)))
        return self._states(matchers)

    def _states(self, matchers: list[LLMatcher]) -> list[GrammarState]:
        masks = np.empty((len(matchers), self._words), np.int32)
        placed = [(matcher, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._executor, placed, masks)
        errors = [matcher.get_error() for matcher in matchers]
        masks[list(map(bool, errors))] = 0
        return list(map(GrammarState, matchers, masks, errors))


def _started(count: int, name: str) -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(count, name)
    everyone = threading.Barrier(count)
    for _ in range(count):
        pool.submit(everyone.wait)
    return pool
