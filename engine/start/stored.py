"""A model as it is stored: all that can be known, or refused, before a weight is loaded."""

import logging
from dataclasses import dataclass
from typing import Any, Self

import torch

from ...kernels.ops import StartupError
from ...sampler.sampler import Vocabulary
from ..checkpoint.config import parse_config
from ..checkpoint.dummy import DummyWeights
from ..checkpoint.files import ModelFiles
from ..checkpoint.tensors import Checkpoint
from ..checkpoint.weights import Weights
from ..model.families import FAMILIES
from ..model.spec import ModelSpec
from ..model.via_transformers.survey import TransformersSpec, survey
from ..text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class StoredModel:
    files: ModelFiles
    spec: ModelSpec | TransformersSpec
    tokenizer: Tokenizer | None
    tokenizer_files: ModelFiles

    @classmethod
    def open(cls, name: str, revision: str | None, tokenizer: str | None = None) -> Self:
        files = ModelFiles.open(name, revision)
        parsed = parse_config(files.json("config.json"))
        spec = FAMILIES.get(parsed.model_type, survey)(parsed)
        if tokenizer is None or tokenizer == name:
            return cls(files, spec, Tokenizer.load(files, parsed), files)
        return cls(files, spec, *_other_tokenizer(tokenizer, parsed))

    def draft(self, name: str, length: int) -> "StoredModel":
        """Open a model that is to guess this one's tokens."""
        try:
            draft = StoredModel.open(name, revision=None)
        except StartupError as error:
            raise StartupError(f"spec_model: {error}") from error
        ours = self.tokenizer
        theirs = draft.tokenizer
        problem = None
        if draft.spec.vocabulary != self.spec.vocabulary:
            problem = f"it has {draft.spec.vocabulary} tokens, not {self.spec.vocabulary}"
        elif ours and theirs and ours.pieces != theirs.pieces:
            problem = "its tokenizer gives the ids other texts"
        if problem:
            raise StartupError(f"spec_model {name} has another vocabulary: {problem}")
        spec = draft.spec
        if spec.max_positions < length and not (
            isinstance(spec, ModelSpec) and spec.layers[0].rope
        ):
            raise StartupError(  # RoPE goes on past its training, but learned positions end
                f"spec_model {name} has {spec.max_positions} positions: "
                f"pass --max-model-len {spec.max_positions}"
            )
        return draft

    def max_length(self, asked: int | None) -> int:
        if asked is not None and asked > self.spec.longest:
            raise StartupError(
                f"max_model_len is {asked}, but this model has only {self.spec.longest} positions"
            )
        length = asked or self.spec.max_positions
        if (short := _longrope_border(self.spec)) and length > short:
            _log.warning(
                "LongRoPE's factors for long texts apply to every text, since max_model_len is %d. "
                "--max-model-len %d gives those for short texts",
                *(length, short),
            )
        return length

    def vocabulary(self) -> Vocabulary:
        size = self.spec.vocabulary
        tokenizer = self.tokenizer
        config = self.files.json("config.json")
        sources = (
            self.files.json("generation_config.json").get("eos_token_id"),
            config.get("eos_token_id"),
            (config.get("text_config") or {}).get("eos_token_id"),
            tokenizer.pretrained.eos_token_id if tokenizer else None,
        )
        given: Any = next((source for source in sources if source is not None), [])
        eos_ids = given if isinstance(given, list) else [given]
        if not all(type(token) is int and 0 <= token < size for token in eos_ids):
            raise StartupError(f"eos_token_id is {given!r}, which is not in the model's vocabulary")
        return Vocabulary(
            size, min(size, tokenizer.size if tokenizer else size), frozenset(eos_ids)
        )

    def weights(self, dummy: bool) -> Weights:
        if not dummy:
            return Checkpoint(self.files.weight_files())
        stored = self.files.json("config.json")
        name = stored.get("dtype") or stored.get("torch_dtype")
        return DummyWeights(DTYPES.get(str(name), torch.bfloat16))


def _other_tokenizer(name: str, config: Any) -> tuple[Tokenizer, ModelFiles]:
    try:
        files = ModelFiles.open(name, revision=None, is_model=False)
        # transformers picks a tokenizer's class by the config, so one that lies beside it wins.
        tokenizer = Tokenizer.load(files, None if "config.json" in files.listed else config)
    except StartupError as error:
        raise StartupError(f"tokenizer: {error}") from error
    if tokenizer is None:
        raise StartupError(f"tokenizer: {name} has no tokenizer.json, nor any other vocabulary")
    return tokenizer, files


def _longrope_border(spec: ModelSpec | TransformersSpec) -> float | None:
    if isinstance(spec, ModelSpec):
        rope = spec.layers[0].rope
        return rope.trained if rope and rope.kind == "longrope" else None
    given = getattr(spec.config, "rope_parameters", None) or {}
    is_longrope = given.get("rope_type") == "longrope"
    return given.get("original_max_position_embeddings") if is_longrope else None
