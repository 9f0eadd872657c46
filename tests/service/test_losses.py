"""Failures that could lose a map between the camera and the receiver. Each broker has its default limits."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime.core.arrays import compute_finite_mask
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt import publish
from edge_runtime.mqtt.inventory import TileLookup, build_inventory
from edge_runtime.mqtt.messages import iter_map_messages
from tests.support.builders import make_identity_model, write_file, write_raster
from tests.support.commands import build_argv, invoke_cli, run_cli, run_cli_expecting_error
from tests.support.fault_injection import add_capture, assert_received_maps_match
from tests.support.in_process import ServiceThread
from tests.support.processes import (
    CLI_COMMAND,
    REPOSITORY_ROOT,
    Listener,
    Process,
    list_received_maps,
    make_service_process,
    make_subscriber_process,
    require_program,
    wait_until,
    write_profile,
)
from trainer.embedded_broker import find_free_port, run_embedded_broker

pytestmark = pytest.mark.slow

BAND_NAMES = ["green", "red", "rededge", "nir"]
RECEIVER_SETTINGS = {"receiver": "office"}


@pytest.fixture
def directory(tmp_path):
    write_file(make_identity_model("100 * NDRE"), tmp_path / "model.onnx")
    (tmp_path / "card").mkdir()
    return tmp_path


@pytest.fixture(scope="module")
def large_map(tmp_path_factory):
    """A map of 26 million pixels, in 2,916 tiles."""
    directory = tmp_path_factory.mktemp("large")
    ramp = np.linspace(0.8, 1.2, 5120, dtype=np.float32)
    bands = np.empty((4, 5120, 5120), np.float32)
    bands[0] = 0.08
    bands[1] = 0.04
    bands[2] = 0.3 * ramp
    bands[3] = 0.5 * ramp[:, None]
    image = write_raster(directory / "large.tif", bands, BAND_NAMES)
    model = write_file(make_identity_model("100 * NDRE"), directory / "m.onnx")
    run_cli("map", image, model=model, light="panel", shade="none", support=0, out=directory / "map.tif")
    image.unlink()
    return MapFile.open(directory / "map.tif")


@contextmanager
def suspend_process(process):
    process.popen.send_signal(signal.SIGSTOP)
    yield
    process.popen.send_signal(signal.SIGCONT)


def count_pending_tiles(directory):
    return len(list(directory.glob("received/.incoming/drone/*.0/*.tile")))


def list_full_detail_maps(directory):
    return [path for path in list_received_maps(directory) if MapFile.open(path).summary.reduction == 1]


def test_large_map_survives_slow_subscriber_and_broker_restart(directory, large_map, mosquitto):
    broker = mosquitto()
    size_log_path = directory / "bytes"
    (directory / "state/maps").mkdir(parents=True)
    (directory / "state/spadmap.lock").touch()
    shutil.copy(large_map.path, directory / "state/maps" / f"{large_map.summary.id}.tif")
    service = make_service_process(directory, broker.url, mqtt=RECEIVER_SETTINGS | {"detail": "full"})
    logging_patch = (
        "from paho.mqtt.client import Client; publish = Client.publish; "
        f"log = open({str(size_log_path)!r}, 'a', buffering=1); "
        "Client.publish = lambda c, t, p, **k: print(len(p), file=log) or publish(c, t, p, **k); "
    )
    service.arguments[2] = logging_patch + service.arguments[2]
    with make_subscriber_process(directory, broker.url, name="office") as subscriber, service:
        wait_until(lambda: count_pending_tiles(directory) > 300)
        with suspend_process(subscriber), Listener(broker.url) as listener:
            time.sleep(4)
            assert listener.get_json_payloads("/status")[-1]["undelivered"] == 1  # although the coarse copy is there
        wait_until(lambda: count_pending_tiles(directory) > 1500)
        with suspend_process(subscriber):
            time.sleep(1)
            broker.restart()
        with Listener(broker.url) as listener:
            listener.wait_for_status(lambda status: status["undelivered"] == 0)
        assert list_full_detail_maps(directory)
    assert_received_maps_match(directory)
    map_bytes = sum(len(message.payload) for message in iter_map_messages(large_map, [], "drone", ["full"]))
    assert np.loadtxt(size_log_path).sum() < 1.2 * map_bytes


def test_publish_delivers_a_large_map_to_a_slow_subscriber(directory, large_map, mosquitto):
    url = mosquitto().url
    with make_subscriber_process(directory, url) as subscriber:
        subscriber.wait_for_log("listening")
        arguments = build_argv("publish", large_map.path, mqtt=url, device="drone")
        with Process([*CLI_COMMAND, *arguments], directory / "publish.log") as publisher:
            wait_until(lambda: count_pending_tiles(directory) > 100)
            with suspend_process(subscriber):
                time.sleep(6)
            assert publisher.popen.wait(180) == 0, publisher.log
        wait_until(lambda: list_full_detail_maps(directory))


def test_publish_fails_if_too_many_messages_are_unconfirmed(directory, field, mosquitto, monkeypatch):
    monkeypatch.setattr(publish, "MAX_UNCONFIRMED_MESSAGES", 10)
    run_cli("map", field / "orchard.tif", model=directory / "model.onnx", out=directory / "m.tif")
    assert "no receiver answered" in run_cli_expecting_error("publish", directory / "m.tif", mqtt=mosquitto().url)


def map_without_subscriber(directory, url, count, **overrides):
    """Map `count` captures while the broker has no subscriber, and return the stopped service."""
    for number in range(1, count + 1):
        add_capture(directory / "card", number)
    with ServiceThread(directory, url, mqtt=RECEIVER_SETTINGS, **overrides) as service, Listener(url) as listener:
        listener.wait_for_status(lambda status: status["undelivered"] == count and not status["backlog"])
        service.stop()
    return service


def test_deleted_maps_do_not_block_delivery(directory, mosquitto):
    url = mosquitto().url
    service = map_without_subscriber(directory, url, 12)
    for path in sorted((directory / "state/maps").glob("*.tif"), key=os.path.getmtime)[:10]:
        path.unlink()
    with service, make_subscriber_process(directory, url, name="office"), Listener(url) as listener:
        status = listener.wait_for_status(lambda status: status["undelivered"] == 0)
    assert status["held"] == [[11, 12]]
    assert len(list_received_maps(directory)) == 2
    assert service.log.count("is no longer held") == 10


@pytest.mark.parametrize("garbage", [None, b"garbage" * 2000])
def test_lost_outbox_is_rebuilt_from_stored_maps(directory, mosquitto, garbage):
    url = mosquitto().url
    service = map_without_subscriber(directory, url, 2)
    for path in [*directory.glob("state/outbox.sqlite*"), *directory.glob("card/*1_MS*")]:
        path.unlink()
    if garbage:
        (directory / "state/outbox.sqlite").write_bytes(garbage)
    assert "warn outbox" in " ".join(invoke_cli(("run", directory / "profile.toml"), {"check": True}).stdout.split())
    with service, make_subscriber_process(directory, url, name="office"):
        wait_until(lambda: len(list_full_detail_maps(directory)) == 2)
    assert_received_maps_match(directory)
    assert "missing from the outbox" in service.log
    assert [path.read_bytes() for path in directory.glob("state/damaged-*.sqlite")] == ([garbage] if garbage else [])


@pytest.mark.parametrize("timeout_seconds", [600, 0])
def test_partly_copied_file_is_awaited_or_its_map_replaced(directory, orchard, mosquitto, timeout_seconds):
    url = mosquitto().url
    path = directory / "card/field.tif"
    tifffile.imwrite(
        directory / "whole.tif", np.moveaxis(orchard.scene.values, 0, -1).astype(np.float32), planarconfig=1
    )
    content = (directory / "whole.tif").read_bytes()
    path.write_bytes(content[: len(content) // 32 * 16].ljust(len(content), b"\0"))
    write_raster(directory / "card/marker.tif", orchard.scene.values[:, :100, :100])
    settings = {
        "source": {"patience_seconds": timeout_seconds},
        "input": {"bands": ",".join(BAND_NAMES)},
        "mqtt": RECEIVER_SETTINGS,
    }

    def read_field_summaries():
        return [
            map_file.summary
            for map_file in map(MapFile.open, list_received_maps(directory))
            if map_file.summary.source == "field"
        ]

    with make_subscriber_process(directory, url, name="office"), ServiceThread(directory, url, **settings):
        wait_until(lambda: len(list_full_detail_maps(directory)) == (1 if timeout_seconds else 2))
        assert len(read_field_summaries()) == (0 if timeout_seconds else 1)
        path.write_bytes(content)
        wait_until(lambda: len(list(directory.glob("received/drone/replaced/*.tif"))) == (0 if timeout_seconds else 1))
        (complete_summary,) = wait_until(read_field_summaries)
        assert complete_summary.pixels > 0.8 * np.isfinite(orchard.true_spad).sum()
        tifffile.imwrite(path, np.moveaxis(0.9 * orchard.scene.values, 0, -1).astype(np.float32), planarconfig=1)
        wait_until(lambda: len(read_field_summaries()) == 2)  # a new flight under the old name replaces nothing


def test_coarse_only_map_is_evicted_last_and_reported(directory, mosquitto):
    url = mosquitto().url
    map_without_subscriber(directory, url, 3)
    first_path, _, third_path = sorted((directory / "state/maps").glob("*.tif"), key=os.path.getmtime)
    with ServiceThread(directory, url, mqtt=RECEIVER_SETTINGS) as service, Listener(url) as listener:
        status = listener.wait_for_status(lambda status: status["state"] == "online")
        for sequences, detail in (([1, 2], "coarse"), ([3], "full")):
            receipt = RECEIVER_SETTINGS | {"outbox": status["outbox"], "sequences": sequences, "detail": detail}
            listener.client.publish("spadmap/v1/drone/receipt", json.dumps(receipt), qos=1)
        status = listener.wait_for_status(lambda status: status["coarse_only"] == [1, 2] and not status["undelivered"])
        used_bytes = status["disk_used"]
        service.stop()
    budget_bytes = (
        1.5 * first_path.stat().st_size
        + used_bytes
        - sum(path.stat().st_size for path in directory.glob("state/maps/*"))
    )
    with ServiceThread(directory, url, mqtt=RECEIVER_SETTINGS, disk_budget_mb=budget_bytes / 1e6) as service:
        wait_until(lambda: not third_path.exists())
        time.sleep(1)
        assert first_path.exists()  # nothing needs its space yet
        add_capture(directory / "card", 4)
        service.wait_for_log(f"discarded {first_path.stem}, which nobody confirmed in full")
    assert third_path.stem not in service.log


def test_subscriber_waits_for_websocket_broker_that_requires_client_ids(directory, mosquitto):
    port = find_free_port()
    config_lines = (
        "allow_zero_length_clientid false",
        f"listener {port} 127.0.0.1",
        "protocol websockets",
        "socket_domain ipv4",
    )
    add_capture(directory / "card", 1)
    with make_subscriber_process(directory, f"ws://127.0.0.1:{port}/mqtt") as subscriber:
        subscriber.wait_for_log("cannot reach the broker")
        with ServiceThread(directory, mosquitto(*config_lines).url):
            wait_until(lambda: list_received_maps(directory))


def test_broker_keep_alive_and_in_flight_limits_are_honoured(directory, mosquitto):
    broker = mosquitto("max_keepalive 10", "max_inflight_messages 2")
    with (
        make_subscriber_process(directory, broker.url, name="office") as subscriber,
        ServiceThread(directory, broker.url, mqtt=RECEIVER_SETTINGS) as service,
    ):
        service.wait_for_log("watching")
        time.sleep(17)  # the broker disconnects a client that is idle for 15 s
        add_capture(directory / "card", 1)
        wait_until(lambda: list_full_detail_maps(directory))
    assert "the broker" not in service.log + subscriber.log


@pytest.mark.parametrize(
    ("config_line", "level", "expected_text"),
    [("retain_available false", "ok", "retains none"), ("max_qos 0", "FAIL", "only QoS 0")],
)
def test_check_reports_missing_broker_features(directory, mosquitto, config_line, level, expected_text):
    write_profile(directory, mosquitto(config_line).url)
    last_line = invoke_cli(("run", directory / "profile.toml"), {"check": True}).stdout.splitlines()[-1]
    assert last_line.startswith(level)
    assert expected_text in last_line


def test_check_validates_every_image(directory, orchard, mosquitto):
    write_raster(directory / "card/a.tif", orchard.scene.values[[0, 1, 3]], ["green", "red", "nir"])
    write_raster(directory / "card/b.tif", orchard.scene.values, BAND_NAMES)
    write_profile(directory, mosquitto().url)
    assert "needs rededge" in invoke_cli(("run", directory / "profile.toml"), {"check": True}).stdout


def test_delivery_through_embedded_broker(directory):
    add_capture(directory / "card", 1)
    with (
        run_embedded_broker() as broker,
        make_subscriber_process(directory, broker.url, name="office", mqtt_version="3.1.1"),
        ServiceThread(directory, broker.url, mqtt=RECEIVER_SETTINGS | {"version": "3.1.1"}),
    ):
        wait_until(lambda: list_full_detail_maps(directory))
    assert_received_maps_match(directory)


def test_kernels_run_without_a_cache_directory():
    script = (
        "import numba.core.caching as caching; caching.CacheImpl._locator_classes = []; "
        f"from {compute_finite_mask.__module__} import {compute_finite_mask.__name__} as kernel; "
        "import numpy as np; "
        "print(kernel(np.ones((2, 3), 'f4')).sum())"
    )
    assert subprocess.check_output([*CLI_COMMAND[:2], script], cwd=REPOSITORY_ROOT, text=True).strip() == "3"


def test_unit_passes_systemd_analyze(tmp_path):
    if not shutil.which("systemd-analyze"):
        pytest.skip("systemd is not installed")
    unit = (
        (REPOSITORY_ROOT / "firmware_configs/spadmap.service")
        .read_text()
        .replace("/opt/spadmap/bin/spadmap", require_program("true"))
    )
    (tmp_path / "spadmap.service").write_text(unit)
    result = subprocess.run(["systemd-analyze", "verify", tmp_path / "spadmap.service"], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "spadmap" not in result.stdout + result.stderr


@given(st.sets(st.tuples(st.integers(0, 300), st.integers(0, 300)), min_size=1), st.sampled_from([40, 3000]))
def test_inventory_never_lists_a_missing_tile(tiles, max_length):
    inventory = build_inventory("a", 0, tiles, max_length)
    candidates = {(column + offset, row) for column, row in tiles for offset in (0, 1, inventory.columns)}
    inventory_tiles = set(filter(TileLookup(inventory).__contains__, candidates))
    assert len(inventory.bits) <= max_length
    assert inventory_tiles <= tiles
    if max_length == 3000:  # long enough for the whole bitmap
        assert inventory_tiles == tiles
