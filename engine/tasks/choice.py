"""One choice of a reply: its tokens, logprobs and text, and the rules that end it."""

import copy
import math
from collections.abc import Collection
from typing import Self

from ...sampler.reading import Reading
from ..grammar.course import Course
from ..request import Completion, FinishReason, Request, likeliest
from ..text.stops import TextStream
from ..text.tokenizer import Tokenizer


class Choice:
    def __init__(
        self,
        request: Request,
        seed: int | None,
        tokenizer: Tokenizer | None,
        eos_ids: Collection[int],
        course: Course | None = None,
    ) -> None:
        self.seed = seed
        self.course = course
        # Columns of numbers, since an object for each token would keep the collector busy.
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.raw_logprobs: list[float] = []
        self.tops: list[dict[int, float] | None] = []
        self.experts: list[bytes] = []  # if asked for: of the position before each token
        self.finish_reason: FinishReason | None = None if request.max_tokens else "length"
        self._sampling = sampling = request.sampling
        self._max_tokens = request.max_tokens
        self._tokenizer = tokenizer
        self._eos_ids = () if sampling.ignore_eos else (*eos_ids, *sampling.end_token_ids)
        self.endings = frozenset([*self._eos_ids, *sampling.stop_token_ids])
        self._stream = TextStream(sampling.stop, sampling.include_stop_str_in_output)
        self._offsets: list[int] = []
        self._reported = 0  # tokens

    def fork(self) -> Self:
        twin = copy.copy(self)
        vars(twin).update({k: v.copy() for k, v in vars(self).items() if isinstance(v, list)})
        twin._stream = self._stream.fork()
        twin.course = self.course and self.course.fork()
        return twin

    def outlasts(self, token: int) -> bool:
        """Whether it is sure to go on after this token."""
        may_stop = token in self.endings or self._sampling.stop or self.course
        return not may_stop and len(self.tokens) + 1 < self._max_tokens

    def append(self, reading: Reading) -> None:
        token, logprob, raw_logprob, top, experts, _ = reading
        sampling = self._sampling
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.raw_logprobs.append(raw_logprob)
        self.tops.append(top)
        if experts is not None:
            self.experts.append(experts)
        self._offsets.append(self._stream.length)
        course = self.course
        stopped = False
        shown = True
        if token in self.endings:
            kept = sampling.include_stop_str_in_output and token not in self._eos_ids
            stopped = course is None or course.may_end_with(token, kept)
            shown = kept or not stopped
        if (tokenizer := self._tokenizer) is not None:
            may_stop = len(self.tokens) > sampling.min_tokens
            if shown and (piece := tokenizer.piece(token, sampling.skip_special_tokens)):
                stopped |= self._stream.add(piece, may_stop)
            elif not tokenizer.piece(token, True):  # a special token, which the text leaves out
                stopped |= self._stream.skip(tokenizer.piece(token, False), may_stop)
        if course is not None:
            stopped |= course.take(token)
        if stopped or len(self.tokens) == self._max_tokens:
            self.finish_reason = "stop" if stopped else "length"
            self._stream.close()

    @property
    def has_news(self) -> bool:
        return len(self.tokens) > self._reported

    def report(self, index: int) -> Completion:
        """All that has not been reported before."""
        tokens = slice(self._reported, None)
        self._reported = len(self.tokens)
        shown = self._sampling.logprobs is not None
        return Completion(
            index=index,
            text=self._stream.take(),
            token_ids=self.tokens[tokens],
            token_logprobs=self.logprobs[tokens] if shown else None,
            top_logprobs=self._tops(tokens) if shown else None,
            text_offsets=self._offsets[tokens],
            seed=self.seed,
            finish_reason=self.finish_reason,
            stop_string=self._stream.stop,
        )

    def _tops(self, tokens: slice) -> list[dict[int, float]]:
        sampling = self._sampling
        if not (named := sampling.named_tokens):
            count = sampling.logprobs or 0
            return [likeliest(top, count) if top else {} for top in self.tops[tokens]]
        impossible = dict.fromkeys(named, -math.inf)  # which a reading leaves out
        rows = zip(self.tokens[tokens], self.logprobs[tokens], self.tops[tokens], strict=True)
        return [{token: logprob, **impossible, **(top or {})} for token, logprob, top in rows]
