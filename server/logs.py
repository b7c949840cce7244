"""Logging, the same in both processes. No log line holds a prompt or a reply.

What a user wrote stays text: it cannot start a line, pass for another field or steer a terminal.
"""

import logging
import re
from urllib.parse import quote

_IN_URLS = "!$%&()*+,/:;=?@[]"


def escaped(text: str) -> str:
    """On one line, with anything unprintable spelt as in Python."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


class _Formatter(logging.Formatter):
    """A record is one line, and its traceback is indented below it."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return escaped(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        return "\n  ".join(map(escaped, super().format(record).split("\n")))


def _access(record: logging.LogRecord) -> bool:
    """Quote the fields, since a proxy passes on any address that it is given. Drop probes."""
    record.args = tuple(
        quote(field, _IN_URLS) if isinstance(field, str) else field for field in record.args or ()
    )
    return not re.search(r' [^?\s]*/(health|metrics) HTTP/[\d.]+" 200$', record.getMessage())


def _is_not_about_an_upgrade(record: logging.LogRecord) -> bool:
    """Java's client offers HTTP/2 with each request, and needs no WebSocket library."""
    return not str(record.msg).startswith(("Unsupported upgrade", "No supported WebSocket"))


def configure_logging() -> None:
    logging.getLogger("uvicorn.access").addFilter(_access)
    logging.getLogger("uvicorn.error").addFilter(_is_not_about_an_upgrade)
    handler = logging.StreamHandler()
    handler.setFormatter(_Formatter("%(asctime)s %(levelname)s %(message)s"))
    for name, level in (
        ("isotoken", logging.INFO),
        ("uvicorn.access", logging.INFO),
        ("uvicorn.error", logging.WARNING),
    ):
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(level)
