"""`Ops` that autograd can follow: a backend's kernels, on the model's parameters as they are now.

The decoder is loaded once, with an empty stand-in for each weight. Its table says which parameters
each stands for, and how they are cast, cut and fused. Every use does that again, under autograd,
and packs the result. So no copy can go stale, and none outlives the pass that made it.
"""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

import torch
from torch import Tensor

from ...kernels.ops import (
    PLAIN,
    AttentionSpec,
    Batch,
    Cache,
    Epilogue,
    HeadNorms,
    Matrix,
    Norm,
    Ops,
    Router,
    Routing,
)
from ..adapters.adapter import Pair
from ..adapters.bank import arranged
from ..adapters.slots import with_adapter
from ..model.cut import Cut
from ..model.table import Slot, WeightTable
from ..schedule.padding import Ladder
from . import formulas
from .attention import Attention, Bucket
from .exact import exact, rounded

_CHECKED_ROWS = 256  # a GPU's product of fewer is not worth the choice of a faster kernel


@dataclass(frozen=True)
class Pass:
    """What one forward pass runs on."""

    tensors: Mapping[str, Tensor]
    pairs: Mapping[str, Pair]  # of the active adapter, by module
    buckets: Sequence[Bucket]


class TrainingOps:
    def __init__(self, backend: Ops) -> None:
        self.backend = backend
        self.device = backend.device
        self.current = Pass({}, {}, ())
        self._slots: dict[Tensor, Slot] = {}  # by stand-in
        self._cuts: dict[Tensor, Sequence[Cut]] = {}
        self._paddings: dict[Tensor, int | None] = {}
        self._checked: set[Hashable] = set()

    def follow(self, table: WeightTable, embedding: Matrix, padding: int | None) -> None:
        """Call this once the decoder is loaded. `padding` is a token of its `embedding`."""
        self._paddings = {embedding.data: padding}
        self._slots = {slot.held: slot for slots in table.slots.values() for slot in slots}
        self._cuts = {matrix.data: cuts for matrix, cuts in table.cuts}

    def value(self, stand_in: Tensor) -> Tensor:
        """What the loader would pack now."""
        tensors = self.current.tensors
        pieces = [each.transform(tensors[each.name]) for each in self._slots[stand_in].sources]
        return torch.cat(pieces) if len(pieces) > 1 else pieces[0]

    def pack(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        epilogue: Epilogue = PLAIN,
        experts: int | None = None,
    ) -> Matrix:
        rows, inputs = weight.shape
        bias = None if bias is None else self.pack_vector(bias)
        return Matrix(weight.new_empty(0), rows // (experts or 1), inputs, bias, epilogue, experts)

    def pack_vector(self, weight: Tensor) -> Tensor:
        return weight.new_empty(0)

    def as_rows(self, x: Tensor) -> Tensor:
        return rounded(self.backend.as_rows, x)

    def embed(self, table: Matrix, tokens: Tensor, scale: float = 1.0) -> Tensor:
        def kernel(weight: Tensor) -> Tensor:
            return self.backend.embed(self.backend.pack(weight), tokens, scale)

        formula = partial(formulas.embed, tokens, self._paddings.get(table.data), scale)
        return exact(kernel, formula, self.value(table.data))

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        def kernel(x: Tensor, data: Tensor, bias: Tensor | None, *factors: Tensor) -> Tensor:
            pairs = list(map(Pair, factors[::2], factors[1::2]))
            return self.product(x, self.backend.pack(data, bias, weight.epilogue), pairs)

        formula = partial(formulas.linear, weight.epilogue)
        factors = (factor for pair in self._pairs(weight) for factor in pair)
        return exact(kernel, formula, x, *self._values(weight.data, weight.bias), *factors)

    def product(self, x: Tensor, packed: Matrix, pairs: Sequence[Pair] = ()) -> Tensor:
        """The backend's own. On a GPU, each padded size has its kernel checked when first met.

        The kernels that are used without a check are those that define the bits.
        """
        ops = self.backend
        rows = len(x)
        is_checked = self.device.type == "cuda" and rows >= _CHECKED_ROWS
        size = _padded(rows) if is_checked else rows
        heights = tuple(len(pair.b) for pair in pairs)
        if pairs:
            present = [pair if len(pair.a) else None for pair in pairs]
            packed = with_adapter(ops, packed, heights, present, size)
        if is_checked and (use := (size, packed.kind, heights)) not in self._checked:
            ops.choose_kernels([([packed], [size])], lambda: None)
            self._checked.add(use)
        if size > rows:
            x = torch.nn.functional.pad(x, (0, 0, 0, size - rows))
        return ops.linear(ops.as_rows(x), packed)[:rows]

    def route(self, logits: Tensor, router: Router, slots: Tensor | None) -> Routing:
        ops = self.backend
        [correction] = self._values(router.correction)
        packed = replace(router, correction=self._vector(correction))
        routing = ops.route(ops.as_rows(logits.detach()), packed, slots)
        formula = partial(formulas.route, router, routing.experts)
        return routing._replace(weights=exact(lambda _: routing.weights, formula, logits))

    def linear_by_expert(self, x: Tensor, weight: Matrix, routing: Routing) -> Tensor:
        ops = self.backend

        def kernel(x: Tensor, data: Tensor, bias: Tensor | None) -> Tensor:
            packed = ops.pack(data, bias, weight.epilogue, weight.experts)
            return ops.linear_by_expert(ops.as_rows(x), packed, routing)

        formula = partial(formulas.linear_by_expert, weight, routing.experts)
        return exact(kernel, formula, x, *self._values(weight.data, weight.bias))

    def combine(
        self,
        cells: Tensor,
        routing: Routing,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        def kernel(cells: Tensor, weights: Tensor, *more: Tensor | None) -> Tensor:
            return self.backend.combine(cells, routing._replace(weights=weights), *more)

        return exact(kernel, formulas.combine, cells, routing.weights, shared, shared_gate)

    def norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """The residual will be written again, so it is a copy that is normed, and kept."""
        ops = self.backend

        def kernel(x: Tensor, gain: Tensor, bias: Tensor | None) -> Tensor:
            packed = replace(norm, gain=ops.pack_vector(gain), bias=self._vector(bias))
            return ops.norm(ops.as_rows(x), None, packed)

        affine = self._values(norm.gain, norm.bias)
        if update is None:
            total = residual.clone()
        else:
            total = self.as_rows(residual + update)
            residual.copy_(total)
        return exact(kernel, partial(formulas.norm, norm), total, *affine)

    def linear_after_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm, weight: Matrix
    ) -> tuple[Tensor, Tensor]:
        return residual, self.linear(self.norm(residual, update, norm), weight)

    def self_attend(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        norms: HeadNorms | None,
        cache: Cache,
        batch: Batch,
        spec: AttentionSpec,
        store: bool = True,
    ) -> Tensor:
        """Autograd cannot follow keys and values through the cache, so every layer stores them."""
        ops = self.backend

        def kernel(qkv: Tensor, query: Tensor, key: Tensor, sinks: Tensor | None) -> Tensor:
            packed = norms and replace(
                norms, query=ops.pack_vector(query), key=ops.pack_vector(key)
            )
            scores = replace(spec, sinks=self._vector(sinks))
            return ops.self_attend(ops.as_rows(qkv.clone()), angles, packed, cache, batch, scores)

        formula = Attention(cache.heads, spec, norms, angles, batch.positions, self.current.buckets)
        gains = (norms.query, norms.key) if norms else (None, None)
        return exact(kernel, formula, qkv, *self._values(*gains, spec.sinks))

    def _pairs(self, weight: Matrix) -> list[Pair]:
        """One for each of its modules, if any is adapted. The others' have rank 0."""
        cuts = self._cuts[weight.data]
        pairs = [self.current.pairs.get(cut.product.module) for cut in cuts]
        if not any(pairs):
            return []
        empty = partial(torch.empty, dtype=torch.float32, device=self.device)
        return [
            arranged(cut, pair) if pair else Pair(empty(0, weight.inputs), empty(cut.height, 0))
            for cut, pair in zip(cuts, pairs, strict=True)
        ]

    def _values(self, *stand_ins: Tensor | None) -> list[Tensor | None]:
        return [None if each is None else self.value(each) for each in stand_ins]

    def _vector(self, value: Tensor | None) -> Tensor | None:
        return None if value is None else self.backend.pack_vector(value.detach())


@cache
def _padded(rows: int) -> int:
    return Ladder(rows).pad(rows)
