"""What goes into the engine and what comes out. All of it can cross a process boundary."""

import io
from dataclasses import dataclass, field, replace
from itertools import islice
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from ..sampler.params import Sampling
from .grammar.stages import Stages
from .routed import Routers

FinishReason = Literal["stop", "length", "tool_calls"]
Method = Literal[
    "token_length_normalized",
    "sum",
    "greedy_token_selection",
    "unconditional_likelihood_normalized",
]


@dataclass(frozen=True)
class SelectChoices:
    """Choices to select among."""

    texts: list[str]
    endings: list[list[int]]  # the tokens that follow the request's prompt
    method: Method


@dataclass(frozen=True)
class Request:
    """One prompt, already checked against the model."""

    id: int
    prompt: list[int]
    sampling: Sampling
    max_tokens: int
    stream: bool = False  # report as tokens come, and not only at the end
    select: SelectChoices | None = None  # select among these, and generate nothing
    claims: list[list[int]] | None = None  # what each candidate is said to draw; see `Replay`
    stages: Stages | None = None  # these take the place of `sampling.grammar`
    call: int | None = None  # requests with the same one queue together; calls take turns
    routers: Routers | None = None  # the model's, if the request asks what they chose
    audited: bool = False  # its last update has `drawn_logprobs`, whatever the sampling asks for
    follow: int | None = None  # tokens to draw after departing from a claim; see `Contrast`
    lora: str | None = None  # the name of its adapter

    @property
    def sequences(self) -> int:
        """How much of the queue it takes."""
        return len(self.select.endings) if self.select else self.sampling.candidates

    @property
    def constrained(self) -> bool:
        """Whether any of its draws may need a mask."""
        return self.stages is not None or self.sampling.grammar is not None


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Completion:
    """One choice of a reply or, while streaming, what the choice has gained."""

    index: int
    text: str
    token_ids: list[int]
    token_logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None  # by token id, likeliest first
    text_offsets: list[int]  # where each token starts in the choice's own text
    seed: int | None
    finish_reason: FinishReason | None
    stop_string: str | None = None  # the one of `stop` that ended it, given with the finish reason
    # A chat's parser splits these from the text. The engine leaves them empty.
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)
    # Given with the finish reason. Unlike an array, its file lets completions be compared.
    routed_experts_npy: bytes | None = field(default=None, repr=False)

    @property
    def routed_experts(self) -> NDArray[Any] | None:
        """[positions, expert layers, chosen], best first, for all but the reply's last token."""
        file = self.routed_experts_npy
        return None if file is None else np.load(io.BytesIO(file))

    def after(self, text: str) -> Self:
        """The same, with `text` before its own."""
        offsets = [offset + len(text) for offset in self.text_offsets]
        return replace(self, text=text + self.text, text_offsets=offsets)


def likeliest(top: dict[int, float], count: int) -> dict[int, float]:
    """The first `count` of a position's top logprobs."""
    return top if len(top) <= count else dict(islice(top.items(), count))


@dataclass(frozen=True)
class PromptLogprobs:
    """An entry for each prompt token. Nothing predicts the first, so its entries are None."""

    token_logprobs: list[float | None]
    top_logprobs: list[dict[int, float] | None]  # of `Sampling.tops_read` tokens
    ranks: list[int | None] = field(default_factory=list)  # from 1; for `prompt_logprobs` alone

    def likeliest(self, count: int) -> list[dict[int, float] | None]:
        return [top and likeliest(top, count) for top in self.top_logprobs]


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int  # of every candidate, returned or not
    cached_tokens: int


@dataclass(frozen=True)
class ChoiceScore:
    score: float
    token_ids: list[int]
    token_logprobs: list[float]


@dataclass(frozen=True)
class Selection:
    """The choice with the highest score, or the first of those that have it."""

    index: int
    text: str
    scores: list[ChoiceScore]  # in the order of the choices
    usage: Usage


@dataclass(frozen=True)
class Failure:
    message: str
    param: str | None = None  # the field at fault, unless the model or the server is


@dataclass(frozen=True)
class Update:
    """News of one request. Its last has either `usage` or `failure`."""

    request_id: int
    outputs: list[Completion] = field(default_factory=list)
    prompt_logprobs: PromptLogprobs | None = None  # in the first update only
    usage: Usage | None = None
    failure: Failure | None = None
    selection: Selection | None = None
    candidates: list[list[int]] | None = None  # if they were ranked: the tokens of each, unranked
    # If audited: for each candidate, unranked, its tokens' raw logprobs. A beam's are processed.
    drawn_logprobs: list[list[float]] | None = None
    claim_logprobs: list[list[float]] | None = None  # from `Contrast`: those of each claim

    @property
    def last(self) -> bool:
        return self.usage is not None or self.failure is not None
