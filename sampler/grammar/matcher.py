"""Masks from grammars, through llguidance.

A mask allows exactly the tokens whose bytes keep the text a prefix of the grammar's language, and
EOS where the text is complete. It depends on nothing but the grammar and the tokens so far.
"""

import os
import threading
from collections.abc import Collection, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from .formats import Grammar
from .limits import Cache
from .native import compile_lark, large_stacks, vocabulary
from .native import explain as explain

# llguidance's own limits count work, not time, so a grammar meets them on any machine or on none.
# Its default of 50,000 items is too few for a GBNF word that has to be read letter by letter.
_LIMITS = LLParserLimits(step_max_items=2_000_000, verbose_errors=False)
# Copies of a matcher have one lexer, so guesses, beams and other sequences spend its room and save
# each other's work. Meeting a limit there fails no request: the place is reached again by its own
# tokens alone, with far more work allowed for a mask, and only that verdict counts.
_SHARED_LIMITS = LLParserLimits(max_lexer_states=10_000, verbose_errors=False)
_UNSHARED_LIMITS = LLParserLimits(
    step_max_items=2_000_000, step_lexer_fuel=5_000_000, verbose_errors=False
)
_MOST_SHARED = 16  # grammars that are kept compiled
_CHECKED = 16_000_000  # characters of the grammars whose verdict is remembered


@dataclass(eq=False)
class _Shared:
    """A grammar compiled once. Its matchers have one lexer, which a limit spoils for them all."""

    lark: str
    first: "GrammarState | None" = None
    compiling: threading.Lock = field(default_factory=threading.Lock)
    spoilt: bool = False

    def has_failed(self) -> bool:
        """A matcher that has stopped no longer reports its lexer's errors, so ask another."""
        assert self.first is not None
        matcher = self.first.matcher.deep_copy()
        matcher.compute_bitmask()
        return matcher.is_error()


class _Trail(NamedTuple):
    shared: _Shared
    tokens: tuple[Any, ...] = ()  # the earlier ones, in this form, and the last
    redone: bool = False  # it has left a lexer that met a limit


class GrammarState(NamedTuple):
    """A place in a grammar. If `error` is set, its mask allows nothing."""

    matcher: LLMatcher
    mask: NDArray[np.int32]
    error: str
    trail: _Trail | None = None  # how to reach it again

    @property
    def near_limits(self) -> bool:
        """If so, the mask after a wrong guess could spoil its lexer, and that is dear to redo."""
        return self.trail is not None and (self.trail.redone or self.trail.shared.spoilt)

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
        self._tokenizer: LLTokenizer | None = None
        self._words = -(-size // 32)
        self._problems: Cache[str] = Cache(_CHECKED)
        self._shared: Cache[_Shared] = Cache(_MOST_SHARED)
        self._sharing = threading.Lock()
        count = min(max(2, (os.cpu_count() or 1) // 2), 8)
        with large_stacks():
            self.slow_threads = _started(count, "grammar-slow")
            self.quick_threads = _started(count, "grammar")
            self._executor = LLExecutor(count)

    def __reduce__(self) -> tuple[Any, ...]:
        return _prepared, self._arguments

    def prepare(self) -> LLTokenizer:
        """The first grammar does this otherwise. It can hold the GIL for half a second."""
        if self._tokenizer is None:
            pieces, special, eos_ids, size = self._arguments
            padded = [*pieces[:size], *[b""] * (size - len(pieces))]
            self._tokenizer = vocabulary(padded, special, eos_ids)
        return self._tokenizer

    def problem(self, grammar: Grammar) -> str:
        """Why a grammar cannot be served, or nothing. Waits while it compiles."""
        key = f"{grammar.shared:d}{grammar.lark}"  # their limits differ
        problem = self._problems.get(key)
        if problem is None:
            problem = explain(self.slow_threads.submit(self.start, grammar).result().error)
            self._problems.put(key, problem, len(key) + 1000)
        return problem

    def may_begin(self, grammar: Grammar, texts: Iterable[Sequence[int]]) -> bool:
        """Whether it allows any of these runs of tokens at its start. Waits while it compiles."""

        def check() -> bool:
            matcher = self.start(grammar).matcher
            return any(matcher.validate_tokens(list(text)) == len(text) for text in texts)

        return self.slow_threads.submit(check).result()

    def start(self, grammar: Grammar) -> GrammarState:
        """Call it on one of our threads. Each sequence compiles a grammar that is not shared."""
        if not grammar.shared:
            first = self._compile(grammar.lark, _LIMITS)
            trail = _Trail(_Shared(grammar.lark, first))
            return first._replace(matcher=first.matcher.deep_copy(), trail=trail)
        with self._sharing:
            shared = self._shared.get(grammar.lark)
            if shared is None or shared.spoilt:
                shared = _Shared(grammar.lark)
                self._shared.put(grammar.lark, shared, 1)
        with shared.compiling:
            first = shared.first = shared.first or self._compile(grammar.lark, _SHARED_LIMITS)
            state = first._replace(matcher=first.matcher.deep_copy(), trail=_Trail(shared))
        return self._trusted(state)

    def advance(self, moves: Sequence[Move]) -> list[GrammarState]:
        """Make moves side by side, in native threads. Call it on one of our threads."""
        assert all(state.allows(token) for state, token, _ in moves)
        matchers = [
            state.matcher if last else state.matcher.deep_copy() for state, _, last in moves
        ]
        tokens = [move.token for move in moves]
        self._executor.consume_token_par(list(zip(matchers, tokens, strict=True)))
        states = self._states(matchers)
        for index, (state, token, _) in enumerate(moves):
            if state.trail:
                shared, earlier, redone = state.trail
                trail = _Trail(shared, (earlier, token), redone)
                states[index] = self._trusted(states[index]._replace(trail=trail))
        return states

    def _trusted(self, state: GrammarState) -> GrammarState:
        """If its lexer has met a limit, follow the same tokens with a new one."""
        assert state.trail is not None
        shared, earlier, _ = state.trail
        if not state.error and not (state.matcher.is_stopped() and shared.has_failed()):
            return state
        shared.spoilt = True
        tokens = []
        while earlier:
            earlier, token = earlier
            tokens.append(token)
        first = self._compile(shared.lark, _UNSHARED_LIMITS)
        trail = _Trail(_Shared(shared.lark, first), state.trail.tokens, redone=True)
        state = first._replace(matcher=first.matcher.deep_copy())
        while tokens and not state.error:
            [state] = self.advance([Move(state, tokens.pop(), last_use=True)])
        return state._replace(trail=trail)

    def _compile(self, lark: str, limits: LLParserLimits) -> GrammarState:
        matcher = compile_lark(self.prepare(), lark, limits)
        warnings = matcher.get_grammar_warnings()  # each is about something that it would ignore
        [state] = self._states([matcher])
        return state._replace(error=state.error or "; ".join(warnings))

    def _states(self, matchers: list[LLMatcher]) -> list[GrammarState]:
        masks = np.empty((len(matchers), self._words), np.int32)
        placed = [(matcher, row) for row, matcher in enumerate(matchers)]
        fill_next_token_bitmask_par(self._executor, placed, masks)
        errors = [matcher.get_error() for matcher in matchers]
        masks[list(map(bool, errors))] = 0
        return list(map(GrammarState, matchers, masks, errors))


def _prepared(*arguments: Any) -> Grammars:
    """A server gets its copy while the engine loads, and so has the time."""
    grammars = Grammars(*arguments)
    grammars.prepare()
    return grammars


def _started(count: int, name: str) -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(count, name)
    everyone = threading.Barrier(count)
    for _ in range(count):
        pool.submit(everyone.wait)
    return pool
