"""Which maps are blended, and which field map is current, when a capture has several maps."""

import math

import pytest

from edge_runtime.receiver.field_catalog import FieldCatalog, list_field_records
from edge_runtime.receiver.flights import FlightTracker
from edge_runtime.receiver.map_index import MapIndex
from tests.support.corrected_maps import MapSpec
from tests.support.replay import write_frame


def add_maps(directory, model, indices, replaces=""):
    """Add maps to a newly started tracker, and return the (id, state, map count) of each current field."""
    tracker = FlightTracker(directory / "drone")
    for index in indices:
        tracker.add_map(write_frame(directory / "sent", model, index), [f"{old}-{index}" for old in replaces])
    tracker.update_field_maps()
    summaries = [record.summary for _, record in list_field_records(directory)]
    return [(summary.id, summary.state, summary.map_count) for summary in summaries]


def finish_flights(directory):
    """Finish every flight, and return the (state, omitted map count) of each current field by its id."""
    catalog = FieldCatalog(directory)
    catalog.refresh_device("drone")
    catalog.finish_flights("drone", math.inf)
    summaries = [record.summary for record in catalog.get_records()["drone"].values()]
    return {summary.id: (summary.state, summary.omitted_map_count) for summary in summaries}


@pytest.mark.parametrize("placement", [None, "by 40 frames"])
@pytest.mark.parametrize("second_source", ["orthomosaic", "a copy"])
def test_second_map_of_a_mosaic_is_not_blended_with_the_first(tmp_path, placement, second_source):
    tracker = FlightTracker(tmp_path)
    for map_id, source in {"first": "orthomosaic", "second": second_source}.items():
        fields = {"id": map_id, "source": source, "placement": placement, "frame_count": placement and 40}
        tracker.add_map(write_frame(tmp_path, "b", 0, **fields))
    assert tracker.update_field_maps() == []


def test_second_map_of_a_capture_is_not_blended_with_the_first(tmp_path):
    add_maps(tmp_path, "b", [0, 1])
    tracker = FlightTracker(tmp_path / "drone")
    tracker.add_map(write_frame(tmp_path, "b", 0, id="again"))
    (field_map,) = tracker.update_field_maps()
    assert field_map.summary.frame_count == 2
    assert list(tmp_path.glob("drone/mosaics/*.tif")) == [field_map.path]


@pytest.mark.slow
def test_gap_that_is_flown_again_joins_its_flight(tmp_path):
    tracker = FlightTracker(tmp_path)
    for index, centre in enumerate([0, 250, 500, 10]):  # the last is 490 m from the one before
        tracker.add_map(MapSpec(index, centre, (40, 60)).write_map_file(tmp_path, 40))
    assert [field_map.summary.frame_count for field_map in tracker.update_field_maps()] == [4]


@pytest.mark.parametrize("replaces", ["a", ""])
def test_old_field_stays_current_until_all_its_maps_are_replaced(tmp_path, replaces):
    assert add_maps(tmp_path, "a", [0, 1, 2]) == [("field-a-0", "growing", 3)]
    assert add_maps(tmp_path, "b", [2, 1], replaces) == [("field-a-0", "remapping", 3)]
    assert add_maps(tmp_path, "b", [0], replaces) == [("field-b-0", "growing", 3)]
    assert [path.name for path in tmp_path.glob("drone/mosaics/replaced/*.tif")] == ["field-a-0.tif"]
    assert sorted(path.stem for path in tmp_path.glob("drone/mosaics/.frames/*.tif")) == ["b-0", "b-1", "b-2"]


@pytest.mark.parametrize("indices", [[0, 1, 2], [0, 1]])
def test_rollback_restores_the_earlier_field(tmp_path, indices):
    add_maps(tmp_path, "a", [0, 1, 2])
    add_maps(tmp_path, "b", indices, replaces="a")
    assert add_maps(tmp_path, "a", indices, replaces="b") == [("field-a-0", "growing", 3)]


def test_third_model_replaces_both_earlier_ones(tmp_path):
    add_maps(tmp_path, "a", [0, 1, 2])
    add_maps(tmp_path, "b", [0, 1], replaces="a")
    assert add_maps(tmp_path, "c", [0, 1], replaces="ba") == [("field-a-0", "remapping", 3)]
    assert add_maps(tmp_path, "c", [2], replaces="a") == [("field-c-0", "growing", 3)]


def test_flight_whose_frames_were_removed_is_replaced_too(tmp_path, monkeypatch):
    monkeypatch.setattr("edge_runtime.receiver.flights.MAX_FRAME_COUNT", 3)
    add_maps(tmp_path, "a", [0, 1, 2])
    add_maps(tmp_path, "c", [400, 401, 402])
    assert not list(tmp_path.glob("drone/mosaics/.frames/a-*"))
    add_maps(tmp_path, "b", [0], replaces="a")
    assert add_maps(tmp_path, "b", [1], replaces="a")[0] == ("field-a-0", "remapping", 3)
    assert finish_flights(tmp_path) == {"field-b-0": ("partial", 1), "field-c-400": ("complete", 0)}


@pytest.mark.parametrize("is_removed_first", [True, False])
@pytest.mark.parametrize(("first_index", "omitted_index"), [(0, 2), (1, 0)])
def test_field_stays_partial_after_its_predecessors_frames_are_removed(
    tmp_path, monkeypatch, first_index, omitted_index, is_removed_first
):
    monkeypatch.setattr("edge_runtime.receiver.flights.MAX_FRAME_COUNT", 6)
    indices = [first_index, first_index + 1]
    add_maps(tmp_path, "a", [0, 1, 2])
    if is_removed_first:
        add_maps(tmp_path, "c", [400, 401, 402, 403])
    add_maps(tmp_path, "b", indices, replaces="a")
    if not is_removed_first:
        add_maps(tmp_path, "c", [400, 401])
    assert not list(tmp_path.glob("drone/mosaics/.frames/a-*"))
    other_flight = {"field-c-400": ("complete", 0)}
    assert finish_flights(tmp_path) == other_flight | {f"field-b-{first_index}": ("partial", 1)}

    monkeypatch.setattr("edge_runtime.receiver.flights.MAX_FRAME_COUNT", 20)
    add_maps(tmp_path, "b", [3])  # a new capture is not the omitted one
    assert finish_flights(tmp_path) == other_flight | {f"field-b-{first_index}": ("partial", 1)}
    add_maps(tmp_path, "d", [*indices, 3], replaces="b")
    assert finish_flights(tmp_path) == other_flight | {f"field-d-{first_index}": ("partial", 1)}
    add_maps(tmp_path, "d", [omitted_index], replaces="a")
    assert finish_flights(tmp_path) == other_flight | {"field-d-0": ("complete", 0)}


def test_map_that_arrives_after_its_replacement_is_ignored(tmp_path):
    add_maps(tmp_path, "b", [0, 1], replaces="a")
    assert add_maps(tmp_path, "a", [0, 1]) == [("field-b-0", "growing", 2)]


def test_index_holds_only_the_newest_maps_and_finds_the_others(tmp_path, monkeypatch):
    monkeypatch.setattr("edge_runtime.receiver.map_index.MAX_INDEXED_MAP_COUNT", 2)
    map_index = MapIndex(tmp_path)
    for index in range(4):
        map_index.add_map("drone", write_frame(tmp_path / "drone", "a", index, placement=None))
    assert list(map_index.paths["drone"]) == ["a-2", "a-3"]
    assert len(list(map_index.iter_newest_maps("drone"))) == 4
    assert map_index.open_map("drone", "a-0").summary.id == "a-0"
    with pytest.raises(KeyError):
        map_index.open_map("drone", "../drone/a-0")


def test_field_still_names_the_one_that_it_replaced_after_later_updates(tmp_path):
    add_maps(tmp_path, "a", [1, 2])
    add_maps(tmp_path, "b", [1, 2], replaces="a")
    for index, expected in {3: ("field-a-1",), 0: ("field-a-1", "field-b-1")}.items():  # the last renames the field
        add_maps(tmp_path, "b", [index])
        ((_, record),) = list_field_records(tmp_path)
        assert record.summary.replaces == expected
