"""Guess by n-gram lookup: what followed the sequence's last tokens when they last occurred."""

import sys
from collections.abc import Mapping
from itertools import cycle, islice

from ...sampler.params import Sampling
from ..schedule.sequence import Sequence

_SIZES = 2, 3, 4, 6  # of the n-grams; the longest that matches is used


class Lookup:
    cost = 0.0

    def __init__(self) -> None:
        # A character for each token, so that the search runs at the speed of `str.rfind`.
        self._texts: dict[Sequence, str] = {}

    def add(self, sequence: Sequence, sampling: Sampling) -> None:
        self._texts[sequence] = ""

    def remove(self, sequence: Sequence) -> None:
        del self._texts[sequence]

    def reset(self) -> None:
        self._texts = {}

    def can_guess(self, sequence: Sequence) -> bool:
        return self._match_end(sequence) is not None

    def guess(self, wanted: Mapping[Sequence, int]) -> dict[Sequence, list[int]]:
        # A match near the end means that the text repeats with that period.
        return {
            sequence: list(islice(cycle(sequence.tokens[end : end + count]), count))
            for sequence, count in wanted.items()
            if (end := self._match_end(sequence)) is not None
        }

    def _match_end(self, sequence: Sequence) -> int | None:
        text = self._texts[sequence]
        text += "".join(chr(token % sys.maxunicode) for token in sequence.tokens[len(text) :])
        self._texts[sequence] = text
        found = None
        for size in _SIZES:
            start = text.rfind(text[-size:], 0, found or len(text) - 1)
            if start < 0:
                break
            found = start + size
        return found
