"""The service from end to end, with a real Mosquitto on loopback."""

import json
import os
import shutil
import subprocess
import sys
from contextlib import closing

import jsonschema
import numpy as np
import pystac.validation
import pytest

from edge_runtime.io.database import Database
from edge_runtime.io.text import read_settings
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.products import make_map
from edge_runtime.mqtt.schemas import MESSAGE_TYPES, format_schema
from edge_runtime.sensors.cameras.registry import CAMERAS
from edge_runtime.service import pipeline
from edge_runtime.service.failures import MAX_CRASH_COUNT
from edge_runtime.service.profile import Profile
from edge_runtime.service.state_store import StateStore
from tests.support.builders import (
    make_forest_model,
    make_identity_model,
    read_raster,
    read_rows,
    write_file,
    write_raster,
)
from tests.support.camera_server import serve_card
from tests.support.cameras import CaptureSpec, make_panel_capture_spec, write_dji_capture, write_micasense_capture
from tests.support.commands import invoke_cli, run_cli, run_cli_expecting_error, run_cli_json
from tests.support.fault_injection import add_capture, inject_faults
from tests.support.in_process import ServiceThread
from tests.support.processes import (
    REPOSITORY_ROOT,
    Listener,
    Process,
    list_received_maps,
    make_service_process,
    make_subscriber_process,
    mount_tmpfs,
    require_program,
    wait_until,
    write_profile,
)
from trainer.embedded_broker import find_free_port
from trainer.simulation.scans import simulate_leaf_scan, write_specim

pytestmark = pytest.mark.slow

BAND_NAMES = ["green", "red", "rededge", "nir"]


@pytest.fixture
def directory(tmp_path):
    write_file(make_forest_model("NDRE", "GCI"), tmp_path / "model.onnx")
    (tmp_path / "card").mkdir()
    return tmp_path


def test_maps_arrive_once_despite_kills_and_restarts(tmp_path):
    inject_faults(tmp_path, capture_count=16, kill_count=4, restart_count=2)


def test_incomplete_files_are_quarantined_until_complete(directory, mosquitto):
    broker = mosquitto()
    card = directory / "card"
    truncated_paths, incomplete_paths, zero_filled_paths = (add_capture(card, number) for number in (1, 2, 3))
    original_contents = {
        path: path.read_bytes() for path in (truncated_paths[0], incomplete_paths[3], zero_filled_paths[1])
    }
    truncated_paths[0].write_bytes(original_contents[truncated_paths[0]][:200_000])
    incomplete_paths[3].unlink()
    zero_filled_paths[1].write_bytes(
        original_contents[zero_filled_paths[1]][:300_000].ljust(len(original_contents[zero_filled_paths[1]]), b"\0")
    )
    add_capture(card, 4)
    with Listener(broker.url) as listener, make_service_process(directory, broker.url) as service:
        listener.wait_for_status(lambda status: status["set_aside"] == 4 and status["held"] == [[1, 1]])
        csv_path = directory / "state/set-aside.csv"
        wait_until(lambda: len(read_rows(csv_path)) >= 4)
        reasons = " ".join(row["reason"] for row in read_rows(csv_path))
        assert all(
            expected_error in reasons for expected_error in ("cut short", "only 3 of its 4 band files", "half written")
        )
        for path, content in original_contents.items():
            path.write_bytes(content)
        shutil.copytree(card, directory / "again")
        (directory / "again").rename(card / "copied again")
        listener.wait_for_status(
            lambda status: status["set_aside"] == status["waiting"] == 0 and status["held"] == [[1, 4]]
        )
        assert service.stop() == 0
        assert listener.wait_for_status(lambda status: status["state"] == "stopped")["held"] == [[1, 4]]
    assert sorted(summary["source"] for summary in listener.get_json_payloads("/summary")) == [
        f"DJI_000{number}" for number in (1, 2, 3, 4)
    ]
    assert len(list(card.rglob("*.TIF"))) == 32


def test_panel_persists_across_restart_and_only_valid_model_is_reloaded(directory, mosquitto):
    broker = mosquitto()
    card = directory / "card"
    with (
        Listener(broker.url) as listener,
        ServiceThread(directory, broker.url, input={"panel_reflectance": 0.5}) as service,
    ):

        def map_capture(capture_spec):
            write_dji_capture(card, capture_spec)
            return wait_until(
                lambda: [
                    summary
                    for summary in listener.get_json_payloads("/summary")
                    if summary["source"].endswith(f"{capture_spec.number:04}")
                ]
            )[0]

        assert map_capture(CaptureSpec(1))["target"] == "relative chlorophyll"
        panel_paths = write_dji_capture(card, make_panel_capture_spec())
        service.wait_for_log("took up this panel shot")
        service.stop()
        for path in panel_paths:
            path.unlink()
        service.start()
        first_summary = map_capture(CaptureSpec(2, seconds=5))
        assert first_summary["unit"] == "SPAD"
        assert first_summary["calibration"] == "panel"
        assert first_summary["verdict"] != "unfit"
        (directory / "model.onnx").write_bytes(make_identity_model("NDVI")[:500])
        assert "earlier model" in listener.wait_for_status(lambda status: status["problems"])["problems"][0]
        assert map_capture(CaptureSpec(3, seconds=7))["model_sha256"] == first_summary["model_sha256"]
        write_file(make_identity_model("NDVI"), directory / "model.onnx")
        listener.wait_for_status(lambda status: not status["problems"])
        assert map_capture(CaptureSpec(4, seconds=9))["maximum"] < 1
        assert map_capture(CaptureSpec(5, seconds=86400))["ranking"]  # the panel capture is a day old


def test_mosaics_and_scans_are_mapped(directory, orchard, mosquitto):
    broker = mosquitto()
    card = directory / "card"
    values = orchard.scene.values[:, :100, :100]
    write_raster(card / "whole.tif", values, BAND_NAMES)
    for band, name in zip(values, BAND_NAMES, strict=True):
        write_raster(card / f"parts_{name}.tif", band[None])
    write_specim(card / "tray", "leaves", simulate_leaf_scan()[0])
    with Listener(broker.url) as listener, ServiceThread(directory, broker.url) as service:
        listener.wait_for_status(lambda status: status["held"] == [[1, 3]] and not status["backlog"])
        service.stop()
        service.start()
        write_raster(card / "parts_nir.tif", 0.9 * values[3:])
        (card / os.fsdecode(b"\xb9\xe7.tif")).write_text("named in another encoding")
        listener.wait_for_status(lambda status: status["held"] == [[1, 4]] and status["set_aside"] == 1)
    assert [summary["source"] for summary in listener.get_json_payloads("/summary")] == [
        "parts",
        "whole",
        "leaves",
        "parts",
    ]


def test_micasense_camera_is_read_only_and_erased_card_is_detected(directory, mosquitto):
    broker = mosquitto()
    requests = []
    card_directory = directory / "sd" / "0000SET" / "000"
    write_file(make_identity_model("nir / red", CAMERAS["rededge"]), directory / "model.onnx")
    write_micasense_capture(card_directory, CaptureSpec(1))
    (card_directory / "IMG_0000_1.tif").write_text("listed, but never served")
    with (
        serve_card(directory / "sd", requests) as url,
        Listener(broker.url) as listener,
        ServiceThread(directory, broker.url, source={"folder": None, "micasense": url}) as service,
    ):
        listener.wait_for_status(lambda status: status["held"] == [[1, 1]])
        service.stop()
        for path in write_micasense_capture(directory / "new", CaptureSpec(2, north=30)):
            path.replace(card_directory / path.name.replace("0002", "0001"))  # the same names and sizes
        service.start()
        listener.wait_for_status(lambda status: status["held"] == [[1, 2]])
        wait_until(lambda: not list((directory / "state/inbox").rglob("*.tif")))
    assert all(path.startswith("/files/") and ".." not in path for path in requests)
    assert sum("IMG_0001" in path for path in requests) <= 12


def publish_request(listener, **fields):
    listener.client.publish("spadmap/v1/drone/request", json.dumps(fields), qos=1).wait_for_publish()


def test_starter_models_map_inputs_and_zone_table_is_published(directory, field, mosquitto):
    broker = mosquitto()
    zones = {"plots": str(field / "readings.csv"), "reference": "T001"}
    shutil.copy(field / "orchard.tif", directory / "card")
    write_specim(directory / "card" / "tray", "leaves", simulate_leaf_scan()[0])
    with Listener(broker.url) as listener, make_subscriber_process(directory, broker.url) as subscriber:
        subscriber.wait_for_log("listening")
        with ServiceThread(directory, broker.url, model=None, zones=zones):
            wait_until(lambda: len(list_received_maps(directory)) == 2)
    summaries = {summary["model_starter"]: summary["id"] for summary in listener.get_json_payloads("/summary")}
    assert len(listener.get_json_payloads(f"{summaries['leaf-chlorophyll']}/zones/0")[0]["rows"]) == 6
    run_cli("zones", directory / "state/maps" / f"{summaries['mavic3m']}.tif", out=directory / "zones.csv", **zones)
    received_table = directory / "received/drone" / f"{summaries['mavic3m']}.zones.csv"
    assert len(read_rows(received_table)) == 80
    # The plot file's own columns stay on the device.
    assert read_rows(received_table) == [
        {column: value for column, value in row.items() if column != "spad"}
        for row in read_rows(directory / "zones.csv")
    ]


def test_coarse_copy_is_sent_first_and_full_detail_on_request(directory, mosquitto):
    broker = mosquitto()
    with (
        Listener(broker.url) as listener,
        make_subscriber_process(directory, broker.url) as subscriber,
        ServiceThread(directory, broker.url, mqtt={"home_assistant": True}),
    ):
        subscriber.wait_for_log("listening")
        add_capture(directory / "card", 1)
        (path,) = wait_until(lambda: list_received_maps(directory))
        original = directory / "state/maps" / path.name
        topic_parts = [
            topic.split("/")[3:][::2]
            for topic, _ in listener.messages
            if "/map/" in topic or topic.endswith(("summary", "preview"))
        ]
        assert [parts[-1] for parts in topic_parts] == ["summary", "preview", *["tile"] * 4, "item"]
        assert MapFile.open(path).summary.reduction == 4
        assert MapFile.open(path).grid.transform.a == 4 * MapFile.open(original).grid.transform.a
        blocks = np.ma.masked_invalid(read_raster(original)[0, :400, :400]).reshape(100, 4, 100, 4).mean(axis=(1, 3))
        np.testing.assert_allclose(read_raster(path)[0, :100, :100], blocks.filled(np.nan), atol=0.051)
        for invalid_request in ({"sequences": [7]}, {"ids": ["../outbox"]}, {"sequences": list(range(1, 12))}):
            publish_request(listener, detail="full", **invalid_request)
        for _ in range(3):
            publish_request(listener, ids=[path.stem], detail="full")
        wait_until(lambda: MapFile.open(path).summary.reduction == 1)
        assert list_received_maps(directory) == [path]
        listener.wait_for_status(lambda status: not status["backlog"])
    assert len(listener.get_json_payloads("/item")) == 1
    for topic, payload in listener.messages:
        name = "item" if "/item" in topic else topic.rpartition("/")[2]
        if name in ("status", "summary", "item", "receipt"):
            jsonschema.validate(
                json.loads(payload), json.loads((REPOSITORY_ROOT / f"docs/schemas/{name}.json").read_text())
            )
    # The core schema ships with pystac; the extension's would have to be fetched.
    assert pystac.validation.validate_dict(listener.get_json_payloads("/item")[0], extensions=[])
    (config,) = listener.get_json_payloads("homeassistant/device/spadmap_drone/config")
    assert {"device", "origin"} <= config.keys()
    topics = {topic for topic, _ in listener.messages}
    for component in config["components"].values():
        assert component["platform"]
        assert component["unique_id"]
        assert component.get("state_topic", component.get("image_topic")) in topics


def test_disk_budget_pauses_mapping_until_maps_are_delivered(directory, mosquitto):
    broker = mosquitto()
    for number in range(1, 9):
        add_capture(directory / "card", number)
    with (
        Listener(broker.url) as listener,
        ServiceThread(directory, broker.url, disk_budget_mb=3, mqtt={"receiver": "office"}),
    ):
        paused = listener.wait_for_status(lambda status: status["state"] == "paused" and not status["backlog"])
        assert "disk budget of 3 MB is used up" in paused["problems"][0]
        assert (
            0 < paused["undelivered"] == paused["held"][0][1] == len(list((directory / "state/maps").glob("*.tif"))) < 8
        )
        with make_subscriber_process(directory, broker.url, name="office"):
            wait_until(lambda: len(list_received_maps(directory)) == 8)
            status = listener.wait_for_status(lambda status: status["held"][-1][1] == 8 and not status["undelivered"])
            oldest_sequence, _ = status["held"][0]
            assert oldest_sequence > 1


def test_full_disk_is_reported_and_loses_no_map(directory, mosquitto):
    broker = mosquitto()
    with (
        mount_tmpfs(directory / "disk") as disk,
        Listener(broker.url) as listener,
        ServiceThread(directory, broker.url, state="disk/state", mqtt={"receiver": "receiver"}) as service,
    ):
        add_capture(directory / "card", 1)
        listener.wait_for_status(lambda status: status["held"] == [[1, 1]])
        subprocess.run(["dd", "if=/dev/zero", f"of={disk}/filler", "bs=1k"], capture_output=True)
        add_capture(directory / "card", 2)
        assert "is full" in " ".join(listener.wait_for_status(lambda status: status["state"] == "paused")["problems"])
        (disk / "filler").unlink()
        with make_subscriber_process(directory, broker.url):
            wait_until(lambda: len(list_received_maps(directory)) == 2)
        assert "Traceback" not in service.log


def write_certificate(directory, name):
    """Write a self-signed certificate for 127.0.0.1, and return its path and the path of its key."""
    certificate_path = directory / f"{name}.pem"
    key_path = directory / f"{name}.key"
    arguments = f"req -x509 -newkey rsa:2048 -nodes -subj /CN={name} -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(
        [require_program("openssl"), *arguments.split(), "-out", certificate_path, "-keyout", key_path],
        check=True,
        capture_output=True,
    )
    return certificate_path, key_path


@pytest.mark.parametrize(
    ("config_line", "expected_error"),
    [
        ("acl_file {acl}", "refused spadmap/v1/drone/map/# (Not authorized)"),
        ("max_packet_size 4000", "size limit"),
        ("message_size_limit 4000", "size limit"),
    ],
)
def test_broker_refusal_is_reported_and_delivery_resumes(directory, mosquitto, config_line, expected_error):
    (directory / "acl").write_text("topic readwrite spadmap/v1/+/+\n")
    broker = mosquitto(config_line.format(acl=directory / "acl"))
    add_capture(directory / "card", 1)
    with ServiceThread(directory, broker.url) as service, Listener(broker.url) as listener:
        service.wait_for_log(expected_error)
        wait_until(lambda: listener.get_json_payloads("/summary"))
        assert (
            listener.wait_for_status(lambda status: expected_error in " ".join(status["problems"]))["undelivered"] == 1
        )
        broker.restart()
        with make_subscriber_process(directory, broker.url):
            wait_until(lambda: list_received_maps(directory))
            listener.wait_for_status(lambda status: not status["undelivered"] and not status["problems"])


def test_authentication_errors_are_reported_without_the_password(directory, mosquitto, monkeypatch):
    (server, server_key), (client, client_key), (other, _) = (
        write_certificate(directory, name) for name in ("server", "client", "other")
    )
    subprocess.run(
        [require_program("mosquitto_passwd"), "-b", "-c", directory / "users", "drone", "right-s3cret"], check=True
    )
    tls = [f"certfile {server}", f"keyfile {server_key}", f"cafile {client}", "require_certificate true"]
    broker = mosquitto(*tls, "allow_anonymous false", f"password_file {directory / 'users'}")
    url = broker.url.replace("mqtt://", "mqtts://drone@")
    shutil.copy(other, directory / "ca.pem")
    (directory / "password").write_text("wrong-s3cret\n")
    add_capture(directory / "card", 1)
    settings = {"ca": "ca.pem", "certificate": "client.pem", "key": "client.key", "password_file": "password"}
    monkeypatch.setenv("SPADMAP_MQTT_PASSWORD", "right-s3cret")
    with (
        make_service_process(directory, url, mqtt=settings) as service,
        make_subscriber_process(
            directory, url, mqtt_ca=server, mqtt_certificate=client, mqtt_key=client_key
        ) as subscriber,
    ):
        service.wait_for_log("certificate is not trusted")
        shutil.copy(server, directory / "ca.pem")
        service.wait_for_log("check the user and the password")
        (directory / "password").write_text("right-s3cret\n")
        wait_until(lambda: list_received_maps(directory))
    file_contents = [
        path.read_bytes()
        for subdirectory in ("state", "received")
        for path in (directory / subdirectory).rglob("*")
        if path.is_file()
    ]
    assert not any(b"s3cret" in content for content in [*file_contents, service.log.encode(), subscriber.log.encode()])


def test_service_waits_for_an_unreachable_broker(directory):
    with ServiceThread(directory, f"mqtt://127.0.0.1:{find_free_port()}") as service:
        service.wait_for_log("cannot reach the broker")


def test_check_reports_configuration_failures(directory, mosquitto):
    def list_check_failures(url, **overrides):
        write_profile(directory, url, **overrides)
        result = invoke_cli(("run", directory / "profile.toml"), {"check": True})
        assert result.exit_code == ("FAIL" in result.stdout)
        return [line for line in result.stdout.splitlines() if line.startswith("FAIL")]

    url = mosquitto().url
    assert list_check_failures(url, input={"camera": "mavic3m"}) == []
    assert "needs rededge 730 nm" in list_check_failures(url, input={"camera": "rededge"})[0]
    add_capture(directory / "card", 1)
    assert list_check_failures(url) == []
    assert "size limit" in list_check_failures(mosquitto("max_packet_size 4000").url)[0]
    failures = list_check_failures(
        f"mqtt://127.0.0.1:{find_free_port()}", model="absent.onnx", source={"folder": "absent"}
    )
    assert [line.split()[1] for line in failures] == ["model:", "source:", "bands:", "broker:"]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"mqtt": {"password": "s3cret"}}, "mqtt.password: unknown key"),
        ({"mqtt": {"url": "mqtt://a:s3cret@127.0.0.1"}}, "SPADMAP_MQTT_PASSWORD"),
        ({"source": {"micasense": "http://127.0.0.1"}}, "either folder or micasense"),
        ({"state": "card/state"}, "within one another"),
        ({"device": "a/#"}, "only letters"),
    ],
)
def test_invalid_profile_is_rejected(directory, overrides, message):
    write_profile(directory, "mqtt://127.0.0.1", **overrides)
    error_text = run_cli_expecting_error("run", directory / "profile.toml", check=True)
    assert message in error_text
    assert "s3cret" not in error_text


def test_profile_options_match_command_line_options(directory, mosquitto):
    panel_paths = write_dji_capture(directory / "panel", make_panel_capture_spec())
    capture_paths = write_dji_capture(directory / "card", CaptureSpec())
    url = mosquitto().url
    options = {"panel": panel_paths[0], "panel_reflectance": 0.5, "engine": "onnxruntime", "support": "7px"}
    expected = run_cli_json("map", *capture_paths, model=directory / "model.onnx", out=directory / "map.tif", **options)
    tables = {
        "input": {"panel": [str(panel_paths[0])], "panel_reflectance": 0.5},
        "map": {"engine": "onnxruntime", "support": "7px"},
    }
    with Listener(url) as listener, ServiceThread(directory, url, **tables):
        (summary, *_) = wait_until(lambda: listener.get_json_payloads("/summary"))
    assert summary["unit"] == "SPAD"
    assert summary["support_pixels"] == 7
    assert summary["id"] == expected["id"]


def test_shipped_profiles_are_valid():
    profiles = {
        path.stem: read_settings(path, Profile) for path in (REPOSITORY_ROOT / "firmware_configs").glob("*.toml")
    }
    assert sorted(profiles) == ["lab-rig", "mavic3m", "orthomosaics", "p4m", "rededge"]
    assert all(profile.mqtt.receiver for profile in profiles.values())


@pytest.mark.parametrize("name", MESSAGE_TYPES)
def test_documented_schemas_match_message_fields(name):
    documented = json.loads((REPOSITORY_ROOT / f"docs/schemas/{name}.json").read_text())
    assert documented["properties"].keys() == json.loads(format_schema(name))["properties"].keys()


def test_example_subscriber_prints_published_map(directory, field, mosquitto):
    broker = mosquitto()
    invoke_cli(("map", field / "orchard.tif"), {"model": directory / "model.onnx", "out": directory / "m.tif"})
    assert invoke_cli(("publish", directory / "m.tif"), {"mqtt": broker.url}).exit_code == 0
    with Process(
        [sys.executable, REPOSITORY_ROOT / "docs/subscriber.py", "127.0.0.1", str(broker.port)],
        directory / "example.log",
    ) as example:
        example.wait_for_log(f"{MapFile.open(directory / 'm.tif').summary.id} ok spad")


def test_full_detail_is_requested_after_coarse_delivery(directory, mosquitto):
    broker = mosquitto()
    add_capture(directory / "card", 1)
    with ServiceThread(directory, broker.url):
        with make_subscriber_process(directory, broker.url) as subscriber:
            wait_until(lambda: list(directory.glob("received/.ledger/*")))
            subscriber.stop()
        with make_subscriber_process(directory, broker.url, full=True):
            wait_until(lambda: MapFile.open(list_received_maps(directory)[0]).summary.reduction == 1)


def test_oversized_mosaic_is_quarantined_without_evicting_maps(directory, orchard, mosquitto):
    broker = mosquitto()
    with (
        mount_tmpfs(directory / "disk"),
        Listener(broker.url) as listener,
        ServiceThread(directory, broker.url, state="disk/state", mqtt={"delivery": "broker"}),
    ):
        add_capture(directory / "card", 1)
        listener.wait_for_status(lambda status: status["held"] and not status["undelivered"])
        write_raster(directory / "card/vast.tif", np.tile(orchard.scene.values, (4, 4)), BAND_NAMES)
        status = listener.wait_for_status(lambda status: status["set_aside"])
        assert status["held"] == [[1, 1]]
        assert status["state"] == "online"
        assert "cannot give" in status["problems"][0]


def test_repeated_crashes_quarantine_the_capture(directory, mosquitto):
    url = mosquitto().url
    crashing_process = make_service_process(directory, url)
    crash = "lambda *args, **kwargs: os._exit(9)"
    patch = f"import os, {pipeline.__name__} as pipeline; pipeline.{make_map.__name__} = {crash}; "
    crashing_process.arguments[2] = patch + crashing_process.arguments[2]
    add_capture(directory / "card", 1)
    with crashing_process:
        assert crashing_process.popen.wait(180) == 9, crashing_process.log
    with closing(Database(directory / "state/outbox.sqlite")) as database:
        state_store = StateStore(database)
        crash_counts = state_store.get_crash_counts()
        assert list(crash_counts.values()) == [1]
        state_store.set_crash_counts(dict.fromkeys(crash_counts, MAX_CRASH_COUNT))  # test_failures.py counts up to this
    with ServiceThread(directory, url) as service:
        service.wait_for_log("set aside DJI_0001: the service died 3 times")
