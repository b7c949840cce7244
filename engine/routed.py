"""The experts that a request's tokens went to, as `return_routed_experts` reports them.

A position's experts come with its reading, so they are kept and dropped exactly as its token is.
"""

import io
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Routers:
    """What the expert layers of a model choose."""

    layers: int  # dense ones are not counted
    experts: int  # in each layer
    chosen: int  # of those, for each token

    @property
    def dtype(self) -> np.dtype[Any]:
        """vLLM's type for an expert's index."""
        return np.dtype("u1" if self.experts <= 256 else "<u2")

    @property
    def position_bytes(self) -> int:
        return self.layers * self.chosen * self.dtype.itemsize

    def npy(self, positions: Iterable[bytes]) -> bytes:
        """A NumPy file of [positions, layers, chosen]."""
        experts = np.frombuffer(b"".join(positions), self.dtype)
        file = io.BytesIO()
        np.save(file, experts.reshape(-1, self.layers, self.chosen))
        return file.getvalue()
