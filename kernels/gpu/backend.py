"""`Ops` on a CUDA GPU. Weights, activations and the cache share one type."""

from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial

import numpy as np
import torch
import triton
from torch import Tensor

from ..batch import Batch
from ..constants import BLOCK
from ..slots import History, Readings, Rows, Settings
from ..tensors import Cache, HeadNorms, Heads, Matrix, round_up
from . import attention, check, layers, matmul, sampling
from .history import exchange_tokens
from .launch import aligned_copy, new_rows
from .timing import Stopwatch

_COMPILERS = 8


class GpuOps:
    def __init__(
        self, device: torch.device, dtype: torch.dtype, heads: Heads, deterministic: bool
    ) -> None:
        self.device = device
        self._dtype = dtype
        self._heads = heads
        self._deterministic = deterministic
        # Until the check has admitted better ones, the kernels are those that define the bits.
        self._attention = attention.reference(heads, dtype)
        product = matmul.reference(dtype) if deterministic else matmul.torch_product
        self._fallbacks: dict[bool, matmul.Product] = {
            False: product,
            True: matmul.ThenGate(product),
        }
        self._products: dict[tuple[int, Hashable], matmul.Product] = {}  # by rows and kind
        self.tiling = self._attention.tiling

    @property
    def arithmetic(self) -> str:
        major, minor = torch.cuda.get_device_capability(self.device)
        return (
            f"{'tensor cores' if self._deterministic else 'unchecked'}, sm_{major}{minor}, "
            f"torch {torch.__version__}, CUDA {torch.version.cuda}, Triton {triton.__version__}"
        )

    @property
    def cache_bytes(self) -> int:
        return 2 * self._heads.kv * round_up(self._heads.width, 16) * self._dtype.itemsize

    def activate(self) -> None:
        torch.cuda.set_device(self.device)

    def choose_kernels(
        self, uses: Sequence[tuple[Sequence[Matrix], Sequence[int]]], done: Callable[[], None]
    ) -> None:
        choices = attention.candidates(self._heads, self._dtype)
        if self._deterministic:
            like = self.zeros((1,), self._dtype)
            self._attention = check.admitted_attention(self._attention, choices, like)
            with ThreadPoolExecutor(_COMPILERS, initializer=self.activate) as pool:
                for matrices, sizes in uses:
                    self._compile_products(matrices[0], sizes, pool)
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                stopwatch = Stopwatch()
                for matrices, sizes in uses:
                    self._choose_products(matrices, sizes, stopwatch)
                    done()
            stream.synchronize()
        else:
            self._attention = choices[0]
        self.tiling = self._attention.tiling

    def _compile_products(self, like: Matrix, sizes: Sequence[int], pool: Executor) -> None:
        """Run each tile once, so that they compile side by side. The check meets any failure."""
        x, offered = self.new_rows(16, like.inputs), partial(matmul.candidates, self._dtype)
        tiles = {
            p for size in sizes for p in offered(size, like.gated) if isinstance(p, matmul.Tile)
        }
        self.linear(x, like)  # Triton sets a kernel up on its first use, which is not thread-safe
        for tile in tiles:
            pool.submit(tile, x, like.data)

    def _choose_products(
        self, matrices: Sequence[Matrix], sizes: Sequence[int], stopwatch: Stopwatch
    ) -> None:
        like, weights = matrices[0], [matrix.data for matrix in matrices]
        reference = self._fallbacks[like.gated]
        candidates = partial(matmul.candidates, self._dtype, gated=like.gated)
        for x, admitted in check.admitted_products(like.data, sizes, reference, candidates):
            self._products[len(x), like.kind] = stopwatch.fastest(admitted, x, weights)

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.device)

    def new_rows(self, rows: int, width: int) -> Tensor:
        return new_rows(self.zeros((1,), self._dtype), rows, width).zero_()

    def upload(self, source: Tensor, target: Tensor) -> None:
        # torch would wake all its threads for this copy. It keeps `pinned` until the transfer runs.
        pinned = torch.empty_like(source, pin_memory=True)
        np.copyto(pinned.numpy(), source.numpy())
        target.copy_(pinned, non_blocking=True)

    def pack(self, weight: Tensor, gated: bool = False) -> Matrix:
        weight = weight.to(self.device)
        if gated:  # side by side, a gate and its value fall in one tile
            weight = torch.stack(weight.chunk(2), dim=1).flatten(0, 1)
        outputs, inputs = weight.shape
        return Matrix(aligned_copy(weight) if inputs % 16 else weight, outputs, inputs, gated)

    def pack_vector(self, weight: Tensor) -> Tensor:
        return weight.to(self.device)

    def new_cache(self, layers: int, blocks: int) -> Cache:
        width = self._heads.width
        shape = 2, layers, blocks * self._heads.kv * BLOCK, round_up(width, 16)
        return Cache(*self.zeros(shape, self._dtype)[..., :width])

    def copy_block(self, cache: Cache, source: int, target: int) -> None:
        layers.copy_block(cache, source, target, self._heads)

    def embed(self, table: Matrix, tokens: Tensor) -> Tensor:
        return layers.embed(table.data, tokens)

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor:
        return layers.embed(x, rows)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        product = self._products.get((x.shape[0], weight.kind)) or self._fallbacks[weight.gated]
        return product(x, weight.data)

    def norm(self, residual: Tensor, update: Tensor | None, weight: Tensor, eps: float) -> Tensor:
        return layers.norm(residual, update, weight, eps)

    def rope_and_cache(
        self, qkv: Tensor, angles: Tensor, norms: HeadNorms | None, cache: Cache, batch: Batch
    ) -> None:
        layers.rope_and_cache(qkv, angles, norms, cache, batch, self._heads)

    def attend(self, qkv: Tensor, cache: Cache, batch: Batch) -> Tensor:
        return self._attention(qkv, cache, batch)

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
        sampling.read(logits, settings, history, rows, out, drawable, plain)
