"""The names, keywords and result attributes that docs/python.md shows, or showed in a release."""

import inspect
from pathlib import Path

import numpy as np
import pytest
import rasterio
from sklearn.linear_model import Ridge
from sklearn.svm import SVR

import spadmap
from spadmap import train
from tests.released.serialised_names import write_inputs

FORMAT_2_DIRECTORY = Path(__file__).with_name("format-2")
IMAGE_PATH = FORMAT_2_DIRECTORY.with_name("format-1") / "orchard.tif"
MODEL_PATH = FORMAT_2_DIRECTORY / "adapted.onnx"
MAP_KEYWORDS = {"mask": "auto", "shade": "auto", "weeds": "keep", "cloud_shadow": "keep", "support": "0.5m"}
SELECTOR_NAMES = ["CARS", "IRIV", "SPA", "FFS", "AFFS", "RFE", "BestSubset", "SpearmanFilter"]


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """A directory with a simulated orchard, its readings and its map."""
    directory = tmp_path_factory.mktemp("inputs")
    write_inputs(directory)
    spadmap.map_images(directory / "orchard.tif", directory / "map.tif", MODEL_PATH)
    return directory


def assert_has_attributes(result, *names):
    assert [name for name in names if not hasattr(result, name)] == []


@pytest.mark.parametrize(
    ("function", "expected_names"),
    [
        (spadmap.map_images, ["inputs", "out", "model", "options"]),
        (spadmap.map_array, ["reflectance", "bands", "model"]),
        (spadmap.summarise_zones, ["rows", "by"]),
        (spadmap.find_trees, ["inputs", "out"]),
        (spadmap.find_rows, ["inputs", "out"]),
        (spadmap.write_blocks, ["inputs", "out"]),
        (spadmap.grid_plots, ["inputs", "out", "rows", "columns"]),
        (spadmap.map_change, ["maps", "out"]),
        (spadmap.write_report, ["maps", "out"]),
        (spadmap.MapFile.open, ["path"]),
    ],
)
def test_leading_parameters_have_the_documented_names(function, expected_names):
    assert list(inspect.signature(function).parameters)[: len(expected_names)] == expected_names


def test_map_images_takes_the_documented_keywords(tmp_path):
    options = spadmap.InputOptions(bands=None, camera="mavic3m", panel_reflectance=None, threads=1)
    keywords = {"boundary": None, "gsd": None, "engine": "auto", "provider": ["CPUExecutionProvider"]}
    (result,) = spadmap.map_images(
        IMAGE_PATH, tmp_path / "map.tif", MODEL_PATH, options, overwrite=True, **keywords, **MAP_KEYWORDS
    )
    assert isinstance(result, spadmap.MapFile)
    assert result.path == tmp_path / "map.tif"
    assert len(result.read()) == 4
    assert_has_attributes(result.summary, "verdict", "mean", "unit", "ranking")


def test_map_array_takes_the_documented_keywords():
    with rasterio.open(IMAGE_PATH) as dataset:
        reflectance = dataset.read(masked=True)
    model = spadmap.Model.load(MODEL_PATH)
    keywords = {"camera": None, "pixel_size": 0.06, "leaves": False, "threads": 1}
    planes, summary = spadmap.map_array(reflectance, [560, 650, 730, 860], model, **keywords, **MAP_KEYWORDS)
    assert planes.shape == (4, *reflectance.shape[1:])
    assert isinstance(summary, spadmap.Summary)
    assert_has_attributes(model, "card", "predict")


def test_zone_table_takes_the_documented_keywords(inputs):
    keywords = {"below": 30, "reference": None, "radius": None, "crs": None, "layer": None, "buffer": 0.1}
    rows = spadmap.zone_table(inputs / "map.tif", inputs / "readings.csv", id_field="tree", **keywords)
    assert isinstance(rows[0], spadmap.ZoneRow)
    assert_has_attributes(rows[0], "id", "mean", "below_low", "below_high")


def test_plan_sampling_returns_places(inputs, tmp_path):
    plan = spadmap.plan_sampling(
        inputs / "map.tif", tmp_path / "plan.csv", count=3, image=inputs / "orchard.tif", plots=None
    )
    assert len(plan.places) == 3


def test_plot_finders_return_outlines_and_columns(inputs, tmp_path):
    trees = spadmap.find_trees(inputs / "map.tif", tmp_path / "trees.geojson")
    plots = spadmap.grid_plots(inputs / "orchard.tif", tmp_path / "grid.geojson", 2, 2, corners=inputs / "corners.csv")
    assert_has_attributes(trees, "outlines", "columns")
    assert len(plots.outlines) == 4


def test_map_change_returns_the_documented_arrays(tmp_path):
    maps = [FORMAT_2_DIRECTORY / "adapted.tif", FORMAT_2_DIRECTORY / "studied.tif"]
    change = spadmap.map_change(maps, tmp_path / "change.tif", plots=None, cell=1)
    assert_has_attributes(change, "difference", "uncertainty", "marked", "lost")


def test_prescribe_returns_the_documented_attributes(inputs, tmp_path):
    keywords = {"cell": 2, "rates": [120, 80, 40], "fallback": 80, "unit": "kg/ha", "format": "shapefile"}
    prescription = spadmap.prescribe(inputs / "map.tif", tmp_path / "rx", **keywords)
    assert_has_attributes(prescription, "blocks", "classes", "total", "notes")
    assert_has_attributes(prescription.blocks[0], "grid", "rates", "is_fallback")


def test_write_report_takes_the_documented_keywords(inputs, tmp_path):
    plots = spadmap.ZoneOptions(plots=inputs / "readings.csv", id="tree", buffer=0.1)
    spadmap.write_report([inputs / "map.tif"], tmp_path / "report.html", plots=plots, title="North orchard")
    assert "North orchard" in (tmp_path / "report.html").read_text("utf-8")


def test_bad_input_raises_spadmap_error(tmp_path):
    with pytest.raises(spadmap.SpadmapError):
        spadmap.MapFile.open(tmp_path / "absent.tif")


@pytest.fixture(scope="module")
def samples():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(30, 5))
    return {"X": features, "y": features[:, 1] + rng.normal(0, 0.1, 30), "groups": np.arange(30) // 2}


@pytest.mark.slow
@pytest.mark.parametrize("name", SELECTOR_NAMES)
def test_selector_has_the_documented_attributes(name, samples):
    arguments = [Ridge()] if name == "AFFS" else []
    selector = getattr(train, name)(*arguments).fit(**samples)
    assert selector.support_[1]
    assert_has_attributes(selector, "path_")


def test_search_has_the_documented_attributes(samples):
    space = {"C": train.Real(0.1, 100, log=True), "degree": train.Integer(1, 3)}
    search = train.SearchCV(SVR(), space, method="cde-eho", evaluations=10).fit(**samples)
    assert_has_attributes(search, "best_params_", "best_mse_", "best_estimator_", "convergence_")
