"""Where the decoder's tensors come from: a checkpoint, or a recipe for random ones."""

from collections.abc import Collection
from typing import Protocol

import torch
from torch import Tensor


class Weights(Protocol):
    @property
    def dtype(self) -> torch.dtype:
        """The type that they are stored in."""

    @property
    def count(self) -> int:
        """How many values the text model has stored."""

    @property
    def digest(self) -> str:
        """Of all that is stored, names included, however it is split into files."""

    @property
    def used(self) -> Collection[str]:
        """The names that `tensor` has been asked for so far."""

    @property
    def unused(self) -> list[str]:
        """Stored weights of the text model that nothing has asked for so far."""

    def digest_of(self, names: Collection[str]) -> str:
        """Of these tensors' contents, whatever they are stored as, and whatever is beside them."""

    def is_own(self, name: str, tied_to: str) -> bool:
        """Whether a tensor that the config ties to another is stored, and differs from it."""

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
        """A stored one is mapped, and read only as it is used. A random one is made on `device`."""
