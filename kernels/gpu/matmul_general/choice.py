"""Which kernels a general product may use, and their part of the start-up check."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from ...quantised import STRETCH
from ...routing import Router, Routing
from ...tensors import Matrix
from .. import check
from ..epilogue import with_epilogue
from ..launch import aligned_copy, is_hopper, new_rows
from ..matmul import choice as matmul
from ..routing import route
from .inputs import quantised_inputs
from .tiles import Tile
from .weights import unpacked

Product = Callable[..., Tensor]  # of x, a matrix and, among experts, a routing

_PLAIN = (
    Tile(16, 64, 128, warps=4, stages=3),
    Tile(32, 64, 128, warps=4, stages=4),
    Tile(64, 128, 64, warps=4, stages=4, swap=False),
    Tile(128, 128, 64, warps=4, stages=3, swap=False),
    Tile(128, 256, 64, warps=8, stages=4, swap=False),
)
_PACKED = (
    Tile(16, 64, 128, warps=4, stages=5),
    Tile(32, 64, 128, warps=4, stages=4),
    Tile(64, 64, 128, warps=4, stages=3),
    Tile(128, 128, 128, warps=8, stages=3),
)
_FP8 = (
    Tile(16, 64, 128, warps=4, stages=6),
    Tile(32, 64, 128, warps=4, stages=6),
    Tile(64, 128, 128, warps=4, stages=3),
    Tile(128, 128, 128, warps=8, stages=4),
)
_LIBRARY_FROM = 128  # rows, from which cuBLASLt, or unpacking the whole matrix, may pay
_TELLING = 2**19  # outputs, among which a library's other order of summing is sure to show


@dataclass(frozen=True)
class Unpacked:
    """A product with the plain twin, which is made for the purpose."""

    product: matmul.Product

    def __call__(self, x: Tensor, weight: Matrix) -> Tensor:
        return self.product(x, unpacked(weight))


def cublaslt_fp8_product(x: Tensor, weight: Matrix) -> Tensor:
    """With a scale for each stretch of each row of both factors."""
    assert weight.quantised is not None
    x, x_scales = quantised_inputs(x, weight)
    scales = weight.quantised.scales.float().expand(len(x_scales), -1).contiguous()
    out = new_rows(x, len(x), weight.outputs, weight.quantised.scheme.dtype)
    torch._scaled_mm(x, weight.data.T, x_scales.T, scales, out_dtype=out.dtype, out=out)
    return out if weight.is_plain else with_epilogue(out, weight.bias, weight.epilogue)


def _suits_cublaslt(like: Matrix) -> bool:
    """It has such scales on Hopper alone, from CUDA 12.9 on."""
    is_new = tuple(map(int, (torch.version.cuda or "0").split("."))) >= (12, 9)
    is_whole = like.inputs % (4 * STRETCH) == 0 and like.outputs % 16 == 0
    return is_hopper() and is_new and is_whole


def is_general(weight: Matrix) -> bool:
    return weight.experts is not None or weight.quantised is not None


def _has_fp8_inputs(weight: Matrix) -> bool:
    return weight.quantised is not None and weight.quantised.scheme.input_scales is not None


def reference(dtype: torch.dtype) -> Tile:
    """It fits the shared memory of any supported GPU, for any storage."""
    if dtype == torch.float32:
        return Tile(16, 32, 128, warps=4, stages=1, swap=False)
    return Tile(16, 64, 128, warps=4, stages=1)


def candidates(like: Matrix, x: Tensor, chosen: int, rows: int) -> list[Product]:
    """Those that might be the fastest for this many rows like `x`."""
    if like.experts is not None:
        rows = rows * chosen // like.experts
    if x.dtype == torch.float32:
        return [reference(x.dtype)]
    coded = like.quantised
    tiles = _PLAIN if coded is None else _FP8 if _has_fp8_inputs(like) else _PACKED
    near = _near(tiles, rows)
    if coded is not None and coded.group_of is not None:  # a scale for each weight needs the room
        near = [replace(tile, stages=2) for tile in near]
    products: list[Product] = []
    with suppress(ImportError, AttributeError):  # Gluon is experimental, and its names move
        from . import tiles_hopper

        products += tiles_hopper.tiles(like, rows)
    products = products or [*filter(None, (tile.fitted(x, like) for tile in near))]
    if like.experts is None and rows >= _LIBRARY_FROM and rows * like.outputs >= _TELLING:
        if not _has_fp8_inputs(like):
            products += map(Unpacked, matmul.candidates(like, x.dtype, max(rows, 1024)))
        elif _suits_cublaslt(like):
            products.append(cublaslt_fp8_product)
    return products


def _near(tiles: Sequence[Tile], rows: int) -> list[Tile]:
    tallest = max(tile.rows for tile in tiles)
    return [tile for tile in tiles if min(rows / 4, tallest / 2) <= tile.rows <= max(2 * rows, 16)]


def trial(like: Matrix, dtype: torch.dtype, rows: int, chosen: int) -> tuple[Tensor, Tensor]:
    """Inputs and router logits. Uneven columns make the order of a sum show in its result."""
    device = like.data.device
    normal = partial(torch.randn, generator=torch.Generator(device).manual_seed(0), device=device)
    takes_cells = like.experts is not None and not like.epilogue.gated
    count = rows * chosen if takes_cells else rows
    x = new_rows(like.data, count, like.inputs, dtype)
    for slab in x.split(8192):
        slab.copy_(normal(slab.shape) * torch.logspace(0, -6, like.inputs, base=2, device=device))
    experts = like.experts or 1
    return x, new_rows(x, rows, experts).copy_(normal(rows, experts))


def admitted_products(
    like: Matrix, dtype: torch.dtype, sizes: Sequence[int], chosen: int
) -> Iterator[tuple[int, Tensor, tuple[Routing, ...], list[Product]]]:
    """For each size: a trial's arguments, and the candidates that match the reference on them."""
    x, logits = trial(like, dtype, max(sizes) + 1, chosen)
    spread = len(x) // len(logits)
    cells = 1 if like.experts is None else chosen

    def routings(part: Tensor) -> tuple[Routing, ...]:
        return () if like.experts is None else (route(part, Router(chosen), None),)

    expected = reference(dtype)(x, like, *(whole := routings(logits)))
    _check_twin(x, like, whole, expected)
    for size in sizes:
        # Shifted, so that each row has another place in its tile.
        rows = x[spread : (size + 1) * spread]
        routing = routings(logits[1 : size + 1])
        wanted = expected[cells : (size + 1) * cells]
        for offered in candidates(like, x, chosen, size), [reference(dtype)]:
            runs = {each: partial(each, rows, like, *routing) for each in offered}
            if admitted := [each for each, run in runs.items() if check.matches(run, wanted)]:
                break
        else:
            raise check.refusal(f"matrix product of {size} rows by {like.outputs, like.inputs}")
        yield size, rows, routing, admitted


def _check_twin(x: Tensor, like: Matrix, routings: Sequence[Routing], found: Tensor) -> None:
    """The reference must have the bits of an ordinary product; among experts, of the first."""
    if _has_fp8_inputs(like):
        return
    for routing in routings:
        own = (routing.experts.flatten() == 0).nonzero()[:, 0]
        x = aligned_copy(x[own // (len(found) // len(x))])
        found = found[own]
    if len(x) and not check.same_bits(found, matmul.reference(x.dtype)(x, unpacked(like))):
        raise check.refusal("product with packed weights or experts")
