"""Write a Lark grammar, rule by rule, for one vocabulary."""

from collections.abc import Callable

from ....sampler.grammar.limits import MAX_LARK_LENGTH
from ....sampler.grammar.native import to_json
from .symbols import Alphabet, runs

NOTHING = '""'

_ANY_TEXT = "/(?s:.*)/"
# llguidance sees at once that nothing is outside this. With `_ANY_TEXT` it would search every
# length that a text may have, and meet its limit partway through a call.
_ANY_BYTES = r"(~/[^\s\S]/)"


class Lark:
    """Its methods give expressions, to be used in further rules."""

    def __init__(self, alphabet: Alphabet) -> None:
        self.spell = alphabet.spell
        self._lines: list[str] = []
        self._names: dict[object, str] = {}
        self._length = 0

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._lines])

    def rule(self, body: str, options: str = "") -> str:
        return self.define((body, options), lambda: body, options=options)

    def terminal(self, body: str) -> str:
        """One lexeme. The lexer never goes back, so what could be cut two ways must be one."""
        return self.define(("terminal", body), lambda: body, letter="T")

    def define(
        self, key: object, write: Callable[[], str], letter: str = "r", options: str = ""
    ) -> str:
        """The rule for a key, written once. While it is being written, it may refer to itself."""
        if key not in self._names:
            name = self._names[key] = f"{letter}{len(self._names)}"
            line = f"{name}{options}: {write()}"
            self._lines.append(line)
            self._length += len(line)
            if self._length > MAX_LARK_LENGTH:
                raise ValueError(f"the grammar is over the limit of {MAX_LARK_LENGTH} characters")
        return self._names[key]

    def markup(self, text: str) -> str:
        return self.literal(self.spell(text))

    def literal(self, symbols: str) -> str:
        return " ".join(map(_run, runs(symbols))) or NOTHING

    def text_until(self, end: str, pad: str = "", texts: str | None = None) -> str:
        """A text that does not hold `end`, and then `pad` and `end`.

        `texts` is an expression of terminals for what it may be. By default it is any.
        """
        first, *rest = runs(self.spell(end))
        closing = _run(first)
        if isinstance(first, int):
            return f"{self.terminal(f'({texts or _ANY_TEXT}) {to_json(pad)}')} {self.markup(end)}"
        if rest:  # a special token follows, which no text holds
            lexeme = self.terminal(f"({texts or _ANY_TEXT}) {to_json(pad)} {closing}")
            return " ".join([lexeme, *map(_run, rest)])
        if texts is None:
            return self.rule(f"{_ANY_TEXT} {closing}", "[lazy]")
        without = f"({texts}) & ~({_ANY_BYTES} {closing} {_ANY_BYTES})"
        return self.terminal(f"({without}) {to_json(pad)} {closing}")


def either(*choices: str) -> str:
    return f"({' | '.join(choices)})"


def _run(run: bytes | int) -> str:
    return f"<[{run}]>" if isinstance(run, int) else to_json(run.decode())
