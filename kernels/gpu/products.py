"""Which kernel does each product: the fastest of those that pass the start-up check.

They give the same bits, so timing noise is harmless.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..routing import Router
from ..tensors import Matrix
from . import check
from .capture import capture_graph
from .launch import new_rows
from .matmul import choice as matmul
from .matmul_general import choice as general
from .matmul_general.choice import Product, is_general
from .routing import route

Use = tuple[Sequence[Matrix], Sequence[int]]  # weights of one kind, and the row counts they meet

_COMPILERS = 8
_ROTATION = 6  # the most layers to go through, so that a weight is not found in the L2 cache
_FLUSHING = 100 * 2**20  # bytes of weights that are enough for that
_COMPUTE_BOUND = 1024  # rows beyond which the cache makes no difference


class Products:
    def __init__(
        self, dtype: torch.dtype, deterministic: bool, activate: Callable[[], None]
    ) -> None:
        """Until `choose` has admitted better ones, the kernels are those that define the bits."""
        self._dtype = dtype
        self._deterministic = deterministic
        self._activate = activate
        self._plain = matmul.reference(dtype) if deterministic else matmul.torch_product
        self._chosen: dict[tuple[int, Hashable], Product] = {}  # by rows and kind

    def best(self, rows: int, weight: Matrix) -> Product:
        if (chosen := self._chosen.get((rows, weight.kind))) is not None:
            return chosen
        return general.reference(self._dtype) if is_general(weight) else self._plain

    def choose(self, uses: Sequence[Use], done: Callable[[], None], chosen: int) -> None:
        """Without the promise torch picks for plain weights, but it has nothing for the others."""
        checked = [
            [use for use in _apart(*whole) if self._deterministic or is_general(use[0][0])]
            for whole in uses
        ]
        with ThreadPoolExecutor(_COMPILERS, initializer=self._activate) as pool:
            for matrices, sizes in itertools.chain(*checked):
                self._compile(matrices[0], sizes, chosen, pool)
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            stopwatch = Stopwatch()
            for parts in checked:
                for matrices, sizes in parts:
                    for size, x, more, admitted in self._admitted(matrices[0], sizes, chosen):
                        fastest = stopwatch.fastest(admitted, x, matrices, *more)
                        self._chosen[size, matrices[0].kind] = fastest
                done()
        stream.synchronize()

    def _compile(self, like: Matrix, sizes: Sequence[int], chosen: int, pool: Executor) -> None:
        """Run each tile once, so that they compile side by side. The check meets any failure."""
        x = new_rows(like.data, 16, like.inputs, self._dtype).zero_()
        more = []
        if like.experts is not None:
            more = [route(new_rows(x, 16, like.experts).zero_(), Router(chosen), None)]
        # Triton sets a kernel up on its first use, which is not thread-safe.
        self.best(0, like)(x, like, *more)
        offered = partial(matmul.candidates, like, self._dtype)
        if is_general(like):
            offered = partial(general.candidates, like, x, chosen)
        for tile in {product for size in sizes for product in offered(size)}:
            if matmul.cublaslt_product not in (tile, getattr(tile, "product", None)):
                pool.submit(tile, x, like, *more)

    def _admitted(
        self, like: Matrix, sizes: Sequence[int], chosen: int
    ) -> Iterator[tuple[int, Tensor, tuple[Any, ...], list[Product]]]:
        if is_general(like):
            yield from general.admitted_products(like, self._dtype, sizes, chosen)
            return
        offered = partial(matmul.candidates, like, self._dtype)
        for x, admitted in check.admitted_products(like, self._dtype, sizes, self._plain, offered):
            yield len(x), x, (), admitted


def _apart(matrices: Sequence[Matrix], sizes: Sequence[int]) -> list[Use]:
    """The parts of a matrix whose outputs are not stored alike are products of their own.

    So is a matrix without its bias and epilogue, if it has adapters.
    """
    uses: list[Use] = [(p, sizes) for p in zip(*(m.parts or [m] for m in matrices), strict=True)]
    bare = [m.bare for m in matrices if m.adapters and not m.is_plain and not m.parts]
    return [*uses, (bare, sizes)] if bare else uses


class Stopwatch:
    """Times replays of CUDA graphs, which leave out the cost of launching from Python.

    Use it on a stream other than the default, where each product has already run once.
    """

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._last: torch.cuda.CUDAGraph | None = None  # a pool lives only while a graph uses it

    def fastest(
        self, products: Sequence[Product], x: Tensor, weights: Sequence[Matrix], *more: Any
    ) -> Product:
        if len(products) == 1:
            return products[0]
        layers = min(_ROTATION, 1 + _FLUSHING // weights[0].data.nbytes)
        weights = weights[: layers if len(x) <= _COMPUTE_BOUND else 1]
        return min(products, key=lambda product: self._milliseconds(product, x, weights, *more))

    def _milliseconds(
        self, product: Product, x: Tensor, weights: Sequence[Matrix], *more: Any
    ) -> float:
        def products() -> None:
            for weight in weights:
                product(x, weight, *more)

        self._last = graph = capture_graph(products, self._pool)
        replays = 3 if len(x) <= _COMPUTE_BOUND else 2  # the first is not timed
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays)]
        for mark in marks:
            graph.replay()
            mark.record()
        marks[-1].synchronize()
        return min(float(a.elapsed_time(b)) for a, b in itertools.pairwise(marks))
