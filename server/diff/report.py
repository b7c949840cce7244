"""What `diff` prints: a table of the records that move and then a count, or one object."""

import codecs
import json
from typing import Any

from ...engine.text.tokenizer import Tokenizer
from ..verify.terminal import harmless
from .change import Change, Unknown

SAME, CHANGED, CANNOT_TELL = 0, 1, 2  # exit statuses

_ROW = "{:>6}  {:>12}  {:>14}  {:<22}  {}"
_HEADINGS = "line", "first change", "logprobs moved", "recorded", "would be"


def spelt(tokenizer: Tokenizer | None, tokens: list[int]) -> list[str]:
    """Each token's text. A character of several tokens goes with the last of them."""
    if tokenizer is None:
        return [f"{token} " for token in tokens]
    decoder = codecs.getincrementaldecoder("utf-8")(errors="backslashreplace")
    return [
        decoder.decode(tokenizer.piece(token) if token >= 0 else b"", final=place == len(tokens))
        for place, token in enumerate(tokens, 1)
    ]


class Report:
    def __init__(self, as_json: bool) -> None:
        self.unknown: list[Unknown] = []
        self._as_json = as_json
        self._records: list[dict[str, Any]] = []  # only for JSON
        self._compared = 0
        self._changed = 0
        self._scored = 0  # tokens
        self._sum = 0.0  # of how far their logprobs moved
        self._most = 0.0
        self._has_headings = False

    @property
    def status(self) -> int:
        if self._changed:
            return CHANGED
        return CANNOT_TELL if self.unknown or not self._compared else SAME

    @property
    def summary(self) -> str:
        if not (self._compared or self.unknown):
            return "The file holds no records."
        parts = [f"{self._changed} of {self._compared} replies would change"]
        if self._scored:
            mean = self._sum / self._scored
            parts.append(f"logprobs moved by {mean:.3g} on average, and {self._most:.3g} at most")
        if self.unknown:
            parts.append(f"not compared: {len(self.unknown)}")
        return "; ".join(parts)

    def add_unknown(self, unknown: Unknown) -> None:
        self.unknown.append(unknown)
        if not self._as_json:
            print(f"line {unknown.line}: cannot tell: {harmless(unknown.reason)}", flush=True)

    def add(self, change: Change, tokenizer: Tokenizer | None) -> None:
        self._compared += 1
        self._changed += change.first is not None
        self._scored += len(change.distances)
        self._sum += sum(change.distances)
        self._most = max(self._most, change.max_logprob_change or 0)
        entry = _entry(change, tokenizer)
        if self._as_json:
            self._records.append(entry)
        elif change.first or change.max_logprob_change:
            if not self._has_headings:
                self._has_headings = True
                print(_ROW.format(*_HEADINGS))
            print(_row(entry), flush=True)

    def conclude(self) -> None:
        if not self._as_json:
            print(self.summary)
            return
        whole = {
            "compared": self._compared,
            "changed": self._changed,
            "max_logprob_change": self._most if self._scored else None,
            "mean_logprob_change": self._sum / self._scored if self._scored else None,
            "records": sorted(self._records, key=lambda entry: entry["line"]),
            "errors": [{"line": each.line, "reason": each.reason} for each in self.unknown],
        }
        print(json.dumps(whole))


def _entry(change: Change, tokenizer: Tokenizer | None) -> dict[str, Any]:
    def token(tokens: list[int], at: int) -> dict[str, Any] | None:
        one = tokens[at : at + 1]
        return {"id": one[0], "text": spelt(tokenizer, one)[0]} if one else None

    first = change.first
    at = first.first_divergence if first else None
    return {
        "line": change.line,
        "first_divergence": at,
        "max_logprob_change": change.max_logprob_change,
        "prompt_changed": change.prompt_changed,
        "prompt": first and first.prompt,
        "candidate": first and first.index,
        "recorded": first and token(first.recorded, at or 0),
        "would_be": first and token(first.drawn, at or 0),
    }


def _row(entry: dict[str, Any]) -> str:
    at = entry["first_divergence"]
    most = entry["max_logprob_change"]
    tokens = [
        "" if at is None else f'"{harmless(token["text"])}"' if token else "the end"
        for token in (entry["recorded"], entry["would_be"])
    ]
    place = "none" if at is None else f"token {at}"
    moved = "unknown" if most is None else f"{most:.3g}"
    return _ROW.format(entry["line"], place, moved, *tokens).rstrip()
