"""What `verify` prints: a line for each record that does not match, and then a count."""

import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import Progress, TextColumn

from .verdict import Outcome, Verdict

_LONGEST = 600  # characters of a detail, which may quote the record


class Report:
    def __init__(self, size: int) -> None:
        """`size` is the file's, or 0 for a pipe."""
        self._counts: Counter[Outcome] = Counter()
        console = Console(stderr=True)
        self._bar = Progress(
            *Progress.get_default_columns(),
            TextColumn("{task.fields[records]} records"),
            console=console,
            transient=True,
            disable=not console.is_terminal,
            redirect_stdout=sys.stdout.isatty(),  # above the bar, but never away from a file
        )
        self._task = self._bar.add_task("Verifying", total=size or None, records=0)

    @contextmanager
    def progress(self) -> Iterator[None]:
        """Show the bar. Loading a model has bars of its own."""
        with self._bar:
            yield

    def add(self, verdict: Verdict) -> None:
        self._counts[verdict.outcome] += 1
        self._bar.update(self._task, advance=verdict.size, records=self._counts.total())
        if verdict.outcome is not Outcome.MATCH:
            detail = _harmless(verdict.detail[:_LONGEST])
            print(f"line {verdict.line}: {verdict.outcome.value}: {detail}", flush=True)

    def conclude(self) -> bool:
        counts = self._counts
        total = self._counts.total()
        if not total:
            print("The file holds no records.")
            return False
        failed = [each for each in Outcome if counts[each] and each is not Outcome.MATCH]
        summary = f"{counts[Outcome.MATCH]} of {total} records match"
        print("; ".join([summary, *(f"{each.value}: {counts[each]}" for each in failed)]))
        return not failed


def _harmless(text: str) -> str:
    """A record can neither steer the terminal, nor forge a line of the report."""
    shown = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)
    encoding = sys.stdout.encoding or "utf-8"
    return shown.encode(encoding, "backslashreplace").decode(encoding)
