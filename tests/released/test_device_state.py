"""A device's state directory and a receiver's directory, as commits 8b5c69f and aec59b1 left them, keep working.

README.md describes the state that they are in.
"""

import csv
import gzip
import json
import os
import re
import shutil
import sqlite3
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlencode
from urllib.request import urlopen

import numpy as np
import pytest

from spadmap import MapFile
from tests.support.cameras import make_flight_line, write_dji_capture
from tests.support.in_process import run_service
from tests.support.processes import Listener, make_subscriber_process, wait_until

pytestmark = pytest.mark.slow

RELEASED_DIRECTORY = Path(__file__).parent
MOSAIC_PATH = RELEASED_DIRECTORY / "mosaic.tif"
STORED_SOURCE_DIRECTORY = "/media/card"
STORED_BROKER_URL = "mqtt://127.0.0.1:1"
SOURCE_MTIME_NS = 1_781_500_000 * 10**9
CAMERA_FILES = {f"IMG_0001_{band}.tif": f"band {band}".encode() for band in range(1, 6)}
# Half a tile's quantisation step. Rankings are near 40 in format 1, with a step of 0.1, and near 1 in format 2.
TOLERANCES = {"format-1": 0.051, "format-2": 0.0051}


def query_outbox(device_directory, query, *parameters):
    with closing(sqlite3.connect(device_directory / "state/outbox.sqlite")) as connection, connection:
        return connection.execute(query, parameters).fetchall()


def copy_device(format_name, tmp_path, broker_url):
    """Copy a stored device, and restore its source directory with the paths, sizes and times in its ledger."""
    directory = shutil.copytree(RELEASED_DIRECTORY / format_name / "device", tmp_path / "device")
    profile_path = directory / "profile.toml"
    profile_path.write_text(profile_path.read_text("utf-8").replace(STORED_BROKER_URL, broker_url), "utf-8")
    source_directory = directory / "card"
    stored_path = os.fsencode(STORED_SOURCE_DIRECTORY)
    actual_path = os.fsencode(source_directory)
    for old, new in ((stored_path.decode(), actual_path.decode()), (stored_path.hex(), actual_path.hex())):
        query_outbox(directory, "UPDATE taken SET key = replace(key, ?1, ?2), value = replace(value, ?1, ?2)", old, new)
    for name in ("finished.tif", "fatal.tif"):
        shutil.copy(MOSAIC_PATH, source_directory / name)
    for path in source_directory.iterdir():
        os.utime(path, ns=(SOURCE_MTIME_NS, SOURCE_MTIME_NS))
    # Band files are too large to store. These have no valid content, so the service reports any that it opens.
    for key, stamp in query_outbox(directory, "SELECT key, value FROM taken WHERE key LIKE 'file %'"):
        path = Path(key.removeprefix("file "))
        mtime_ns, size = map(int, stamp.split())
        path.write_bytes(b"x" * size)
        os.utime(path, ns=(mtime_ns, mtime_ns))
    return directory


def read_map_ids(device_directory):
    return dict(query_outbox(device_directory, "SELECT sequence, id FROM maps"))


def assert_same_map(map_id, received_directory, device_directory, tolerance):
    received_map = MapFile.open(received_directory / f"{map_id}.tif")
    device_map = MapFile.open(device_directory / f"state/maps/{map_id}.tif")
    assert received_map.summary == device_map.summary
    np.testing.assert_allclose(received_map.read()[0], device_map.read()[0], atol=tolerance)


def read_csv_column(path, name):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


@pytest.mark.parametrize("format_name", ["format-1", "format-2"])
def test_device_delivers_its_backlog_and_maps_only_new_input(format_name, tmp_path, mosquitto):
    url = mosquitto().url
    device_directory = copy_device(format_name, tmp_path, url)
    stored_ids = read_map_ids(device_directory)
    ((outbox_name, last_sequence),) = query_outbox(device_directory, "SELECT name, last_sequence FROM outbox")
    for shot in make_flight_line(2):  # known by the keys `adopted` and `capture`, under new paths
        write_dji_capture(device_directory / "card/copy", shot)
    shutil.copy(MOSAIC_PATH, device_directory / "card/half.tif")
    received_directory = shutil.copytree(RELEASED_DIRECTORY / format_name / "received", tmp_path / "received") / "drone"
    moved_path = received_directory / f"{stored_ids[1]}.tif"
    moved_path.unlink()

    def is_finished(status):
        is_idle = status["waiting"] == 0 and status["undelivered"] == 0
        return is_idle and status["held"][-1][1] > last_sequence

    with Listener(url) as listener, make_subscriber_process(tmp_path, url, name="office") as receiver:
        receiver.wait_for_log("listening")
        with run_service(device_directory / "profile.toml"):
            status = listener.wait_for_status(is_finished)

    assert status["outbox"] == outbox_name
    assert status["held"][-1][1] == last_sequence + 1
    assert status["set_aside"] == 1
    assert "fatal.tif" in (device_directory / "state/set-aside.csv").read_text("utf-8")  # by the key `deaths`
    assert not moved_path.exists()  # the receiver's ledger lists it
    retained_ids = read_map_ids(device_directory)
    discarded_ids = set(stored_ids.values()) - set(retained_ids.values())
    # Commit aec59b1 mapped half.tif while it was half copied, and noted that by the key `partial`.
    assert [map_id.split("-")[-2] for map_id in discarded_ids] == (["half"] if format_name == "format-2" else [])
    for sequence, map_id in retained_ids.items():
        if sequence > 1:
            assert_same_map(map_id, received_directory, device_directory, TOLERANCES[format_name])


@pytest.mark.parametrize("format_name", ["format-1", "format-2"])
def test_receiver_completes_a_half_received_map(format_name, tmp_path, mosquitto):
    url = mosquitto().url
    device_directory = copy_device(format_name, tmp_path, url)
    map_id = read_map_ids(device_directory)[3]
    received_directory = shutil.copytree(RELEASED_DIRECTORY / format_name / "received", tmp_path / "received")
    stored_parts = {path.read_bytes() for path in (received_directory / ".incoming").rglob("*.*") if path.is_file()}
    messages = query_outbox(device_directory, "SELECT topic, payload FROM messages WHERE sequence = 3 ORDER BY number")
    missing_messages = [(topic, payload) for topic, payload in messages if payload not in stored_parts]
    assert len(missing_messages) < len(messages)

    with Listener(url) as listener, make_subscriber_process(tmp_path, url, name="office", serve=0) as receiver:
        receiver.wait_for_log("listening")
        for topic, payload in missing_messages:
            listener.client.publish(topic, payload, qos=1)
        wait_until(
            lambda: any(receipt.get("detail", "full") == "full" for receipt in listener.get_json_payloads("/receipt"))
        )
        page_url = re.search(r"http://127\.0\.0\.1:\d+", receiver.log)[0]
        assert_page_serves_stored_map(page_url, read_map_ids(device_directory)[1])
        if format_name == "format-2":
            (field_path,) = (received_directory / "drone/mosaics").glob("*.tif")
            table_path = field_path.with_suffix(".zones.csv")
            wait_until(lambda: "3" in read_csv_column(table_path, "looks"))  # two stored frames and the new one

    assert_same_map(map_id, received_directory / "drone", device_directory, TOLERANCES[format_name])
    assert read_csv_column(received_directory / f"drone/{map_id}.zones.csv", "id")


def assert_page_serves_stored_map(page_url, map_id):
    page_id = f"drone/{map_id}"

    def fetch_response(route, **query):
        with urlopen(f"{page_url}/viewer/{route}?{urlencode({'id': page_id} | query)}") as response:
            return response.read()

    assert json.loads(fetch_response("state"))["map_version"]
    assert page_id in [entry["id"] for entry in json.loads(fetch_response("maps", count=50))["maps"]]
    assert json.loads(fetch_response("maps", count=50, search="no such source"))["maps"] == []
    description = json.loads(fetch_response("map"))
    assert description["summary"]["id"] == map_id
    assert json.loads(gzip.decompress(fetch_response("zones")))["columns"]["id"]
    assert fetch_response("tile", version="", zoom=0, x=0, y=0, low=0, high=1).startswith(b"\x89PNG")
    longitude, latitude = np.reshape(description["bounds"], (2, 2)).mean(axis=0).tolist()
    assert "estimate" in json.loads(fetch_response("value", longitude=longitude, latitude=latitude))
    assert fetch_response("download", label="Map (GeoTIFF)").startswith(b"II")  # a little-endian TIFF


@contextmanager
def serve_camera_files(request_paths):
    """Serve CAMERA_FILES on loopback as a MicaSense camera does, and append each request's path to `request_paths`."""
    file_entries = [{"name": name, "size": len(content)} for name, content in CAMERA_FILES.items()]
    responses = {
        "/files/": json.dumps({"directories": ["0000SET"], "files": []}).encode(),
        "/files/0000SET/": json.dumps({"directories": ["000"], "files": []}).encode(),
        "/files/0000SET/000/": json.dumps({"directories": [], "files": file_entries}).encode(),
    } | {f"/files/0000SET/000/{name}": content for name, content in CAMERA_FILES.items()}

    class CameraHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            request_paths.append(self.path)
            self.send_response(200)
            self.send_header("Content-Length", str(len(responses[self.path])))
            self.end_headers()
            self.wfile.write(responses[self.path])

    with ThreadingHTTPServer(("127.0.0.1", 0), CameraHandler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_camera_files_are_not_fetched_again(tmp_path, mosquitto):
    profile_path = copy_device("format-2", tmp_path, mosquitto().url) / "profile.toml"
    request_paths = []
    with serve_camera_files(request_paths) as camera_url:
        profile = profile_path.read_text("utf-8").replace('folder = "card"', f'micasense = "{camera_url}"')
        profile_path.write_text(profile.replace('camera = "mavic3m"', ""), "utf-8")
        with run_service(profile_path):
            wait_until(lambda: request_paths.count("/files/") >= 4)  # a new file is fetched after the second listing
    # One file is read to identify the card.
    assert [path for path in request_paths if path.endswith(".tif")] == ["/files/0000SET/000/IMG_0001_1.tif"]
