"""Write a GBNF grammar as Lark. Every node gets a name, so none clash and nothing nests."""

from ..limits import Cache
from ..native import on_new_stack, to_json
from .lexemes import Lexing
from .syntax import Call, Characters, Either, Node, Repeat, Text, parse

_CONVERTED: Cache[str] = Cache(8_000_000)  # characters


def from_gbnf(text: str) -> str:
    lark = _CONVERTED.get(text)
    if lark is None:
        lark = on_new_stack(_convert, text)
        _CONVERTED.put(text, lark, len(text) + len(lark) + 500)
    return lark


def _convert(text: str) -> str:
    lexing = Lexing(parse(text))
    names: dict[tuple[Node, bool], str] = {}
    unwritten: list[tuple[Node, bool]] = []

    def symbol(node: Node, in_lexeme: bool) -> str:
        terminal = in_lexeme or lexing.is_lexeme(node)
        if isinstance(node, Characters):
            return _class(node)
        if isinstance(node, Text) and terminal:
            return to_json(node.text)
        if isinstance(node, Call):
            node = lexing.rules[node.name]
        if (node, terminal) not in names:
            names[node, terminal] = f"{'T' if terminal else 'r'}{len(names)}"
            unwritten.append((node, terminal))
        return names[node, terminal]

    def body(node: Node, terminal: bool) -> str:
        if isinstance(node, Call | Characters) or (terminal and isinstance(node, Text)):
            return symbol(node, terminal)
        if not terminal and lexing.is_lexeme(node):
            return symbol(node, terminal)
        parts = node.parts if terminal and not isinstance(node, Text) else lexing.parts(node)
        symbols = [symbol(part, terminal) for part in parts]
        if isinstance(node, Repeat):
            return f"{symbols[0]}{{{node.least},{'' if node.most is None else node.most}}}"
        return (" | " if isinstance(node, Either) else " ").join(symbols)

    lines = [f"start: {symbol(lexing.root, False)}"]
    for entry in unwritten:  # which grows meanwhile
        lines.append(f"{names[entry]}: {body(*entry)}")
    return "\n".join(lines)


def _class(node: Characters) -> str:
    items = "".join("-".join(rf"\x{{{end:x}}}" for end in sorted({*ends})) for ends in node.ranges)
    return f"/[{items}]/" if items else r"/[^\x00-\x{10ffff}]/"
