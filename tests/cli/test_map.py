"""The `spadmap map` command: its outputs, verdicts and errors."""

import json
import subprocess
import sys

import cv2
import numpy as np
import pytest
import rasterio

from edge_runtime.mapping import map_file
from edge_runtime.sensors.cameras.registry import CAMERAS
from tests.support.builders import (
    UTM_PROFILE,
    make_forest_model,
    make_identity_model,
    read_raster,
    write_file,
    write_raster,
)
from tests.support.commands import build_argv, run_cli, run_cli_expecting_error, run_cli_json

BAND_NAMES = ["green", "red", "rededge", "nir"]


@pytest.fixture
def model(tmp_path):
    return write_file(make_forest_model("NDRE", "GCI", "NDVI"), tmp_path / "model.onnx")


@pytest.fixture
def values(orchard):
    return orchard.scene.values[:, :120, :130]


@pytest.mark.slow
def test_output_is_georeferenced_cog_with_summary_and_preview(field, orchard, model, tmp_path):
    out = tmp_path / "new folder" / "cârte.tif"
    summary = run_cli_json("map", field / "orchard.tif", model=model, out=out)
    with rasterio.open(out) as dataset:
        assert dataset.tags(ns="IMAGE_STRUCTURE")["LAYOUT"] == "COG"
        assert dataset.crs == UTM_PROFILE["crs"]
        assert dataset.transform == UTM_PROFILE["transform"]
        assert dataset.dtypes[0] == "float32"
        assert dataset.units[0] == "SPAD"
        assert np.isnan(dataset.nodata)
        estimates = dataset.read(1)
    assert np.sqrt(np.nanmean((estimates - orchard.true_spad) ** 2)) < 5
    valid_estimates = estimates[np.isfinite(estimates)]
    expected = [
        len(valid_estimates),
        valid_estimates.mean(),
        valid_estimates.std(),
        valid_estimates.min(),
        *np.percentile(valid_estimates, [2, 50, 98]),
        valid_estimates.max(),
    ]
    names = ["pixels", "mean", "sd", "minimum", "p02", "median", "p98", "maximum"]
    np.testing.assert_allclose([summary[name] for name in names], expected, rtol=1e-3)
    assert summary["cover"] == pytest.approx(len(valid_estimates) / estimates.size, abs=1e-4)
    assert summary["west"] == pytest.approx(87)
    assert json.loads(run_cli("inspect", out, json=True).stdout) == summary
    assert cv2.imdecode(np.fromfile(out.with_suffix(".png"), np.uint8), cv2.IMREAD_COLOR).shape[0] > estimates.shape[0]


@pytest.mark.slow
def test_map_id_depends_on_options_but_not_thread_count(field, model, tmp_path):
    variants = [{"threads": 1}, {"threads": 3}, {"support": "0"}]
    ids = [
        run_cli_json("map", field / "orchard.tif", model=model, out=tmp_path / "m.tif", overwrite=True, **variant)["id"]
        for variant in variants
    ]
    assert ids[0] == ids[1] != ids[2]


@pytest.mark.slow
def test_onnx_runtime_matches_compiled_kernel(field, model, tmp_path):
    for engine in ("auto", "onnxruntime"):
        run_cli("map", field / "orchard.tif", model=model, out=tmp_path / f"{engine}.tif", engine=engine)
    np.testing.assert_allclose(read_raster(tmp_path / "auto.tif"), read_raster(tmp_path / "onnxruntime.tif"), rtol=1e-5)


@pytest.mark.slow
def test_gsd_option_averages_map(values, model, tmp_path):
    mosaic = write_raster(tmp_path / "in.tif", values, BAND_NAMES)
    run_cli("map", mosaic, model=model, out=tmp_path / "fine.tif")
    run_cli("map", mosaic, model=model, out=tmp_path / "coarse.tif", gsd=0.6002)
    blocks = np.ma.masked_invalid(read_raster(tmp_path / "fine.tif")[0]).reshape(12, 10, 13, 10)
    np.testing.assert_allclose(
        read_raster(tmp_path / "coarse.tif")[0], blocks.mean(axis=(1, 3)).filled(np.nan), rtol=1e-5
    )


def test_sensor_only_input_stays_ranking_after_calibrate(values, model, tmp_path):
    run_cli("calibrate", write_raster(tmp_path / "in.tif", values, BAND_NAMES), light="sensor", out=tmp_path / "r.tif")
    summary = run_cli_json("map", tmp_path / "r.tif", model=model, out=tmp_path / "m.tif")
    assert summary["target"] == "relative chlorophyll"
    assert summary["unit"] == ""
    assert summary["ranking"] is True
    assert summary["uncertainty"] is None
    assert b"SPAD" not in (tmp_path / "m.tif").read_bytes().replace(b"SPADMAP", b"")


@pytest.mark.slow
def test_sensor_only_model_has_unit_only_on_sensor_only_input(values, tmp_path):
    model = write_file(make_identity_model("NDRE", radiometry="sensor-only"), tmp_path / "model.onnx")
    mosaic = write_raster(tmp_path / "in.tif", values, BAND_NAMES)
    assert run_cli_json("map", mosaic, model=model, light="sensor", out=tmp_path / "a.tif")["unit"] == "SPAD"
    assert run_cli_json("map", mosaic, model=model, out=tmp_path / "b.tif")["ranking"]


def run_map_for_verdict(directory, values, model_content, **options):
    """Map `values` to m.tif in `directory`, and return the summary's verdict and notes as one string."""
    mosaic = write_raster(directory / "in.tif", values, BAND_NAMES)
    model = write_file(model_content, directory / "model.onnx")
    summary = run_cli_json("map", mosaic, model=model, light="panel", out=directory / "m.tif", **options)
    return f"{summary['verdict']}: {summary['notes']}"


def test_verdict_is_ok_for_known_camera(values, tmp_path):
    verdict = run_map_for_verdict(tmp_path, values, make_identity_model("NDRE"), camera="mavic3m")
    assert verdict.startswith("ok: ['the model does not record where")


def test_verdict_is_caution_for_bands_matched_by_name(values, tmp_path):
    verdict = run_map_for_verdict(tmp_path, values, make_identity_model("NDRE"))
    assert verdict.startswith("caution: ['nir, rededge matched by name")


def test_verdict_is_unfit_outside_model_domain(values, tmp_path):
    verdict = run_map_for_verdict(tmp_path, values, make_identity_model("NDRE", low=0.9, high=1))
    assert verdict.startswith('unfit: ["the model does not fit')


def test_verdict_is_empty_without_plants(values, tmp_path):
    verdict = run_map_for_verdict(tmp_path, values[:, :6], make_identity_model("NDRE"))
    assert verdict.startswith("empty: ['no plants")
    assert np.isnan(read_raster(tmp_path / "m.tif")[:3]).all()


def test_missing_band_is_rejected(values, model, tmp_path):
    mosaic = write_raster(tmp_path / "in.tif", values[[0, 1, 3]], ["green", "red", "nir"])
    assert "needs rededge 730 nm" in run_cli_expecting_error("map", mosaic, model=model, out=tmp_path / "m.tif")


def test_red_edge_of_other_camera_is_rejected(values, tmp_path):
    model = write_file(make_identity_model("NDRE", CAMERAS["rededge"]), tmp_path / "model.onnx")
    message = run_cli_expecting_error(
        "map",
        write_raster(tmp_path / "in.tif", values, BAND_NAMES),
        camera="mavic3m",
        model=model,
        out=tmp_path / "m.tif",
    )
    assert "needs rededge 717 nm (within 5 nm)" in message


@pytest.mark.parametrize("options", [{}, {"camera": "mavic3m"}])
def test_unknown_band_order_is_rejected(values, model, tmp_path, options):
    message = run_cli_expecting_error(
        "map", write_raster(tmp_path / "in.tif", values), model=model, out=tmp_path / "m.tif", **options
    )
    assert "in.tif: the input does not say which of its 4 bands is which; give their order with --bands" in message


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["uint16", "float32"])
@pytest.mark.parametrize("command", ["map", "calibrate"])
def test_raw_counts_are_rejected(values, model, tmp_path, dtype, command):
    counts = write_raster(tmp_path / "in.tif", (values * 30000).astype(dtype), BAND_NAMES)
    assert "raw counts" in run_cli_expecting_error(
        command, counts, out=tmp_path / "m.tif", **({"model": model} if command == "map" else {})
    )


def test_corrupt_model_is_rejected(field, model, tmp_path):
    model.write_bytes(model.read_bytes()[:5000])
    assert "model.onnx: the model is damaged" in run_cli_expecting_error(
        "map", field / "orchard.tif", model=model, out=tmp_path / "m.tif"
    )


def test_truncated_mosaic_is_rejected(values, model, tmp_path):
    mosaic = write_raster(tmp_path / "in.tif", values, BAND_NAMES)
    mosaic.write_bytes(mosaic.read_bytes()[:100_000])
    assert "cut short" in run_cli_expecting_error("map", mosaic, model=model, out=tmp_path / "m.tif")


def test_existing_output_needs_overwrite(values, model, tmp_path):
    mosaic = write_raster(tmp_path / "in.tif", values, BAND_NAMES)
    (tmp_path / "m.png").write_text("a photograph")
    assert "m.png exists; add --overwrite" in run_cli_expecting_error(
        "map", mosaic, model=model, out=tmp_path / "m.tif"
    )


def test_overwrite_never_replaces_input(values, model, tmp_path):
    mosaic = write_raster(tmp_path / "in.tif", values, BAND_NAMES)
    assert "is an input" in run_cli_expecting_error("map", tmp_path, model=model, out=mosaic, overwrite=True)


@pytest.mark.slow
def test_write_failure_keeps_previous_map(field, model, tmp_path, monkeypatch):
    def raise_disk_full(*_, **__):
        raise OSError(28, "No space left on device")

    run_cli("map", field / "orchard.tif", model=model, out=tmp_path / "m.tif")
    previous_content = (tmp_path / "m.tif").read_bytes()
    monkeypatch.setattr(map_file, "decorate_preview", raise_disk_full)
    assert "No space left" in run_cli_expecting_error(
        "map", field / "orchard.tif", model=model, out=tmp_path / "m.tif", overwrite=True, support="0"
    )
    assert (tmp_path / "m.tif").read_bytes() == previous_content


TRAINING_STACK = "trainer sklearn xgboost pandas matplotlib skl2onnx onnxmltools joblib xarray polars amqtt prosail"
WITHOUT_TRAINING_STACK = f"""
import importlib, pkgutil, sys
sys.modules.update(dict.fromkeys("{TRAINING_STACK}".split()))  # importing any of these now fails
import edge_runtime
for module in pkgutil.walk_packages(edge_runtime.__path__, "edge_runtime."):
    importlib.import_module(module.name)
edge_runtime.cli.main.main()
"""


@pytest.mark.slow
def test_runtime_imports_and_maps_without_training_stack(field, model, tmp_path):
    arguments = build_argv("map", field / "orchard.tif", model=model, out=tmp_path / "m.tif", json=True)
    result = subprocess.run([sys.executable, "-c", WITHOUT_TRAINING_STACK, *arguments], capture_output=True, text=True)
    assert result.stderr == ""
    assert json.loads(result.stdout)["pixels"] > 0


@pytest.mark.slow
def test_orthomosaic_mapping_imports_neither_scipy_nor_narwhals(field, model, tmp_path):
    script = "import sys; sys.modules.update(scipy=None, narwhals=None); from edge_runtime.cli.main import main; main()"
    arguments = build_argv("map", field / "orchard.tif", model=model, out=tmp_path / "m.tif", json=True)
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert result.stderr == ""
    assert json.loads(result.stdout)["pixels"] > 0


@pytest.mark.slow
def test_project_needs_neither_the_training_stack_nor_the_app(field, tmp_path):
    # The package trainer is in every installation, but its libraries are not.
    missing_names = [*set(TRAINING_STACK.split()) - {"trainer"}, "fastapi", "nicegui", "starlette", "uvicorn"]
    script = f"import sys; sys.modules.update(dict.fromkeys({missing_names})); from spadmap.cli import main; main()"
    arguments = build_argv("project", "add", tmp_path / "farm", field / "orchard.tif", field / "readings.csv")
    result = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "[train]" in result.stdout
    assert (tmp_path / "farm/report.html").exists()
