"""Chat messages in OpenAI's shape, for HTTP and Python alike. Only text is supported."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from ...sampler.errors import RequestError
from ...sampler.fields import Text
from ...sampler.options import Options
from ..request import ToolCall
from .tools import ToolChoice, Tools, callable_tools

MAX_MESSAGES = 20_000

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)


class TextPart(Options):
    IGNORED = frozenset({"prompt_cache_breakpoint", "cache_control", "annotations", "logprobs"})

    type: Literal["text"]
    text: Text

    @field_validator("type", mode="before")
    @classmethod
    def _only_text(cls, kind: Any) -> Any:
        if kind != "text":
            raise ValueError(f"is {str(kind)[:40]!r}, but only 'text' is supported")
        return kind


class CalledFunction(Options):
    IGNORED = frozenset({"parsed_arguments"})

    name: Annotated[Text, Field(min_length=1)]
    arguments: Text | dict[str, Any] = ""  # JSON, or the object, as transformers has it


class PastCall(Options):
    IGNORED = frozenset({"index", "cache_control", "provider_specific_fields"})

    id: Text
    type: Literal["function"] = "function"
    function: CalledFunction

    @model_validator(mode="before")
    @classmethod
    def _from_output(cls, call: Any) -> Any:
        if not isinstance(call, ToolCall):
            return call
        return {"id": call.id, "function": {"name": call.name, "arguments": call.arguments}}


class Message(Options):
    # What SDKs and gateways add to a reply's message, so that clients can send it back as it came.
    IGNORED = frozenset({"parsed", "cache_control", "annotations", "provider_specific_fields"})
    NEUTRAL: ClassVar = {
        "refusal": [""],
        "audio": [],
        "function_call": [],
        "images": [[]],
        "thinking_blocks": [[]],
        "reasoning_details": [[]],
    }

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: list[TextPart] = Field(default=[], fail_fast=True)
    name: Text | None = None
    reasoning: Text = ""
    reasoning_content: Text = ""  # its older name
    tool_calls: list[PastCall] = Field(default=[], fail_fast=True)
    tool_call_id: Text | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("must be a string, or a list of text parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _fits_its_role(self) -> Self:
        for field in "tool_calls", "reasoning", "reasoning_content":
            if getattr(self, field) and self.role != "assistant":
                raise RequestError(field, "goes only with the role assistant")
        if self.role == "tool" and self.tool_call_id is None:
            raise RequestError("tool_call_id", "is required with the role tool")
        if self.role != "tool" and self.tool_call_id is not None:
            raise RequestError("tool_call_id", "goes only with the role tool")
        if "content" not in self.model_fields_set and not (self.tool_calls or self.thoughts):
            raise RequestError("content", "is required")
        return self

    @property
    def text(self) -> str:
        return "\n".join(part.text for part in self.content)

    @property
    def thoughts(self) -> str:
        return self.reasoning or self.reasoning_content


def check_count(messages: Any) -> None:
    """Call it before validation, whose time grows with their number."""
    if isinstance(messages, list | tuple) and len(messages) > MAX_MESSAGES:
        raise RequestError("messages", f"has {len(messages)} messages; the limit is {MAX_MESSAGES}")


class Chat(Options):
    """A conversation, and how to lay it out for the model."""

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    tools: Tools = Field(default=[])
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})

    @model_validator(mode="after")
    def _calls_add_up(self) -> Self:
        callable_tools(self.tools, self.tool_choice)
        called: set[str | None] = {None}
        for index, message in enumerate(self.messages):
            called.update(call.id for call in message.tool_calls)
            if message.tool_call_id not in called:
                problem = f"no earlier message has a call with the id {message.tool_call_id!r:.80}"
                raise RequestError("messages", f"at messages[{index}].tool_call_id: {problem}")
        return self

    @property
    def is_plain(self) -> bool:
        """Whether it says nothing of tools or reasoning. An effort of none alone says nothing."""
        history = any(message.tool_calls or message.thoughts for message in self.messages)
        return not (self.tools or history) and self.reasoning_effort in (None, "none")


class TextOrChat(Chat):
    """Either `prompt` or `messages`."""

    prompt: Text | None = None
    messages: list[Message] = Field(default=[], fail_fast=True)
    add_special_tokens: bool | None = None

    @model_validator(mode="after")
    def _one_source(self) -> Self:
        if self.prompt is None and not self.messages:
            raise RequestError("prompt", "is required, unless there are messages")
        if self.prompt is not None and (extra := self.model_fields_set & set(Chat.model_fields)):
            raise RequestError(min(extra), "does not go with prompt")
        return self

    @property
    def special_tokens(self) -> bool:
        """Whether to add them. By default a prompt gets them, and a template adds its own."""
        given = self.add_special_tokens
        return self.prompt is not None if given is None else given
