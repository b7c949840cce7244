"""Start-up's first step: settle what the options leave open, and refuse what it can."""

import logging
from dataclasses import dataclass

import torch

from ...kernels.ops import StartupError, Wanted, open_ops
from ...sampler.sampler import Vocabulary
from ..checkpoint.weights import Weights
from ..config import EngineConfig
from ..model.families import FAMILIES
from ..ranks.group import Place
from ..run.runner import Capacity
from ..text.template import ChatTemplate
from . import memory
from .devices import device_of, threads_of, warming_up
from .stored import DTYPES, StoredModel

_log = logging.getLogger(__name__)

_STEP_TOKENS = {"cuda": 8192, "cpu": 512}
_OVERFLOW_FLOAT16 = "gemma2", "gemma3", "gemma3_text", "glm4"  # model types


@dataclass(frozen=True)
class Loadable:
    stored: StoredModel
    weights: Weights
    dtype: torch.dtype

    @property
    def dtype_name(self) -> str:
        return str(self.dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Resolved:
    config: EngineConfig
    place: Place
    device: torch.device
    served: Loadable
    draft: Loadable | None
    capacity: Capacity
    template: ChatTemplate | None
    vocabulary: Vocabulary

    @property
    def wanted(self) -> Wanted:
        usual: Wanted = "deterministic" if self.config.deterministic else "unchecked"
        return self.config.named_arithmetic or usual

    @property
    def threads(self) -> int | None:
        return threads_of(self.config, self.place)

    @property
    def uses_nccl(self) -> bool:
        return self.device.type == "cuda" and self.config.distributed_backend != "gloo"


def resolve(config: EngineConfig, place: Place) -> Resolved:
    """Weights are downloaded last, when nothing else is left to refuse."""
    device = device_of(config, place)
    with warming_up(device):
        return _resolve(config, place, device)


def _resolve(config: EngineConfig, place: Place, device: torch.device) -> Resolved:
    stored = StoredModel.open(config.model, config.revision, config.tokenizer, config.quantization)
    stored.spec.check_options(config.named_arithmetic, config.tensor_parallel_size)
    if config.has_lora and (kind := stored.config.model_type) not in FAMILIES:
        raise StartupError(f"{kind} takes the transformers route, which takes no LoRA adapter")
    if config.arithmetic == "hopper":  # its backend refuses a type or a GPU that cannot follow it
        dtype = DTYPES.get(config.dtype, torch.bfloat16)
        open_ops(device, dtype, "hopper", threads_of(config, place))
    if config.dtype == "float16":
        _check_float16(config, stored)
    tokens = config.max_num_batched_tokens or _STEP_TOKENS[device.type]
    capacity = Capacity(config.max_num_seqs, tokens, stored.max_length(config.max_model_len))
    memory.check_requested(config, capacity.length, stored.spec.has_windows)
    template = ChatTemplate.load(
        stored.tokenizer, config.chat_template, config.tool_call_parser, config.reasoning_parser
    )
    vocabulary = stored.vocabulary()
    guesser = None
    # A draft is small and changes no reply, so rank 0 runs the whole of it.
    if config.spec_model is not None and place.rank == 0:
        guesser = stored.draft(config.spec_model, capacity.length)
    served = _loadable(config, stored)
    if config.dtype == "auto" and config.named_arithmetic != "portable":
        _check_stored_type(config, device, served)
    draft = _loadable(config, guesser) if guesser else None
    return Resolved(config, place, device, served, draft, capacity, template, vocabulary)


def _loadable(config: EngineConfig, stored: StoredModel) -> Loadable:
    weights = stored.weights(dummy=config.load_format == "dummy")
    dtype = weights.dtype if config.dtype == "auto" else DTYPES[config.dtype]
    return Loadable(stored, weights, dtype)


def _check_stored_type(config: EngineConfig, device: torch.device, served: Loadable) -> None:
    on_gpu = device.type == "cuda"
    if served.dtype == torch.float16 and (on_gpu or config.arithmetic == "hopper"):
        _check_float16(config, served.stored)
    elif served.dtype == torch.float32 and on_gpu and config.arithmetic == "auto":
        _log.warning("fp32 weights use no tensor cores; --dtype bfloat16 is many times faster")


def _check_float16(config: EngineConfig, stored: StoredModel) -> None:
    """Activations take the weights' type, but for the portable arithmetic's, which are fp32."""
    kind = stored.config.model_type
    if kind in _OVERFLOW_FLOAT16 and config.named_arithmetic != "portable":
        raise StartupError(f"the activations of {kind} overflow float16: pass --dtype bfloat16")
