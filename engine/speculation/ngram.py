"""Guess by n-gram lookup: what followed the sequence's last tokens when they last occurred."""

import sys
from collections.abc import Mapping
from itertools import cycle, islice

from ...sampler.params import Sampling
from ..run.feeds import Feed
from ..run.launched import Launched
from ..schedule.sequence import Sequence

_SIZES = 2, 3, 4, 6  # of the n-grams; the longest that matches is used


class Lookup:
    cost = 0.0
    chains = True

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

    def guess(self, wanted: Mapping[Sequence, int]) -> Feed:
        for sequence, count in wanted.items():
            sequence.guess(sequence.tentative + self._continue(sequence, count))
        return {}

    def follow(self, step: Launched) -> None:
        """Lookup has no work for the device."""

    def _continue(self, sequence: Sequence, count: int) -> list[int]:
        if (end := self._match_end(sequence)) is None:
            return []
        start = min(end, len(sequence.tokens))
        following = (sequence.tokens[start : end + count] + sequence.tentative)[end - start :]
        # A match near the end means that the text repeats with that period.
        return list(islice(cycle(following), count))

    def _match_end(self, sequence: Sequence) -> int | None:
        text = self._texts[sequence]
        text = self._texts[sequence] = text + _spelt(sequence.tokens[len(text) :])
        text += _spelt(sequence.tentative)
        found = None
        for size in _SIZES:
            start = text.rfind(text[-size:], 0, found or len(text) - 1)
            if start < 0:
                break
            found = start + size
        return found


def _spelt(tokens: list[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])
