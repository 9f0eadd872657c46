"""The decorators that compile hot loops with numba."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numba

from edge_runtime.core.kernel_cache import LazyCache, VerifiedCache


def _compile_lazily(
    function: Callable[..., Any], cache_type: type[VerifiedCache] | None, **options: Any
) -> Callable[..., Any]:
    """Return a dispatcher that compiles `function` on first use. It releases the GIL, and gives NaN for 0/0."""
    options |= {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher: Any = numba.njit(**options)(function)
    # No kernel needs a numba extension, and the search for them reads the metadata of every installed package.
    dispatcher._compilation_chain_init_hook = lambda: None
    if cache_type:
        with suppress(RuntimeError):  # no cache directory is writable, so each process compiles again
            dispatcher._cache = cache_type(function)
    return dispatcher


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop that allocates no array and calls no NumPy function.

    Without numba's runtime (NRT), it compiles and loads several times as fast.
    """
    return _compile_lazily(function, LazyCache, _nrt=False)


def compile_inner_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile like `compile_kernel`, for a function that only other kernels call."""
    return _compile_lazily(function, None, _nrt=False, no_cpython_wrapper=True)


def compile_inlined_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile like `compile_inner_kernel`, and inline the function, whose arrays would take long to pass."""
    return _compile_lazily(function, None, _nrt=False, no_cpython_wrapper=True, forceinline=True)


def compile_allocating_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a loop that may allocate arrays. It loads slowly, so use it for code that few maps need."""
    return _compile_lazily(function, VerifiedCache)


def compile_fastmath_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile like `compile_allocating_kernel`, but allow sums to be reordered so that they vectorise.

    Never use it for a map's features.
    """
    return _compile_lazily(function, VerifiedCache, fastmath=True)
