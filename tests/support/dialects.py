"""A small chat template for each syntax of tool calls, and a stand-in for the engine's masks.

The templates are written from each family's published format, not from our records of them.
"""
# ruff: noqa: RUF001

import functools
import importlib.util
import itertools
import re
from pathlib import Path

import numpy as np
from models import byte_level_tokenizer
from tokenizers import AddedToken

from isotoken import Completion, SamplingParams
from isotoken.engine.intake import Intake
from isotoken.engine.text.messages import Chat
from isotoken.engine.text.template import ChatTemplate
from isotoken.engine.text.tokenizer import Tokenizer
from isotoken.sampler.grammar.matcher import Grammars, Move
from isotoken.sampler.sampler import Vocabulary

EOS = 2
THINK = "<think>\n@\n</think>\n\n"
PAIRS = "{% for k, v in f.arguments.items() %}@{% endfor %}"
BARE = "{{ v if v is string else v | tojson }}"
JSON_CALL = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}'
COMMA = "{{ ', ' if not loop.last }}"
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>{% elif v is mapping %}{{ "{" }}'
    "{% for k, x in v | dictsort %}{{ k }}:{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for x in v %}{{ value(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def template(call, before="", after="", between="", thought="", final="", macros="", tools=True):
    """`call` is the Jinja for the call `c` of the function `f`. In `thought`, @ is reasoning."""
    reasoning = thought.replace("@", "{{ m.reasoning_content }}")
    source = (
        macros
        + "{% if tools %}<s>tools {{ tools | tojson }}</s>{% endif %}" * tools
        + "{% for m in messages %}<s>{{ m.role }}:"
        + f"{{% if m.reasoning_content %}}{reasoning}{{% endif %}}"
        + f"{{% if not m.tool_calls %}}{final}{{% endif %}}{{{{ m.content }}}}"
        + f"{{% if m.tool_calls %}}{before}{{% for c in m.tool_calls %}}{{% set f = c.function %}}"
        + f"{call}{{% if not loop.last %}}{between}{{% endif %}}{{% endfor %}}{after}{{% endif %}}"
        + "</s>{% endfor %}{% if add_generation_prompt %}<s>assistant:{% endif %}"
    )
    return source.replace("\n", "{{ '\\n' }}")  # transformers drops a new line after a tag


def pairs(pair):
    return PAIRS.replace("@", pair)


_PYTHON = "{{ f.name }}(" + pairs("{{ k }}={{ @ }}" + COMMA) + ")"
_DEEPSEEK = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>", "tools": False}

# By the name of the syntax that each has, and what sets it apart from another of that name.
TEMPLATES = {
    "hermes": template(f"<tool_call>\n{JSON_CALL}}}\n</tool_call>", between="\n", thought=THINK),
    "qwen3_xml": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + pairs(f"<parameter={{{{ k }}}}>\n{BARE}\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
        thought=THINK,
    ),
    "llama3_json": template(JSON_CALL.replace('"arguments"', '"parameters"') + "}"),
    "mistral": template(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", thought="[THINK]@[/THINK]"
    ),
    "mistral list": template(JSON_CALL + ', "id": "{{ c.id }}"}', "[TOOL_CALLS][", "]", ", "),
    "mistral spaced": template(JSON_CALL + "}", "[TOOL_CALLS] [", "]", ", "),
    "deepseek_v31": template(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>{{ '' + f.arguments }}<｜tool▁call▁end｜>",
        thought="<think>@</think>",
        **_DEEPSEEK,
    ),
    "deepseek_v3": template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n{{ '' + f.arguments }}"
        "\n```<｜tool▁call▁end｜>",
        between="\n",
        **_DEEPSEEK,
    ),
    "deepseek_v41": template(
        '\n<｜DSML｜ invoke name="{{ f.name }}">'
        + pairs(
            '\n<｜DSML｜ parameter name="{{ k }}" string="{{ (v is string) | tojson }}">'
            f"{BARE}</｜DSML｜ parameter>"
        )
        + "\n</｜DSML｜ invoke>",
        "<｜DSML｜ calls>",
        "\n</｜DSML｜ calls>",
    ),
    "glm47": template(
        "<tool_call>{{ f.name }}"
        + pairs(f"<arg_key>{{{{ k }}}}</arg_key><arg_value>{BARE}</arg_value>")
        + "</tool_call>",
        thought="<think>@</think>",
    ),
    "glm45": template(
        "<tool_call>{{ f.name }}\n"
        + pairs(f"<arg_key>{{{{ k }}}}</arg_key>\n<arg_value>{BARE}</arg_value>\n")
        + "</tool_call>",
        between="\n",
        thought="\n<think>@</think>\n",
    ),
    **{
        name: template(
            header + "<|message|>{{ f.arguments | tojson }}",
            thought="<|channel|>analysis<|message|>@<|end|><|start|>assistant",
            final="<|channel|>final<|message|>",
        )
        for name, header in {
            "openai": " to=functions.{{ f.name }}<|channel|>commentary json",
            "openai trained": "<|channel|>commentary to=functions.{{ f.name }} <|constrain|>json",
        }.items()
    },
    "gemma4": template(
        "<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>",
        thought="<|channel>thought\n@\n<channel|>",
        macros=GEMMA_VALUE,
    ),
    "granite": template(JSON_CALL + "}", "<|tool_call|>[", "]", ", "),
    "granite text": template(JSON_CALL + "}", "<tool_call>[", "]", ", "),
    "granite reversed": template(
        '{"arguments": {{ f.arguments | tojson }}, "name": "{{ f.name }}"}',
        "<|tool_call|>[",
        "]",
        ", ",
    ),
    "lfm2": template(
        _PYTHON.replace("@", "v | tojson if v is iterable else v"),
        "<|tool_call_start|>[",
        "]<|tool_call_end|>",
        ", ",
    ),
    "olmo3": template(
        _PYTHON.replace("@", "v | tojson"), "<function_calls>", "</function_calls>", "\n"
    ),
}
PLAIN = (
    "{% for m in messages %}<s>{{ m.role }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant:{% endif %}"
)

_MARKER = re.compile(
    r"""<\|[\w"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?[A-Z_]{4,}\]"""
    r"|</?(?:think|tool_call|arg_key|arg_value|function_calls)>"
)
# Tokens that straddle the borders of markers, as real vocabularies have.
_STRADDLING = [">\n", '>\n{"', "\n\n", ">.", '":', '":"', ".<", "></", '"}', ">[", "\n<"]


def real_templates():
    """Those that trl ships, if it is installed."""
    spec = importlib.util.find_spec("trl")
    folder = Path(spec.origin).parent / "chat_templates" if spec else None
    files = sorted(folder.glob("*.jinja")) if folder else []
    return {file.stem: file.read_text() for file in files if "training" not in file.stem}


@functools.cache
def _vocabulary(markers, kind):
    pretrained = byte_level_tokenizer()
    pretrained.bos_token = "<s>"
    pretrained.add_tokens([AddedToken(text, normalized=False) for text in markers])
    if kind == "special":
        pretrained.add_tokens(list(markers), special_tokens=True)
    tokenizer = Tokenizer(pretrained)
    tokenizer.pieces += [text.encode() for text in _STRADDLING]
    tokenizer.size = len(tokenizer.pieces)
    return tokenizer, Grammars(tokenizer.pieces, tokenizer.special, [EOS], tokenizer.size)


def markers_in(*sources):
    return tuple(sorted(set(_MARKER.findall("".join(sources)))))


_OUR_MARKERS = markers_in(*TEMPLATES.values(), "<|call|><|python_tag|><|tool_response>")


@functools.cache
def intake_for(source, kind="special", markers=_OUR_MARKERS, **parsers):
    """The markers are `special` tokens, ordinary `added` ones, or `text` with no token."""
    tokenizer, grammars = _vocabulary(() if kind == "text" else markers, kind)
    vocabulary = Vocabulary(tokenizer.size, tokenizer.size, frozenset([EOS]))
    loaded = ChatTemplate.load(tokenizer, source, **parsers)
    return Intake(tokenizer, loaded, vocabulary, 2**17, 8, grammars)


def turn_of(intake, messages=({"role": "user", "content": "Hi"},), params=None, **fields):
    [sampling] = SamplingParams(**{"seed": 1, **(params or {})}).per_prompt(1)
    return intake.turn(Chat.checked(messages=messages, **fields), sampling)


class Walk:
    """A reply in the making, under the masks that the engine would apply."""

    def __init__(self, intake, turn):
        self.tokens = []
        self._intake = intake
        self._place = turn.stages.start()
        self._state = self._place.grammar and intake.grammars.start(self._place.grammar)

    @property
    def free(self):
        return self._state is None and not self._place.banned

    @property
    def stopped(self):
        return self._place.stopped

    def allowed(self):
        if self._state is None:
            return [t for t in range(self._intake.tokenizer.size) if t not in self._place.banned]
        assert not self._state.error
        bits = np.unpackbits(self._state.mask.view(np.uint8), bitorder="little")
        return np.flatnonzero(bits).tolist()

    def allows(self, token):
        return self._state.allows(token) if self._state else token not in self._place.banned

    def draw(self, token):
        pieces = self._intake.tokenizer.pieces
        assert self.allows(token), (b"".join(pieces[t] for t in self.tokens), pieces[token])
        self.tokens.append(token)
        before = self._place.grammar
        self._place = self._place.after(token, self._intake.tokenizer)
        grammar = self._place.grammar
        if grammar is None or grammar is not before:
            self._state = grammar and self._intake.grammars.start(grammar)
        elif token != EOS:
            [self._state] = self._intake.grammars.advance([Move(self._state, token, True)])

    def write(self, text):
        for token in self._intake.tokenizer.encode(text, False):
            self.draw(token)
        return self


def parse(turn, tokens, cuts=(), reason="stop"):
    """The parser and its events, after the tokens have come in pieces."""
    parser = turn.parser()
    borders = [0, *sorted(cuts), len(tokens)]
    pieces = [tokens[a:b] for a, b in itertools.pairwise(borders) if a < b] or [[]]
    events = []
    for index, piece in enumerate(pieces):
        finish = reason if index == len(pieces) - 1 else None
        events += parser.feed(Completion(0, "", piece, None, None, [], turn.sampling.seed, finish))
    return parser, events


def found(parser):
    return parser.reasoning, parser.text, parser.tool_calls, parser.finish_reason
