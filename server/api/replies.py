"""The shapes of replies: OpenAI's, with a few fields added. An `Iterable` is a list in JSON."""

from collections.abc import Iterable
from typing import Literal, NotRequired

from typing_extensions import TypedDict  # pydantic needs this one before Python 3.12

from ...engine.request import FinishReason, Usage


class Error(TypedDict):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorReply(TypedDict):
    error: Error


class PromptDetails(TypedDict):
    cached_tokens: int


class UsageShape(TypedDict):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptDetails


def usage_shape(usage: Usage) -> UsageShape:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
    }


class Choice(TypedDict):
    index: int
    finish_reason: FinishReason | None
    seed: int | None
    token_ids: NotRequired[list[int]]
    prompt_token_ids: NotRequired[list[int]]


class Envelope(TypedDict):
    id: str
    object: str
    created: int
    model: str
    system_fingerprint: str


class TextLogprobs(TypedDict):
    tokens: Iterable[str]
    token_logprobs: Iterable[float | None]
    top_logprobs: Iterable[dict[str, float] | None]
    text_offset: list[int]


class TextChoice(Choice):
    text: str
    logprobs: TextLogprobs | None


class TextReply(Envelope):
    choices: list[TextChoice]
    usage: UsageShape


class TopLogprob(TypedDict):
    token: str
    logprob: float
    bytes: list[int] | None


class ChatLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(TypedDict):
    content: Iterable[ChatLogprob]
    refusal: None


class ChatMessage(TypedDict, total=False):
    role: Literal["assistant"]
    content: str
    refusal: None


class ChatChoice(Choice):
    message: NotRequired[ChatMessage]
    delta: NotRequired[ChatMessage]  # in its place, when streaming
    logprobs: ChatLogprobs | None


class ChatReply(Envelope):
    choices: list[ChatChoice]
    usage: UsageShape
    prompt_token_ids: NotRequired[list[int]]


class ScoreShape(TypedDict):
    score: float
    token_ids: list[int]
    token_logprobs: list[float]


class SelectReply(Envelope):
    index: int
    text: str
    scores: Iterable[ScoreShape]
    usage: UsageShape


class Model(TypedDict):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int
    system_fingerprint: str


class Models(TypedDict):
    object: Literal["list"]
    data: list[Model]


class Tokens(TypedDict):
    tokens: list[int]
    count: int
    max_model_len: int


class Detokenized(TypedDict):
    prompt: str


class TokenizerInfo(TypedDict):
    tokenizer_class: str
    bos_token: str | None
    eos_token: str | None
    pad_token: str | None
    unk_token: str | None
    chat_template: str | None
