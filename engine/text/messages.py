"""Chat messages in OpenAI's shape, for HTTP and Python alike. Only text is supported."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from ...sampler.errors import RequestError
from ...sampler.fields import Text
from ...sampler.options import Options


class TextPart(Options):
    IGNORED = frozenset({"prompt_cache_breakpoint"})

    type: Literal["text"]
    text: Text


class Message(Options):
    # What a reply's message holds besides its text, so that clients can send it back as it came.
    NEUTRAL: ClassVar = {"tool_calls": [[]], "annotations": [[]], "refusal": [], "audio": []}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[list[TextPart], Field(fail_fast=True)]
    name: Text | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[TextPart])
    @classmethod
    def _as_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise ValueError("must be a string, or a list of text parts")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Chat(Options):
    """A conversation, and how to lay it out for the model."""

    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    add_generation_prompt: bool | None = None  # true, unless the final message is continued
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default={})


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
