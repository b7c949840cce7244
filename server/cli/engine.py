"""Give another command the engine's flags, just as `serve` declares them."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from ...engine.config import EngineConfig
from .serve import serve

Command = TypeVar("Command", bound=Callable[..., None])


def with_engine_flags(command: Command) -> Command:
    """They arrive as its `**` keywords, but for any that it declares itself."""
    declared = inspect.signature(command).parameters
    own = [each for each in declared.values() if each.kind is not each.VAR_KEYWORD]
    added = [
        each
        for name, each in inspect.signature(serve).parameters.items()
        if name in EngineConfig.model_fields and name not in declared
    ]
    function: Any = command  # Typer reads both of these
    function.__signature__ = inspect.Signature([*own, *added])
    function.__annotations__ = {each.name: each.annotation for each in (*own, *added)}
    return command
