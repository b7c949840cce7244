"""`Ops` on the CPU. Weights keep their stored type; activations and the cache are fp32."""

import math
import mmap
from collections.abc import Callable, Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from ..arithmetics import PORTABLE, Arithmetic
from ..batch import Batch
from ..cache import Cache, CacheSpec, Layout, States, lay_out
from ..constants import BLOCK
from ..delta import DeltaWeights
from ..platforms import host_libraries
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
    packed,
    round_up,
)
from ..tiles import Tiling
from . import attention, delta, layers, matmul, quantised
from .adapters import adapted
from .formulas import CODES
from .jit import Array
from .routing import combine, route
from .sampling.history import exchange_tokens
from .sampling.read import read
from .weight_file import WeightFile

_TILE_ROWS = 48  # (token, head) pairs in an attention tile
_NO_ROWS = np.empty((0, 0), np.float32)
_NO_VECTOR = np.empty(0, np.float32)
_NO_RULE = np.zeros(5, np.int64)


def rows_or_none(tensor: Tensor | None) -> Array:
    """Kernels take an empty array for an argument that is absent."""
    return _NO_ROWS if tensor is None else tensor.numpy()


def vector_or_none(tensor: Tensor | None) -> Array:
    return _NO_VECTOR if tensor is None else tensor.numpy()


def _page_shapes(heads: Heads) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Keys are transposed, so that a vector's lanes are keys. A value's lanes are its width."""
    return (heads.kv, heads.width, BLOCK), (heads.kv, BLOCK, round_up(heads.width, matmul.PANEL))


def _pages(heads: Heads, blocks: Tensor) -> tuple[Tensor, Tensor]:
    keys, values = _page_shapes(heads)
    middle = math.prod(keys)
    numbers = blocks.view(torch.float32)[:, : middle + math.prod(values)]
    return numbers[:, :middle].unflatten(1, keys), numbers[:, middle:].unflatten(1, values)


class CpuOps:
    def __init__(self, deterministic: bool, threads: int, on_disk: bool = False) -> None:
        self.device = torch.device("cpu")
        self.dtype = torch.float32
        self._deterministic = deterministic
        self._threads = threads
        self._rules = _NO_RULE, _NO_RULE  # of tensor cores, for 16 bits and for FP8
        self._file = WeightFile() if on_disk else None
        self.activate()

    @property
    def arithmetic(self) -> Arithmetic:
        return PORTABLE if self._deterministic else Arithmetic("unchecked", host_libraries())

    def activate(self) -> None:
        numba.set_num_threads(self._threads)
        if not self._deterministic:
            torch.set_num_threads(self._threads)

    def choose_attention(self, specs: Sequence[CacheSpec]) -> None:
        """There is no choice to check: the source fixes the order of every sum."""

    def choose_kernels(
        self,
        uses: Sequence[tuple[Sequence[Matrix], Sequence[int]]],
        done: Callable[[], None],
        chosen: int = 1,
    ) -> None:
        """Nor is there one here."""

    def choose_fusions(self, pairs: Sequence[tuple[Norm, Matrix]]) -> None:
        """It has none."""

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # Fresh pages read as zero, and take no memory until they are written.
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=dtype).view(shape)

    def new_rows(self, rows: int, width: int) -> Tensor:
        return self.zeros((rows, width), torch.float32)

    def as_rows(self, x: Tensor) -> Tensor:
        return self._rounded(x.to(self.dtype).contiguous())

    def upload(self, source: Tensor, target: Tensor) -> None:
        np.copyto(target.numpy(), source.numpy())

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
        rows, inputs = weight.shape
        coded = None
        if isinstance(weight, Quantised):
            coded = quantised.pack(weight, experts or 1).by_output(self._kept)
            data = coded.codes
        elif self._deterministic or experts:
            data = self._kept(matmul.pack(weight, experts or 1))
        else:
            data = self._kept(self.pack_vector(weight))
        bias = None if bias is None else self.pack_vector(bias)
        return Matrix(data, rows // (experts or 1), inputs, bias, epilogue, experts, coded)

    def _kept(self, weight: Tensor) -> Tensor:
        return weight if self._file is None else self._file.moved(weight)

    def pack_vector(self, weight: Tensor) -> Tensor:
        return weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def tiling(self, heads: Heads) -> Tiling:
        return Tiling(whole_tokens=max(1, _TILE_ROWS // heads.group))

    def lay_out(self, specs: Sequence[CacheSpec]) -> Layout:
        return lay_out(specs, lambda heads: 4 * sum(map(math.prod, _page_shapes(heads))))

    def caches(self, layout: Layout, arena: Tensor) -> list[Cache | States]:
        return layout.views(arena, _pages)

    def copy_blocks(self, arena: Tensor, sources: Tensor, targets: Tensor) -> None:
        blocks = arena.numpy()
        for source, target in zip(sources.tolist(), targets.tolist(), strict=True):
            blocks[target] = blocks[source]

    def clear_blocks(self, arena: Tensor, blocks: Tensor) -> None:
        arena.numpy()[blocks.numpy()] = 0

    def embed(self, table: Matrix, tokens: Tensor, scale: float = 1.0) -> Tensor:
        if not self._deterministic:
            return table.data[tokens] * scale
        out = np.empty((len(tokens), table.inputs), np.float32)
        matmul.gather(table.data.numpy(), tokens.numpy(), out)
        return self._rounded(torch.from_numpy(out * np.float32(scale)))

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return torch.from_numpy(x.numpy()[rows.numpy()])

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        if weight.parts:
            product = torch.cat([self.linear(x, part) for part in weight.parts], 1)
        else:
            product = self._product(x, weight, np.array([len(x)]))
        if weight.adapters:
            product = adapted(x, product, weight.adapters, self._rules[0], self._rounded)
        return product if weight.is_plain else self._finished(product, weight.bias, weight.epilogue)

    def activated(self, x: Tensor, activation: Activation) -> Tensor:
        return self._finished(x.clone(), None, Epilogue(activation))

    def times_sigmoid(self, x: Tensor, gates: Tensor) -> Tensor:
        out = x.clone()
        layers.gate(out.numpy(), gates.contiguous().numpy())
        return self._rounded(out)

    def route(self, logits: Tensor, router: Router, slots: Tensor | None) -> Routing:
        """Only the warm-up has padding here, and it is routed like any row."""
        experts = np.empty((len(logits), router.chosen), np.int32)
        weights = np.empty(experts.shape, np.float32)
        route(
            logits.numpy(),
            vector_or_none(router.correction),
            router.scoring == "sigmoid",
            router.normalised,
            float(router.scale),
            router.groups,
            router.kept_groups,
            experts,
            weights,
        )
        members = experts.argsort(None, kind="stable")  # the cells, in order of expert
        counts = np.bincount(experts.ravel(), minlength=logits.shape[1])
        return Routing(*map(torch.from_numpy, (experts, weights, members, counts)))

    def linear_by_expert(self, x: Tensor, weight: Matrix, routing: Routing) -> Tensor:
        members = routing.members.numpy()
        counts = routing.counts.numpy()
        rows = torch.from_numpy(x.numpy()[members // (len(members) // len(x))])
        product = self._product(rows, weight, counts)
        if weight.bias is not None:
            product += weight.bias.view(len(counts), -1).repeat_interleave(routing.counts, 0)
        if not weight.is_plain:
            product = self._finished(product, None, weight.epilogue)
        cells = np.empty(product.shape, np.float32)
        cells[members] = product.numpy()
        return torch.from_numpy(cells)

    def combine(
        self,
        cells: Tensor,
        routing: Routing,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        out = np.empty((len(routing.weights), cells.shape[1]), np.float32)
        more = rows_or_none(shared), rows_or_none(shared_gate)
        combine(cells.numpy(), routing.weights.numpy(), *more, out)
        return self._rounded(torch.from_numpy(out))

    def _product(self, x: Tensor, weight: Matrix, counts: Array) -> Tensor:
        """`counts` are each expert's rows of `x`, which lie in that order."""
        if weight.data.dim() == 2:
            return torch.nn.functional.linear(x, weight.data)
        x = x.contiguous()
        tiles = matmul.tiles_of(counts)
        out = np.empty((len(x), round_up(weight.outputs, quantised.LANES)), np.float32)
        if (coded := weight.quantised) is None:
            self._multiply(x.numpy(), weight.data.numpy(), tiles, out)
        else:
            is_fp8 = coded.scheme.input_scales is not None
            x, scales = quantised.quantised_inputs(x, coded) if is_fp8 else (x, x[:, :0])
            factors = x.numpy(), scales.contiguous().numpy(), *quantised.coded(coded)
            quantised.product(*factors, tiles, out, self._rules[is_fp8])
        return self._rounded(torch.from_numpy(np.ascontiguousarray(out[:, : weight.outputs])))

    def _multiply(self, x: Array, panels: Array, tiles: Array, out: Array) -> None:
        matmul.product(x, panels, tiles, out)

    def _finished(self, x: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
        """Apply the bias and the epilogue. Overwrites `x`."""
        activation = CODES.index(epilogue.activation)
        if (limit := epilogue.limit) is not None:
            gates, values = (x if bias is None else x.add_(bias)).chunk(2, 1)
            gates.clamp_(max=limit)
            values.clamp_(-limit, limit).add_(1)
            bias = None
            activation = CODES.index("swish")
        cap = float(epilogue.cap or 0)
        x = self._activate(x, vector_or_none(bias), activation, epilogue.gated, cap)
        return self._rounded(x if epilogue.scale is None else x * epilogue.scale)

    def _activate(self, x: Tensor, bias: Array, activation: int, gated: bool, cap: float) -> Tensor:
        products = np.empty((len(x), x.shape[1] // 2 if gated else 0), np.float32)
        layers.epilogue(x.numpy(), bias, activation, cap, products)
        return torch.from_numpy(products) if gated else x

    def _rounded(self, x: Tensor) -> Tensor:
        """To the activations' precision."""
        return x

    def norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if norm.residual_scale is not None:
            total = residual if update is None else self._rounded(residual + update)
            residual.copy_(self._rounded(total * norm.residual_scale))
            update = None
        return self._norm(residual, update, norm)

    def linear_after_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm, weight: Matrix
    ) -> tuple[Tensor, Tensor]:
        return residual, self.linear(self.norm(residual, update, norm), weight)

    def _norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        out = np.empty(residual.shape, np.float32)
        affine = norm.gain.numpy(), vector_or_none(norm.bias)
        layers.norm(residual.numpy(), rows_or_none(update), *affine, norm.eps, norm.centred, out)
        return torch.from_numpy(out)

    def rope_and_cache(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        norms: HeadNorms | None,
        cache: Cache,
        batch: Batch,
        store: bool = True,
    ) -> None:
        heads = cache.heads
        positions = batch.positions.numpy()
        gains = (norms.query.numpy(), norms.key.numpy()) if norms else (_NO_VECTOR, _NO_VECTOR)
        runs = [(0, heads.query, gains[0], rows_or_none(angles))]
        if store:
            runs.append((heads.query, heads.kv, gains[1], rows_or_none(angles)))
        if store and norms and norms.values:
            runs.append((heads.query + heads.kv, heads.kv, np.ones_like(gains[1]), _NO_ROWS))
        for run in runs:
            self._rope(qkv.numpy(), heads.width, *run, norms.eps if norms else 0.0, positions)
        if (rounded := self._rounded(qkv)) is not qkv:
            qkv.copy_(rounded)
        if store:
            places = batch.blocks.numpy()[batch.entries.numpy(), cache.column], positions
            layers.store(
                qkv.numpy(), heads.query, cache.keys.numpy(), cache.values.numpy(), *places
            )

    _rope: Callable[..., None] = staticmethod(layers.rope)

    def attend(self, qkv: Tensor, cache: Cache, batch: Batch, spec: AttentionSpec) -> Tensor:
        heads = cache.heads
        out = np.empty((len(qkv), heads.query * heads.width), np.float32)
        tiles = batch.tiles[heads]
        stored = cache.keys.numpy(), cache.values.numpy(), batch.blocks.numpy(), cache.column
        rule = spec.scale, float(heads.cap or 0), spec.window
        whole = tiles.whole.numpy()[: tiles.used.numpy()[0]]
        self._attend((qkv.numpy(), stored, whole, rule, vector_or_none(spec.sinks)), out)
        return self._rounded(torch.from_numpy(out))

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
        self.rope_and_cache(qkv, angles, norms, cache, batch, store)
        return self.attend(qkv, cache, batch, spec)

    def _attend(self, job: attention.Job, out: Array) -> None:
        attention.attend(*job, out, self._threads)

    def delta_net(self, x: Tensor, weights: DeltaWeights, states: States, batch: Batch) -> Tensor:
        heads = states.heads
        assert batch.walks is not None
        _, *walks = (each.numpy() for each in batch.walks)
        shape = heads.key, heads.group, heads.key_width, heads.value_width
        job = delta.Job(shape, states.pieces.numpy(), states.first, heads.matrix, *walks)
        mixed = torch.zeros(len(x), heads.channels, dtype=self.dtype)
        delta.convolve(x.numpy(), weights.conv.numpy(), job, mixed.numpy())
        mixed = self._finished(mixed, None, Epilogue("silu"))
        z, b, a = x[:, heads.channels :].tensor_split([-2 * heads.value, -heads.value], 1)
        rates = weights.a_log.numpy(), weights.dt_bias.numpy()
        out = torch.zeros(len(x) * heads.value, heads.value_width, dtype=self.dtype)
        gates = delta.gates(b.contiguous().numpy(), a.contiguous().numpy(), *rates)
        delta.walk(mixed.numpy(), gates, job, self._threads, out.view(len(x), -1).numpy())
        normed = self._norm(self._rounded(out), None, Norm(weights.gain, weights.eps))
        both = torch.cat([z, normed.view(len(x), -1)], 1)
        return self._finished(both, None, Epilogue("silu", gated=True))

    def exchange_tokens(self, history: History[Tensor], batch: Batch) -> Tensor:
        out = torch.empty_like(batch.tokens)
        tensors = history.tokens, history.last_draw, batch.tokens, batch.slots, batch.positions, out
        exchange_tokens(*(tensor.numpy() for tensor in tensors))
        return out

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
        read(
            logits.float().contiguous().numpy(),
            Settings(*(tensor.numpy() for tensor in settings)),
            History(*(tensor.numpy() for tensor in history)),
            Rows(*(tensor.numpy() for tensor in rows)),
            Readings(*(tensor.numpy() for tensor in out)),
            drawable,
        )
