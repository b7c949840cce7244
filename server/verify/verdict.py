"""What is found for one line of the file."""

from dataclasses import dataclass
from enum import Enum


class Outcome(Enum):
    MATCH = "match"
    DIFFERENT = "different"
    FINGERPRINT = "different fingerprint"
    UNREADABLE = "unreadable"
    NOT_RUN = "not run"


@dataclass(frozen=True)
class Line:
    number: int  # from 1
    size: int  # bytes of the file that it stands for
    data: bytes | None  # None if it is too long to hold

    def verdict(self, outcome: Outcome, detail: str = "") -> "Verdict":
        return Verdict(self.number, self.size, outcome, detail)


@dataclass(frozen=True)
class Verdict:
    line: int
    size: int
    outcome: Outcome
    detail: str
