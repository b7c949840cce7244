"""e2m1 codes, two to a byte. MXFP4 scales them by powers of two, and NVFP4 in two levels."""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ....kernels.ops import Quantised
from .format import Declaration, Format, Layout, Quantisation, left_plain
from .parts import E4M3, POWERS, Parts, ceiling


def _read(codes_name: str, factor_name: str | None, parts: Parts, format: Format) -> Quantised:
    codes = parts.get(codes_name, (parts.outputs, ceiling(parts.inputs, 2)), [torch.uint8])
    return Quantised(
        format.scheme(parts.inputs, parts.dtype),
        parts.inputs,
        codes.flatten(0, 1),
        parts.scales("weight_scale", 1, format.group, [E4M3] if factor_name else POWERS),
        factors=parts.spread(parts.positive(factor_name)[:, None], None) if factor_name else None,
    )


def _read_blocks(parts: Parts, format: Format) -> Quantised:
    blocks = parts.get("blocks", (*parts.grid(1, format.group), 16), [torch.uint8])
    return Quantised(
        format.scheme(parts.inputs, parts.dtype),
        parts.inputs,
        blocks.flatten(2).flatten(0, 1)[:, : ceiling(parts.inputs, 2)],
        parts.scales("scales", 1, format.group, POWERS),
    )


_MXFP4_BLOCKS = Format(Layout("mxfp4 blocks", _read_blocks), "e2m1", 32, scales="power")
MXFP4 = replace(_MXFP4_BLOCKS, layout=Layout("mxfp4", partial(_read, "weight_packed", None)))
NVFP4 = Format(
    Layout("nvfp4", partial(_read, "weight_packed", "weight_global_scale")),
    codes="e2m1",
    group=16,
    scales="e4m3",
    divided=True,
)
MODELOPT_NVFP4 = replace(
    NVFP4,
    layout=Layout("modelopt nvfp4", partial(_read, "weight", "weight_scale_2")),
    divided=False,
)


class _Mxfp4(Declaration):
    modules_to_not_convert: list[str] | None = None


def declare_mxfp4(settings: Mapping[str, Any]) -> Quantisation:
    """gpt-oss's method, which is for experts alone."""
    plain = left_plain(_Mxfp4.of("mxfp4", settings).modules_to_not_convert)
    return Quantisation("mxfp4", (*plain, (re.compile(r".*\.experts\."), _MXFP4_BLOCKS)))
