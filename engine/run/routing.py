"""Keep every row's experts on the device, and fetch them only for a slice in which a row asks.

The trunk and the head each make one copy into a fixed buffer, whoever is in the step. So there
is one set of CUDA graphs, and a step in which nobody asks does nothing more on the host.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from ...kernels.ops import Ints, Ops
from ...sampler.reading import Reading
from ...sampler.sampler import Fetched
from ..routed import Routers


@dataclass(frozen=True, eq=False)
class FetchedWithExperts(Fetched):
    routers: Routers
    asking: list[int]  # rows of the slice
    experts: Tensor  # [rows, layers, chosen]

    def readings(self) -> list[Reading]:
        readings = super().readings()
        experts = self.experts.numpy()[self.asking].astype(self.routers.dtype)
        for row, own in zip(self.asking, experts, strict=True):
            readings[row] = readings[row]._replace(experts=own.tobytes())
        return readings


class Buffer:
    """Holds the choices of the expert layers that one call runs, which are always the same ones."""

    def __init__(self, ops: Ops, rows: int, routers: Routers) -> None:
        self._room = ops.zeros((rows * routers.layers * routers.chosen,), torch.int32)
        self.experts = self._room[:0].view(rows, 0, routers.chosen)  # [rows, layers, chosen]

    def keep(self, layers: list[Tensor]) -> None:
        """Each is [rows, chosen]. This can be captured in a graph."""
        if layers:
            rows, _, chosen = self.experts.shape
            self.experts = self._room[: rows * len(layers) * chosen].view(rows, -1, chosen)
            torch.stack(layers, dim=1, out=self.experts[: len(layers[0])])


class RoutedExperts:
    def __init__(self, ops: Ops, routers: Routers, max_tokens: int, max_rows: int) -> None:
        self.trunk = Buffer(ops, max_tokens, routers)
        self.head = Buffer(ops, max_rows, routers)
        self._routers = routers
        self._asking: set[int] = set()  # slots

    def admit(self, slot: int, asks: bool) -> None:
        if asks:
            self._asking.add(slot)
        else:
            self._asking.discard(slot)

    def fetch(self, fetched: Fetched, slots: Ints, rows: Tensor) -> Fetched:
        """Add the experts to the slice that the head has just read from these rows of the trunk."""
        if not self._asking:
            return fetched
        asking = [row for row, slot in enumerate(slots.tolist()) if slot in self._asking]
        if not asking:
            return fetched
        count = len(slots)
        earlier = self.trunk.experts.index_select(0, rows[:count])
        experts = torch.cat([earlier, self.head.experts[:count]], dim=1)
        experts = experts.to("cpu", non_blocking=True)
        return FetchedWithExperts(fetched.data, fetched.top_counts, self._routers, asking, experts)
