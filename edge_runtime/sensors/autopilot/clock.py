"""The offset between an autopilot's uptime, which stamps its positions and attitudes, and UTC."""

import statistics
from collections import deque
from typing import NamedTuple

from edge_runtime.core.geodesy import compute_displacement

_MIN_UNIX_MICROSECONDS = 10**15  # September 2001; MAVLink tells a Unix time from an uptime by its magnitude
_MIN_SPEED = 2.0  # m/s; at a lower speed, 0.3 m of GPS noise is over 0.15 s
_MAX_FIX_AGE_SECONDS = 1.0  # several times a receiver's latency and its period of 0.2 s
_MAX_ESTIMATE_COUNT = 61  # a minute of GPS_RAW_INT at PX4's lowest default rate


class TrackPoint(NamedTuple):
    """A position in degrees at a time in seconds: UTC for a GPS fix, and uptime for a fused position."""

    time: float
    latitude: float
    longitude: float


class BootClock:
    """Estimates the UTC time at which the autopilot booted.

    SYSTEM_TIME states it exactly, but PX4's radio link does not stream that message. There, GPS_RAW_INT gives the UTC
    time of a fix, with no uptime and an unknown latency. The uptime of the fix is then the one at which the fused track
    passed the fix's position. Until the aircraft moves, it is the uptime of the message before the fix.
    """

    def __init__(self) -> None:
        self._stated_boot_time: float | None = None
        self._track_estimates: deque[float] = deque(maxlen=_MAX_ESTIMATE_COUNT)
        self._order_estimates: deque[float] = deque(maxlen=_MAX_ESTIMATE_COUNT)
        self._pending_fix: TrackPoint | None = None
        self._last_position: TrackPoint | None = None

    def get_boot_time(self) -> float | None:
        """Return the boot time in Unix seconds, or None if no message has held a UTC time."""
        if self._stated_boot_time is not None:
            return self._stated_boot_time
        estimates = self._track_estimates or self._order_estimates
        return statistics.median(estimates) if estimates else None

    def add_system_time(self, unix_microseconds: int, uptime: float) -> None:
        """Record a SYSTEM_TIME, with `uptime` in seconds. It is ignored if the autopilot has no UTC time yet."""
        if unix_microseconds >= _MIN_UNIX_MICROSECONDS:
            self._stated_boot_time = unix_microseconds / 1e6 - uptime

    def add_gps_fix(self, microseconds: int, latitude: float, longitude: float, last_uptime: float) -> None:
        """Record a GPS_RAW_INT. It is ignored if `microseconds` is an uptime, as it is on ArduPilot."""
        if microseconds >= _MIN_UNIX_MICROSECONDS:
            self._pending_fix = TrackPoint(microseconds / 1e6, latitude, longitude)
            self._order_estimates.append(self._pending_fix.time - last_uptime)

    def add_position(self, position: TrackPoint) -> None:
        """Record a fused position, and match the GPS fix that came since the previous one to the track between them."""
        if self._pending_fix and self._last_position:
            fix_uptime = _find_passing_time(self._last_position, position, self._pending_fix)
            if fix_uptime is not None:
                self._track_estimates.append(self._pending_fix.time - fix_uptime)
        self._pending_fix = None
        self._last_position = position


def _find_passing_time(start: TrackPoint, end: TrackPoint, fix: TrackPoint) -> float | None:
    """Return the uptime at which the line from `start` to `end` is nearest to `fix`, or None if that is uncertain."""
    duration = end.time - start.time
    if not 0 < duration <= 2 * _MAX_FIX_AGE_SECONDS:
        return None
    velocity = _compute_displacement(start, end) / duration
    if abs(velocity) < _MIN_SPEED:
        return None
    # The real part is the time along the track, and the imaginary part the distance across it, also in seconds.
    delay = _compute_displacement(start, fix) / velocity
    return start.time + delay.real if abs(delay - duration / 2) <= _MAX_FIX_AGE_SECONDS + duration / 2 else None


def _compute_displacement(start: TrackPoint, end: TrackPoint) -> complex:
    """Return metres east as the real part, and metres north as the imaginary part."""
    return complex(*compute_displacement((start.longitude, start.latitude), (end.longitude, end.latitude)))
