"""Flights are mapped again when a better model arrives. The service runs with a real Mosquitto on loopback."""

import shutil
from datetime import timedelta

import pytest

from edge_runtime.deployment.client import deploy_model, roll_back_model
from edge_runtime.deployment.orders import DeploymentRefusedError
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.reading_positions import read_reading_positions
from edge_runtime.sensors.cameras.registry import CAMERAS
from edge_runtime.service import remapping
from edge_runtime.service.pipeline import MappingPipeline
from edge_runtime.service.storage import Storage
from tests.support.builders import make_identity_model, write_file
from tests.support.camera_server import serve_card
from tests.support.cameras import (
    CaptureSpec,
    make_flight_line,
    make_panel_capture_spec,
    write_dji_capture,
    write_micasense_capture,
)
from tests.support.deployments import FLIGHT_DAY, compute_sha256, make_field_scope
from tests.support.in_process import ServiceThread
from tests.support.processes import Listener, wait_until

pytestmark = pytest.mark.slow

LAST_CAPTURE_NAME = "DJI_20260615030002_0002"  # of the first flight


@pytest.fixture(scope="module")
def captures(tmp_path_factory):
    """Return a directory with a panel capture, two captures of one field, and one of a field 2 km east."""
    directory = tmp_path_factory.mktemp("captures")
    write_dji_capture(directory / "panel", make_panel_capture_spec())
    for capture_spec in make_flight_line(2):
        write_dji_capture(directory / "first", capture_spec)
    write_dji_capture(directory / "second", CaptureSpec(3, seconds=1800, gps_error=(2000, 0)))
    return directory


class Device:
    """A service with its broker's URL and a listener."""

    def __init__(self, directory, captures, url, listener, service):
        self.directory = directory
        self.captures = captures
        self.url = url
        self.listener = listener
        self.service = service

    def add_captures(self, *names):
        for name in names:
            shutil.copytree(self.captures / name, self.directory / name)
            (self.directory / name).rename(self.directory / "card" / name)

    def deploy(self, content):
        return deploy_model(write_file(content, self.directory / "new.onnx"), self.url, "drone").message

    def get_sent_summaries(self, min_count=0):
        """Return the published summaries, or nothing while there are fewer than `min_count`."""
        summaries = self.listener.get_json_payloads("drone/summary")
        return summaries if len(summaries) >= min_count else []

    def wait_for_maps(self, last_sequence):
        """Wait until the service is idle at `last_sequence`, and return the held maps' summaries in time order."""
        self.listener.wait_for_status(
            lambda status: status["held"] and status["held"][-1][1] == last_sequence and not status["waiting"]
        )
        return [MapFile.open(path).summary for path in sorted(self.directory.glob("state/maps/*.tif"))]


@pytest.fixture
def device(directory, captures, mosquitto, deploy_settings):
    url = mosquitto().url
    # Captures are added by a rename. If they had to settle, a fast machine would finish remapping meanwhile.
    source = {"flight_end_seconds": 1, "settle_seconds": 0}
    settings = {"deploy": deploy_settings, "input": {"panel_reflectance": 0.5}, "source": source}
    with Listener(url) as listener, ServiceThread(directory, url, model=None, **settings) as service:
        yield Device(directory, captures, url, listener, service)


def test_only_the_flight_of_the_models_field_is_replaced_and_rolled_back(device):
    device.add_captures("panel", "first", "second")
    rankings = device.wait_for_maps(3)
    content = make_identity_model("100 * NDRE", scope=make_field_scope())
    assert "for the field at 37.0000, 127.0000; inputs to map again: 2" in device.deploy(content)
    summaries = device.wait_for_maps(5)
    assert [summary.unit for summary in summaries] == ["SPAD", "SPAD", ""]
    assert [summary.calibration for summary in summaries] == ["panel"] * 3
    held_maps = map(MapFile.open, sorted(device.directory.glob("state/maps/*.tif")))
    assert [len(read_reading_positions(map_file)) for map_file in held_maps] == [4, 4, 0]
    device.listener.wait_for_status(lambda status: status["ended_sequence"] == 5)
    roll_back_model(device.url, "drone")
    assert [summary.model_sha256 for summary in device.wait_for_maps(7)] == [rankings[0].model_sha256] * 3
    sent = wait_until(lambda: device.get_sent_summaries(min_count=7))
    assert [summary["replaces"] for summary in sent[3:]] == [summary.id for summary in rankings[:2] + summaries[:2]]
    for summary, ranking in zip(sent[5:], rankings, strict=False):
        assert ranking.id in (summary["id"], *summary.get("also_replaces", ()))


def test_model_of_a_distant_day_leaves_a_flight_in_spad(device):
    device.add_captures("panel", "first")
    device.wait_for_maps(2)
    device.deploy(make_identity_model("100 * NDRE"))
    device.wait_for_maps(4)
    later_scope = make_field_scope(day=FLIGHT_DAY + timedelta(days=60))
    assert "map again" not in device.deploy(make_identity_model("90 * NDRE", scope=later_scope))


def test_flight_waits_for_its_card_and_gets_its_pruned_panel_back(device, new_model, monkeypatch):
    monkeypatch.setattr(remapping, "_REPLAN_SECONDS", 0.2)
    device.add_captures("panel", "first")
    device.wait_for_maps(2)
    device.service.stop()
    for directory in device.directory.glob("state/panels/*"):
        shutil.rmtree(directory)
    path = min(device.directory.glob("card/first/*"))
    moved_path = path.rename(device.directory / "moved")
    device.service.start()
    assert "map again" not in device.deploy(new_model)
    device.listener.wait_for_status(lambda status: "1 of its 2 captures are no longer" in str(status["problems"]))
    moved_path.rename(path)
    assert [summary.unit for summary in device.wait_for_maps(4)] == ["SPAD", "SPAD"]
    device.listener.wait_for_status(lambda status: not status["problems"])


def test_calibrated_map_is_never_replaced_by_an_uncalibrated_one(device, new_model):
    device.add_captures("panel", "first")
    summaries = device.wait_for_maps(2)
    device.service.stop()
    for directory in [*device.directory.glob("state/panels/*"), device.directory / "card/panel"]:
        shutil.rmtree(directory)
    device.service.start()
    device.deploy(new_model)
    device.listener.wait_for_status(lambda status: "panel shot is no longer" in str(status["problems"]))
    assert device.wait_for_maps(2) == summaries


def test_model_of_another_panel_reflectance_is_refused_until_the_profile_agrees(device):
    device.add_captures("panel", "first")
    device.wait_for_maps(2)
    content = make_identity_model("100 * NDRE", scope=make_field_scope(panel=(0.48,) * 4))
    with pytest.raises(DeploymentRefusedError, match=r"given as 0\.5, but was 0\.48"):
        device.deploy(content)
    device.service.stop()
    profile_path = device.directory / "profile.toml"
    profile_path.write_text(profile_path.read_text().replace("reflectance = 0.5", "reflectance = 0.48"))
    device.service.start()
    device.deploy(content)
    assert [summary.unit for summary in device.wait_for_maps(4)] == ["SPAD", "SPAD"]


class Killed(BaseException):
    """Ends the service's thread, as no handler catches it."""


@pytest.mark.parametrize(("owner", "step"), [(Storage, "delete_map"), (MappingPipeline, "_queue_map")])
def test_interrupted_remapping_resumes_behind_a_new_capture(device, new_model, owner, step):
    device.add_captures("panel", "first")
    device.wait_for_maps(2)
    calls = []

    def kill_service(*_):
        calls.append(step)
        raise Killed

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(owner, step, kill_service)
        device.deploy(new_model)
        wait_until(lambda: calls)
        with pytest.raises(Killed):
            device.service.stop()
    device.add_captures("second")
    device.service.start()
    wait_until(lambda: [summary["source"] for summary in device.get_sent_summaries()].count(LAST_CAPTURE_NAME) == 2)
    device.service.stop()
    held = [MapFile.open(path).summary for path in device.directory.glob("state/maps/*.tif")]
    assert [summary.model_sha256 for summary in held] == [compute_sha256(new_model)] * 3
    sent = device.get_sent_summaries()
    replaced_ids = {
        map_id for summary in sent for map_id in (summary.get("replaces"), *summary.get("also_replaces", ()))
    }
    assert {summary["id"] for summary in sent} - replaced_ids == {summary.id for summary in held}
    assert sent[-1]["source"] == LAST_CAPTURE_NAME


def test_flight_that_starts_over_the_next_field_is_not_split_and_is_corrected_at_its_end(device):
    south_model, north_model = (
        make_identity_model(f"{100 + index} * NDRE", scope=make_field_scope(north=north, half_width=4))
        for index, north in enumerate([-26, -4])
    )
    device.deploy(south_model)
    device.deploy(north_model)
    device.add_captures("first")  # 18 m and 6 m south of the origin
    device.wait_for_maps(4)
    summaries = wait_until(lambda: device.get_sent_summaries(min_count=4))
    expected = [compute_sha256(south_model)] * 2 + [compute_sha256(north_model)] * 2
    assert [summary["model_sha256"] for summary in summaries] == expected


@pytest.mark.parametrize("route", ["deployed", "swapped"])
def test_model_that_the_first_capture_does_not_suit_gives_way(
    directory, mosquitto, deploy_settings, profile_model, route
):
    url = mosquitto().url
    content = make_identity_model("blue / red", CAMERAS["rededge"])
    with Listener(url) as listener, ServiceThread(directory, url, deploy=deploy_settings):
        if route == "deployed":
            result = deploy_model(write_file(content, directory / "new.onnx"), url, "drone")
            assert "the first capture will check its bands" in result.message
        else:
            write_file(content, directory / "model.onnx")
        listener.wait_for_status(lambda status: status["model_sha256"] == compute_sha256(content))
        write_dji_capture(directory / "card", CaptureSpec(1))
        status = listener.wait_for_status(lambda status: status["held"])
        assert status["model_sha256"] == compute_sha256(profile_model)
        assert "does not suit the camera" in str(status["problems"])
        assert status["set_aside"] == 0


def test_captures_are_fetched_again_from_the_camera(directory, mosquitto, deploy_settings):
    url = mosquitto().url
    write_micasense_capture(directory / "sd/0000SET/000", CaptureSpec(1))
    content = make_identity_model("nir / red", CAMERAS["rededge"])
    with (
        serve_card(directory / "sd", []) as camera_url,
        Listener(url) as listener,
        ServiceThread(
            directory, url, model=None, deploy=deploy_settings, source={"folder": None, "micasense": camera_url}
        ),
    ):
        listener.wait_for_status(lambda status: status["held"] == [[1, 1]])
        deploy_model(write_file(content, directory / "new.onnx"), url, "drone")
        listener.wait_for_status(lambda status: status["held"] == [[2, 2]])
    (path,) = directory.glob("state/maps/*.tif")
    assert MapFile.open(path).summary.model_sha256 == compute_sha256(content)
