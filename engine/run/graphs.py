"""CUDA graphs. They replay the very kernels that an eager step launches, so the bits are equal."""

from collections.abc import Callable, Hashable, Iterable

import torch

from ...kernels.ops import capture_graph


class Graphs:
    """Calls to functions that touch only buffers with fixed addresses, replayed if captured."""

    def __init__(self) -> None:
        self._captured: dict[Hashable, torch.cuda.CUDAGraph] = {}

    def __len__(self) -> int:
        return len(self._captured)

    def capture(
        self, calls: Iterable[tuple[Hashable, Callable[[], None]]], done: Callable[[], None]
    ) -> None:
        """Give the largest first: all share one pool of memory, and the rest then fit inside it."""
        pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            for key, call in calls:
                self._captured[key] = capture_graph(call, pool)
                done()

    def clear(self) -> None:
        self._captured.clear()

    def run(self, key: Hashable, call: Callable[[], None]) -> None:
        if graph := self._captured.get(key):
            graph.replay()
        else:
            call()
