"""The source of time for timeouts and retry intervals, which tests replace."""

from collections.abc import Callable

type Clock = Callable[[], float]
"""Returns monotonic seconds from an arbitrary origin, as `time.monotonic` does."""
