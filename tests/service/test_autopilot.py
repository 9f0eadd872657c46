"""Poses from an autopilot's live telemetry and from its logs."""

import socket
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
from pymavlink.dialects.v20 import common as mavlink

from edge_runtime.mapping.map_file import MapFile
from edge_runtime.sensors.autopilot.mavlink import TelemetryRecorder, read_telemetry_log
from edge_runtime.sensors.autopilot.telemetry import Telemetry, TelemetrySample
from edge_runtime.sensors.cameras.registry import CAMERAS
from edge_runtime.sensors.capture import Capture
from edge_runtime.sensors.options import InputOptions
from tests.support.builders import make_identity_model, write_file
from tests.support.cameras import (
    FLIGHT_START_TIME,
    CaptureSpec,
    make_flight_line,
    make_panel_capture_spec,
    write_micasense_capture,
)
from tests.support.captures import read_captures
from tests.support.commands import (
    SHARED_DATA_DIRECTORY,
    invoke_cli,
    requires_shared_data,
    run_cli_expecting_error,
    run_cli_json,
)
from tests.support.flights import iter_autopilot_messages, measure_max_position_error, write_tlog
from tests.support.processes import Listener, make_service_process, wait_until

pytestmark = pytest.mark.slow


@pytest.fixture
def model_path(tmp_path):
    write_micasense_capture(tmp_path / "card", make_panel_capture_spec(code="RP02-1234567-SC"))
    return write_file(make_identity_model("100 * nir", bands=CAMERAS["rededge"], unit="%"), tmp_path / "model.onnx")


def find_free_udp_port():
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_live_telemetry_georeferences_captures_and_falls_back_on_tags(tmp_path, model_path, mosquitto):
    broker = mosquitto()
    port = find_free_udp_port()
    received_messages = []
    capture_specs = make_flight_line(4, yaw_error=20, gps_error=(3, -2))
    capture_specs[1] = replace(capture_specs[1], sun=2.2, sensor_shade=1 / 2.2)
    profile = {
        "input": {"panel_reflectance": 0.5},
        "map": {"mask": "none", "support": "0"},
        "mavlink": {"address": f"udpin:127.0.0.1:{port}"},
    }
    with (
        Listener(broker.url) as listener,
        make_service_process(tmp_path, broker.url, **profile) as service,
        socket.socket(type=socket.SOCK_DGRAM) as autopilot_socket,
    ):
        service.wait_for_log("the autopilot sends no")
        autopilot_socket.connect(("127.0.0.1", port))
        autopilot_socket.settimeout(60)
        for start, stop in ((-1, 3), (5.5, 7)):  # it is silent for the third capture
            for _, packet in iter_autopilot_messages(start, stop):
                autopilot_socket.send(packet)
        service.wait_for_log("no longer: the autopilot")
        for capture_spec in capture_specs:
            write_micasense_capture(tmp_path / "card", capture_spec)
        wait_until(lambda: len(listener.get_json_payloads("/summary")) == 4)
        while not any(message.get_type() == "STATUSTEXT" for message in received_messages):
            received_messages += mavlink.MAVLink(None).parse_buffer(autopilot_socket.recv(1000))
    maps = [MapFile.open(path) for path in sorted(tmp_path.glob("state/maps/*.tif"))]
    assert ["by the autopilot's" in map_file.summary.placement for map_file in maps] == [True, True, False, True]
    assert "the camera's tags, as the autopilot gave nothing" in maps[2].summary.placement
    assert max(measure_max_position_error(maps[index], 8) for index in (0, 2, 3)) < 1
    assert {message.get_type() for message in received_messages} == {"HEARTBEAT", "STATUSTEXT"}
    assert received_messages[-1].text == "spadmap: saturated, so lower the exposure"
    assert received_messages[-1].get_srcSystem() == 7


@pytest.mark.parametrize(
    ("capture_spec", "flight_options", "options"),
    [
        (CaptureSpec(seconds=3, yaw=35, yaw_error=20), {"yaw": 35}, {}),
        (CaptureSpec(seconds=3, yaw=125, yaw_error=-90), {"yaw": 35}, {"camera_turn": 90, "gimbal": True}),
        (CaptureSpec(seconds=3 + 18, yaw_error=20), {}, {}),  # its clock keeps GPS time
    ],
)
def test_telemetry_log_georeferences_capture(tmp_path, model_path, capture_spec, flight_options, options):
    write_micasense_capture(tmp_path / "card", capture_spec)
    log_path = write_tlog(tmp_path / "f.tlog", iter_autopilot_messages(0, 25, **flight_options))
    options = options | {
        "telemetry": log_path,
        "model": model_path,
        "panel_reflectance": 0.5,
        "mask": "none",
        "support": 0,
    }
    summary = run_cli_json("map", tmp_path / "card", out=tmp_path / "m.tif", **options)
    assert summary["captured_at"].startswith("2026-06-15T03:00:0")
    assert measure_max_position_error(MapFile.open(tmp_path / "m.tif"), 8) < 0.5


@pytest.fixture
def map_options(tmp_path, model_path):
    write_micasense_capture(tmp_path / "card", CaptureSpec(east=60, seconds=3))
    return {"model": model_path, "panel_reflectance": 0.5, "out": tmp_path / "m.tif"}


def test_invalid_telemetry_options_are_rejected(tmp_path, model_path, map_options):
    card = tmp_path / "card"
    noise_path = tmp_path / "noise.tlog"
    noise_path.write_bytes(np.random.default_rng(0).bytes(50_000))
    assert "it needs an autopilot's" in run_cli_expecting_error("map", card, telemetry=noise_path, **map_options)
    assert "ground station's .tlog" in run_cli_expecting_error("map", card, telemetry=model_path, **map_options)
    assert "no --telemetry" in run_cli_expecting_error("map", card, gimbal=True, **map_options)


def test_log_of_another_flight_is_not_applied(tmp_path, map_options):
    log_path = write_tlog(tmp_path / "f.tlog", iter_autopilot_messages(0, 6))
    assert (
        "was somewhere else" in run_cli_json("map", tmp_path / "card", telemetry=log_path, **map_options)["placement"]
    )


def test_foreign_senders_lost_fix_and_reboot_give_no_false_pose():
    recorder = TelemetryRecorder()
    parser = mavlink.MAVLink(None)
    autopilot = mavlink.MAVLink(None, 7, 1)

    def receive_packets(*packets):
        for message in parser.parse_buffer(b"".join(packets)):
            recorder.handle_message(message)

    def build_flight_packets(start, stop):
        return [packet for _, packet in iter_autopilot_messages(start, stop)]

    gimbal = mavlink.MAVLink(None, 7, 154)
    receive_packets(
        gimbal.heartbeat_encode(26, 8, 0, 0, 4).pack(gimbal),
        *build_flight_packets(0, 2),
        gimbal.attitude_encode(601_000, 1, 1, 1, 0, 0, 0).pack(gimbal),
    )
    receive_packets(autopilot.gps_raw_int_encode(0, 1, *[0] * 8).pack(autopilot), *build_flight_packets(2, 5))
    receive_packets(*(autopilot.attitude_encode(boot, 1, 1, 1, 0, 0, 0).pack(autopilot) for boot in (100, 300)))
    assert recorder.telemetry.interpolate_pose(FLIGHT_START_TIME.timestamp() + 1).tilt == pytest.approx(0)
    assert recorder.telemetry.interpolate_pose(FLIGHT_START_TIME.timestamp() + 3.5) is None


def test_check_reports_silent_autopilot_and_invalid_address(tmp_path, model_path, mosquitto):
    url = mosquitto().url
    for address, expected_error in (
        (f"udpin:127.0.0.1:{find_free_udp_port()}", "FAIL  autopilot: the autopilot sends no"),
        ("/usr/bin/true", "mavlink.address"),
    ):
        make_service_process(tmp_path, url, mavlink={"address": address})
        assert expected_error in invoke_cli(["run", tmp_path / "profile.toml"], {"check": True}).output


@requires_shared_data
def test_public_log_matches_its_published_values():
    telemetry = read_telemetry_log(SHARED_DATA_DIRECTORY / "drone/mavlink-log/vtol.tlog")
    times, values = (np.array(part) for part in zip(*telemetry.positions.samples, strict=True))
    # A few messages come before the autopilot's first heartbeat.
    assert 0 <= times[0] - 1533737145.465009 < 3
    assert values[0] == pytest.approx([-35.3629904, 149.1649392, 587.85, 6.75], abs=0.1, rel=1e-6)
    assert np.diff(times).min() > 0
    assert np.diff(times).max() == pytest.approx(3.4, abs=0.1)
    assert values[:, 3].max() == pytest.approx(63, abs=1)
    angles = [sample.values[2] for sample in telemetry.attitudes.samples]
    assert np.degrees(np.abs(angles).max()) == pytest.approx(48, abs=1)
    assert telemetry.interpolate_pose(times[np.diff(times).argmax()] + 1) is None
    # In cruise, the heading differs from the track only by the wind correction angle.
    pairs = [(telemetry.interpolate_pose(time), telemetry.interpolate_pose(time + 0.4)) for time in times[::5]]
    poses = [pair for pair in pairs if None not in pair]
    north = np.array([end.latitude - start.latitude for start, end in poses])
    east = np.array([(end.longitude - start.longitude) * np.cos(np.radians(start.latitude)) for start, end in poses])
    metres_per_degree = 111_195
    steps = (north + 1j * east) * metres_per_degree
    headings = np.array([start.rotation[0, 0] + 1j * start.rotation[1, 0] for start, _ in poses])
    assert np.median(np.abs(np.angle((steps / headings)[np.abs(steps) > 6], deg=True))) < 10


@pytest.mark.parametrize("clock_offset", [0, 18])
def test_camera_clock_offset_is_detected_between_close_flight_lines(tmp_path, clock_offset):
    def get_capture_spec(seconds):
        line, line_seconds = divmod(seconds, 20)
        return CaptureSpec(east=12 * line, north=6 * (20 - line_seconds if line % 2 else line_seconds))

    telemetry = Telemetry()
    capture = read_captures(write_micasense_capture(tmp_path, CaptureSpec()))[0]
    for seconds in np.arange(0, 100, 0.2):
        telemetry.positions.add_sample(
            TelemetrySample(FLIGHT_START_TIME.timestamp() + seconds, (*get_capture_spec(seconds).position, 140, 40))
        )
        telemetry.attitudes.add_sample(TelemetrySample(FLIGHT_START_TIME.timestamp() + seconds, (0, 0, 0)))
    for seconds in np.arange(1.1, 98, 1.5):
        pose = replace(
            capture.pose, **dict(zip(("latitude", "longitude"), get_capture_spec(seconds).position, strict=True))
        )
        frames = (
            replace(frame, pose=pose, time=FLIGHT_START_TIME + timedelta(seconds=seconds + clock_offset))
            for frame in capture.frames
        )
        actual = telemetry.apply_pose(Capture(tuple(frames)), InputOptions())
        assert actual.time == FLIGHT_START_TIME + timedelta(seconds=seconds)
