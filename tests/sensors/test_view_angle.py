"""The view-angle correction of raw captures, on simulated and real flights."""

from dataclasses import replace

import numpy as np
import pytest

from edge_runtime.core.windows import make_tiles
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from tests.support import light
from tests.support.builders import get_float_column, read_raster, read_rows, read_scene
from tests.support.cameras import (
    CaptureSpec,
    compute_ground_reflectance,
    compute_local_coordinates,
    compute_true_reflectance,
    make_flight_line,
    write_dji_capture,
)
from tests.support.commands import requires_shared_data, run_cli, run_cli_json

pytestmark = pytest.mark.slow

PANEL_OPTIONS = {"panel_reflectance": 0.5, "height": 40}
AFTERNOON_HOURS = 3  # hours
# The diffuse fraction of the irradiance.
CLEAR = 0.15
OVERCAST = 1


@pytest.fixture(scope="module")
def flights(tmp_path_factory):
    directories = {diffuse: tmp_path_factory.mktemp("flight") for diffuse in (CLEAR, OVERCAST)}
    for diffuse, directory in directories.items():
        light.write_simulated_flight(directory, AFTERNOON_HOURS, diffuse)
    return directories


def open_scene(inputs, **options):
    return open_scenes(inputs, InputOptions(**PANEL_OPTIONS, **options))[0]


def open_single_capture(directory, **options):
    return open_scene([directory / "IMG_0000_*", directory / "IMG_0002_*"], **options)


def compute_residual_sd(scene):
    """Return the SD over cells of the estimates' residuals from a linear fit to the true chlorophyll."""
    from trainer.simulation.row_crop import compute_true_chlorophyll

    estimates = light.compute_estimates(scene)
    truth = np.where(np.isfinite(estimates), compute_true_chlorophyll(*compute_local_coordinates(scene.grid)), np.nan)
    true_means = light.compute_cell_means(truth, scene.grid)
    estimated_means = light.compute_cell_means(estimates, scene.grid)
    true_means = true_means[np.isfinite(true_means)]
    estimated_means = estimated_means[np.isfinite(estimated_means)]
    return np.std(estimated_means - np.polyval(np.polyfit(true_means, estimated_means, 1), true_means))


@pytest.mark.parametrize(("diffuse", "max_error_ratio"), [(CLEAR, 0.5), (OVERCAST, 1)])
def test_correction_halves_plot_error_in_sun_and_is_neutral_under_cloud(flights, diffuse, max_error_ratio, tmp_path):
    before, uncorrected = light.measure_plot_rmse(flights[diffuse], tmp_path / "before", "rededge", corrected=False)
    after, summary = light.measure_plot_rmse(flights[diffuse], tmp_path / "after", "rededge")
    assert after <= max_error_ratio * before
    assert summary["view_angle"].startswith("fitted on")
    assert summary["repeat_sd"] <= max_error_ratio * summary["repeat_sd_uncorrected"]
    assert summary["shade_corrected"] == (diffuse == CLEAR)
    readings = tmp_path / "after/readings.csv"
    run_cli(
        "extract",
        flights[diffuse],
        samples=readings,
        radius=1.5,
        no_textures=True,
        out=tmp_path / "t.csv",
        **PANEL_OPTIONS,
    )
    run_cli("adapt", "rededge", tmp_path / "t.csv", target="spad", out=tmp_path / "m.onnx")
    run_cli("predict", tmp_path / "t.csv", model=tmp_path / "m.onnx", out=tmp_path / "rows.csv")
    # A narrow support, so that ground outside a circle does not enter its mean.
    run_cli(
        "map", flights[diffuse], model=tmp_path / "m.onnx", support="0.5m", out=tmp_path / "map.tif", **PANEL_OPTIONS
    )
    run_cli("zones", tmp_path / "map.tif", plots=readings, radius=1.5, out=tmp_path / "zones.csv")
    zones = read_rows(tmp_path / "zones.csv")
    rows = read_rows(tmp_path / "rows.csv")
    np.testing.assert_allclose(get_float_column(zones, "mean"), get_float_column(rows, "prediction"), atol=0.1)
    assert uncorrected["view_angle"] == "not corrected, as asked"
    assert uncorrected["shade_corrected"] is False


def test_single_sunlit_capture_is_corrected_by_prior(flights):
    scene = open_single_capture(flights[CLEAR])
    assert "prior" in scene.metadata.view_angle
    assert compute_residual_sd(scene) < 0.6 * compute_residual_sd(
        open_single_capture(flights[CLEAR], view_angle="none")
    )


def test_single_overcast_capture_is_unchanged(flights):
    uncorrected = open_single_capture(flights[OVERCAST], view_angle="none")
    np.testing.assert_array_equal(read_scene(open_single_capture(flights[OVERCAST])), read_scene(uncorrected))


@pytest.mark.parametrize("bearing", range(0, 360, 90))
@pytest.mark.parametrize("band_gains", [[1.39, 1.13, 1.15, 1], [0.85, 0.7, 1.1, 1.3]], ids=["paler", "denser"])
def test_real_trend_in_single_capture_is_preserved(bearing, band_gains, tmp_path):
    def surface(wavelength, east, north):
        distance = (np.sin(np.radians(bearing)) * east + np.cos(np.radians(bearing)) * north) / 20
        return (
            compute_ground_reflectance(wavelength, east, north, 1)
            * band_gains[[560, 650, 730, 860].index(wavelength)] ** distance
        )

    write_dji_capture(tmp_path, CaptureSpec(seconds=3600 * AFTERNOON_HOURS, surface=surface))
    corrected, uncorrected = (open_scenes([tmp_path], InputOptions(view_angle=mode))[0] for mode in ("auto", "none"))
    np.testing.assert_allclose(read_scene(corrected), read_scene(uncorrected), rtol=0.02)


def test_overlaps_correct_captures_without_utc_time(tmp_path):
    def write_capture_without_utc(directory, spec):
        write_dji_capture(directory, spec, UTCAtExposure="")

    light.write_simulated_flight(tmp_path, AFTERNOON_HOURS, CLEAR, write_capture=write_capture_without_utc)
    scene = open_scene([tmp_path])
    assert scene.metadata.view_angle.startswith("fitted on")
    assert compute_residual_sd(scene) < 0.5 * compute_residual_sd(open_scene([tmp_path], view_angle="none"))


def test_windowed_corrected_mosaic_equals_whole(flights):
    scene = open_scene([flights[CLEAR]])
    expected = read_scene(scene)
    for window in make_tiles(scene.grid.shape, (173, 211)):
        np.testing.assert_array_equal(scene.read_window(window, [4, 1]), expected[[4, 1], *window.slices])


def test_calibrated_file_and_flight_give_same_map(flights, tmp_path):
    run_cli("calibrate", flights[CLEAR], out=tmp_path / "r.tif", **PANEL_OPTIONS)
    summary = run_cli_json("map", tmp_path / "r.tif", out=tmp_path / "a.tif")
    assert (
        summary["view_angle"]
        == run_cli_json("map", flights[CLEAR], out=tmp_path / "b.tif", **PANEL_OPTIONS)["view_angle"]
    )
    np.testing.assert_allclose(read_raster(tmp_path / "a.tif"), read_raster(tmp_path / "b.tif"), atol=1e-3)


def write_uneven_flight(directory, surface):
    """Write a flight in which every second frame has a red-edge gain of 5 % that the light sensor does not record."""
    for spec in make_flight_line(4):

        def compute_biased_reflectance(wavelength, east, north, gain=1 + 0.05 * (spec.number % 2)):
            return surface(wavelength, east, north) * (gain if wavelength == 730 else 1)

        write_dji_capture(directory, replace(spec, surface=compute_biased_reflectance))
    return directory


def test_frame_gain_differences_leave_no_seam(tmp_path):
    def measure_max_seam(mode):
        scene = open_scenes([tmp_path], InputOptions(view_angle=mode))[0]
        values = read_scene(scene)
        truth = compute_true_reflectance(scene.grid, [730, 860])
        errors = np.log(values[2] / values[3] * truth[1] / truth[0])[50:-50, 100:-100]
        profile = np.nanmedian(errors, axis=1)
        return np.abs(profile[10:] - profile[:-10]).max()

    write_uneven_flight(tmp_path, compute_ground_reflectance)
    assert measure_max_seam("none") > 0.04
    assert measure_max_seam("auto") < 0.012


def test_low_repeatability_gives_unclear_pattern_note(flights, tmp_path):
    def compute_uniform_reflectance(wavelength, east, north):
        return compute_ground_reflectance(860, east, north, 1) * {560: 0.2, 650: 0.08, 730: 0.6, 860: 1}[wavelength]

    unclear = run_cli_json(
        "map", write_uneven_flight(tmp_path / "flight", compute_uniform_reflectance), out=tmp_path / "a.tif"
    )
    clear = run_cli_json("map", flights[CLEAR], out=tmp_path / "b.tif", **PANEL_OPTIONS)
    assert any("do not act on this map's pattern" in note for note in unclear["notes"])
    assert not any("do not act on this map's pattern" in note for note in clear["notes"])


@requires_shared_data
def test_real_vineyard_solar_trend_is_reduced(tmp_path):
    before = light.write_vineyard_map(tmp_path / "before.tif", corrected=False)
    after = light.write_vineyard_map(tmp_path / "after.tif")
    assert after.summary.repeat_sd <= 0.45 * after.summary.repeat_sd_uncorrected
    assert abs(light.measure_eastward_trend(after)) <= abs(light.measure_eastward_trend(before)) / 4


@requires_shared_data
@pytest.mark.parametrize("name", list(light.REAL_FRAMES)[:-1])
def test_real_capture_phase_trend_is_halved(name):
    assert abs(light.measure_phase_trend(name)[1]) <= abs(light.measure_phase_trend(name, view_angle="none")[1]) / 2
