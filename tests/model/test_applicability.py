"""Tests of how the field, the day and the calibration decide between a unit and a ranking."""

from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
import rasterio
from affine import Affine
from rasterio.warp import transform

from edge_runtime.core.scene import ArrayScene
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.model.model import Model
from edge_runtime.sensors.reflectance_file import write_reflectance
from tests.support import light
from tests.support import real_tables as real
from tests.support.builders import (
    MAVIC_BANDS,
    get_float_column,
    read_raster,
    read_rows,
    read_scene,
    write_raster,
    write_rows,
)
from tests.support.commands import requires_shared_data, run_cli, run_cli_expecting_error, run_cli_json
from trainer.adaptation.conversion import from_spad
from trainer.predict import predict_table
from trainer.simulation.spectra import compute_leaf_reflectance, compute_soil_reflectance

pytestmark = pytest.mark.slow

BAND_NAMES = [band.name for band in MAVIC_BANDS]
BAND_CENTRES = np.array([band.centre for band in MAVIC_BANDS])


def adapt_starter(image, orchard, directory, **options):
    orchard.write_readings(directory / "readings.csv", tree_step=5)
    run_cli("extract", image, samples=directory / "readings.csv", out=directory / "samples.csv", **options)
    run_cli("adapt", "mavic3m", directory / "samples.csv", target="spad", out=directory / "model.onnx")
    return directory / "model.onnx"


@pytest.fixture(scope="module")
def model(field, orchard, tmp_path_factory):
    return adapt_starter(field / "orchard.tif", orchard, tmp_path_factory.mktemp("adapted"))


def write_variant(orchard, path, days=0, metres=0, **metadata):
    """Write the orchard's pixels, shifted by `days` and by `metres` to the east, with `metadata` replaced."""
    scene = orchard.scene
    grid = replace(scene.grid, transform=Affine.translation(metres, 0) @ scene.grid.transform)
    variant_metadata = replace(scene.metadata, captured_at=scene.metadata.captured_at + timedelta(days), **metadata)
    write_reflectance(ArrayScene(read_scene(scene), scene.bands, grid, variant_metadata), path)
    return path


def map_image(image, model, **options):
    return run_cli_json("map", image, model=model, out=image.with_suffix(".map.tif"), overwrite=True, **options)


def write_readings(path, sessions, reading_count=12):
    """Write simulated readings. `sessions` maps each (field, date) to the offset of its readings."""
    rng = np.random.default_rng(0)
    rows = []
    for (field, day), shift in sessions.items():
        spad = rng.uniform(25, 50, reading_count)
        bands = compute_leaf_reflectance(BAND_CENTRES, spad) * rng.normal(1, 0.005, (4, reading_count))
        rows += [
            [field, day, *row] for row in zip(spad + shift + rng.normal(0, 0.5, reading_count), *bands, strict=True)
        ]
    return write_rows(path, ["Field", "Date", "spad", *BAND_NAMES], rows)


def run_predict(table, model):
    """Run `predict` on `table`, and return each row's error, half-width and flag, and the command's stderr."""
    output = run_cli("predict", table, model=model, out=table.with_suffix(".out.csv"), overwrite=True).stderr
    rows = read_rows(table.with_suffix(".out.csv"))
    values = get_float_column(rows, "prediction")
    flags = np.array([row["outside_domain"].lower() in ("true", "1") for row in rows])
    return values - get_float_column(rows, "spad"), get_float_column(rows, "upper") - values, flags, output


def test_other_field_gives_ranking(model, orchard, tmp_path):
    same_field_summary, other_field_summary = (
        map_image(write_variant(orchard, tmp_path / f"{metres}.tif", metres=metres), model) for metres in (200, 5000)
    )
    assert same_field_summary["unit"] == "SPAD"
    assert same_field_summary["verdict"] == "ok"
    assert other_field_summary["unit"] == ""
    assert other_field_summary["ranking"] is True
    assert other_field_summary["uncertainty"] is None
    assert other_field_summary["verdict"] == "ok"
    assert "another field" in str(other_field_summary["notes"])
    assert 0.3 < other_field_summary["minimum"] < other_field_summary["maximum"] < 2


def test_other_day_widens_interval(model, orchard, tmp_path):
    same_day, after_10_days = (
        map_image(write_variant(orchard, tmp_path / f"{days}.tif", days), model) for days in (0, 10)
    )
    assert after_10_days["mean"] == pytest.approx(same_day["mean"], abs=0.01)
    assert after_10_days["uncertainty"] == pytest.approx(
        np.hypot(same_day["uncertainty"], 0.3 * same_day["mean"]), rel=0.1
    )


def test_distant_day_gives_ranking(model, orchard, tmp_path):
    summary = map_image(write_variant(orchard, tmp_path / "60.tif", days=60), model)
    assert summary["ranking"]
    assert "60 days away" in str(summary["notes"])


def test_pooled_days_keep_offsets_and_set_other_day_interval(tmp_path):
    days = {("a", "2026-06-01"): -4, ("a", "2026-06-10"): 0, ("a", "2026-06-20"): 4}
    tables = [write_readings(tmp_path / f"{day}.csv", {(field, day): shift}, 6) for (field, day), shift in days.items()]
    run_cli("adapt", "mavic3m", *tables, target="spad", out=tmp_path / "m.onnx")
    errors, widths, *_ = run_predict(write_readings(tmp_path / "same.csv", days, 50), tmp_path / "m.onnx")
    assert np.abs(errors.reshape(3, -1).mean(axis=1)).max() < 1
    errors, next_day_widths, *_ = run_predict(
        write_readings(tmp_path / "next.csv", {("A", "1 July 2026"): 4}, 50), tmp_path / "m.onnx"
    )
    assert next_day_widths.mean() > 1.5 * widths.mean()
    assert np.mean(np.abs(errors) <= next_day_widths) > 0.85


@pytest.mark.parametrize("command", ["adapt", "study"])
def test_multi_field_model_interval_covers_new_field(command, tmp_path):
    fields = {(name, "2026-06-01"): shift for name, shift in zip("abcd", (-6, -2, 2, 6), strict=True)}
    table = write_readings(tmp_path / "t.csv", fields)
    new_field_table = write_readings(tmp_path / "new.csv", {("e", "2027-08-01"): 5}, 50)
    if command == "adapt":
        run_cli("adapt", "mavic3m", table, target="spad", out=tmp_path / "model.onnx")
    else:
        run_cli("study", table, target="spad", learner="ridge", out=tmp_path, overwrite=True)
    errors, widths, *_ = run_predict(new_field_table, tmp_path / "model.onnx")
    assert np.mean(np.abs(errors) <= widths) > 0.85
    assert widths.mean() < 15


def test_table_field_name_decides_applicability(tmp_path):
    training_table = write_readings(tmp_path / "t.csv", {("a", "2026-06-01"): 0})
    model = tmp_path / "m.onnx"
    run_cli("adapt", "mavic3m", training_table, target="spad", out=model)
    _, widths, _, output = run_predict(write_readings(tmp_path / "other.csv", {("b", "2026-06-01"): 0}), model)
    assert np.isnan(widths).all()
    assert "another field" in output
    _, widths, _, output = run_predict(write_readings(tmp_path / "bare.csv", {("", ""): 0}), model)
    assert np.isfinite(widths).all()
    assert "only the flags can judge" in output


def test_ambiguous_date_is_reported(tmp_path):
    table = write_readings(tmp_path / "t.csv", {("a", "03/04/2026"): 0})
    output = run_cli("adapt", "mavic3m", table, target="spad", out=tmp_path / "m.onnx").stdout
    assert "the day or the month first" in output


def test_date_order_is_inferred_from_unambiguous_date(tmp_path):
    table = write_readings(tmp_path / "t.csv", {("a", "03/04/2026"): 0, ("a", "23/04/2026"): 0})
    run_cli("adapt", "mavic3m", table, target="spad", out=tmp_path / "n.onnx")
    days = [str(session.day) for session in Model.load(tmp_path / "n.onnx").card.scope.occasions]
    assert days == ["2026-04-03", "2026-04-23"]


def test_interval_and_flags_follow_distance_from_readings(tmp_path):
    def write_leaf_table(name, spad, offset):
        return write_rows(
            tmp_path / name,
            ["spad", *BAND_NAMES],
            zip(offset + spad, *compute_leaf_reflectance(BAND_CENTRES, spad), strict=True),
        )

    training_spad = np.linspace(38, 44, 15)
    noise = np.random.default_rng(0).normal(0, 0.3, 15)
    run_cli("adapt", "mavic3m", write_leaf_table("t.csv", training_spad, noise), target="spad", out=tmp_path / "m.onnx")
    _, widths, flags, _ = run_predict(write_leaf_table("u.csv", np.array([41.0, 47, 65]), 0), tmp_path / "m.onnx")
    assert widths[0] < widths[1] < widths[2]
    assert flags.tolist() == [False, False, True]
    run_cli(
        "adapt", "mavic3m", write_leaf_table("v.csv", training_spad, 54 + noise), target="spad", out=tmp_path / "n.onnx"
    )
    errors, _, flags, _ = run_predict(write_leaf_table("w.csv", np.array([41.0, 49]), 54), tmp_path / "n.onnx")
    assert errors[1] + 103 > 99.9
    assert flags.tolist() == [False, True]


def test_non_leaf_spectrum_is_flagged(tmp_path):
    wavelengths = np.arange(400, 901, 5)
    leaf = compute_leaf_reflectance(wavelengths, np.array([40.0]))[:, 0]
    paint = np.where(wavelengths < 700, 0.4, leaf)  # the leaf's red edge, on something that absorbs no red
    table = write_rows(
        tmp_path / "t.csv",
        ["spad", *wavelengths],
        [[40, *row] for row in (leaf, paint, compute_soil_reflectance(wavelengths))],
    )
    _, _, flags, _ = run_predict(table, "leaf-chlorophyll")
    assert flags.tolist() == [False, True, True]


def test_mosaic_requires_known_calibration_for_unit(model, orchard, tmp_path):
    georeference = {"crs": orchard.scene.grid.crs, "transform": orchard.scene.grid.transform}
    names = "plain.tif", "odm_orthophoto.tif", "renamed.tif"
    for name in names:
        write_raster(tmp_path / name, read_scene(orchard.scene), BAND_NAMES, **georeference)
    with rasterio.open(tmp_path / "renamed.tif", "r+") as dataset:
        dataset.update_tags(TIFFTAG_SOFTWARE="ODM 3.5.4")
    unstated_summary, *odm_summaries = (map_image(tmp_path / name, model, camera="mavic3m") for name in names)
    assert [(summary["ranking"], summary["radiometry"]) for summary in odm_summaries] == [(True, "sensor-only")] * 2
    assert unstated_summary["ranking"]
    assert "--light panel" in str(unstated_summary["notes"])
    assert map_image(tmp_path / "plain.tif", model, camera="mavic3m", light="panel")["unit"] == "SPAD"


def test_model_of_uncalibrated_mosaic_applies_only_to_that_mosaic(orchard, tmp_path):
    georeference = {"crs": orchard.scene.grid.crs, "transform": orchard.scene.grid.transform}
    for name, gain in (("own.tif", 1), ("other.tif", 1.01)):
        write_raster(tmp_path / name, gain * read_scene(orchard.scene), BAND_NAMES, **georeference)
    model = adapt_starter(tmp_path / "own.tif", orchard, tmp_path, camera="mavic3m")
    assert map_image(tmp_path / "own.tif", model, camera="mavic3m")["unit"] == "SPAD"
    assert map_image(tmp_path / "other.tif", model, camera="mavic3m")["unit"] == ""


def test_flat_panel_reflectance_widens_interval_or_is_rejected(model, orchard, tmp_path):
    flat_panel_image = write_variant(orchard, tmp_path / "flat.tif", panel=(0.5,) * 4)
    per_band_image = write_variant(orchard, tmp_path / "bands.tif", panel=(0.52, 0.51, 0.5, 0.48))
    assert map_image(flat_panel_image, model)["uncertainty"] - map_image(per_band_image, model)[
        "uncertainty"
    ] == pytest.approx(4.7, abs=0.7)
    flat_panel_model = adapt_starter(flat_panel_image, orchard, tmp_path)
    assert map_image(flat_panel_image, flat_panel_model)["uncertainty"] == pytest.approx(
        map_image(per_band_image, model)["uncertainty"]
    )
    assert "--panel-reflectance" in run_cli_expecting_error(
        "map", per_band_image, model=flat_panel_model, out=tmp_path / "refused.tif"
    )


@requires_shared_data
def test_real_flight_model_gives_unit_only_in_training_field(tmp_path):
    flight_options = {"panel_reflectance": 0.5}
    ranking = run_cli_json("map", light.VINEYARD_DIRECTORY, out=tmp_path / "ranking.tif", **flight_options)
    assert ranking["verdict"] == "ok"
    assert ranking["ranking"] is True
    # These fields have no readings, so the ranking is used as the meter's values.
    values = read_raster(tmp_path / "ranking.tif")[0]
    grid = MapFile.open(tmp_path / "ranking.tif").grid
    rows, columns = np.random.default_rng(0).permutation(np.argwhere(np.isfinite(values)))[:20].T
    positions = transform(grid.crs, "EPSG:4326", *(grid.transform @ (columns + 0.5, rows + 0.5)))
    spad = 40 * values[rows, columns] / ranking["mean"]
    write_rows(tmp_path / "r.csv", ["longitude", "latitude", "spad"], zip(*positions, spad, strict=True))
    run_cli(
        "extract",
        light.VINEYARD_DIRECTORY,
        samples=tmp_path / "r.csv",
        radius=0.3,
        out=tmp_path / "s.csv",
        **flight_options,
    )
    run_cli("adapt", "rededge", tmp_path / "s.csv", target="spad", out=tmp_path / "m.onnx")
    options = {"model": tmp_path / "m.onnx", "out": tmp_path / "map.tif", "overwrite": True}
    adapted_summary = run_cli_json("map", light.VINEYARD_DIRECTORY, **flight_options, **options)
    assert adapted_summary["unit"] == "SPAD"
    assert adapted_summary["mean"] == pytest.approx(40, abs=2)
    assert adapted_summary["outside_domain"] < 0.1
    assert run_cli_json("map", light.DRONE_DATA_DIRECTORY / "rededge-p-maize", **options)["ranking"]
    assert run_cli_json(
        "map",
        light.DRONE_DATA_DIRECTORY / "rededge3-orchard",
        panel_reflectance=light.ORCHARD_PANEL_REFLECTANCE,
        **options,
    )["ranking"]


@requires_shared_data
def test_interval_covers_next_date_of_real_season():
    same_day, next_day = sum(real.run_next_date_trial(15, 4).values())
    assert 0.85 <= same_day[0] / same_day[1] <= 0.95
    assert next_day[0] / next_day[1] >= 0.85
    assert next_day[1] / next_day[2] >= 0.5


@requires_shared_data
@pytest.mark.parametrize("name", ["angers", "arctic", "pine", "tomato"])
def test_leaf_starter_interval_covers_real_leaves(name):
    table = real.read_real_table(name)
    values, widths, _ = predict_table(table, Model.load("leaf-chlorophyll")).estimates
    measured = from_spad(real.get_readings(table, name)) if name == "tomato" else real.get_readings(table, name)
    assert np.mean(np.abs(values - measured) <= widths) >= 0.9
