"""NVIDIA's ModelOpt, which names an algorithm for the whole model or for each module."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal

from .format import (
    CACHE_NOTE,
    EVERY,
    Declaration,
    Quantisation,
    Rule,
    left_plain,
    weight_only,
)
from .fp4 import MODELOPT_NVFP4
from .fp8 import PER_CHANNEL, PER_TENSOR

_Algorithm = Literal["FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "NVFP4", "W4A16_NVFP4"]
_FORMATS = {
    "FP8": replace(PER_TENSOR, input_scales="stored"),
    "FP8_PER_CHANNEL_PER_TOKEN": replace(PER_CHANNEL, input_scales="token"),
    "FP8_PB_WO": replace(PER_TENSOR, block=128, group=128),
    "NVFP4": MODELOPT_NVFP4,
    "W4A16_NVFP4": MODELOPT_NVFP4,
}


class _Module(Declaration):
    quant_algo: _Algorithm


class _ModelOpt(Declaration):
    quant_algo: Literal[_Algorithm, "MIXED_PRECISION"] | None
    quantized_layers: dict[str, _Module] | None = None
    exclude_modules: list[str] | None = None
    ignore: list[str] | None = None
    kv_cache_quant_algo: Any = None
    kv_cache_scheme: Any = None


def declare(settings: Mapping[str, Any]) -> Quantisation:
    given = _ModelOpt.of("modelopt", settings)
    algorithms = {
        re.compile(re.escape(module) + r"(\.|$)"): each.quant_algo
        for module, each in (given.quantized_layers or {}).items()
    }
    if given.quant_algo is not None and given.quant_algo != "MIXED_PRECISION":
        algorithms[EVERY] = given.quant_algo
    rules: list[Rule] = left_plain(given.exclude_modules or given.ignore)
    rules += [(modules, _FORMATS[algorithm]) for modules, algorithm in algorithms.items()]
    notes = [CACHE_NOTE] if given.kv_cache_quant_algo or given.kv_cache_scheme else []
    if "NVFP4" in algorithms.values():
        notes.append(weight_only("4-bit float"))
    return Quantisation("modelopt", tuple(rules), tuple(notes))
