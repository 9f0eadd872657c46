"""The size at which benchmarks run. CI runs each one tiny, to show that it still works."""

import os

TINY_VARIABLE = "SPADMAP_BENCH_TINY"
IS_TINY = bool(os.environ.get(TINY_VARIABLE))


def select_size[Size](full: Size, *, tiny: Size) -> Size:
    """Return `tiny` if the environment variable `TINY_VARIABLE` is set, or else `full`."""
    return tiny if IS_TINY else full
