"""Decide how large the cache is. `max_model_len` never shrinks to fit: start-up refuses instead."""

import contextlib
from bisect import bisect_left
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil
import torch

from ...kernels.ops import BLOCK, Layout, StartupError
from ..config import EngineConfig
from ..errors import CacheTooSmall
from ..schedule.blocks import blocks_for
from ..schedule.cache import blocks_in, peak_of

Steps = Sequence[Callable[[], None]]

_GIB = 2**30
_CPU_DEFAULT = 2 * _GIB  # unless one sequence needs more; its pages are touched only when used
_CUDA_CONTEXT = 3 * _GIB // 2  # the most that the driver and libraries are taken to hold for us
_GRAPHS = 3 * _GIB // 4  # captured graphs and library workspaces, which come after the cache
_LASTING = 0.95  # the share of the spare memory that the next start is taken to find again


def check_requested(config: EngineConfig, max_length: int, has_windows: bool) -> None:
    """What can be refused before any weight is loaded. With windows, a sequence may need less."""
    tokens = config.kv_cache_tokens
    if tokens is not None and tokens < max_length and not has_windows:
        raise CacheTooSmall(max_length, tokens, tokens, "--kv-cache-tokens")


def cache_pages(
    config: EngineConfig,
    device: torch.device,
    max_length: int,
    layouts: Sequence[Layout],
    largest_steps: Steps,
    local_ranks: int = 1,
) -> int:
    """Run each model's largest step once, and size the caches from what that leaves.

    The size is in pages of 64 tokens. The first layout is the served model's.
    """
    if device.type == "cuda":
        spare = _spare_on_gpu(config.gpu_memory_utilization, largest_steps)
        remedy = "--gpu-memory-utilization"
    else:
        for step in largest_steps:
            step()
        spare = _spare_on_host() // local_ranks
        remedy = "the machine's free memory"
    if _bytes(layouts, 1, max_length) > spare:
        longest = _longest(lambda length: _bytes(layouts, 1, length) <= spare, max_length)
        safe = _longest(lambda length: _bytes(layouts, 1, length) <= spare * _LASTING, max_length)
        raise CacheTooSmall(max_length, longest, safe, remedy)
    served = layouts[0]
    fitting = _most(lambda pages: _bytes(layouts, pages, max_length) <= spare, spare)
    if config.kv_cache_tokens is not None:
        return _requested(config.kv_cache_tokens, served, max_length, fitting, remedy)
    if device.type == "cuda":
        return fitting
    useful = config.max_num_seqs * peak_of(served, max_length)
    allowed = min(_CPU_DEFAULT, spare // 2)
    wanted = _most(lambda pages: _bytes(layouts, pages, 0) <= allowed, _pages_for(served, useful))
    return min(max(wanted, _pages_for(served, peak_of(served, max_length))), fitting)


def _requested(tokens: int, served: Layout, max_length: int, fitting: int, remedy: str) -> int:
    blocks = blocks_in(served, blocks_for(tokens))
    if peak_of(served, max_length) > blocks:
        longest = _longest(lambda length: peak_of(served, length) <= blocks, max_length)
        raise CacheTooSmall(max_length, longest, longest, "--kv-cache-tokens")
    if blocks_for(tokens) > fitting:
        raise StartupError(
            f"kv_cache_tokens is {tokens}, but only {fitting * BLOCK} tokens fit: "
            f"lower it, or raise {remedy}"
        )
    return blocks_for(tokens)


def _bytes(layouts: Sequence[Layout], pages: int, length: int) -> int:
    """Of caches that each hold a sequence of `length`, with their scratch blocks."""
    return sum((blocks_in(each, pages, length) + 1) * each.block_bytes for each in layouts)


def _pages_for(layout: Layout, blocks: int) -> int:
    return 1 + _most(lambda pages: blocks_in(layout, pages) < blocks, blocks)


def _longest(fits: Callable[[int], bool], max_length: int) -> int:
    """The longest context of whole pages that fits, or 0."""
    return BLOCK * _most(lambda pages: fits(pages * BLOCK), blocks_for(max_length))


def _most(fits: Callable[[int], bool], limit: int) -> int:
    """The largest count from 1 to `limit` that fits, or 0."""
    return bisect_left(range(1, limit + 1), True, key=lambda count: not fits(count))


def is_short(weight_bytes: int, local_ranks: int) -> bool:
    """Whether each rank's weights would leave too little of the host's memory for the rest."""
    return weight_bytes * local_ranks > _spare_on_host() * 3 // 4


def _spare_on_host() -> int:
    spare = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container's limit, unless it reads "max"
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        ours = psutil.Process().memory_info()
        spare = min(spare, limit - (ours.rss - ours.shared))  # a file's pages can be given up
    return spare


def _spare_on_gpu(utilization: float, largest_steps: Steps) -> int:
    working = 0
    for step in largest_steps:  # each model's graphs keep their own working memory
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        step()
        working += torch.cuda.memory_reserved() - before
    torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved()
    free, total = torch.cuda.mem_get_info()
    ours = held + min(total - free - held, _CUDA_CONTEXT)
    graphs = _GRAPHS * len(largest_steps)
    # The quarter is for the fragments that steps of many sizes leave.
    return min(int(total * utilization) - ours, free) - working * 5 // 4 - graphs
