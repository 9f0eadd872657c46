"""Field maps from simulated and real flights, through a service, a broker and a subscriber."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import shapely

from edge_runtime.mapping.corrections import read_corrections
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.broker import Broker
from edge_runtime.receiver.map_index import MapIndex
from edge_runtime.receiver.receiver import Receiver
from edge_runtime.sensors.cameras.registry import CAMERAS
from tests.support.builders import get_float_column, make_identity_model, read_rows, write_file, write_rows
from tests.support.cameras import (
    CaptureSpec,
    compute_ground_reflectance,
    make_flight_line,
    make_panel_capture_spec,
    write_micasense_capture,
)
from tests.support.commands import requires_shared_data
from tests.support.flights import (
    compare_vineyard_field_map,
    measure_max_position_error,
    run_service_and_subscriber,
    wait_for_field_map,
)
from tests.support.processes import Listener, list_received_maps, wait_until
from tests.support.replay import read_retained_fields

pytestmark = pytest.mark.slow

NIR_PROFILE = {"input": {"panel_reflectance": 0.5, "height": 40}, "map": {"mask": "none", "support": "0"}}
TREE_POSITIONS = [(east, north) for east in (-6.0, 0.0, 6.0) for north in range(-20, 21, 5)]


@pytest.fixture
def directory(tmp_path):
    write_file(make_identity_model("100 * nir", bands=CAMERAS["rededge"], unit="%"), tmp_path / "model.onnx")
    write_micasense_capture(tmp_path / "card", make_panel_capture_spec(code="RP02-1234567-SC"))
    return tmp_path


def read_current_table(field_map):
    """Return the rows of the field map's table, or None while the table belongs to another map."""
    rows = read_rows(field_map.path.with_suffix(".zones.csv"))
    return rows if rows and rows[0]["map"] == field_map.summary.id else None


def test_field_map_and_table_are_corrected_across_subscriber_restart(directory, mosquitto):
    broker = mosquitto()
    captures = make_flight_line(5, yaw_error=20)
    rows = [
        (f"T{index}", *CaptureSpec(east=east, north=north).position)
        for index, (east, north) in enumerate(TREE_POSITIONS)
    ]
    zones = {
        "plots": str(write_rows(directory / "trees.csv", ["tree", "latitude", "longitude"], rows)),
        "radius": 1.5,
        "reference": "T4",
    }
    with (
        Listener(broker.url) as listener,
        run_service_and_subscriber(directory, broker.url, zones=zones, **NIR_PROFILE) as (subscriber, _),
    ):
        for capture in captures[:3]:
            write_micasense_capture(directory / "card", capture)
        wait_for_field_map(directory, 3)
        subscriber.kill()
        (directory / "archive").mkdir()
        for path in directory.glob("received/drone/*.*"):
            shutil.move(path, directory / "archive")
        subscriber.start()
        for capture in captures[3:]:
            write_micasense_capture(directory / "card", capture)
        field_map = wait_for_field_map(directory, 5)
        table = wait_until(lambda: read_current_table(field_map))
    sent_maps = [MapFile.open(path) for path in sorted(directory.glob("state/maps/*.tif"))]
    assert measure_max_position_error(sent_maps[0], 6) > 2
    assert measure_max_position_error(field_map) <= 0.5
    assert [correction.id for correction in read_corrections(sent_maps[1])] == [sent_maps[0].summary.id]
    assert read_corrections(sent_maps[1])[0].move[2] == pytest.approx(20, abs=3)  # by two frames alone
    assert sum(topic.endswith("/item/3") or topic.endswith("/item/2") for topic, _ in listener.messages) == 5
    assert field_map.grid.pixel_size == 0.25
    assert len(list(directory.glob("received/drone/mosaics/*.tif"))) == 1
    east, north = np.meshgrid(*[np.linspace(-1.5, 1.5, 31)] * 2)
    expected_means = [
        100 * compute_ground_reflectance(840, east + x, north + y)[np.hypot(east, north) <= 1.5].mean()
        for x, y in TREE_POSITIONS
    ]
    assert [row["id"] for row in table] == [name for name, *_ in rows]
    assert get_float_column(table, "mean") == pytest.approx(expected_means, abs=2)  # they range from 25 to 50
    assert table[4]["looks"] == "2"
    assert table[4]["sufficiency"] == "1.0"
    assert 0 < np.nanmax(get_float_column(table, "looks_sd")) < 1


def test_gaps_and_saturated_frames_are_marked_until_a_second_pass(directory, mosquitto):
    captures = [
        CaptureSpec(index + 1, 0, north, seconds=4 * index)
        for index, north in enumerate([-50, -35, -20, 20, 35, 50, 65, 80])
    ]
    captures[-1] = replace(captures[-1], sun=4, sensor_shade=0.25)

    def read_defects(field_map):
        features = json.loads(field_map.path.with_suffix(".refly.geojson").read_text())["features"]
        return {feature["properties"]["reason"]: shapely.geometry.shape(feature["geometry"]) for feature in features}

    with run_service_and_subscriber(directory, mosquitto().url, input=NIR_PROFILE["input"]):
        for capture in captures:
            write_micasense_capture(directory / "card", capture)
        field_map = wait_for_field_map(directory, 8)
        assert MapFile.open(list_received_maps(directory)[-1]).summary.verdict == "unfit"
        assert field_map.summary.verdict == "caution"
        assert np.isnan(field_map.read()[0, :30]).all()  # only the saturated frame shows that end
        wait_until(lambda: len(read_defects(field_map)) == 2)
        defects = read_defects(field_map)
        assert defects["a gap in the coverage"].contains(shapely.Point(CaptureSpec().position[::-1]))
        assert defects["saturated, so lower the exposure"].contains(shapely.Point(CaptureSpec(north=85).position[::-1]))
        for capture in (CaptureSpec(20, 0, 84, seconds=40), CaptureSpec(21, 0, 0, seconds=60)):
            write_micasense_capture(directory / "card", capture)
        field_map = wait_for_field_map(directory, 10)
        wait_until(lambda: not read_defects(field_map))
        assert field_map.summary.verdict == "ok"


def test_field_map_is_independent_of_arrival_order(directory, mosquitto):
    with run_service_and_subscriber(directory, mosquitto().url, **NIR_PROFILE):
        for capture in [*make_flight_line(4, yaw_error=10), *make_flight_line(2, first_number=11, seconds=1000)]:
            write_micasense_capture(directory / "card", capture)
        expected = wait_for_field_map(directory, 4)
        wait_for_field_map(directory, 2)
    map_index = MapIndex(directory / "again")
    for map_number in (3, 2, 1, 3, 0):
        map_index.add_map("drone", MapFile.open(list_received_maps(directory)[map_number]))
        map_index.update_field_maps()
    (path,) = directory.glob("again/drone/mosaics/*.tif")
    assert path.name == expected.path.name
    np.testing.assert_array_equal(MapFile.open(path).read(), expected.read())
    # With its frames gone, as after an upgrade, two late maps do not replace it.
    shutil.rmtree(path.parent / ".frames")
    map_index = MapIndex(directory / "again")
    for map_number in (0, 1):
        map_index.add_map("drone", MapFile.open(list_received_maps(directory)[map_number]))
    assert map_index.update_field_maps() == []


@requires_shared_data
def test_incremental_vineyard_map_matches_its_orthomosaic(tmp_path, mosquitto):
    broker = mosquitto()
    position_error, plot_difference, repeat_sd, rows = compare_vineyard_field_map(tmp_path, broker.url)
    assert position_error <= 0.5
    assert plot_difference <= repeat_sd
    with Receiver(Broker(url=broker.url), tmp_path / "received"):  # the subscriber's process was killed
        pass
    published_rows = [row for part in read_retained_fields(broker).values() for row in part.get("rows", [])]
    expected_means = {row["id"]: float(row["mean"]) if row["mean"] else None for row in rows}
    assert {row["id"]: row["mean"] for row in published_rows} == expected_means
