"""What is found for one record."""

from dataclasses import dataclass
from functools import cached_property

from ...engine.schedule.sequence import common_length
from ..api.logprobs import finite


@dataclass(frozen=True)
class Candidate:
    """One run of recorded tokens, beside what the other model makes of it."""

    prompt: int  # its place in the request
    index: int  # among that prompt's candidates
    recorded: list[int]
    drawn: list[int]  # which may stop soon after it departs
    before: list[float]  # the logprobs of `recorded`, as far as they are known
    after: list[float]  # the other model's, of the same tokens
    cut_short: bool = False  # whether `drawn` would go on

    @cached_property
    def first_divergence(self) -> int | None:
        return None if self.recorded == self.drawn else common_length(self.recorded, self.drawn)

    @cached_property
    def moves(self) -> list[float]:
        """By how much each recorded token's logprob rose."""
        pairs = zip(self.before, self.after, strict=False)
        return [finite(after) - finite(before) for before, after in pairs]


@dataclass(frozen=True)
class Change:
    line: int
    size: int
    route: str
    prompts: list[list[int]]  # as the other model is given them
    prompt_changed: bool
    candidates: list[Candidate]

    @cached_property
    def first(self) -> Candidate | None:
        """The candidate that departs soonest."""
        departing = (each for each in self.candidates if each.first_divergence is not None)
        return min(departing, key=lambda each: each.first_divergence or 0, default=None)

    @cached_property
    def distances(self) -> list[float]:
        return [abs(move) for candidate in self.candidates for move in candidate.moves]

    @property
    def max_logprob_change(self) -> float | None:
        return max(self.distances, default=None)


@dataclass(frozen=True)
class Unknown:
    """A line that could not be compared."""

    line: int
    size: int
    reason: str
