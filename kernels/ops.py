"""The kernels' one entry point: an `Ops` for a device, and the types that it takes.

Every operation gives a row the same bits whatever other rows come with it.

This folder has no `__init__.py`, on purpose. transformers imports Hugging Face's package
`kernels`, and from the repository root a regular package of that name would shadow it.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from .arithmetics import NUMERICS_VERSIONS, PORTABLE, TENSOR_CORES, Arithmetic
from .batch import NO_SLOT, PENDING, SCRATCH_BLOCK, Batch, BatchFormat, Ints, Packed, Spans, Tiling
from .capture import capture_graph
from .constants import BLOCK
from .cpu.threads import start_threads
from .errors import StartupError
from .folders import cache_folder
from .platforms import gpu_libraries, host_libraries
from .quantised import E4M3_LARGEST, STRETCH, Codes, InputScales, Quantised, Scheme, Weight, joined
from .routing import NO_EXPERT, Router, Routing
from .slots import (
    BAD_LOGITS,
    ENDS,
    NO_TOKEN,
    NOTHING_ALLOWED,
    PROMPT_TOO,
    History,
    Readings,
    Rows,
    Settings,
)
from .tensors import (
    ACTIVATIONS,
    NO_WINDOW,
    PLAIN,
    Activation,
    AttentionSpec,
    Cache,
    Epilogue,
    HeadNorms,
    Heads,
    Matrix,
    Mode,
    Norm,
    Wanted,
)

__all__ = [
    "ACTIVATIONS",
    "BAD_LOGITS",
    "BLOCK",
    "E4M3_LARGEST",
    "ENDS",
    "NOTHING_ALLOWED",
    "NO_EXPERT",
    "NO_SLOT",
    "NO_TOKEN",
    "NO_WINDOW",
    "NUMERICS_VERSIONS",
    "PENDING",
    "PLAIN",
    "PORTABLE",
    "PROMPT_TOO",
    "SCRATCH_BLOCK",
    "STRETCH",
    "TENSOR_CORES",
    "Activation",
    "Arithmetic",
    "AttentionSpec",
    "Batch",
    "BatchFormat",
    "Cache",
    "Codes",
    "Epilogue",
    "HeadNorms",
    "Heads",
    "History",
    "InputScales",
    "Ints",
    "Matrix",
    "Mode",
    "Norm",
    "Ops",
    "Packed",
    "Quantised",
    "Readings",
    "Router",
    "Routing",
    "Rows",
    "Scheme",
    "Settings",
    "Spans",
    "StartupError",
    "Tiling",
    "Wanted",
    "Weight",
    "cache_folder",
    "capture_graph",
    "gpu_libraries",
    "host_libraries",
    "joined",
    "open_ops",
]


class Ops(Protocol):
    """Activations are [rows, width]. In fp32 they follow the portable arithmetic."""

    device: torch.device
    dtype: torch.dtype  # of activations and the cache
    tiling: Tiling

    @property
    def arithmetic(self) -> Arithmetic: ...

    @property
    def cache_bytes(self) -> int:
        """What one token takes in one layer's cache."""

    def activate(self) -> None:
        """Direct the calling thread's kernels to this backend's device or cores."""

    def choose_kernels(
        self,
        uses: Sequence[tuple[Sequence[Matrix], Sequence[int]]],
        done: Callable[[], None],
        chosen: int = 1,
    ) -> None:
        """The start-up check. Each use is weights of one kind, and the row counts they meet.

        Among experts, a row goes to `chosen`.
        """

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    def new_rows(self, rows: int, width: int) -> Tensor:
        """Room for activations."""

    def as_rows(self, x: Tensor) -> Tensor:
        """Another library's [rows, width] as activations. It is copied only if it must be."""

    def upload(self, source: Tensor, target: Tensor) -> None:
        """Copy from the host without waiting for earlier kernels."""

    def pack(
        self,
        weight: Weight | Sequence[Weight],
        bias: Tensor | None = None,
        epilogue: Epilogue = PLAIN,
        experts: int | None = None,
    ) -> Matrix:
        """The outputs of a sequence's parts follow one another, and so do those of `experts`."""

    def pack_vector(self, weight: Tensor) -> Tensor: ...

    def new_cache(self, layers: int, blocks: int) -> Cache: ...

    def copy_block(self, cache: Cache, source: int, target: int) -> None:
        """In every layer."""

    def embed(self, table: Matrix, tokens: Tensor, scale: float = 1.0) -> Tensor: ...

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor: ...

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """x · weightᵀ, with one fp32 accumulator for each output, walked along the inputs.

        The outputs are rounded to the activations' type, and only then biased and finished.
        """

    def activated(self, x: Tensor, activation: Activation) -> Tensor: ...

    def route(self, logits: Tensor, router: Router, slots: Tensor | None) -> Routing:
        """A row whose slot is NO_SLOT may be given no expert."""

    def linear_by_expert(self, x: Tensor, weight: Matrix, routing: Routing) -> Tensor:
        """Each cell's `linear` with its expert. `x` has a row for each token, or for each cell."""

    def combine(
        self,
        cells: Tensor,
        routing: Routing,
        shared: Tensor | None = None,
        shared_gate: Tensor | None = None,
    ) -> Tensor:
        """Each row's weighted cells, and then `shared`, times the sigmoid of any gate [rows, 1]."""

    def norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        """Add `update` to `residual` in place, and return the sum, normed."""

    def rope_and_cache(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        norms: HeadNorms | None,
        cache: Cache,
        batch: Batch,
    ) -> None:
        """Rotate the queries in place, and store the rotated keys and the values.

        `angles` is fp32 [positions, head width]: cosines, then sines. None rotates nothing.
        """

    def attend(self, qkv: Tensor, cache: Cache, batch: Batch, spec: AttentionSpec) -> Tensor:
        """Causal attention. Padding rows of the result hold anything."""

    def exchange_tokens(self, history: History[Tensor], batch: Batch) -> Tensor:
        """The batch's tokens with PENDING ones filled in. Also writes them to the history."""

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
        """Commit settled tokens, then draw or score each row, with the same bits on any device.

        Only ids below `drawable` can be drawn. `plain` promises that no row is staged, marked,
        biased or masked, which saves time and changes no bit.
        """


def open_ops(
    device: torch.device,
    dtype: torch.dtype,
    heads: Heads,
    mode: Wanted = "deterministic",
    threads: int | None = None,
    on_disk: bool = False,
) -> Ops:
    """`dtype` is the weights'. On the CPU, `on_disk` keeps them in a file."""
    if mode in TENSOR_CORES and dtype == torch.float32:
        raise StartupError(f"the {mode} arithmetic needs --dtype bfloat16 or float16")
    # Each backend is imported on demand: Numba and Triton are slow to load, and one may be absent.
    if device.type == "cuda":
        from .gpu.backend import GpuOps

        return GpuOps(device, dtype, heads, mode)
    count = start_threads(threads)
    if mode in TENSOR_CORES:
        from .cpu.tensor_cores.backend import TensorCoreOps

        return TensorCoreOps(mode, dtype, heads, count, on_disk)
    from .cpu.backend import CpuOps

    return CpuOps(heads, mode != "unchecked", count, on_disk)
