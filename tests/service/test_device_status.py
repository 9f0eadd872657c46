"""A device's status, its delivery policy and its name, with a real Mosquitto on loopback."""

import json
import shutil
import socket

import pytest

from edge_runtime import __version__
from edge_runtime.mqtt.control import Instance
from edge_runtime.service.name_conflicts import NameConflictDetector
from tests.support.builders import make_identity_model, write_file
from tests.support.cameras import CaptureSpec, make_panel_capture_spec, write_dji_capture
from tests.support.fault_injection import add_capture
from tests.support.in_process import ServiceThread, run_service
from tests.support.processes import Listener, wait_until, write_profile


@pytest.fixture
def directory(tmp_path):
    write_file(make_identity_model("100 * NDRE"), tmp_path / "model.onnx")
    (tmp_path / "card").mkdir()
    return tmp_path


@pytest.mark.slow
def test_status_gives_version_models_last_capture_and_panel(directory, mosquitto):
    url = mosquitto().url
    with Listener(url) as listener, ServiceThread(directory, url, input={"panel_reflectance": 0.5}) as service:
        status = listener.wait_for_status(lambda status: status["panel"]["state"] == "missing")
        assert status["version"] == __version__
        assert status["last_capture"] is None
        assert [(model["origin"], model["unit"]) for model in status["models"]] == [("profile", "SPAD")]
        write_dji_capture(directory / "card", make_panel_capture_spec())
        listener.wait_for_status(lambda status: status["panel"]["state"] == "ready")
        write_dji_capture(directory / "card", CaptureSpec(1))
        listener.wait_for_status(lambda status: status["panel"]["state"] == "used")
        write_dji_capture(directory / "card", CaptureSpec(2, seconds=86400))
        listener.wait_for_status(lambda status: status["panel"]["state"] == "missing")
        service.stop()
        listener.wait_for_status(lambda status: status["state"] == "stopped")
        service.start()
        status = listener.wait_for_status(lambda status: status["state"] == "online")
        assert status["last_capture"]["captured_at"].startswith("2026-06-16T03:00")
        assert status["ended_sequence"] is None


@pytest.mark.slow
def test_unconfirmed_maps_are_kept_until_any_receiver_confirms_them(directory, mosquitto):
    url = mosquitto().url
    for number in (1, 2):
        add_capture(directory / "card", number)
    with Listener(url) as listener, ServiceThread(directory, url, disk_budget_mb=0.2):
        status = listener.wait_for_status(lambda status: status["state"] == "paused" and not status["backlog"])
        assert status["held"] == [[1, 1]]
        assert status["undelivered"] == 1
        assert status["awaiting"] == [1]
        receipt = {"receiver": "anyone", "outbox": status["outbox"], "sequences": [1]}
        listener.client.publish("spadmap/v1/drone/receipt", json.dumps(receipt), qos=1)
        listener.wait_for_status(lambda status: status["held"] == [[2, 2]])


@pytest.mark.slow
def test_acknowledgement_of_the_broker_is_enough_if_the_profile_says_so(directory, mosquitto):
    url = mosquitto().url
    for number in (1, 2):
        add_capture(directory / "card", number)
    with Listener(url) as listener, ServiceThread(directory, url, disk_budget_mb=0.2, mqtt={"delivery": "broker"}):
        status = listener.wait_for_status(lambda status: status["held"] == [[2, 2]] and not status["backlog"])
        assert status["undelivered"] == 0
        assert status["unconfirmed"] == 1
        assert "nobody confirmed" in status["problems"][0]


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"version": "3.1.1", "client_id": "fixed"}], ids=["default", "3.1.1"])
def test_cloned_device_is_named_and_both_stay_connected(directory, mosquitto, tmp_path_factory, settings):
    broker = mosquitto()
    with ServiceThread(directory, broker.url, mqtt=settings):
        pass
    clone_directory = shutil.copytree(directory, tmp_path_factory.mktemp("clone") / "device")

    def find_statuses_by_outbox():
        statuses = [status for status in listener.get_json_payloads("/status") if status.get("name_conflict")]
        by_outbox = {status["outbox"]: status for status in statuses[-4:]}
        return len(by_outbox) == 2 and first_status["outbox"] not in by_outbox and by_outbox

    with Listener(broker.url) as listener, ServiceThread(directory, broker.url, mqtt=settings):
        first_status = listener.wait_for_status(lambda status: status["state"] == "online")
        assert first_status["name_conflict"] == []  # its own earlier run is no conflict
        with run_service(write_profile(clone_directory, broker.url, mqtt=settings)):
            for status in wait_until(find_statuses_by_outbox).values():
                assert status["name_conflict"] == [socket.gethostname()] * 2
                assert "2 devices are named drone" in str(status["problems"])
            connection_count = broker.log.count("New client connected")
            announcement_count = len(listener.get_json_payloads("/instance"))
            wait_until(lambda: len(listener.get_json_payloads("/instance")) >= announcement_count + 2)
            assert broker.log.count("New client connected") == connection_count


def test_name_conflict_ends_when_the_other_device_is_silent(clock):
    detector = NameConflictDetector("outbox", clock)
    detector.handle_announcement(detector.poll_announcement())
    assert detector.poll_announcement() is None
    detector.handle_announcement(Instance(id="other", host="second-host", outbox="other"))
    assert detector.conflicting_hosts == (socket.gethostname(), "second-host")
    clock.advance(61)
    assert detector.conflicting_hosts == ()
