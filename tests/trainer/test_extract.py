"""Extraction of sample tables from images and leaf scans."""

import json

import numpy as np
import openpyxl
import pyogrio
import pytest
import rasterio
import shapely
from rasterio.warp import transform

from edge_runtime.model.file import read_model_file
from tests.support.builders import get_float_column, read_raster, read_rows, write_raster, write_rows
from tests.support.commands import run_cli, run_cli_expecting_error
from trainer.simulation.scans import simulate_leaf_scan, write_specim

pytestmark = pytest.mark.slow

BANDS = ["green", "red", "rededge", "nir"]
TEXTURED_RECIPE = """
name = "textured"
baselines = false
[[stage]]
name = "only"
[[stage.candidates]]
features = ["{features}+textures"]
learners = ["{learner}"]
"""


def run_extract(field, samples, **options):
    out = samples.parent / "out" / "table.csv"
    run_cli("extract", field / "orchard.tif", samples=samples, out=out, overwrite=True, **options)
    return read_rows(out)


def get_reflectance(rows):
    return np.array([get_float_column(rows, name) for name in BANDS])


def test_row_is_mean_of_circle_pixels(field, orchard, tmp_path):
    rows = run_extract(
        field, write_rows(tmp_path / "r.csv", ["X", "Y", "spad"], orchard.trees[:5]), radius=1.5, mask="none"
    )
    pixel_rows, pixel_columns = np.mgrid[: orchard.true_spad.shape[0], : orchard.true_spad.shape[1]] + 0.5
    eastings, northings = orchard.scene.grid.transform @ (pixel_columns, pixel_rows)
    expected = [
        orchard.scene.values[:, np.hypot(eastings - x, northings - y) < 1.5].mean(axis=1)
        for x, y, _ in orchard.trees[:5]
    ]
    np.testing.assert_allclose(get_reflectance(rows).T, expected, rtol=0.005)
    masked_rows = run_extract(field, tmp_path / "r.csv", radius=1.5)
    assert (get_float_column(masked_rows, "red") < 0.85 * get_float_column(rows, "red")).all()


def test_workbook_degrees_match_projected_coordinates(field, orchard, tmp_path):
    workbook = openpyxl.Workbook()
    longitudes, latitudes = transform("EPSG:32645", "EPSG:4326", *orchard.trees[:, :2].round(2).T)
    for row in [
        ["Meter readings, June"],
        [],
        ["Lat", "Long", "Radius (m)"],
        *([y, x, 0.7] for x, y in zip(longitudes, latitudes, strict=True)),
    ]:
        workbook.active.append(row)
    workbook.save(tmp_path / "r.xlsx")
    np.testing.assert_allclose(
        get_reflectance(run_extract(field, tmp_path / "r.xlsx")),
        get_reflectance(read_rows(field / "samples.csv")),
        rtol=1e-6,
    )


@pytest.mark.parametrize(("suffix", "crs"), [(".geojson", "EPSG:4326"), (".gpkg", "EPSG:3857"), (".shp", "EPSG:32644")])
def test_polygons_in_any_crs_match_pixel_rectangles(field, orchard, tmp_path, suffix, crs):
    rectangles = [(10, 12, 50, 40), (30, 20, 150, 110)]
    expected = run_extract(field, write_rows(tmp_path / "r.csv", ["left", "top", "right", "bottom"], rectangles))

    def project_pixels(xy):
        return np.transpose(transform("EPSG:32645", crs, *(orchard.scene.grid.transform @ xy.T)))

    shapes = shapely.to_wkb([shapely.transform(shapely.box(*box), project_pixels) for box in rectangles])
    pyogrio.raw.write(
        tmp_path / f"plots{suffix}",
        shapes,
        [np.array(["=A1", "007"], object)],
        ["plot"],
        geometry_type="Polygon",
        crs=crs,
    )
    rows = run_extract(field, tmp_path / f"plots{suffix}")
    assert [row["plot"] for row in rows] == ["'=A1", "007"]
    np.testing.assert_array_equal(
        [get_float_column(rows, name) for name in ("pixels", "nir_entropy")],
        [get_float_column(expected, name) for name in ("pixels", "nir_entropy")],
    )


def test_unmatched_readings_are_listed(field, orchard, tmp_path):
    x, y, _ = orchard.trees[0]
    readings = [["tree", x, y], ["soil", x + 1.68, y - 1.68], ["away", x - 900, y], ["blank", "", ""]]
    assert len(run_extract(field, write_rows(tmp_path / "r.csv", ["id", "x", "y"], readings), radius=0.3)) == 1
    reasons = {row["id"]: row["reason"] for row in read_rows(tmp_path / "out/table.unmatched.csv")}
    assert reasons["soil"].startswith("only 0")
    assert reasons["away"].startswith("it lies outside")
    assert reasons["blank"] == "its location is empty"


@pytest.mark.parametrize(
    ("header", "row", "message"),
    [
        (["x", "y"], [500_002, 4_599_998], "needs a radius"),
        (["lon", "lat", "radius"], [500_002, 4_599_998, 1], "no longitude and latitude"),
        (["lon", "lat", "radius"], [41.5, 87, 1], "no reading matched"),
        (["tree", "spad"], [1, 40], "no columns locate the readings"),
        (["leaf", "spad"], [1, 40], "leaf numbers need a scan"),
    ],
)
def test_unlocatable_readings_are_rejected(field, tmp_path, header, row, message):
    assert message in run_cli_expecting_error(
        "extract", field / "orchard.tif", samples=write_rows(tmp_path / "r.csv", header, [row]), out=tmp_path / "t.csv"
    )


def test_overlapping_mosaics_require_file_column(orchard, tmp_path):
    mosaic_paths = [
        write_raster(tmp_path / f"{day}.tif", gain * orchard.scene.values[:, :60, :60], BANDS)
        for day, gain in (("may", 1), ("june", 0.5))
    ]
    readings = write_rows(tmp_path / "r.csv", ["x", "y"], [orchard.trees[0, :2]])
    assert "add a file column" in run_cli_expecting_error(
        "extract", *mosaic_paths, samples=readings, radius=0.5, out=tmp_path / "t.csv"
    )
    write_rows(readings, ["x", "y", "file"], [[*orchard.trees[0, :2], name] for name in ("June.tif", "may")])
    run_cli("extract", *mosaic_paths, samples=readings, radius=0.5, out=tmp_path / "t.csv")
    june, may = get_float_column(read_rows(tmp_path / "t.csv"), "nir")
    assert june == pytest.approx(may / 2)


def test_extract_settings_propagate_to_card(field, tmp_path):
    options = {"texture_window": 5, "texture_levels": 32, "grey_range": "nir=0.2:0.7", "gsd": 0.12}
    run_cli("extract", field / "orchard.tif", samples=field / "readings.csv", out=tmp_path / "t.csv", **options)
    (tmp_path / "recipe.toml").write_text(TEXTURED_RECIPE.format(features="bands", learner="ridge"))
    run_cli("study", tmp_path / "t.csv", target="spad", recipe=tmp_path / "recipe.toml", out=tmp_path / "study")
    card = read_model_file(tmp_path / "study/model.onnx").card
    assert card.inputs.texture.window == 5
    assert card.inputs.texture.levels == 32
    assert card.inputs.texture.ranges["nir"] == (0.2, 0.7)
    assert card.pixel_size == 0.12
    assert str(card.support) == "0.84 m"
    assert card.inputs.bands[2].wavelength == 730
    assert "texture settings differ" in run_cli_expecting_error(
        "predict", field / "samples.csv", model=tmp_path / "study/model.onnx", out=tmp_path / "p.csv"
    )


def test_missing_settings_drop_textures_and_keep_radiometry(field, orchard, tmp_path):
    mosaic = write_raster(tmp_path / "a.tif", orchard.scene.values, BANDS)
    run_cli("extract", mosaic, light="sensor", samples=field / "readings.csv", out=tmp_path / "t.csv")
    (tmp_path / "t.settings.json").unlink()
    result = run_cli("study", tmp_path / "t.csv", target="spad", learner="ridge", out=tmp_path)
    assert "texture columns were left out" in result.stdout
    card = read_model_file(tmp_path / "model.onnx").card
    assert card.radiometry == "sensor-only"
    assert card.inputs.texture_channels == ()


def run_study_and_predict(table, features, learner, output_directory):
    """Run a study on `table`, and return the model's path, its RMSE, and its prediction for each row."""
    (output_directory / "recipe.toml").write_text(TEXTURED_RECIPE.format(features=features, learner=learner))
    run_cli("study", table, target="spad", recipe=output_directory / "recipe.toml", out=output_directory / "study")
    model = output_directory / "study/model.onnx"
    assert read_model_file(model).card.inputs.texture_channels
    run_cli("predict", table, model=model, out=output_directory / "predicted.csv")
    rmse = json.loads((output_directory / "study/results.json").read_text())["estimate"]["rmse"]
    return model, rmse, get_float_column(read_rows(output_directory / "predicted.csv"), "prediction")


def compute_nan_rms(differences):
    return np.sqrt(np.nanmean(np.square(differences)))


@pytest.mark.parametrize("learner", ["blend", "svr", "plsr"])
def test_orchard_map_matches_truth_and_predict(field, orchard, tmp_path, learner):
    model, rmse, predictions = run_study_and_predict(field / "samples.csv", "indices", learner, tmp_path)
    run_cli("map", field / "orchard.tif", model=model, out=tmp_path / "m.tif")
    with rasterio.open(tmp_path / "m.tif") as dataset:
        estimates = dataset.read(1)
        eastings, northings = dataset.transform @ (np.mgrid[: dataset.height, : dataset.width][::-1] + 0.5)
    means = [np.nanmean(estimates[np.hypot(eastings - x, northings - y) < 0.7]) for x, y, _ in orchard.trees]
    assert compute_nan_rms(means - predictions) < rmse / 4
    assert compute_nan_rms(estimates - orchard.true_spad) < 0.4 * np.nanstd(orchard.true_spad)


@pytest.mark.parametrize("learner", ["blend", "ridge"])
def test_leaf_scan_maps_match_truth_and_predict(tmp_path, learner):
    readings = []
    true_spad_images = []
    for scan in range(3):
        reflectance, pixel_spad, spad = simulate_leaf_scan(4, 5, seed=scan)
        write_specim(tmp_path / "scans" / f"tray {scan}", f"tray{scan}", reflectance, exposure=12 + 2 * scan)
        noise = np.random.default_rng(scan).normal(0, 1.5, len(spad))
        readings += [[f"tray{scan}", leaf, value] for leaf, value in enumerate(spad + noise, 1)]
        true_spad_images.append(pixel_spad)
    run_cli(
        "extract",
        tmp_path / "scans",
        samples=write_rows(tmp_path / "r.csv", ["scan", "leaf", "spad"], readings),
        out=tmp_path / "t.csv",
    )
    model, rmse, predictions = run_study_and_predict(tmp_path / "t.csv", "log", learner, tmp_path)
    run_cli("map", tmp_path / "scans", model=model, out=tmp_path / "m.tif")
    means = np.concatenate(
        [get_float_column(read_rows(tmp_path / f"m-tray{scan}.leaves.csv"), "mean") for scan in range(3)]
    )
    assert compute_nan_rms(means - predictions) < rmse / 4
    assert compute_nan_rms(read_raster(tmp_path / "m-tray1.tif")[0] - true_spad_images[1]) < 0.3 * np.nanstd(
        true_spad_images[1]
    )
