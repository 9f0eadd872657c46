"""Models, tables, maps, calibrated images and studies of commits 8b5c69f and aec59b1 open without data loss."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
import rasterio

from spadmap import MapFile, Model, train
from tests.support.builders import get_float_column, read_raster, read_rows
from tests.support.commands import run_cli, run_cli_json

RELEASED_DIRECTORY = Path(__file__).parent
FORMAT_2_DIRECTORY = RELEASED_DIRECTORY / "format-2"
SAMPLES_PATH = FORMAT_2_DIRECTORY / "samples.csv"
MIN_UNFLAGGED_FRACTION = 0.5  # so that most of each map is compared


def list_stored_files(*patterns):
    paths = (path for pattern in patterns for path in RELEASED_DIRECTORY.glob(pattern))
    return sorted(path.relative_to(RELEASED_DIRECTORY).as_posix() for path in paths)


def assert_contains(actual, expected, path=""):
    """Assert that each key of the JSON value `expected` is in `actual` with the same value, at any depth."""
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in actual, f"{path}.{key} is missing"
            assert_contains(actual[key], value, f"{path}.{key}")
    elif isinstance(expected, list):
        assert len(actual) == len(expected), path
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item, path)
    else:
        assert actual == expected, path


def read_json_tag(path, name):
    with rasterio.open(path) as dataset:
        return json.loads(dataset.tags()[name])


def reject_fit(estimator, *_arguments, **_keywords):
    pytest.fail(f"export fitted {type(estimator).__name__} again, although candidates.json.gz contains its result")


def assert_same_predictions(model_path, expected_path, tmp_path):
    run_cli("predict", SAMPLES_PATH, model=model_path, out=tmp_path / "predicted.csv")
    actual_rows = read_rows(tmp_path / "predicted.csv")
    expected_rows = read_rows(expected_path)
    for name in ("prediction", "lower", "upper"):
        np.testing.assert_allclose(
            get_float_column(actual_rows, name), get_float_column(expected_rows, name), atol=1e-3
        )


@pytest.mark.parametrize("name", list_stored_files("format-*/*.onnx"))
def test_model_card_keeps_every_stored_value(name):
    path = RELEASED_DIRECTORY / name
    (stored_card,) = (entry.value for entry in onnx.load(path).metadata_props if entry.value.startswith("{"))
    assert_contains(Model.load(path).card.model_dump(mode="json", by_alias=True), json.loads(stored_card))


@pytest.mark.parametrize(
    "name",
    list_stored_files("format-*/adapted.tif", "format-*/studied.tif", "format-*/received/drone/**/*.tif"),
)
def test_map_summary_keeps_every_stored_value(name):
    path = RELEASED_DIRECTORY / name
    summary = MapFile.open(path).summary.model_dump(mode="json", by_alias=True)
    assert_contains(summary, read_json_tag(path, "SPADMAP_SUMMARY"))


@pytest.mark.parametrize("name", ["adapted", "studied"])
def test_model_gives_the_same_predictions_for_a_table(name, tmp_path):
    assert_same_predictions(FORMAT_2_DIRECTORY / f"{name}.onnx", FORMAT_2_DIRECTORY / f"{name}.csv", tmp_path)


@pytest.mark.parametrize(
    ("image_name", "model_name", "map_name"),
    [
        ("format-1/calibrated.tif", "format-1/adapted.onnx", "format-1/calibrated-map.tif"),
        ("format-2/calibrated.tif", "format-2/adapted.onnx", "format-2/calibrated-map.tif"),
        ("format-1/orchard.tif", "format-2/adapted.onnx", "format-2/adapted.tif"),
        ("format-1/orchard.tif", "format-2/studied.onnx", "format-2/studied.tif"),
    ],
)
def test_calibrated_image_gives_the_same_map(image_name, model_name, map_name, tmp_path):
    image_path = RELEASED_DIRECTORY / image_name
    summary = run_cli_json("map", image_path, model=RELEASED_DIRECTORY / model_name, out=tmp_path / "map.tif")
    expected_path = RELEASED_DIRECTORY / map_name
    expected_summary = read_json_tag(expected_path, "SPADMAP_SUMMARY")
    estimates, _, flags, _ = read_raster(tmp_path / "map.tif")
    expected_estimates, _, expected_flags, _ = read_raster(expected_path)
    np.testing.assert_array_equal(np.isfinite(estimates), np.isfinite(expected_estimates))
    # Pixels that are paler than every reading are flagged and get a rank, which neither release computed.
    is_unflagged = (flags == 0) & (expected_flags == 0)
    assert is_unflagged.sum() > MIN_UNFLAGGED_FRACTION * np.isfinite(expected_estimates).sum()
    ratios = estimates[is_unflagged] / expected_estimates[is_unflagged]
    # Commit 8b5c69f wrote rankings on another scale; see the changelog.
    is_rescaled = expected_summary["ranking"] and map_name.startswith("format-1")
    np.testing.assert_allclose(ratios, np.median(ratios) if is_rescaled else 1, rtol=1e-4)
    for key in ("source", "captured_at", "radiometry", "unit", "ranking", "pixels", "model_sha256"):
        assert summary[key] == expected_summary[key], key


@pytest.mark.parametrize("name", list_stored_files("format-*/calibrated.tif"))
def test_scene_tag_keeps_every_stored_value(name, tmp_path):
    run_cli("calibrate", RELEASED_DIRECTORY / name, out=tmp_path / "copy.tif")
    expected_tag = read_json_tag(RELEASED_DIRECTORY / name, "SPADMAP_SCENE")
    del expected_tag["origin"]["source"]  # a scene is named after the file that it is read from
    assert_contains(read_json_tag(tmp_path / "copy.tif", "SPADMAP_SCENE"), expected_tag)


def test_table_keeps_its_settings(tmp_path):
    run_cli("adapt", "mavic3m", SAMPLES_PATH, target="spad", out=tmp_path / "model.onnx")
    card = run_cli_json("inspect", tmp_path / "model.onnx")
    expected_card = run_cli_json("inspect", FORMAT_2_DIRECTORY / "adapted.onnx")
    for key in ("support", "pixel_size", "radiometry", "mask"):
        assert card[key] == expected_card[key], key


@pytest.mark.slow
@pytest.mark.parametrize("name", list_stored_files("format-2/study*/line-*.csv"))
def test_export_uses_the_stored_jobs(name, tmp_path, monkeypatch):
    expected_path = RELEASED_DIRECTORY / name
    study_directory = shutil.copytree(expected_path.parent, tmp_path / "study")
    for estimator_class in (train.SearchCV, train.CARS, train.FFS, train.SpearmanFilter):
        monkeypatch.setattr(estimator_class, "fit", reject_fit)
    line_number = expected_path.stem.removeprefix("line-")
    run_cli("export", SAMPLES_PATH, study_directory, line=line_number, out=tmp_path / "model.onnx")
    assert_same_predictions(tmp_path / "model.onnx", expected_path, tmp_path)
