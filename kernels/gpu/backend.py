"""`Ops` on a CUDA GPU.

Activations and the cache have the weights' type, for the tensor cores. In portable mode they are
fp32, and every kernel that is given fp32 follows the CPU's arithmetic.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ..arithmetics import PORTABLE, TENSOR_CORES, Arithmetic
from ..batch import Batch
from ..cache import Cache, CacheSpec, KvSpec, Layout, States, lay_out
from ..delta import DeltaWeights
from ..errors import StartupError
from ..platforms import gpu_capability, gpu_libraries
from ..quantised import Quantised, Weight
from ..routing import Router, Routing
from ..slots import History, Readings, Rows, Settings
from ..tensors import (
    PLAIN,
    Activation,
    AttentionSpec,
    Epilogue,
    HeadNorms,
    Heads,
    Matrix,
    Norm,
    Wanted,
    packed,
    round_up,
)
from ..tiles import Tiling
from . import adapters, check, layers
from .arena import clear, copy, page_bytes, pages
from .attention import choice
from .attention.rope import rope_and_cache
from .epilogue import with_epilogue
from .fusions import Fusions
from .launch import aligned_copy, new_rows
from .matmul_general import weights
from .products import Products
from .routing import combine, route
from .sampling.history import exchange_tokens
from .sampling.read import read


class GpuOps:
    def __init__(self, device: torch.device, dtype: torch.dtype, mode: Wanted) -> None:
        self.device = device
        self.dtype = torch.float32 if mode == "portable" else dtype
        self._deterministic = mode != "unchecked"
        # Until the check has admitted better ones, the kernels are those that define the bits.
        self._attentions: dict[Heads, choice.Attention] = {}
        self._products = Products(self.dtype, self._deterministic, self.activate)
        self._fusions = Fusions(self.dtype)
        if mode in TENSOR_CORES and self.arithmetic.name != mode:
            raise StartupError(
                f"this GPU is sm_{gpu_capability(device)}, and the {mode} arithmetic needs "
                f"sm_{TENSOR_CORES[mode].capability} or --device cpu"
            )

    @property
    def arithmetic(self) -> Arithmetic:
        if not self._deterministic:
            return Arithmetic("unchecked gpu", gpu_libraries(self.device))
        if self.dtype == torch.float32:
            return PORTABLE
        for name, cores in TENSOR_CORES.items():
            if cores.capability == gpu_capability(self.device):
                return Arithmetic(name)
        return Arithmetic("tensor cores", gpu_libraries(self.device))

    def activate(self) -> None:
        torch.cuda.set_device(self.device)

    def choose_attention(self, specs: Sequence[CacheSpec]) -> None:
        like = self.zeros((1,), self.dtype)
        if self.arithmetic.name in TENSOR_CORES:
            check.check_grid(like)
        attending = [spec for spec in specs if isinstance(spec, KvSpec)]
        for heads in dict.fromkeys(spec.heads for spec in attending):
            choices = choice.candidates(heads, self.dtype)
            if self._deterministic:
                has_sinks = any(spec.has_sinks for spec in attending)
                reference = choice.reference(heads, self.dtype)
                chosen = check.admitted_attention(reference, choices, like, has_sinks)
            else:
                chosen = check.runnable_attention(choices, like)
            self._attentions[heads] = chosen

    def choose_kernels(
        self,
        uses: Sequence[tuple[Sequence[Matrix], Sequence[int]]],
        done: Callable[[], None],
        chosen: int = 1,
    ) -> None:
        self._products.choose(uses, done, chosen)
        adapters.check(uses, self.dtype)

    def choose_fusions(self, pairs: Sequence[tuple[Norm, Matrix]]) -> None:
        if self._deterministic:
            self._fusions.choose(pairs)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def new_rows(self, rows: int, width: int) -> Tensor:
        return new_rows(self.zeros((1,), self.dtype), rows, width).zero_()

    def as_rows(self, x: Tensor) -> Tensor:
        x = x.to(self.dtype)
        aligned = x.stride() == (round_up(x.shape[1], 16), 1) and x.data_ptr() % 16 == 0
        return x if aligned else aligned_copy(x)

    def upload(self, source: Tensor, target: Tensor) -> None:
        # torch would wake all its threads for this copy. It keeps `pinned` until the transfer runs.
        pinned = torch.empty_like(source, pin_memory=True)
        np.copyto(pinned.numpy(), source.numpy())
        target.copy_(pinned, non_blocking=True)

    def pack(
        self,
        weight: Weight | Sequence[Weight],
        bias: Tensor | None = None,
        epilogue: Epilogue = PLAIN,
        experts: int | None = None,
    ) -> Matrix:
        return packed(self._pack, weight, bias, epilogue, experts)

    def _pack(
        self, weight: Weight, bias: Tensor | None, epilogue: Epilogue, experts: int | None
    ) -> Matrix:
        def ordered(tensor: Tensor) -> Tensor:
            tensor = self.pack_vector(tensor)
            if not epilogue.gated:
                return tensor
            # Side by side, a gate and its value fall in one tile.
            halves = tensor.view(experts or 1, 2, -1, *tensor.shape[1:])
            return halves.transpose(1, 2).flatten(0, 2)

        rows, inputs = weight.shape
        coded = None
        if isinstance(weight, Quantised):
            groups = None if weight.group_of is None else self.pack_vector(weight.group_of)
            coded = weights.pack(replace(weight.by_output(ordered), group_of=groups), self.dtype)
            data = coded.codes
        else:
            data = aligned_copy(ordered(weight)) if inputs % 16 else ordered(weight).contiguous()
        bias = None if bias is None else ordered(bias).contiguous()
        return Matrix(data, rows // (experts or 1), inputs, bias, epilogue, experts, coded)

    def pack_vector(self, weight: Tensor) -> Tensor:
        # A slice is copied: it would keep its whole tensor in memory, and may not be aligned.
        is_slice = weight.nbytes < weight.untyped_storage().nbytes()
        return weight.to(self.device, copy=is_slice).contiguous()

    def tiling(self, heads: Heads) -> Tiling:
        return self._attention(heads).tiling

    def lay_out(self, specs: Sequence[CacheSpec]) -> Layout:
        return lay_out(specs, partial(page_bytes, dtype=self.dtype))

    def caches(self, layout: Layout, arena: Tensor) -> list[Cache | States]:
        return layout.views(arena, partial(pages, dtype=self.dtype))

    def copy_blocks(self, arena: Tensor, sources: Tensor, targets: Tensor) -> None:
        copy(arena, sources, targets)

    def clear_blocks(self, arena: Tensor, blocks: Tensor) -> None:
        clear(arena, blocks)

    def embed(self, table: Matrix, tokens: Tensor, scale: float = 1.0) -> Tensor:
        return layers.embed(table.data, tokens, self.dtype, scale)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return layers.embed(x, rows, self.dtype)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        if weight.parts:
            product = torch.cat([self.linear(x, part) for part in weight.parts], 1)
            if weight.epilogue.gated:
                product = torch.stack(product.chunk(2, 1), 2).flatten(1)
        elif weight.adapters:
            product = self.linear(x, weight.bare)
        else:
            return self._products.best(len(x), weight)(x, weight)
        if weight.adapters:
            return adapters.plan_for(len(x), self.dtype)(x, self.as_rows(product), weight)
        return with_epilogue(product, weight.bias, weight.epilogue)

    def route(self, logits: Tensor, router: Router, slots: Tensor | None) -> Routing:
        return route(logits, router, slots)

    def linear_by_expert(self, x: Tensor, weight: Matrix, routing: Routing) -> Tensor:
        return self._products.best(len(routing.experts), weight)(x, weight, routing)

    def combine(
        self,
        cells: Tensor,
        routing: Routing,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        return combine(cells, routing, shared, shared_gate)

    def activated(self, x: Tensor, activation: Activation) -> Tensor:
        return with_epilogue(x, None, Epilogue(activation))

    def times_sigmoid(self, x: Tensor, gates: Tensor) -> Tensor:
        return layers.gate(x, gates)

    def norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        return layers.norm(residual, update, norm)

    def linear_after_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm, weight: Matrix
    ) -> tuple[Tensor, Tensor]:
        if update is not None and (fused := self._fusions.best(len(residual), norm, weight)):
            return fused(residual, update, norm, weight)
        return residual, self.linear(self.norm(residual, update, norm), weight)

    def rope_and_cache(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        norms: HeadNorms | None,
        cache: Cache,
        batch: Batch,
        store: bool = True,
    ) -> None:
        rope_and_cache(qkv, angles, norms, cache, batch, store)

    def attend(self, qkv: Tensor, cache: Cache, batch: Batch, spec: AttentionSpec) -> Tensor:
        return self._attention(cache.heads)(qkv, cache, batch, spec)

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
        attention = self._attention(cache.heads)
        return attention.with_rope(qkv, angles, norms, cache, batch, spec, store)

    def _attention(self, heads: Heads) -> choice.Attention:
        return self._attentions.get(heads) or choice.reference(heads, self.dtype)

    def delta_net(self, x: Tensor, weights: DeltaWeights, states: States, batch: Batch) -> Tensor:
        from .delta.net import delta_net  # it needs Gluon, which no other model does

        return delta_net(x, weights, states, batch)

    def exchange_tokens(self, history: History[Tensor], batch: Batch) -> Tensor:
        return exchange_tokens(history, batch)

    def read(
        self,
        logits: Tensor,
        settings: Settings[Tensor],
        history: History[Tensor],
        rows: Rows[Tensor],
        out: Readings[Tensor],
        drawable: int,
        plain: bool,
    ) -> None:
        read(logits, settings, history, rows, out, drawable, plain)
