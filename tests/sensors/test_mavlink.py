"""The identification of the autopilot in a MAVLink log, and its clock without SYSTEM_TIME."""

import numpy as np
import pytest
from pymavlink.dialects.v20 import common as mavlink

from edge_runtime.core.errors import InputError
from edge_runtime.sensors.autopilot.mavlink import read_telemetry_log
from tests.support.cameras import FLIGHT_START_TIME, CaptureSpec
from tests.support.flights import iter_autopilot_messages, write_tlog

START_MICROSECONDS = round(1e6 * FLIGHT_START_TIME.timestamp())
METRES_PER_DEGREE = 111_195


@pytest.mark.parametrize(
    ("system", "component", "vehicle_type", "autopilot", "has_position"),
    [
        pytest.param(7, 100, 0, 1, False, id="RedEdge"),
        pytest.param(7, 154, 26, 3, False, id="gimbal"),
        pytest.param(7, 154, 0, 0, True, id="generic gimbal"),
        pytest.param(2, 1, 5, 3, True, id="antenna tracker"),
        pytest.param(255, 190, 6, 0, True, id="ground station"),
        pytest.param(7, 191, 2, 3, False, id="companion with the vehicle's type"),
    ],
)
def test_earlier_heartbeat_of_another_sender_is_ignored(
    tmp_path, system, component, vehicle_type, autopilot, has_position
):
    sender = mavlink.MAVLink(None, system, component)
    messages = [
        sender.heartbeat_encode(vehicle_type, autopilot, 0, 0, 4),
        sender.system_time_encode(START_MICROSECONDS, 5000),
        sender.attitude_encode(5000, 1, 1, 1, 0, 0, 0),
    ]
    if has_position:
        messages.append(sender.global_position_int_encode(5000, 10**8, 10**8, 0, 0, 0, 0, 0, 0))
    other_packets = [(START_MICROSECONDS, message.pack(sender)) for message in messages]
    packets = [*other_packets, *iter_autopilot_messages(0, 2), *other_packets, *iter_autopilot_messages(2, 4)]
    actual = read_telemetry_log(write_tlog(tmp_path / "shared.tlog", packets))
    expected = read_telemetry_log(write_tlog(tmp_path / "alone.tlog", iter_autopilot_messages(0, 4)))
    assert actual.positions.samples == expected.positions.samples
    assert actual.attitudes.samples == expected.attitudes.samples


def generate_px4_messages(speed, latency, *, start=0, uptime=600, has_utc=True):
    """Yield 20 s of a flight north: attitude at 10 Hz, position at 5 Hz, and a late, noisy GPS fix at 1 Hz."""
    sender = mavlink.MAVLink(None, 1, 1)
    rng = np.random.default_rng(0)

    def encode_position(north):
        return [round(1e7 * degrees) for degrees in CaptureSpec(north=north).position]

    for step in range(200):
        seconds = start + step / 10
        boot_ms = 1000 * uptime + 100 * step
        messages = [sender.attitude_encode(boot_ms, 0, 0, 0, 0, 0, 0)]
        if step % 2 == 0:
            position = encode_position(speed * seconds)
            messages.append(sender.global_position_int_encode(boot_ms, *position, 140_000, 40_000, 0, 0, 0, 0))
        if step % 10 == 0:
            fix_time = START_MICROSECONDS + round(1e6 * (seconds - latency)) if has_utc else 1000 * boot_ms
            position = encode_position(speed * (seconds - latency) + rng.normal(0, 0.3))
            messages.insert(0, sender.heartbeat_encode(2, 12, 0, 0, 4))
            messages.append(sender.gps_raw_int_encode(fix_time, 3, *position, 140_000, 80, 120, 0, 0, 14))
        for message in messages:
            yield START_MICROSECONDS, message.pack(sender)


def compute_position_error(telemetry, speed, seconds):
    pose = telemetry.interpolate_pose(FLIGHT_START_TIME.timestamp() + seconds)
    return abs(pose.latitude - CaptureSpec(north=speed * seconds).position[0]) * METRES_PER_DEGREE


@pytest.mark.parametrize(("speed", "latency"), [(0, 0.1), (5, 0), (12, 0.3)])
def test_px4_log_without_system_time_gives_true_positions(tmp_path, speed, latency):
    telemetry = read_telemetry_log(write_tlog(tmp_path / "px4.tlog", generate_px4_messages(speed, latency)))
    # At 12 m/s the latency alone would give 3.6 m.
    assert max(compute_position_error(telemetry, speed, seconds) for seconds in np.arange(3, 19, 0.7)) < 0.3


def test_px4_clock_restarts_after_a_reboot(tmp_path):
    messages = [*generate_px4_messages(8, 0.2), *generate_px4_messages(8, 0.2, start=100, uptime=30)]
    telemetry = read_telemetry_log(write_tlog(tmp_path / "px4.tlog", messages))
    assert max(compute_position_error(telemetry, 8, seconds) for seconds in (10, 110)) < 0.3


def test_log_without_utc_names_the_missing_messages(tmp_path):
    path = write_tlog(tmp_path / "uptime.tlog", generate_px4_messages(5, 0, has_utc=False))
    with pytest.raises(InputError, match="no UTC time in SYSTEM_TIME or GPS_RAW_INT"):
        read_telemetry_log(path)
