"""Gather the values that reach a reply, for the fingerprint. Every key here is fixed for good."""

import hashlib
import json
from importlib.metadata import version

import torch

from ...kernels.ops import PORTABLE, Arithmetic, Mode, gpu_libraries, host_libraries
from ..checkpoint.weights import Weights
from ..config import EngineConfig
from ..fingerprint import Provenance, digest_parts, fingerprint, released_fingerprint
from ..model.model import Model
from ..model.via_transformers.model import TransformersModel
from ..text.template import ChatTemplate
from ..text.tokenizer import Tokenizer
from .stored import StoredModel


def provenance_of(
    model: Model,
    stored: StoredModel,
    weights: Weights,
    template: ChatTemplate | None,
    dtype: torch.dtype,
    length: int,
    mode: Mode,
    config: EngineConfig,
) -> Provenance:
    arithmetic = arithmetic_of(model)
    eos_ids = stored.vocabulary().eos_ids
    values = {
        "arithmetic": {
            "name": arithmetic.name,
            "version": arithmetic.version,
            "libraries": arithmetic.libraries,
        },
        "model": stored.spec.describe(),
        "weights": weights.digest_of(weights.used),
        "dtype": str(dtype).removeprefix("torch."),
        "max_model_len": length,
        "tokenizer": _describe_tokenizer(stored.tokenizer) if stored.tokenizer else None,
        "chat_template": _describe_template(template) if template else None,
        "eos_ids": sorted(eos_ids),
        "parsers": {
            "tool_calls": None if config.tool_call_parser == "auto" else config.tool_call_parser,
            "reasoning": config.reasoning_parser,
        },
    }
    parts = digest_parts(values)
    released = released_fingerprint(
        folder=stored.files.folder,
        stored_digest=weights.digest,
        chat_template=template.source if template else None,
        eos_ids=eos_ids,
        dtype=str(dtype),
        max_model_len=length,
        arithmetic=arithmetic,
    )
    could_be_released = stored.tokenizer_files is stored.files and "parsers" not in parts
    return Provenance(
        fingerprint=fingerprint(parts),
        released_fingerprint=released if could_be_released else None,
        arithmetic=arithmetic.name,
        parts=parts,
        mode="portable" if arithmetic == PORTABLE else mode,
        commit=stored.files.commit,
    )


def arithmetic_of(model: Model) -> Arithmetic:
    """On the transformers route, torch's own operations run between our kernels."""
    if not isinstance(model, TransformersModel):
        return model.ops.arithmetic
    gpu = gpu_libraries(model.ops.device) if model.ops.device.type == "cuda" else "no GPU"
    ours = model.ops.arithmetic
    theirs = f"{host_libraries()}, {gpu}, transformers {version('transformers')}"
    return Arithmetic(ours.name, f"{ours.libraries}, {theirs}" if ours.libraries else theirs)


def _describe_tokenizer(tokenizer: Tokenizer) -> dict[str, object]:
    """Its post-processor and decoder have many spellings, so they count by what they do."""
    steps = json.loads(tokenizer.pretrained.backend_tokenizer.to_str())
    model = steps["model"]
    tables = [model.pop("vocab"), model.pop("merges", None)]  # in order of id, and of rank
    return {
        "normalizer": steps["normalizer"],
        "pre_tokenizer": steps["pre_tokenizer"],
        "model": model,
        "tables": hashlib.sha256(json.dumps(tables).encode()).hexdigest(),
        "added_tokens": steps["added_tokens"],
        "pieces": hashlib.sha256(repr(list(tokenizer.pieces)).encode()).hexdigest(),
        "encoded": tokenizer.encode("a", add_special_tokens=True),
        "decoded": tokenizer.decode(tokenizer.encode("a", add_special_tokens=False), False)[0],
    }


def _describe_template(template: ChatTemplate) -> dict[str, object]:
    tokens = template.tokenizer.pretrained.special_tokens_map  # which a template may read
    return {
        "source": template.source,
        "tokens": {name: text for name, text in tokens.items() if name in template.source},
    }
