"""`--record`: a reply that cannot be recorded is not delivered."""

import logging
from pathlib import Path

from ...engine.config import EngineConfig
from ...engine.fingerprint import Provenance
from ...engine.intake import Intake
from ...engine.request import Update
from ..api.endpoint import Endpoint, Exchange
from ..api.errors import ApiError
from .format import Origin, Setup, record_line
from .journal import Journal

_log = logging.getLogger(__name__)


class Recorder:
    def __init__(
        self, journal: Journal, config: EngineConfig, intake: Intake, provenance: Provenance
    ) -> None:
        self._journal = journal
        template = None if config.chat_template is None else intake.chat_template
        setup = Setup(
            revision=provenance.commit,
            load_format=config.load_format,
            dtype=config.dtype,
            max_model_len=intake.max_model_len,
            chat_template=template.source if template else None,
            mode=provenance.mode,
            arithmetic=provenance.arithmetic,
            tokenizer=config.tokenizer and _findable(config.tokenizer),
            tool_call_parser=config.tool_call_parser,
            reasoning_parser=config.reasoning_parser,
            quantization=config.quantization,
        )
        self._origin = Origin(
            _findable(config.model), setup, provenance.fingerprint, provenance.parts
        )

    def keep(
        self, endpoint: Endpoint, exchange: Exchange, results: list[Update], reply: list[bytes]
    ) -> None:
        """`reply` is JSON in pieces. Blocks until the record is on the disk."""
        line = record_line(self._origin, endpoint, exchange, results, reply)
        try:
            self._journal.append(*line)
        except OSError as error:
            _log.error("Cannot record to %s: %s", self._journal.path, error.strerror)
            message = f"the reply is withheld, since it could not be recorded: {error.strerror}"
            raise ApiError(500, message, code="record_failed") from error


def _findable(name: str) -> str:
    """A name on the Hub, or a folder's absolute path."""
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else name
