"""Logging, the same in both processes. No log line holds a prompt or a reply."""

import logging
import re


def _is_not_a_probe(record: logging.LogRecord) -> bool:
    return not re.search(r' /(health|metrics) HTTP/[\d.]+" 200$', record.getMessage())


def configure_logging() -> None:
    logging.getLogger("uvicorn.access").addFilter(_is_not_a_probe)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s"))
    for name, level in (
        ("isotoken", logging.INFO),
        ("uvicorn.access", logging.INFO),
        ("uvicorn.error", logging.WARNING),
    ):
        logger = logging.getLogger(name)
        logger.addHandler(handler)
        logger.setLevel(level)
