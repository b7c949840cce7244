"""`--record`: a reply that cannot be recorded is not delivered."""

import json
import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...engine.config import EngineConfig
from ...engine.fingerprint import Provenance
from ...engine.intake import Intake
from ...engine.request import Request, Update
from ..api.endpoint import Endpoint, Exchange
from ..api.errors import ApiError
from .format import Origin, Setup, record_pieces
from .journal import Journal

_log = logging.getLogger(__name__)


class Recorder:
    def __init__(
        self,
        journal: Journal,
        config: EngineConfig,
        intake: Intake,
        provenance: Provenance,
        metadata: bool = False,
    ) -> None:
        self._labels = ("user", "metadata") if metadata else ()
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

    @staticmethod
    def audited(requests: list[Request]) -> list[Request]:
        """What to give the engine, so that its updates have all that a record holds."""
        return [replace(request, audited=True) for request in requests]

    def keep(
        self,
        endpoint: Endpoint,
        exchange: Exchange,
        results: list[Update],
        reply: list[bytes],
        sent: Mapping[str, Any] | None = None,
    ) -> None:
        """`reply` is JSON in pieces, and `sent` the body as it came. Blocks until it is written."""
        labels = {name: sent[name] for name in self._labels if sent and sent.get(name) is not None}
        labels = json.loads(json.dumps(labels), parse_constant=str)  # Python lets a NaN in
        line = record_pieces(self._origin, endpoint, exchange, results, reply, labels)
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
