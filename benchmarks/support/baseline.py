"""transformers' `generate` on the same shapes: random bf16 weights, SDPA, one batch."""

import statistics
import time
from contextlib import nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel

from .shapes import SHAPES
from .traffic import Request, fresh, shortened

WORKLOADS = "single", "batch32", "prefill"  # their requests are all of one size

# cuDNN's attention builds a plan for each new length, and so for every step of a decode.
_DECODING = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def build_model(name: str) -> PreTrainedModel:
    """Made on the GPU if there is one. Only `from_pretrained` swaps in kernels from the Hub."""
    config = AutoConfig.for_model(**SHAPES[name])
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, attn_implementation="sdpa"
        )
    model.generation_config.eos_token_id = None  # as `ignore_eos`
    return model.eval()


def generate(
    model: PreTrainedModel, prompts: list[list[int]], tokens: int, **options: Any
) -> list[list[int]]:
    """`tokens` new tokens after prompts of one length. `options` are `generate`'s own."""
    ids = torch.tensor(prompts, device=model.device)
    with sdpa_kernel(_DECODING) if tokens > 1 else nullcontext():
        whole = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=tokens, **options
        )
    assert whole.shape[1] == ids.shape[1] + tokens
    return whole[:, ids.shape[1] :].tolist()


def median_seconds(model: PreTrainedModel, workload: str, runs: int = 1) -> float:
    _seconds(model, shortened(fresh(workload), tokens=4))
    return statistics.median(_seconds(model, fresh(workload)) for _ in range(runs))


def _seconds(model: PreTrainedModel, batch: list[Request]) -> float:
    prompts = [ids for ids, _ in batch]
    fields = batch[0][1]
    options: dict[str, Any] = {"do_sample": False}
    if temperature := fields["temperature"]:  # its default top-k is 50, and the workloads have none
        options = {"do_sample": True, "temperature": temperature, "top_k": 0}
    began = time.perf_counter()
    generate(model, prompts, fields["max_tokens"], **options)
    return time.perf_counter() - began
