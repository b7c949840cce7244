"""CUDA graphs. They replay the very kernels that an eager step launches, so the bits are equal."""

from collections.abc import Callable, Hashable, Iterable, Sequence

import torch

from ...kernels.ops import capture_graph


class Graphs:
    """Calls to functions that touch only buffers with fixed addresses, replayed if captured."""

    def __init__(self) -> None:
        self._captured: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._deferred: set[Hashable] = set()

    def __len__(self) -> int:
        return len(self._captured)

    def capture(
        self, calls: Iterable[tuple[Hashable, Callable[[], None]]], done: Callable[[], None]
    ) -> None:
        """Give the largest first: all share one pool of memory, and the rest then fit inside it."""
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = torch.cuda.Stream()  # a pool's memory is reused only on the same stream
        torch.cuda.synchronize()
        for key, call in calls:
            self._capture(key, call)
            done()

    def defer(self, calls: Sequence[tuple[Hashable, Callable[[], None]]], at_once: int = 1) -> None:
        """Like `capture`, but all after the first `at_once` are left to `run` or `catch_up`."""
        _prepare_thread()
        self.capture(calls[:at_once], lambda: None)
        self._deferred = {key for key, _ in calls[at_once:]}

    def catch_up(self, key: Hashable, call: Callable[[], None]) -> None:
        """Capture a call if it is still deferred. That runs nothing on the device."""
        if key in self._deferred:
            _prepare_thread()
            self._capture(key, call)
            self._deferred.remove(key)

    def clear(self) -> None:
        self._captured.clear()
        self._deferred.clear()

    def run(self, key: Hashable, call: Callable[[], None]) -> None:
        self.catch_up(key, call)
        if graph := self._captured.get(key):
            graph.replay()
        else:
            call()

    def _capture(self, key: Hashable, call: Callable[[], None]) -> None:
        with torch.cuda.stream(self._stream):
            self._captured[key] = capture_graph(call, self._pool)


def _prepare_thread() -> None:
    """One that has run no step has no cuBLAS handle, and cannot make one during a capture."""
    torch.cuda.current_blas_handle()
