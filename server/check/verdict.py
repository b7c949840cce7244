"""Compare each probe's answers, and present the result."""

import itertools
from dataclasses import asdict, dataclass
from typing import Any, Literal

from rich.console import Console
from rich.table import Table

from .client import Answer, CheckError


@dataclass(frozen=True)
class Divergence:
    position: int  # counted from 0, in tokens; in characters if the kind is "text"
    kind: Literal["logprob", "token", "text"]
    alone: str | float | None
    under_load: str | float | None
    load: int  # other requests in that round, the probes aside


@dataclass(frozen=True)
class Finding:
    probe: str
    runs: int
    distinct_texts: int
    distinct_logprobs: int | None  # None if the server gave none
    first_divergence: Divergence | None


@dataclass(frozen=True)
class Verdict:
    url: str
    model: str
    fingerprints: list[str]
    probes: list[Finding]

    @property
    def reproducible(self) -> bool:
        return all(finding.first_divergence is None for finding in self.probes)

    def as_json(self) -> dict[str, Any]:
        return {"reproducible": self.reproducible, **asdict(self)}


def judge(url: str, model: str, answers: dict[str, list[Answer]], loads: list[int]) -> Verdict:
    """Each probe's first answer is the one that it got alone."""
    every = [answer for runs in answers.values() for answer in runs]
    if not any(answer.text or answer.tokens for answer in every):
        raise CheckError(f"{url} gave only empty replies, so there is nothing to compare")
    fingerprints = sorted({answer.fingerprint for answer in every if answer.fingerprint})
    findings = [_finding(name, runs, loads) for name, runs in answers.items()]
    return Verdict(url, model, fingerprints, findings)


def _finding(name: str, runs: list[Answer], loads: list[int]) -> Finding:
    found = (_divergence(runs[0], run, load) for run, load in zip(runs, loads, strict=True))
    vectors = {run.logprobs for run in runs}
    return Finding(
        probe=name,
        runs=len(runs),
        distinct_texts=len({run.text for run in runs}),
        distinct_logprobs=len(vectors) if any(vectors) else None,
        first_divergence=min(filter(None, found), key=lambda one: one.position, default=None),
    )


def _divergence(alone: Answer, other: Answer, load: int) -> Divergence | None:
    for at in range(max(len(alone.tokens), len(other.tokens))):
        ours, theirs = (run.tokens[at] if at < len(run.tokens) else None for run in (alone, other))
        if ours != theirs:
            return Divergence(at, "token", ours, theirs, load)
        if alone.logprobs[at] != other.logprobs[at]:
            return Divergence(at, "logprob", alone.logprobs[at], other.logprobs[at], load)
    if alone.text != other.text:
        at = next(i for i in itertools.count() if alone.text[i : i + 1] != other.text[i : i + 1])
        return Divergence(at, "text", alone.text[at : at + 20], other.text[at : at + 20], load)
    return None


def show(verdict: Verdict) -> None:
    table = Table(
        "probe", "runs", "distinct\ntexts", "distinct\nlogprobs", "first divergence", box=None
    )
    for finding in verdict.probes:
        counts = finding.runs, finding.distinct_texts, finding.distinct_logprobs or "not given"
        table.add_row(finding.probe, *map(str, counts), _describe(finding.first_divergence))
    console = Console(markup=False, highlight=False)
    console.print(f"{verdict.model} at {verdict.url}", *verdict.fingerprints, soft_wrap=True)
    console.print(table)
    if not verdict.reproducible:
        console.print("Not reproducible: replies changed under load.", style="bold red")
    elif all(finding.distinct_logprobs is None for finding in verdict.probes):
        console.print("The texts repeated. With no logprobs, drift may be hidden.", style="yellow")
    else:
        console.print("Reproducible: every text and every logprob repeated.", style="bold green")


def _describe(divergence: Divergence | None) -> str:
    if divergence is None:
        return "none"
    return {
        "logprob": f"logprob of token {divergence.position}",
        "token": f"token {divergence.position}",
        "text": f"character {divergence.position}",
    }[divergence.kind]
