"""How the CPU kernels are compiled and cached."""

import hashlib
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias, TypeVar, cast

import numba
from numpy.typing import NDArray

from ..folders import cache_folder

Array: TypeAlias = NDArray[Any]
Scalar: TypeAlias = Any  # a machine number inside a kernel, where Numba's rules apply, not Python's
Function = TypeVar("Function", bound=Callable[..., Any])


def inline(function: Function) -> Function:
    """A scalar helper, merged into its caller so that the caller's loop can be vectorised."""
    return cast(Function, numba.njit(error_model="numpy", forceinline=True)(function))


def helper(function: Function) -> Function:
    """Callable only from kernels. Leaving out Python's entry points shortens the compile."""
    wrappers = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
    return cast(Function, numba.njit(error_model="numpy", **wrappers)(function))


def kernel(function: Function) -> Function:
    """An entry point, cached on disk."""
    return _cached(function, parallel=False)


def parallel_kernel(function: Function) -> Function:
    return _cached(function, parallel=True)


def _cached(function: Function, parallel: bool) -> Function:
    # Numba notices a change only in the function's own file. A folder named after all the sources
    # keeps it from loading a kernel that was compiled with older helpers or constants.
    usual = numba.config.CACHE_DIR
    numba.config.CACHE_DIR = _folder()
    try:
        options = {"error_model": "numpy", "nogil": True, "cache": True, "parallel": parallel}
        return cast(Function, numba.njit(**options)(function))
    finally:
        numba.config.CACHE_DIR = usual


@cache
def _folder() -> str:
    here = Path(__file__).parent
    sources = sorted([*here.rglob("*.py"), *here.parent.glob("*.py")])
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources))
    return str(cache_folder() / "numba" / digest.hexdigest()[:16])
