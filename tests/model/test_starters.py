"""Tests of the starter models and of their selection."""

import cv2
import numpy as np
import pytest

from edge_runtime.core.bands import Band
from edge_runtime.model.model import Model
from edge_runtime.model.starters import STARTERS
from edge_runtime.sensors.cameras.registry import CAMERAS
from tests.support import real_tables as real
from tests.support.builders import get_float_column, read_raster, read_rows, read_scene, write_raster, write_rows
from tests.support.commands import (
    SHARED_DATA_DIRECTORY,
    requires_shared_data,
    run_cli,
    run_cli_expecting_error,
    run_cli_json,
)
from trainer.predict import predict_table
from trainer.samples.table import Measurements
from trainer.simulation.orchard import simulate_orchard
from trainer.simulation.scans import SCAN_WAVELENGTHS, simulate_leaf_scan, write_envi
from trainer.simulation.spectra import compute_leaf_reflectance


@pytest.mark.parametrize("name", STARTERS)
def test_starter_declares_simulated_origin(name):
    card = Model.load(name).card
    assert card.provenance.starter == name
    assert (card.interval is None) == card.relative
    assert card.estimate.interval is None
    assert f"the starter {name} was trained on simulated data" in run_cli("inspect", name).stdout


@pytest.mark.slow
@pytest.mark.parametrize(
    ("camera", "starter"), [("mavic3m", "mavic3m"), ("p4m", "p4m"), ("rededge", "rededge"), ("altum", "rededge")]
)
def test_canopy_defaults_to_camera_starter_ranking(camera, starter, tmp_path):
    orchard = simulate_orchard(3, 4, camera)
    image = write_raster(tmp_path / "field.tif", read_scene(orchard.scene), list(map(str, CAMERAS[camera])))
    result = run_cli("map", image, out=tmp_path / "map.tif")
    assert f"the starter {starter} was trained on simulated data" in result.stdout
    summary = run_cli_json("inspect", tmp_path / "map.tif")
    assert summary["target"] == "relative chlorophyll"
    assert summary["unit"] == ""
    assert summary["model_starter"] == starter
    assert "SPAD" not in result.stdout + str(summary)
    estimate, uncertainty = read_raster(tmp_path / "map.tif")[:2]
    is_comparable = np.isfinite(estimate + orchard.true_spad)
    assert np.corrcoef(estimate[is_comparable], orchard.true_spad[is_comparable])[0, 1] > 0.8
    assert np.isnan(uncertainty).all()


def test_camera_without_starter_is_rejected(orchard, tmp_path):
    image = write_raster(tmp_path / "field.tif", read_scene(orchard.scene), ["550", "660", "705", "790"])
    assert "no starter model fits" in run_cli_expecting_error("map", image, out=tmp_path / "map.tif")


def test_unknown_starter_name_error_lists_starters(orchard, tmp_path):
    image = write_raster(tmp_path / "field.tif", read_scene(orchard.scene), ["550", "660", "705", "790"])
    assert "leaf-chlorophyll" in run_cli_expecting_error("map", image, model="mavic", out=tmp_path / "map.tif")


def test_leaf_scan_gets_chlorophyll_in_micrograms(tmp_path):
    values = simulate_leaf_scan(2, 3)[0].astype(np.float32)
    summary = run_cli_json("map", write_envi(tmp_path / "tray.raw", values), out=tmp_path / "tray.tif")
    assert summary["model_starter"] == "leaf-chlorophyll"
    assert summary["unit"] == "µg/cm²"
    assert summary["uncertainty"] == 35


@pytest.mark.slow
def test_canopy_cube_gets_ranking(tmp_path):
    values = simulate_leaf_scan(2, 3)[0].astype(np.float32)
    canopy_cube = write_raster(
        tmp_path / "flown.tif", values, [f"{wavelength:g} nm" for wavelength in SCAN_WAVELENGTHS]
    )
    assert run_cli_json("map", canopy_cube, out=tmp_path / "a.tif")["model_starter"] == "rededge"
    summary = run_cli_json("map", canopy_cube, model="leaf-chlorophyll", out=tmp_path / "b.tif")
    assert summary["ranking"] is True
    assert summary["unit"] == ""


def test_anthocyanin_starter_ranks_reddened_leaves(tmp_path):
    rng = np.random.default_rng(0)
    wavelengths = np.arange(400, 901, 5)
    redness = rng.uniform(0, 1, 60)
    write_rows(
        tmp_path / "t.csv", wavelengths, compute_leaf_reflectance(wavelengths, rng.uniform(30, 45, 60), redness).T
    )
    result = run_cli("predict", tmp_path / "t.csv", model="leaf-anthocyanin", out=tmp_path / "p.csv")
    assert "relative anthocyanin" in result.stderr
    assert np.corrcoef(get_float_column(read_rows(tmp_path / "p.csv"), "prediction"), redness)[0, 1] > 0.8


@pytest.mark.slow
def test_shipped_starters_match_rebuilt_starters():
    pytest.importorskip("prosail")
    from edge_runtime.model.file import deserialise_model
    from trainer.simulation.starters import build_starters

    wavelengths = np.arange(400.0, 1001)
    spectra = compute_leaf_reflectance(wavelengths, np.linspace(15, 60, 20), np.linspace(0.3, 0, 20))
    for name, content in build_starters():
        shipped = Model.load(name)
        rebuilt = Model(deserialise_model(content))
        assert rebuilt.card.inputs == shipped.card.inputs
        features = Measurements(
            [Band(wavelength=wavelength) for wavelength in wavelengths], spectra, {}
        ).compute_features(shipped.card.inputs)
        expected = shipped.predict(features)
        np.testing.assert_allclose(rebuilt.predict(features), expected, atol=0.02 * np.ptp(expected))


@requires_shared_data
def test_leaf_starter_error_on_angers_leaves():
    table = real.read_real_table("angers")
    assert real.compute_rms(predict_table(table).estimates.values - real.get_readings(table, "angers")) <= 6


@pytest.mark.slow
@requires_shared_data
@pytest.mark.parametrize(
    ("capture", "road"),  # the road as fractions of the map's rows and columns
    [
        ("rededge3-orchard", (0.3, 0.33, 0.41, 0.45)),
        ("rededge3-vineyard", (0.24, 0.28, 0.4, 0.85)),
        ("rededge-p-maize", (0.05, 0.25, 0.05, 0.35)),
        ("p4m-banana", None),
    ],
)
def test_real_capture_is_mapped_with_defaults(capture, road, tmp_path):
    summary = run_cli_json("map", SHARED_DATA_DIRECTORY / "drone" / capture, out=tmp_path / "map.tif")
    assert summary["target"] == "relative chlorophyll"
    assert summary["verdict"] == ("ok" if capture == "p4m-banana" else "caution")
    assert summary["outside_domain"] < 0.1 < summary["cover"]
    assert "SPAD" not in str(summary)
    assert cv2.imread(str(tmp_path / "map.png")) is not None
    if road:
        cover = read_raster(tmp_path / "map.tif")[3]
        top, bottom, left, right = (np.array(road) * np.repeat(cover.shape, 2)).astype(int)
        assert np.nanmean(cover[top:bottom, left:right]) < 0.02
