"""`spadmap deploy` and the service, with a real Mosquitto on loopback."""

import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pytest

from edge_runtime.core.errors import DeliveryError
from edge_runtime.deployment.client import deploy_model
from edge_runtime.deployment.keys import create_key
from edge_runtime.mqtt.deployment import Order, Query, Report
from edge_runtime.mqtt.topics import MAX_MESSAGE_BYTES
from tests.support.builders import write_file
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.deployments import compute_sha256, make_large_model
from tests.support.in_process import ServiceThread
from tests.support.links import BreakingLink
from tests.support.processes import Listener, make_service_process, wait_until

pytestmark = pytest.mark.slow


def get_chunk_offsets(listener):
    return [int(topic.rpartition("/")[2]) for topic, _ in list(listener.messages) if "/deploy/chunk/" in topic]


@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_command_deploys_refuses_and_rolls_back(directory, mosquitto, deploy_settings, profile_model, version):
    url = mosquitto("max_packet_size 5000").url if version == "5" else mosquitto().url
    content = make_large_model(100_000)
    path = write_file(content, directory / "new.onnx")
    options = {"mqtt": url, "device": "drone", "mqtt_version": version}
    create_key(directory / "other.key")
    with Listener(url) as listener, ServiceThread(directory, url, deploy=deploy_settings, mqtt={"version": version}):
        assert "not signed by a key" in run_cli_expecting_error("deploy", path, key=directory / "other.key", **options)
        listener.wait_for_status(lambda status: "(unsigned)" in str(status["problems"]))
        assert f"{compute_sha256(content)[:12]} is in use" in run_cli("deploy", path, **options).stdout
        status = listener.wait_for_status(lambda status: status["model_sha256"] == compute_sha256(content))
        assert [model["origin"] for model in status["models"]] == ["deployed", "profile"]
        assert status["problems"] == []
        assert "rolled back" in run_cli("deploy", rollback=True, **options).stdout
        recorded_messages = [(topic, payload) for topic, payload in listener.messages if "/deploy/" in topic]
        for topic, payload in recorded_messages:
            if not topic.endswith("/report") and b'"rollback"' not in payload:
                listener.client.publish(topic, payload, qos=1)
        status = listener.wait_for_status(lambda status: "(replayed)" in str(status["problems"]))
        assert status["model_sha256"] == compute_sha256(profile_model)
    assert max(len(payload) for _, payload in recorded_messages) < MAX_MESSAGE_BYTES
    for subtopic, message_type in (("order", Order), ("query", Query), ("report", Report)):
        jsonschema.validate(listener.get_json_payloads(f"/deploy/{subtopic}")[-1], message_type.model_json_schema())


def test_transfer_resumes_when_both_links_break(directory, mosquitto, deploy_settings):
    broker = mosquitto()
    content = make_large_model(250_000)
    with (
        BreakingLink(broker.port, 110_000) as sender_link,
        BreakingLink(broker.port, 90_000) as device_link,
        ServiceThread(directory, device_link.url, deploy=deploy_settings),
    ):
        result = deploy_model(write_file(content, directory / "new.onnx"), sender_link.url, "drone")
    assert result.sha256 == compute_sha256(content)
    assert sender_link.break_count >= 2
    assert device_link.break_count >= 2


def test_chunks_shrink_until_they_pass_a_link_that_breaks_sooner(directory, mosquitto, deploy_settings):
    broker = mosquitto()
    content = make_large_model(8000)
    with BreakingLink(broker.port, 7500) as link, ServiceThread(directory, broker.url, deploy=deploy_settings):
        result = deploy_model(write_file(content, directory / "new.onnx"), link.url, "drone", timeout_seconds=180)
    assert result.sha256 == compute_sha256(content)


def test_sender_waits_for_the_device_and_resumes_after_its_kill(directory, mosquitto, deploy_settings):
    url = mosquitto().url
    content = make_large_model(1_000_000)
    service = make_service_process(directory, url, deploy=deploy_settings)
    stages = []
    offsets_before_kill = []

    def kill_service_once(progress):
        stages.append(progress.stage)
        if progress.received_bytes > 200_000 and not offsets_before_kill:
            service.kill()
            offsets_before_kill.extend(get_chunk_offsets(listener))
            service.start()

    path = write_file(content, directory / "new.onnx")
    with Listener(url) as listener, ThreadPoolExecutor(1) as executor:
        future = executor.submit(deploy_model, path, url, "drone", timeout_seconds=180, on_progress=kill_service_once)
        wait_until(lambda: listener.get_json_payloads("/deploy/query"))
        with service:
            assert future.result().sha256 == compute_sha256(content)
    assert stages[0] == "waiting"
    assert min(get_chunk_offsets(listener)[len(offsets_before_kill) :]) >= 200_000


def test_absent_device_times_out(directory, mosquitto, key_path):
    options = {"mqtt": mosquitto().url, "device": "drone", "timeout": 0.3}
    error = run_cli_expecting_error("deploy", directory / "model.onnx", **options)
    assert "no progress for 0.3 s: drone has not answered" in error


def test_stop_event_ends_the_wait(directory, mosquitto, key_path):
    stop_event = threading.Event()
    stop_event.set()
    with pytest.raises(DeliveryError, match="stopped"):
        deploy_model(directory / "model.onnx", mosquitto().url, "drone", stop_event=stop_event)


@pytest.mark.parametrize(
    ("config_line", "expected_error"),
    [("allow_anonymous false", "refused the connection"), ("acl_file {acl}", "refused spadmap/v1/drone/deploy/#")],
)
def test_broker_refusal_ends_the_command(directory, mosquitto, key_path, config_line, expected_error):
    url = mosquitto(config_line.format(acl=write_file(b"topic read #\n", directory / "acl"))).url
    assert expected_error in run_cli_expecting_error("deploy", directory / "model.onnx", mqtt=url, device="drone")
