"""Our kernels, in place of the modules in which torch would let a row depend on its neighbours.

Norms and activations come in many classes, so a name only marks a candidate, which is recognised by
what it computes. One that is not stays as it is, and the start-up check then decides.
"""

import copy
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from ....kernels.ops import Activation, Ops
from ..loader import NormSpec

_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
}


def swap(module: Any, ops: Ops, kernel: Callable[[Tensor], Tensor]) -> None:
    def forward(x: Tensor) -> Tensor:
        rows = kernel(ops.as_rows(x.reshape(-1, x.shape[-1])))
        return rows.contiguous().view(*x.shape[:-1], -1).to(x.dtype)

    module.forward = forward


def swap_embedding(module: Any, lookup: Callable[[Tensor], Tensor]) -> None:
    """Beneath any subclass, which may scale the result or shift the ids."""

    class Lookup(nn.Embedding):
        def forward(self, ids: Tensor) -> Tensor:
            return lookup(ids.flatten().int()).contiguous().view(*ids.shape, -1)

    own = type(module)
    module.__class__ = Lookup if own is nn.Embedding else type(own.__name__, (own, Lookup), {})


def as_activation(module: nn.Module) -> Activation | None:
    if not type(module).__module__.endswith(("activation", "activations")) or module.state_dict():
        return None
    x = torch.linspace(-6, 6, 98)
    return next((name for name, own in _ACTIVATIONS.items() if _gives(module, x, own(x))), None)


def gain_of(norm: Any) -> Tensor:
    gain: Tensor | None = getattr(norm, "weight", None)
    return torch.ones(getattr(norm, "normalized_shape", ())) if gain is None else gain


def as_norm(module: Any) -> NormSpec | None:
    """The module's parameters must be loaded, in fp32 on the host."""
    if "Norm" not in type(module).__name__ or (gain := gain_of(module)).dim() != 1:
        return None
    bias = getattr(module, "bias", None)
    eps = getattr(module, "eps", None) or getattr(module, "variance_epsilon", 1e-5)
    x = torch.randn(2, len(gain), generator=torch.Generator().manual_seed(0)) + 1
    x[1] *= eps**0.5  # so that eps shows
    for centred, offset in itertools.product([False, True], [0, 1]):
        y = x - x.mean(1, keepdim=True) * centred
        y = y / (y.square().mean(1, keepdim=True) + eps).sqrt() * (gain + offset)
        if _gives(module, x, y if bias is None else y + bias):
            return NormSpec(float(eps), centred, offset)
    return None


def _gives(module: nn.Module, x: Tensor, wanted: Tensor) -> bool:
    try:
        actual = module(x.clone())
        return actual.shape == x.shape and bool((actual - wanted).norm() <= 1e-5 * wanted.norm())
    except (TypeError, RuntimeError, AttributeError):  # it takes or returns something else
        return False


def is_rope(module: nn.Module) -> bool:
    return any(name.endswith("inv_freq") for name, _ in module.named_buffers(recurse=False))


def swap_rope(module: Any, length: int) -> None:
    """Look angles up in a table that the module makes once, for all `length` positions.

    That also fixes the factors of LongRoPE and dynamic RoPE, which follow the last position.
    """
    own = copy.copy(module)
    tables = dict[str, list[Tensor]]()
    own._buffers = dict(module._buffers)  # these stay on the host

    def forward(x: Tensor, position_ids: Tensor, *args: Any, **options: Any) -> list[Tensor]:
        if (key := repr((args, options))) not in tables:
            threads = torch.get_num_threads()
            torch.set_num_threads(1)  # where a thread's share ends can change torch's last bits
            try:
                like = torch.zeros(1, dtype=x.dtype)
                cos, sin = own(like, torch.arange(length)[None], *args, **options)
            finally:
                torch.set_num_threads(threads)
            tables[key] = [table[0].to(x.device) for table in (cos, sin)]
        return [table[position_ids] for table in tables[key]]

    module.forward = forward
