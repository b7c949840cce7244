"""What is found for one line of the file."""

from dataclasses import dataclass
from enum import Enum
from typing import Self

from ..lines import Line


class Outcome(Enum):
    MATCH = "match"
    DIFFERENT = "different"
    FINGERPRINT = "different fingerprint"
    UNREADABLE = "unreadable"
    NOT_RUN = "not run"
    CHAIN = "broken chain"  # found beside one of the others


@dataclass(frozen=True)
class Verdict:
    line: int
    size: int
    outcome: Outcome
    detail: str

    @classmethod
    def on(cls, line: Line, outcome: Outcome, detail: str = "") -> Self:
        return cls(line.number, line.size, outcome, detail)
