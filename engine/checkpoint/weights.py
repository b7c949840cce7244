"""Where the decoder's tensors come from: a checkpoint, or a recipe for random ones."""

from typing import Protocol

import torch
from torch import Tensor


class Weights(Protocol):
    @property
    def dtype(self) -> torch.dtype:
        """The type that they are stored in."""

    @property
    def digest(self) -> str:
        """Of the tensors' contents, however they are split into files."""

    @property
    def unused(self) -> list[str]:
        """Stored weights of the text model that nothing has asked for so far."""

    def is_own(self, name: str, tied_to: str) -> bool:
        """Whether a tensor that the config ties to another is stored, and differs from it."""

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """A stored one is mapped, and read only as it is used. A random one is made on `device`."""
