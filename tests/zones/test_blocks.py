"""Blocks on simulated maps."""

import math

import numpy as np
import pytest
import shapely

from edge_runtime.zones.detection.blocks import find_blocks
from spadmap import write_blocks
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.layouts import (
    get_outlines,
    select_disc,
    simulate_crowns,
    simulate_rows,
    write_boundary,
    write_layout,
)
from tests.support.prescription_maps import DEFAULT_SITE, EAST, SOUTH, Site, select_box

pytestmark = pytest.mark.slow

CROPS = {
    "vines": simulate_rows(90),
    "oblique vines": simulate_rows(35),
    "wide vines": simulate_rows(90, spacing=3.4),
    "north-south vines": simulate_rows(0),
    "hedges": simulate_rows(90, spacing=6, width=2.4),
    "trees": simulate_crowns(),
    "square trees": simulate_crowns(70, 6, 6, 1.0),
    "closed": np.ones(EAST.shape, bool),
}
FIELD = select_box(10, 10, 110, 70)


def find_block_ids(path, *points):
    """Return the id of the block at each (east, south), or None."""
    blocks = find_blocks(path)
    positions = [shapely.Point(DEFAULT_SITE.west + east, DEFAULT_SITE.north - south) for east, south in points]
    return [next((block.id for block in blocks if block.outline.contains(point)), None) for point in positions]


@pytest.mark.parametrize(
    ("west", "east", "road_width"),
    [
        ("vines", "vines", 4),
        ("oblique vines", "oblique vines", 6),
        ("north-south vines", "north-south vines", 6),
        ("closed", "closed", 2.5),
        ("trees", "trees", 8),
        ("trees", "hedges", 5),
        ("square trees", "vines", 6),
    ],
)
def test_road_with_weeds_separates_blocks_and_belongs_to_none(tmp_path, west, east, road_width):
    is_plant = np.where(EAST < 60, CROPS[west], CROPS[east]) & (np.abs(EAST - 60) > road_width / 2)
    for south in range(4, 80, 7):
        is_plant |= select_disc(60 + 0.5 * math.sin(south), south, 0.35)
    path = write_layout(tmp_path / "map.tif", is_plant)
    assert len(find_blocks(path)) == 2
    assert find_block_ids(path, (30, 40), (60, 40), (90, 40)) == ["B1", None, "B2"]


@pytest.mark.parametrize(
    ("west", "east"),
    [("vines", "oblique vines"), ("vines", "wide vines"), ("vines", "closed"), ("trees", "hedges"), ("trees", "vines")],
)
def test_structure_separates_blocks_without_a_road(tmp_path, west, east):
    path = write_layout(tmp_path / "map.tif", np.where(EAST < 60, CROPS[west], CROPS[east]))
    assert len(find_blocks(path)) == 2
    assert find_block_ids(path, (56, 40), (64, 40)) == ["B1", "B2"]


@pytest.mark.parametrize("crop", CROPS)
def test_pale_half_and_dead_patches_stay_in_their_block(tmp_path, crop):
    is_dead = select_disc(40, 40, 11) | select_box(75, 0, 90, 25)
    is_weed = select_disc(4, 4, 2.5) | select_disc(116, 76, 1)
    is_plant = CROPS[crop] & select_box(20, 10, 110, 70) & ~is_dead | is_weed
    path = write_layout(tmp_path / "map.tif", is_plant, np.where(EAST < 60, 20, 45))
    assert len(find_blocks(path)) == 1
    assert find_block_ids(path, (40, 40), (82, 22), (4, 4), (116, 40)) == ["B1", "B1", None, None]


@pytest.mark.parametrize(
    "is_plant",
    [
        pytest.param(simulate_rows(width=0.8) & ~select_box(0, 40, 120, 42.5), id="dead row"),
        pytest.param(simulate_rows(width=np.where(EAST < 60, 0.6, 1.9)), id="thin half"),
        pytest.param(simulate_rows(width=np.interp(EAST, (20, 90), (1, 2.9))), id="rows that close gradually"),
        pytest.param(simulate_rows() | select_disc(60, 40, 14), id="weedy patch"),
        pytest.param(simulate_crowns(radius=np.where(EAST < 60, 0.7, 1.8)), id="young and old trees"),
        pytest.param((EAST % 4 < 3) & (SOUTH % 12 < 10), id="narrow trial plots"),
        pytest.param((EAST % 11 < 8) & (SOUTH % 13 < 10), id="wide trial plots"),
        pytest.param(select_box(20, 20, 40, 44) & (EAST % 10 < 8) & ((SOUTH - 20) % 12 < 10), id="2 x 2 trial"),
    ],
)
def test_one_planting_is_one_block(tmp_path, is_plant):
    assert len(find_blocks(write_layout(tmp_path / "map.tif", is_plant & FIELD))) == 1


@pytest.mark.parametrize(("direction", "spacing"), [(3, 1.0), (35, 2.5), (90, 3.3), (152, 7.0)])
def test_direction_and_spacing_do_not_depend_on_the_crs(tmp_path, direction, spacing):
    is_plant = simulate_rows(direction, spacing, spacing / 2) & FIELD
    (block,) = find_blocks(write_layout(tmp_path / "utm.tif", is_plant))
    assert block.row_direction == pytest.approx(direction, abs=0.3)
    assert block.row_spacing == pytest.approx(spacing, rel=0.01)
    # At 60° N on a central meridian, Web Mercator has UTM's north and twice its scale.
    site = Site("EPSG:3857", 1_669_792, 8_399_738, 2)
    (mercator_block,) = find_blocks(write_layout(tmp_path / "mercator.tif", is_plant, site=site))
    assert mercator_block.row_direction == pytest.approx(direction, abs=0.3)
    assert mercator_block.row_spacing == pytest.approx(spacing, rel=0.01)
    assert mercator_block.outline.area == pytest.approx(block.outline.area, rel=0.02)


@pytest.mark.parametrize("cover", [0.3, 0.7, 1])
def test_irregular_cover_has_no_rows(tmp_path, cover):
    is_plant = FIELD & (np.random.default_rng(0).random(EAST.shape) < cover)
    (block,) = find_blocks(write_layout(tmp_path / "map.tif", is_plant))
    assert block.row_spacing is None


def test_boundary_polygons_are_the_blocks_whatever_lies_outside(tmp_path):
    boundary = write_boundary(tmp_path / "boundary.geojson", (500, 0, 600, 50), (5, 5, 30, 75), (30, 5, 55, 75))
    isolated_blocks, blocks_with_neighbour = (
        find_blocks(write_layout(tmp_path / f"{name}.tif", np.where(EAST < 55, CROPS["vines"], neighbour)), boundary)
        for name, neighbour in (("alone", False), ("beside", CROPS["oblique vines"]))
    )
    assert [block.id for block in isolated_blocks] == ["B2", "B3"]
    assert isolated_blocks[0].outline.area == pytest.approx(25 * 70, rel=1e-3)
    assert isolated_blocks == blocks_with_neighbour


def test_written_blocks_keep_their_edited_names_as_a_boundary(tmp_path):
    path = write_layout(tmp_path / "map.tif", CROPS["vines"] & (np.abs(EAST - 60) > 3))
    edited = tmp_path / "blocks.geojson"
    run_cli("plots", path, blocks=True, out=edited)
    edited.write_text(edited.read_text().replace('"B2"', '"Merlot"'))
    result = write_blocks(path, tmp_path / "again.geojson", boundary=edited)
    assert [columns["block"] for columns in result.columns] == ["B1", "Merlot"]
    assert get_outlines(result)[1].bounds[::2] == pytest.approx((63, 120), abs=0.5)
    outside = write_boundary(tmp_path / "outside.geojson", (500, 0, 600, 50))
    assert "no polygon" in run_cli_expecting_error(
        "plots", path, blocks=True, boundary=outside, out=tmp_path / "none.geojson"
    )
