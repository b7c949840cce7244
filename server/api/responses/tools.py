"""The tools of a request, and the functions that the model sees in their place."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Discriminator, Field, Tag

from ....engine.text.tools import MAX_TOOLS, Name
from ....sampler.fields import Text
from ..turns import Lenient, function_tool, kind_of, only

CUSTOM_ARGUMENT = "input"
_CUSTOM_SCHEMA = {
    "type": "object",
    "properties": {CUSTOM_ARGUMENT: {"type": "string"}},
    "required": [CUSTOM_ARGUMENT],
    "additionalProperties": False,
}


class FunctionTool(Lenient):
    type: Literal["function"]
    name: Name
    description: Text | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None

    def function(self) -> dict[str, Any]:
        return self.model_dump(exclude={"type", "name"})


class CustomFormat(Lenient):
    type: Literal["text", "grammar"]
    syntax: Text | None = None
    definition: Text | None = None


class CustomTool(Lenient):
    """It takes free text. The model is shown its grammar, and is not held to it."""

    type: Literal["custom"]
    name: Name
    description: Text | None = None
    format: CustomFormat | None = None

    def function(self) -> dict[str, Any]:
        grammar = self.format.definition if self.format else None
        rule = grammar and f"The {CUSTOM_ARGUMENT} follows this grammar:\n{grammar}"
        description = "\n".join(filter(None, [self.description, rule]))
        return {"description": description, "parameters": _CUSTOM_SCHEMA, "strict": True}


class HostedTool(Lenient):
    """One that OpenAI would run itself, such as a web search. It is left out."""

    type: str


def _kind(tool: Any) -> str:
    kind = kind_of(tool, "function")
    return f"({kind})" if kind in ("function", "custom", "namespace") else "(hosted)"


_Function = Annotated[FunctionTool, Tag("(function)")]
_Custom = Annotated[CustomTool, Tag("(custom)")]
_FEW = Field(max_length=MAX_TOOLS, fail_fast=True)


class Namespace(Lenient):
    type: Literal["namespace"]
    name: Name
    description: Text = ""
    tools: Annotated[
        list[Annotated[_Function | _Custom, Discriminator(_kind), only("function", "custom")]], _FEW
    ]


_Namespace = Annotated[Namespace, Tag("(namespace)")]
_Hosted = Annotated[HostedTool, Tag("(hosted)")]
Tools = Annotated[
    list[Annotated[_Function | _Custom | _Namespace | _Hosted, Discriminator(_kind)]], _FEW
]


class Named(Lenient):
    """A tool, as a call or a choice names it."""

    name: Annotated[Text, Field(min_length=1)]
    namespace: Text | None = None

    @property
    def flat_name(self) -> str:
        return _flat(self.namespace, self.name)


class NamedTool(Named):
    type: Literal["function", "custom"]


class AllowedTools(Lenient):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required"]
    tools: Annotated[list[Annotated[NamedTool, only("function", "custom")]], _FEW]


def _form(choice: Any) -> str:
    kind = kind_of(choice)
    return "(mode)" if kind is None else "(subset)" if kind == "allowed_tools" else "(named)"


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("(mode)")]
    | Annotated[NamedTool, Tag("(named)")]
    | Annotated[AllowedTools, Tag("(subset)")],
    Discriminator(_form),
    only("function", "custom", "allowed_tools"),
]


def chat_choice(choice: ToolChoice) -> Any:
    if isinstance(choice, AllowedTools):
        tools = [function_tool(tool.flat_name) for tool in choice.tools]
        return {"type": "allowed_tools", "allowed_tools": {"mode": choice.mode, "tools": tools}}
    return choice if isinstance(choice, str) else function_tool(choice.flat_name)


@dataclass(frozen=True)
class Offered:
    tool: FunctionTool | CustomTool
    namespace: str | None = None

    @property
    def flat_name(self) -> str:
        return _flat(self.namespace, self.tool.name)

    def chat_tool(self) -> dict[str, Any]:
        return function_tool(self.flat_name, **self.tool.function())


def offered(tools: Tools) -> Iterator[Offered]:
    for tool in tools:
        if isinstance(tool, Namespace):
            yield from (Offered(inner, tool.name) for inner in tool.tools)
        elif not isinstance(tool, HostedTool):
            yield Offered(tool)


def _flat(namespace: str | None, name: str) -> str:
    return f"{namespace.removesuffix('__')}__{name}" if namespace else name
