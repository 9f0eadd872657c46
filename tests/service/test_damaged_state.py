"""Each file that the service or the receiver has written is damaged in turn.

The files are found by walking both directories after a simulated flight, so a file that is added later is tested too.
"""

import logging
import re
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from edge_runtime.core.errors import InputError, SpadmapError
from edge_runtime.io.text import read_settings
from edge_runtime.io.truncation import is_truncated
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.topics import MapTopic
from edge_runtime.receiver.assembler import Assembler
from edge_runtime.service import check as check_module
from edge_runtime.service import pipeline
from edge_runtime.service.profile import Profile
from edge_runtime.service.service import Service
from edge_runtime.service.warm_up import warm_up_kernels
from tests.support.builders import make_identity_model, write_file, write_rows
from tests.support.cameras import (
    CaptureSpec,
    make_flight_line,
    make_panel_capture_spec,
    make_small_dji_tags,
    write_dji_capture,
)
from tests.support.clocks import read_accelerated_clock
from tests.support.commands import invoke_cli
from tests.support.file_damage import truncate_to_empty, truncate_to_half
from tests.support.in_process import receive_until, run_accelerated_service
from tests.support.processes import Listener, Mosquitto, list_received_maps, write_profile

pytestmark = pytest.mark.slow

DAMAGE_FUNCTIONS = [truncate_to_empty, truncate_to_half]
SNAPSHOT_DIRECTORIES = ("card", "state", "received")


class Flight(NamedTuple):
    """A snapshot, as after a power cut. Maps 1 and 2 are received, and map 3 is held and partly received."""

    directory: Path
    broker: Mosquitto

    @property
    def profile_path(self):
        return self.directory / "profile.toml"

    def restore_snapshot(self, *names):
        for name in names:
            shutil.rmtree(self.directory / name)
            shutil.copytree(self.directory / "snapshot" / name, self.directory / name)

    def list_files(self, name):
        """Return one non-empty file of each type in the snapshot's directory `name`. Ids are ignored in a type."""
        snapshot = self.directory / "snapshot"
        paths = sorted(path.relative_to(snapshot) for path in (snapshot / name).rglob("*") if has_content(path))
        paths_by_type = {re.sub(r"[\w-]*\d[\w-]*", "#", path.as_posix()): self.directory / path for path in paths}
        return list(paths_by_type.values())

    def receive_maps(self, count):
        def is_done(subscriber):
            status = subscriber.statuses.get("drone")
            return status and not status.undelivered and len(read_received_maps(self.directory)) == count

        return receive_until(self.broker.url, self.directory / "received", is_done, clock=read_accelerated_clock)


def has_content(path):
    return path.is_file() and path.stat().st_size > 0


def build_half_size_tags(band):
    center = {"CalibratedOpticalCenterX": 160, "CalibratedOpticalCenterY": 120, "CalibratedFocalLength": 270}
    lens = {"DewarpData": "2026-01-01;270,270,0,0,0,0,0,0,0", "CalibratedHMatrix": "1,0,0,0,1,0,0,0,1"}
    return make_small_dji_tags(band) | center | lens


def read_received_maps(directory):
    """Return the intact maps that are there in full detail, by source."""
    maps = {}
    for path in list_received_maps(directory):
        with suppress(InputError):
            if is_truncated(path):
                continue
            map_file = MapFile.open(path)
            if map_file.summary.reduction == 1:
                maps[map_file.summary.source] = map_file
    return maps


def read_tree(directory):
    """Return the content of each file by path, except for SQLite's -shm file, which every reader updates."""
    return {
        path: path.is_file() and not path.name.endswith("-shm") and path.read_bytes() for path in directory.rglob("*")
    }


def read_serials(state_directory):
    with closing(sqlite3.connect(state_directory / "outbox.sqlite")) as connection:
        rows = connection.execute("SELECT name, sequence, id FROM outbox, maps").fetchall()
    return {(name, sequence): map_id for name, sequence, map_id in rows}


def run_check(profile_path):
    """Run the pre-flight check, and remove the log handlers that it installs, whose stream is then closed."""
    result = invoke_cli(("run", profile_path), {"check": True})
    logging.getLogger("edge_runtime").handlers = []
    return result


@pytest.fixture(scope="module")
def flight(tmp_path_factory):
    directory = tmp_path_factory.mktemp("flight")
    write_file(make_identity_model("100 * NDRE"), directory / "model.onnx")
    plots_path = write_rows(directory / "trees.csv", ["latitude", "longitude"], [CaptureSpec(north=-6).position])
    capture_specs = make_flight_line(4)
    with pytest.MonkeyPatch.context() as monkeypatch, Mosquitto(directory) as broker:
        for module in (pipeline, check_module):  # test_warm_up.py tests it
            monkeypatch.setattr(module, warm_up_kernels.__name__, lambda *_: None)
        tables = {
            "source": {"settle_seconds": 0},
            "input": {"panel_reflectance": 0.5},
            "zones": {"plots": str(plots_path), "radius": 3},
            "mqtt": {"receiver": "office", "detail": "full"},
        }
        write_profile(directory, broker.url, **tables)
        flight = Flight(directory, broker)
        for capture_spec in (make_panel_capture_spec(), *capture_specs[:2]):
            write_dji_capture(directory / "card", capture_spec, build_half_size_tags)
        with run_accelerated_service(flight.profile_path):
            flight.receive_maps(2)
        write_dji_capture(directory / "card", capture_specs[2], build_half_size_tags)
        with Listener(broker.url) as listener, run_accelerated_service(flight.profile_path):
            listener.wait_for_status(lambda status: status["held"] == [[1, 3]] and not status["backlog"])
            map_messages = [
                (topic, payload) for name, payload in listener.messages if (topic := MapTopic.from_topic(name))
            ]
            lost_topic = next(topic for topic, _ in map_messages if topic.tile and topic.level == 0)
            assembler = Assembler(directory / "received")
            for topic, payload in map_messages:
                if topic != lost_topic:
                    assembler.store_message(topic, payload)
            for name in SNAPSHOT_DIRECTORIES:
                shutil.copytree(directory / name, directory / "snapshot" / name)
        write_dji_capture(directory / "snapshot/card", capture_specs[3], build_half_size_tags)
        yield flight


@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
def test_service_delivers_every_map_after_file_damage(flight, damage, subtests, caplog):
    paths = flight.list_files("state")
    assert {".sqlite", ".sqlite-wal", ".tif", ".TIF", ".npz", ".json"} <= {path.suffix for path in paths}
    flight.restore_snapshot("state")
    previous_serials = read_serials(flight.directory / "state")
    for path in paths:
        with subtests.test(path.name):
            flight.broker.restart()
            flight.restore_snapshot(*SNAPSHOT_DIRECTORIES)
            damage(path)
            state_before = read_tree(flight.directory / "state")
            check = run_check(flight.profile_path)
            assert check.exit_code == 0, check.output
            assert read_tree(flight.directory / "state") == state_before
            caplog.clear()
            with run_accelerated_service(flight.profile_path):
                flight.receive_maps(4)
            assert not [record for record in caplog.records if record.exc_info]
            for warning in re.findall(r"^warn +\w+: (.*)", check.stdout, re.MULTILINE):
                assert warning[:200] in caplog.text
            assert len(list_received_maps(flight.directory)) == 4
            assert not any(map_file.summary.ranking for map_file in read_received_maps(flight.directory).values())
            for serial, map_id in read_serials(flight.directory / "state").items():
                assert previous_serials.get(serial, map_id) == map_id


@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
def test_receiver_recovers_or_reports_each_damaged_file(flight, damage, subtests, caplog):
    paths = flight.list_files("received")
    assert {".tile", ".json", ".tif", ".pem", ".csv", ".geojson"} <= {path.suffix for path in paths}
    flight.broker.restart()
    flight.restore_snapshot(*SNAPSHOT_DIRECTORIES)
    for path in (flight.directory / "card").glob("*0004*"):
        path.unlink()
    with run_accelerated_service(flight.profile_path):
        flight.receive_maps(3)
        (field_path,) = flight.directory.glob("received/drone/mosaics/*.tif")
        expected_field = MapFile.open(field_path).read()
        for path in paths:
            with subtests.test(str(path.relative_to(flight.directory))):
                flight.restore_snapshot("received")
                damage(path)
                caplog.clear()
                access = flight.receive_maps(3)
                assert not [record for record in caplog.records if record.exc_info]
                assert len(access.secret) == 22
                np.testing.assert_allclose(MapFile.open(field_path).read(), expected_field, atol=1e-3)
                assert not is_truncated(path) or str(path) in caplog.text
                assert path.suffix != ".tif" or not is_truncated(path)


def test_intact_files_are_not_reported_as_damaged(flight):
    flight.restore_snapshot("state", "received")
    assert "warn" not in run_check(flight.profile_path).stdout
    assert not list(filter(is_truncated, [*flight.list_files("state"), *flight.list_files("received")]))


def test_last_sequence_number_survives_lost_write_ahead_log(flight):
    flight.restore_snapshot("state")
    truncate_to_empty(flight.directory / "state/outbox.sqlite-wal")
    with closing(sqlite3.connect(flight.directory / "state/outbox.sqlite")) as connection:
        assert connection.execute("SELECT last_sequence FROM outbox").fetchone() == (3,)


def test_damaged_map_without_input_is_reported_and_quarantined(flight, caplog):
    flight.broker.restart()
    flight.restore_snapshot(*SNAPSHOT_DIRECTORIES)
    for path in (flight.directory / "card").glob("*0003*"):
        path.unlink()
    (map_path,) = flight.directory.glob("state/maps/*0003*.tif")
    truncate_to_empty(map_path)
    assert f"warn  outbox: {map_path} is damaged" in run_check(flight.profile_path).stdout
    with run_accelerated_service(flight.profile_path):
        flight.receive_maps(3)
    assert f"map 3 is no longer held: {map_path}" in caplog.text
    assert len(list(flight.directory.glob(f"state/damaged-*-{map_path.name}"))) == 1


def set_future_format(flight):
    with closing(sqlite3.connect(flight.directory / "state/outbox.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")
    return flight.profile_path


def set_missing_panel(flight):
    profile_path = flight.directory / "absent-panel.toml"
    text = flight.profile_path.read_text("utf-8")
    profile_path.write_text(text.replace("[input]", '[input]\npanel = ["absent.TIF"]'), "utf-8")
    return profile_path


def delete_marker(flight):
    (flight.directory / "state/spadmap.lock").unlink()
    return flight.profile_path


@pytest.mark.parametrize("prepare", [set_future_format, set_missing_panel, delete_marker])
def test_check_fails_with_the_error_that_stops_the_service(flight, prepare):
    flight.restore_snapshot("state")
    profile_path = prepare(flight)
    check = run_check(profile_path)
    with pytest.raises(SpadmapError) as raised:
        Service(read_settings(profile_path, Profile))
    assert check.exit_code == 1
    assert str(raised.value) in check.stdout


def test_check_creates_no_state_directory(flight):
    shutil.rmtree(flight.directory / "state")
    assert run_check(flight.profile_path).exit_code == 0
    assert not (flight.directory / "state").exists()
    (flight.directory / "state").mkdir()
