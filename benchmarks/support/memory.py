"""Peak memory while some work runs, in bytes."""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import psutil
import torch

GIB = 2**30
_PERIOD = 0.05  # seconds between looks at resident memory

T = TypeVar("T")


@dataclass(frozen=True)
class GpuPeak:
    in_use: int  # on the whole card, as the driver counts it
    allocated: int  # to torch's tensors
    total: int


def with_gpu_peak(work: Callable[[], T]) -> tuple[T, GpuPeak | None]:
    """None without a GPU. Nothing runs beside the work, so its time is undisturbed."""
    if not torch.cuda.is_initialized():
        return work(), None
    torch.cuda.reset_peak_memory_stats()
    result = work()
    free, total = torch.cuda.mem_get_info()
    given_back = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
    return result, GpuPeak(total - free + given_back, torch.cuda.max_memory_allocated(), total)


def with_resident_peak(work: Callable[[], T]) -> tuple[T, int]:
    """This process's, as seen by a thread that looks now and then."""
    process = psutil.Process()
    finished = threading.Event()
    seen = [process.memory_info().rss]

    def watch() -> None:
        while not finished.wait(_PERIOD):
            seen.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        return work(), max(*seen, process.memory_info().rss)
    finally:
        finished.set()
        watcher.join()
