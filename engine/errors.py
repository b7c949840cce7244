"""The engine's refusals that callers tell apart."""

from ..kernels.errors import StartupError


class ControlError(ValueError):
    """An update, a sleep or a waking is refused, or the engine is asleep. One line for the user."""


class CacheTooSmall(StartupError):
    """Not even one sequence of `max_model_len` fits. `shorter` is a length that would, or 0."""

    def __init__(self, length: int, fitting: int, shorter: int, limit: str) -> None:
        super().__init__(length, fitting, shorter, limit)  # so that it can be pickled
        self.problem = f"max_model_len is {length}, but the cache holds {fitting} tokens"
        self.shorter = shorter
        self.limit = limit  # what to raise

    def __str__(self) -> str:
        shorten = f"pass --max-model-len {self.shorter}, or " if self.shorter else ""
        return f"{self.problem}: {shorten}raise {self.limit}"
