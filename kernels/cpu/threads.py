"""Numba's thread pool, whose size is fixed when Numba is first imported."""

import os
import sys

import torch

from ..errors import StartupError

_MIN_POOL = 8  # so that a later engine in this process may ask for more threads than the first


def start_threads(wanted: int | None) -> int:
    """Start a pool that is large enough, and return how many of its threads to use."""
    default = torch.get_num_threads()  # the physical cores, or OMP_NUM_THREADS
    if "numba" not in sys.modules:
        os.environ.setdefault("NUMBA_NUM_THREADS", str(max(wanted or 1, default, _MIN_POOL)))
    import numba

    numba.get_num_threads()
    torch.set_num_threads(default)  # torch shares the OpenMP setting that the pool has just changed
    pool = int(numba.config.NUMBA_NUM_THREADS)
    if wanted is not None and wanted > pool:
        raise StartupError(
            f"threads is {wanted}, but this process has a pool of {pool}: "
            f"set NUMBA_NUM_THREADS={wanted} before it starts"
        )
    return wanted or min(default, pool)
