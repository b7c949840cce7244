"""A model's tokenizer, with each token's exact bytes.

Text is always made by joining tokens' bytes and decoding them as UTF-8. So a reply is the same
streamed or not, and its first token keeps its leading space.
"""

import codecs
import itertools
import re
from functools import cached_property
from typing import Any, Self

from ...kernels.errors import StartupError
from ..checkpoint.config import one_line
from ..checkpoint.files import ModelFiles
from .encoder import Encoder
from .pretrained import decoder_json, load_pretrained

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained  # transformers' own
        self._backend = pretrained.backend_tokenizer
        # A trainer may leave any of these behind.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._backend.encode_special_tokens = False
        if getattr(self._backend.model, "dropout", None):
            self._backend.model.dropout = None
        self._encoder = Encoder(self._backend)
        self._added = self._backend.get_added_tokens_decoder()
        self.special = frozenset(id_ for id_, token in self._added.items() if token.special)
        self.opening = self._opening()  # what is put before a text: a BOS, or nothing
        self.pieces = self._all_pieces()
        self.size = len(self.pieces)
        self.longest_piece = max(map(len, self.pieces))

    @classmethod
    def load(cls, files: ModelFiles, config: Any) -> Self | None:
        """None if the model has no tokenizer."""
        try:
            pretrained = load_pretrained(files, config)
            return None if pretrained is None else cls(pretrained)
        except Exception as error:  # the loaders raise all kinds, the bare Exception included
            remote = "trust_remote_code" in str(error)
            reason = "isotoken does not run a repository's own code" if remote else one_line(error)
            raise StartupError(
                f"cannot load the tokenizer of {files.name}: {reason} (see --tokenizer)"
            ) from error

    def encode(
        self, text: str, add_special_tokens: bool, most: int | None = None, salt: str | None = None
    ) -> list[int]:
        """See `Encoder.encode`. A prompt is to be continued, so no EOS is ever put after it."""
        tokens = self._encoder.encode(text, most, salt)
        spelt = tokens[: len(self.opening)] == self.opening
        return self.opening + tokens if add_special_tokens and not spelt else tokens

    def offsets(self, text: str, count: int) -> list[int]:
        """Where the last `count` of `encode`'s tokens start. An added BOS covers no text."""
        starts = [0] * len(self.opening)
        reached = 0
        for start, end in self._encoder.spans(text):
            # Some tokenizers leave a token's leading space out of its span.
            starts.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return starts[len(starts) - count :]

    def decode(self, tokens: list[int], skip_special_tokens: bool = False) -> tuple[str, list[int]]:
        """A whole text, and where each token starts in it."""
        pieces = [self.piece(token, skip_special_tokens) for token in tokens]
        first = next((index for index, piece in enumerate(pieces) if piece), None)
        if first is not None and self._adds_space:
            pieces[first] = pieces[first].removeprefix(b" ")
        decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        offsets = list(itertools.accumulate(map(len, map(decoder.decode, pieces)), initial=0))
        return b"".join(pieces).decode(errors="replace"), offsets[:-1]

    def piece(self, token: int, skip_special_tokens: bool = False) -> bytes:
        """A token's bytes. A model's vocabulary may run past the tokenizer's; those have none."""
        if token >= self.size or (skip_special_tokens and token in self.special):
            return b""
        return self.pieces[token]

    def _opening(self) -> list[int]:
        sample = self._backend.encode("a 1", add_special_tokens=True)
        added = itertools.takewhile(bool, sample.special_tokens_mask)
        return list(sample.ids[: sum(added)])

    def _all_pieces(self) -> list[bytes]:
        recipe = decoder_json(self.pretrained)
        byte_level = '"ByteLevel"' in recipe
        byte_fallback = '"ByteFallback"' in recipe
        alphabet = _byte_alphabet()
        is_spelt_in_it = re.compile(f"[{re.escape(''.join(alphabet))}]*").fullmatch
        as_latin = str.maketrans(alphabet)
        vocabulary = self._backend.get_vocab()
        pieces = [b""] * (max(vocabulary.values()) + 1)
        for name, token in vocabulary.items():
            if byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
                pieces[token] = bytes.fromhex(byte[1])
            elif byte_level and token in self._added:
                pieces[token] = name.encode()
            elif byte_level and is_spelt_in_it(name):
                pieces[token] = name.translate(as_latin).encode("latin-1")
            else:  # decoded behind another token, since decoders trim the start of a text
                pieces[token] = self._join(["a", name])[len(self._join(["a"])) :].encode()
        return pieces

    @cached_property
    def _adds_space(self) -> bool:
        """Whether encoding puts a space before a text, which decoding then takes away."""
        tokens = self.encode("a", add_special_tokens=False)
        spaced = b"".join(map(self.piece, tokens)).startswith(b" ")
        return spaced and not self._backend.decode(tokens, False).startswith(" ")

    def _join(self, names: list[str]) -> str:
        decoder = self._backend.decoder
        return str(decoder.decode(names)) if decoder else " ".join(names)


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the rest from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
