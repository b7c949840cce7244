"""Where the decoder's tensors come from: a checkpoint, or a recipe for random ones."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


@dataclass(frozen=True)
class Product:
    """Where a weight of [outputs, inputs] is stored, or one for each expert."""

    names: tuple[str, ...]  # of its plain tensor, or of each expert's
    outputs: int
    inputs: int
    fused: int | None = None  # experts along the first axis of one tensor
    transposed: bool = False  # a plain weight is stored as [inputs, outputs]

    @property
    def count(self) -> int:
        return self.fused or len(self.names)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of each plain tensor."""
        shape = self.outputs, self.inputs
        return self.stored_shape(shape[::-1] if self.transposed else shape)

    def stored_shape(self, each: tuple[int, ...]) -> tuple[int, ...]:
        return (self.fused, *each) if self.fused else each

    def beside(self, part: str) -> tuple[str, ...]:
        """The names of another of its tensors, such as the bias."""
        if self.names[0].endswith(".weight"):
            return tuple(name.removesuffix("weight") + part for name in self.names)
        return tuple(f"{name}_{part}" for name in self.names)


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

    def stack(self, names: Sequence[str], shape: tuple[int, ...], device: torch.device) -> Tensor:
        """Several tensors, along a new first axis. It is much quicker than one at a time."""

    def holds(self, product: Product) -> bool:
        """Whether it is stored under these names."""
