"""A model's tokenizer, with each token's exact bytes.

Text is always made by joining tokens' bytes and decoding them as UTF-8. So a reply is the same
streamed or not, and its first token keeps its leading space.
"""

import re
import threading
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from importlib.util import find_spec
from typing import Any, Self

from ...kernels.ops import StartupError
from ..checkpoint.config import one_line
from ..checkpoint.files import ModelFiles, refuse_pointer
from .stops import TextStream

_VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.json"
_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_HUGE_TEXT = threading.Lock()


class Tokenizer:
    def __init__(self, pretrained: Any) -> None:
        self.pretrained = pretrained  # transformers' own
        self._backend = pretrained.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._added = self._backend.get_added_tokens_decoder()
        self.special = frozenset(id_ for id_, token in self._added.items() if token.special)
        self.pieces = self._all_pieces()
        self.size = len(self.pieces)
        self.longest_piece = max(map(len, self.pieces))

    @classmethod
    def load(cls, files: ModelFiles, config: Any) -> Self | None:
        """None if the model has no tokenizer."""
        problem = f"cannot load the tokenizer of {files.name}"
        source = next((name for name in _VOCABULARY_FILES if name in files.listed), None)
        if source is None:
            if "tokenizer_config.json" in files.listed:
                raise StartupError(f"{problem}: it has none of {', '.join(_VOCABULARY_FILES)}")
            return None
        refuse_pointer(files.folder / source)
        if source == "tokenizer.model" and not _reads_sentencepiece():
            raise StartupError(
                f"{problem}: a tokenizer.model alone needs `pip install sentencepiece protobuf`"
            )
        try:
            tokenizer = cls(pretrained := _pretrained(files, config))
        except Exception as error:  # the loaders raise all kinds, the bare Exception included
            remote = "trust_remote_code" in str(error)
            reason = "isotoken does not run a repository's own code" if remote else one_line(error)
            raise StartupError(f"{problem}: {reason}") from error
        if not pretrained.chat_template:  # a model that also takes images may keep it here alone
            pretrained.chat_template = files.json("chat_template.json").get("chat_template")
        return tokenizer

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        with _turn(text):  # the batch call releases the GIL, so other threads carry on
            return list(self._backend.encode_batch_fast([text], False, add_special_tokens)[0].ids)

    def offsets(self, text: str, add_special_tokens: bool) -> list[int]:
        """Where each of `encode`'s tokens starts. An added one starts where the last ended."""
        with _turn(text):
            spans = self._backend.encode_batch([text], False, add_special_tokens)[0].offsets
        starts = []
        reached = 0
        for start, end in spans:
            # Some tokenizers leave a token's leading space out of its span.
            starts.append(min(start, reached) if end else reached)
            reached = max(reached, end)
        return starts

    def decode(self, tokens: list[int], skip_special_tokens: bool) -> tuple[str, list[int]]:
        """A whole text, and where each token starts in it."""
        stream = TextStream()
        offsets = []
        at_start = True
        for token in tokens:
            piece = self.piece(token, skip_special_tokens)
            if at_start and piece:
                at_start = False
                piece = piece.removeprefix(b" ") if self._adds_space else piece
            offsets.append(len(stream.text))
            stream.add(piece)
        stream.close()
        return stream.text, offsets

    def piece(self, token: int, skip_special_tokens: bool = False) -> bytes:
        """A token's bytes. A model's vocabulary may run past the tokenizer's; those have none."""
        if token >= self.size or (skip_special_tokens and token in self.special):
            return b""
        return self.pieces[token]

    def _all_pieces(self) -> list[bytes]:
        recipe = _decoding(self.pretrained)
        byte_level = '"ByteLevel"' in recipe
        byte_fallback = '"ByteFallback"' in recipe
        alphabet = _byte_alphabet()
        vocabulary = self._backend.get_vocab()
        pieces = [b""] * (max(vocabulary.values()) + 1)
        for name, token in vocabulary.items():
            if byte_fallback and (byte := _BYTE_TOKEN.fullmatch(name)):
                pieces[token] = bytes.fromhex(byte[1])
            elif byte_level and token in self._added:
                pieces[token] = name.encode()
            elif byte_level and alphabet.keys() >= set(name):
                pieces[token] = bytes(map(alphabet.__getitem__, name))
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


def _pretrained(files: ModelFiles, config: Any) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    loaded = AutoTokenizer.from_pretrained(files.folder, config=config, trust_remote_code=False)
    # Some byte-level tokenizers name Llama 2's class, which would rebuild them to drop all spaces.
    if "ByteLevel" not in _decoding(loaded) and "ByteLevel" in str(
        files.json("tokenizer.json").get("decoder")
    ):
        return PreTrainedTokenizerFast.from_pretrained(files.folder)
    return loaded


def _decoding(pretrained: Any) -> str:
    """The steps of its decoder, as JSON."""
    decoder = pretrained.backend_tokenizer.decoder
    return str(decoder.__getstate__().decode()) if decoder else ""


def _reads_sentencepiece() -> bool:
    return all(map(find_spec, ["sentencepiece", "google", "google.protobuf"]))


def _turn(text: str) -> AbstractContextManager[object]:
    """Tokenising takes many times a text's size in memory, so huge texts go one at a time."""
    return _HUGE_TEXT if len(text) > 1_000_000 else nullcontext()


def _byte_alphabet() -> dict[str, int]:
    """Byte-level vocabularies spell a printable byte as itself, and the rest from U+0100 on."""
    printable = [byte for byte in range(256) if chr(byte).isprintable() and byte != 0x20]
    others = [byte for byte in range(256) if byte not in printable]
    return {chr(b): b for b in printable} | {chr(256 + i): b for i, b in enumerate(others)}
