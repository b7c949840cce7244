"""A mixture of experts, the sparse feed-forward: a router sends each row to a few of many MLPs.

No expert has a capacity, so no row is dropped, and a row's result reads that row alone. Every rank
runs the whole router, and holds some output columns of every expert.
"""

from dataclasses import dataclass, replace

from torch import Tensor

from ....kernels.ops import Activation, Epilogue, Matrix, Norm, Ops, Router, Routing
from ..loader import ExpertNames, Loader
from ..shard import Shard, Share
from .mlp import Mlp, MlpSpec


@dataclass(frozen=True)
class Experts:
    ops: Ops
    shard: Shard
    width: int  # of the residual
    scorer: Matrix  # gives the router's logits
    router: Router
    up: Matrix  # each expert's gates and values, with the activation as the epilogue
    down: Matrix
    shared: Mlp | None  # an expert that every row goes to
    shared_gate: Matrix | None
    scales: Tensor | None  # fp32 [experts]: multiplies each one's weight, once it is chosen

    @property
    def matrices(self) -> list[Matrix]:
        shared = self.shared.matrices if self.shared else []
        gate = [self.shared_gate] if self.shared_gate else []
        return [self.scorer, self.up, self.down, *shared, *gate]

    def forward(
        self,
        residual: Tensor,
        update: Tensor,
        norm: Norm,
        slots: Tensor | None,
        routed: list[Tensor] | None,
    ) -> tuple[Tensor, Tensor]:
        """Like `Mlp.forward`."""
        x = self.ops.norm(residual, update, norm)
        return residual, self.run(x, self.route(x, slots, routed))

    def route(self, x: Tensor, slots: Tensor | None, routed: list[Tensor] | None) -> Routing:
        """`routed` gains the choices, and padding rows get no expert."""
        routing = self.ops.route(self.ops.linear(x, self.scorer), self.router, slots)
        if routed is not None:
            routed.append(routing.experts)
        if self.scales is None:
            return routing
        return routing._replace(weights=routing.weights * self.scales[routing.experts])

    def run(self, x: Tensor, routing: Routing) -> Tensor:
        ops = self.ops
        inner = self.shard.join(ops, ops.linear_by_expert(x, self.up, routing), self.down.inputs)
        cells = ops.linear_by_expert(inner, self.down, routing)
        shared = self.shared.own_columns(x) if self.shared else None
        gate = ops.linear(x, self.shared_gate) if self.shared_gate else None
        return self.shard.join(ops, ops.combine(cells, routing, shared, gate), self.width)


@dataclass(frozen=True)
class MixtureNames:
    """The first three list spellings.

    The last fused one is that of transformers' own modules. The Hub's come before it, and those
    that only quantisers write come after.
    """

    scorer: tuple[str, ...] = ("mlp.gate",)
    up: tuple[ExpertNames, ...] = (
        ExpertNames(("mlp.experts.{}.gate_proj.weight", "mlp.experts.{}.up_proj.weight")),
        ExpertNames(("mlp.experts.gate_up_proj",)),
    )
    down: tuple[ExpertNames, ...] = (
        ExpertNames(("mlp.experts.{}.down_proj.weight",)),
        ExpertNames(("mlp.experts.down_proj",)),
    )
    correction: str | None = None  # a tensor that is added to the scores, for the choice alone
    shared_gate: str | None = None
    scales: str | None = None  # a tensor that multiplies each chosen expert's weight

    def or_apart(self, module: str) -> "MixtureNames":
        """Quantisers store the experts one by one under `module`, whatever the family's way is."""
        at = module + ".{}"
        up = ExpertNames((f"{at}.gate_proj.weight", f"{at}.up_proj.weight"))
        down = ExpertNames((f"{at}.down_proj.weight",))
        return replace(self, up=(*self.up, up), down=(*self.down, down))


@dataclass(frozen=True)
class ExpertsSpec:
    count: int
    width: int  # inside one expert
    activation: Activation
    router: Router
    limit: float | None = None  # of gpt-oss's gate
    bias: bool = False  # of the experts, and of the router's logits
    shared: MlpSpec | None = None
    names: MixtureNames = MixtureNames()

    def describe(self) -> dict[str, object]:
        """For the fingerprint, so the keys are fixed. The weights' digest has their spelling."""
        router = self.router
        return {
            "kind": "experts",
            "count": self.count,
            "width": self.width,
            "activation": self.activation,
            "limit": self.limit,
            "bias": self.bias,
            "router": {
                "chosen": router.chosen,
                "scoring": router.scoring,
                "normalised": router.normalised,
                "scale": router.scale,
                "correction": self.names.correction,
                "groups": [router.groups, router.kept_groups],
            },
            "shared": self.shared.describe() if self.shared else None,
            "shared_gate": self.names.shared_gate,
            "scales": self.names.scales,
        }

    def load(self, loader: Loader, at: str) -> Experts:
        names = self.names
        inner = [loader.shard.columns(self.width)] * 2
        outer = [loader.shard.columns(loader.width)]
        epilogue = Epilogue(self.activation, gated=True, limit=self.limit)
        gate = names.shared_gate
        return Experts(
            ops=loader.table.ops,
            shard=loader.shard,
            width=loader.width,
            scorer=self._load_scorer(loader, at),
            router=replace(self.router, correction=self._load_floats(loader, at, names.correction)),
            up=loader.experts(at, names.up, self.count, loader.width, inner, self.bias, epilogue),
            down=loader.experts(at, names.down, self.count, self.width, outer, self.bias),
            shared=self.shared.load(loader, at) if self.shared else None,
            shared_gate=loader.router(f"{at}.{gate}", 1, bias=False) if gate else None,
            scales=self._load_floats(loader, at, names.scales),
        )

    def _load_scorer(self, loader: Loader, at: str) -> Matrix:
        modules = [f"{at}.{name}" for name in self.names.scorer]
        stored = (module for module in modules if loader.has(module))
        return loader.router(next(stored, modules[0]), self.count, self.bias)

    def _load_floats(self, loader: Loader, at: str, name: str | None) -> Tensor | None:
        """One for each expert."""
        return loader.floats(f"{at}.{name}", Share.whole(self.count)) if name else None
