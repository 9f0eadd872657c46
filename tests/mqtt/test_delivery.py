"""The encoding of a map as messages, and its delivery through a real Mosquitto on loopback."""

import json
import re
import subprocess
import time
from dataclasses import replace

import cv2
import numpy as np
import pytest
import rasterio
import shapely
from hypothesis import given
from hypothesis import strategies as st
from rasterio.io import MemoryFile

from edge_runtime.core.errors import MessageError
from edge_runtime.core.windows import Window
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.broker import Broker
from edge_runtime.mqtt.manifest import decode_item
from edge_runtime.mqtt.messages import iter_map_messages, iter_summary_messages
from edge_runtime.mqtt.tiles import TILE_SIZE, Quantisation, decode_tile, encode_tile
from edge_runtime.mqtt.topics import MAX_MESSAGE_BYTES, MapTopic
from edge_runtime.receiver.assembler import Assembler
from edge_runtime.zones.zonal_statistics import Zone, ZoneSettings, compute_zone_rows
from edge_runtime.zones.zone_rows import write_zone_csv
from spadmap import map_images
from tests.support.builders import (
    make_forest_model,
    make_identity_model,
    read_raster,
    read_rows,
    write_file,
    write_raster,
)
from tests.support.commands import (
    SHARED_DATA_DIRECTORY,
    build_argv,
    invoke_cli,
    requires_shared_data,
    run_cli,
    run_cli_expecting_error,
)
from tests.support.processes import CLI_COMMAND
from trainer.embedded_broker import find_free_port


@pytest.fixture(scope="module")
def model_path(tmp_path_factory):
    return write_file(make_forest_model("NDRE", "GCI"), tmp_path_factory.mktemp("model") / "model.onnx")


@pytest.fixture(scope="module")
def map_file(field, model_path):
    run_cli("map", field / "orchard.tif", model=model_path, out=model_path.parent / "m.tif")
    return MapFile.open(model_path.parent / "m.tif")


@pytest.fixture(scope="module")
def map_messages(map_file):
    """The (topic, payload) of each tile, and then of the manifest."""
    return [
        (MapTopic.from_topic(message.topic), message.payload)
        for message in iter_map_messages(map_file, [], "drone", ["full"])
    ]


def assert_maps_match(sent_path, received_path):
    step = Quantisation.from_summary(MapFile.open(sent_path).summary).step
    with rasterio.open(sent_path) as original, rasterio.open(received_path) as rebuilt:
        assert rebuilt.crs == original.crs
        assert rebuilt.transform == original.transform
        assert rebuilt.descriptions == original.descriptions
        np.testing.assert_allclose(rebuilt.read(), original.read(), rtol=1e-6, atol=step / 2)
        assert np.isfinite(rebuilt.read(1)).any()
    assert MapFile.open(received_path).summary == MapFile.open(sent_path).summary
    assert received_path.with_suffix(".png").exists()


def assert_round_trip(url, tmp_path, *inputs, **options):
    arguments = build_argv("subscribe", url, out=tmp_path / "received", count=1, timeout=120)
    with subprocess.Popen(
        [*CLI_COMMAND, *arguments], stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as subscriber:
        try:
            assert "listening" in subscriber.stderr.readline()
            run_cli("map", *inputs, out=tmp_path / "m.tif", mqtt=url, device="drone-1", **options)
            assert subscriber.wait() == 0
        finally:
            subscriber.kill()
    (received_path,) = (tmp_path / "received/drone-1").glob("*.tif")
    assert_maps_match(tmp_path / "m.tif", received_path)


@pytest.mark.slow
@pytest.mark.parametrize("version", ["5", "3.1.1"])
def test_map_round_trips_through_mosquitto(mosquitto, field, model_path, tmp_path, version):
    assert_round_trip(mosquitto().url, tmp_path, field / "orchard.tif", model=model_path, mqtt_version=version)


@pytest.mark.slow
@requires_shared_data
@pytest.mark.parametrize("options", [{}, {"height": 72}])
def test_real_orchard_round_trips_through_mosquitto(mosquitto, tmp_path, options):
    table = SHARED_DATA_DIRECTORY / "tables/korea-wheat-uav-spad/tidy.csv"
    run_cli("study", table, target="spad", group="plot", learner="xgboost", out=tmp_path / "study")
    assert_round_trip(
        mosquitto().url,
        tmp_path,
        SHARED_DATA_DIRECTORY / "drone/rededge3-orchard/IMG_0001_*.tif",
        model=tmp_path / "study/model.onnx",
        **options,
    )


@pytest.mark.slow
def test_late_client_gets_retained_status_summary_and_preview(mosquitto, field, model_path, tmp_path):
    url = mosquitto().url
    retained = {}
    run_cli("map", field / "orchard.tif", model=model_path, out=tmp_path / "m.tif", mqtt=url, device="d")
    client = Broker(url=url).create_client()
    client.on_message = lambda _, __, message: retained.update(
        {message.topic.removeprefix("spadmap/v1/d/"): message.payload}
    )
    Broker(url=url).connect_client(client)
    client.subscribe("#")
    deadline = time.monotonic() + 20
    while len(retained) < 3 and time.monotonic() < deadline:
        client.loop(0.1)
    client.disconnect()
    assert json.loads(retained["status"]) == {"state": "stopped"}
    assert json.loads(retained["summary"])["unit"] == "SPAD"
    assert retained["preview"].startswith(b"\x89PNG")


def test_compact_preview_of_noisy_map_keeps_its_colours(tmp_path):
    bands = np.random.default_rng(0).uniform(0.8, 1.2, (4, 600, 600)) * np.reshape([0.08, 0.04, 0.3, 0.5], (4, 1, 1))
    write_raster(tmp_path / "noise.tif", bands.astype(np.float32), ["green", "red", "rededge", "nir"])
    (map_file,) = map_images(tmp_path / "noise.tif", tmp_path / "m.tif", "mavic3m", support="0")
    map_file = replace(map_file, summary=map_file.summary.model_copy(update={"notes": ("a long note " * 9,) * 9}))
    _, preview = iter_summary_messages(map_file, "d")
    assert len(preview.payload) <= 30_000
    legend_height = 124
    preview_width = 480
    actual = cv2.imdecode(np.frombuffer(preview.payload, np.uint8), cv2.IMREAD_COLOR)[:-legend_height]
    map_size = len(actual)
    left = (preview_width - map_size) // 2
    expected = map_file.render_image(map_size)
    assert map_size >= 180
    assert np.abs(actual[:, left : left + map_size] - expected.astype(int)).max() < 16


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config_lines", "expected_error"),
    [
        (["max_packet_size 3000"], "size limit"),
        (["message_size_limit 3000"], "size limit"),
        (["allow_anonymous false"], "refused the connection"),
        (["acl_file {acl}"], "Not authorized"),
        (None, "cannot reach"),
    ],
)
def test_delivery_failure_is_reported_and_map_is_kept(
    mosquitto, field, model_path, tmp_path, config_lines, expected_error
):
    (tmp_path / "acl").write_text("topic write spadmap/v1/+/status\n")
    if config_lines:
        url = mosquitto(*(line.format(acl=tmp_path / "acl") for line in config_lines)).url
    else:
        url = f"mqtt://127.0.0.1:{find_free_port()}"
    result = invoke_cli(("map", field / "orchard.tif"), {"model": model_path, "out": tmp_path / "m.tif", "mqtt": url})
    assert result.exit_code == 1
    assert expected_error in result.stderr
    assert np.isfinite(read_raster(tmp_path / "m.tif")).any()


@pytest.mark.slow
def test_tls_certificate_is_verified(mosquitto, field, model_path, tmp_path):
    key = tmp_path / "key.pem"
    certificate = tmp_path / "certificate.pem"
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    url = mosquitto(f"certfile {certificate}", f"keyfile {key}").url.replace("mqtt:", "mqtts:")
    options = {"model": model_path, "out": tmp_path / "m.tif", "mqtt": url, "overwrite": True}
    assert "certificate is not trusted" in invoke_cli(("map", field / "orchard.tif"), options).stderr
    run_cli("map", field / "orchard.tif", mqtt_ca=certificate, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mqtt": "http://127.0.0.1"}, "must be mqtt://"),
        ({"mqtt": "mqtt://user:hunter2@127.0.0.1"}, "SPADMAP_MQTT_PASSWORD"),
        ({"mqtt": "mqtt://127.0.0.1", "device": "a/#"}, "only letters"),
    ],
)
def test_invalid_broker_url_or_device_name_is_rejected(field, model_path, tmp_path, options, message):
    error_text = run_cli_expecting_error(
        "map", field / "orchard.tif", model=model_path, out=tmp_path / "m.tif", **options
    )
    assert message in error_text
    assert "hunter2" not in error_text


def test_tile_is_a_standalone_georeferenced_geotiff(map_file, map_messages):
    topic, payload = map_messages[7]
    with MemoryFile(payload) as memory_file, memory_file.open() as tile, rasterio.open(map_file.path) as original:
        expected = original.read(1, window=original.window(*tile.bounds).round_offsets().round_lengths())
        values = tile.read(1, masked=True) * tile.scales[0] + tile.offsets[0]
        assert tile.crs == original.crs
        assert topic.tile == (1, 1)
        np.testing.assert_allclose(values.filled(np.nan), expected, atol=tile.scales[0])


def test_messages_are_within_the_size_limit(map_file):
    messages = [*iter_summary_messages(map_file, "d"), *iter_map_messages(map_file, [], "d", ["full"])]
    assert max(len(message.payload) for message in messages) < MAX_MESSAGE_BYTES


def test_tile_of_noise_is_within_the_size_limit(map_file):
    noise = np.random.default_rng(0).uniform(0, 65000, (4, TILE_SIZE, TILE_SIZE))
    noise[2] = noise[2] > 32500
    noise[3] = noise[3] / 65000
    tile = encode_tile(
        noise, Window(0, TILE_SIZE, 0, TILE_SIZE), map_file.grid, map_file.summary, Quantisation(offset=0, step=1)
    )
    assert len(tile) < MAX_MESSAGE_BYTES - 300


@pytest.mark.slow
@pytest.mark.parametrize("formula", ["NDRE / 5", "1 / (NDRE - 0.2)", "nir * 0 - 7", "nir + 900"])
def test_reversed_and_repeated_messages_assemble_across_restarts(field, tmp_path, formula):
    run_cli(
        "map",
        field / "orchard.tif",
        model=write_file(make_identity_model(formula), tmp_path / "model.onnx"),
        out=tmp_path / "m.tif",
    )
    messages = list(iter_map_messages(MapFile.open(tmp_path / "m.tif"), [], "drone", ["full"]))[::-1]
    for message in [*messages[:-1], messages[3], messages[-1]]:
        assert Assembler(tmp_path).assemble_map(MapTopic.from_topic(message.topic)) is None
        Assembler(tmp_path).store_message(MapTopic.from_topic(message.topic), message.payload)
    assert_maps_match(
        tmp_path / "m.tif", Assembler(tmp_path).assemble_map(MapTopic.from_topic(messages[0].topic)).map_file.path
    )


def test_assembly_waits_for_every_zone_table_part(map_file, tmp_path):
    zones = [Zone(f"=plot {index}", shapely.box(index, 20, index + 30, 60)) for index in range(200)]
    rows = compute_zone_rows(map_file, zones, ZoneSettings())
    delayed_message, *other_messages = iter_map_messages(map_file, rows, "drone", ["coarse"])
    assert (
        2
        < json.loads(delayed_message.payload)["parts"]
        == sum("/zones/" in message.topic for message in [delayed_message, *other_messages])
    )
    assembler = Assembler(tmp_path)
    manifest_topic = MapTopic.from_topic(other_messages[-1].topic)
    for message in other_messages:
        assembler.store_message(MapTopic.from_topic(message.topic), message.payload)
    assert assembler.assemble_map(manifest_topic) is None
    assert assembler.store_message(MapTopic.from_topic(delayed_message.topic), delayed_message.payload) == [
        manifest_topic
    ]
    received_path = assembler.assemble_map(manifest_topic).map_file.path.with_suffix(".zones.csv")
    write_zone_csv(tmp_path / "sent.csv", rows)
    assert received_path.read_text() == (tmp_path / "sent.csv").read_text()
    assert not list((tmp_path / ".incoming/drone").iterdir())


def test_modified_tile_fails_the_checksum(map_messages, tmp_path):
    assembler = Assembler(tmp_path)
    (first_topic, _), (_, second_payload), *_ = map_messages
    for topic, payload in [*map_messages, (first_topic, second_payload)]:
        assembler.store_message(topic, payload)
    with pytest.raises(MessageError, match="checksum"):
        assembler.assemble_map(first_topic)
    assert not list(tmp_path.rglob("*.tif"))


@pytest.mark.parametrize(
    "topic", ["../map/a/item", "d/map/../item", "d/map/a/tile/0-1-../x", "d/map/.a/item", "d/map/a\n/item"]
)
def test_unsafe_names_in_topics_are_ignored(topic):
    assert MapTopic.from_topic(f"spadmap/v1/{topic}") is None


def test_tile_with_wrong_format_or_shape_is_rejected(map_messages):
    quantisation = decode_item(map_messages[-1][1]).tiles.quantisation
    for payload, shape in (
        (b"<VRTDataset rasterXSize='96' rasterYSize='96'/>", (96, 96)),
        (map_messages[0][1], (16, 16)),
    ):
        with pytest.raises(MessageError):
            decode_tile(payload, shape, quantisation)


@given(data=st.data())
def test_corrupt_manifest_is_rejected_or_has_a_valid_grid(map_messages, data):
    payload = bytearray(map_messages[-1][1])
    payload[data.draw(st.integers(0, len(payload) - 1))] = data.draw(st.sampled_from(b'"9-{,e'))
    try:
        grid = decode_item(bytes(payload)).build_grid()
    except MessageError:
        return
    assert min(grid.shape) >= 1


@pytest.mark.slow
def test_demo_runs_from_simulation_to_received_map(tmp_path):
    output = run_cli("demo", out=tmp_path).stdout
    areas = [float(area) for area in re.findall(r"shows (\d+) m²", output)]
    assert len(areas) == 14
    assert areas[-1] > 2 * areas[0]
    (table,) = tmp_path.glob("received/demo-drone/mosaics/*.zones.csv")
    assert len(read_rows(table)) == 216
    assert float(output.split("over MQTT, ")[1].split()[0]) < 3
    for name in ("map.png", "study/report.html"):
        assert (tmp_path / name).exists()
        assert str(tmp_path / name) in output
