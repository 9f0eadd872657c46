"""Real captures, compared with the vendors' reference values and with known features of the scenes."""

import json
from dataclasses import replace

import numpy as np
import pytest
import rasterio
from scipy.ndimage import shift
from skimage.registration import phase_cross_correlation

from edge_runtime.core.scene import Grid
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from tests.support.builders import read_raster, read_scene
from tests.support.cameras import CaptureSpec, compute_true_reflectance, make_panel_capture_spec, write_dji_capture
from tests.support.commands import (
    SHARED_DATA_DIRECTORY,
    requires_shared_data,
    run_cli,
    run_cli_expecting_error,
    run_cli_json,
)
from tests.support.offsets import measure_median_offset

pytestmark = [pytest.mark.slow, requires_shared_data]

DRONE_DIRECTORY = SHARED_DATA_DIRECTORY / "drone"
BANDS = ["Blue", "Green", "Red", "Red edge", "NIR"]
ORCHARD_PANEL = "blue=0.67,green=0.69,red=0.68,nir=0.61,rededge=0.67"
FLIGHT_CAPTURES = {  # the largest band offset in pixels, by file pattern
    "rededge3-orchard/IMG_0001_*": 0.5,
    "rededge-p-maize/IMG_0010_*": 0.5,
    **{f"rededge3-vineyard/IMG_{number:04}_*": 0.5 for number in range(8, 12)},
    "p4m-banana/DJI_028*": 1.0,
}
PANEL_CAPTURES = ["rededge3-orchard/IMG_0000_*", "rededge-p-maize/IMG_0005_*", "rededge3-vineyard/IMG_0000_*"]


def assert_matches_vendor(pattern, key, tolerance, output_path, **options):
    directory, capture = pattern.removesuffix("_*").split("/")
    reference = json.loads((DRONE_DIRECTORY / directory / "reference.json").read_text())
    run_cli("calibrate", DRONE_DIRECTORY / pattern, no_warp=True, out=output_path, **options)
    for values, band in zip(read_raster(output_path), BANDS, strict=True):
        expected = reference["captures"][capture][band][key]["pixels"]
        actual = [values[y, x] for x, y in reference["pixels_xy"].values()]
        np.testing.assert_allclose(actual, [expected[name] for name in reference["pixels_xy"]], rtol=tolerance)


@pytest.mark.parametrize("pattern", [*list(FLIGHT_CAPTURES)[:-1], *PANEL_CAPTURES])
def test_light_sensor_reflectance_matches_vendor(pattern, tmp_path):
    assert_matches_vendor(pattern, "dls_reflectance", 0.005, tmp_path / "r.tif", light="sensor")


@pytest.mark.parametrize(
    ("pattern", "options"),
    [
        (
            "rededge3-orchard/IMG_0001_*",
            {"panel": DRONE_DIRECTORY / PANEL_CAPTURES[0], "panel_reflectance": ORCHARD_PANEL},
        ),
        ("rededge-p-maize/IMG_0010_*", {"panel": DRONE_DIRECTORY / PANEL_CAPTURES[1]}),
    ],
)
def test_panel_reflectance_matches_vendor(pattern, options, tmp_path):
    assert_matches_vendor(pattern, "panel_reflectance", 0.02, tmp_path / "r.tif", light="panel", **options)


def test_vineyard_panel_matches_vendor_radiance(tmp_path):
    reference = json.loads((DRONE_DIRECTORY / "rededge3-vineyard/reference.json").read_text())
    options = {"panel": DRONE_DIRECTORY / PANEL_CAPTURES[2], "panel_reflectance": 0.6, "no_warp": True}
    run_cli("calibrate", DRONE_DIRECTORY / "rededge3-vineyard/IMG_0009_*", out=tmp_path / "r.tif", **options)
    radiance = [reference["captures"]["IMG_0009"][band]["radiance"]["pixels"]["centre"] for band in BANDS]
    expected = 0.6 * np.divide(radiance, [reference["panel"][band]["mean_radiance"] for band in BANDS])
    np.testing.assert_allclose(read_raster(tmp_path / "r.tif")[:, 480, 640], expected, rtol=0.02)


def test_p4m_reflectance_is_pi_times_dji_formula(tmp_path):
    computed = json.loads((DRONE_DIRECTORY / "p4m-banana/computed.json").read_text())["captures"]["DJI_0281-0285"]
    run_cli("calibrate", DRONE_DIRECTORY / "p4m-banana", no_warp=True, out=tmp_path / "r.tif")
    for values, expected in zip(read_raster(tmp_path / "r.tif") / np.pi, computed.values(), strict=True):
        np.testing.assert_allclose(
            [values[650, 800], values[100, 100]], [expected["at_x800_y650"], expected["at_x100_y100"]], rtol=1e-4
        )
        assert np.nanmean(values) == pytest.approx(expected["relative_reflectance_mean"], rel=0.01)


@pytest.mark.parametrize("angles", [{"yaw": -2.1, "pitch": -89.9}, {"yaw": 177.9, "pitch": -89.9, "roll": 180}])
def test_mavic_3m_with_real_tags_recovers_reflectance(tmp_path, angles):
    tag_dumps = json.loads((DRONE_DIRECTORY / "m3m-tags/m3m_capture_tags.json").read_text())
    tags_by_band = {tags["XMP-drone-dji:BandName"]: tags for tags in tag_dumps}

    def get_band_tags(band):
        tags = tags_by_band[["Green", "Red", "RedEdge", "NIR"][band]]
        return {
            key.split(":")[1]: value
            for key, value in tags.items()
            if key.startswith("XMP-drone-dji") and "<" not in str(value)
        }

    write_dji_capture(tmp_path, replace(make_panel_capture_spec(reflectance=0.25), sun=0.25), get_band_tags)
    write_dji_capture(tmp_path, CaptureSpec(height=53.6, sun=0.25, **angles), get_band_tags)
    (scene,) = open_scenes([tmp_path], InputOptions(panel_reflectance="0.25"))
    errors = np.abs(read_scene(scene) / compute_true_reflectance(scene.grid, [560, 650, 730, 860]) - 1)
    assert np.isfinite(errors).mean() > 0.85
    assert np.nanpercentile(errors, 90, axis=(1, 2)).max() < 0.03


@pytest.mark.parametrize(("pattern", "max_offset"), FLIGHT_CAPTURES.items())
def test_bands_are_aligned(pattern, max_offset):
    values = read_scene(open_scenes([DRONE_DIRECTORY / pattern], InputOptions())[0])
    assert max(measure_median_offset(values[1], band) for band in values) <= max_offset


def test_median_offset_recovers_known_shift():
    values = np.nan_to_num(
        read_scene(open_scenes([DRONE_DIRECTORY / "rededge3-orchard/IMG_0001_*"], InputOptions())[0])
    )
    for band in values:
        assert measure_median_offset(values[1], np.abs(shift(band, (0.3, -0.4)))) == pytest.approx(0.5, abs=0.1)


@pytest.fixture(scope="module")
def wheat_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("korea")
    run_cli(
        "study",
        SHARED_DATA_DIRECTORY / "tables/korea-wheat-uav-spad/tidy.csv",
        target="spad",
        group="plot",
        out=directory,
    )
    return directory / "model.onnx"


@pytest.mark.parametrize("pattern", FLIGHT_CAPTURES)
def test_flight_capture_maps_as_ranking(pattern, wheat_model, tmp_path):
    summary = run_cli_json("map", DRONE_DIRECTORY / pattern, model=wheat_model, out=tmp_path / "m.tif")
    assert summary["target"] == "relative chlorophyll"
    assert summary["calibration"] == "light sensor"
    assert 0.3 < summary["cover"] < 0.98


@pytest.mark.parametrize("pattern", PANEL_CAPTURES)
def test_panel_capture_is_not_mapped(pattern, wheat_model, tmp_path):
    assert "never mapped" in run_cli_expecting_error(
        "map", DRONE_DIRECTORY / pattern, model=wheat_model, out=tmp_path / "m.tif"
    )


def test_orchard_mask_keeps_plants_and_excludes_road(wheat_model, tmp_path):
    run_cli("map", DRONE_DIRECTORY / "rededge3-orchard/IMG_0001_*", model=wheat_model, out=tmp_path / "m.tif")
    is_plant = np.isfinite(read_raster(tmp_path / "m.tif")[0])
    assert is_plant[250:900, 600:670].mean() < 0.01
    assert 0.5 < is_plant[50:850, 50:500].mean() < 0.8
    assert 0.1 < is_plant[50:900, 780:1250].mean() < 0.3


def test_vineyard_mosaic_has_correct_orientation(tmp_path):
    run_cli("calibrate", DRONE_DIRECTORY / "rededge3-vineyard", out=tmp_path / "r.tif")
    with rasterio.open(tmp_path / "r.tif") as dataset:
        green = dataset.read(2)
        red = dataset.read(3)
        assert Grid.from_georeference(dataset.shape, dataset.crs, dataset.transform).transform.b == 0
    # The drone flew south from the road, which like the rows follows the survey grid: east to west, and north to south.
    rows, columns = np.nonzero(red[:, 700:1400] > np.nanpercentile(red, 92))
    assert np.median(rows) < 0.3 * len(red)
    patch = np.nan_to_num(green[900:1500, 600:1100])
    column_shift = phase_cross_correlation(patch[:-40], patch[40:], upsample_factor=10, normalization=None)[0][1]
    assert abs(np.degrees(np.arctan2(column_shift, 40))) < 6
    assert len(columns) > 0


@pytest.mark.parametrize("options", [{}, {"panel_reflectance": "0.52"}])
def test_sunlit_panel_on_white_ground_overrides_shaded_sensor(options):
    (scene,) = open_scenes([DRONE_DIRECTORY / "rededge-estuary"], InputOptions(**options))
    np.testing.assert_allclose(
        np.nanmedian(read_scene(scene), axis=(1, 2)), [0.017, 0.028, 0.033, 0.029, 0.013], atol=7e-4
    )
    assert "the light sensor was shaded" in str(scene.metadata.cautions[0])


def test_dual_bands_are_aligned():
    (scene,) = open_scenes([DRONE_DIRECTORY / "rededge-mx-dual/IMG_0431_*"], InputOptions())
    values = read_scene(scene)
    assert len(values) == 10
    assert max(measure_median_offset(values[3], band) for band in values) < 0.5


def test_dual_panel_reads_its_tagged_reflectance():
    (panel_scene,) = open_scenes(
        [DRONE_DIRECTORY / "rededge-mx-dual/IMG_0000_*"], InputOptions(no_warp=True), allow_panel_only=True
    )
    for band, frame in zip(read_scene(panel_scene), panel_scene.capture.frames, strict=True):
        x, y = frame.panel.corners.mean(axis=0).astype(int)
        assert band[y - 10 : y + 10, x - 10 : x + 10].mean() == pytest.approx(frame.panel.reflectance, rel=0.01)


def test_sequoia_signal_matches_reference():
    reference = json.loads((DRONE_DIRECTORY / "sequoia-capture/reference.json").read_text())
    (scene,) = open_scenes([DRONE_DIRECTORY / "sequoia-capture"], InputOptions(no_warp=True))
    for values, name in zip(read_scene(scene), BANDS[1:], strict=True):
        expected = reference["captures"]["IMG_180413_080658_0000"][name]
        signal = values * expected["sunshine"]["third_party_value"] / np.pi
        actual = {pixel_name: signal[y, x] for pixel_name, (x, y) in reference["pixels_xy"].items()}
        assert actual == pytest.approx(expected["signal_offset_first"]["pixels"], rel=1e-4)
