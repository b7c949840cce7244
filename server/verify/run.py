"""Verify a file. Each model and setup is loaded once, and only one is loaded at a time.

A pass takes the records that suit the engine of its first, and sets the others aside for the next.
"""

import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from typing import IO, Any

import torch

from ...engine.llm import LLM
from ...kernels.ops import TENSOR_CORES
from ..record.format import Mode, Record, RecordError
from .lines import Spool, read_lines, record_on
from .recompute import recompute
from .report import Report
from .sample import choose
from .verdict import Line, Outcome

Options = Mapping[str, Any]  # keywords of `LLM`
Records = Iterator[tuple[Line, Record]]

_MODES: dict[Mode, Options] = {
    "portable": {"portable": True},
    "deterministic": {},
    "unchecked": {"deterministic": False},
}
# Those that any CPU can follow, though it is not its default. The others go by the mode.
_ARITHMETICS: dict[str | None, Options] = {"hopper": {"arithmetic": "hopper"}}


def verify(
    file: IO[bytes], given: Options, sample: int | None = None, seed: int | None = None
) -> bool:
    """Print a report. True if there are records, and all of them match, or all of a sample."""
    lines = read_lines(file)
    size = os.fstat(file.fileno()).st_size
    if sample is not None:
        seed = secrets.randbits(32) if seed is None else seed
        chosen = choose(lines, sample, seed)
        print(f"Checking {chosen.count} of {chosen.population} records, chosen by --seed {seed}")
        lines = chosen.lines
        size = chosen.size
    report = Report(size)
    while first := next(records := _readable(lines, report), None):
        options = engine_options(first[1], given)
        later = Spool()
        _pass(options, chain([first], _suited(records, options, given, later)), report)
        lines = later.drain()
    return report.conclude()


def engine_options(record: Record, given: Options) -> Options:
    """The record's, but for what was given. Beside another model, it names no file of its own."""
    setup = record.setup
    options = {"model": record.model}
    options |= setup.model_dump(exclude={"mode", "arithmetic"}, exclude_none=True)
    if "model" in given:
        options.pop("revision", None)
        options.pop("tokenizer", None)
    options |= given
    if options.get("device", "auto") == "auto" and _needs_cpu(setup.arithmetic):
        options["device"] = "cpu"
    return {**options, **_ARITHMETICS.get(setup.arithmetic, _MODES[setup.mode])}


def _needs_cpu(arithmetic: str | None) -> bool:
    """Whether it is one generation's, and the GPU here is of another."""
    if arithmetic not in TENSOR_CORES or not torch.cuda.is_available():
        return False
    return torch.cuda.get_device_capability(0) != divmod(TENSOR_CORES[arithmetic].capability, 10)


def _pass(options: Options, records: Records, report: Report) -> None:
    try:
        llm = LLM(**options)
    except Exception as error:  # a record may name anything, so a refusal is not the only way out
        for line, _ in records:
            report.add(line.verdict(Outcome.NOT_RUN, f"cannot load its model: {error}"))
        return
    with llm, report.progress():
        for verdict in recompute(llm.engine, records):
            report.add(verdict)


def _readable(lines: Iterable[Line], report: Report) -> Records:
    for line in lines:
        try:
            yield line, record_on(line)
        except RecordError as error:
            report.add(line.verdict(Outcome.UNREADABLE, str(error)))


def _suited(records: Records, options: Options, given: Options, later: Spool) -> Records:
    for line, record in records:
        if engine_options(record, given) == options:
            yield line, record
        else:
            later.add(line)
