"""Blocks, rows, trees and plans on three real flights. The expected values were read off their ground images."""

from collections import Counter

import pytest

from edge_runtime.mapping.map_file import MapFile
from edge_runtime.zones.detection.blocks import find_blocks
from spadmap import find_rows, find_trees, plan_sampling
from tests.support.commands import requires_shared_data
from tests.support.layouts import map_real_flight, write_perturbed_map

pytestmark = [pytest.mark.slow, requires_shared_data]


@pytest.fixture(scope="module")
def map_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("maps")


def test_vineyard_has_rows_and_no_trees(map_directory, tmp_path):
    path = map_real_flight("rededge3-vineyard", map_directory)
    corner, vineyard = find_blocks(path)
    assert corner.outline.distance(vineyard.outline) > 10  # the road
    assert vineyard.row_spacing == pytest.approx(1.83, abs=0.05)
    rows = find_rows(path, tmp_path / "rows.geojson")
    assert 42 <= max(columns["row"] for columns in rows.columns) <= 45
    hedges = find_trees(path, tmp_path / "trees.geojson")
    assert {columns["kind"] for columns in hedges.columns} == {"hedge"}
    assert max(columns["area_m2"] for columns in hedges.columns) < 125  # the longest row is 67 m


def test_tracks_separate_two_row_crops_and_a_thin_cover(map_directory, tmp_path):
    path = map_real_flight("rededge-p-four-lines", map_directory)
    thin_cover, beds, rows = find_blocks(path)
    assert thin_cover.row_spacing is None
    assert 0.2 < MapFile.open(path).summary.thin < 0.33  # the thin cover has 0.3 of the plant pixels
    assert beds.row_spacing == pytest.approx(1.8, abs=0.1)
    assert rows.row_spacing == pytest.approx(0.45, abs=0.02)
    result = find_trees(path, tmp_path / "trees.geojson")
    assert {(columns["block"], columns["kind"]) for columns in result.columns} == {("B2", "hedge")}


def test_orchard_has_a_block_of_trees_and_a_block_of_hedges(map_directory, tmp_path):
    path = map_real_flight("rededge3-orchard", map_directory)
    assert sorted(block.row_spacing for block in find_blocks(path)) == pytest.approx([3.53, 5.26], abs=0.1)
    result = find_trees(path, tmp_path / "trees.geojson")
    counts = Counter((columns["block"], columns["kind"]) for columns in result.columns)
    assert set(counts) == {("B1", "tree"), ("B2", "hedge")}
    assert 85 <= counts["B1", "tree"] <= 95
    plan = plan_sampling(path, tmp_path / "plan.csv", count=12, plots=tmp_path / "trees.geojson")
    assert 3 <= sum(point.block == "B2" for point in plan.places) <= 9
    cut_ids = {columns["tree"] for columns in result.columns if columns["kind"] == "tree" and columns["cut"] == "yes"}
    assert len(cut_ids) >= 10
    assert cut_ids.isdisjoint(point.plot for point in plan.places)


@pytest.mark.parametrize(
    ("flight", "expected_counts"),
    [
        ("rededge3-vineyard", {("B2", "hedge"): pytest.approx(44, abs=2)}),
        ("rededge-p-four-lines", {("B2", "hedge"): pytest.approx(7, abs=2)}),  # gaps divide its beds
        ("rededge3-orchard", {("B1", "tree"): pytest.approx(90, abs=5), ("B2", "hedge"): pytest.approx(16, abs=2)}),
    ],
)
def test_trees_are_stable_under_small_changes_of_the_mask(map_directory, tmp_path, flight, expected_counts):
    for seed in range(1, 5):
        path = write_perturbed_map(map_real_flight(flight, map_directory), tmp_path / f"{seed}.tif", seed)
        result = find_trees(path, tmp_path / f"{seed}.geojson")
        assert Counter((columns["block"], columns["kind"]) for columns in result.columns) == expected_counts, seed
