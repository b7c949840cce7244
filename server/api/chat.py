"""`POST /v1/chat/completions`."""

from dataclasses import replace
from typing import cast

from fastapi import APIRouter, Response

from ...engine.intake import Intake
from ...engine.request import Completion, PromptLogprobs, Request
from ...sampler.errors import RequestError
from ..http.guards import GuardedRoute
from ..http.respond import reply_to
from ..http.service import TheService
from .bodies import ChatBody
from .logprobs import Speller, finite
from .replies import (
    ChatChoice,
    ChatLogprob,
    ChatLogprobs,
    ChatMessage,
    ChatReply,
    Choice,
    TopLogprob,
)

router = APIRouter(route_class=GuardedRoute)


@router.post("/v1/chat/completions", response_model=ChatReply)
async def create_chat_completion(body: ChatBody, service: TheService) -> Response:
    """Answer a conversation. With `stream`, the reply is server-sent events."""
    return await reply_to(body, service, lambda: ChatFormat(service.intake, body))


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
            raise RequestError("max_completion_tokens", error.args[1]) from None
        raise


class ChatFormat:
    id_prefix = "chatcmpl"
    object_name = "chat.completion"
    chunk_name = "chat.completion.chunk"

    def __init__(self, intake: Intake, body: ChatBody) -> None:
        self.requests = [_request(intake, body)]
        self._speller = Speller(intake.tokenizer, body.return_tokens_as_token_ids)

    def choice(
        self,
        base: Choice,
        output: Completion,
        prompt: int,
        scores: PromptLogprobs | None,
        first: bool,
    ) -> ChatChoice:
        message = ChatMessage(role="assistant", content=output.text, refusal=None)
        return cast(ChatChoice, {**base, "logprobs": self._logprobs(output), "message": message})

    def chunks(self, choice: ChatChoice, first: bool) -> list[ChatChoice]:
        choice["delta"] = ChatMessage(content=choice.pop("message")["content"])
        if not first:
            return [choice]
        # The role gets a chunk of its own, as from OpenAI; their SDK's accumulator expects that.
        role = ChatMessage(role="assistant", content="", refusal=None)
        index = choice["index"]
        seed = choice["seed"]
        opening = ChatChoice(index=index, finish_reason=None, seed=seed, logprobs=None, delta=role)
        return [opening, choice]

    def _logprobs(self, output: Completion) -> ChatLogprobs | None:
        if output.token_logprobs is None or output.top_logprobs is None:
            return None
        rows = zip(output.token_ids, output.token_logprobs, output.top_logprobs, strict=True)
        content: list[ChatLogprob] = [
            {
                **self._entry(token, value),
                "top_logprobs": [self._entry(*item) for item in top.items()],
            }
            for token, value, top in rows
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> TopLogprob:
        piece = list(self._speller.piece(token)) or None
        return {"token": self._speller.spell(token), "logprob": finite(logprob), "bytes": piece}
