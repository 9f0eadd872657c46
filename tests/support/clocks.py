"""Clocks to inject in place of `time.monotonic`."""

import time

_ACCELERATION = 20


class ManualClock:
    """A clock that advances only when `advance` is called."""

    def __init__(self):
        self._seconds = 1000.0  # a monotonic clock's origin is arbitrary

    def __call__(self):
        return self._seconds

    def advance(self, seconds):
        self._seconds += seconds


def read_accelerated_clock():
    """Return an accelerated time, which shortens the status and retransmission intervals of an end-to-end test."""
    return _ACCELERATION * time.monotonic()
