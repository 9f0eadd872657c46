"""Decides from a device's status whether its flights have finished."""

import math
from collections.abc import Set
from itertools import chain

from edge_runtime.mqtt.control import Status

# For a device that does not report the end of a flight. It equals the default of `source.flight_end_seconds`.
QUIET_SECONDS = 120


def find_finish_time(status: Status, status_time: float | None, received_sequences: Set[int], now: float) -> float:
    """Return a time such that each flight of a device whose field map has not changed since then has finished.

    Parameters
    ----------
    status : Status
        The device's latest status. A will is no evidence, because the drone may only be out of range.
    status_time : float or None
        When that status arrived, or None if the broker had retained it.
    received_sequences : set of int
        The maps that have arrived from the outbox in `status`.
    now : float
        The current time in seconds, on the clock of `status_time`.

    Returns
    -------
    float
        `now` if every flight has finished, and -inf if none is known to have.
    """
    held_sequences = (sequence for first, last in status.held for sequence in range(first, last + 1))
    has_all_maps = all(sequence in received_sequences for sequence in chain(held_sequences, status.awaiting))
    if status.state == "offline" or status.waiting or status.remapping or not has_all_maps:
        return -math.inf
    if status.state == "stopped":
        # Without an outbox it is `spadmap publish`, which may run again for the next capture.
        return now if status.outbox else now - QUIET_SECONDS
    if status.version:
        has_ended = status.ended_sequence is not None and max(received_sequences, default=0) <= status.ended_sequence
        return now if has_ended else -math.inf
    return -math.inf if status_time is None else status_time - QUIET_SECONDS
