"""A reply as a string of symbols: a character for each byte, and one for each special token.

Markers are found in it by ordinary string search, however the model's tokens cut them, and no text
can pass for a special token.
"""

import re
from bisect import bisect_left
from collections.abc import Iterator
from functools import cached_property

from ..tokenizer import Tokenizer

SPACE = " \n\r\t"

_BYTES = 256
_SPECIAL = re.compile(r"([^\x00-\xff])")


def symbols_of(token: int, tokenizer: Tokenizer) -> str:
    if token in tokenizer.special:
        return chr(_BYTES + token)
    return tokenizer.piece(token).decode("latin-1")


def as_bytes(text: str) -> str:
    """A text's symbols if no special token spells any of it."""
    return text.encode().decode("latin-1")


def runs(symbols: str) -> Iterator[bytes | int]:
    """Its stretches of bytes, and the special tokens between them."""
    for index, part in enumerate(_SPECIAL.split(symbols)):
        if part:
            yield ord(part) - _BYTES if index % 2 else part.encode("latin-1")


class Alphabet:
    """Spells markers for one vocabulary, and finds the tokens that complete them."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.added: dict[str, int] = tokenizer.pretrained.get_added_vocab()
        special = [name for name, token in self.added.items() if token in tokenizer.special]
        names = "|".join(map(re.escape, sorted(special, key=len, reverse=True)))
        self._special = re.compile(f"({names or '(?!)'})")
        self._completing: dict[tuple[str, bool], dict[str, frozenset[int]]] = {}

    def spell(self, text: str) -> str:
        """A text's symbols, with special tokens wherever it names them."""
        parts = enumerate(self._special.split(text))
        return "".join(chr(_BYTES + self.added[p]) if i % 2 else as_bytes(p) for i, p in parts)

    def one_by_one(self, symbols: str) -> list[int]:
        """A token for each symbol, up to the first that has none of its own."""
        tokens = []
        for symbol in symbols:
            place = bisect_left(self._sorted, (symbol,))
            if place == len(self._sorted) or self._sorted[place][0] != symbol:
                break
            tokens.append(self._sorted[place][1])
        return tokens

    def completing(self, marker: str, and_more: bool) -> dict[str, frozenset[int]]:
        """For each start of a marker, the tokens that would complete it.

        With `and_more`, only those that also run on past its end.
        """
        if (marker, and_more) not in self._completing:
            found = {
                marker[:cut]: frozenset(
                    token
                    for symbols, token in self._starting(marker[cut:])
                    if len(symbols) >= len(marker) - cut + and_more
                )
                for cut in range(1, len(marker))
            }
            found[""] = frozenset(
                token
                for symbols, token in self._sorted
                if marker in symbols and (not and_more or marker in symbols[:-1])
            )
            self._completing[marker, and_more] = found
        return self._completing[marker, and_more]

    def _starting(self, start: str) -> list[tuple[str, int]]:
        first = bisect_left(self._sorted, (start,))
        return self._sorted[first : bisect_left(self._sorted, (start + chr(0x10FFFF),))]

    @cached_property
    def _sorted(self) -> list[tuple[str, int]]:
        tokens = range(self.tokenizer.size)
        return sorted((symbols_of(token, self.tokenizer), token) for token in tokens)
