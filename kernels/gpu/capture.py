"""Capture a CUDA graph, without the full synchronisation and collection of `torch.cuda.graph`."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch


def capture_graph(call: Callable[[], None], pool: Any) -> torch.cuda.CUDAGraph:
    """The current stream must not be the default one."""
    graph = torch.cuda.CUDAGraph()
    with _collector_paused():
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            call()
        finally:  # or a failure, such as running out of memory, would break every later CUDA call
            graph.capture_end()
    return graph


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Garbage may hold an abandoned engine's graphs, and to free one ends a capture in error."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()
