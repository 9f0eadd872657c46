"""The target of long tables, of pooled tables and of tables with a meter's other columns."""

import numpy as np
import pytest

from edge_runtime.core.errors import InputError
from tests.support.builders import get_float_column, read_rows, write_rows
from tests.support.commands import run_cli, run_cli_expecting_error, run_cli_json
from trainer.samples.table import concatenate_tables, read_sample_table
from trainer.samples.target import read_target

BANDS = ["green", "red", "rededge", "nir"]
SPAD = np.linspace(26, 54, 15)


def make_reflectance(spad):
    return [0.2 * np.exp(-spad / 45), 0.075 * np.exp(-spad / 60), 0.46 * np.exp(-spad / 62), 0.48]


def make_long_table(path, column_names=("trait", "value"), traits=("SPAD", "height")):
    rows = [
        [trait, value, *make_reflectance(spad)]
        for spad in SPAD
        for trait, value in zip(traits, (spad, 120 - spad / 2), strict=True)
    ]
    return read_sample_table(write_rows(path, [*column_names, *BANDS], rows))


@pytest.mark.parametrize("column_names", [("trait", "value"), ("Merkmal", "Wert"), ("Units", "Reading")])
def test_long_table_gives_one_trait(tmp_path, column_names):
    table = make_long_table(tmp_path / "long.csv", column_names)
    for values in (read_target(table, "spad", []), read_target(table, column_names[1], [], "SPAD")):
        np.testing.assert_allclose(values[::2], SPAD)
        assert np.isnan(values[1::2]).all()
    for target in (column_names[1], "yield"):
        with pytest.raises(InputError, match="height, SPAD"):
            read_target(table, target, [])


def test_unnamed_traits_are_refused_by_their_values(tmp_path):
    table = make_long_table(tmp_path / "long.csv", ("kind", "amount"), ("greenness", "stature"))
    with pytest.raises(InputError, match=r"'kind' \(greenness, stature\)"):
        read_target(table, "amount", [])


@pytest.mark.parametrize("order", [1, -1])
def test_pooled_tables_keep_every_form_of_reading(tmp_path, order):
    tables = [make_long_table(tmp_path / "long.csv")]
    for column_names, offsets in (
        (["spad"], [0]),
        (["spad1", "spad2"], [-1, 1]),
        (["SPAD A", "SPAD B", "SPAD C"], [2, 0, -2]),
    ):
        rows = [[*(spad + offsets), *make_reflectance(spad)] for spad in SPAD]
        tables.append(
            read_sample_table(write_rows(tmp_path / f"{len(column_names)}.csv", [*column_names, *BANDS], rows))
        )
    values = read_target(concatenate_tables(tables[::order]), "spad", [])
    np.testing.assert_allclose(values[np.isfinite(values)], np.tile(SPAD, 4))


def test_unrelated_numbered_columns_do_not_fill_target(tmp_path):
    rows = [["" if spad < 30 else spad, spad + 9, spad + 15, *make_reflectance(spad)] for spad in SPAD]
    table = read_sample_table(write_rows(tmp_path / "t.csv", ["spad", "spad1", "spad2", *BANDS], rows))
    assert (np.isnan(read_target(table, "spad", [])) == (SPAD < 30)).all()


def test_missing_value_code_in_a_replicate_column_is_refused(tmp_path):
    rows = [[spad, 0 if row == 4 else spad + 1, *make_reflectance(spad)] for row, spad in enumerate(SPAD)]
    table = read_sample_table(write_rows(tmp_path / "t.csv", ["spad1", "spad2", *BANDS], rows))
    with pytest.raises(InputError, match="line 6: 0 looks like a code"):
        read_target(table, "spad", [])


@pytest.mark.slow
def test_field_book_export_is_extracted_and_adapted(field, tmp_path):
    trees = read_rows(field / "samples.csv")
    rows = []
    for tree in trees:
        rows += [[tree["tree"], "SPAD", float(tree["spad"]) + number - 2, number] for number in (1, 2, 3)]
        rows += [[tree["tree"], "height", 210, 1], [tree["tree"], "notes", "leaning", 1]]
    sheet = write_rows(tmp_path / "export.csv", ["tree", "trait", "value", "number"], rows)
    table = tmp_path / "table.csv"
    model = tmp_path / "model.onnx"
    run_cli("extract", field / "orchard.tif", samples=sheet, plots=field / "readings.csv", out=table, no_textures=True)
    spad_rows = [row for row in read_rows(table) if row["trait"] == "SPAD"]
    np.testing.assert_allclose(get_float_column(spad_rows, "value"), get_float_column(trees, "spad"))
    assert "height, notes, SPAD" in run_cli_expecting_error("adapt", "mavic3m", table, target="value", out=model)
    assert run_cli_json("adapt", "mavic3m", table, target="SPAD", out=model)["estimate"]["rmse"] < 3


def test_meter_columns_are_not_read_as_bands(field, tmp_path):
    meter_columns = {"R": 90, "G": 140, "B": 60, "Wave_650": 7, "Red (%)": 3, "SPAD_420_intensity": 250}
    rows = [[tree["tree"], 40, *meter_columns.values()] for tree in read_rows(field / "samples.csv")[:3]]
    sheet = write_rows(tmp_path / "meter.csv", ["tree", "SPAD", *meter_columns], rows)
    table = tmp_path / "table.csv"
    run_cli("extract", field / "orchard.tif", samples=sheet, plots=field / "readings.csv", out=table, no_textures=True)
    assert read_sample_table(table).measurements.bands == read_sample_table(field / "samples.csv").measurements.bands
