"""Time and memory at ten times `batch32`'s request count, prompt length and output length."""

import statistics
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from isotoken import LLM

from .engine import card, start, timed, warm_up
from .support.floor import Sizes, floor_seconds
from .support.memory import GIB, with_gpu_peak, with_resident_peak
from .support.shapes import SHAPES
from .support.table import Rows, save, show
from .support.traffic import sized
from .support.workloads import WORKLOADS

_BASE = "batch32"
_COLUMNS = {
    "seconds": ("seconds", ".3f"),
    "floor": ("H100 floor", ".3f"),
    "time_growth": ("time grew", ".2f"),
    "work_growth": ("work grew", ".2f"),
    "gpu_in_use_gib": ("GPU GiB", ".2f"),
    "gpu_allocated_gib": ("torch GiB", ".2f"),
    "resident_gib": ("host GiB", ".2f"),
}


def cases(factor: int = 10) -> dict[str, Sizes]:
    sizes, _ = WORKLOADS[_BASE]
    return {
        _BASE: sizes,
        f"{factor}x requests": sizes * factor,
        f"{factor}x prompt": [(prompt * factor, output) for prompt, output in sizes],
        f"{factor}x output": [(prompt, output * factor) for prompt, output in sizes],
    }


def measure(llm: LLM, model: str, runs: int = 1, factor: int = 10) -> Rows:
    """`llm` should be warm. The work is taken to grow as the floor does."""
    rows: Rows = {}
    for name, sizes in cases(factor).items():
        work = partial(_median_seconds, llm, sizes, runs)
        (elapsed, gpu), resident = with_resident_peak(partial(with_gpu_peak, work))
        row = rows[name] = {"seconds": elapsed, "floor": floor_seconds(SHAPES[model], sizes)}
        row["time_growth"] = elapsed / rows[_BASE]["seconds"]
        row["work_growth"] = row["floor"] / rows[_BASE]["floor"]
        row["resident_gib"] = resident / GIB
        if gpu:
            row["gpu_in_use_gib"] = gpu.in_use / GIB
            row["gpu_allocated_gib"] = gpu.allocated / GIB
    return rows


def report(rows: Rows, model: str, file: Path | None = None) -> None:
    save(file, {"model": model, "card": card(), "cases": rows})
    print(f"\n{model} on {card()}; memory is the peak")
    show("case", rows, _COLUMNS)


def _median_seconds(llm: LLM, sizes: Sizes, runs: int) -> float:
    _, sampling = WORKLOADS[_BASE]
    return statistics.median(timed(llm, sized(sizes, sampling)) for _ in range(runs))


def main(
    model: Annotated[str, typer.Option(help=", ".join(SHAPES))] = "llama-8b",
    runs: Annotated[int, typer.Option(min=1)] = 1,
    factor: Annotated[int, typer.Option(min=2)] = 10,
    file: Annotated[Path | None, typer.Option("--json", help="Write the results here.")] = None,
) -> None:
    if model not in SHAPES:
        raise typer.BadParameter(f"no such model: {model}")
    with start(model) as llm:
        warm_up(llm)
        report(measure(llm, model, runs, factor), model, file)


if __name__ == "__main__":
    typer.run(main)
