"""Masks from grammars, through llguidance.

A mask allows exactly the tokens whose bytes keep the text a prefix of the grammar's language, and
EOS where the text is complete. It depends on nothing but the grammar and the tokens so far.
"""

import os
import threading
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from .structured import Grammar

# Otherwise, where only one text can follow, llguidance allows only the tokenizer's spelling of it.
# That would make replies depend on the tokenizer library's version, and on its normalisers.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
# llguidance's own limits count work, not time, so a grammar meets them on any machine or on none.
_LIMITS = LLParserLimits(verbose_errors=False)
# llguidance recurses through a grammar's rules, and the longest that we take would overflow an
# ordinary stack. Only the pages in use take memory.
_STACK_BYTES = 512 * 2**20
_STARTING_THREADS = threading.Lock()
QUICK_THREADS = min(max(2, (os.cpu_count() or 1) // 2), 8)
_CACHED = 64  # compiled grammars


class GrammarState:
    """A place in a grammar. If `error` is set, its mask allows nothing.

    Make states on the threads of `Grammars` only.
    """

    def __init__(self, matcher: LLMatcher, words: int) -> None:
        self._matcher = matcher
        self.mask = np.frombuffer(matcher.compute_bitmask(), np.int32, words)
        self.error = matcher.get_error()
        if self.error:
            self.mask = np.zeros_like(self.mask)

    def allows(self, token: int) -> bool:
        return bool(self.mask[token >> 5] >> (token & 31) & 1)

    def after(self, token: int, last_use: bool = False) -> "GrammarState":
        """The token must be allowed, since a matcher never recovers from one that is not.

        `last_use` saves a copy, whose cost grows with the text, and spoils this state.
        """
        assert self.allows(token)
        matcher = self._matcher if last_use else self._matcher.deep_copy()
        matcher.consume_token(token)
        return GrammarState(matcher, len(self.mask))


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
        tokenizer, words = LLTokenizer(tokens, eos_token=sorted(eos_ids)), -(-size // 32)

        @lru_cache(_CACHED)
        def compiled(lark: str) -> GrammarState:
            matcher = LLMatcher(tokenizer, lark + _NO_FORCING, log_level=0, limits=_LIMITS)
            warnings = matcher.get_grammar_warnings()  # each is about something that it ignores
            state = GrammarState(matcher, words)
            state.error = state.error or "; ".join(warnings)
            return state

        self._compiled = compiled
        self.slow_threads = _threads(2, "grammar-slow")
        self.quick_threads = _threads(QUICK_THREADS, "grammar")

    def __reduce__(self) -> tuple[Any, ...]:
        return Grammars, self._arguments

    def start(self, grammar: Grammar) -> GrammarState:
        """The state before any token. It is shared, so no use of it is the last."""
        return self._compiled(grammar.lark)

    def problem(self, grammar: Grammar) -> str:
        """Why a grammar cannot be served, or nothing. Waits while it compiles."""
        state = self.slow_threads.submit(self.start, grammar).result()
        return explain(state.error) if state.error else ""


def explain(error: str) -> str:
    """llguidance's message in one line, without its listing of the grammar."""
    if error.startswith("NoExtension"):
        return "no token of this model can continue the grammar"
    message = error.partition("\n   1 | ")[0].partition("\n<non-verbose/>")[0]
    message = message.rpartition("failed to compile JSON schema: ")[2]
    return " ".join(message.partition(" Enable 'coerce_one_of'")[0].split())[:500]


def _threads(count: int, name: str) -> ThreadPoolExecutor:
    """A pool whose threads all start now, since the stack's size is a global setting."""
    pool, everyone = ThreadPoolExecutor(count, name), threading.Barrier(count)
    with _STARTING_THREADS:
        usual = threading.stack_size(_STACK_BYTES)
        try:
            for _ in range(count):
                pool.submit(everyone.wait)
        finally:
            threading.stack_size(usual)
    return pool
