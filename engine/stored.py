"""A model as it is stored: all that can be known, or refused, before a weight is loaded."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from ..kernels.ops import StartupError
from ..sampler.sampler import Vocabulary
from .model.checkpoint import Checkpoint
from .model.dummy import DummyWeights
from .model.families import ModelSpec, describe, parse_config
from .model.files import ModelFiles
from .model.weights import Weights
from .text.tokenizer import Tokenizer

DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


@dataclass(frozen=True)
class StoredModel:
    files: ModelFiles
    spec: ModelSpec
    tokenizer: Tokenizer | None

    @classmethod
    def open(cls, name: str, revision: str | None) -> Self:
        files = ModelFiles.open(name, revision)
        parsed = parse_config(files.json("config.json"))
        return cls(files, describe(parsed), Tokenizer.load(files.folder, parsed))

    def draft(self, name: str) -> "StoredModel":
        """Open a model that is to guess this one's tokens."""
        try:
            draft = StoredModel.open(name, revision=None)
        except StartupError as error:
            raise StartupError(f"spec_model: {error}") from error
        ours, theirs, problem = self.tokenizer, draft.tokenizer, None
        if draft.spec.vocabulary != self.spec.vocabulary:
            problem = f"it has {draft.spec.vocabulary} tokens, not {self.spec.vocabulary}"
        elif ours and theirs and ours.pieces != theirs.pieces:
            problem = "its tokenizer gives the ids other texts"
        if problem:
            raise StartupError(f"spec_model {name} has another vocabulary: {problem}")
        return draft

    def vocabulary(self) -> Vocabulary:
        size, tokenizer = self.spec.vocabulary, self.tokenizer
        sources = (
            self.files.json("generation_config.json").get("eos_token_id"),
            self.files.json("config.json").get("eos_token_id"),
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
