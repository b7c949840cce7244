"""Read a turn's calls as they arrive, in any syntax. Its grammar has already given them shape."""

import codecs
import re
from collections.abc import Callable, Mapping
from typing import Any

from ..tools import NAME_CHARACTER, Function
from .cursor import Cursor, Reading
from .events import Arguments, CallStart, Event
from .pairs import bare_text
from .shapes import Shapes, arguments_schema, members_of
from .symbols import Alphabet
from .syntaxes import NameLast, Pairs, Syntax
from .values import escaped, read_text, read_value, typed

_NAME = re.compile(f"{NAME_CHARACTER}+")


class CallReader:
    def __init__(
        self,
        syntax: Syntax,
        alphabet: Alphabet,
        functions: Mapping[str, Function],
        call_id: Callable[[int], str],
    ) -> None:
        self.complete = False  # whether the text so far ends after a call's arguments
        self._syntax = syntax
        self._spell = alphabet.spell
        self._functions = functions
        self._call_id = call_id
        self._cursor = Cursor()
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._events: list[Event] = []
        self._index = 0
        self._reading = self._read_calls()

    def read(self, symbols: str) -> list[Event]:
        """The first symbols are those that follow the marker."""
        self._cursor.text += symbols
        next(self._reading, None)
        events = self._events
        self._events = []
        return events

    def _out(self, symbols: str) -> None:
        if text := self._decoder.decode(symbols.encode("latin-1", errors="ignore")):
            self._events.append(Arguments(self._index, text))

    def _read_calls(self) -> Reading[None]:
        syntax = self._syntax
        cursor = self._cursor
        yield from cursor.skip(">")  # which the marker may have left
        yield from cursor.until(self._spell(syntax.first))
        while True:
            yield from cursor.peek()
            self.complete = False
            last = syntax.name_last
            if last and (yield from cursor.skip(self._spell(last.before_arguments))):
                yield from self._read_name_last(last)
            else:
                yield from self._read_name_first()
            self.complete = True
            if syntax.next is None:
                return
            yield from cursor.until(self._spell(syntax.next))
            self._index += 1

    def _read_name_first(self) -> Reading[None]:
        syntax = self._syntax
        name = yield from self._read_name(syntax.before_name)
        yield from self._cursor.until(self._spell(syntax.middle))
        if syntax.pairs is None:
            yield from read_value(self._cursor, self._out)
        else:
            yield from self._read_pairs(syntax.pairs, self._functions[name])

    def _read_name_last(self, last: NameLast) -> Reading[None]:
        """The arguments wait, since every API opens a call with its name."""
        parts: list[str] = []
        yield from read_value(self._cursor, parts.append)
        yield from self._read_name(last.before_name)
        self._out("".join(parts))

    def _read_name(self, before: str) -> Reading[str]:
        parts: list[str] = []
        yield from self._cursor.until(self._spell(before))
        yield from self._cursor.run(_NAME, parts.append)
        name = "".join(parts)
        self._events.append(CallStart(self._index, self._call_id(self._index), name))
        return name

    def _read_pairs(self, pairs: Pairs, function: Function) -> Reading[None]:
        cursor = self._cursor
        shapes = Shapes(arguments_schema(function) if function.strict else function.parameters)
        root = shapes.followed(shapes.root)
        properties = members[0] if (members := members_of(root)) else root.get("properties")
        separators = [self._spell(each) for each in (pairs.before_value, pairs.before_json) if each]
        self._out("{")
        comma = ""
        while not (yield from cursor.skip(self._spell(pairs.end))):
            yield from cursor.until(self._spell(pairs.between * bool(comma) + pairs.before_key))
            parts: list[str] = []
            separator = yield from cursor.until(*separators, sink=parts.append)
            key = "".join(parts)
            self._out(f'{comma}"{escaped(key)}": ')
            comma = ", "
            name = key.encode("latin-1", errors="ignore").decode(errors="replace")
            schema = properties.get(name) if isinstance(properties, dict) else None
            if pairs.values != "bare" or separator != separators[0]:
                yield from self._read_literal(pairs)
            else:
                yield from self._read_bare(pairs, shapes, schema, function.strict)
        self._out("}")

    def _read_literal(self, pairs: Pairs) -> Reading[None]:
        yield from read_value(self._cursor, self._out, self._spell(pairs.quote))
        yield from self._cursor.until(self._spell(pairs.after_value))

    def _read_bare(self, pairs: Pairs, shapes: Shapes, schema: Any, strict: bool) -> Reading[None]:
        """A bare value takes its type from the schema. Only a string can be passed on in pieces."""
        types = shapes.types(schema)
        if strict:
            strings, nullable = bare_text(shapes, schema, pairs)
            if strings is None:
                yield from self._read_literal(pairs)
                return
            types = {"string", "null"} if nullable else {"string"}
        end = self._spell(pairs.after_value)
        if types == {"string"} or (pairs.before_json and not strict):
            yield from read_text(self._cursor, self._out, pairs.pad + end, end)
        else:
            parts: list[str] = []
            yield from self._cursor.until(pairs.pad + end, end, sink=parts.append)
            self._out(typed("".join(parts), types))
