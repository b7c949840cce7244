"""`Ops` on the CPU with a GPU's bits. Activations and the cache hold 16-bit values in fp32."""

import math

import numpy as np
import torch
from torch import Tensor

from ...arithmetics import TENSOR_CORES, Arithmetic, grid_powers
from ...batch import Batch
from ...tensors import Activation, AttentionSpec, Cache, Epilogue, HeadNorms, Heads, Matrix, Norm
from ..backend import CpuOps, rows_or_none, vector_or_none
from ..formulas import CODES
from ..matmul import PANEL
from . import attention, layers, matmul
from .definition import Rule


class TensorCoreOps(CpuOps):
    """Weights, the cache's layout and the sampler are those of the portable backend."""

    def __init__(
        self, name: str, dtype: torch.dtype, heads: Heads, threads: int, on_disk: bool = False
    ) -> None:
        super().__init__(heads, True, threads, on_disk)
        cores = TENSOR_CORES[name]
        subnormal = int(math.log2(torch.finfo(dtype).smallest_normal))
        self._name = name
        self._narrow = dtype
        self._rule = np.array(Rule(cores.group, cores.term_bits, cores.lowest_top, subnormal))
        self._powers = grid_powers(dtype).float().numpy()

    @property
    def arithmetic(self) -> Arithmetic:
        return Arithmetic(self._name)

    def embed(self, table: Matrix, tokens: Tensor, scale: float = 1.0) -> Tensor:
        return self._rounded(super().embed(table, tokens, scale))

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        panels = weight.data.numpy()
        out = torch.empty(len(x), len(panels) * PANEL, dtype=self.dtype)
        matmul.product(x.contiguous().numpy(), panels, out.numpy(), self._rule)
        out = self._rounded(out[:, : weight.outputs])
        return out if weight.is_plain else self._with_epilogue(out, weight.bias, weight.epilogue)

    def activated(self, x: Tensor, activation: Activation) -> Tensor:
        return self._with_epilogue(x.clone(), None, Epilogue(activation))

    def norm(self, residual: Tensor, update: Tensor | None, norm: Norm) -> Tensor:
        if update is not None:
            residual.copy_(self._rounded(residual + update))
        out = residual.clone()
        layers.norm(
            out.numpy(), norm.gain.numpy(), vector_or_none(norm.bias), norm.eps, norm.centred
        )
        return self._rounded(out)

    def rope_and_cache(
        self,
        qkv: Tensor,
        angles: Tensor | None,
        norms: HeadNorms | None,
        cache: Cache,
        batch: Batch,
    ) -> None:
        layers.rope(
            qkv.view(len(qkv), -1, self._heads.width).numpy(),
            self._heads.query,
            rows_or_none(angles),
            vector_or_none(norms.query if norms else None),
            vector_or_none(norms.key if norms else None),
            norms.eps if norms else 0.0,
            batch.positions.numpy(),
        )
        super().rope_and_cache(qkv.copy_(self._rounded(qkv)), None, None, cache, batch)

    def attend(self, qkv: Tensor, cache: Cache, batch: Batch, spec: AttentionSpec) -> Tensor:
        out = torch.empty(len(qkv), self._heads.query * self._heads.width, dtype=self.dtype)
        attention.attend(
            *self._attention_arguments(qkv, cache, batch, spec),
            *(self._powers, self._rule, self._threads, out.numpy()),
        )
        return self._rounded(out)

    def _with_epilogue(self, x: Tensor, bias: Tensor | None, epilogue: Epilogue) -> Tensor:
        """Overwrites `x`."""
        activation = CODES.index(epilogue.activation)
        cap = float(epilogue.cap or 0)
        layers.epilogue(x.numpy(), vector_or_none(bias), activation, epilogue.gated, cap)
        return self._rounded(x[:, : x.shape[1] // 2] if epilogue.gated else x)

    def _rounded(self, x: Tensor) -> Tensor:
        """To the nearest 16-bit value, ties to even."""
        return x.to(self._narrow, memory_format=torch.contiguous_format).float()
