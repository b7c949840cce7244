"""Compare a file of records with another model or setup."""

from collections.abc import Iterable
from typing import IO

from ...engine.engine import Engine
from ..lines import Line, LineError, read_lines
from ..record.format import record_on
from ..verify.passes import Options, Records, in_passes
from ..verify.terminal import Bar, size_of
from .change import Unknown
from .measure import measure
from .page import Page
from .report import Report

_SHOWN = [
    "model",
    "revision",
    "tokenizer",
    "quantization",
    "dtype",
    "arithmetic",
    "portable",
    "deterministic",
]


def diff(file: IO[bytes], given: Options, as_json: bool, html: IO[str] | None, follow: int) -> int:
    """Print a report, write any page, and return the exit status."""
    report = Report(as_json)
    page = Page()
    bar = Bar("Comparing", size_of(file))

    def run(engine: Engine, records: Records) -> None:
        tokenizer = engine.intake.tokenizer
        with bar.shown():
            for finding in measure(engine, records, follow if html else 0):
                bar.advance(finding.size)
                if isinstance(finding, Unknown):
                    report.add_unknown(finding)
                    continue
                report.add(finding, tokenizer)
                if html:
                    page.add(finding, tokenizer)

    def refuse(line: Line, reason: str) -> None:
        report.add_unknown(Unknown(line.number, line.size, reason))

    in_passes(_readable(read_lines(file), report), given, run, refuse)
    report.conclude()
    if html:
        against = ", ".join(f"{name} {given[name]}" for name in _SHOWN if name in given)
        page.write(html, against or "their own model", report.summary, report.unknown)
    return report.status


def _readable(lines: Iterable[Line], report: Report) -> Records:
    for line in lines:
        try:
            yield line, record_on(line)
        except LineError as error:
            report.add_unknown(Unknown(line.number, line.size, str(error)))
