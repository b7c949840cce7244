"""From options to a running engine. What can be refused cheaply is refused first."""

import logging
import time
from collections.abc import Callable

import torch

from ..kernels.ops import BLOCK, StartupError, open_ops
from ..sampler.grammar import Grammars
from ..sampler.sampler import Vocabulary
from .config import EngineConfig
from .decode.draft import DraftModel
from .decode.lookup import Lookup
from .decode.speculation import Drafter, Speculator
from .engine import Engine
from .fingerprint import fingerprint
from .intake import Intake
from .model import memory
from .model.decoder import Decoder, Loader
from .model.families import ModelSpec
from .model.runner import Capacity, Runner, matrix_uses
from .model.weights import Weights
from .progress import progress
from .schedule.padding import Ladder
from .stored import DTYPES, StoredModel
from .text.chat import ChatTemplate
from .text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

_STEP_TOKENS = {"cuda": 8192, "cpu": 512}
_SPEC_TOKENS = 4


def start_engine(config: EngineConfig, share: Callable[[Intake], None] = lambda _: None) -> Engine:
    """`share` gets the intake before the weights load, so that a server can prepare meanwhile."""
    try:
        return _start(config, share)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"the GPU has too little free memory for {config.model} with these settings"
        ) from error


def _start(config: EngineConfig, share: Callable[[Intake], None]) -> Engine:
    began, device = time.monotonic(), _device(config.device)
    served = StoredModel.open(config.model, config.revision)
    length = _max_length(config, served.spec)
    memory.check_requested(config, length)
    template = ChatTemplate.load(served.tokenizer, config.chat_template)
    vocabulary = served.vocabulary()
    models = [served, *([served.draft(config.spec_model)] if config.spec_model else [])]
    weights = [model.weights(dummy=config.load_format == "dummy") for model in models]
    dtypes = [each.dtype if config.dtype == "auto" else DTYPES[config.dtype] for each in weights]
    grammars = _grammars(served.tokenizer, vocabulary)
    intake = Intake(served.tokenizer, template, vocabulary, length, config.max_num_seqs, grammars)
    share(intake)
    _log.info("Loading %s. The first start also compiles kernels, for about a minute", config.model)
    tokens = config.max_num_batched_tokens or _STEP_TOKENS[device.type]
    capacity = Capacity(config.max_num_seqs, tokens, length)
    decoders = [
        _decoder(config, device, length, model.spec, source, dtype)
        for model, source, dtype in zip(models, weights, dtypes, strict=True)
    ]
    runners, blocks = _runners(config, decoders, vocabulary, capacity)
    identity = fingerprint(
        folder=served.files.folder,
        weights_digest=weights[0].digest,
        chat_template=template.source if template else None,
        eos_ids=vocabulary.eos_ids,
        dtype=str(dtypes[0]),
        max_model_len=length,
        arithmetic=decoders[0].ops.arithmetic,
    )
    _log.info(
        "Loaded %s on %s in %.1f s: %s, a cache of %d tokens, fingerprint %s",
        *(config.model, device, time.monotonic() - began, dtypes[0], blocks * BLOCK, identity),
    )
    speculator = _speculator(config, runners, blocks)
    return Engine(runners[0], intake, identity, blocks, config.enable_prefix_caching, speculator)


def _decoder(
    config: EngineConfig,
    device: torch.device,
    length: int,
    spec: ModelSpec,
    weights: Weights,
    dtype: torch.dtype,
) -> Decoder:
    ops = open_ops(device, dtype, spec.heads, config.deterministic, config.threads)
    ops.activate()
    with progress("Loading weights", spec.layers) as done:
        return Loader(spec, ops, weights, dtype).decoder(length, done)


def _runners(
    config: EngineConfig, decoders: list[Decoder], vocabulary: Vocabulary, capacity: Capacity
) -> tuple[list[Runner], int]:
    """Runners with their kernels checked, their caches allocated and their graphs captured.

    Every cache has the same number of blocks, which is returned too.
    """
    device, runners = decoders[0].ops.device, []
    graphs = device.type == "cuda" and not config.enforce_eager
    for decoder in decoders:
        ladder = None
        if device.type == "cuda":
            uses = matrix_uses(decoder, sizes := Ladder(capacity.tokens))
            with progress("Checking kernels", len(uses)) as done:
                decoder.ops.choose_kernels(uses, done)
            ladder = sizes if config.deterministic or graphs else None
        runners.append(Runner(decoder, vocabulary, capacity, ladder))
    token_bytes = sum(decoder.ops.cache_bytes * decoder.spec.layers for decoder in decoders)
    steps = [runner.warm_up for runner in runners]
    blocks = memory.cache_blocks(config, device, capacity.length, token_bytes, steps)
    for runner in runners:
        runner.allocate(blocks)
        if graphs:
            calls = runner.graph_calls()
            with progress("Capturing CUDA graphs", len(calls)) as done:
                runner.graphs.capture(calls, done)
    return runners, blocks


def _speculator(config: EngineConfig, runners: list[Runner], blocks: int) -> Speculator | None:
    served = runners[0].decoder
    if config.spec_model:
        drafter: Drafter = DraftModel(runners[1], blocks, served)
    elif config.spec_method:
        drafter = Lookup()
    else:
        return None
    return Speculator(drafter, config.spec_tokens or _SPEC_TOKENS, served.ops.device.type)


def _grammars(tokenizer: Tokenizer | None, vocabulary: Vocabulary) -> Grammars | None:
    """A reply under a grammar ends by EOS, so there must be one that can be drawn."""
    eos_ids = [token for token in vocabulary.eos_ids if token < vocabulary.drawable]
    if tokenizer is None or not eos_ids:
        return None
    return Grammars(tokenizer.pieces, tokenizer.special, eos_ids, vocabulary.size)


def _device(name: str) -> torch.device:
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        return torch.device("cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= torch.cuda.device_count():
        raise StartupError(f"device is {name}, but torch sees {torch.cuda.device_count()} GPUs")
    if torch.version.hip or torch.cuda.get_device_capability(index) < (8, 0):
        raise StartupError("the GPU must be NVIDIA's, Ampere or later; --device cpu works anywhere")
    return torch.device("cuda", index)


def _max_length(config: EngineConfig, spec: ModelSpec) -> int:
    if config.max_model_len is not None and config.max_model_len > spec.max_positions:
        raise StartupError(
            f"max_model_len is {config.max_model_len}, but this model has only "
            f"{spec.max_positions} positions"
        )
    return config.max_model_len or spec.max_positions
