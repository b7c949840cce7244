"""Requests that no engine has seen, so that tables can follow one another with no prefix cached."""

import random
import time
from collections.abc import Iterable
from typing import Any

from .floor import Sizes
from .workloads import requests

Request = tuple[list[int], dict[str, Any]]  # token ids, sampling fields

_IDS = range(10, 100_000)  # as in `workloads.requests`


def fresh(workload: str) -> list[Request]:
    return list(requests(workload, run=time.time_ns()))


def sized(sizes: Sizes, sampling: dict[str, Any]) -> list[Request]:
    """Like a workload's requests, at other sizes."""
    return [
        (
            random.choices(_IDS, k=prompt),
            dict(sampling, seed=seed, max_tokens=output, ignore_eos=True),
        )
        for seed, (prompt, output) in enumerate(sizes)
    ]


def shortened(batch: Iterable[Request], tokens: int) -> list[Request]:
    """The same prompts with short replies, for a warm-up."""
    return [(ids, each | {"max_tokens": min(each["max_tokens"], tokens)}) for ids, each in batch]


def capped(batch: Iterable[Request], vocabulary: int) -> list[Request]:
    """The same, for a model with fewer tokens. The first few, often special, stay unused."""
    low = _IDS.start
    return [([low + (i - low) % (vocabulary - low) for i in ids], each) for ids, each in batch]
