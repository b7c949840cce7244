"""The dense feed-forward. Ranks share the output columns of both of its products."""

from dataclasses import dataclass

from torch import Tensor

from ....kernels.ops import Activation, Epilogue, Matrix, Norm, Ops
from ..loader import Loader
from ..shard import Shard


@dataclass(frozen=True)
class Mlp:
    ops: Ops
    shard: Shard
    width: int  # of the residual
    up: Matrix  # with any gate, and the activation as its epilogue
    down: Matrix

    @property
    def matrices(self) -> list[Matrix]:
        return [self.up, self.down]

    def forward(
        self,
        residual: Tensor,
        update: Tensor,
        norm: Norm,
        slots: Tensor | None,
        routed: list[Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        """The residual with its update, and the next update, which reads that sum, normed."""
        residual, inner = self.ops.linear_after_norm(residual, update, norm, self.up)
        return residual, self.shard.join(self.ops, self._down(inner), self.width)

    def own_columns(self, x: Tensor) -> Tensor:
        """This rank's share of the update, from the normed residual."""
        return self._down(self.ops.linear(x, self.up))

    def _down(self, inner: Tensor) -> Tensor:
        return self.ops.linear(self.shard.join(self.ops, inner, self.down.inputs), self.down)


@dataclass(frozen=True)
class MlpNames:
    up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")  # or fused
    down: str = "mlp.down_proj"


@dataclass(frozen=True)
class MlpSpec:
    width: int
    activation: Activation
    gated: bool = True
    bias: bool = False
    names: MlpNames = MlpNames()

    def describe(self) -> dict[str, object]:
        """For the fingerprint, so the keys are fixed."""
        return {
            "kind": "mlp",
            "width": self.width,
            "activation": self.activation,
            "gated": self.gated,
            "bias": self.bias,
            "names": {"up": self.names.up, "down": self.names.down},
        }

    def load(self, loader: Loader, at: str) -> Mlp:
        shard = loader.shard
        modules = [f"{at}.{name}" for name in self.names.up]
        inner = [shard.columns(self.width)] * (2 if self.gated else 1)
        epilogue = Epilogue(self.activation, self.gated)
        up = loader.product(modules, loader.width, inner, self.bias, epilogue)
        outer = [shard.columns(loader.width)]
        down = loader.product([f"{at}.{self.names.down}"], self.width, outer, self.bias)
        return Mlp(loader.table.ops, shard, loader.width, up, down)
