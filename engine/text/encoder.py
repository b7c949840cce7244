"""Turn text into ids in bounded memory, without tokenising a conversation again at each turn.

The ids are always those that the tokenizer gives for the whole text in one call.
"""

import ctypes
import hashlib
import platform
import re
import threading
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

BUDGET_BYTES = 3 * 2**19  # of text being tokenised at once, which takes up to 400 times its size
LARGEST_SHARE = 2**20  # a longer text counts as this, so short ones never wait for it
CACHED_TOKENS = 2**22

_SHORTEST_SEGMENT = 256  # characters; a shorter one is not worth a call of its own
_ENTRY_COST = 64  # what a cache entry takes besides its ids, in ids
_WINDOW = 2**14  # characters that are counted at a time
_WORTH_COUNTING = 2**17  # bytes
_WORTH_TRIMMING = 2**16  # bytes
_TAG = re.compile(r"[<\[][^<>\[\]]{1,64}[>\]]")


class TooManyTokensError(Exception):
    """A text was given up, since it is sure to have more tokens than were wanted."""


class Budget:
    """Bounds the text that threads work on at once."""

    def __init__(self) -> None:
        self._free = BUDGET_BYTES
        self._freed = threading.Condition()

    @contextmanager
    def share(self, text: str) -> Iterator[None]:
        size = min(len(text.encode()), LARGEST_SHARE)
        with self._freed:
            self._freed.wait_for(lambda: size <= self._free)
            self._free -= size
        try:
            yield
        finally:
            if size > _WORTH_TRIMMING and platform.libc_ver()[0] == "glibc":
                ctypes.CDLL(None).malloc_trim(0)  # or each thread would keep what it has freed
            with self._freed:
                self._free += size
                self._freed.notify_all()


_BUDGET = Budget()  # one for the process, like the memory that it guards


class SegmentCache:
    """The ids of recently used segments, by digest."""

    def __init__(self) -> None:
        self._entries = OrderedDict[bytes, "array[int]"]()
        self._size = 0
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple[type[Self], tuple[()]]:
        """Another process starts with an empty one."""
        return type(self), ()

    def get(self, key: bytes) -> "array[int] | None":
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
            return self._entries.get(key)

    def put(self, key: bytes, tokens: list[int]) -> None:
        with self._lock:
            if key not in self._entries:
                self._entries[key] = array("I", tokens)
                self._size += len(tokens) + _ENTRY_COST
            while self._size > CACHED_TOKENS:
                self._size -= len(self._entries.popitem(last=False)[1]) + _ENTRY_COST


class Encoder:
    """Adds no special token. The backend's batch calls release the GIL, so those are used."""

    def __init__(self, backend: Any) -> None:
        self._backend = backend
        self._borders = _borders(backend)
        self._cache = SegmentCache()

    def encode(self, text: str, most: int | None = None, salt: str | None = None) -> list[int]:
        """A text of far more than `most` tokens raises TooManyTokensError, at a bounded cost.

        Only texts with the same `salt` share cached segments, so timing reveals nothing across.
        """
        *earlier, last = self._segments(text)
        salted = hashlib.sha256(repr(salt).encode()).digest()
        tokens: list[int] = []
        for segment in earlier:
            key = hashlib.sha256(salted + segment.encode()).digest()
            if (cached := self._cache.get(key)) is not None:
                tokens += cached
            else:
                fresh = self._within(segment, None if most is None else most - len(tokens))
                self._cache.put(key, fresh)
                tokens += fresh
        return tokens + self._within(last, None if most is None else most - len(tokens))

    def spans(self, text: str) -> list[tuple[int, int]]:
        """The characters that each of `encode`'s tokens covers."""
        with _BUDGET.share(text):
            return list(self._backend.encode_batch([text], False, False)[0].offsets)

    def _segments(self, text: str) -> Iterator[str]:
        """The same beginning of a text is always cut in the same places."""
        start = 0
        position = _SHORTEST_SEGMENT
        while self._borders and (tag := _TAG.search(text, position)):
            position = tag.end()
            if tag[0] in self._borders:
                yield text[start : tag.start()]
                start = tag.start()
                position = start + _SHORTEST_SEGMENT
        yield text[start:]

    def _within(self, text: str, room: int | None) -> list[int]:
        """A long text is first counted in windows, which takes little memory and can stop early."""
        if room is not None and room < 0:
            raise TooManyTokensError
        if room is not None and len(text.encode()) > max(room, _WORTH_COUNTING):
            count = 0
            for start in range(0, len(text), _WINDOW):
                count += len(self._ids(text[start : start + _WINDOW]))
                # Each cut may add a token or two. This leaves a margin of many times that.
                if count * 7 // 8 > room + _WINDOW // 8:
                    raise TooManyTokensError
        return self._ids(text)

    def _ids(self, text: str) -> list[int]:
        with _BUDGET.share(text):
            return list(self._backend.encode_batch_fast([text], False, False)[0].ids)


def _borders(backend: Any) -> frozenset[str]:
    """The added tokens, such as `<|im_start|>`, before which a cut changes no id.

    The backend first finds the added tokens that it matches in raw text, and then tokenises each
    stretch between them on its own. A stretch knows only whether it starts the text, which is why
    the cut comes before the token. It is safe if the token is sure to be matched there: no other
    can begin earlier and run into it, and none looks at what is to its left or at word borders.
    """
    raw = [token for token in backend.get_added_tokens_decoder().values() if not token.normalized]
    if any(token.lstrip or token.single_word for token in raw):
        return frozenset()
    inner = {character for token in raw for character in token.content[1:]}
    tags = (token.content for token in raw if _TAG.fullmatch(token.content))
    return frozenset(tag for tag in tags if tag[0] not in inner)
