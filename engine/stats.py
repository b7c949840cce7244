"""What the engine has done, for metrics and tests. None of it reaches a reply."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Stats:
    running: int = 0  # sequences
    waiting: int = 0
    used_blocks: int = 0
    blocks: int = 1
    # Totals since the start.
    steps: int = 0
    preemptions: int = 0
    generated_tokens: int = 0
