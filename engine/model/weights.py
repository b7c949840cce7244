"""Where the decoder's tensors come from: a checkpoint, or a recipe for random ones."""

from typing import Protocol

import torch
from torch import Tensor

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"


class Weights(Protocol):
    @property
    def dtype(self) -> torch.dtype:
        """The type that they are stored in."""

    @property
    def digest(self) -> str:
        """Of the tensors' contents, however they are split into files."""

    @property
    def has_own_head(self) -> bool:
        """Whether an output head is stored that differs from the embedding."""

    def tensor(self, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor: ...
