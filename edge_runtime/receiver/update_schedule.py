"""Shares the receiver's time between the field maps of its devices and the assembly of arriving maps."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from edge_runtime.core.clock import Clock

_MIN_PAUSE_SECONDS = 2  # between two updates of one device
_PAUSE_RATIO = 2  # of the pause to the duration of the update, which so takes at most a third of the time


class UpdateSchedule:
    """Selects the device whose field maps are written next.

    One device's updates take at most a third of the time. While maps wait to be assembled, so do all updates together.
    An update includes every map that has arrived, so a longer pause delays a field map but loses nothing.
    """

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._due_times: dict[str, float] = {}
        self._shared_due_time = -math.inf

    def select_device(self, pending_devices: Iterable[str], has_backlog: bool) -> str | None:
        """Return the one of `pending_devices` that has been due for longest, or None if none is due."""
        now = self._clock()
        if has_backlog and now < self._shared_due_time:
            return None
        due_devices = (device for device in pending_devices if self._get_due_time(device) <= now)
        return min(due_devices, key=self._get_due_time, default=None)

    @contextmanager
    def measure_update(self, device: str) -> Iterator[None]:
        """Time the block, which updates `device`, and schedule the next updates."""
        started_at = self._clock()
        yield
        ended_at = self._clock()
        pause_seconds = _PAUSE_RATIO * (ended_at - started_at)
        self._shared_due_time = ended_at + pause_seconds
        self._due_times[device] = ended_at + max(pause_seconds, _MIN_PAUSE_SECONDS)

    def _get_due_time(self, device: str) -> float:
        return self._due_times.get(device, -math.inf)
