"""A transformers model as a `Model`: its own forward pass, with our kernels swapped in."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn

from ....kernels.ops import (
    NO_WINDOW,
    Arithmetic,
    AttentionSpec,
    Batch,
    Cache,
    Heads,
    KvSpec,
    Matrix,
    Norm,
    StartupError,
    States,
    gpu_libraries,
    host_libraries,
)
from ...checkpoint.config import unsupported
from ...progress import progress
from ..loader import NormSpec
from ..shard import Shard
from ..table import Source, Transform, WeightTable
from . import swaps
from .check import Trial
from .outline import Outline, refusing, stand_in

# Settings that tell how a checkpoint was saved, or that we override.
_BOOKKEEPING = {
    "_name_or_path",
    "transformers_version",
    "architectures",
    "auto_map",
    "dtype",
    "torch_dtype",
    "use_cache",
}


@dataclass(frozen=True)
class TransformersSpec:
    config: Any
    heads: Heads
    attention_specs: tuple[AttentionSpec, ...]  # for each call of attention, in order
    width: int
    output_type: type  # of the body
    vocabulary: int
    max_positions: int

    @property
    def routers(self) -> None:
        return None

    @property
    def longest(self) -> int:
        return self.max_positions

    @property
    def is_endless(self) -> bool:
        return False

    @property
    def has_windows(self) -> bool:
        return any(each.window < NO_WINDOW for each in self.attention_specs)

    @property
    def longrope_border(self) -> float | None:
        given = getattr(self.config, "rope_parameters", None) or {}
        is_longrope = given.get("rope_type") == "longrope"
        return given.get("original_max_position_embeddings") if is_longrope else None

    def check_options(self, arithmetic: str | None, ranks: int) -> None:
        if arithmetic or ranks > 1:
            problem = f"is never {arithmetic}" if arithmetic else "runs on one rank only"
            raise StartupError(
                f"{self.config.model_type} takes the transformers route, which {problem}"
            )

    def describe(self) -> dict[str, object]:
        """transformers' code may read any setting, so nearly all count."""
        settings = json.loads(
            self.config.to_json_string(use_diff=False),
            object_hook=lambda part: {key: part[key] for key in part.keys() - _BOOKKEEPING},
        )
        # As text, since that code may tell None from False, or either from a missing key.
        return {"transformers": json.dumps(settings, sort_keys=True)}

    def load(self, table: WeightTable, shard: Shard, max_length: int) -> "TransformersModel":
        with refusing(self.config):
            return TransformersModel(self, table, max_length)


class TransformersModel:
    def __init__(self, spec: TransformersSpec, table: WeightTable, max_length: int) -> None:
        """Loads one module at a time, so that no weight is ever held twice."""
        self.spec = spec
        self.table = table
        self.ops = table.ops
        self.cache_specs = [KvSpec(spec.heads, each.window) for each in spec.attention_specs]
        self.widths = [spec.width]
        self.routers = None
        self._outline = Outline(spec.config, self.ops.dtype)
        self.modules: list[Any] = list(self._outline.whole.modules())
        self._names = self._stored_names()
        self._packed: dict[str, Matrix] = {}  # by stored name, so that tied ones are held once
        self._products: dict[nn.Module, Matrix] = {}
        with progress("Loading weights", len(self.modules)) as done:
            for module in self.modules:
                self._load(module, max_length)
                done()

    @property
    def arithmetic(self) -> Arithmetic:
        """torch's own operations run between our kernels."""
        device = self.ops.device
        gpu = gpu_libraries(device) if device.type == "cuda" else "no GPU"
        ours = self.ops.arithmetic
        theirs = f"{host_libraries()}, {gpu}, transformers {version('transformers')}"
        return Arithmetic(ours.name, f"{ours.libraries}, {theirs}" if ours.libraries else theirs)

    @property
    def head(self) -> Matrix:
        return self._products[self._outline.whole.get_output_embeddings()]

    @property
    def matrices(self) -> list[Matrix]:
        head = self.head
        return [matrix for matrix in self._products.values() if matrix is not head]

    def check(self, max_length: int, sizes: Sequence[int] | None, deterministic: bool) -> None:
        with refusing(self.spec.config):
            trial = Trial(self, self.spec.vocabulary, max_length, sizes)
            trial.check(self.spec.config.model_type, deterministic)

    def can_be_captured(self, max_length: int, sizes: Sequence[int] | None) -> bool:
        return Trial(self, self.spec.vocabulary, max_length, sizes).can_be_captured()

    def trunk(
        self,
        tokens: Tensor,
        batch: Batch,
        caches: Sequence[Cache | States],
        routed: list[Tensor] | None = None,
    ) -> list[Tensor]:
        ops = self.ops
        layers = zip(caches, self.spec.attention_specs, strict=True)

        def attend(
            _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
        ) -> Tensor:
            cache, attention = next(layers)
            assert isinstance(cache, Cache)
            heads = [x[0].transpose(0, 1) for x in (query, key, value)]
            qkv = ops.as_rows(torch.cat(heads, dim=1).flatten(1))
            attended = ops.self_attend(qkv, None, None, cache, batch, attention).contiguous()
            return attended.view(1, *heads[0].shape).to(query.dtype)

        return [self._outline.run(tokens, batch.positions, attend).last_hidden_state[0]]

    def logits(
        self,
        hidden: Sequence[Tensor],
        routed: list[Tensor] | None = None,
        slots: Tensor | None = None,
    ) -> Tensor:
        output = self.spec.output_type(last_hidden_state=hidden[0].contiguous()[None])
        return self.ops.as_rows(self._outline.logits(output))

    def _load(self, module: Any, max_length: int) -> None:
        from transformers.pytorch_utils import Conv1D

        if type(module).forward in (nn.Linear.forward, Conv1D.forward):
            self._load_product(module, transposed=isinstance(module, Conv1D))
        elif isinstance(module, nn.Embedding):
            swaps.swap_embedding(module, partial(self.ops.embed, self._matrix(module)))
        else:
            self._load_other(module, max_length)

    def _load_product(self, module: Any, transposed: bool) -> None:
        matrix = self._matrix(module, transposed)
        if module.bias is not None:
            matrix = replace(matrix, bias=self.table.vector(self._source(module, "bias")))
        self._products[module] = matrix
        swaps.swap(module, self.ops, partial(self.ops.linear, weight=matrix))

    def _matrix(self, module: Any, transposed: bool = False) -> Matrix:
        if (name := self._names[module, "weight"]) not in self._packed:
            source = self._source(module, "weight", torch.t if transposed else None)
            self._packed[name] = self.table.matrix(source)
        # Code that goes round the module to its weight gets NaN, which the start-up check refuses.
        stand_in(module, "weight", self.ops.zeros((1,), self.ops.dtype)[0] + math.nan)
        return self._packed[name]

    def _load_other(self, module: Any, max_length: int) -> None:
        """It is first loaded in fp32 on the host, where what it computes can be recognised."""
        ops = self.ops
        own = [*module._parameters, *module._buffers]
        stored = {name: self._source(module, name) for name in own if (module, name) in self._names}
        for name, source in stored.items():
            tensor = source.transform(
                self.table.weights.tensor(source.name, source.shape, ops.device)
            )
            _assign(module, name, tensor.to("cpu", torch.float32, copy=True))
        if swaps.is_rope(module):
            swaps.swap_rope(module, max_length)
        elif spec := swaps.as_norm(module):
            swaps.swap(module, ops, partial(ops.norm, update=None, norm=self._norm(module, spec)))
        elif activation := swaps.as_activation(module):
            swaps.swap(module, ops, partial(ops.activated, activation=activation))
        for name in own:
            # RoPE's angles are worked out once, so no later write could reach them.
            if name in stored and not swaps.is_rope(module):
                held = self.table.vector(
                    stored[name], lambda x: x.to(ops.device, ops.dtype, copy=True)
                )
                _assign(module, name, held)
            elif (tensor := getattr(module, name)) is not None:
                _assign(module, name, tensor.to(ops.device, ops.dtype if name in stored else None))

    def _norm(self, module: Any, spec: NormSpec) -> Norm:
        def vector(name: str, given: Tensor, then: Transform) -> Tensor:
            if (module, name) in self._names:
                return self.table.vector(self._source(module, name, then))
            return self.ops.pack_vector(then(given))

        gain = vector("weight", swaps.gain_of(module), lambda x: x.float() + spec.offset)
        bias = getattr(module, "bias", None)
        bias = None if bias is None else vector("bias", bias, Tensor.float)
        return Norm(gain, spec.eps, bias, spec.centred)

    def _source(self, module: nn.Module, name: str, then: Transform | None = None) -> Source:
        def transform(stored: Tensor) -> Tensor:
            return then(stored.to(dtype)) if then else stored.to(dtype)

        dtype = self.table.dtype
        return Source(self._names[module, name], tuple(getattr(module, name).shape), transform)

    def _stored_names(self) -> dict[tuple[nn.Module, str], str]:
        """What transformers would call each tensor in a checkpoint."""
        from transformers.core_model_loading import revert_weight_conversion

        model = self._outline.whole
        tensors = model.state_dict(keep_vars=True)
        marks = {name: tensor.detach() for name, tensor in tensors.items()}
        stored = {id(mark): name for name, mark in revert_weight_conversion(model, marks).items()}
        names = {}
        firsts = dict[int, str]()
        for path, tensor in tensors.items():
            if (name := stored.get(id(marks[path]))) is None:
                raise unsupported(f"a checkpoint that is rearranged as it loads ({path})")
            self.table.aliases[path] = name
            first = firsts.setdefault(id(tensor), name)
            owner, _, attribute = path.rpartition(".")
            untied = name == first or self.table.weights.is_own(name, tied_to=first)
            names[model.get_submodule(owner), attribute] = name if untied else first
        return names


def _assign(module: nn.Module, name: str, tensor: Tensor) -> None:
    is_parameter = name in module._parameters
    setattr(module, name, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
