"""`POST /v1/completions`."""

from collections.abc import Iterable
from itertools import chain
from typing import cast

from ...engine.intake import Intake
from ...engine.request import PromptLogprobs
from .bodies import CompletionBody
from .endpoint import Endpoint
from .logprobs import finite
from .pieces import spread
from .render import ChoicesExchange, Part, row_weight
from .replies import Choice, TextChoice, TextLogprobs, TextReply


class TextExchange(ChoicesExchange):
    id_prefix = "cmpl"
    object_name = chunk_name = "text_completion"

    def __init__(self, intake: Intake, body: CompletionBody) -> None:
        prompts = body.prompts
        requests = intake.requests(prompts, body.per_prompt(len(prompts)), body.stream)
        super().__init__(intake, body, requests)
        self._echoes = [
            intake.echo(prompt, request) if request.sampling.echo else ("", [])
            for prompt, request in zip(prompts, requests, strict=True)
        ]

    def choice(self, part: Part) -> TextChoice:
        echo = self._echoes[part.prompt][0] if part.first else ""
        fields = {**part.base, "text": echo + part.output.text, "logprobs": self._logprobs(part)}
        if (rows := self.prompt_rows(self.requests[part.prompt], part.scores)) is not None:
            fields["prompt_logprobs"] = rows
        return cast(TextChoice, fields)

    def chunks(self, part: Part) -> Iterable[tuple[Choice, int]]:
        return [(self.choice(part), len(part.output.token_ids))]

    def _logprobs(self, part: Part) -> TextLogprobs | None:
        output = part.output
        if output.token_logprobs is None or output.top_logprobs is None:
            return None
        request = self.requests[part.prompt]
        echo, echo_offsets = self._echoes[part.prompt]
        echoed = part.first and request.sampling.echo
        scores = part.scores if echoed and part.scores else PromptLogprobs([], [])
        scored = len(scores.token_logprobs)
        tokens = request.prompt[:scored] + output.token_ids
        values = [*scores.token_logprobs, *output.token_logprobs]
        likeliest = chain(scores.likeliest(request.sampling.logprobs or 0), output.top_logprobs)
        rows = zip(tokens, values, likeliest, strict=True)
        tops = (
            None if value is None else self.speller.keyed(top or {}, token, value)
            for token, value, top in rows
        )
        return TextLogprobs(
            tokens=spread(map(self.speller.spell, tokens), len(tokens)),
            token_logprobs=spread((v if v is None else finite(v) for v in values), len(tokens)),
            top_logprobs=spread(tops, len(tokens), row_weight(request)),
            text_offset=echo_offsets[:scored] + [len(echo) + at for at in output.text_offsets],
        )


ENDPOINT = Endpoint(
    path="/v1/completions",
    name="create_completion",
    description="Continue one prompt or several. With `stream`, the reply is server-sent events.",
    reply=TextReply,
    body=CompletionBody,
    prepare=TextExchange,
)
