"""The receiver's JSON API, health check and metrics."""

import pytest
from fastapi.testclient import TestClient
from prometheus_client.parser import text_string_to_metric_families

from edge_runtime.mqtt.broker import Broker
from edge_runtime.receiver.receiver import Receiver
from edge_runtime.web.access import AccessPolicy
from edge_runtime.web.api import build_api_router
from edge_runtime.web.receiver_source import ReceiverSource
from edge_runtime.web.server import PageExtension, build_application
from tests.support.clocks import read_accelerated_clock
from tests.support.processes import Listener
from tests.support.replay import ReplayDevice, prepare_flight, run_until

pytestmark = pytest.mark.slow

SECRET = "s" * 22


def open_client(receiver):
    extension = PageExtension(routers=[build_api_router(receiver)])
    application = build_application(
        ReceiverSource(receiver.output_directory, receiver.map_index, receiver.subscriber),
        AccessPolicy(SECRET),
        extension,
    )
    return TestClient(application, base_url="http://localhost", headers={"Authorization": f"Bearer {SECRET}"})


def read_metrics(client):
    families = text_string_to_metric_families(client.get("/metrics").text)
    return {(sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples}


def test_api_serves_fields_devices_and_metrics(tmp_path, mosquitto):
    broker = mosquitto()
    with (
        Listener(broker.url) as listener,
        Receiver(Broker(url=broker.url), tmp_path / "out", clock=read_accelerated_clock) as receiver,
    ):
        client = open_client(receiver)
        device = ReplayDevice(listener.client)
        device.send_flight(prepare_flight(tmp_path, "b"))
        device.send_status(has_ended=True, undelivered=2)
        (field,) = run_until(receiver, lambda: client.get("/api/v1/fields?state=complete").json()["fields"])
        field_url = f"/api/v1/fields/{field['device']}/{field['id']}"
        assert [(row["id"], row["mean"]) for row in client.get(field_url).json()["rows"]] == [
            ("west", 40),
            ("=east", 40),
        ]
        assert client.get("/api/v1/fields?device=other").json() == {"fields": []}
        assert client.get("/api/v1/fields/drone/other").status_code == 404
        (description,) = client.get("/api/v1/devices").json()["devices"]
        assert (description["name"], description["status"]["undelivered"]) == ("drone", 2)
        metrics = read_metrics(client)
        assert metrics["spadmap_maps_received_total", "drone"] == 3
        assert metrics["spadmap_fields", "drone", "complete"] == 1
        assert metrics["spadmap_device_undelivered_maps", "drone"] == 2
        for url in ("/health", "/metrics", "/api/v1/devices", "/api/v1/fields", field_url):
            assert client.get(url).status_code == 200
            assert client.get(url, headers={"Authorization": "Bearer wrong"}).status_code in (401, 403)


def test_health_names_a_shared_name_and_fails_without_the_broker(tmp_path, mosquitto):
    broker = mosquitto()
    with Receiver(Broker(url=broker.url), tmp_path) as receiver:
        client = open_client(receiver)
        with Listener(broker.url) as listener:
            for host in ("alpha", "beta", "alpha"):
                ReplayDevice(listener.client).send_status(outbox=host, host=host)
            (warning,) = run_until(receiver, lambda: client.get("/health").json()["warnings"])
        assert warning == "2 devices use the name drone: alpha with outbox alpha, beta with outbox beta"
        assert len(client.get("/api/v1/devices").json()["devices"][0]["name_conflict"]) == 2
        assert read_metrics(client)["spadmap_device_name_conflict", "drone"] == 1
        assert client.get("/health").status_code == 200
        broker.kill()
        run_until(receiver, lambda: "broker" in client.get("/health").json()["failures"])
        assert client.get("/health").status_code == 503
        assert read_metrics(client)["spadmap_healthy",] == 0
        broker.start()
        run_until(receiver, lambda: client.get("/health").status_code == 200)
        receiver.stepped_at -= 601
        assert client.get("/health").json()["failures"].keys() == {"loop"}


def test_health_fails_while_incomplete_maps_fill_their_limit(tmp_path, mosquitto, monkeypatch):
    monkeypatch.setattr("edge_runtime.receiver.assembler.MAX_PENDING_BYTES", 1)
    broker = mosquitto()
    with Listener(broker.url) as listener, Receiver(Broker(url=broker.url), tmp_path / "out") as receiver:
        client = open_client(receiver)
        ReplayDevice(listener.client).send_flight(prepare_flight(tmp_path, frame_count=1))
        failures = run_until(receiver, lambda: client.get("/health").json()["failures"])
    assert "empty it and restart" in failures["errors"]
