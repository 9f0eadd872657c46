"""Field sheets and plot files with the irregularities of real ones."""

import json
import shutil

import numpy as np
import openpyxl
import pyogrio.raw
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from rasterio.warp import transform

from edge_runtime.core.errors import InputError
from edge_runtime.io.tables import files as table_files
from edge_runtime.io.tables.cell_parsing import parse_angle
from edge_runtime.model.traits import detect_trait, is_spad
from edge_runtime.zones.options import ZoneOptions
from edge_runtime.zones.plots import Plots
from tests.support.builders import write_file, write_rows
from tests.support.commands import run_cli, run_cli_expecting_error
from trainer.samples.table import read_sample_table
from trainer.samples.target import read_target

HEADER = ["tree", "spad", "green", "red", "rededge", "nir"]
VALUES = (np.random.default_rng(0).uniform(0.8, 1.2, (12, 5)) * [40, 0.1, 0.05, 0.25, 0.5]).round(4)
ROWS = [[f"T{i}", *row] for i, row in enumerate(VALUES.tolist())]
ANNOTATED_ROWS = [["a", 1, 2, "Anna", "15 June", "sunny"], ["b", 3, 4, "Anna", "15 June", "sunny"]]
SQUARE = "POLYGON ((0 0, 1 0, 1 1, 0 1, 0 0))"
DENSE_SQUARE = shapely.from_wkt(SQUARE).segmentize(0.0001)


def write_and_read_table(directory, rows, header=HEADER, **options):
    return read_sample_table(write_rows(directory / "t.csv", header, rows), **options)


def read_plots(path, **options):
    return Plots.from_options(ZoneOptions(plots=path, **options))


@pytest.mark.parametrize(
    "summaries",
    [
        {"Mean": np.mean, "SD": np.std, "Min": np.min, "Max": np.max},
        {"Max:": np.max, "Std. Dev.": np.std, "n": lambda values, axis: [len(values)] * 5},
        {"平均值": np.mean, "CV%": lambda values, axis: 100 * values.std(axis, ddof=1) / values.mean(axis)},
        {"": np.mean},
        {"keskiarvo": np.mean},
        {"Average": np.mean, "SD": lambda values, axis: 2 * values.std(axis)},  # from before an edit
    ],
)
def test_summary_rows_are_skipped_and_reported(tmp_path, summaries):
    table = write_and_read_table(
        tmp_path,
        [*ROWS, [], *([label, *np.round(statistic(VALUES, axis=0), 5)] for label, statistic in summaries.items())],
    )
    assert table.raw_table.get_texts(0) == [row[0] for row in ROWS]
    assert all(f"line {line} (the summary" in table.notes[0] for line in range(15, 15 + len(summaries)))


def test_group_means_are_skipped(tmp_path):
    means = [["mean", *part.mean(axis=0).round(3)] for part in (VALUES[:6], VALUES[6:], VALUES)]
    assert len(write_and_read_table(tmp_path, [*ROWS[:6], means[0], *ROWS[6:], *means[1:]]).raw_table.rows) == 12


def test_mean_label_with_other_values_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"line 14: the row is called 'Mean'"):
        write_and_read_table(tmp_path, [*ROWS, ["Mean", *1.3 * VALUES[0]]])


@pytest.mark.parametrize("names", [["WW", "MD", "SD"], ["NW", "N", "SE"], ["Min", "Mid", "Max"], ["#1", "#2", "#3"]])
def test_plots_named_like_statistics_are_kept(tmp_path, names):
    assert read_plots(write_rows(tmp_path / "p.csv", ["plot", "wkt"], [[name, SQUARE] for name in names])).ids == names
    points = [[name, 500_000 + 3 * i, 4_600_000 + i] for i, name in enumerate(names)]
    assert read_plots(write_rows(tmp_path / "p.csv", ["plot", "x", "y"], points), radius=1).ids == names
    rows = [[name, *row[1:]] for name, row in zip(np.repeat(names, 4), ROWS, strict=True)]
    assert len(write_and_read_table(tmp_path, rows).raw_table.rows) == 12


def test_class_named_average_is_kept(tmp_path):
    rows = [[row[0], vigour, *row[1:]] for row, vigour in zip(ROWS, ["good", "poor", "average"] * 4, strict=True)]
    assert len(write_and_read_table(tmp_path, rows, ["tree", "vigour", *HEADER[1:]]).raw_table.rows) == 12


def test_units_row_is_reported_and_converts_lengths(tmp_path, caplog):
    path = write_rows(tmp_path / "p.csv", ["id", "x", "y", "radius"], [["", "m", "m", "cm"], ["a", 1, 2, 70]])
    assert [(location.geometry.x, location.radius) for location in read_plots(path).locations] == [
        (1, pytest.approx(0.7))
    ]
    assert "line 2 (the units)" in caplog.text


def test_short_header_is_preferred_to_fuller_data_row(tmp_path):
    path = write_rows(tmp_path / "p.csv", ["tree", "x", "y", "", "", ""], ANNOTATED_ROWS)
    assert read_plots(path, radius=1).ids == ["a", "b"]


def test_missing_header_is_rejected(tmp_path):
    path = write_rows(tmp_path / "p.csv", ANNOTATED_ROWS[0], ANNOTATED_ROWS)
    with pytest.raises(InputError, match="line 1: these are values, not titles"):
        read_plots(path, radius=1)


def test_values_that_resemble_wavelengths_are_not_header(tmp_path):
    columns = [[nm, *(500 + 10 * leaf + nm // 2 for leaf in range(20))] for nm in range(400, 1001, 20)]
    table = write_and_read_table(tmp_path, columns, ["wavelength", *(f"leaf{n}" for n in range(20))], scale=10000)
    assert table.measurements.reflectance.shape == (31, 20)


def test_punctuation_rows_are_skipped(tmp_path):
    assert read_plots(write_file(b"```\nid,x,y\n,-,-\na,1,2\n```\n", tmp_path / "p.csv"), radius=1).ids == ["a"]


def test_ambiguous_thousands_point_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"'1.020' could be thousands"):
        write_and_read_table(tmp_path, [["a", 30, 980, 500, 800, 900], ["b", 30, "1.020", 500, 800, 900]], scale=10000)


def test_malformed_geojson_feature_is_rejected(tmp_path):
    geometry = shapely.box(0, 0, 1, 1).__geo_interface__
    features = [{"type": feature_type, "geometry": geometry} for feature_type in ("Feature", "Featur")]
    path = write_file(json.dumps({"type": "FeatureCollection", "features": features}).encode(), tmp_path / "p.json")
    with pytest.raises(InputError, match="1 of its features are malformed"):
        read_plots(path)


def test_unclosed_quote_is_rejected(tmp_path):
    path = write_file(b'id,x,y,note\na,1,2,"tall\nb,3,4,\nc,5,6,\n', tmp_path / "p.csv")
    with pytest.raises(InputError, match="line 2: a quotation mark is not closed"):
        read_plots(path, radius=1)


def test_quoted_cell_may_contain_line_break(tmp_path):
    path = write_file(b'id,x,y,note\na,1,2,"tall,\npale"\nb,3,4,\n', tmp_path / "p.csv")
    assert read_plots(path, radius=1).ids == ["a", "b"]


@pytest.mark.parametrize(
    "column_names",
    [["spad1", "spad2", "spad3"], ["SPAD A", "SPAD B", "SPAD C"], ["spad_rep1", "spad_rep2", "spad_rep3"]],
)
def test_replicates_are_averaged(tmp_path, column_names):
    rows = [[spad - 1, spad + 1, "" if i else spad, *bands] for i, (_, spad, *bands) in enumerate(ROWS)]
    table = write_and_read_table(tmp_path, rows, [*column_names, *HEADER[2:]])
    notes = []
    np.testing.assert_allclose(read_target(table, "spad", notes), VALUES[:, 0])
    assert f"each row's mean of {column_names[0]}" in notes[0]


@pytest.mark.parametrize("column_names", [["spad_30", "spad_60"], ["spad a", "spad b"]])
def test_day_and_pigment_columns_are_not_replicates(tmp_path, column_names):
    with pytest.raises(InputError, match="no column 'spad'"):
        read_target(
            write_and_read_table(tmp_path, [[30, *row[1:]] for row in ROWS], [*column_names, *HEADER[2:]]), "spad", []
        )


@given(
    degrees=st.floats(-179, 179),
    template=st.sampled_from(
        ["{d}°{m:02}'{s:08.5f}\"{side}", "{side} {d} {minutes:.7f}", "{sign}{d}:{m}:{s:.5f}", "{d}d{m}m{s:.5f} {side}"]
    ),
    has_decimal_comma=st.booleans(),
)
def test_angle_parses_from_degrees_minutes_and_seconds(degrees, template, has_decimal_comma):
    integer_degrees, minutes = divmod(abs(degrees) * 60, 60)
    text = template.format(
        d=int(integer_degrees),
        minutes=minutes,
        m=int(minutes),
        s=minutes % 1 * 60,
        side="W" if degrees < 0 else "E",
        sign="-" if degrees < 0 else "",
    )
    actual, _ = parse_angle(text.replace(".", ",") if has_decimal_comma else text)
    assert actual == pytest.approx(degrees, abs=1e-8)


@pytest.mark.parametrize(
    ("encoding", "names"),
    [
        ("cp1250", ["Łąka", "Węzeł", "Třešeň"]),
        ("cp932", ["水田", "試験区", "りんご"]),
        ("cp1251", ["Поле", "контроль"]),
    ],
)
def test_detected_encoding_is_reported(tmp_path, caplog, encoding, names):
    content = "plot,x,y\n" + "".join(f"{name},1,2\n" for name in names)
    assert read_plots(write_file(content.encode(encoding), tmp_path / "p.csv"), radius=1).ids == names
    assert "give --encoding" in caplog.text


def test_encoding_option_overrides_detection(tmp_path):
    path = write_file("plot,x,y\nBağ,1,2\n".encode("cp1254"), tmp_path / "p.csv")
    assert read_plots(path, radius=1, encoding="cp1254").ids == ["Bağ"]


def test_unknown_encoding_is_rejected(tmp_path):
    path = write_file("plot,x,y\nBağ,1,2\n".encode("cp1254"), tmp_path / "p.csv")
    with pytest.raises(InputError, match="--encoding 'turkish' is not known"):
        read_plots(path, radius=1, encoding="turkish")


def test_distant_cell_formatting_is_ignored(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [HEADER, *ROWS]:
        workbook.active.append(row)
    for distant_cell in ("E1048576", "XFD2"):
        workbook.active[distant_cell].number_format = "0.0"
    workbook.save(tmp_path / "t.xlsx")
    np.testing.assert_allclose(
        read_sample_table(tmp_path / "t.xlsx").measurements.reflectance.T, VALUES[:, 1:], rtol=1e-6
    )


def test_row_limit_is_checked_before_reading(tmp_path, monkeypatch):
    monkeypatch.delattr(table_files, "read_text")
    with pytest.raises(InputError, match="over the limit of 1,000,000 rows"):
        read_sample_table(write_file(b"1,2\n" * 1_000_001, tmp_path / "t.csv"))


def test_outline_with_many_vertices_fits_in_csv_cell(tmp_path):
    path = write_rows(tmp_path / "p.csv", ["plot", "wkt"], [["A", DENSE_SQUARE.wkt]])
    assert read_plots(path).locations[0].geometry.area == pytest.approx(1)


def test_zipped_directory_ignores_macos_metadata_files(tmp_path):
    directory = tmp_path / "in/plots"
    directory.mkdir(parents=True)
    pyogrio.raw.write(
        directory / "a.shp",
        shapely.to_wkb([DENSE_SQUARE]),
        [np.array(["A"], object)],
        ["plot"],
        geometry_type="Polygon",
        crs="EPSG:32645",
    )
    write_file(b"left by macOS", directory / "._a.shp")
    assert read_plots(shutil.make_archive(tmp_path / "plots", "zip", tmp_path / "in")).ids == ["A"]


def test_gpx_waypoints_are_plots(tmp_path):
    gpx = b'<gpx version="1.1"><wpt lat="41" lon="87"><name>T1</name></wpt></gpx>'
    waypoints = read_plots(write_file(gpx, tmp_path / "p.gpx"), radius=1)
    assert waypoints.ids == ["T1"]
    assert waypoints.locations[0].geometry.coords[0] == (87, 41)


@pytest.mark.slow
def test_swapped_coordinates_are_reported(field, orchard, tmp_path):
    longitudes, latitudes = transform("EPSG:32645", "EPSG:4326", *orchard.trees[:, :2].T)
    swapped = write_rows(tmp_path / "p.csv", ["longitude", "latitude"], zip(latitudes, longitudes, strict=True))
    run_cli("map", field / "orchard.tif", out=tmp_path / "map.tif")
    options = {"radius": 1, "out": tmp_path / "out.csv"}
    assert "longitude and latitude look swapped" in run_cli_expecting_error(
        "zones", tmp_path / "map.tif", plots=swapped, **options
    )
    assert "longitude and latitude look swapped" in run_cli_expecting_error(
        "extract", field / "orchard.tif", samples=swapped, **options
    )


def test_swapped_hemisphere_letters_are_reported(tmp_path):
    with pytest.raises(InputError, match="look swapped"):
        read_plots(write_rows(tmp_path / "p.csv", ["lon", "lat"], [["41°30'N", "87°00'E"]]), radius=1)


@pytest.mark.parametrize(
    ("column_name", "expected_trait", "expected_is_spad"),
    [
        ("amaranth_spad", "chlorophyll", True),
        ("meanSPAD502", "chlorophyll", True),
        ("SPADvalue", "chlorophyll", True),
        ("LeafChl", "chlorophyll", False),
        ("anthocyanins (mg/g)", "anthocyanin", False),
        ("spadix length", None, False),
        ("cabbage mass", None, False),
        ("chloride", None, False),
        ("days to anthesis", None, False),
    ],
)
def test_trait_detection_matches_whole_words(column_name, expected_trait, expected_is_spad):
    assert detect_trait(column_name) == expected_trait
    assert is_spad(column_name) == expected_is_spad


def test_second_target_is_rejected(field, tmp_path):
    arguments = "adapt", "mavic3m", field / "samples.csv", "--target", "radius"
    assert "a model has one target" in run_cli_expecting_error(*arguments, target="spad", out=tmp_path / "m.onnx")
