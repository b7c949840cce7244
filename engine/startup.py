"""From options to a running engine. What can be refused cheaply is refused first."""

import logging
import time
from typing import Any

import torch

from ..kernels.ops import BLOCK, StartupError, open_ops
from ..sampler.sampler import Vocabulary
from .config import EngineConfig
from .engine import Engine
from .fingerprint import fingerprint
from .intake import Intake
from .model import memory
from .model.checkpoint import Checkpoint
from .model.decoder import Decoder, Loader
from .model.dummy import DummyWeights
from .model.families import ModelSpec, describe, parse_config
from .model.files import ModelFiles
from .model.runner import Capacity, Runner, matrix_uses
from .model.weights import Weights
from .progress import progress
from .schedule.padding import Ladder
from .text.chat import ChatTemplate
from .text.tokenizer import Tokenizer

_log = logging.getLogger(__name__)

_STEP_TOKENS = {"cuda": 8192, "cpu": 512}
_DTYPES = {"bfloat16": torch.bfloat16, "float16": torch.float16, "float32": torch.float32}


def start_engine(config: EngineConfig) -> Engine:
    try:
        return _start(config)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"the GPU has too little free memory for {config.model} with these settings"
        ) from error


def _start(config: EngineConfig) -> Engine:
    began, device = time.monotonic(), _device(config.device)
    files = ModelFiles.open(config.model, config.revision)
    spec = describe(parsed := parse_config(files.json("config.json")))
    length = _max_length(config, spec)
    memory.check_requested(config, length)
    tokenizer = Tokenizer.load(files.folder, parsed)
    template = ChatTemplate.load(tokenizer, config.chat_template)
    intake = Intake(tokenizer, template, _vocabulary(files, spec, tokenizer), length)
    weights = _weights(config, files)
    dtype = weights.dtype if config.dtype == "auto" else _DTYPES[config.dtype]
    _log.info("Loading %s. The first start also compiles kernels, for about a minute", config.model)
    ops = open_ops(device, dtype, spec.heads, config.deterministic, config.threads)
    ops.activate()
    with progress("Loading weights", spec.layers) as done:
        decoder = Loader(spec, ops, weights, dtype).decoder(length, done)
    tokens = config.max_num_batched_tokens or _STEP_TOKENS[device.type]
    capacity = Capacity(config.max_num_seqs, tokens, length)
    runner, blocks = _runner(config, decoder, intake.vocabulary, capacity)
    identity = fingerprint(
        folder=files.folder,
        weights_digest=weights.digest,
        chat_template=template.source if template else None,
        eos_ids=intake.vocabulary.eos_ids,
        dtype=str(dtype),
        max_model_len=length,
        arithmetic=ops.arithmetic,
    )
    _log.info(
        "Loaded %s on %s in %.1f s: %s, a cache of %d tokens, fingerprint %s",
        *(config.model, device, time.monotonic() - began, dtype, blocks * BLOCK, identity),
    )
    return Engine(runner, intake, identity, capacity, blocks, config.enable_prefix_caching)


def _runner(
    config: EngineConfig, decoder: Decoder, vocabulary: Vocabulary, capacity: Capacity
) -> tuple[Runner, int]:
    """A runner with its kernels checked, its cache allocated and its graphs captured."""
    ops, ladder = decoder.ops, None
    graphs = ops.device.type == "cuda" and not config.enforce_eager
    if ops.device.type == "cuda":
        uses = matrix_uses(decoder, sizes := Ladder(capacity.tokens))
        with progress("Checking kernels", len(uses)) as done:
            ops.choose_kernels(uses, done)
        ladder = sizes if config.deterministic or graphs else None
    runner = Runner(decoder, vocabulary, capacity, ladder)
    token_bytes = ops.cache_bytes * decoder.spec.layers
    blocks = memory.cache_blocks(config, ops.device, capacity.length, token_bytes, runner.warm_up)
    runner.allocate(blocks)
    if graphs:
        calls = runner.graph_calls()
        with progress("Capturing CUDA graphs", len(calls)) as done:
            runner.graphs.capture(calls, done)
    return runner, blocks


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


def _vocabulary(files: ModelFiles, spec: ModelSpec, tokenizer: Tokenizer | None) -> Vocabulary:
    sources = (
        files.json("generation_config.json").get("eos_token_id"),
        files.json("config.json").get("eos_token_id"),
        tokenizer.pretrained.eos_token_id if tokenizer else None,
    )
    given: Any = next((source for source in sources if source is not None), [])
    eos_ids = given if isinstance(given, list) else [given]
    if not all(type(token) is int and 0 <= token < spec.vocabulary for token in eos_ids):
        raise StartupError(f"eos_token_id is {given!r}, which is not in the model's vocabulary")
    drawable = min(spec.vocabulary, tokenizer.size) if tokenizer else spec.vocabulary
    return Vocabulary(spec.vocabulary, drawable, frozenset(eos_ids))


def _weights(config: EngineConfig, files: ModelFiles) -> Weights:
    if config.load_format != "dummy":
        return Checkpoint(files.weight_files())
    stored = files.json("config.json")
    name = stored.get("dtype") or stored.get("torch_dtype")
    return DummyWeights(_DTYPES.get(str(name), torch.bfloat16))
