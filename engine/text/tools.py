"""The tools that a conversation offers, and the choice among them, in OpenAI's shape."""

import json
from collections import Counter
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Discriminator, Field, Tag

from ...sampler.errors import RequestError
from ...sampler.fields import Text, encodable
from ...sampler.options import Options

MAX_TOOLS = 512
MAX_TOOLS_LENGTH = 1_000_000  # characters, as JSON
NAME_CHARACTER = "[A-Za-z0-9_.:/-]"

Name = Annotated[str, Field(pattern=f"^{NAME_CHARACTER}{{1,128}}$")]


class Function(Options):
    name: Name
    description: Text = ""
    parameters: dict[str, Any] = Field(default={"type": "object", "properties": {}})
    strict: bool = False


class Tool(Options):
    IGNORED = frozenset({"cache_control"})

    type: Literal["function"]
    function: Function

    @property
    def shown(self) -> dict[str, Any]:
        """As the model sees it. Many templates need a description and parameters to be there."""
        function = self.function
        described = {"name": function.name, "description": function.description}
        return {"type": "function", "function": {**described, "parameters": function.parameters}}


def _servable(tools: list[Tool]) -> list[Tool]:
    for name, count in Counter(tool.function.name for tool in tools).items():
        if count > 1:
            raise ValueError(f"{count} tools have the name {name}")
    try:
        text = json.dumps([tool.shown for tool in tools], ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise ValueError(f"the parameters are not valid JSON: {error}") from None
    if len(encodable(text)) > MAX_TOOLS_LENGTH:
        raise ValueError(f"take {len(text)} characters as JSON; the limit is {MAX_TOOLS_LENGTH}")
    return tools


Tools = Annotated[
    list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True), AfterValidator(_servable)
]


class Named(Options):
    name: Name


class NamedTool(Options):
    type: Literal["function"]
    function: Named


class Subset(Options):
    mode: Literal["auto", "required"]
    tools: Annotated[list[NamedTool], Field(min_length=1, max_length=MAX_TOOLS, fail_fast=True)]


class AllowedTools(Options):
    type: Literal["allowed_tools"]
    allowed_tools: Subset


def _form(choice: Any) -> str:
    kind = choice.get("type") if isinstance(choice, dict) else getattr(choice, "type", None)
    return "(mode)" if kind is None else "(subset)" if kind == "allowed_tools" else "(named)"


ToolChoice = Annotated[
    Annotated[Literal["auto", "none", "required"], Tag("(mode)")]
    | Annotated[NamedTool, Tag("(named)")]
    | Annotated[AllowedTools, Tag("(subset)")],
    Discriminator(_form),
]


def callable_tools(tools: list[Tool], choice: ToolChoice) -> list[Function]:
    """Those that the reply may call."""
    functions = {tool.function.name: tool.function for tool in tools}
    if choice == "required" and not tools:
        raise RequestError("tool_choice", "is required, but there are no tools")
    if isinstance(choice, str):
        return [] if choice == "none" else list(functions.values())
    named = [choice] if isinstance(choice, NamedTool) else choice.allowed_tools.tools
    names = dict.fromkeys(tool.function.name for tool in named)
    for name in names:
        if name not in functions:
            raise RequestError("tool_choice", f"names {name}, which is not among the tools")
    return [functions[name] for name in names]


def demands_call(choice: ToolChoice) -> bool:
    mode = choice.allowed_tools.mode if isinstance(choice, AllowedTools) else choice
    return mode not in ("auto", "none")
