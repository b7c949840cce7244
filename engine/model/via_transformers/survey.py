"""Find out what a model asks of attention, by running it once with no weights.

What our attention would get wrong is refused here, before any weight is downloaded.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ....kernels.ops import NO_WINDOW, AttentionSpec, Heads
from ...checkpoint.config import check_heads, positive, unsupported
from .model import TransformersSpec
from .outline import Outline, refusing, stand_in

_ROWS = 3
_EXPERTS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"
_NO_EFFECT = {"dropout", "position_ids", "cache_position", "use_cache", "return_dict", "is_causal"}


@dataclass(frozen=True)
class _Mask:
    window: int


def survey(config: Any) -> TransformersSpec:
    calls: list[tuple[Heads, AttentionSpec]] = []

    def attend(*args: Any, **options: Any) -> Tensor:
        calls.append(_demand(*args, **options))
        heads = calls[-1][0]
        return torch.zeros(1, _ROWS, heads.query, heads.width)

    with refusing(config):
        _refuse_experts(config)
        _check_interface(config)
        outline = Outline(config, torch.float32, _mask)
        _zero(outline.whole)
        output = outline.run(torch.zeros(_ROWS), torch.arange(_ROWS), attend)
        vocabulary = outline.logits(output).shape[1]
    if "position_ids" not in inspect.signature(outline.body.forward).parameters:
        raise unsupported("positions that cannot be given for each token")
    if len({heads for heads, _ in calls}) != 1:
        raise unsupported("heads that differ from layer to layer" if calls else "no attention")
    return TransformersSpec(
        config=config,
        heads=check_heads(calls[0][0]),
        attention_specs=tuple(attention for _, attention in calls),
        width=output.last_hidden_state.shape[2],
        output_type=type(output),
        vocabulary=vocabulary,
        max_positions=positive(config.get_text_config(), "max_position_embeddings"),
    )


def _refuse_experts(config: Any) -> None:
    for part in config, config.get_text_config():
        if any(getattr(part, name, None) not in (None, 0, 1) for name in _EXPERTS):
            raise unsupported(f"a mixture of experts of the type {config.model_type!r}")


def _check_interface(config: Any) -> None:
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, ROPE_INIT_FUNCTIONS

    if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise unsupported(f"the model type {config.model_type!r}, not a decoder-only generator")
    code = inspect.getmodule(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)])
    if not hasattr(code, "ALL_ATTENTION_FUNCTIONS"):
        raise unsupported("code outside transformers' attention interface")
    rope = getattr(config, "rope_parameters", None) or {}
    for given in rope, *rope.values():
        kind = given.get("rope_type", "default") if isinstance(given, dict) else "default"
        if kind not in ("default", *ROPE_INIT_FUNCTIONS):
            raise unsupported(f"the RoPE type {kind!r}")


def _zero(model: nn.Module) -> None:
    def zeros(width: int, x: Tensor) -> Tensor:
        return x.new_zeros(*x.shape[:-1], width)

    for module in model.modules():
        for name, _ in list(module.named_parameters(recurse=False)):
            stand_in(module, name, torch.zeros(()))
        if isinstance(module, nn.Linear):
            module.forward = partial(zeros, module.out_features)  # type: ignore[method-assign]


def _mask(*, mask_function: Callable[..., Tensor], config: Any, **options: Any) -> _Mask:
    """transformers describes a mask as a function. It must be causal, within a window or not."""
    window = min(options.get("local_size") or NO_WINDOW, NO_WINDOW)
    keys = torch.arange(min(config.max_position_embeddings, 2**20))
    zero = torch.tensor(0)
    for query in keys[[0, len(keys) // 3, -2, -1]]:
        wanted = (keys <= query) & (keys > query - window)
        if not torch.equal(mask_function(zero, zero, query, keys), wanted):
            raise unsupported("a mask other than a causal one or a sliding window")
    return _Mask(window)


def _demand(
    module: nn.Module,
    query: Tensor,  # [1, heads, rows, width]
    key: Tensor,
    value: Tensor,
    attention_mask: object = None,
    scaling: float | None = None,
    softcap: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Heads, AttentionSpec]:
    for name, given in options.items():
        if name not in _NO_EFFECT and given is not None and given is not False:
            raise unsupported(f"attention with {name}")
    if isinstance(attention_mask, _Mask):
        window = attention_mask.window
    elif attention_mask is None and getattr(module, "is_causal", False):
        window = sliding_window or NO_WINDOW
    else:
        raise unsupported("an attention mask of its own")
    if key.shape != value.shape or key.shape[2:] != query.shape[2:] or key.shape[2] != _ROWS:
        raise unsupported("queries, keys and values of different shapes")
    heads = Heads(query.shape[1], key.shape[1], query.shape[3], float(softcap) if softcap else None)
    return heads, AttentionSpec(heads.width**-0.5 if scaling is None else float(scaling), window)
