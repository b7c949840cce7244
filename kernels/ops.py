"""The kernels' one entry point: an `Ops` for a device, and the types that it takes.

Every operation gives a row the same bits whatever other rows come with it.

This folder has no `__init__.py`, on purpose. transformers imports Hugging Face's package
`kernels`, and from the repository root a regular package of that name would shadow it.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor

from .adapters import NO_ADAPTER, RANKS, LowRank, RowTiles
from .arithmetics import NUMERICS_VERSIONS, PORTABLE, TENSOR_CORES, Arithmetic
from .batch import (
    NO_SLOT,
    PENDING,
    SCRATCH_BLOCK,
    Batch,
    BatchFormat,
    Mix,
    Packed,
    Spans,
    StateSpans,
)
from .cache import Cache, CacheSpec, Group, KvSpec, Layout, States
from .constants import BLOCK
from .cpu.threads import start_threads
from .delta import DeltaHeads, DeltaWeights
from .errors import StartupError
from .gpu.capture import capture_graph
from .platforms import cache_folder, gpu_libraries, host_libraries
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
    Epilogue,
    HeadNorms,
    Heads,
    Matrix,
    Mode,
    Norm,
    Wanted,
)
from .tiles import Ints, Tiling

__all__ = [
    "ACTIVATIONS",
    "BAD_LOGITS",
    "BLOCK",
    "E4M3_LARGEST",
    "ENDS",
    "NOTHING_ALLOWED",
    "NO_ADAPTER",
    "NO_EXPERT",
    "NO_SLOT",
    "NO_TOKEN",
    "NO_WINDOW",
    "NUMERICS_VERSIONS",
    "PENDING",
    "PLAIN",
    "PORTABLE",
    "PROMPT_TOO",
    "RANKS",
    "SCRATCH_BLOCK",
    "STRETCH",
    "TENSOR_CORES",
    "Activation",
    "Arithmetic",
    "AttentionSpec",
    "Batch",
    "BatchFormat",
    "Cache",
    "CacheSpec",
    "Codes",
    "DeltaHeads",
    "DeltaWeights",
    "Epilogue",
    "Group",
    "HeadNorms",
    "Heads",
    "History",
    "InputScales",
    "Ints",
    "KvSpec",
    "Layout",
    "LowRank",
    "Matrix",
    "Mix",
    "Mode",
    "Norm",
    "Ops",
    "Packed",
    "Quantised",
    "Readings",
    "Router",
    "Routing",
    "RowTiles",
    "Rows",
    "Scheme",
    "Settings",
    "Spans",
    "StartupError",
    "StateSpans",
    "States",
    "Tiling",
    "Wanted",
    "Weight",
    "cache_folder",
    "capture_graph",
    "gpu_libraries",
    "host_libraries",
    "joined",
    "open_ops",
    "uploaded",
]


class Ops(Protocol):
    """Activations are [rows, width]. In fp32 they follow the portable arithmetic."""

    device: torch.device
    dtype: torch.dtype  # of activations and the cache

    @property
    def arithmetic(self) -> Arithmetic: ...

    def activate(self) -> None:
        """Direct the calling thread's kernels to this backend's device or cores."""

    def choose_attention(self, specs: Sequence[CacheSpec]) -> None:
        """The start-up check of attention. It may change `tiling`."""

    def choose_kernels(
        self,
        uses: Sequence[tuple[Sequence[Matrix], Sequence[int]]],
        done: Callable[[], None],
        chosen: int = 1,
    ) -> None:
        """That of products. Each use is weights of one kind, and the row counts they meet.

        Among experts, a row goes to `chosen`.
        """

    def choose_fusions(self, pairs: Sequence[tuple[Norm, Matrix]]) -> None:
        """That of `linear_after_norm`, for the norms and weights that it will be given."""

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

    def tiling(self, heads: Heads) -> Tiling: ...

    def lay_out(self, specs: Sequence[CacheSpec]) -> Layout: ...

    def caches(self, layout: Layout, arena: Tensor) -> list[Cache | States]:
        """Each layer's view of `arena`, which is uint8 [blocks, `layout.block_bytes`]."""

    def copy_blocks(self, arena: Tensor, sources: Tensor, targets: Tensor) -> None:
        """Both are int32, on the device. A block that is in both must be its own source."""

    def clear_blocks(self, arena: Tensor, blocks: Tensor) -> None:
        """`blocks` are int32, on the device."""

    def embed(self, table: Matrix, tokens: Tensor, scale: float = 1.0) -> Tensor: ...

    def take_rows(self, x: Tensor, rows: Tensor) -> Tensor: ...

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        """x · weightᵀ, with one fp32 accumulator for each output, walked along the inputs.

        The outputs are rounded to the activations' type. Only then do they gain their row's
        adapter, if the matrix has any, and are biased and finished.
        """

    def activated(self, x: Tensor, activation: Activation) -> Tensor: ...

    def times_sigmoid(self, x: Tensor, gates: Tensor) -> Tensor:
        """`gates` may be some columns of other activations."""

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

    def linear_after_norm(
        self, residual: Tensor, update: Tensor | None, norm: Norm, weight: Matrix
    ) -> tuple[Tensor, Tensor]:
        """The residual, which may have moved, and `linear` of `norm`. It may be one kernel."""

    def rope_and_cache(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        norms: HeadNorms | None,
        cache: Cache,
        batch: Batch,
        store: bool = True,
    ) -> None:
        """Rotate the queries in place, and store the rotated keys and the values.

        Columns after the values are ignored, as are all after the queries without `store`.
        `angles` is fp32 [positions, head width]: cosines, then sines. None rotates nothing.
        """

    def attend(self, qkv: Tensor, cache: Cache, batch: Batch, spec: AttentionSpec) -> Tensor:
        """Causal attention. Padding rows of the result hold anything."""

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
        """`rope_and_cache` and then `attend`, perhaps as one kernel. It may change the queries."""

    def delta_net(self, x: Tensor, weights: DeltaWeights, states: States, batch: Batch) -> Tensor:
        """From its input product to the normed and gated heads. Padding rows hold anything."""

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


def uploaded(ops: Ops, values: Ints) -> Tensor:
    """In new memory on the device, without waiting for earlier kernels."""
    source = torch.from_numpy(values)
    target = torch.empty_like(source, device=ops.device)
    ops.upload(source, target)
    return target


def open_ops(
    device: torch.device,
    dtype: torch.dtype,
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

        return GpuOps(device, dtype, mode)
    count = start_threads(threads)
    if mode in TENSOR_CORES:
        from .cpu.tensor_cores.backend import TensorCoreOps

        return TensorCoreOps(mode, dtype, count, on_disk)
    from .cpu.backend import CpuOps

    return CpuOps(mode != "unchecked", count, on_disk)
