"""Which device a rank runs on, and how the ranks reach one another."""

import torch

from ...kernels.ops import StartupError
from ..config import EngineConfig
from ..ranks.group import Place


def device_of(config: EngineConfig, place: Place) -> torch.device:
    """A machine's ranks take GPUs in order, from the one that `device` names."""
    name = config.device
    count = torch.cuda.device_count()
    if name == "cpu" or (name == "auto" and not torch.cuda.is_available()):
        if config.distributed_backend == "nccl":
            raise StartupError("distributed_backend is nccl, which needs GPUs")
        return torch.device("cpu")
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


def threads_of(config: EngineConfig, place: Place) -> int | None:
    """By default, a machine's ranks share its cores."""
    if config.threads is None and place.local_ranks > 1:
        return max(1, torch.get_num_threads() // place.local_ranks)
    return config.threads
