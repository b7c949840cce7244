"""Turn a value into JSON as it arrives, from JSON, Python's literals, or text with bare keys.

All text here is symbols, in which JSON needs to escape the same characters.
"""

import ast
import json
import re
from collections.abc import Collection
from typing import Any

from .cursor import Cursor, Reading, Sink
from .symbols import SPACE, as_bytes

_ESCAPES = {code: json.dumps(chr(code))[1:-1] for code in [*range(0x20), ord('"'), ord("\\")]}
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}
_WORD = re.compile(r"[\w.+-]+", re.ASCII)
_TYPES = {dict: "object", list: "array", bool: "boolean", int: "integer", float: "number"}


def escaped(text: str) -> str:
    return text.translate(_ESCAPES)


def read_text(cursor: Cursor, out: Sink, *ends: str) -> Reading[None]:
    """A string that is written as it is, up to one of the ends."""
    out('"')
    yield from cursor.until(*ends, sink=lambda text: out(escaped(text)))
    out('"')


def read_value(cursor: Cursor, out: Sink, quote: str = "") -> Reading[None]:
    """JSON comes out exactly as it went in."""
    brackets = []  # that are open
    at_key = False
    while True:
        first = yield from cursor.peek()
        if quote and (yield from cursor.skip(quote)):
            yield from read_text(cursor, out, quote)
        elif first in "\"'":
            yield from _read_string(cursor, out)
        elif first in "{[]},:" + SPACE:
            out((yield from cursor.take()))
            if first in "{[":
                brackets.append(first)
            elif first in "]}":
                del brackets[-1:]
            if first in SPACE:
                continue
        elif at_key:
            yield from read_text(cursor, out, ":")
            out(":")
        else:
            word = [(yield from cursor.take())]
            yield from cursor.run(_WORD, word.append)
            out(_CONSTANTS.get("".join(word), "".join(word)))
        if not brackets:
            return
        at_key = first in "{," and brackets[-1] == "{"


def _read_string(cursor: Cursor, out: Sink) -> Reading[None]:
    quote = yield from cursor.take()
    out('"')
    while (yield from cursor.until(quote, "\\", sink=lambda text: out(escaped(text)))) != quote:
        letter = yield from cursor.take()
        out(letter if letter == "'" else "\\" + letter)
    out('"')


def typed(text: str, types: Collection[str]) -> str:
    """The JSON of a bare value. It is a string unless it reads as something that `types` allows."""
    written = _as_json(text.strip(SPACE))
    if written is not None:
        value = json.loads(written)
        kind = "null" if value is None else _TYPES.get(type(value))
        allowed = kind in types or (kind == "integer" and "number" in types)
        if kind is not None and (allowed or "string" not in types):
            return written
    return f'"{escaped(text)}"'


def _as_json(text: str) -> str | None:
    try:
        json.loads(text, parse_constant=_refuse)
        return text
    except (ValueError, RecursionError):
        if text not in _CONSTANTS and not text.startswith(("[", "{")):
            return None
    try:  # some templates print arrays and objects as Python does
        value = ast.literal_eval(text.encode("latin-1").decode())
        return as_bytes(json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


def _refuse(constant: str) -> Any:
    raise ValueError(f"{constant} is not JSON")
