"""The Python API and the commands give the same numbers on the real captures, cubes and tables."""

import numpy as np
import pandas as pd
import pytest
import rioxarray

import spadmap
from spadmap import train
from tests.support.builders import read_raster
from tests.support.commands import SHARED_DATA_DIRECTORY, requires_shared_data, run_cli, run_cli_json
from tests.support.real_tables import STARTERS, TABLES, get_table_path

pytestmark = [pytest.mark.slow, requires_shared_data]
ROW_COUNT = 60  # about this many rows of a real table are used, which keeps its study short
ORCHARD_PANEL = "blue=0.67,green=0.69,red=0.68,nir=0.61,rededge=0.67"


@pytest.mark.parametrize(
    ("name", "options"),
    [("drone/rededge3-orchard", {"panel_reflectance": ORCHARD_PANEL}), ("lab/cube-sorghum-leaf", {})],
)
def test_scene_and_its_xarray_equal_the_commands(name, options, tmp_path):
    path = SHARED_DATA_DIRECTORY / name
    run_cli("map", path, out=tmp_path / "map.tif", **options)
    expected = spadmap.MapFile.open(tmp_path / "map.tif")
    scene = spadmap.open_scene(path, spadmap.InputOptions(**options))
    array = scene.to_xarray()
    (reflectance_path,) = spadmap.calibrate(scene, tmp_path / "reflectance.tif")
    np.testing.assert_array_equal(array, read_raster(reflectance_path))
    assert array.rio.crs == rioxarray.open_rasterio(reflectance_path).rio.crs
    for inputs in (scene, array):
        (actual,) = spadmap.map_images(inputs)
        np.testing.assert_array_equal(actual.read(), expected.read())
        # The id hashes the estimates window by window, and a capture and an array are split into different windows.
        assert actual.summary.model_dump(exclude={"id"}) == expected.summary.model_dump(exclude={"id"})


def test_extraction_from_a_capture_equals_the_command(tmp_path):
    path = SHARED_DATA_DIRECTORY / "drone/rededge3-orchard"
    readings = pd.DataFrame({"left": range(100, 1000, 100), "top": 300, "right": range(200, 1100, 100), "bottom": 500})
    readings.to_csv(tmp_path / "readings.csv", index=False)
    run_cli("extract", path, panel_reflectance=ORCHARD_PANEL, samples=tmp_path / "readings.csv", out=tmp_path / "a.csv")
    scene = spadmap.open_scene(path, spadmap.InputOptions(panel_reflectance=ORCHARD_PANEL))
    train.extract_samples(scene, readings).save(tmp_path / "b.csv")
    for suffix in (".csv", ".settings.json"):
        assert (tmp_path / f"b{suffix}").read_bytes() == (tmp_path / f"a{suffix}").read_bytes()


@pytest.mark.parametrize("name", ["korea", "grass"])
def test_data_frame_of_a_real_table_equals_the_commands(name, tmp_path):
    path = tmp_path / "table.csv"
    header, *lines = get_table_path(name).read_text("utf-8").splitlines()
    path.write_text("\n".join([header, *lines[:: max(len(lines) // ROW_COUNT, 1)]]), "utf-8")
    starter = STARTERS[name]
    _, target, _ = TABLES[name]
    frame = pd.read_csv(path)
    adaptation = train.adapt_model(starter, frame, target=target)
    expected = run_cli_json("adapt", starter, path, target=target, out=tmp_path / "model.onnx")
    assert adaptation.estimate.model_dump() == expected["estimate"]

    run_cli("predict", path, model=tmp_path / "model.onnx", out=tmp_path / "predicted.csv")
    expected_values = pd.read_csv(tmp_path / "predicted.csv")["prediction"].to_numpy(np.float32)
    np.testing.assert_array_equal(train.predict_table(frame, adaptation.model).values, expected_values)

    options = {"target": target, "recipe": "index", "budget": "quick"}
    expected = run_cli_json("study", path, out=tmp_path / "study", **options)
    actual = train.run_study(frame, **options).summary.model_dump(mode="json")
    for key in ("estimate", "leaderboard", "held_out"):
        assert actual[key] == expected[key], key
