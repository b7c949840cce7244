"""How each family of models writes tool calls and reasoning. A new one is a new record here.

A text below stands for a special token wherever the model's vocabulary has one of that name.
"""
# ruff: noqa: RUF001

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal


@dataclass(frozen=True)
class Pairs:
    """Arguments as `before_key KEY before_value VALUE after_value`, for each, and then `end`."""

    before_key: str
    before_value: str
    after_value: str
    end: str
    between: str = ""
    pad: str = ""  # between a value and `after_value`; models sometimes leave it out
    # bare: a string as it is, and all else as JSON. python: literals. quoted: like JSON, but with
    # bare keys, and strings as they are between two `quote`s.
    values: Literal["bare", "python", "quoted"] = "bare"
    quote: str = ""
    before_json: str = ""  # if set, it replaces `before_value` for all but a bare string
    sorted_keys: bool = False


@dataclass(frozen=True)
class NameLast:
    """A call in the other order: `before_arguments ARGUMENTS before_name NAME after_name`."""

    before_arguments: str
    before_name: str
    after_name: str


@dataclass(frozen=True)
class Syntax:
    """Calls as `marker first CALL`, then `next CALL` for each other, and then `last`.

    A CALL is `before_name NAME middle ARGUMENTS`.
    """

    name: str
    marker: str
    first: str
    middle: str
    next: str | None  # None if a turn holds one call
    last: str
    pairs: Pairs | None = None  # else the arguments are a JSON object
    before_name: str = ""  # apart from `first` and `next` only if the name may also come last
    name_last: NameLast | None = None
    # Where the marker counts: anywhere in the text, at its start, or in place of a channel.
    place: Literal["text", "start", "header"] = "text"
    after_marker: str = ""  # a regex for what a model may add there
    after_arguments: str = ""  # likewise
    end: str = ""  # a token that ends a turn of calls, besides the usual ones
    also: tuple["Syntax", ...] = ()  # other spellings that the same models use

    @property
    def spellings(self) -> tuple["Syntax", ...]:
        return self, *self.also

    def write(self, calls: Sequence[tuple[str, Mapping[str, Any]]]) -> str:
        """For a template that does not show calls itself."""
        between = self.next or f"{self.last}\n{self.marker}{self.first}"
        written = [
            self.before_name + name + self.middle + _arguments(self.pairs, given)
            for name, given in calls
        ]
        return self.marker + self.first + between.join(written) + self.last


def _arguments(pairs: Pairs | None, arguments: Mapping[str, Any]) -> str:
    if pairs is None:
        return json.dumps(arguments, ensure_ascii=False)
    written = []
    for key, value in arguments.items():
        before = pairs.before_value
        if pairs.before_json and not isinstance(value, str):
            before = pairs.before_json
        text = _value(pairs, value)
        written.append(f"{pairs.before_key}{key}{before}{text}{pairs.pad}{pairs.after_value}")
    return pairs.between.join(written) + pairs.end


def _value(pairs: Pairs, value: Any) -> str:
    if isinstance(value, str) and pairs.values != "python":
        return pairs.quote + value + pairs.quote
    if pairs.values == "quoted" and isinstance(value, dict):
        return "{" + _arguments(pairs, value)
    if pairs.values == "quoted" and isinstance(value, list):
        return "[" + ",".join(_value(pairs, item) for item in value) + "]"
    return json.dumps(value, ensure_ascii=False)


HERMES = Syntax(
    "hermes",
    marker="<tool_call>",
    first='\n{"name": "',
    middle='", "arguments": ',
    next='}\n</tool_call>\n<tool_call>\n{"name": "',
    last="}\n</tool_call>",
)
_QWEN_XML = Syntax(
    "qwen3_xml",
    marker="<tool_call>",
    first="\n<function=",
    middle=">",
    pairs=Pairs("\n<parameter=", ">\n", "</parameter>", end="\n</function>", pad="\n"),
    next="\n</tool_call>\n<tool_call>\n<function=",
    last="\n</tool_call>",
)
_LLAMA = Syntax(
    "llama3_json",
    marker='{"name":',
    first=' "',
    middle='", "parameters": ',
    next=None,
    last="}",
    place="start",
    end="<|eom_id|>",
)
_MISTRAL = Syntax(
    "mistral", marker="[TOOL_CALLS]", first="", middle="[ARGS]", next="[TOOL_CALLS]", last=""
)
_MISTRAL_LIST = Syntax(
    "mistral",
    marker="[TOOL_CALLS]",
    after_marker=" ",
    first='[{"name": "',
    middle='", "arguments": ',
    after_arguments=', "id": "[a-zA-Z0-9]{9}"',
    next='}, {"name": "',
    last="}]",
)
_DEEPSEEK_V31 = Syntax(
    "deepseek_v31",
    marker="<｜tool▁calls▁begin｜>",
    first="<｜tool▁call▁begin｜>",
    middle="<｜tool▁sep｜>",
    next="<｜tool▁call▁end｜><｜tool▁call▁begin｜>",
    last="<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
)
_DEEPSEEK_V3 = Syntax(
    "deepseek_v3",
    marker="<｜tool▁calls▁begin｜>",
    first="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    middle="\n```json\n",
    next="\n```<｜tool▁call▁end｜>\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    last="\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
)
_DEEPSEEK_V41 = Syntax(
    "deepseek_v41",
    marker="<｜DSML｜ calls>",
    first='\n<｜DSML｜ invoke name="',
    middle='">',
    pairs=Pairs(
        '\n<｜DSML｜ parameter name="',
        '" string="true">',
        "</｜DSML｜ parameter>",
        end="\n</｜DSML｜ invoke>",
        before_json='" string="false">',
    ),
    next='\n<｜DSML｜ invoke name="',
    last="\n</｜DSML｜ calls>",
)
_GLM_47 = Syntax(
    "glm47",
    marker="<tool_call>",
    first="",
    middle="",
    pairs=Pairs("<arg_key>", "</arg_key><arg_value>", "</arg_value>", end="</tool_call>"),
    next="<tool_call>",
    last="",
    end="<|observation|>",
)
_GLM_45 = replace(
    _GLM_47,
    name="glm45",
    pairs=Pairs("\n<arg_key>", "</arg_key>\n<arg_value>", "</arg_value>", end="\n</tool_call>"),
    next="\n<tool_call>",
)
_HARMONY = Syntax(
    "openai",
    marker=" to=functions",
    first=".",
    middle="<|channel|>commentary json<|message|>",
    next=None,
    last="",
    place="header",
    end="<|call|>",
)
_HARMONY_AS_TRAINED = replace(
    _HARMONY, marker="<|channel|>commentary to=functions", middle=" <|constrain|>json<|message|>"
)
_GEMMA_4 = Syntax(
    "gemma4",
    marker="<|tool_call>",
    first="call:",
    middle="{",
    pairs=Pairs(
        "", ":", "", end="}", between=",", values="quoted", quote='<|"|>', sorted_keys=True
    ),
    next="<tool_call|><|tool_call>call:",
    last="<tool_call|>",
    end="<|tool_response>",
)
_GRANITE = Syntax(
    "granite",
    marker="<|tool_call|>",
    after_marker=" ",
    first="[{",
    before_name='"name": "',
    middle='", "arguments": ',
    name_last=NameLast('"arguments": ', ', "name": "', '"'),
    next="}, {",
    last="}]",
)
_LFM_2 = Syntax(
    "lfm2",
    marker="<|tool_call_start|>",
    first="[",
    middle="(",
    pairs=Pairs("", "=", "", end=")", between=", ", values="python"),
    next=", ",
    last="]<|tool_call_end|>",
)
_OLMO_3 = replace(
    _LFM_2, name="olmo3", marker="<function_calls>", first="", next="\n", last="</function_calls>"
)

# Of those that share a marker, the first is taken when a template shows no more than that.
SYNTAXES = (
    HERMES,
    _QWEN_XML,
    _GLM_47,
    _GLM_45,
    _MISTRAL,
    _MISTRAL_LIST,
    _DEEPSEEK_V31,
    _DEEPSEEK_V3,
    _DEEPSEEK_V41,
    replace(_HARMONY, also=(_HARMONY_AS_TRAINED,)),
    _GEMMA_4,
    replace(_GRANITE, also=(replace(_GRANITE, marker="<tool_call>"),)),
    _LFM_2,
    _OLMO_3,
    replace(_LLAMA, also=(replace(_LLAMA, marker='<|python_tag|>{"name":'),)),
)
SYNTAX_ALIASES = {"qwen3_coder": "qwen3_xml"}  # vLLM's names


@dataclass(frozen=True)
class Channels:
    """A reply as a series of messages, each opened by a header. Reasoning is the first."""

    final: str
    preamble: str  # text before a call
    again: str  # between one message's end and the next one's header


@dataclass(frozen=True)
class Thinking:
    """Reasoning as `before open ... close after`, at the start of a reply."""

    name: str
    open: str
    close: str
    before: str = ""  # white space, as is `after`
    after: str = ""
    channels: Channels | None = None


HARMONY = Thinking(
    "openai_gptoss",
    "<|channel|>analysis<|message|>",
    "<|end|>",
    channels=Channels(
        final="<|channel|>final<|message|>",
        preamble="<|channel|>commentary<|message|>",
        again="<|start|>assistant",
    ),
)
THINKINGS = (
    HARMONY,
    Thinking("gemma4", "<|channel>thought", "<channel|>"),
    Thinking("mistral", "[THINK]", "[/THINK]"),
    Thinking("think", "<think>", "</think>", after="\n\n"),
)
THINKING_ALIASES = dict.fromkeys(["deepseek_r1", "deepseek_v3", "qwen3", "glm45", "olmo3"], "think")
