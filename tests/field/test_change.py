"""The `change` command, on maps of a simulated row crop."""

import re

import numpy as np
import pytest
import rasterio

from spadmap import map_change
from tests.support.builders import get_float_column, read_rows
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.support.fields import DEFICIT_PATCH, NORTH, WEST, make_utm_box, write_row_crop_map
from tests.support.plot_files import SQUARE_PLOTS, write_plots

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("prefix", ["", "ranked-"])
def test_uniform_field_with_gps_shift_has_no_change(row_crop_maps, tmp_path, prefix):
    plots = write_plots(tmp_path / "p.gpkg", SQUARE_PLOTS)
    change = map_change(
        [row_crop_maps / f"{prefix}even.tif", row_crop_maps / f"{prefix}still-even.tif"],
        tmp_path / "c.tif",
        plots=plots,
    )
    assert change.changed_fractions == (0, 0)
    assert float(re.search(r"moved by ([\d.]+) m", change.notes[0])[1]) == pytest.approx(np.hypot(1.3, 0.8), abs=0.05)
    assert {row["marked"] for row in read_rows(tmp_path / "c.zones.csv")} == {""}


@pytest.mark.parametrize(("prefix", "unit"), [("", "SPAD"), ("ranked-", "percentiles")])
def test_only_deficient_patch_is_marked(row_crop_maps, tmp_path, prefix, unit):
    plots = write_plots(tmp_path / "p.gpkg", SQUARE_PLOTS)
    run_cli(
        "change",
        row_crop_maps / f"{prefix}even.tif",
        row_crop_maps / f"{prefix}pale.tif",
        plots=plots,
        out=tmp_path / "c.tif",
    )
    with rasterio.open(tmp_path / "c.tif") as dataset:
        clear_change = dataset.read(1)
        rows, columns = np.indices(dataset.shape) + 0.5
        x, y = dataset.transform @ (columns, rows)
        assert dataset.units[0] == unit
    patch_distances = np.hypot(x - WEST - DEFICIT_PATCH[0], NORTH - y - DEFICIT_PATCH[1])
    assert not np.nan_to_num(clear_change[patch_distances > DEFICIT_PATCH[2] + 1]).any()
    rows = read_rows(tmp_path / "c.zones.csv")
    if unit == "SPAD":
        assert np.nanmedian(clear_change[patch_distances < DEFICIT_PATCH[2] - 1]) == pytest.approx(-13, abs=1.5)
        assert {row["id"]: row["marked"] for row in rows if row["marked"]} == {"p16-11": "fell"}
        assert get_float_column(rows, "value")[:2] == pytest.approx([45, 32], abs=2)
    assert np.mean(clear_change[patch_distances < DEFICIT_PATCH[2] - 1] < 0) > 0.7
    assert [row["captured_at"][:10] for row in rows[:2]] == ["2026-06-15", "2026-06-16"]


def test_ranking_and_spad_are_compared_as_ranks(row_crop_maps, tmp_path):
    assert (
        map_change([row_crop_maps / "ranked-even.tif", row_crop_maps / "pale.tif"], tmp_path / "c.tif").unit
        == "percentiles"
    )


def test_maps_in_reverse_order_are_refused(row_crop_maps, tmp_path):
    map_paths = [row_crop_maps / "pale.tif", row_crop_maps / "even.tif"]
    assert "earlier map first" in run_cli_expecting_error("change", *map_paths, out=tmp_path / "c.tif")


def test_single_map_is_refused(row_crop_maps, tmp_path):
    assert "at least two" in run_cli_expecting_error("change", row_crop_maps / "pale.tif", out=tmp_path / "c.tif")


def test_partly_mapped_plot_is_not_marked(row_crop_maps, spad_model, tmp_path):
    partial_map = write_row_crop_map(tmp_path, "later", spad_model, deficit=13, nodata_bounds=(27, 0, 80, 60))
    plots = write_plots(tmp_path / "p.gpkg", {"long": make_utm_box(14, 11, 70, 19)})
    run_cli("change", row_crop_maps / "pale-today.tif", partial_map, plots=plots, out=tmp_path / "c.tif")
    first_row, second_row = read_rows(tmp_path / "c.zones.csv")
    assert first_row["value"] != ""
    assert second_row["value"] == ""
    assert first_row["marked"] == second_row["marked"] == ""
