"""Which device a rank runs on, and how the ranks reach one another."""

import logging
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import torch

from ...kernels.ops import Ops, StartupError, open_ops
from ..checkpoint.config import one_line
from ..config import EngineConfig
from ..ranks.group import Place

_log = logging.getLogger(__name__)


def device_of(config: EngineConfig, place: Place) -> torch.device:
    """A machine's ranks take GPUs in order, from the one that `device` names."""
    name = config.device
    if name == "cpu" or not _has_gpu(name):
        if config.distributed_backend == "nccl":
            raise StartupError("distributed_backend is nccl, which needs GPUs")
        return torch.device("cpu")
    count = torch.cuda.device_count()
    first = int(name.partition(":")[2] or 0)
    if first >= count:
        raise StartupError(f"device is {name}, but torch sees {count} GPUs")
    if config.distributed_backend == "gloo":
        if not config.enforce_eager or config.kv_cache_tokens is None:
            raise StartupError(
                "gloo on GPUs passes through the host, and lets ranks share a GPU, "
                "so it needs --enforce-eager and --kv-cache-tokens"
            )
    elif first + place.local_ranks > count:
        raise StartupError(
            f"{place.local_ranks} ranks need a GPU each from cuda:{first} on, "
            f"but torch sees {count} GPUs"
        )
    index = first + place.local_rank % (count - first)
    if torch.version.hip or torch.cuda.get_device_capability(index) < (8, 0):
        raise StartupError("the GPU must be NVIDIA's, Ampere or later; --device cpu works anywhere")
    return torch.device("cuda", index)


def _has_gpu(name: str) -> bool:
    """Where there is none, `auto` takes the CPU, and says why if torch was built for a GPU."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return True
    built_for_one = torch.version.cuda is not None
    if caught:  # as when the driver is too old
        reason = one_line(str(caught[0].message).partition(" (Triggered internally")[0])
    elif built_for_one:
        reason = "it finds none, or no NVIDIA driver"
    else:
        reason = "it is a build without CUDA"
    problem = f"torch {torch.__version__} can use no GPU: {reason}"
    if name != "auto":
        raise StartupError(f"device is {name}, but {problem}")
    if built_for_one:
        _log.warning("Running on the CPU, since %s", problem)
    return False


@contextmanager
def warming_up(device: torch.device) -> Iterator[None]:
    """Meanwhile, a thread launches a GPU's first kernel. Start-up meets any failure again.

    For that launch CUDA makes its context and Triton hashes its own compiler, both without the GIL.
    """
    with ThreadPoolExecutor(1, "warm-up") as thread:
        if device.type == "cuda":
            thread.submit(_launch_one, open_ops(device, torch.bfloat16, "unchecked"))
        yield


def _launch_one(ops: Ops) -> None:
    first = ops.zeros((1,), torch.int32)  # `activate` would hold the GIL while it made the context
    ops.activate()
    ops.take_rows(ops.new_rows(1, 16), first).cpu()


def threads_of(config: EngineConfig, place: Place) -> int | None:
    """By default, a machine's ranks share its cores."""
    if config.threads is None and place.local_ranks > 1:
        return max(1, torch.get_num_threads() // place.local_ranks)
    return config.threads
