"""How the CPU kernels are compiled and cached, and how many threads run them."""

import hashlib
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
from numpy.typing import NDArray

from ..errors import StartupError
from ..folders import cache_folder

Array: TypeAlias = NDArray[Any]
Scalar: TypeAlias = Any  # a machine number inside a kernel, where Numba's rules apply, not Python's
Function = TypeVar("Function", bound=Callable[..., Any])

_MIN_POOL = 8  # so that a later engine in this process may ask for more threads than the first


def inline(function: Function) -> Function:
    """A scalar helper, merged into its caller so that the caller's loop can be vectorised."""
    return cast(Function, numba.njit(error_model="numpy", forceinline=True)(function))


def helper(function: Function) -> Function:
    return cast(Function, numba.njit(error_model="numpy")(function))


def kernel(function: Function) -> Function:
    """An entry point, cached on disk."""
    return _cached(function, parallel=False)


def parallel_kernel(function: Function) -> Function:
    return _cached(function, parallel=True)


def _cached(function: Function, parallel: bool) -> Function:
    # Numba notices a change only in the function's own file. A folder named after all the sources
    # keeps it from loading a kernel that was compiled with older helpers or constants.
    usual, numba.config.CACHE_DIR = numba.config.CACHE_DIR, _folder()
    try:
        options = {"error_model": "numpy", "nogil": True, "cache": True, "parallel": parallel}
        return cast(Function, numba.njit(**options)(function))
    finally:
        numba.config.CACHE_DIR = usual


@cache
def _folder() -> str:
    here = Path(__file__).parent
    sources = sorted([*here.glob("*.py"), *here.parent.glob("*.py")])
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    return str(cache_folder() / "numba" / digest.hexdigest()[:16])


def reserve_threads(threads: int | None) -> int:
    """Make Numba's pool large enough for `threads`, and return the number to use."""
    cores = int(numba.config.NUMBA_DEFAULT_NUM_THREADS)
    try:
        numba.threading_layer()
    except ValueError:  # the pool has not started, so its size can still change
        os.environ.setdefault("NUMBA_NUM_THREADS", str(max(threads or 1, cores, _MIN_POOL)))
        numba.config.reload_config()
    pool = int(numba.config.NUMBA_NUM_THREADS)
    if threads is not None and threads > pool:
        raise StartupError(
            f"threads is {threads}, but this process has a pool of {pool}: "
            f"set NUMBA_NUM_THREADS={threads} before it starts"
        )
    return threads or min(cores, pool)
