"""Gemma 4's sparse feed-forward: an MLP and a mixture of experts side by side.

The MLP, the router and the experts each norm the residual in their own way.
"""

import math
from dataclasses import dataclass

from torch import Tensor

from ....kernels.ops import Matrix, Norm, Ops
from ..loader import Loader
from ..shard import Share
from .experts import Experts, ExpertsSpec
from .mlp import Mlp, MlpSpec


@dataclass(frozen=True)
class MlpWithExperts:
    ops: Ops
    mlp: Mlp
    after_mlp: Norm
    before_router: Norm
    before_experts: Norm
    experts: Experts
    after_experts: Norm

    @property
    def matrices(self) -> list[Matrix]:
        return [*self.mlp.matrices, *self.experts.matrices]

    def forward(
        self,
        residual: Tensor,
        update: Tensor,
        norm: Norm,
        slots: Tensor | None,
        routed: list[Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        """Like `Mlp.forward`. Only the MLP uses `norm`."""
        ops = self.ops
        residual, dense = self.mlp.forward(residual, update, norm, slots, routed)
        dense = ops.norm(dense, None, self.after_mlp)
        routing = self.experts.route(ops.norm(residual, None, self.before_router), slots, routed)
        sparse = self.experts.run(ops.norm(residual, None, self.before_experts), routing)
        return residual, ops.as_rows(dense + ops.norm(sparse, None, self.after_experts))


@dataclass(frozen=True)
class MlpWithExpertsSpec:
    mlp: MlpSpec
    experts: ExpertsSpec

    def describe(self) -> dict[str, object]:
        """For the fingerprint, so the keys are fixed."""
        return {
            "kind": "mlp with experts",
            "mlp": self.mlp.describe(),
            "experts": self.experts.describe(),
        }

    def load(self, loader: Loader, at: str) -> MlpWithExperts:
        width = loader.width
        gain = loader.floats(f"{at}.router.scale", Share.whole(width), 1 / math.sqrt(width))
        return MlpWithExperts(
            ops=loader.table.ops,
            mlp=self.mlp.load(loader, at),
            after_mlp=loader.norm(f"{at}.post_feedforward_layernorm_1", width),
            before_router=Norm(gain, loader.norms.eps),
            before_experts=loader.norm(f"{at}.pre_feedforward_layernorm_2", width),
            experts=self.experts.load(loader, at),
            after_experts=loader.norm(f"{at}.post_feedforward_layernorm_2", width),
        )
