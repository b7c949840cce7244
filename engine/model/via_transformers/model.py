"""A transformers model as a `Model`: its own forward pass, with our kernels swapped in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....kernels.ops import Batch, Cache, Matrix, Ops
from ...checkpoint.config import unsupported
from ...checkpoint.weights import Weights
from . import swaps
from .outline import Outline, stand_in
from .survey import TransformersSpec


class TransformersModel:
    def __init__(
        self, spec: TransformersSpec, ops: Ops, weights: Weights, dtype: torch.dtype
    ) -> None:
        self.spec = spec
        self.ops = ops
        self.depth = len(spec.attention_specs)
        self.widths = [spec.width]
        self._weights = weights
        self._dtype = dtype
        self._outline = Outline(spec.config, ops.dtype)
        self.modules: list[Any] = list(self._outline.whole.modules())
        self._names = self._stored_names()
        self._packed: dict[str, Matrix] = {}  # by stored name, so that tied ones are held once
        self._products: dict[nn.Module, Matrix] = {}

    @property
    def head(self) -> Matrix:
        return self._products[self._outline.whole.get_output_embeddings()]

    @property
    def matrices(self) -> list[Matrix]:
        head = self.head
        return [matrix for matrix in self._products.values() if matrix is not head]

    def trunk(self, tokens: Tensor, batch: Batch, caches: Sequence[Cache]) -> list[Tensor]:
        ops = self.ops
        layers = zip(caches, self.spec.attention_specs, strict=True)

        def attend(
            _: nn.Module, query: Tensor, key: Tensor, value: Tensor, *args: Any, **options: Any
        ) -> Tensor:
            cache, attention = next(layers)
            heads = [x[0].transpose(0, 1) for x in (query, key, value)]
            qkv = ops.as_rows(torch.cat(heads, dim=1).flatten(1))
            ops.rope_and_cache(qkv, None, None, cache, batch)
            attended = ops.attend(qkv, cache, batch, attention).contiguous()
            return attended.view(1, *heads[0].shape).to(query.dtype)

        return [self._outline.run(tokens, batch.positions, attend).last_hidden_state[0]]

    def logits(self, hidden: Sequence[Tensor]) -> Tensor:
        output = self.spec.output_type(last_hidden_state=hidden[0].contiguous()[None])
        return self.ops.as_rows(self._outline.logits(output))

    def load(self, max_length: int, module_done: Callable[[], None]) -> None:
        """One module at a time, so that no weight is ever held twice."""
        from transformers.pytorch_utils import Conv1D

        for module in self.modules:
            if type(module).forward in (nn.Linear.forward, Conv1D.forward):
                self._load_product(module, transposed=isinstance(module, Conv1D))
            elif isinstance(module, nn.Embedding):
                swaps.swap_embedding(module, partial(self.ops.embed, self._matrix(module)))
            else:
                self._load_other(module, max_length)
            module_done()

    def _load_product(self, module: Any, transposed: bool) -> None:
        matrix = self._matrix(module, transposed)
        if module.bias is not None:
            matrix = replace(matrix, bias=self.ops.pack_vector(self._read(module, "bias")))
        self._products[module] = matrix
        swaps.swap(module, self.ops, partial(self.ops.linear, weight=matrix))

    def _matrix(self, module: Any, transposed: bool = False) -> Matrix:
        if (name := self._names[module, "weight"]) not in self._packed:
            weight = self._read(module, "weight")
            self._packed[name] = self.ops.pack(weight.T if transposed else weight)
        # Code that goes round the module to its weight gets NaN, which the start-up check refuses.
        stand_in(module, "weight", self.ops.zeros((1,), self.ops.dtype)[0] + math.nan)
        return self._packed[name]

    def _load_other(self, module: Any, max_length: int) -> None:
        ops = self.ops
        own = [*module._parameters, *module._buffers]
        for name in own:
            if (module, name) in self._names:
                _assign(module, name, self._read(module, name).to("cpu", torch.float32, copy=True))
        if swaps.is_rope(module):
            swaps.swap_rope(module, max_length)
        elif norm := swaps.as_norm(module, ops):
            swaps.swap(module, ops, partial(ops.norm, update=None, norm=norm))
        elif activation := swaps.as_activation(module):
            swaps.swap(module, ops, partial(ops.activated, activation=activation))
        for name in own:
            if (tensor := getattr(module, name)) is not None:
                stored = (module, name) in self._names
                _assign(module, name, tensor.to(ops.device, ops.dtype if stored else None))

    def _read(self, module: nn.Module, name: str) -> Tensor:
        shape = tuple(getattr(module, name).shape)
        return self._weights.tensor(self._names[module, name], shape, self.ops.device).to(
            self._dtype
        )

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
            first = firsts.setdefault(id(tensor), name)
            owner, _, attribute = path.rpartition(".")
            untied = name == first or self._weights.is_own(name, tied_to=first)
            names[model.get_submodule(owner), attribute] = name if untied else first
        return names


def _assign(module: nn.Module, name: str, tensor: Tensor) -> None:
    is_parameter = name in module._parameters
    setattr(module, name, nn.Parameter(tensor, requires_grad=False) if is_parameter else tensor)
