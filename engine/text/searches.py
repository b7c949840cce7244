"""Have a template's searches stop once they are done, which changes none of its output.

Gemma 4's template looks for each message's neighbours with loops that set a flag and then idle to
the end of the conversation. Its time would grow with the square of the number of messages.
"""

import re

from jinja2 import Environment, TemplateSyntaxError, nodes

_SEARCH = re.compile(
    r"^ *\{%- for \w+ in range\([^%\n]*-%\}(?=\s*\{%- if (?:not )?(\w+\.\w+) -%\})", re.MULTILINE
)


def with_breaks(source: str) -> str:
    if not _SEARCH.search(source):
        return source
    try:
        tree = Environment(extensions=["jinja2.ext.loopcontrols"]).parse(source)
    except TemplateSyntaxError:  # transformers knows more tags, and reports true errors
        return source
    loops = list(tree.find_all(nodes.For))

    def mended(search: re.Match[str]) -> str:
        line = 1 + source.count("\n", 0, search.start())
        loop = next((each for each in loops if each.lineno == line), None)
        if loop is None or not _idles(loop, search[1]):
            return search[0]
        return f"{search[0]}{{%- if {search[1]} -%}}{{%- break -%}}{{%- endif -%}}"

    return _SEARCH.sub(mended, source)


def _idles(loop: nodes.For, flag: str) -> bool:
    """Whether it does nothing at all once the flag, which its first `if` tests, is set."""
    if loop.else_ or loop.target == nodes.Name(flag.partition(".")[0], "store"):
        return False
    match loop.body:
        case [nodes.If(test=nodes.Not(), elif_=[], else_=[])]:
            return True
        case [nodes.If(test=nodes.Getattr(), body=[])]:
            return True
    return False
