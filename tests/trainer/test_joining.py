"""Readings joined to plots and crowns."""

import numpy as np
import pytest

from tests.support.builders import get_float_column, read_rows, write_rows
from tests.support.commands import run_cli, run_cli_expecting_error


@pytest.fixture
def extract(field, tmp_path):
    """Return a function that extracts a sheet of readings, and returns the rows and the unmatched reasons."""

    def run_extract(header, rows, **options):
        samples = write_rows(tmp_path / "sheet.csv", header, rows)
        table_path = tmp_path / "out.csv"
        run_cli("extract", field / "orchard.tif", samples=samples, out=table_path, overwrite=True, **options)
        unmatched_path = table_path.with_suffix(".unmatched.csv")
        reasons = [row["reason"] for row in read_rows(unmatched_path)] if unmatched_path.exists() else []
        return read_rows(table_path), reasons

    return run_extract


@pytest.fixture
def duplicate_id_plots(orchard, tmp_path):
    return write_rows(tmp_path / "p.csv", ["plot", "x", "y"], zip([7, 8, 8], *orchard.trees[:3, :2].T, strict=True))


def test_leaves_of_one_tree_are_joined_by_id_and_averaged(extract, field):
    leaves = [[tree, leaf, spad + leaf] for leaf in (1, 2, 3) for tree, spad in (("t005", 30), ("T002", 40))]
    rows, reasons = extract(["Tree", "leaf", "spad"], [*leaves, ["T999", 1, 20]], plots=field / "readings.csv")
    assert [(row["spad"], row["leaf"], row["readings_averaged"]) for row in rows] == [("32", "", "3"), ("42", "", "3")]
    expected_nir = get_float_column(read_rows(field / "samples.csv"), "nir")[[4, 1]]
    assert get_float_column(rows, "nir").tolist() == expected_nir.tolist()
    assert reasons == ["readings.csv has no plots called 't999'"]


def test_readings_of_two_days_are_not_averaged(extract, field):
    sheet = [["T001", "2026-06-15", 30], ["T001", "2026-07-15", 40]]
    rows, _ = extract(["tree", "date", "spad"], sheet, plots=field / "readings.csv")
    assert get_float_column(rows, "spad").tolist() == [30, 40]


def test_duplicate_plot_id_is_unmatched(extract, duplicate_id_plots):
    rows, reasons = extract(["plot", "spad"], [["007", 30], [8, 40]], plots=duplicate_id_plots, radius=0.7)
    assert len(rows) == 1
    assert reasons == ["p.csv has 2 plots called '8'"]


def test_mistyped_replicate_is_rejected(field, duplicate_id_plots, tmp_path):
    sheet = write_rows(tmp_path / "mistyped.csv", ["plot", "spad"], [[7, 30], [7, 310], [7, 32]])
    options = {"samples": sheet, "plots": duplicate_id_plots, "radius": 0.7, "out": tmp_path / "o.csv"}
    assert "line 3: no meter reads 310" in run_cli_expecting_error("extract", field / "orchard.tif", **options)


def test_gps_point_joins_only_unambiguous_plot(extract, field, orchard):
    first, second = orchard.trees[:2, :2]
    points = [np.add(first, (0, 1.3)), (first + second) / 2, np.add(first, (0, 9))]
    rows, reasons = extract(["x", "y", "spad"], [[*xy, 30] for xy in points], plots=field / "readings.csv", gps_error=1)
    assert rows[0]["plot"] == "T001"
    assert float(rows[0]["plot_distance_m"]) == pytest.approx(0.6, abs=0.02)
    assert "either of two plots" in reasons[0]
    assert "no plot lies within 2.5 m" in reasons[1]


def test_gps_point_snaps_to_crown(extract, field, orchard):
    trees = orchard.trees[[11, 25, 46]]
    midpoint = (orchard.trees[11] + orchard.trees[12]) / 2
    sheet = [*np.add(trees, [-0.95, 0.95, 0]).tolist(), orchard.trees[50].tolist(), midpoint.tolist()]
    rows, reasons = extract(["x", "y", "spad"], sheet, radius=0.2)
    snapped_ratios, centred_ratios = (
        get_float_column(table, "nir") / get_float_column(table, "rededge")
        for table in (rows, read_rows(field / "samples.csv"))
    )
    np.testing.assert_allclose(snapped_ratios, centred_ratios[[11, 25, 46, 50]], rtol=0.06)
    assert ((get_float_column(rows, "snapped_m") > 0.3) == [True, True, True, False]).all()
    assert "either of two crowns" in reasons[0]
