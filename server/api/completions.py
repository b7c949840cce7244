"""`POST /v1/completions`."""

from collections.abc import Sequence

from fastapi import APIRouter, Response

from ...engine.intake import Intake
from ...engine.request import Completion, PromptLogprobs
from ..http.guards import GuardedRoute
from ..http.respond import reply_to
from ..http.service import TheService
from .bodies import CompletionBody
from .logprobs import Speller, finite
from .replies import Choice, TextChoice, TextLogprobs, TextReply

router = APIRouter(route_class=GuardedRoute)


@router.post("/v1/completions", response_model=TextReply)
async def create_completion(body: CompletionBody, service: TheService) -> Response:
    """Continue one prompt or several. With `stream`, the reply is server-sent events."""
    return await reply_to(body, service, lambda: TextFormat(service.intake, body))


class TextFormat:
    id_prefix = "cmpl"
    object_name = chunk_name = "text_completion"

    def __init__(self, intake: Intake, body: CompletionBody) -> None:
        pairs = zip(body.prompts, body.per_prompt(len(body.prompts)), strict=True)
        self.requests = [
            intake.request(prompt, sampling, body.stream) for prompt, sampling in pairs
        ]
        self._echoes = [
            intake.echo(prompt, request) if request.sampling.echo else ("", [])
            for prompt, request in zip(body.prompts, self.requests, strict=True)
        ]
        self._speller = Speller(intake.tokenizer, body.return_tokens_as_token_ids)

    def choice(
        self,
        base: Choice,
        output: Completion,
        prompt: int,
        scores: PromptLogprobs | None,
        first: bool,
    ) -> TextChoice:
        echo, echo_offsets = self._echoes[prompt]
        logprobs = None
        if output.token_logprobs is not None and output.top_logprobs is not None:
            logprobs = TextLogprobs(tokens=[], token_logprobs=[], top_logprobs=[], text_offset=[])
            if first and scores is not None:
                tokens = self.requests[prompt].prompt
                self._extend(logprobs, tokens, scores.token_logprobs, scores.top_logprobs)
                logprobs["text_offset"] += echo_offsets
            self._extend(logprobs, output.token_ids, output.token_logprobs, output.top_logprobs)
            logprobs["text_offset"] += [len(echo) + offset for offset in output.text_offsets]
        return {**base, "text": echo + output.text if first else output.text, "logprobs": logprobs}

    def chunks(self, choice: TextChoice, first: bool) -> list[TextChoice]:
        return [choice]

    def _extend(
        self,
        logprobs: TextLogprobs,
        tokens: list[int],
        values: Sequence[float | None],
        tops: Sequence[dict[int, float] | None],
    ) -> None:
        for token, value, top in zip(tokens, values, tops, strict=True):
            logprobs["tokens"].append(self._speller.spell(token))
            logprobs["token_logprobs"].append(None if value is None else finite(value))
            keyed = None if value is None else self._speller.keyed(top or {}, token, value)
            logprobs["top_logprobs"].append(keyed)
