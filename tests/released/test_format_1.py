"""Files of commit 8b5c69f must open intact in every later release. Never regenerate these simulated files."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from edge_runtime.mapping.map_file import MapFile
from tests.support.builders import get_float_column, read_raster, read_rows, write_rows
from tests.support.commands import run_cli, run_cli_json
from tests.support.processes import CLI_COMMAND, Listener, Process, make_subscriber_process, wait_until

FORMAT_1_DIRECTORY = Path(__file__).with_name("format-1")


@pytest.mark.parametrize("name", ["studied", "adapted"])
def test_model_reproduces_table_predictions(name, tmp_path):
    run_cli(
        "predict", FORMAT_1_DIRECTORY / "samples.csv", model=FORMAT_1_DIRECTORY / f"{name}.onnx", out=tmp_path / "p.csv"
    )
    actual_rows = read_rows(tmp_path / "p.csv")
    expected_rows = read_rows(FORMAT_1_DIRECTORY / f"{name}.csv")
    for column_name in ("prediction", "lower", "upper"):
        np.testing.assert_allclose(
            get_float_column(actual_rows, column_name), get_float_column(expected_rows, column_name), atol=1e-3
        )


@pytest.mark.parametrize("name", ["studied", "adapted"])
def test_model_reproduces_map_of_calibrated_image(name, tmp_path):
    summary = run_cli_json(
        "map", FORMAT_1_DIRECTORY / "orchard.tif", model=FORMAT_1_DIRECTORY / f"{name}.onnx", out=tmp_path / "map.tif"
    )
    np.testing.assert_allclose(
        read_raster(tmp_path / "map.tif"), read_raster(FORMAT_1_DIRECTORY / f"{name}.tif"), atol=1e-3
    )
    assert (summary["unit"], summary["captured_at"]) == ("SPAD", "2026-06-15T05:00:00Z")


def test_zone_statistics_match_stored_summary(tmp_path):
    map_file = MapFile.open(FORMAT_1_DIRECTORY / "adapted.tif")
    plots_path = write_rows(tmp_path / "plots.csv", ["id", "x", "y", "radius"], [["all", 500_003, 4_599_998, 10]])
    run_cli("zones", map_file.path, plots=plots_path, out=tmp_path / "zones.csv")
    (row,) = read_rows(tmp_path / "zones.csv")
    assert (int(row["pixels"]), row["unit"]) == (map_file.summary.pixels, "SPAD")
    assert float(row["mean"]) == pytest.approx(map_file.summary.mean, abs=0.01)


@pytest.mark.slow
def test_study_uses_stored_recipe_and_table_settings(tmp_path):
    results = run_cli_json(
        "study",
        FORMAT_1_DIRECTORY / "samples.csv",
        target="spad",
        recipe=FORMAT_1_DIRECTORY / "recipe.toml",
        out=tmp_path,
    )
    card = run_cli_json("inspect", tmp_path / "model.onnx")
    expected_card = run_cli_json("inspect", FORMAT_1_DIRECTORY / "studied.onnx")
    assert (results["recipe"], len(results["held_out"])) == ("mine", 30)
    assert results["estimate"]["r2"] > 0.7
    for key in ("support", "pixel_size", "radiometry", "mask"):
        assert card[key] == expected_card[key]


@pytest.mark.slow
def test_service_delivers_map_from_stored_outbox(tmp_path, mosquitto):
    device_directory = shutil.copytree(FORMAT_1_DIRECTORY, tmp_path / "device")
    url = mosquitto().url
    (tmp_path / "card").mkdir()
    profile = (device_directory / "profile.toml").read_text().replace("mqtt://127.0.0.1:1", url)
    (device_directory / "profile.toml").write_text(profile.replace("/media/card", str(tmp_path / "card")))
    (stored_path,) = (FORMAT_1_DIRECTORY / "state/maps").glob("*.tif")
    with (
        Listener(url) as listener,
        make_subscriber_process(tmp_path, url, name="office"),
        Process([*CLI_COMMAND, "run", device_directory / "profile.toml"], tmp_path / "service.log"),
    ):
        wait_until((tmp_path / "received/drone-1" / stored_path.name).exists)
        assert listener.wait_for_status(lambda status: status["undelivered"] == 0)["held"] == [[1, 1]]
    np.testing.assert_allclose(
        read_raster(tmp_path / "received/drone-1" / stored_path.name), read_raster(stored_path), atol=0.051
    )
