"""Settings that limit the process's memory use. The allocator's settings have no effect without glibc."""

import ctypes
import gc
import platform

GDAL_CACHE_BYTES = 16 * 2**20  # GDAL's default is 5 % of the machine's memory
INITIAL_GC_THRESHOLD = 400_000  # allocations before the first collection; importing the libraries makes fewer
_LONG_RUN_GC_THRESHOLD = 10_000  # allocations between collections
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None

# The parameter numbers of mallopt(3).
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8

_TRIM_THRESHOLD_BYTES = 128 << 20  # free heap memory up to this size is not returned to the system
_MMAP_THRESHOLD_BYTES = 32 << 20  # smaller allocations come from the heap


def configure_allocator() -> None:
    """Make malloc retain freed memory, so that each window reuses the previous window's.

    Requesting that memory from the system again took a sixth of a map's time.
    """
    if _GLIBC:
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, _TRIM_THRESHOLD_BYTES)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, _MMAP_THRESHOLD_BYTES)
        _GLIBC.mallopt(_M_ARENA_MAX, 1)


def release_freed_memory() -> None:
    """Return free heap pages to the system, so that fragmentation does not accumulate over weeks."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def configure_gc_for_long_run() -> None:
    """Exclude the existing objects from garbage collection. Call it after the libraries are imported."""
    gc.freeze()
    gc.set_threshold(_LONG_RUN_GC_THRESHOLD)
