"""The `system_fingerprint`: it changes with whatever can change a reply, and with nothing else."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from ..kernels.ops import Arithmetic, Mode, gpu_libraries, host_libraries
from .model.model import Model
from .model.via_transformers.model import TransformersModel


@dataclass(frozen=True)
class Provenance:
    """A running engine's fingerprint, and what its options left open."""

    fingerprint: str
    mode: Mode
    commit: str | None  # of a model on the Hub


def arithmetic_of(model: Model) -> Arithmetic:
    """On the transformers route, torch's own operations run between our kernels."""
    if not isinstance(model, TransformersModel):
        return model.ops.arithmetic
    gpu = gpu_libraries(model.ops.device) if model.ops.device.type == "cuda" else "no GPU"
    ours = model.ops.arithmetic
    theirs = f"{host_libraries()}, {gpu}, transformers {version('transformers')}"
    return Arithmetic(ours.name, f"{ours.libraries}, {theirs}" if ours.libraries else theirs)


def fingerprint(
    *,
    files: Collection[Path],
    weights_digest: str,
    chat_template: str | None,
    eos_ids: Collection[int],
    dtype: str,
    max_model_len: int,
    arithmetic: Arithmetic,
) -> str:
    parts = {
        "numerics": arithmetic.version,
        "arithmetic": str(arithmetic),
        "weights": weights_digest,
        "files": {p.name: hashlib.sha256(p.read_bytes()).hexdigest() for p in files},
        "chat_template": chat_template,
        "eos_ids": sorted(eos_ids),
        "dtype": dtype,
        "max_model_len": max_model_len,
    }
    return "fp_" + hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:24]
