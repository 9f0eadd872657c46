"""The register of outlines, and the user's edits."""

from dataclasses import replace

import numpy as np
import pytest
import shapely

from edge_runtime.core.errors import InputError
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.zones.detection.canopy import CanopyReader
from edge_runtime.zones.detection.planting import Planting
from spadmap.project.season.edits import add_outline, apply_edits, delete_outline
from spadmap.project.season.outlines import Outline, read_outlines, retire_outlines, update_outlines, write_outlines
from tests.support.layouts import select_disc, simulate_crowns, simulate_rows, write_layout
from tests.support.prescription_maps import DEFAULT_SITE, EAST, SOUTH

WEST_PART = (EAST < 48) & (SOUTH < 36)
WHOLE_FIELD = (EAST < 72) & (SOUTH < 36)


@pytest.fixture
def make_planting(tmp_path):
    def write(is_plant):
        path = write_layout(tmp_path / f"{len(list(tmp_path.iterdir()))}.tif", is_plant)
        return Planting(CanopyReader(MapFile.open(path)))

    return write


def get_metres(outlines):
    return shapely.transform([outline.geometry for outline in outlines], DEFAULT_SITE.convert_to_metres)


def make_outline(outline_id, west, east, kind="tree"):
    return Outline(outline_id, shapely.box(west * 1e-5, 0, east * 1e-5, 1e-5), kind)


def list_ids(outlines):
    return [outline.id for outline in outlines]


def test_dead_tree_stays_and_new_ground_gets_new_ids(make_planting):
    first, _ = update_outlines([], make_planting(simulate_crowns() & WEST_PART))
    later_planting = make_planting(simulate_crowns(radius=1.5) & WHOLE_FIELD & ~select_disc(10, 9, 2))
    second, diagnostics = update_outlines(first, later_planting)
    assert len(first) == 12 * 6
    assert second[: len(first)] == first
    assert list_ids(second) == [f"T{number:03}" for number in range(1, 18 * 6 + 1)]
    assert shapely.bounds(get_metres(second[len(first) :]))[:, 0].min() > 47
    assert diagnostics[0].parameters["count"] == 6 * 6
    assert update_outlines(second, later_planting) == (second, [])


def test_rows_are_extended_without_renumbering(make_planting):
    first, _ = update_outlines([], make_planting(simulate_rows() & WEST_PART))
    second, _ = update_outlines(first, make_planting(simulate_rows(seed=1) & WHOLE_FIELD))
    assert {outline.kind for outline in second} == {"segment"}
    assert second[: len(first)] == first
    assert len(set(list_ids(second))) == len(second) > 1.3 * len(first)
    shapes = get_metres(second)
    assert shapely.area(shapes).sum() == pytest.approx(shapely.union_all(shapes).area, rel=0.01)
    for row in {outline.row for outline in second}:
        assert (
            np.ptp([shape.centroid.y for shape, outline in zip(shapes, second, strict=True) if outline.row == row]) < 1
        )


def test_each_block_gets_the_kind_that_it_shows(make_planting):
    is_plant = np.select(
        [EAST < 32, EAST < 44, EAST < 76, EAST < 88], [simulate_crowns(), False, simulate_rows(), False], True
    )
    outlines, diagnostics = update_outlines([], make_planting(is_plant & (SOUTH < 36)))
    eastings = shapely.get_coordinates(shapely.centroid(get_metres(outlines)))[:, 0]
    assert [outline.kind for outline in outlines] == np.where(eastings < 38, "tree", "segment").tolist()
    assert eastings.min() < 4 < 70 < eastings.max() < 80
    assert "block-without-outlines" in [diagnostic.code for diagnostic in diagnostics]


@pytest.mark.parametrize("is_plant", [simulate_crowns(), simulate_rows()], ids=["trees", "rows"])
def test_retired_ids_are_not_reused(make_planting, is_plant, tmp_path):
    planting = make_planting(is_plant & WEST_PART)
    first, _ = update_outlines([], planting)
    write_outlines(tmp_path / "register.geojson", retire_outlines(first))
    register, _ = update_outlines(read_outlines(tmp_path / "register.geojson"), planting)
    visible = apply_edits(register, [])
    assert len(visible) == len(first)
    assert not set(list_ids(visible)) & set(list_ids(first))


def test_cut_crown_is_redrawn_when_it_shows_whole(make_planting):
    planting = make_planting(simulate_crowns() & WEST_PART)
    outlines, _ = update_outlines([], planting)
    whole = outlines[20]
    west, south, _, north = whole.geometry.bounds
    half = whole.geometry.intersection(shapely.box(west, south, whole.geometry.centroid.x, north))
    register = [replace(whole, geometry=half, is_cut=True) if outline is whole else outline for outline in outlines]
    deletion = delete_outline(register, whole.id)
    updated, _ = update_outlines(register, planting)
    assert updated == outlines
    assert whole.id not in list_ids(apply_edits(updated, [deletion]))


def test_deletion_applies_to_a_new_detection_but_not_to_a_larger_outline():
    deletion = delete_outline([make_outline("T001", 0, 2)], "T001")
    register = [make_outline("T008", 0.2, 2.2), make_outline("T009", 1.9, 4), make_outline("C1", -9, 9, "cell")]
    assert list_ids(apply_edits(register, [deletion])) == ["T009", "C1"]


def test_added_outline_replaces_the_same_plant_until_it_is_deleted():
    register = [make_outline("T001", 0, 2), make_outline("T002", 10, 12)]
    edits = [add_outline([], make_outline("", 0, 2.5).geometry.__geo_interface__)]
    edits.append(add_outline(edits, make_outline("", 5, 30).geometry.__geo_interface__))
    assert list_ids(apply_edits(register, edits)) == ["T002", "A1", "A2"]
    edits += [delete_outline(apply_edits(register, edits), outline_id) for outline_id in ("A1", "A2")]
    assert list_ids(apply_edits(register, edits)) == ["T001", "T002"]
    assert add_outline(edits, edits[0].geometry).id == "A3"


def test_boundary_hides_the_outlines_outside_it():
    register = [make_outline("T001", 0, 2), make_outline("T002", 4, 6)]
    assert list_ids(apply_edits(register, [], make_outline("", -1, 4.5).geometry)) == ["T001"]
    assert apply_edits([], [], register[0].geometry) == []


@pytest.mark.parametrize(
    ("geometry", "message"),
    [
        ({"type": "Point", "coordinates": [1, 2]}, "expected a Polygon"),
        ({"type": "Polygon", "coordinates": [[[0, 0], [1, 1], [2, 2], [0, 0]]]}, "no area"),
        (shapely.box(500_000, 0, 500_010, 10).__geo_interface__, "in degrees"),
        ({"coordinates": []}, "not a GeoJSON polygon"),
    ],
)
def test_invalid_drawn_outline_is_refused(geometry, message):
    with pytest.raises(InputError, match=message):
        add_outline([], geometry)
