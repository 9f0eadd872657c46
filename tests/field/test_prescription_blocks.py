"""Prescriptions by block, and blocks without readings, on simulated fields."""

import json
import shutil

import numpy as np
import onnx
import pytest
import shapely
from affine import Affine

from edge_runtime.mapping.planes import ESTIMATE, UNCERTAINTY
from edge_runtime.model.file import CARD_KEY, read_model_file
from edge_runtime.zones.block_sampling import find_unsampled_blocks
from edge_runtime.zones.zone_diagnostics import UNSAMPLED_BLOCK
from spadmap import InputOptions, MapFile, map_images, prescribe
from tests.support.builders import MAVIC_BANDS, read_rows, write_raster, write_rows
from tests.support.commands import run_cli, run_cli_expecting_error, run_cli_json
from tests.support.fields import MAVIC_BAND_NAMES, NORTH, WEST, convert_to_degrees, make_utm_box
from tests.support.in_process import ServiceThread
from tests.support.plot_files import write_plots
from tests.support.prescription_maps import (
    BREAK_OPTIONS,
    CLASS_OPTIONS,
    EAST,
    OPTIONS_BY_METHOD,
    PIXEL_SIZE,
    SOUTH,
    SUFFICIENCY_OPTIONS,
    read_rate_polygons,
    sample_isoxml_rates,
    sample_shapefile_rates,
    select_box,
    simulate_spad,
    write_spad_map,
)
from tests.support.processes import Listener
from trainer.simulation.spectra import compute_leaf_reflectance, compute_soil_reflectance

pytestmark = pytest.mark.slow

ROW_AZIMUTH = 25
CROSS_ROW_METRES = EAST * np.cos(np.radians(ROW_AZIMUTH)) + SOUTH * np.sin(np.radians(ROW_AZIMUTH))
IS_WEST_CROP = (EAST < 54) & (SOUTH % 3 < 1.75) & ~select_box(20, 50, 34, 64)
IS_EAST_CROP = (EAST > 66) & (CROSS_ROW_METRES % 2.5 < 1.5)
# (east, south) in metres
POINTS = {
    "west": (40, 40),
    "west patch": (20, 20),
    "gap": (27, 57),
    "road": (60, 40),
    "east": (80, 65),
    "east patch": (95, 25),
}
IMAGE_OPTIONS = {"light": "panel", "camera": "mavic3m", "date": "2026-06-15"}


def simulate_two_crops():
    """Return two crops of 48 and 38 SPAD beside a road. Each has a pale patch, and the western one has a gap."""
    deficits = 10 * (EAST > 60) + 8 * select_box(10, 10, 30, 30) + 8 * select_box(85, 15, 105, 35)
    return np.where(IS_WEST_CROP | IS_EAST_CROP, simulate_spad(level=48) - deficits, np.nan)


def sample_named_rates(directory, sample_rates=sample_shapefile_rates):
    rates = sample_rates(directory, *np.transpose(list(POINTS.values())))
    return {name: None if np.isnan(rate) else rate for name, rate in zip(POINTS, rates.tolist(), strict=True)}


@pytest.fixture(scope="module")
def two_crop_map(tmp_path_factory):
    return write_spad_map(tmp_path_factory.mktemp("blocks") / "map.tif", simulate_two_crops() + 4)


def test_blocks_have_separate_references(two_crop_map, tmp_path):
    output = run_cli("prescribe", two_crop_map, out=tmp_path, **SUFFICIENCY_OPTIONS).stdout
    expected = {"west": 0, "west patch": 120, "gap": 60, "road": None, "east": 0, "east patch": 120}
    assert sample_named_rates(tmp_path) == expected
    references = [float(part.split()[0]) for part in output.split("reference ")[1:]]
    assert references == pytest.approx([52, 42], abs=0.3)


def test_blocks_have_separate_classes_in_isoxml(two_crop_map, tmp_path):
    prescribe(two_crop_map, tmp_path, **CLASS_OPTIONS | {"format": "isoxml"})
    expected = {"west": 80, "west patch": 120, "gap": 60, "road": 0, "east": 80, "east patch": 120}
    assert sample_named_rates(tmp_path, sample_isoxml_rates) == expected


def test_boundary_overrides_the_blocks(two_crop_map, tmp_path):
    boundary = write_plots(tmp_path / "b.gpkg", {"field": make_utm_box(1, 1, 119, 79)})
    prescribe(two_crop_map, tmp_path / "rx", boundary=boundary, **SUFFICIENCY_OPTIONS)
    expected = {"west": 0, "west patch": 120, "gap": 60, "road": 60, "east": 120, "east patch": 120}
    assert sample_named_rates(tmp_path / "rx") == expected


def test_strip_is_the_reference_of_its_own_block_only(two_crop_map, tmp_path):
    strip = write_plots(tmp_path / "strip.gpkg", {"strip": make_utm_box(40, 5, 50, 75)})
    prescription = prescribe(two_crop_map, tmp_path / "rx", reference=strip, **SUFFICIENCY_OPTIONS)
    assert sample_named_rates(tmp_path / "rx")["east"] == 0
    assert any(note.startswith("in block B2, the reference is") for note in prescription.notes)


def test_cells_follow_the_rows_in_both_formats(two_crop_map, tmp_path):
    prescribe(two_crop_map, tmp_path / "shapefile", **SUFFICIENCY_OPTIONS)
    polygons, rates = read_rate_polygons(tmp_path / "shapefile")
    (patch,) = polygons[(rates == 120) & shapely.intersects_xy(polygons, *POINTS["east patch"])]
    east_steps, south_steps = np.diff(shapely.get_coordinates(patch), axis=0).T
    np.testing.assert_allclose(np.degrees(np.arctan2(east_steps, -south_steps)) % 90, ROW_AZIMUTH, atol=1)

    prescribe(two_crop_map, tmp_path / "isoxml", **SUFFICIENCY_OPTIONS | {"format": "isoxml"})
    points = np.random.default_rng(0).uniform((82, 12), (108, 38), (2000, 2)).T
    is_equal = sample_isoxml_rates(tmp_path / "isoxml", *points) == sample_shapefile_rates(
        tmp_path / "shapefile", *points
    )
    assert is_equal.mean() > 0.97


@pytest.mark.parametrize("method", OPTIONS_BY_METHOD)
def test_paler_plants_get_the_full_rate_and_unlike_plants_the_fallback(tmp_path, method):
    # The paler plants are within the dead band of the rest, so only their flag tells them.
    spad = np.where(select_box(8, 8, 32, 32), 29.5, 30.5) + 0 * EAST
    map_path = write_spad_map(tmp_path / "map.tif", spad, is_outside_domain=select_box(60, 40, 84, 64))
    prescription = prescribe(map_path, tmp_path / "rx", **OPTIONS_BY_METHOD[method])
    assert sample_shapefile_rates(tmp_path / "rx", [20, 72], [20, 52]).tolist() == [120, 60]
    assert any("are paler than the model's readings" in note for note in prescription.notes)


@pytest.fixture(scope="module")
def survey(tmp_path_factory):
    """A directory with an image of two crops, and a model and map from readings of the west crop, and of both."""
    directory = tmp_path_factory.mktemp("survey")
    spad = simulate_two_crops() + 8 * (EAST > 60)
    wavelengths = np.array([band.centre for band in MAVIC_BANDS])
    leaves = compute_leaf_reflectance(wavelengths, np.nan_to_num(spad, nan=45))
    values = np.where(np.isfinite(spad), leaves, compute_soil_reflectance(wavelengths)[:, None, None])
    values *= np.random.default_rng(0).normal(1, 0.02, values.shape)
    transform = Affine(PIXEL_SIZE, 0, WEST, 0, -PIXEL_SIZE, NORTH)
    image = write_raster(directory / "image.tif", values.astype(np.float32), MAVIC_BAND_NAMES, transform=transform)
    west_points = [(east, south) for east in (5, 14, 25, 45) for south in (12.9, 18.9, 24.9, 39.9)]
    for name, points in {"west": west_points, "both": [*west_points, (80, 65), (95, 25)]}.items():
        rows = [
            [*convert_to_degrees(east, south), 1.5, np.nanmean(spad[np.hypot(EAST - east, SOUTH - south) < 1.5])]
            for east, south in points
        ]
        readings = write_rows(directory / f"{name}-readings.csv", ["longitude", "latitude", "radius", "spad"], rows)
        model = directory / f"{name}.onnx"
        run_cli("extract", image, samples=readings, out=directory / f"{name}.csv", **IMAGE_OPTIONS)
        run_cli("adapt", "mavic3m", directory / f"{name}.csv", target="spad", out=model)
        run_cli("map", image, model=model, out=directory / f"{name}.tif", **IMAGE_OPTIONS)
    return directory


def test_positions_are_stored_outside_the_card(survey):
    positions = np.array(read_model_file(survey / "west.onnx").card.scope.positions)
    assert positions.shape == (16, 2)
    np.testing.assert_allclose(positions.mean(axis=0), convert_to_degrees(22.25, 24.15), atol=1e-5)
    metadata = {entry.key: entry.value for entry in onnx.load(survey / "west.onnx").metadata_props}
    assert "positions" not in json.loads(metadata[CARD_KEY])["scope"]


def test_service_marks_the_block_when_it_maps_a_mosaic_again(survey, tmp_path, mosquitto):
    url = mosquitto().url
    shutil.copy(survey / "both.onnx", tmp_path / "model.onnx")
    with Listener(url) as listener, ServiceThread(tmp_path, url, input=IMAGE_OPTIONS):
        shutil.copy(survey / "image.tif", tmp_path / "card")
        listener.wait_for_status(lambda status: status["held"] == [[1, 1]])
        shutil.copy(survey / "west.onnx", tmp_path / "model.onnx")
        listener.wait_for_status(lambda status: status["held"] == [[2, 2]])
    (path,) = tmp_path.glob("state/maps/*.tif")
    assert MapFile.open(path).summary.notes == MapFile.open(survey / "west.tif").summary.notes


def test_map_withdraws_the_interval_of_a_block_without_readings(survey):
    map_file = MapFile.open(survey / "west.tif")
    planes = map_file.read()
    is_plant = np.isfinite(planes[ESTIMATE])
    assert map_file.summary.verdict == "caution"
    assert map_file.summary.notes[0].startswith("the model has no readings in block B2,")
    assert is_plant[IS_EAST_CROP].mean() > 0.9
    np.testing.assert_array_equal(np.isfinite(planes[UNCERTAINTY]), is_plant & (EAST < 60))
    assert map_file.summary.uncertainty == pytest.approx(np.nanmean(planes[UNCERTAINTY]), rel=1e-3)
    assert map_file.summary.mean == pytest.approx(np.nanmean(planes[ESTIMATE, EAST < 60]), rel=1e-3)


def test_python_api_withdraws_the_same_intervals(survey, tmp_path):
    options = InputOptions(**IMAGE_OPTIONS)
    (map_file,) = map_images(survey / "image.tif", tmp_path / "map.tif", survey / "west.onnx", options)
    assert map_file.summary == MapFile.open(survey / "west.tif").summary
    assert not list(tmp_path.glob("*.revised"))


def test_map_with_readings_in_every_block_keeps_its_intervals(survey):
    map_file = MapFile.open(survey / "both.tif")
    planes = map_file.read()
    assert not any("no readings" in note for note in map_file.summary.notes)
    np.testing.assert_array_equal(np.isfinite(planes[UNCERTAINTY]), np.isfinite(planes[ESTIMATE]))


def test_zones_compare_no_plot_in_a_block_without_readings(survey, tmp_path):
    plots = write_plots(
        tmp_path / "plots.gpkg", {"west": make_utm_box(35, 35, 45, 45), "east": make_utm_box(75, 60, 85, 70)}
    )
    run_cli("zones", survey / "west.tif", plots=plots, reference="west", out=tmp_path / "zones.csv")
    west_row, east_row = read_rows(tmp_path / "zones.csv")
    assert west_row["note"] == ""
    assert east_row["note"] == str(UNSAMPLED_BLOCK())
    for name in ("uncertainty", "below", "sufficiency"):
        assert west_row[name] != ""
        assert east_row[name] == ""


@pytest.mark.parametrize(("options", "west_rate"), [(SUFFICIENCY_OPTIONS, 0), (BREAK_OPTIONS, 40)])
@pytest.mark.parametrize("has_boundary", [False, True])
def test_unsampled_block_gets_the_fallback_under_rules_and_breaks(survey, tmp_path, options, west_rate, has_boundary):
    boundary = write_plots(tmp_path / "b.gpkg", {"farm": make_utm_box(1, 1, 119, 79)}) if has_boundary else None
    prescription = prescribe(survey / "west.tif", tmp_path / "rx", boundary=boundary, **options)
    rates = sample_named_rates(tmp_path / "rx")
    assert [rates[name] for name in ("west", "west patch", "east", "east patch")] == [west_rate, 120, 60, 60]
    assert any("has no readings, so no rule or break applies" in note for note in prescription.notes)


def test_classes_rank_within_a_block_without_readings(survey, tmp_path):
    prescription = prescribe(survey / "west.tif", tmp_path, **CLASS_OPTIONS)
    rates = sample_named_rates(tmp_path)
    assert [rates["east"], rates["east patch"]] == [80, 120]
    assert "block B2 has no readings, so its classes only rank its own plants" in prescription.notes
    assert "SPAD" not in prescription.blocks[1].basis


def test_rule_is_refused_if_the_boundary_holds_no_block_with_readings(survey, tmp_path):
    boundary = write_plots(tmp_path / "b.gpkg", {"east": make_utm_box(62, 1, 119, 79)})
    message = run_cli_expecting_error(
        "prescribe", survey / "west.tif", boundary=boundary, out=tmp_path / "rx", **SUFFICIENCY_OPTIONS
    )
    assert "no readings in this field" in message


def test_small_corner_of_a_neighbour_is_noted_without_a_caution(survey, tmp_path):
    boundary = write_plots(
        tmp_path / "b.gpkg", {"flown": make_utm_box(0, 0, 54, 80).union(make_utm_box(54, 0, 80, 14))}
    )
    options = IMAGE_OPTIONS | {"model": survey / "west.onnx", "boundary": boundary}
    summary = run_cli_json("map", survey / "image.tif", out=tmp_path / "map.tif", **options)
    assert summary["verdict"] == "ok"
    assert summary["notes"][-1].startswith("the model has no readings in block B")


@pytest.mark.parametrize(
    ("positions", "expected_count"),
    [
        ([(40, 40), (20, 20)], 1),
        ([(40, 40), (130, 40)], 0),  # the eastern block may continue to that reading
        ([(40, 40), (5000, 40)], 1),
        ([(-20, 40)], 0),
    ],
)
def test_readings_outside_the_map_count_for_the_nearest_block(two_crop_map, positions, expected_count):
    blocks = find_unsampled_blocks(
        MapFile.open(two_crop_map), [convert_to_degrees(*position) for position in positions]
    )
    assert len(blocks) == expected_count
