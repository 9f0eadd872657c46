"""The calibration state of an ODM mosaic, from its project's log.json and images.json."""

import json

import pytest
import rasterio

from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from tests.support.builders import write_raster
from tests.support.commands import run_cli, run_cli_expecting_error

BAND_NAMES = ["Blue", "Green", "Red", "RedEdge", "NIR"]
NO_SENSOR = {
    "camera_make": "MicaSense",
    "band_name": "NIR",
    "bits_per_sample": 16,
    "horizontal_irradiance": None,
    "spectral_irradiance": None,
    "sun_sensor": None,
}
DLS_1 = NO_SENSOR | {"spectral_irradiance": 0.9}
DLS_2 = DLS_1 | {"horizontal_irradiance": 85.0}
DJI = DLS_1 | {"camera_make": "DJI"}


@pytest.fixture
def values(orchard):
    values = orchard.scene.values[:, :64, :64]
    return values[[1, 0, 1, 2, 3]]


def write_project(directory, values, option, photos):
    (directory / "odm_orthophoto").mkdir()
    if option:
        log = {"odmVersion": "3.5.6", "options": {"radiometric_calibration": option, "dsm": False}}
        (directory / "log.json").write_text(json.dumps(log))
    if photos:
        (directory / "images.json").write_text(json.dumps(photos))
    return write_raster(directory / "odm_orthophoto" / "odm_orthophoto.tif", values, BAND_NAMES)


def read_metadata(path, **options):
    (scene,) = open_scenes([path], InputOptions(**options))
    return scene.metadata


@pytest.mark.parametrize(
    ("option", "photos"),
    [
        ("camera", [DLS_2, NO_SENSOR | {"band_name": "LWIR"}]),
        ("camera", [DJI, NO_SENSOR | {"band_name": "RGB"}]),
        ("camera+sun", [DLS_1]),
        ("camera+sun", None),
        (None, [DLS_2]),
    ],
)
def test_mosaic_divided_by_irradiance_is_sensor_reflectance(tmp_path, values, option, photos):
    write_project(tmp_path, values, option, photos)
    metadata = read_metadata(tmp_path)
    assert metadata.radiometry == "sensor-only"
    assert metadata.cautions == ()


@pytest.mark.parametrize("options", [{}, {"light": "sensor"}, {"light": "panel"}])
@pytest.mark.parametrize(("option", "photo"), [("camera", DLS_1), ("camera+sun", NO_SENSOR), (None, NO_SENSOR)])
def test_radiance_is_refused(tmp_path, values, option, photo, options):
    path = write_project(tmp_path, values, option, [photo] * 3)
    message = run_cli_expecting_error("map", path, out=tmp_path / "map.tif", **options)
    assert "it holds radiance" in message
    assert "3 of the 3 frames" in message


@pytest.mark.parametrize(
    ("option", "photos", "expected"),
    [
        ("camera", None, "no images.json"),
        ("camera", [DLS_2, DLS_1], "1 of the 2 frames"),
        (None, [DLS_1], "no log.json"),
        ("none", [DLS_2], "raw counts"),
    ],
)
def test_ambiguous_mosaic_requires_light_option(tmp_path, values, option, photos, expected):
    path = write_project(tmp_path, values, option, photos)
    message = run_cli_expecting_error("calibrate", path, out=tmp_path / "reflectance.tif")
    assert expected in message
    assert "--light" in message
    assert read_metadata(path, light="sensor").radiometry == "sensor-only"


def test_mosaic_calibrated_by_another_program_is_accepted(tmp_path, values):
    path = write_project(tmp_path, values, "camera", [DLS_1])
    assert read_metadata(path.rename(path.with_stem("by_panel")), light="panel").radiometry == "reflectance"


def test_frames_calibrated_before_stitching_are_not_counts(tmp_path, values):
    path = write_project(tmp_path, values, "none", [NO_SENSOR | {"bits_per_sample": 32}])
    assert read_metadata(path).radiometry == "unstated"


@pytest.mark.parametrize("text", ["", '{"options": {"radiometric_cal', "[1]"])
def test_damaged_project_files_are_ignored(tmp_path, values, text):
    path = write_project(tmp_path, values, None, None)
    for name in ("log.json", "images.json"):
        (tmp_path / name).write_text(text)
    assert read_metadata(path).radiometry == "unstated"


@pytest.mark.parametrize("software", ["ODM 3.5.6", "ODX 3.7.0"])
@pytest.mark.parametrize(
    ("first_band", "camera", "expected"),
    [(1, None, "sensor-only"), (1, "mavic3m", "sensor-only"), (0, "p4m", "sensor-only"), (0, "rededge", "unstated")],
)
def test_software_tag_identifies_mosaic_without_project(tmp_path, values, software, first_band, camera, expected):
    path = write_raster(tmp_path / "download.tif", values[first_band:], BAND_NAMES[first_band:])
    with rasterio.open(path, "r+") as dataset:
        dataset.update_tags(TIFFTAG_SOFTWARE=software)
    metadata = read_metadata(path, camera=camera)
    assert metadata.radiometry == expected
    assert any(caution.code == "possible-radiance" for caution in metadata.cautions) == (expected == "unstated")


def test_light_option_clears_the_stored_caution(tmp_path, values):
    run_cli("calibrate", write_project(tmp_path, values, None, None), out=tmp_path / "saved.tif")
    assert read_metadata(tmp_path / "saved.tif").cautions
    assert not read_metadata(tmp_path / "saved.tif", light="sensor").cautions
