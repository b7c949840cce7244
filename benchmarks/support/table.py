"""Print rows of figures as a Markdown table, and save them as JSON."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

Row = dict[str, Any]
Rows = dict[str, Row]  # by the row's name
Columns = Mapping[str, tuple[str, str]]  # a figure's key: its heading and its format


def show(corner: str, rows: Rows, columns: Columns) -> None:
    """A column in which no row has a figure is left out."""
    kept = {key: each for key, each in columns.items() if any(key in row for row in rows.values())}
    lines = [[corner, *(heading for heading, _ in kept.values())]]
    for name, row in rows.items():
        cells = (format(row[key], spec) if key in row else "" for key, (_, spec) in kept.items())
        lines.append([name, *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for name, *cells in lines:
        padded = name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])
        print(f"| {' | '.join(padded)} |", flush=True)


def save(file: Path | None, results: Mapping[str, Any]) -> None:
    if file is not None:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(results, indent=2) + "\n")
