"""Row segments on simulated maps."""

from dataclasses import replace

import numpy as np
import pytest
import shapely

from spadmap import find_rows, zone_table
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.layouts import get_centres, get_outlines, select_disc, simulate_rows, write_boundary, write_layout
from tests.support.prescription_maps import DEFAULT_SITE, EAST, SOUTH, select_box

FIELD = select_box(10, 10, 110, 70)  # 24 rows of 100 m, at the default spacing of 2.5 m


def get_column(result, name):
    return np.array([columns[name] for columns in result.columns])


def compute_bend(east):
    return 2.5 * np.sin(east / 25)  # one spacing either way, and up to 6°


def test_bent_rows_are_followed_across_a_gap_of_dead_vines(tmp_path):
    is_field = (np.abs(EAST - 60) < 50) & (np.abs(SOUTH - compute_bend(EAST) - 40) < 30)
    is_plant = simulate_rows(bend=compute_bend(EAST)) & is_field & ~select_disc(45, 40, 8)
    result = find_rows(write_layout(tmp_path / "map.tif", is_plant), tmp_path / "rows.geojson", segment=10)
    assert len(result.outlines) == 24 * 10
    east, south = get_centres(result).T
    expected_south = 8.75 + 2.5 * get_column(result, "row") + compute_bend(east)
    assert np.abs(south - expected_south).max() < 0.5
    assert east == pytest.approx(5 + 10 * get_column(result, "segment"), abs=1)


@pytest.mark.parametrize("direction", [179, 1])
def test_north_south_rows_are_numbered_from_the_west(tmp_path, direction):
    result = find_rows(write_layout(tmp_path / "map.tif", simulate_rows(direction) & FIELD), tmp_path / "rows.geojson")
    assert np.corrcoef(get_centres(result)[:, 0], get_column(result, "row"))[0, 1] > 0.99


def test_segments_give_the_mean_of_their_own_row(tmp_path):
    spad = np.where(select_box(0, 15, 120, 17.5), 35.0, 45.0)
    path = write_layout(tmp_path / "map.tif", simulate_rows() & FIELD, spad)
    run_cli("plots", path, rows=True, segment=50, out=tmp_path / "rows.geojson")
    means = {row.id: row.mean for row in zone_table(path, tmp_path / "rows.geojson")}
    assert means.pop("B1-R003-S01") == means.pop("B1-R003-S02") == pytest.approx(35)
    assert list(means.values()) == pytest.approx([45] * 46)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("offset", "is_alive"),
    [
        pytest.param((1.5, 3.1), ~select_disc(50, 40, 9), id="offset of more than a row"),
        pytest.param((0, 0.8), (SOUTH > 15) & ~select_box(0, 50, 30, 80), id="dead outer rows and corner"),
    ],
)
def test_previous_segments_keep_their_ids_and_plants(tmp_path, offset, is_alive):
    is_plant = simulate_rows() & FIELD
    first = find_rows(write_layout(tmp_path / "june.tif", is_plant), tmp_path / "june.geojson")
    site = replace(DEFAULT_SITE, west=DEFAULT_SITE.west + offset[0], north=DEFAULT_SITE.north - offset[1])
    path = write_layout(tmp_path / "july.tif", is_plant & is_alive, site=site)
    second = find_rows(path, tmp_path / "july.geojson", previous=tmp_path / "june.geojson")
    assert second.columns == first.columns
    assert get_centres(second, site) == pytest.approx(get_centres(first), abs=0.3)


@pytest.mark.slow
def test_new_ground_gets_new_ids_and_replanted_rows_are_refused(tmp_path):
    path = write_layout(tmp_path / "map.tif", simulate_rows() & FIELD)
    boundary = write_boundary(tmp_path / "part.geojson", (60, 40, 110, 70))
    first = find_rows(path, tmp_path / "first.geojson", boundary=boundary)
    assert len(first.outlines) == 12 * 10
    second = find_rows(path, tmp_path / "second.geojson", previous=tmp_path / "first.geojson")
    centres = dict(zip(get_column(second, "id"), get_centres(second), strict=True))
    assert len(centres) == len(second.outlines) == 24 * 20
    assert np.array([centres[name] for name in get_column(first, "id")]) == pytest.approx(get_centres(first), abs=0.3)
    outlines = get_outlines(second)
    assert shapely.area(outlines).sum() == pytest.approx(shapely.union_all(outlines).area, rel=1e-3)
    replanted = write_layout(tmp_path / "replanted.tif", simulate_rows(40) & FIELD)
    message = run_cli_expecting_error(
        "plots", replanted, rows=True, previous=tmp_path / "first.geojson", out=tmp_path / "r.geojson"
    )
    assert "do not lie on this input's rows" in message
    message = run_cli_expecting_error("plots", path, rows=True, previous=boundary, out=tmp_path / "r.geojson")
    assert "needs the columns block, row and segment" in message


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"rows": True}, "no rows were found"),
        ({"trees": True}, "--rows"),
        ({"rows": True, "trees": True}, "give one of"),
        ({"trees": True, "segment": 3}, "--segment does not apply to --trees"),
    ],
)
def test_closed_cover_and_wrong_options_are_refused(tmp_path, options, expected):
    path = write_layout(tmp_path / "map.tif", FIELD)
    assert expected in run_cli_expecting_error("plots", path, out=tmp_path / "plots.geojson", **options)
