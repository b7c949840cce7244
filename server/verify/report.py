"""What `verify` prints: a line for each finding and then a count, or all that as one object."""

import json
from collections import Counter
from typing import Any

from .sample import Sample
from .terminal import harmless
from .verdict import Outcome, Verdict


class Report:
    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._counts: Counter[Outcome] = Counter()
        self._findings: list[dict[str, Any]] = []
        self._sample: dict[str, int] | None = None

    def sampled(self, sample: Sample, seed: int) -> None:
        self._sample = {"seed": seed, "population": sample.population}
        self._say(
            f"Checking {sample.count} of {sample.population} records, chosen by --seed {seed}"
        )

    def add(self, verdict: Verdict) -> None:
        self._counts[verdict.outcome] += 1
        if verdict.outcome is Outcome.MATCH:
            return
        kind = verdict.outcome.value
        self._say(f"line {verdict.line}: {kind}: {harmless(verdict.detail)}")
        if self._as_json:
            self._findings.append({"line": verdict.line, "kind": kind, "detail": verdict.detail})

    def conclude(self, chained: int) -> bool:
        """`chained` is how many of the records had a link."""
        counts = self._counts
        total = counts.total() - counts[Outcome.CHAIN]
        failed = [each for each in Outcome if counts[each] and each is not Outcome.MATCH]
        passed = bool(total) and not failed
        summary = [f"{counts[Outcome.MATCH]} of {total} records match"]
        summary += (f"{each.value}: {counts[each]}" for each in failed)
        self._say("; ".join(summary) if total else "The file holds no records.")
        if self._as_json:
            whole = {"ok": passed, "total": total, "matched": counts[Outcome.MATCH]}
            findings = sorted(self._findings, key=lambda finding: finding["line"])
            rest = {"chained": chained, "sample": self._sample, "findings": findings}
            print(json.dumps(whole | rest))
        return passed

    def _say(self, line: str) -> None:
        if not self._as_json:
            print(line, flush=True)
