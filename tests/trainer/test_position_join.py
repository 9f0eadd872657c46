"""A GPS reading is joined to a tree only when the tree is certain. All plantings here are simulated."""

import re

import numpy as np
import pytest
import shapely

from tests.support.builders import write_rows
from tests.support.commands import run_cli_expecting_error
from trainer.samples.position_join import GroundPoints, join_by_position

TREE_INDICES = np.random.default_rng(0).choice(80, 16, replace=False)


def make_tree_centres(spacing, irregularity=0.07):
    """Return the (east, north) of 10 x 8 trees in metres."""
    centres = spacing * np.mgrid[:10, :8].reshape(2, -1).T
    return centres + np.random.default_rng(1).normal(0, irregularity, centres.shape)


def join_points(points, outlines, gps_error=3.0, map_error=0.0, local_error=0.0):
    readings = GroundPoints(shapely.points(points), gps_error, map_error, np.full(len(points), local_error))
    return join_by_position(readings, outlines, [f"T{index}" for index in range(len(outlines))])


def make_crown_outlines(centres):
    return shapely.buffer(shapely.points(centres), 1.1)


@pytest.mark.parametrize("map_error", [0, 17])
def test_exact_readings_are_all_joined_despite_the_stated_errors(map_error):
    trees = make_tree_centres(3.3)
    matches = join_points(trees[TREE_INDICES], make_crown_outlines(trees), map_error=map_error)
    assert matches.plot_indices == dict(enumerate(TREE_INDICES))
    assert "shift" not in " ".join(matches.notes)


def test_shift_on_a_regular_grid_is_reported_and_not_used():
    trees = make_tree_centres(3.3)
    matches = join_points(np.add(trees[TREE_INDICES], (2.5, 0)), make_crown_outlines(trees))
    assert not matches.plot_indices
    assert "either 0.8 m west or 2.5 m east" in matches.notes[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("spacing", "shift"), [(3.3, 2.5), (6, 4.5)])
@pytest.mark.parametrize("seed", range(8))
def test_aliased_shift_without_edge_readings_joins_nothing(spacing, shift, seed):
    rng = np.random.default_rng(seed)
    trees = make_tree_centres(spacing, 0)
    points = trees[rng.choice(np.arange(8, 72), 12, replace=False)] + (shift, 0) + rng.normal(0, 0.3, (12, 2))
    matches = join_points(points, make_crown_outlines(trees))
    assert not matches.plot_indices
    assert "share a shift of either" in matches.notes[-1]


@pytest.mark.parametrize(("spacing", "irregularity"), [(3.3, 0.6), (8, 0.07)])
def test_unambiguous_shift_is_removed(spacing, irregularity):
    trees = make_tree_centres(spacing, irregularity)
    matches = join_points(np.add(trees[TREE_INDICES], (0, -2.5)), make_crown_outlines(trees))
    assert matches.plot_indices == dict(enumerate(TREE_INDICES))
    # The shift is estimated in cells of 0.2 m.
    assert re.fullmatch(r"the readings share a shift of 2\.[456] m south; it was removed", matches.notes[-1])


def test_shift_beyond_the_search_range_joins_nothing():
    trees = make_tree_centres(3.3, 0.6)
    assert not join_points(np.add(trees[TREE_INDICES], (14, 4)), make_crown_outlines(trees), map_error=17).plot_indices


def test_trees_missing_from_plot_file_imply_no_shift():
    trees = make_tree_centres(3.3)
    matches = join_points(trees[8:32], make_crown_outlines(trees[:24]))
    assert all(plot_index == row + 8 for row, plot_index in matches.plot_indices.items())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_noisy_join_is_correct_and_order_independent(seed):
    rng = np.random.default_rng(seed)
    trees = make_tree_centres(rng.uniform(4, 7))
    points = trees[TREE_INDICES] + rng.normal(0, 0.7, 2) + rng.normal(0, 0.8, (16, 2))
    plot_indices = join_points(points, make_crown_outlines(trees)).plot_indices
    assert plot_indices
    assert all(TREE_INDICES[row] == plot_index for row, plot_index in plot_indices.items())
    row_order = rng.permutation(16)
    tree_order = rng.permutation(80)
    shuffled = join_points(points[row_order], make_crown_outlines(trees[tree_order])).plot_indices
    assert {row_order[row]: tree_order[index] for row, index in shuffled.items()} == plot_indices


@pytest.mark.parametrize(("errors", "joined_count"), [({}, 1), ({"map_error": 3}, 0), ({"local_error": 5}, 0)])
def test_map_error_adds_to_gps_error(errors, joined_count):
    trees = make_tree_centres(3.3)
    matches = join_points(np.add(trees[[35]], (1.2, 0)), make_crown_outlines(trees), gps_error=0.5, **errors)
    assert len(matches.plot_indices) == joined_count


def test_readings_anywhere_in_large_plots_are_joined_unless_at_a_border():
    outlines = np.array([shapely.box(0, 0, 100, 100), shapely.box(100, 0, 130, 40)])
    matches = join_points([(10, 80), (60, 20), (120, 10), (100.1, 20), (300, 0)], outlines)
    assert matches.plot_indices == {0: 0, 1: 0, 2: 1}
    assert "either of two plots" in matches.reasons[3]
    assert "no plot lies within" in matches.reasons[4]


@pytest.mark.slow
@pytest.mark.parametrize("has_plot_file", [True, False])
def test_extract_joins_no_shifted_reading_to_a_neighbour(field, orchard, tmp_path, has_plot_file):
    rows = np.add(orchard.trees[TREE_INDICES], (2.5, 0, 0)).tolist()
    options = {"plots": field / "readings.csv"} if has_plot_file else {"radius": 0.5}
    samples = write_rows(tmp_path / "sheet.csv", ["x", "y", "spad"], rows)
    message = run_cli_expecting_error(
        "extract", field / "orchard.tif", samples=samples, out=tmp_path / "out.csv", **options
    )
    assert "share a shift of either" in message
    assert "m east" in message
