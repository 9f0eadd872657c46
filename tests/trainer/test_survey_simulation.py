"""The survey simulator, and the measures of mosaic quality: each must detect a known defect."""

import re
from dataclasses import replace

import cv2
import numpy as np
import pytest
import rasterio
import tifffile
from affine import Affine
from rasterio.warp import transform
from scipy.spatial.transform import Rotation

from tests.support.commands import SHARED_DATA_DIRECTORY, requires_shared_data
from tests.support.mosaic_measures import (
    STITCH_PIXEL_METRES,
    InjectedTrend,
    compare_with_stitch,
    inject_trend,
    measure_position_errors,
    measure_row_straightness,
    measure_trend_recovery,
    read_stitch,
)
from tests.support.surveys import MICASENSE_FIELD_OF_VIEW, write_micasense_survey, write_sequoia_survey
from trainer.simulation.dji_writer import MAVIC_3M_WAVELENGTHS
from trainer.simulation.landscape import LOCAL_CRS, Landscape, Strip
from trainer.simulation.rendering import render_capture, write_survey
from trainer.simulation.survey import (
    SINGLE_POINT_GPS,
    UNTAGGED_GPS,
    SurveyErrors,
    SurveyPlan,
    simulate_survey,
)
from trainer.simulation.terrain import Terrain

HILL = Terrain(hill_slope=0.15)
STITCH_PATH = SHARED_DATA_DIRECTORY / "drone" / "rededge-p-four-lines" / "odm-stitch.jpg"
GRID_TRANSFORM = Affine(0.1, 0, -25, 0, -0.1, 25)
EAST, NORTH = GRID_TRANSFORM @ (np.mgrid[:500, :500] + 0.5)[::-1]


def write_mosaic(path, values, wavelengths=MAVIC_3M_WAVELENGTHS, grid_transform=GRID_TRANSFORM):
    band_count, height, width = values.shape
    profile = {"crs": LOCAL_CRS, "transform": grid_transform, "dtype": "float32", "nodata": np.nan}
    with rasterio.open(path, "w", "GTiff", width, height, band_count, **profile) as dataset:
        dataset.write(values)
        for band_index, wavelength in enumerate(wavelengths, 1):
            dataset.update_tags(band_index, wavelength=wavelength)
    return path


def read_dji_tags(path):
    with tifffile.TiffFile(path) as tiff:
        return dict(re.findall(r'drone-dji:(\w+)="([^"]*)"', tiff.pages[0].tags["XMP"].value.decode()))


def get_positions(survey):
    return np.array([capture.position for capture in survey.captures])


def test_hill_has_stated_maximum_slope():
    elevation = HILL.compute_elevation(*np.mgrid[:200, :200].astype(float))
    assert np.hypot(*np.gradient(elevation)).max() == pytest.approx(0.15, abs=0.002)


def test_unknown_cover_is_rejected():
    with pytest.raises(ValueError, match="lava"):
        Landscape(strips=(Strip("lava"),))


@pytest.mark.parametrize("terrain", [Terrain(), Terrain(0.15, -0.05), HILL])
def test_files_agree_with_opencv_projection_of_tagged_pose(tmp_path, terrain):
    landscape = Landscape("crop", terrain)
    survey = simulate_survey(landscape, SurveyPlan(heading=35, attitude_jitter=5))
    nir_path = write_survey(survey, tmp_path, [7])[3]
    tags = read_dji_tags(nir_path)
    (east,), (north,) = transform("EPSG:4326", LOCAL_CRS, [float(tags["GpsLongitude"])], [float(tags["GpsLatitude"])])
    angles = [float(tags[f"Gimbal{name}Degree"]) for name in ("Yaw", "Pitch", "Roll")]
    focal_length, _, _, _, *distortion = map(float, tags["DewarpData"].split(","))
    offsets = np.random.default_rng(0).uniform(-7, 7, (2, 2000))
    elevation = terrain.compute_elevation(east + offsets[0], north + offsets[1])
    north_east_down = np.column_stack([offsets[1], offsets[0], float(tags["AbsoluteAltitude"]) - 100 - elevation])
    camera_points = Rotation.from_euler("ZYX", angles, degrees=True).inv().apply(north_east_down)[:, [1, 2, 0]]
    matrix = np.array([[focal_length, 0, 200], [0, focal_length, 150], [0, 0, 1]])
    pixels, _ = cv2.projectPoints(camera_points.copy(), np.zeros(3), np.zeros(3), matrix, np.array(distortion))
    actual = cv2.remap(tifffile.imread(nir_path) / 65535, pixels.astype(np.float32), None, cv2.INTER_LINEAR).ravel()
    expected = landscape.compute_reflectance([860], east + offsets[0], north + offsets[1])[0]
    assert np.corrcoef(actual, expected)[0, 1] > 0.97
    assert actual.mean() == pytest.approx(expected.mean(), rel=0.01)


def test_crown_has_height_and_occludes_ground():
    landscape = Landscape("orchard", HILL)
    east, north, _ = landscape.get_trees((0, 4.5), (0, 4.5))[0]
    crown_top = np.array([east, north, HILL.compute_elevation(east, north) + landscape.tree_height])
    direction = np.array([0.6, 0.1, -1.0])
    oblique = landscape.render_rays(MAVIC_3M_WAVELENGTHS, crown_top - 30 * direction, direction[:, None])
    vertical = landscape.compute_reflectance(MAVIC_3M_WAVELENGTHS, np.array([east]), np.array([north]))
    np.testing.assert_allclose(oblique, vertical, rtol=0.02)


def test_strip_removes_trees():
    landscape = Landscape("orchard", strips=(Strip("water", east=(0, 50)),))
    assert len(landscape.get_trees((0, 50), (-20, 20))) == 0


def test_only_water_changes_between_frames():
    landscape = Landscape("orchard", strips=(Strip("water", east=(0, 50)),))
    directions = np.array([EAST, NORTH, np.full(EAST.shape, -50)])
    first, second = (landscape.render_rays([860], np.array([0, 0, 50]), directions, seed)[0] for seed in (1, 2))
    np.testing.assert_array_equal(first[EAST < 0], second[EAST < 0])
    assert abs(np.corrcoef(first[EAST > 3], second[EAST > 3])[0, 1]) < 0.05


def test_plan_sets_spacing_heading_and_altitude():
    plan = SurveyPlan(2, 3, heading=90, follows_terrain=True, attitude_jitter=0, position_jitter=0)
    survey = simulate_survey(Landscape(terrain=HILL), plan)
    positions = get_positions(survey)
    metres_per_pixel = plan.height / plan.focal_length
    np.testing.assert_allclose(positions[1, :2] - positions[0, :2], [0.25 * 300 * metres_per_pixel, 0], atol=1e-9)
    np.testing.assert_allclose(positions[3, :2] - positions[2, :2], [0, -0.3 * 400 * metres_per_pixel], atol=1e-9)
    np.testing.assert_allclose(positions[:, 2] - HILL.compute_elevation(*positions.T[:2]), plan.height)
    assert survey.captures[3].attitude.yaw == 270
    assert simulate_survey(Landscape(), replace(plan, turns_on_return=False)).captures[3].attitude.yaw == 90


def test_hover_isolated_captures_and_take_off_elevation():
    plan = SurveyPlan(1, 2, hover_count=3, isolated_count=2, take_off_elevation=-20, position_jitter=0)
    survey = simulate_survey(Landscape(), plan)
    steps = np.linalg.norm(np.diff(get_positions(survey), axis=0), axis=1)
    np.testing.assert_allclose(steps[:3], 0)
    assert steps[4:].min() > np.hypot(*plan.frame_shape) * plan.height / plan.focal_length
    assert survey.captures[0].tags.relative_altitude == pytest.approx(plan.height + 20)


def test_gps_errors_have_stated_bias_and_spread():
    errors = SurveyErrors(replace(SINGLE_POINT_GPS, bias=(2, -1, 3)))
    survey = simulate_survey(Landscape(), SurveyPlan(20, 30), errors)
    longitudes, latitudes, altitudes = np.transpose(
        [(capture.tags.longitude, capture.tags.latitude, capture.tags.absolute_altitude) for capture in survey.captures]
    )
    fixes = np.column_stack([*transform("EPSG:4326", LOCAL_CRS, longitudes, latitudes), altitudes - 100])
    np.testing.assert_allclose((fixes - get_positions(survey)).mean(axis=0), [2, -1, 3], atol=0.2)
    np.testing.assert_allclose((fixes - get_positions(survey)).std(axis=0), [1, 1, 1.5], rtol=0.1)


def test_accuracy_and_attitude_tags_are_optional(tmp_path):
    tags = read_dji_tags(write_survey(simulate_survey(Landscape()), tmp_path, [0])[0])
    assert tags["RtkFlag"] == "50"
    assert tags["RtkStdLat"] == "0.02"
    survey = simulate_survey(Landscape(), errors=SurveyErrors(UNTAGGED_GPS, has_attitude_tags=False))
    tags = read_dji_tags(write_survey(survey, tmp_path, [0])[0])
    assert not [name for name in tags if name.startswith(("Rtk", "Gimbal"))]


def test_flat_field_is_fixed_and_light_varies_between_captures():
    errors = SurveyErrors(flat_field=0.18, light_sd=0.1, sensor_noise=0)
    survey = simulate_survey(Landscape("featureless"), errors=errors)
    first, second = (np.log(render_capture(survey, index)) for index in (0, 1))
    assert (first - second).std() < 1e-4
    assert abs((first - second).mean()) > 0.005
    x_difference = first[:, 150, -1] - first[:, 150, 0]
    y_difference = first[:, -1, 200] - first[:, 0, 200]
    np.testing.assert_allclose(np.hypot(x_difference, y_difference), 0.18, atol=0.002)


def test_sequoia_survey_has_gps_time_and_accuracy_tags(tmp_path):
    survey = simulate_survey(Landscape(), SurveyPlan(1, 1), SurveyErrors(SINGLE_POINT_GPS))
    with tifffile.TiffFile(write_sequoia_survey(survey, tmp_path)[0]) as tiff:
        tags = tiff.pages[0].tags
        altitude = np.divide(*tags["GPSTag"].value["GPSAltitude"])
        assert altitude == pytest.approx(survey.captures[0].tags.absolute_altitude, abs=0.001)
        assert tags["ExifTag"].value["DateTimeOriginal"] == "2026:06:15 03:00:00"
        assert b"<Camera:GPSZAccuracy>1.5<" in tags["XMP"].value


@pytest.mark.slow
@pytest.mark.parametrize("cover", ["crop", "soil", "orchard"])
@pytest.mark.parametrize("shift", [(0, 0), (0.23, -0.14), (4.5, 0)])
def test_position_measure_recovers_shift(tmp_path, cover, shift):
    landscape = Landscape(cover, HILL)
    values = landscape.compute_reflectance(MAVIC_3M_WAVELENGTHS, EAST - shift[0], NORTH - shift[1])
    values[:, np.hypot(EAST, NORTH) > 24] = np.nan
    errors = measure_position_errors(write_mosaic(tmp_path / "mosaic.tif", values), landscape)
    assert errors.areas.sum() == pytest.approx(np.pi * 24**2, rel=0.01)
    assert errors.compute_percentile(98) == pytest.approx(np.hypot(*shift), abs=0.04)
    np.testing.assert_allclose(np.nanmedian(errors.offsets, axis=0), shift, atol=0.03)
    assert errors.compute_area_ratio() == pytest.approx(1, abs=0.001)


@pytest.mark.slow
@pytest.mark.parametrize("scale", [0.9, 1.005])
def test_position_measure_recovers_area_ratio(tmp_path, scale):
    values = Landscape().compute_reflectance(MAVIC_3M_WAVELENGTHS, EAST / scale, NORTH / scale)
    errors = measure_position_errors(write_mosaic(tmp_path / "mosaic.tif", values), Landscape())
    assert errors.compute_area_ratio() == pytest.approx(scale**2, abs=0.003)


def test_position_measure_counts_unmatched_edge_as_error(tmp_path):
    values = Landscape().compute_reflectance(MAVIC_3M_WAVELENGTHS, np.where(EAST > 15, EAST + 500, EAST), NORTH)
    errors = measure_position_errors(write_mosaic(tmp_path / "mosaic.tif", values), Landscape())
    assert errors.compute_fraction_within(0.3) == pytest.approx(0.8, abs=0.05)
    assert errors.compute_percentile(90) > 3


def test_position_measure_rejects_other_landscape(tmp_path):
    values = Landscape("orchard", seed=1).compute_reflectance(MAVIC_3M_WAVELENGTHS, EAST, NORTH)
    errors = measure_position_errors(write_mosaic(tmp_path / "mosaic.tif", values), Landscape("orchard"))
    # Both orchards have the same lattice, so a chance match is the coincident crown once in nine times.
    assert errors.compute_fraction_within(0.8) < 0.15
    assert np.isnan(errors.compute_area_ratio())


def test_position_measure_reads_cover_of_map(tmp_path):
    _, red, _, nir = Landscape().compute_reflectance(MAVIC_3M_WAVELENGTHS, EAST - 1.5, NORTH)
    planes = np.zeros((4, *EAST.shape), np.float32)
    planes[3] = nir > 4 * red
    errors = measure_position_errors(write_mosaic(tmp_path / "map.tif", planes, wavelengths=()), Landscape())
    assert errors.compute_percentile(90) == pytest.approx(1.5, abs=0.05)


@pytest.mark.slow
@requires_shared_data
@pytest.mark.parametrize("step", [0.0, 0.8])
def test_stitch_comparison_recovers_known_warp(tmp_path, step):
    stitch = read_stitch(STITCH_PATH)
    is_moved = np.indices(stitch.shape)[0] > 700
    warped = np.where(is_moved, np.roll(stitch, round(step / STITCH_PIXEL_METRES), axis=1), stitch)
    grid_transform = Affine.rotation(12) @ Affine.scale(0.043, -0.043)
    path = write_mosaic(tmp_path / "mosaic.tif", warped[None], [668], grid_transform)
    comparison = compare_with_stitch(path, STITCH_PATH)
    moved_fraction = is_moved[np.isfinite(stitch + warped)].mean() if step else 0
    assert comparison.errors.compute_fraction_within(0.25) == pytest.approx(1 - moved_fraction, abs=0.03)
    assert comparison.errors.compute_percentile(92) == pytest.approx(step, abs=0.08)
    assert comparison.stitch_pixel_size == pytest.approx(0.043, rel=0.005)
    assert comparison.rotation == pytest.approx(12, abs=0.3)


@pytest.mark.slow
def test_injected_trend_is_function_of_true_ground_position(tmp_path):
    plan = SurveyPlan(2, 3, heading=30, attitude_jitter=3, field_of_view=MICASENSE_FIELD_OF_VIEW)
    survey = simulate_survey(Landscape("soil"), plan)
    paths = write_micasense_survey(survey, tmp_path / "original")
    trend = inject_trend(tmp_path / "original", tmp_path / "injected", "across")
    assert trend.azimuth == pytest.approx(120, abs=4)
    assert paths[3].read_bytes() == (tmp_path / "injected" / paths[3].name).read_bytes()
    rig = Rotation.from_euler("XYZ", [0.5 * np.sin(5), 0.6 * np.cos(4), 0.1], degrees=True)
    direction = np.array([np.sin(np.radians(trend.azimuth)), np.cos(np.radians(trend.azimuth)), 0])
    residuals = []
    for capture, path in zip(survey.captures, paths[4::5], strict=True):
        gain = (tifffile.imread(tmp_path / "injected" / path.name) - 4800.0) / (tifffile.imread(path) - 4800.0)
        for x, y in [(0, 0), (-200, 100), (200, -100)]:
            ray = capture.attitude.compute_rotation() @ rig.apply([x / 700, y / 700, 1])
            ground = capture.position - ray * capture.position[2] / ray[2]
            residuals.append(np.log(gain[238 + y, 324 + x]) - trend.slope * ground @ direction)
    assert trend.slope > 0.002
    assert np.ptp(residuals) < 0.002


@pytest.mark.parametrize("fraction", [0.0, 0.5, 1.0])
def test_trend_recovery_measures_retained_fraction(tmp_path, fraction):
    values = Landscape().compute_reflectance(MAVIC_3M_WAVELENGTHS, EAST, NORTH)
    original_path = write_mosaic(tmp_path / "original.tif", values)
    values[2] *= np.exp(fraction * 0.002 * (0.5 * EAST + 0.866 * NORTH))
    injected_path = write_mosaic(tmp_path / "injected.tif", values)
    recovered = measure_trend_recovery(original_path, injected_path, InjectedTrend(730, 30, 0.002, 0), 860)
    assert recovered == pytest.approx(fraction, abs=0.01)


@pytest.mark.parametrize("bend", [0.0, 0.5])
def test_row_straightness_detects_bent_outer_rows(tmp_path, bend):
    along_row = 0.94 * NORTH + 0.34 * EAST
    cross_row = 0.94 * EAST - 0.34 * NORTH
    displacement = bend * np.clip((cross_row - 5) / 5, 0, 1) * np.cos(2 * np.pi * along_row / 20)
    nir = 0.4 + 0.15 * np.cos(2 * np.pi * (cross_row - displacement) / 3.4)
    path = write_mosaic(tmp_path / "mosaic.tif", np.array([np.full(nir.shape, 0.04), nir]), [668, 840])
    rows = measure_row_straightness(path)
    assert rows.spacing == pytest.approx(3.4, rel=0.03)
    assert rows.outer_rms == pytest.approx(bend / np.sqrt(2), rel=0.2, abs=0.03)
    assert rows.row_rms.min() < 0.03
