"""The boundary, for HTTP and Python alike: check a prompt and its settings against the model.

Whatever passes here is safe to queue.
"""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from ..sampler.errors import RequestError
from ..sampler.params import Sampling
from ..sampler.sampler import Vocabulary
from .request import Request
from .text.tokenizer import Tokenizer

Prompt = str | list[int]

DEFAULT_MAX_TOKENS = 16  # OpenAI's, for completions

_ids: Iterator[int] = itertools.count()


@dataclass(frozen=True)
class Intake:
    tokenizer: Tokenizer | None
    vocabulary: Vocabulary
    max_model_len: int

    def request(self, prompt: Prompt, sampling: Sampling, stream: bool = False) -> Request:
        self._check_settings(sampling)
        tokens = self.encode(prompt, sampling.add_special_tokens is not False)
        tokens = tokens[self._dropped(len(tokens), sampling) :]
        if not tokens:
            raise RequestError("prompt", "has no tokens")
        max_tokens = self._max_tokens(len(tokens), sampling)
        if sampling.min_tokens > max_tokens:
            problem = f"is {sampling.min_tokens}, which is more than max_tokens ({max_tokens})"
            raise RequestError("min_tokens", problem)
        return Request(next(_ids), tokens, sampling, max_tokens, stream)

    def encode(self, prompt: Prompt, add_special_tokens: bool) -> list[int]:
        """Token ids are taken as they are: nothing is added to them."""
        if not isinstance(prompt, str):
            tokens = prompt
        else:
            try:
                prompt.encode()
            except UnicodeEncodeError:
                raise RequestError("prompt", "holds a lone surrogate") from None
            tokens = self.require_tokenizer("prompt").encode(prompt, add_special_tokens)
        self.check_ids("prompt", tokens)
        return tokens

    def echo(self, prompt: Prompt, request: Request) -> tuple[str, list[int]]:
        """The text that `echo` puts before each choice, and where its tokens start."""
        sampling, tokens = request.sampling, request.prompt
        if self.tokenizer is None:
            return "", [0] * len(tokens)
        if not isinstance(prompt, str):
            return self.tokenizer.decode(tokens, sampling.skip_special_tokens)
        offsets = self.tokenizer.offsets(prompt, sampling.add_special_tokens is not False)
        offsets = offsets[-len(tokens) :]
        return prompt[offsets[0] :], [offset - offsets[0] for offset in offsets]

    def require_tokenizer(self, param: str) -> Tokenizer:
        if self.tokenizer is None:
            raise RequestError(param, "needs a tokenizer, and this model has none")
        return self.tokenizer

    def check_ids(self, param: str, tokens: Iterable[int]) -> None:
        size = self.vocabulary.size
        for token in tokens:
            if type(token) is not int or not 0 <= token < size:
                raise RequestError(param, f"{token!r} is not a token id from 0 to {size - 1}")

    def _check_settings(self, sampling: Sampling) -> None:
        self.check_ids("logit_bias", sampling.logit_bias)
        self.check_ids("allowed_token_ids", sampling.allowed_token_ids or ())
        self.check_ids("stop_token_ids", sampling.stop_token_ids)
        if sampling.top_p_reset_ids is not None:
            self.check_ids("top_p_reset_ids", [sampling.top_p_reset_ids])
        if sampling.stop:
            self.require_tokenizer("stop")

    def _dropped(self, length: int, sampling: Sampling) -> int:
        """How many tokens `truncate_prompt_tokens` takes off the start."""
        keep = sampling.truncate_prompt_tokens
        if keep == 0:
            raise RequestError("truncate_prompt_tokens", "must be positive, or -1 for all that fit")
        if keep == -1:
            room = 1 if sampling.max_tokens is None else sampling.max_tokens
            keep = max(1, self.max_model_len - room)
        return 0 if keep is None else max(0, length - keep)

    def _max_tokens(self, length: int, sampling: Sampling) -> int:
        limit, asked = self.max_model_len, sampling.max_tokens
        if length + (asked != 0) > limit:
            raise RequestError(
                "prompt",
                f"has {length} tokens, and the maximum context length is {limit} tokens, "
                "the reply included",
            )
        if asked is None:
            return min(DEFAULT_MAX_TOKENS, limit - length)
        if length + asked > limit:
            raise RequestError(
                "max_tokens",
                f"{asked} tokens after a prompt of {length} exceed the maximum context length "
                f"of {limit} tokens",
            )
        return asked
