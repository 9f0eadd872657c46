"""Replicates never straddle a fold, and independent rows are not grouped."""

import numpy as np
import pytest

from tests.support import real_tables
from tests.support.builders import read_rows, write_rows
from tests.support.commands import requires_shared_data, run_cli_expecting_error, run_cli_json
from tests.support.replicate_scans import simulate_scans, write_scans
from trainer.samples.table import read_sample_table
from trainer.study.dataset import make_dataset
from trainer.study.grouping import group_rows, group_rows_by_column_name
from trainer.study.replicates import ReplicateDetector, label_components


def find_grouping(path, group_option=None):
    table = read_sample_table(path)
    dataset = make_dataset(table, "spad", None, None, [])
    return group_rows(table, dataset.table_row_indices, dataset.target, group_option, [])


def make_partition(codes, row_ids=None):
    row_ids = np.arange(len(codes)) if row_ids is None else row_ids
    return {frozenset(row_ids[np.equal(codes, code)].tolist()) for code in set(codes)}


def assert_leaves_are_whole(codes, leaf_indices):
    leaf_count = len(set(leaf_indices))
    assert len(set(zip(leaf_indices, codes, strict=True))) == leaf_count
    assert len(set(codes)) >= 0.75 * leaf_count


@pytest.mark.parametrize("meter_error", [0, 1.5])
@pytest.mark.parametrize("noise", [0.001, 0.02, 0.1])
def test_column_with_any_name_groups_scans(tmp_path, noise, meter_error):
    leaf_indices, readings, reflectance = simulate_scans([4] * 40, noise, meter_error)
    path = write_scans(tmp_path / "t.csv", readings, reflectance, Blatt=leaf_indices, scan=np.arange(160) % 4)
    grouping = find_grouping(path)
    assert grouping.description == "Blatt"
    assert make_partition(grouping.codes) == make_partition(leaf_indices)


@pytest.mark.parametrize(("noise", "meter_error"), [(0.001, 0), (0.02, 0), (0.1, 0), (0.001, 1.5), (0.02, 1.5)])
def test_scans_are_grouped_without_a_column(tmp_path, noise, meter_error):
    leaf_indices, readings, reflectance = simulate_scans([4] * 40, noise, meter_error)
    grouping = find_grouping(write_scans(tmp_path / "t.csv", readings, reflectance))
    assert grouping.description == "replicates"
    assert_leaves_are_whole(grouping.codes, leaf_indices)


@pytest.mark.parametrize("scan_counts", [[1] * 80 + [3], [1, 2, 3, 6] * 10, [3] * 6, [50] * 10])
def test_any_number_of_scans_is_grouped(tmp_path, scan_counts):
    leaf_indices, readings, reflectance = simulate_scans(scan_counts, noise=0.001)
    assert_leaves_are_whole(find_grouping(write_scans(tmp_path / "t.csv", readings, reflectance)).codes, leaf_indices)


@pytest.mark.parametrize("seed", range(5))
def test_independent_rows_with_tied_readings_are_not_grouped(tmp_path, seed):
    _, readings, reflectance = simulate_scans([1] * 200, seed=seed)
    path = write_scans(tmp_path / "t.csv", readings.round(), reflectance, grade=readings // 3, row=np.arange(200) // 10)
    assert find_grouping(path).codes == tuple(range(200))


def test_empty_label_cells_are_not_grouped(tmp_path):
    _, readings, reflectance = simulate_scans([1] * 24)
    path = write_scans(tmp_path / "t.csv", readings, reflectance, Sample=[*range(12), *[""] * 12])
    assert find_grouping(path).codes == tuple(range(24))


def test_rounded_bands_do_not_merge_large_table():
    _, readings, reflectance = simulate_scans([1] * 3000)
    detector = ReplicateDetector(reflectance[:, [7, 12, 15, 21]].T.round(2), readings)
    components = label_components(detector.find_near_identical_pairs(strict=False), len(readings))
    assert np.bincount(components).max() < 0.05 * len(readings)


def test_scan_number_column_is_not_used_as_group(tmp_path):
    leaf_indices, readings, reflectance = simulate_scans([4] * 40)
    path = write_scans(tmp_path / "t.csv", readings, reflectance, sample=np.arange(160) % 4)
    assert_leaves_are_whole(find_grouping(path).codes, leaf_indices)
    message = run_cli_expecting_error("study", path, target="spad", group="sample", out=tmp_path / "study")
    assert "replicates of one sample have different values of 'sample'" in message


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6))
def test_grouping_is_invariant_to_order_and_to_unrelated_columns(tmp_path, seed):
    rng = np.random.default_rng(seed)
    scan_counts = rng.integers(1, [2, 5, 5][seed % 3], 40, endpoint=True)
    leaf_indices, readings, reflectance = simulate_scans(scan_counts, 0.01, meter_error=seed % 2, seed=seed)
    label_columns = {"specimen": leaf_indices} if seed % 3 == 2 else {}
    path = write_scans(tmp_path / "t.csv", readings, reflectance, **label_columns)
    expected = make_partition(find_grouping(path).codes)
    assert len(expected) < len(readings)

    rows = [
        row | {"operator": rng.integers(3), "bag": rng.integers(30), "mass": rng.random()} for row in read_rows(path)
    ]
    column_names = rng.permutation(list(rows[0])).tolist()
    order = rng.permutation(len(rows))
    write_rows(path, column_names, [[rows[index][name] for name in column_names] for index in order])
    assert make_partition(find_grouping(path).codes, order) == expected


@pytest.mark.slow
def test_study_groups_replicates_by_default(tmp_path):
    leaf_indices, readings, reflectance = simulate_scans([4] * 40)
    unlabelled = write_scans(tmp_path / "unlabelled.csv", readings, reflectance)
    labelled = write_scans(tmp_path / "labelled.csv", readings, reflectance, specimen=leaf_indices)
    options = {"target": "spad", "learner": "knn"}
    default = run_cli_json("study", unlabelled, out=tmp_path / "default", **options)
    grouped = run_cli_json("study", labelled, group="specimen", out=tmp_path / "grouped", **options)
    leaking = run_cli_json("study", unlabelled, group="none", out=tmp_path / "leaking", **options)

    assert default["estimate"]["r2"] == pytest.approx(grouped["estimate"]["r2"], abs=0.15)
    assert default["estimate"]["r2"] < leaking["estimate"]["r2"] - 0.3
    assert default["estimate"]["validation"].endswith("grouped by replicates")
    assert "are replicates, and were kept together" in str(default["notes"])
    assert "far too good" in str(leaking["notes"])
    assert len({(leaf, row["fold"]) for leaf, row in zip(leaf_indices, default["held_out"], strict=True)}) == 40


def test_adapt_leaves_out_whole_leaves(tmp_path):
    _, readings, reflectance = simulate_scans([3] * 12)
    path = write_scans(tmp_path / "t.csv", readings, reflectance)
    default = run_cli_json("adapt", "leaf-chlorophyll", path, target="spad", out=tmp_path / "a.onnx")
    leaking = run_cli_json("adapt", "leaf-chlorophyll", path, target="spad", group="none", out=tmp_path / "b.onnx")
    assert default["estimate"]["validation"] == "leaving out one set of replicates at a time"
    assert default["estimate"]["rmse"] > 2 * leaking["estimate"]["rmse"]


@requires_shared_data
@pytest.mark.parametrize("name", real_tables.TABLES)
def test_real_table_without_replicates_keeps_its_folds(name):
    table = real_tables.read_real_table(name)
    readings = real_tables.get_readings(table, name)
    rows = np.flatnonzero(np.isfinite(readings))
    assert group_rows(table, rows, readings[rows], None, []) == group_rows_by_column_name(table, rows, None)
