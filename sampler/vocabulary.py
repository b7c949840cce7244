"""What sampling needs to know of a model's tokens."""

from collections.abc import Collection
from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    size: int  # the width of the logits
    drawable: int  # ids from here on have no text, and are never drawn
    eos_ids: Collection[int]
