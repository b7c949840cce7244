"""`--record`: a reply that cannot be recorded is not delivered."""

import logging
from collections.abc import Mapping
from pathlib import Path

from ...engine.config import EngineConfig
from ...engine.fingerprint import Provenance
from ...engine.intake import Intake
from ...engine.request import Request, Update
from ..api.bodies import Addressed
from ..api.errors import ApiError
from .format import Setup, record_line
from .journal import Journal

_log = logging.getLogger(__name__)


class Recorder:
    def __init__(
        self, journal: Journal, config: EngineConfig, intake: Intake, provenance: Provenance
    ) -> None:
        self._journal = journal
        folder = Path(config.model).expanduser()
        self._model = str(folder.absolute()) if folder.is_dir() else config.model
        template = None if config.chat_template is None else intake.chat_template
        self._setup = Setup(
            revision=provenance.commit,
            load_format=config.load_format,
            dtype=config.dtype,
            max_model_len=intake.max_model_len,
            chat_template=template.source if template else None,
            mode=provenance.mode,
        )

    def keep(
        self,
        body: Addressed,
        requests: list[Request],
        results: list[Update],
        reply: Mapping[str, object],
    ) -> None:
        """Blocks until the record is on the disk, so call it on a thread."""
        line = record_line(self._model, self._setup, body, requests, results, reply)
        try:
            self._journal.append(line)
        except OSError as error:
            _log.error("Cannot record to %s: %s", self._journal.path, error.strerror)
            message = f"the reply is withheld, since it could not be recorded: {error.strerror}"
            raise ApiError(500, message, code="record_failed") from error
