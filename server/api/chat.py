"""`POST /v1/chat/completions`."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, cast

from ...engine.intake import Intake
from ...engine.request import Completion, Request
from ...sampler.errors import RequestError
from .bodies import ChatBody
from .endpoint import Endpoint
from .logprobs import finite
from .pieces import spread
from .render import ChoicesExchange, Part, row_weight
from .replies import (
    ChatChoice,
    ChatLogprob,
    ChatLogprobs,
    ChatMessage,
    ChatReply,
    Choice,
    TopLogprob,
)


def _request(intake: Intake, body: ChatBody) -> Request:
    [sampling] = body.per_prompt(1)
    sampling = replace(
        sampling,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        max_tokens=body.max_completion_tokens or sampling.max_tokens,
    )
    try:
        return intake.chat_request(intake.render(body), sampling, body.stream)
    except RequestError as error:
        if error.param == "max_tokens" and body.max_completion_tokens:  # the name that was sent
            raise RequestError("max_completion_tokens", error.problem, error.code) from None
        raise


class ChatExchange(ChoicesExchange):
    id_prefix = "chatcmpl"
    object_name = "chat.completion"
    chunk_name = "chat.completion.chunk"

    def __init__(self, intake: Intake, body: ChatBody) -> None:
        super().__init__(intake, body, [_request(intake, body)])

    def heading(self) -> Mapping[str, Any]:
        """Where vLLM's clients look for the prompt's ids."""
        return {"prompt_token_ids": self.requests[0].prompt} if self.returns_ids else {}

    def choice(self, part: Part) -> ChatChoice:
        message = ChatMessage(role="assistant", content=part.output.text, refusal=None)
        logprobs = self._logprobs(part.output)
        return cast(ChatChoice, {**part.base, "logprobs": logprobs, "message": message})

    def chunks(self, part: Part) -> Iterator[tuple[Choice, int]]:
        output = part.output
        if part.first:
            # The role gets a chunk of its own, as from OpenAI; their SDK's accumulator expects it.
            role = ChatMessage(role="assistant", content="", refusal=None)
            opening = {"index": part.base["index"], "finish_reason": None, "seed": output.seed}
            yield cast(ChatChoice, {**opening, "logprobs": None, "delta": role}), 0
        delta = ChatMessage(content=output.text)
        choice = {**part.base, "logprobs": self._logprobs(output), "delta": delta}
        yield cast(ChatChoice, choice), len(output.token_ids)

    def _logprobs(self, output: Completion) -> ChatLogprobs | None:
        if output.token_logprobs is None or output.top_logprobs is None:
            return None
        rows = map(self._row, output.token_ids, output.token_logprobs, output.top_logprobs)
        content = spread(rows, len(output.token_ids), row_weight(self.requests[0]))
        return {"content": content, "refusal": None}

    def _row(self, token: int, logprob: float, top: dict[int, float]) -> ChatLogprob:
        tops = [self._entry(*item) for item in top.items()]
        return {**self._entry(token, logprob), "top_logprobs": tops}

    def _entry(self, token: int, logprob: float) -> TopLogprob:
        piece = list(self.speller.piece(token)) or None
        return {"token": self.speller.spell(token), "logprob": finite(logprob), "bytes": piece}


ENDPOINT = Endpoint(
    path="/v1/chat/completions",
    name="create_chat_completion",
    description="Answer a conversation. With `stream`, the reply is server-sent events.",
    reply=ChatReply,
    body=ChatBody,
    prepare=ChatExchange,
)
