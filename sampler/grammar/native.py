"""What every use of llguidance needs: its vocabulary, its threads and its messages."""

import json
import os
import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

T = TypeVar("T")

# Otherwise, where only one text can follow, llguidance allows only the tokenizer's spelling of it.
# That would make replies depend on the tokenizer library's version, and on its normalisers.
_NO_FORCING = '\n%llguidance {"no_forcing": true}\n'
# llguidance recurses through a grammar's rules, and the longest that we take would overflow an
# ordinary stack. Only the pages in use take memory.
_STACK_BYTES = 256 * 2**20
_STARTING_THREADS = threading.Lock()
BYTES_EOS = 256


@dataclass(frozen=True)
class _Tokens:
    """A vocabulary, as llguidance's wrapper reads it."""

    tokens: Sequence[bytes]
    special_token_ids: Sequence[int]
    eos_token_id: int
    bos_token_id: None = None

    def __call__(self, text: Any) -> list[int]:
        raise NotImplementedError("only forcing needs to tokenise")


def vocabulary(
    pieces: Sequence[bytes], special: Collection[int], eos_ids: Collection[int]
) -> LLTokenizer:
    marked = sorted(token for token in {*special, *eos_ids} if token < len(pieces))
    tokens = TokenizerWrapper(_Tokens(pieces, marked, min(eos_ids)))
    return LLTokenizer(tokens, eos_token=sorted(eos_ids))


@cache
def bytes_vocabulary() -> LLTokenizer:
    """A token for each byte, to try a grammar without a model."""
    return vocabulary([bytes([byte]) for byte in range(256)] + [b"<eos>"], [], [BYTES_EOS])


def compile_lark(tokenizer: LLTokenizer, lark: str, limits: LLParserLimits) -> LLMatcher:
    """Call it on a thread with a large stack."""
    return LLMatcher(tokenizer, lark + _NO_FORCING, log_level=0, limits=limits)


def to_json(value: Any) -> str:
    """Compact JSON. Of a string, that is also its literal in Lark."""
    text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
    return text.replace("\x7f", "\\u007f")  # which Lark's strings cannot hold as it is


def explain(error: str) -> str:
    """llguidance's message in one line, without its listing of the grammar."""
    if error.startswith("NoExtension"):
        return "no token of this model can continue the grammar"
    if "symbols.len() < u16::MAX" in error:
        return "is too large: llguidance's limit is 65,525 symbols"
    message = re.split(r"\n   1 \| |<non-verbose/>|<backtrace>", error)[0]
    message = message.rpartition("failed to compile JSON schema: ")[2]
    return " ".join(message.partition(" Enable 'coerce_one_of'")[0].split())[:500]


@contextmanager
def large_stacks() -> Iterator[None]:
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


def on_new_stack(work: Callable[[str], T], text: str) -> T:
    """There, whether a text is nested too deeply does not depend on how deep the caller is."""
    with ThreadPoolExecutor(1, "grammar-rewrite") as thread:
        with large_stacks():
            result = thread.submit(work, text)
        try:
            return result.result()
        except RecursionError:
            raise ValueError("is nested too deeply, or refers to itself in a loop") from None
