"""The body of a request, and the chat that it stands for."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from ....engine.text.messages import MAX_MESSAGES, Chat, Effort
from ....sampler.fields import Count, Text
from ....sampler.options import Options
from ..bodies import GenerationBody
from ..turns import Conversation, History, Settings, schema_format, stateless
from .items import Item
from .tools import ToolChoice, Tools, chat_choice, offered


class Format(Options):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)
    IGNORED = frozenset({"description", "strict"})  # a schema is always strict here

    type: Literal["text", "json_object", "json_schema"]
    name: Text | None = None
    schema_: Annotated[dict[str, Any] | None, Field(alias="schema")] = None

    @model_validator(mode="after")
    def _complete(self) -> Self:
        if (self.type == "json_schema") != (self.schema_ is not None):
            raise ValueError("schema goes with the type json_schema, and only with it")
        return self

    def response_format(self) -> dict[str, Any]:
        return {"type": self.type} if self.schema_ is None else schema_format(self.schema_)


class TextOptions(Options):
    IGNORED = frozenset({"verbosity"})

    format: Format = Format(type="text")


class ReasoningOptions(Options):
    IGNORED = frozenset({"summary", "generate_summary", "context"})  # it comes whole
    NEUTRAL: ClassVar = {"mode": ["standard"]}

    effort: Effort | None = None


class ResponsesBody(Conversation, Settings):
    IGNORED = GenerationBody.IGNORED | {
        "client_metadata",
        "max_tool_calls",  # of hosted tools
        "stream_options",
    }
    NEUTRAL: ClassVar = {
        "background": [False],
        "context_management": [[]],
        "top_logprobs": [0],
        "truncation": ["disabled"],
        "moderation": [],
        "prompt": [],
    }

    input: Annotated[list[Item], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]
    instructions: Text | None = None
    tools: Tools = Field(default=[])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningOptions = ReasoningOptions()
    text: TextOptions = TextOptions()
    include: list[Text] = Field(default=[], fail_fast=True)
    max_output_tokens: Annotated[Count, Field(ge=1)] | None = None
    stream: bool = False

    _stateless = stateless("previous_response_id", "conversation", code="unsupported_parameter")

    @field_validator("input", mode="before", json_schema_input_type=str | list[Item])
    @classmethod
    def _as_items(cls, given: Any) -> Any:
        return [{"role": "user", "content": given}] if isinstance(given, str) else given

    @field_validator("include")
    @classmethod
    def _no_logprobs(cls, include: list[str]) -> list[str]:
        """The rest is about reasoning, or about items that no reply has."""
        if (name := "message.output_text.logprobs") in include:
            raise ValueError(f"{name} is not supported; /v1/chat/completions gives logprobs")
        return include

    def chat(self) -> Chat:
        history = History()
        if self.instructions:
            history.say("system", [self.instructions])
        for index, item in enumerate(self.input):
            item.add_to(history, f"input[{index}]")
        return Chat.checked(
            messages=history.messages(),
            tools=[each.chat_tool() for each in offered(self.tools)],
            tool_choice=chat_choice(self.tool_choice),
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            chat_template_kwargs=self.chat_template_kwargs,
        )
