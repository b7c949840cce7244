"""Masks from grammars, through llguidance.

A mask allows exactly the tokens whose bytes keep the text a prefix of the grammar's language, and
EOS where the text is complete. It depends on nothing but the grammar and the tokens so far.
"""

import os
import threading
from collections import OrderedDict
from collections.abc import Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask_par

from ...kernels.ops import Ints
from .formats import Grammar

# Otherwise, where only one text can follow, llguidance allows only the tokenizer's spelling of it.
# That would make replies depend on the tokenizer library's version, and on its normalisers.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
# llguidance's own limits count work, not time, so a grammar meets them on any machine or on none.
_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance recurses through a grammar's rules, and the longest that we take would overflow an
# ordinary stack. Only the pages in use take memory.
_STACK_BYTES = 256 * 2**20
_STARTING_THREADS = threading.Lock()
_CHECKED = 64  # grammars whose verdict is remembered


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


@dataclass(frozen=True)
class _Tokens:
    """A vocabulary, as llguidance's wrapper reads it."""

    tokens: Sequence[bytes]
    special_token_ids: Sequence[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: Any) -> list[int]:
        raise NotImplementedError("only forcing needs to tokenise")


class Grammars:
    """Compiles grammars for one vocabulary, and owns the threads on which they run.

    llguidance releases the GIL. Compiling and slow masks have threads apart from the rest.
    """

    def __init__(
        self, pieces: Sequence[bytes], special: Collection[int], eos_ids: Collection[int], size: int
    ) -> None:
        self._arguments = pieces, special, eos_ids, size
        padded = [*pieces[:size], *[b""] * (size - len(pieces))]
        marked = sorted(token for token in {*special, *eos_ids} if token < size)
        tokens = TokenizerWrapper(_Tokens(padded, marked, min(eos_ids)))
        self._tokenizer = LLTokenizer(tokens, eos_token=sorted(eos_ids))
        self._words = -(-size // 32)
        self._problems: OrderedDict[str, str] = OrderedDict()
        count = min(max(2, (os.cpu_count() or 1) // 2), 8)
        with _large_stacks():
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
            self._problems[grammar.lark] = problem
            if len(self._problems) > _CHECKED:
                self._problems.popitem(last=False)
        return problem

    def start(self, grammar: Grammar) -> GrammarState:
        """Compile anew for each sequence, on one of our threads.

        A matcher's copies share its lexer, which has one lock, and one limit that spoils them all.
        """
        lark = grammar.lark + _NO_FORCING
        matcher = LLMatcher(self._tokenizer, lark, log_level=0, limits=_LIMITS)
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


def explain(error: str) -> str:
    """llguidance's message in one line, without its listing of the grammar."""
    if error.startswith("NoExtension"):
        return "no token of this model can continue the grammar"
    message = error.partition("\n   1 | ")[0].partition("\n<non-verbose/>")[0]
    message = message.rpartition("failed to compile JSON schema: ")[2]
    return " ".join(message.partition(" Enable 'coerce_one_of'")[0].split())[:500]


@contextmanager
def _large_stacks() -> Iterator[None]:
    """For threads that start inside the block. Both settings are global, so they are put back."""
    with _STARTING_THREADS:
        usual = threading.stack_size(_STACK_BYTES)
        native = os.environ.get("RUST_MIN_STACK")
        os.environ["RUST_MIN_STACK"] = str(_STACK_BYTES)
        try:
            yield
        finally:
            threading.stack_size(usual)
            del os.environ["RUST_MIN_STACK"]
            os.environ.update({} if native is None else {"RUST_MIN_STACK": native})


def _started(count: int, name: str) -> ThreadPoolExecutor:
    pool = ThreadPoolExecutor(count, name)
    everyone = threading.Barrier(count)
    for _ in range(count):
        pool.submit(everyone.wait)
    return pool
