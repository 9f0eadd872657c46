"""Converts MAVLink messages to telemetry. Times are from the autopilot's clock, never from a message's arrival."""

import math
from collections import deque
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any

from edge_runtime.core.errors import InputError
from edge_runtime.sensors.autopilot.clock import BootClock, TrackPoint
from edge_runtime.sensors.autopilot.telemetry import Telemetry, TelemetrySample, TelemetryStream

MAX_LOG_BYTES = 500_000_000
MAV_AUTOPILOT_INVALID = 8
_MAV_COMP_ID_AUTOPILOT1 = 1
_MAV_TYPE_GENERIC = 0
# The vehicles in MAV_TYPE. The others are ground stations, antenna trackers, gimbals, cameras and other peripherals.
_VEHICLE_TYPES = frozenset([*range(1, 5), *range(7, 18), *range(19, 26), 28, 29, 35, 43, 47])
_GPS_FIX_TYPE_3D = 3
_REBOOT_SECONDS = 5  # a smaller step back in uptime is a reordered message
_MAX_UNDATED_SAMPLES = 2000


def import_mavutil() -> Any:
    """Return pymavlink's `mavutil`, or raise InputError if the optional dependency is not installed."""
    try:
        from pymavlink import mavutil
    except ImportError:
        raise InputError('MAVLink needs its extra; run pip install ".[mavlink]"') from None
    return mavutil


def _is_vehicle_heartbeat(message: Any) -> bool:
    """Return whether a vehicle sent the heartbeat `message`.

    The `autopilot` field alone is insufficient: a RedEdge sends 1 with the generic type, and an antenna tracker 3.
    """
    if message.autopilot == MAV_AUTOPILOT_INVALID:
        return False
    if message.type == _MAV_TYPE_GENERIC:
        return bool(message.get_srcComponent() == _MAV_COMP_ID_AUTOPILOT1)
    return message.type in _VEHICLE_TYPES


@dataclass
class _VehicleState:
    clock: BootClock = field(default_factory=BootClock)
    uptime: float | None = None
    has_fix: bool = True


class TelemetryRecorder:
    """Collects the telemetry of one autopilot from a link that other systems and components share.

    Attributes
    ----------
    autopilot : tuple of int, or None
        The system and component id of the first sender that has both a vehicle's heartbeat and a position.
    """

    def __init__(self) -> None:
        self.telemetry = Telemetry()
        self.autopilot: tuple[int, int] | None = None
        self._vehicles: dict[tuple[int, int], _VehicleState] = {}
        self._undated_samples: deque[tuple[TelemetryStream, TelemetrySample]] = deque(maxlen=_MAX_UNDATED_SAMPLES)

    def handle_message(self, message: Any) -> None:
        """Record one MAVLink message. Samples are buffered until the autopilot's boot time in UTC is known."""
        message_type = message.get_type()
        sender = (message.get_srcSystem(), message.get_srcComponent())
        if message_type == "HEARTBEAT" and _is_vehicle_heartbeat(message):
            self._vehicles.setdefault(sender, _VehicleState())
        vehicle = self._vehicles.get(sender)
        if vehicle is None or self.autopilot not in (None, sender):
            return
        match message_type:
            case "GPS_RAW_INT":
                vehicle.has_fix = message.fix_type >= _GPS_FIX_TYPE_3D
                if vehicle.has_fix and vehicle.uptime is not None:
                    vehicle.clock.add_gps_fix(message.time_usec, message.lat / 1e7, message.lon / 1e7, vehicle.uptime)
            case "SYSTEM_TIME":
                uptime = self._update_uptime(vehicle, message)
                vehicle.clock.add_system_time(message.time_unix_usec, uptime)
            case "GLOBAL_POSITION_INT":
                self.autopilot = sender
                self._add_position(vehicle, message)
            case "ATTITUDE":
                self._add_attitude(vehicle, message)
        if self._undated_samples and (boot_time := vehicle.clock.get_boot_time()) is not None:
            while self._undated_samples:
                stream, sample = self._undated_samples.popleft()
                stream.add_sample(sample._replace(time=boot_time + sample.time))

    def describe_missing_messages(self) -> str | None:
        """Return the first kind of message that a pose needs and that has not arrived, or None."""
        if not self._vehicles:
            return "HEARTBEAT of a vehicle"
        if not self.autopilot:
            return "GLOBAL_POSITION_INT"
        if self.telemetry.positions.samples:
            return None if self.telemetry.attitudes.samples else "ATTITUDE"
        if self._vehicles[self.autopilot].clock.get_boot_time() is None:
            return "UTC time in SYSTEM_TIME or GPS_RAW_INT"
        return "GLOBAL_POSITION_INT with a 3-D fix"

    def _update_uptime(self, vehicle: _VehicleState, message: Any) -> float:
        """Return the uptime of `message` in seconds. A reboot resets the vehicle's clock."""
        uptime: float = message.time_boot_ms / 1e3
        if vehicle.uptime is not None and uptime < vehicle.uptime - _REBOOT_SECONDS:
            vehicle.clock = BootClock()
            self._undated_samples.clear()
        vehicle.uptime = uptime
        return uptime

    def _add_position(self, vehicle: _VehicleState, message: Any) -> None:
        uptime = self._update_uptime(vehicle, message)
        if vehicle.has_fix and (message.lat or message.lon):
            point = TrackPoint(uptime, message.lat / 1e7, message.lon / 1e7)
            vehicle.clock.add_position(point)
            values = (point.latitude, point.longitude, message.alt / 1e3, message.relative_alt / 1e3)
            self._undated_samples.append((self.telemetry.positions, TelemetrySample(uptime, values)))

    def _add_attitude(self, vehicle: _VehicleState, message: Any) -> None:
        uptime = self._update_uptime(vehicle, message)
        angles = (message.yaw, message.pitch, message.roll)
        if self.autopilot and math.isfinite(sum(angles)):
            self._undated_samples.append((self.telemetry.attitudes, TelemetrySample(uptime, angles)))


def read_telemetry_log(path: Path) -> Telemetry:
    """Read the autopilot's positions and attitudes from a ground station's `.tlog`."""
    if not path.is_file():
        raise InputError(f"--telemetry {path}: no such file")
    status = path.stat()
    if status.st_size > MAX_LOG_BYTES:
        raise InputError(f"{path} is over the limit of {MAX_LOG_BYTES // 10**6} MB")
    if path.suffix.lower() != ".tlog":
        raise InputError(f"{path}: give a ground station's .tlog; the autopilot's own .bin and .ulg are not read")
    return _parse_log(path, status.st_mtime_ns)


@lru_cache(maxsize=1)  # the service asks once for each capture
def _parse_log(path: Path, _modified_ns: int) -> Telemetry:
    recorder = TelemetryRecorder()
    with closing(import_mavutil().mavlogfile(str(path), robust_parsing=True)) as log:
        while message := log.recv_msg():
            recorder.handle_message(message)
    if missing_message := recorder.describe_missing_messages():
        raise InputError(f"{path}: it needs an autopilot's time, position and attitude, but has no {missing_message}")
    return recorder.telemetry
