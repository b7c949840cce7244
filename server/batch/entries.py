"""Read the input's lines. One that is no request becomes a `BadLine`, and the rest go on."""

import shutil
import sqlite3
import tempfile
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from typing import Any

from ..api.errors import ApiError
from ..api.limits import MAX_BODY_BYTES
from ..api.table import ENDPOINTS
from ..http.guards import check_nesting
from ..lines import MAX_LINE_BYTES, Line, LineError, open_lines, read_lines
from .format import BadLine, BatchError, Call, digest

_FIELDS = "custom_id", "method", "url", "body"


@dataclass(frozen=True)
class Input:
    entries: Iterator[Call | BadLine]
    count: int
    model: str | None  # that its first line names


@contextmanager
def reading(name: str) -> Iterator[Input]:
    """Goes through the file once first, so that a fault of the whole of it costs no start-up."""
    with ExitStack() as stack:
        file = stack.enter_context(open_lines(name))
        if not file.seekable():
            pipe = file
            file = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, file)
            file.seek(0)
        count, first = _survey(name, read_lines(file))
        model = first.body.get("model") if isinstance(first, Call) else None
        file.seek(0)
        entries = stack.enter_context(closing(_entries(read_lines(file))))
        yield Input(entries, count, model if isinstance(model, str) else None)


def _survey(name: str, lines: Iterable[Line]) -> tuple[int, Call | BadLine]:
    """How many there are, and the first."""
    count = 0
    first = None
    for line in lines:
        count += 1
        first = first or line
        if line.problem and line.size <= MAX_LINE_BYTES:
            raise BatchError(f"{name}, line {line.number}: {line.problem}")
    if first is None:
        raise BatchError(f"{name} holds no requests")
    if count == 1 and first.data.lstrip().startswith(b"["):
        try:
            first.fields()
        except LineError as error:
            raise BatchError(f"{name}, line {first.number}: {error}") from None
    return count, _entry(first)


def _entries(lines: Iterable[Line]) -> Generator[Call | BadLine, None, None]:
    # A database with no name is a temporary file, so the ids that were seen take no memory.
    with closing(sqlite3.connect("")) as seen:
        seen.execute("CREATE TABLE ids (digest TEXT PRIMARY KEY) WITHOUT ROWID")
        for line in lines:
            entry = _entry(line)
            if isinstance(entry, Call):
                key = [digest(entry.custom_id)]
                if not seen.execute("INSERT OR IGNORE INTO ids VALUES (?)", key).rowcount:
                    start = entry.number, entry.size, entry.serial, entry.custom_id
                    entry = BadLine(
                        *start, "duplicate_custom_id", "an earlier line has its custom_id"
                    )
            yield entry


def _entry(line: Line) -> Call | BadLine:
    if line.problem or len(line.data) > MAX_BODY_BYTES:
        problem = f"longer than the limit of {MAX_BODY_BYTES} bytes"
        return BadLine(line.number, 0, digest(problem), None, "line_too_long", problem)
    try:
        check_nesting(line.data.decode(errors="replace"), "it")
        fields = line.fields()
    except (ApiError, LineError) as error:
        problem = error.detail if isinstance(error, ApiError) else str(error)
        return BadLine(line.number, 0, digest(line.data.hex()), None, "invalid_json", problem)
    custom_id = fields.get("custom_id")
    start = line.number, line.size, _serial(fields), custom_id if type(custom_id) is str else None
    if fault := _fault(fields):
        return BadLine(*start, *fault)
    return Call(*start, ENDPOINTS[fields["url"]], fields["body"])


def _serial(fields: dict[str, Any]) -> str:
    """The order of keys counts only below the body's own, where a schema or a tool may be."""
    if isinstance(body := fields.get("body"), dict):
        fields = {**fields, "body": dict(sorted(body.items()))}
    return digest(sorted(fields.items()))


def _fault(fields: dict[str, Any]) -> tuple[str, str] | None:
    """Its code and its message."""
    form = f"a line has {', '.join(_FIELDS)}"
    for name in _FIELDS:
        if fields.get(name) is None:
            return "missing_required_parameter", f"{name} is missing; {form}"
    for name in fields:
        if name not in _FIELDS:
            return "unknown_parameter", f"{name!r:.80} is not a known field; {form}"
    if not isinstance(fields["custom_id"], str):
        return "invalid_type", "custom_id must be a string"
    if fields["method"] != "POST":
        return "method_not_allowed", "method must be POST"
    if not isinstance(fields["url"], str) or fields["url"] not in ENDPOINTS:
        return "unknown_url", f"url must be one of {', '.join(ENDPOINTS)}"
    if not isinstance(fields["body"], dict):
        return "invalid_type", "body must be an object"
    if fields["body"].get("stream") is True:
        return "unsupported_parameter", "stream is not supported in a batch"
    return None
