"""From options to one rank's runners. The constructor refuses all that it can without a weight."""

import hashlib
import logging
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import compress

import torch

from ...kernels.ops import Mode, StartupError, open_ops
from ..checkpoint.config import one_line
from ..checkpoint.weights import Weights
from ..config import EngineConfig
from ..fingerprint import Provenance, fingerprint
from ..model.loader import Loader
from ..model.model import Model
from ..model.shard import Shard, check_ranks
from ..model.spec import ModelSpec
from ..model.via_transformers.check import Trial
from ..model.via_transformers.model import TransformersModel
from ..model.via_transformers.outline import refusing
from ..model.via_transformers.survey import TransformersSpec
from ..progress import progress
from ..ranks.group import Group, Place
from ..run.runner import Capacity, Runner, matrix_uses
from ..schedule.padding import Ladder
from ..text.template import ChatTemplate
from . import memory, selftest
from .devices import device_of, threads_of
from .provenance import provenance_of
from .stored import DTYPES, StoredModel

_log = logging.getLogger(__name__)

_STEP_TOKENS = {"cuda": 8192, "cpu": 512}


@dataclass(frozen=True)
class _Source:
    spec: ModelSpec | TransformersSpec
    weights: Weights
    dtype: torch.dtype


@dataclass(frozen=True)
class Assembled:
    runners: list[Runner]  # the served model's, and then any draft's
    blocks: int  # in each one's cache
    provenance: Provenance


class Assembly:
    def __init__(self, config: EngineConfig, place: Place) -> None:
        self._config = config
        self._place = place
        self.device = device_of(config, place)
        self.uses_nccl = self.device.type == "cuda" and config.distributed_backend != "gloo"
        self.served = served = StoredModel.open(config.model, config.revision, config.tokenizer)
        _check_route(config, served.spec)
        tokens = config.max_num_batched_tokens or _STEP_TOKENS[self.device.type]
        self.capacity = Capacity(
            config.max_num_seqs, tokens, served.max_length(config.max_model_len)
        )
        memory.check_requested(config, self.capacity.length)
        self.template = ChatTemplate.load(
            served.tokenizer, config.chat_template, config.tool_call_parser, config.reasoning_parser
        )
        self.vocabulary = served.vocabulary()
        # A draft is small and changes no reply, so rank 0 runs the whole of it.
        has_draft = config.spec_model is not None and place.rank == 0
        drafts = [served.draft(str(config.spec_model), self.capacity.length)] if has_draft else []
        self._sources = list(map(self._source, [served, *drafts]))
        self.dtype = self._sources[0].dtype
        unasked = config.dtype == "auto" and not config.portable
        if unasked and self.device.type == "cuda" and self.dtype == torch.float32:
            _log.warning("fp32 weights use no tensor cores; --dtype bfloat16 is many times faster")

    def assemble(self, group: Group | None, first: Callable[..., Runner] = Runner) -> Assembled:
        """Load the models, check their kernels, allocate their caches and capture their graphs.

        `first` makes the served model's runner.
        """
        config = self._config
        place = self._place
        shard = Shard(place.rank, place.ranks, group.gather) if group else Shard()
        served, *drafts = self._sources
        models = [self._load(served, shard), *(self._load(draft, Shard()) for draft in drafts)]
        provenance = provenance_of(
            models[0],
            self.served,
            served.weights,
            self.template,
            served.dtype,
            self.capacity.length,
            _mode(config),
            config,
        )
        provenance = replace(provenance, fingerprint=fingerprint(parts=provenance.parts))
        if provenance.mode == "portable":
            selftest.run(self.device, threads_of(config, place))
        if group:
            self._check_agreement(group, provenance.fingerprint)
        ladders, graphs = zip(*map(self._check, models), strict=True)
        runners = [
            new(model, self.vocabulary, self.capacity, ladder)
            for new, model, ladder in zip([first, Runner], models, ladders, strict=False)
        ]
        blocks = self._allocate(runners, group)
        for runner in compress(runners, graphs):
            calls = runner.graph_calls()
            with progress("Capturing CUDA graphs", len(calls), place.rank == 0) as done:
                runner.graphs.capture(calls, done)
        if group:
            group.everyone(0)  # start-up is over only when it is for all
        return Assembled(runners, blocks, provenance)

    def _allocate(self, runners: list[Runner], group: Group | None) -> int:
        """Every cache, on every rank, gets the same number of blocks."""
        token_bytes = sum(each.model.ops.cache_bytes * each.model.depth for each in runners)
        steps = [runner.warm_up for runner in runners]
        sharers = self._place.local_ranks
        length = self.capacity.length
        blocks = memory.cache_blocks(self._config, self.device, length, token_bytes, steps, sharers)
        blocks = min(group.everyone(blocks)) if group else blocks
        for runner in runners:
            runner.allocate(blocks)
        return blocks

    def _source(self, stored: StoredModel) -> _Source:
        weights = stored.weights(dummy=self._config.load_format == "dummy")
        name = self._config.dtype
        return _Source(stored.spec, weights, weights.dtype if name == "auto" else DTYPES[name])

    def _load(self, source: _Source, shard: Shard) -> Model:
        config = self._config
        spec = source.spec
        length = self.capacity.length
        threads = threads_of(config, self._place)
        shown = self._place.rank == 0
        ops = open_ops(self.device, source.dtype, shard.heads(spec.heads), _mode(config), threads)
        ops.activate()
        model: Model
        if isinstance(spec, ModelSpec):
            with progress("Loading weights", len(spec.layers), shown) as done:
                model = Loader(spec, ops, source.weights, source.dtype, shard).decoder(length, done)
        else:
            with refusing(spec.config):
                model = TransformersModel(spec, ops, source.weights, source.dtype)
                with progress("Loading weights", len(model.modules)) as done:
                    model.load(length, done)
        if shown and (unused := source.weights.unused):
            _log.warning(
                "The config leaves %d stored tensors unused: %s", len(unused), one_line(unused)
            )
        return model

    def _check(self, model: Model) -> tuple[Ladder | None, bool]:
        """Choose and check its kernels. Returns how to pad steps, and whether to use graphs."""
        config = self._config
        ladder = None
        graphs = self.device.type == "cuda" and not config.enforce_eager
        if self.device.type == "cuda":
            sizes = Ladder(self.capacity.tokens, tensor_cores=model.ops.dtype != torch.float32)
            uses = matrix_uses(model, sizes)
            with progress("Checking kernels", len(uses), self._place.rank == 0) as done:
                model.ops.choose_kernels(uses, done)
            ladder = sizes if config.deterministic or graphs else None
        if isinstance(model, TransformersModel):
            with refusing(model.spec.config):
                trial = Trial(model, self.capacity.length, ladder.sizes if ladder else None)
                trial.check(config.deterministic and model.spec is self.served.spec)
            if graphs and not (graphs := trial.can_be_captured()):
                _log.warning("This model's code waits for the GPU, so it runs without CUDA graphs")
        return ladder, graphs

    def _check_agreement(self, group: Group, identity: str) -> None:
        """Ranks that torchrun started on other machines have files and flags of their own."""
        own = {"model", "revision", "tokenizer", "chat_template", "spec_model", "device", "threads"}
        settings = identity + self._config.model_dump_json(exclude=own)
        marks = group.everyone(int.from_bytes(hashlib.sha256(settings.encode()).digest()[:7]))
        if odd := [rank for rank, mark in enumerate(marks) if mark != marks[0]]:
            raise StartupError(
                f"rank {odd[0]} differs from rank 0 in its flags, model files, GPU or libraries"
            )


def _mode(config: EngineConfig) -> Mode:
    if config.portable:
        return "portable"
    return "deterministic" if config.deterministic else "unchecked"


def _check_route(config: EngineConfig, spec: ModelSpec | TransformersSpec) -> None:
    if isinstance(spec, ModelSpec):
        check_ranks(spec.heads, config.tensor_parallel_size)
    elif config.portable or config.tensor_parallel_size > 1:
        problem = "is never portable" if config.portable else "runs on one rank only"
        raise StartupError(
            f"{spec.config.model_type} takes the transformers route, which {problem}"
        )
