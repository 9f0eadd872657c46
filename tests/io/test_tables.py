"""Sample tables in the dialects, encodings and layouts that spreadsheets produce."""

import shutil

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime.core.errors import InputError
from tests.support.builders import get_float_column, make_identity_model, read_rows, write_file, write_rows
from tests.support.commands import run_cli, run_cli_expecting_error, run_cli_json
from trainer.samples.table import read_sample_table

HEADER = ["id", "site", "spad", "green", "red", "rededge", "nir"]
ROWS = [[f"00{i}", "Château", 30.5 + i, 0.1 + i / 100, 0.05, 0.25 + i / 1000, 0.5] for i in range(6)]


def format_table(header=HEADER, rows=ROWS, separator=",", format_cell=str):
    return "".join(separator.join(map(format_cell, row)) + "\n" for row in [header, *rows])


def format_decimal_comma(value):
    return str(value).replace(".", ",")


def make_percent_rows(format_cell):
    return [[*row[:3], *(format_cell(round(100 * value, 4)) for value in row[3:])] for row in ROWS]


TABLE_VARIANTS = {
    "semicolons and decimal commas": format_table(separator=";", format_cell=format_decimal_comma).encode(),
    "quoted decimal commas": format_table(format_cell=lambda value: f'"{format_decimal_comma(value)}"').encode(),
    "tabs in UTF-16": format_table(separator="\t").encode("utf-16"),
    "byte-order mark and CRLF": format_table().replace("\n", "\r\n").encode("utf-8-sig"),
    "Windows": format_table().encode("cp1252"),
    "title and empty rows": (
        "Trial 7, June\n\n" + format_table().replace("\n003", "\n,,,,,,\n\n003") + "\n\n"
    ).encode(),
    "separator hint": ("sep=;\n" + format_table(separator=";")).encode(),
    "mean under the rows": (format_table() + "Mean,,33,0.1,0.05,0.25,0.5\n").encode(),
    "other spellings": format_table(
        [" ID", "Site", "SPAD ", "Green", "RED", "Red Edge", "NIR"], separator=", "
    ).encode(),
    "wavelengths": format_table([*HEADER[:3], "R560", "650 nm", "730", "X860"]).encode(),
    "percent": format_table([*HEADER[:6], "nir (%)"], make_percent_rows(str)).encode(),
    "percent signs": format_table(rows=make_percent_rows("{}%".format)).encode(),
    "samples in columns": "".join(",".join(map(str, line)) + "\n" for line in zip(HEADER, *ROWS, strict=True)).encode(),
}


def assert_matches_reference(path):
    table = read_sample_table(path)
    assert [band.name for band in table.measurements.bands] == HEADER[3:]
    np.testing.assert_allclose(table.measurements.reflectance.T, [row[3:] for row in ROWS], rtol=1e-6)
    assert table.raw_table.parse_numbers(table.raw_table.require_column("spad")).tolist() == [row[2] for row in ROWS]
    assert [row[:2] for row in table.raw_table.rows] == [row[:2] for row in ROWS]


@pytest.mark.parametrize("variant", TABLE_VARIANTS)
def test_table_variant_matches_reference(tmp_path, variant):
    assert_matches_reference(write_file(TABLE_VARIANTS[variant], tmp_path / "t.csv"))


@pytest.mark.parametrize("name", ["Maë Bânü-Tuçfâvô", "郭跋第糠郭跋第糠", "Château"])
def test_utf_8_text_is_preserved(tmp_path, name):
    path = write_file(format_table().replace("Château", name, 1).encode(), tmp_path / "t.csv")
    assert read_sample_table(path).raw_table.rows[0][1] == name


@pytest.mark.parametrize(
    ("encoding", "sites"),
    [
        ("cp1252", ["Château", "São João", "Müller"]),
        ("cp949", ["금강밀", "대조구", "시험 포장"]),
        ("gb18030", ["荔枝园", "对照", "小麦 施氮"]),
    ],
)
def test_windows_code_page_is_detected(tmp_path, encoding, sites):
    rows = [[row[0], site, *row[2:]] for row, site in zip(ROWS, 2 * sites, strict=True)]
    path = write_file(format_table(rows=rows).encode(encoding), tmp_path / "t.csv")
    assert read_sample_table(path).raw_table.get_texts(1) == 2 * sites


@pytest.mark.parametrize(
    "format_wavelength", ["{:,}".format, "{:.2E}".format, lambda nm: nm / 1000, lambda nm: f"{nm:_}".replace("_", " ")]
)
def test_formatted_wavelengths_are_parsed(tmp_path, format_wavelength):
    wavelengths = range(400, 1101, 20)
    content = format_table(
        ["id", *map(format_wavelength, wavelengths)], [["a", *[0.3] * len(wavelengths)]] * 2, separator=";"
    )
    bands = read_sample_table(write_file(content.encode(), tmp_path / "t.csv")).measurements.bands
    assert [band.wavelength for band in bands] == list(wavelengths)


@pytest.mark.slow
def test_percent_table_trains_same_model_under_non_ascii_paths(field, orchard, tmp_path):
    directory = tmp_path / "Château d'été [2026] 밀"
    names = HEADER[3:]
    directory.mkdir()
    rows = [[row["spad"], *(100 * float(row[name]) for name in names)] for row in read_rows(field / "samples.csv")]
    table = write_rows(directory / "relevés %.csv", ["SPAD", *names], rows)
    run_cli("study", table, target="spad", learner="ridge", out=directory / "étude 1")
    image = shutil.copy(field / "orchard.tif", directory / "verger à l'est.tif")
    map_path = directory / "carte n°1.tif"
    summary = run_cli_json("map", image, model=directory / "étude 1/model.onnx", out=map_path)
    fractions = write_rows(
        directory / "t.csv", ["SPAD", *names], [[spad, *np.divide(bands, 100)] for spad, *bands in rows]
    )
    run_cli("study", fractions, target="spad", learner="ridge", out=directory / "2")
    expected = run_cli_json("map", image, model=directory / "2/model.onnx", out=directory / "2.tif")
    assert [summary[key] for key in ("mean", "sd")] == pytest.approx(
        [expected[key] for key in ("mean", "sd")], abs=0.01
    )
    run_cli("zones", map_path, plots=shutil.copy(field / "readings.csv", directory), out=directory / "zones é.geojson")
    run_cli("zones", map_path, plots=directory / "zones é.geojson", out=directory / "zones à.csv")
    assert (
        np.nanmedian(np.abs(get_float_column(read_rows(directory / "zones à.csv"), "mean") - orchard.trees[:, 2])) < 2
    )


def test_workbook_table_is_found_on_second_sheet(tmp_path):
    workbook = openpyxl.Workbook()
    workbook.active.append(["Notes"])
    worksheet = workbook.create_sheet()
    for row in [["Trial"], [], HEADER, *ROWS]:
        worksheet.append([None, *row])
    workbook.save(tmp_path / "t.xlsx")
    assert_matches_reference(tmp_path / "t.xlsx")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (format_table().replace("0.253", "0.2.53"), "line 5, column 'rededge': '0.2.53' is not a number"),
        (format_table().replace("0.253", "0,253"), "line 5: 8 cells under 7 titles"),
        (format_table().replace("0.253", '"1,253"'), "decimal or thousands"),
        (format_table(rows=ROWS + make_percent_rows(str)), "some reflectances are fractions"),
        (format_table(rows=[[*row[:6], 50] for row in ROWS]), "some reflectances are fractions"),
        (format_table(rows=make_percent_rows(lambda value: 100 * value)), "raw counts"),
        (format_table([*HEADER[:6], "Red"]), "two columns hold red"),
        (format_table([*HEADER[:3], "b1", "b2", "b3", "b4"]), "no band columns"),
        (format_table(rows=[]), "no table"),
    ],
)
def test_ambiguous_table_is_rejected(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_sample_table(write_file(content.encode(), tmp_path / "t.csv"))


@given(index=st.integers(0, len(format_table())), noise=st.sampled_from([*'",;\n\0 %', "9" * 400, "inf", "\xff"]))
def test_corrupt_table_is_rejected_or_has_valid_reflectance(tmp_path_factory, index, noise):
    content = format_table()[:index] + noise + format_table()[index:]
    path = write_file(content.encode("latin-1"), tmp_path_factory.mktemp("table") / "t.csv")
    try:
        values = read_sample_table(path).measurements.reflectance
    except InputError:
        return
    assert not (np.abs(values) > 2).any()


def test_predict_appends_columns_and_writes_features(tmp_path):
    model = write_file(make_identity_model("nir / green", low=3.5, high=6), tmp_path / "model.onnx")
    table = write_file(
        format_table(rows=[*make_percent_rows(str), ["=1+1", "", "", "", 5, 25, 50]]).encode(), tmp_path / "t.csv"
    )
    run_cli("predict", table, model=model, out=tmp_path / "p.csv", features=tmp_path / "f.csv")
    rows = read_rows(tmp_path / "p.csv")
    expected = np.array([0.5 / row[3] for row in ROWS] + [np.nan])
    assert list(rows[0]) == [*HEADER, "prediction", "lower", "upper", "outside_domain", "paler_than"]
    np.testing.assert_allclose(
        [get_float_column(rows, name) for name in ("prediction", "lower", "upper")],
        expected + np.c_[[0, -3.25, 3.25]],
        atol=1e-5,
    )
    assert [row["outside_domain"] for row in rows] == ["False"] * 5 + ["True", ""]
    assert rows[0]["id"] == "000"
    assert rows[-1]["id"] == "'=1+1"
    np.testing.assert_allclose(get_float_column(read_rows(tmp_path / "f.csv"), "nir / green"), expected, rtol=1e-6)


def test_predict_reports_missing_band(tmp_path):
    model = write_file(make_identity_model("R450"), tmp_path / "model.onnx")
    table = write_file(format_table(rows=make_percent_rows(str)).encode(), tmp_path / "t.csv")
    message = run_cli_expecting_error("predict", table, model=model, camera="mavic3m", out=tmp_path / "p.csv")
    assert "needs 450 nm" in message
