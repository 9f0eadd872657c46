"""Trees, and plans that read them, on simulated maps."""

import time

import numpy as np
import pytest
import shapely

from edge_runtime.zones.detection.crowns import split_components
from spadmap import find_trees, plan_sampling
from tests.support.builders import read_rows
from tests.support.commands import run_cli_expecting_error
from tests.support.layouts import (
    get_centres,
    select_disc,
    simulate_crowns,
    simulate_rows,
    write_boundary,
    write_layout,
)
from tests.support.prescription_maps import EAST, PIXEL_SIZE, SOUTH, select_box

pytestmark = pytest.mark.slow

# Trees stand at (2 + 4 i, 3 + 6 j). The map's south edge halves the last row, and the weeds are the palest plants.
WEED_POSITIONS = [(12, 18), (31, 30), (40, 48.3), (22, 60), (56, 30)]
IS_WEED = np.any([select_disc(east, south, 1.1) for east, south in WEED_POSITIONS], axis=0)
MAP_ROWS = slice(int(75.25 / PIXEL_SIZE))


@pytest.fixture(scope="module")
def orchard_path(tmp_path_factory):
    """Young trees with weeds, beside a road and a block of hedges."""
    is_plant = simulate_crowns() & (EAST < 52) | IS_WEED | simulate_rows(spacing=3.5, width=2.2) & (EAST > 61)
    spad = np.where(EAST < 58, 35 + SOUTH / 3, 45 + SOUTH / 100) - 10 * IS_WEED
    return write_layout(tmp_path_factory.mktemp("orchard") / "map.tif", is_plant[MAP_ROWS], spad[MAP_ROWS])


def test_weeds_are_not_trees_and_cut_crowns_are_marked(orchard_path, tmp_path):
    result = find_trees(orchard_path, tmp_path / "trees.geojson")
    is_tree = np.array([columns["kind"] == "tree" for columns in result.columns])
    assert is_tree.sum() == 13 * 13
    assert [columns["block"] for columns in result.columns] == np.where(is_tree, "B1", "B2").tolist()
    is_cut = np.array([columns["cut"] == "yes" for columns in result.columns])
    assert is_cut[is_tree].tolist() == (get_centres(result)[is_tree, 1] > 72).tolist()
    assert any("find_rows() cuts" in note for note in result.notes)


@pytest.mark.parametrize("plots", [None, "trees", "unchecked"])
def test_plan_reads_whole_plants_in_every_block(orchard_path, tmp_path, plots):
    plots_path = plots and tmp_path / "plots.geojson"
    if plots == "trees":
        find_trees(orchard_path, plots_path)
    elif plots:
        hedge_centres = [(90, 1.75 + 3.5 * row) for row in range(2, 8)]
        tree_positions = [(east, south) for east in (10, 26, 42) for south in (9, 27, 45, 74.3)]
        positions = [*WEED_POSITIONS, *hedge_centres, *tree_positions]
        write_boundary(plots_path, *[(east - 0.9, south - 0.9, east + 0.9, south + 0.9) for east, south in positions])
    plan = plan_sampling(orchard_path, tmp_path / "plan.csv", count=12, plots=plots_path)
    east, south = (plan.pixels * PIXEL_SIZE).T
    assert [row["block"] for row in read_rows(tmp_path / "plan.csv")] == np.where(east < 58, "B1", "B2").tolist()
    assert 3 <= np.count_nonzero(east < 58) <= 9
    assert np.hypot(east % 4 - 2, south % 6 - 3)[east < 58].max() < 0.5
    assert south[east < 58].max() < 72
    assert np.abs(south % 3.5 - 1.75)[east > 58].max() < 0.6


def test_plan_refuses_fewer_points_than_blocks(tmp_path):
    path = write_layout(tmp_path / "map.tif", EAST % 30 < 24)
    assert "it has 4 blocks" in run_cli_expecting_error("plan", path, count=3, out=tmp_path / "plan.csv")
    plan = plan_sampling(path, tmp_path / "plan.csv", count=4)
    assert sorted(point.block for point in plan.places) == ["B1", "B2", "B3", "B4"]


@pytest.mark.parametrize("has_boundary", [True, False])
@pytest.mark.parametrize("neighbour", ["meadow", "large trees"])
def test_green_ground_beside_an_orchard_removes_no_tree(tmp_path, neighbour, has_boundary):
    radius = np.where((EAST // 5 + SOUTH // 5) % 4 == 0, 0.8, 1.5)
    is_plant = simulate_crowns(90, 5, 5, radius) & select_box(0, 0, 50, 50)
    is_plant |= select_box(62.5, 0, 100, 50) & (neighbour == "meadow" or simulate_crowns(90, 12.5, 12.5, 4.1))
    boundary = write_boundary(tmp_path / "orchard.geojson", (0, 0, 50, 50)) if has_boundary else None
    result = find_trees(write_layout(tmp_path / "map.tif", is_plant), tmp_path / "trees.geojson", boundary=boundary)
    is_orchard = get_centres(result)[:, 0] < 50
    assert is_orchard.sum() == 100
    assert np.count_nonzero(~is_orchard) == (12 if neighbour == "large trees" and not has_boundary else 0)


def test_irregularly_scattered_trees_are_all_found(tmp_path):
    positions = np.mgrid[10:115:12, 10:75:12].reshape(2, -1).T + np.random.default_rng(0).uniform(-4, 4, (54, 2))
    is_plant = np.any([select_disc(east, south, 1.7) for east, south in positions], axis=0)
    result = find_trees(write_layout(tmp_path / "map.tif", is_plant), tmp_path / "trees.geojson")
    assert shapely.distance(shapely.points(positions), shapely.multipoints(get_centres(result))).max() < 0.3


def test_touching_crowns_are_split_in_linear_time():
    def measure_seconds(crowns_per_row):
        south, east = np.mgrid[: crowns_per_row * 16, : crowns_per_row * 16] + 0.5
        mask = np.hypot(east % 16 - 8, south % 16 - 8) < 8.4
        start = time.process_time()
        (component,) = split_components(mask)
        assert len(component.pieces) == crowns_per_row**2
        return time.process_time() - start

    assert measure_seconds(60) < 2.5 * 9 * measure_seconds(20)  # quadratic time gives 81 times
