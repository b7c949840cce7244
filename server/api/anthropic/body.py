"""The body of a request, and the chat that it stands for.

Unknown fields are ignored, since Claude Code sends new ones with most releases. Those that are
known to change what `messages` means are refused.
"""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Discriminator, Field, Tag, field_validator, model_validator

from ....engine.text.messages import MAX_MESSAGES, Chat, Effort
from ....engine.text.tools import MAX_TOOLS, Name
from ....sampler.fields import Count, Text
from ..turns import (
    Conversation,
    History,
    Lenient,
    Settings,
    TextPart,
    function_tool,
    kind_of,
    only,
    or_text,
    stateless,
)

# Claude Code starts its system prompt with this line, whose value differs in each request.
_BILLING = "x-anthropic-billing-header:"
# Anthropic's code for a request that cannot be kept as a thread. Its clients then send them whole.
NO_THREADS = "thread_unsupported_request"

Texts = Annotated[list[Annotated[TextPart, only("text")]], Field(fail_fast=True), or_text("text")]


class Thought(Lenient):
    type: Literal["thinking", "redacted_thinking"]
    thinking: Text = ""


class ToolUse(Lenient):
    type: Literal["tool_use"]
    id: Text
    name: Annotated[Text, Field(min_length=1)]
    input: dict[str, Any]


class ToolReference(Lenient):
    """What a client's search for tools has found. Deferred tools are shown like any other."""

    type: Literal["tool_reference"]
    tool_name: Name

    @property
    def text(self) -> str:
        return f"The tool {self.tool_name} can now be called."


def _kind(block: Any) -> str:
    return f"({kind_of(block, 'text')})".replace("redacted_", "")


ResultBlock = Annotated[
    Annotated[TextPart, Tag("(text)")] | Annotated[ToolReference, Tag("(tool_reference)")],
    Discriminator(_kind),
    only("text", "tool_reference"),
]


class ToolResult(Lenient):
    type: Literal["tool_result"]
    tool_use_id: Text
    content: Annotated[list[ResultBlock], or_text("text")] = Field(default=[], fail_fast=True)
    is_error: bool = False

    @property
    def text(self) -> str:
        """No chat template has a place for `is_error`, so the text says it."""
        return "Error: " * self.is_error + "\n".join(part.text for part in self.content)


ContentBlock = Annotated[
    Annotated[TextPart, Tag("(text)")]
    | Annotated[Thought, Tag("(thinking)")]
    | Annotated[ToolUse, Tag("(tool_use)")]
    | Annotated[ToolResult, Tag("(tool_result)")],
    Discriminator(_kind),
    only("text", "thinking", "redacted_thinking", "tool_use", "tool_result"),
]


class Message(Lenient):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[ContentBlock], Field(fail_fast=True), or_text("text")]

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        for block in self.content:
            role = "user" if isinstance(block, ToolResult) else "assistant"
            if not isinstance(block, TextPart) and self.role != role:
                raise ValueError(f"a {block.type} block goes only with the role {role}")
        return self

    def add_to(self, history: History, place: str) -> None:
        """Results go before any text, since a template wants them right after their calls."""
        for index, block in enumerate(self.content):
            if isinstance(block, Thought):
                history.think(block.thinking)
            elif isinstance(block, ToolUse):
                history.call(block.id, block.name, block.input)
            elif isinstance(block, ToolResult):
                at = f"{place}.content[{index}].tool_use_id"
                history.result(block.tool_use_id, block.text, at)
        texts = [block.text for block in self.content if isinstance(block, TextPart)]
        if texts or not self.content:
            history.say(self.role, texts, merge=True)


class Tool(Lenient):
    type: Literal["custom"] = "custom"
    name: Name
    description: Text | None = None
    input_schema: dict[str, Any]
    strict: bool | None = None

    def chat_tool(self) -> dict[str, Any]:
        fields = {"description": self.description, "strict": self.strict}
        return function_tool(self.name, parameters=self.input_schema, **fields)


class BuiltInTool(Lenient):
    """One that only Anthropic's models know, such as a web search. It is left out."""

    type: str


AnyTool = Annotated[
    Annotated[Tool, Tag("(own)")] | Annotated[BuiltInTool, Tag("(built in)")],
    Discriminator(lambda tool: "(own)" if kind_of(tool, "custom") == "custom" else "(built in)"),
]


class ToolChoice(Lenient):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.type == "tool") != (self.name is not None):
            raise ValueError("name goes with the type tool, and only with it")
        return self

    def chat_choice(self) -> Any:
        if self.name is not None:
            return function_tool(self.name)
        return "required" if self.type == "any" else self.type


class Thinking(Lenient):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Count | None = None


class Format(Lenient):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    type: Literal["json_schema"]
    schema_: Annotated[dict[str, Any], Field(alias="schema")]


class OutputConfig(Lenient):
    effort: Effort | None = None
    format: Format | None = None


class CountBody(Conversation):
    model_config = ConfigDict(extra="ignore")
    NEUTRAL: ClassVar = {"compaction": []}

    messages: Annotated[list[Message], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    system: Texts = Field(default=[])
    tools: list[AnyTool] = Field(default=[], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()

    _stateless = stateless("thread", code=NO_THREADS)

    @field_validator("system")
    @classmethod
    def _without_billing(cls, parts: list[TextPart]) -> list[TextPart]:
        """That line would spoil the prefix cache, and no run would repeat."""
        texts = (
            p.text.partition("\n")[2] if p.text.startswith(_BILLING) else p.text for p in parts
        )
        return [TextPart(type="text", text=text) for text in texts if text]

    @property
    def effort(self) -> Effort | None:
        if self.thinking is None:
            return self.output_config.effort
        return "none" if self.thinking.type == "disabled" else self.output_config.effort or "medium"

    def chat(self) -> Chat:
        history = History()
        if self.system:
            history.say("system", [part.text for part in self.system])
        for index, message in enumerate(self.messages):
            message.add_to(history, f"messages[{index}]")
        messages = history.messages()
        begun = (
            messages and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
        )
        if begun and not any(part["text"] for part in messages[-1]["content"]):
            messages.pop()  # there is nothing to continue
            begun = False
        return Chat.checked(
            messages=messages,
            tools=[tool.chat_tool() for tool in self.tools if isinstance(tool, Tool)],
            tool_choice=self.tool_choice.chat_choice(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self.effort,
            continue_final_message=bool(begun),
            chat_template_kwargs=self.chat_template_kwargs,
        )


class MessagesBody(CountBody, Settings):
    model_config = ConfigDict(extra="ignore")

    max_tokens: Annotated[Count, Field(ge=1)]
    stop_sequences: list[Text] = Field(default=[], fail_fast=True)
    output_format: Format | None = None  # the older name of `output_config.format`
    stream: bool = False
