"""`Ops` on the CPU. Weights keep their stored type; activations and the cache are fp32."""

import math
import mmap
from collections.abc import Callable, Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from ..arithmetics import PORTABLE, Arithmetic
from ..batch import Batch, Tiling
from ..constants import BLOCK
from ..platforms import host_libraries
from ..slots import History, Readings, Rows, Settings
from ..tensors import (
    PLAIN,
    Activation,
    AttentionSpec,
    Cache,
    Epilogue,
    HeadNorms,
    Heads,
    Matrix,
    Norm,
    round_up,
)
from . import attention, layers, matmul
from .formulas import CODES
from .jit import Array
from .sampling.history import exchange_tokens
from .sampling.read import read
from .weight_file import WeightFile

_TILE_ROWS = 48  # (token, head) pairs in an attention tile
_NO_ROWS = np.empty((0, 0), np.float32)
_NO_VECTOR = np.empty(0, np.float32)


def rows_or_none(tensor: Tensor | None) -> Array:
    """Kernels take an empty array for an argument that is absent."""
    return _NO_ROWS if tensor is None else tensor.numpy()


def vector_or_none(tensor: Tensor | None) -> Array:
    return _NO_VECTOR if tensor is None else tensor.numpy()


def _with_epilogue(x: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
    """Overwrites `x`."""
    gated = np.empty((len(x), x.shape[1] // 2 if epilogue.gated else 0), np.float32)
    activation = CODES.index(epilogue.activation)
    cap = float(epilogue.cap or 0)
    layers.epilogue(x.numpy(), vector_or_none(bias), activation, cap, gated)
    return torch.from_numpy(gated) if epilogue.gated else x


class CpuOps:
    def __init__(
        self, heads: Heads, deterministic: bool, threads: int, on_disk: bool = False
    ) -> None:
        self.device = torch.device("cpu")
        self.dtype = torch.float32
        self.tiling = Tiling(whole_tokens=max(1, _TILE_ROWS // heads.group))
        self._heads = heads
        self._value_width = round_up(heads.width, matmul.PANEL)
        self._deterministic = deterministic
        self._threads = threads
        self._file = WeightFile() if on_disk else None
        self.activate()

    @property
    def arithmetic(self) -> Arithmetic:
        return PORTABLE if self._deterministic else Arithmetic("unchecked", host_libraries())

    @property
    def cache_bytes(self) -> int:
        return 4 * self._heads.kv * (self._heads.width + self._value_width)

    def activate(self) -> None:
        numba.set_num_threads(self._threads)
        if not self._deterministic:
            torch.set_num_threads(self._threads)

    def choose_kernels(
        self, uses: Sequence[tuple[Sequence[Matrix], Sequence[int]]], done: Callable[[], None]
    ) -> None:
        """There is no choice to check: the source fixes the order of every sum."""

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # Fresh pages read as zero, and take no memory until they are written.
        pages = mmap.mmap(-1, math.prod(shape) * dtype.itemsize, flags=mmap.MAP_PRIVATE)
        return torch.frombuffer(pages, dtype=dtype).view(shape)

    def new_rows(self, rows: int, width: int) -> Tensor:
        return self.zeros((rows, width), torch.float32)

    def as_rows(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).contiguous()

    def upload(self, source: Tensor, target: Tensor) -> None:
        np.copyto(target.numpy(), source.numpy())

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, epilogue: Epilogue = PLAIN
    ) -> Matrix:
        outputs, inputs = weight.shape
        data = matmul.pack(weight) if self._deterministic else self.pack_vector(weight)
        data = data if self._file is None else self._file.moved(data)
        bias = None if bias is None else self.pack_vector(bias)
        return Matrix(data, outputs, inputs, bias, epilogue)

    def pack_vector(self, weight: Tensor) -> Tensor:
        return weight.to(torch.float32, copy=True, memory_format=torch.contiguous_format)

    def new_cache(self, layers: int, blocks: int) -> Cache:
        # Keys are transposed, so that a vector's lanes are keys; a value's lanes are its width.
        heads = layers, blocks, self._heads.kv
        keys = self.zeros((*heads, self._heads.width, BLOCK), torch.float32)
        return Cache(keys, self.zeros((*heads, BLOCK, self._value_width), torch.float32))

    def copy_block(self, cache: Cache, source: int, target: int) -> None:
        for layer in *cache.keys.numpy(), *cache.values.numpy():
            layer[target] = layer[source]

    def embed(self, table: Matrix, tokens: Tensor, scale: float = 1.0) -> Tensor:
        if not self._deterministic:
            return table.data[tokens] * scale
        out = np.empty((len(tokens), table.inputs), np.float32)
        matmul.gather(table.data.numpy(), tokens.numpy(), out)
        return torch.from_numpy(out * np.float32(scale))

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return torch.from_numpy(x.numpy()[rows.numpy()])

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        product = self._product(x, weight)
        return product if weight.is_plain else _with_epilogue(product, weight.bias, weight.epilogue)

    def activated(self, x: Tensor, activation: Activation) -> Tensor:
        return _with_epilogue(x.clone(), None, Epilogue(activation))

    def _product(self, x: Tensor, weight: Matrix) -> Tensor:
        if not self._deterministic:
            return torch.nn.functional.linear(x, weight.data)
        panels = weight.data.numpy()
        out = np.empty((x.shape[0], len(panels) * matmul.PANEL), np.float32)
        matmul.product(np.ascontiguousarray(x.numpy()), panels, out)
        return torch.from_numpy(np.ascontiguousarray(out[:, : weight.outputs]))

    def norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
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
    ) -> None:
        layers.rope_and_cache(
            qkv.numpy(),
            rows_or_none(angles),
            norms.query.numpy() if norms else _NO_VECTOR,
            norms.key.numpy() if norms else _NO_VECTOR,
            norms.eps if norms else 0.0,
            cache.keys.numpy(),
            cache.values.numpy(),
            batch.positions.numpy(),
            batch.cells.numpy(),
        )

    def attend(self, qkv: Tensor, cache: Cache, batch: Batch, spec: AttentionSpec) -> Tensor:
        out = np.empty((qkv.shape[0], self._heads.query * self._heads.width), np.float32)
        attention.attend(*self._attention_arguments(qkv, cache, batch, spec), self._threads, out)
        return torch.from_numpy(out)

    def _attention_arguments(
        self, qkv: Tensor, cache: Cache, batch: Batch, spec: AttentionSpec
    ) -> tuple[Array, Array, Array, Array, Array, float, float, int]:
        tiles = batch.whole.numpy()[: batch.used.numpy()[0]]
        stored = cache.keys.numpy(), cache.values.numpy(), batch.blocks.numpy()
        return qkv.numpy(), *stored, tiles, spec.scale, float(self._heads.cap or 0), spec.window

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
