"""Pick the fastest of several products. They give the same bits, so timing noise is harmless."""

import itertools
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from ..capture import capture_graph
from ..tensors import Matrix
from .matmul import Product

_ROTATION = 6  # layers to go through, so that a weight is not found in the L2 cache
_COMPUTE_BOUND = 1024  # rows beyond which the cache makes no difference


class Stopwatch:
    """Times replays of CUDA graphs, which leave out the cost of launching from Python.

    Use it on a stream other than the default, where each product has already run once.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._last: torch.cuda.CUDAGraph | None = None  # a pool lives only while a graph uses it

    def fastest(self, products: Sequence[Product], x: Tensor, weights: Sequence[Matrix]) -> Product:
        if len(products) == 1:
            return products[0]
        weights = weights[: _ROTATION if len(x) <= _COMPUTE_BOUND else 1]
        return min(products, key=lambda product: self._milliseconds(product, x, weights))

    def _milliseconds(self, product: Product, x: Tensor, weights: Sequence[Matrix]) -> float:
        def products() -> None:
            for weight in weights:
                product(x, weight)

        self._last = graph = capture_graph(products, self._pool)
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(4)]
        for mark in marks:
            graph.replay()
            mark.record()
        marks[-1].synchronize()
        return statistics.median(float(a.elapsed_time(b)) for a, b in itertools.pairwise(marks))
