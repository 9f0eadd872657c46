"""Blocks without readings on field maps and on received maps, for two simulated crops beside a road."""

import json

import numpy as np
import pytest
import shapely

from edge_runtime.core.windows import Window
from edge_runtime.mapping.corrections import build_correction_tags
from edge_runtime.mapping.map_file import MapFile, write_map
from edge_runtime.mapping.planes import COVER, ESTIMATE, UNCERTAINTY
from edge_runtime.mapping.reading_positions import (
    MAX_SENT_POSITION_COUNT,
    build_position_tags,
    select_nearest_positions,
)
from edge_runtime.mapping.unsampled_blocks import (
    BLOCKS_UNSAMPLED,
    UnsampledBlock,
    read_unsampled_blocks,
    withdraw_intervals,
)
from edge_runtime.model.scope import SamplingSession, Scope
from edge_runtime.mqtt.broker import Broker
from edge_runtime.mqtt.messages import iter_map_messages
from edge_runtime.mqtt.topics import MAX_MESSAGE_BYTES, MapTopic
from edge_runtime.receiver import field_blocks
from edge_runtime.receiver.assembler import Assembler
from edge_runtime.receiver.field_records import read_field_records
from edge_runtime.receiver.flights import FlightTracker
from edge_runtime.receiver.receiver import Receiver
from edge_runtime.receiver.record_import import import_missing_records
from edge_runtime.zones.zone_diagnostics import UNSAMPLED_BLOCK
from tests.support.corrected_maps import TIED_SUMMARY_FIELDS, MapSpec, convert_to_degrees
from tests.support.processes import Listener
from tests.support.replay import ReplayDevice, prepare_messages, read_retained_fields, run_until

pytestmark = pytest.mark.slow

SUMMARY_FIELDS = TIED_SUMMARY_FIELDS | {"uncertainty": 3, "minimum": 0, "p02": 30, "p98": 50, "maximum": 60}
PLOTS = {"west": shapely.box(-16, -4, -8, 4), "east": shapely.box(38, -4, 46, 4)}
# Only the last frame shows the eastern crop, and it is too few frames to cause a search.
FRAME_EASTINGS = [-10, -9, -8, -7, -6, -5, -4, -3, 30]


def to_position(east, north=0):
    return convert_to_degrees(shapely.Point(east, north)).coords[0]


def write_two_crop_frame(directory, index, east, reading_eastings=(-10,)):
    """Write a frame of 60 x 40 m. Rows of 48 SPAD end at 22 m east, and rows of 38 SPAD begin at 34 m."""
    spec = MapSpec(index, east, (160, 240), summary_fields=SUMMARY_FIELDS, pixel_size=0.25)
    rows, columns = np.indices(spec.shape) + 0.5
    positions = spec.compute_positions(columns, rows)
    is_west_crop = (positions.real < 22) & (positions.imag % 3 < 1.75)
    is_east_crop = (positions.real > 34) & (positions.real % 2.5 < 1.5)
    planes = np.zeros((4, *spec.shape), np.float32)
    planes[ESTIMATE] = np.select([is_west_crop, is_east_crop], [48, 38], np.nan)
    planes[UNCERTAINTY] = np.where(is_west_crop | is_east_crop, 3, np.nan)
    planes[COVER] = is_west_crop | is_east_crop
    tags = build_correction_tags([spec.build_correction()])
    tags |= build_position_tags([to_position(easting) for easting in reading_eastings])
    directory.mkdir(exist_ok=True)
    blocks = [(Window.from_shape(spec.shape), planes)]
    return write_map(directory / f"map-{index}.tif", spec.grid, blocks, spec.build_summary, 1, tags)


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    directory = tmp_path_factory.mktemp("frames")
    return [write_two_crop_frame(directory, index, east) for index, east in enumerate(FRAME_EASTINGS)]


def add_frames(tracker, frames):
    for frame in frames:
        tracker.add_map(frame)
    (field_map,) = tracker.update_field_maps()
    return field_map


def test_complete_table_marks_a_block_that_only_the_last_frame_shows(tmp_path, mosquitto, frames):
    broker = mosquitto()
    flight = [prepare_messages(frame, PLOTS, sequence) for sequence, frame in enumerate(frames, 1)]
    with Listener(broker.url) as listener, Receiver(Broker(url=broker.url), tmp_path / "received") as receiver:
        device = ReplayDevice(listener.client)

        def get_field():
            return receiver.catalog.get_record("drone", "field-map-0").summary

        device.send_flight(flight[:-1])
        run_until(receiver, lambda: receiver.map_counts["drone"] == len(flight) - 1)
        receiver.flush_field_maps()
        device.send_flight(flight[-1:])
        device.send_status(has_ended=True)
        run_until(receiver, lambda: get_field().complete)
        assert get_field().codes[0] == BLOCKS_UNSAMPLED.code
    messages = read_retained_fields(broker)
    summary = messages["drone/field/field-map-0"]
    assert (summary["verdict"], summary["complete"]) == ("caution", True)
    assert summary["mean"] == pytest.approx(48, abs=0.05)
    rows = {row["id"]: row for row in messages["drone/field/field-map-0/plots/0"]["rows"]}
    assert rows["west"]["uncertainty"] is not None
    assert UNSAMPLED_BLOCK.code not in rows["west"]["codes"]
    assert rows["east"]["uncertainty"] is None
    assert (rows["west"]["unit"], rows["east"]["unit"]) == ("SPAD", "")
    assert UNSAMPLED_BLOCK.code in rows["east"]["codes"]

    record = receiver.catalog.get_record("drone", "field-map-0")
    record.path.write_bytes(b"damaged")
    import_missing_records(record.device_directory, FlightTracker(record.device_directory))
    (restored,) = read_field_records(record.device_directory)
    assert {plot.id: plot.unit for plot in restored.read_plots()} == {"west": "SPAD", "east": ""}


def test_small_updates_reuse_the_blocks(tmp_path, frames, monkeypatch):
    tracker = FlightTracker(tmp_path)
    first_map = add_frames(tracker, frames[2:])
    monkeypatch.setattr(field_blocks, "find_unsampled_blocks", lambda *_: pytest.fail("it searched again"))
    tracker.add_map(write_two_crop_frame(tmp_path / "later", 20, 10))
    (second_map,) = tracker.update_field_maps()
    assert second_map.summary.id == first_map.summary.id == first_map.path.stem
    assert second_map.summary.codes[0] == BLOCKS_UNSAMPLED.code
    assert second_map.summary.uncertainty == pytest.approx(3)


def test_restart_repeats_a_pending_search(tmp_path, frames):
    tracker = FlightTracker(tmp_path)
    add_frames(tracker, frames[:-1])
    assert not read_unsampled_blocks(add_frames(tracker, frames[-1:]))
    (field_map,) = FlightTracker(tmp_path).update_field_maps()
    assert len(read_unsampled_blocks(field_map)) == 1
    assert not FlightTracker(tmp_path).update_field_maps()


def test_block_regains_its_intervals_when_a_later_frame_brings_its_reading(tmp_path, frames):
    tracker = FlightTracker(tmp_path)
    assert read_unsampled_blocks(add_frames(tracker, frames))
    add_frames(tracker, [write_two_crop_frame(tmp_path / "later", 20, -45, reading_eastings=(-10, 45))])
    tracker.schedule_block_searches()
    (field_map,) = tracker.update_field_maps()
    planes = field_map.read()
    assert BLOCKS_UNSAMPLED.code not in field_map.summary.codes
    np.testing.assert_array_equal(np.isfinite(planes[UNCERTAINTY]), np.isfinite(planes[ESTIMATE]))


def test_received_map_keeps_its_blocks_in_each_detail(tmp_path):
    outline = shapely.Point(180, 80).buffer(50, quad_segs=2000)
    map_file = withdraw_intervals(write_two_crop_frame(tmp_path, 0, 30), [UnsampledBlock("block B2", outline)])
    assembler = Assembler(tmp_path / "received")
    reductions = []
    for message in iter_map_messages(map_file, [], "drone", ["coarse", "full"]):
        assert len(message.payload) <= MAX_MESSAGE_BYTES
        for topic in assembler.store_message(MapTopic.from_topic(message.topic), message.payload):
            received = MapFile.open(assembler.assemble_map(topic).map_file.path)
            reductions.append(received.summary.reduction)
            (block,) = read_unsampled_blocks(received)
            assert block.name == "block B2"
            assert np.multiply(block.outline.bounds, reductions[-1]) == pytest.approx(outline.bounds, abs=0.5)
    assert reductions == [2, 1]


@pytest.mark.parametrize(
    "wkt",
    [
        "no geometry",
        "POINT (1 1)",
        "POLYGON ((0 0, 1 1, 2 2, 0 0))",
        "POLYGON ((0 0, nan 0, 9 9, 0 0))",
        "POLYGON ((0 0, 1e300 0, 1e300 1e300, 0 0))",
        "CURVEPOLYGON (CIRCULARSTRING (0 0, 4 0, 4 4, 0 4, 0 0))",
        "GEOMETRYCOLLECTION (POINT (1 1), POLYGON ((0 0, 9 0, 9 9, 0 0)))",
    ],
)
@pytest.mark.filterwarnings("ignore:invalid value encountered in from_wkt")
def test_map_with_an_invalid_block_is_received_without_it(tmp_path, frames, wkt):
    *tile_messages, item_message = iter_map_messages(frames[0], [], "drone", ["coarse"])
    item = json.loads(item_message.payload)
    item["properties"]["spadmap:unsampled_blocks"] = {"block B1": wkt}
    assembler = Assembler(tmp_path)
    for message in [*tile_messages, item_message._replace(payload=json.dumps(item).encode())]:
        topics = assembler.store_message(MapTopic.from_topic(message.topic), message.payload)
    assert read_unsampled_blocks(assembler.assemble_map(*topics).map_file) == []


def test_frame_carries_only_the_nearest_readings_of_its_field():
    grid = MapSpec(0, 0).grid
    positions = [to_position(east) for east in range(300, 0, -1)]

    def select_positions(positions):
        scope = Scope(occasions=(SamplingSession(readings=len(positions)),), other_day=0, positions=tuple(positions))
        return select_nearest_positions(scope, grid)

    np.testing.assert_allclose(
        select_positions(positions), positions[::-1][:MAX_SENT_POSITION_COUNT], atol=1e-6, rtol=0
    )
    assert select_positions([to_position(2000)]) == []
