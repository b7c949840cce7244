"""The grammar of a turn's calls, from just after their marker to the reply's end."""

import json
from collections import defaultdict
from collections.abc import Sequence

from ....sampler.errors import RequestError
from ....sampler.grammar.formats import Grammar
from ....sampler.grammar.limits import Budget, Cache
from ....sampler.grammar.native import to_json
from ....sampler.grammar.schema.convert import schema_rule
from ..tools import Function
from .lark import NOTHING, Lark, either
from .pairs import StrictPairs, any_pairs
from .shapes import arguments_schema
from .symbols import Alphabet
from .syntaxes import Syntax

_WRITTEN: Cache[Grammar] = Cache(16_000_000)  # characters


def trigger(syntax: Syntax, alphabet: Alphabet) -> tuple[str, str]:
    """The marker's symbols that commit a reply to a call, and those that are left to the grammar.

    A grammar starts between tokens, and the last ">" of a marker in plain text usually shares its
    token with what follows.
    """
    symbols = alphabet.spell(syntax.marker)
    if symbols.endswith(">") and syntax.marker not in alphabet.added:
        return symbols[:-1], ">"
    return symbols, ""


def calls_grammar(
    syntax: Syntax, alphabet: Alphabet, functions: Sequence[Function], parallel: bool
) -> Grammar:
    """An agent sends the same tools in every turn, so their grammar is kept."""
    spelt = alphabet.spell(repr(syntax)), trigger(syntax, alphabet)  # all that a vocabulary changes
    offered = [(each.name, each.strict and arguments_schema(each)) for each in functions]
    key = json.dumps([spelt, offered, parallel])
    grammar = _WRITTEN.get(key)
    if grammar is None:
        grammar = _write(syntax, alphabet, functions, parallel)
        _WRITTEN.put(key, grammar, len(key) + len(grammar.lark))
    return grammar


def _write(
    syntax: Syntax, alphabet: Alphabet, functions: Sequence[Function], parallel: bool
) -> Grammar:
    lark = Lark(alphabet)
    budget = Budget()
    names = defaultdict(list)  # by the rule of their arguments, which many share
    for function in functions:
        try:
            names[_arguments(lark, syntax, function, budget)].append(to_json(function.name))
        except ValueError as error:
            raise unenforceable(function, str(error)) from None
        except RecursionError:
            raise unenforceable(function, "it is nested too deeply") from None
    calls = [_call(lark, syntax, either(*named), arguments) for arguments, named in names.items()]
    try:
        call = lark.rule(f"{either(*calls)} {_optional(syntax.after_arguments)}")
    except ValueError as error:
        raise RequestError("tools", str(error)) from None
    more = f"({lark.markup(syntax.next)} {call})*" if parallel and syntax.next else NOTHING
    opening = lark.literal(trigger(syntax, alphabet)[1]), _optional(syntax.after_marker)
    # A model that ends its last line must not be driven by that into another call.
    closing = either(lark.markup(syntax.last), lark.markup(syntax.last + "\n"))
    parts = *opening, lark.markup(syntax.first), call, more, closing
    return Grammar(lark.source(" ".join(parts)), "tools", shared=True)


def _call(lark: Lark, syntax: Syntax, name: str, arguments: str) -> str:
    markup = lark.markup
    usual = f"{markup(syntax.before_name)} {name} {markup(syntax.middle)} {arguments}"
    if (last := syntax.name_last) is None:
        return usual
    named = f"{markup(last.before_name)} {name} {markup(last.after_name)}"
    return either(usual, f"{markup(last.before_arguments)} {arguments} {named}")


def unenforceable(function: Function, problem: str) -> RequestError:
    return RequestError("tools", f"the strict schema of {function.name} is refused: {problem}")


def _arguments(lark: Lark, syntax: Syntax, function: Function, budget: Budget) -> str:
    schema = arguments_schema(function)
    if schema["type"] != "object":
        raise ValueError("the type of its parameters must be object")
    if syntax.pairs is None:
        return lark.rule(schema_rule(schema, budget))
    if not function.strict:
        return lark.rule(any_pairs(lark, syntax.pairs))
    schema_rule(schema, budget)  # which refuses what is not a schema at all
    return lark.rule(StrictPairs(lark, syntax.pairs, schema, budget).arguments())


def _optional(regex: str) -> str:
    return f"/{regex}/?" if regex else NOTHING
