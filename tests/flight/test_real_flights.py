"""Tests of the flight adjustment on the real flights in the shared data."""

import numpy as np
import pytest

from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from tests.support.commands import SHARED_DATA_DIRECTORY, requires_shared_data, run_cli, run_cli_json
from tests.support.mosaic_measures import (
    compare_with_stitch,
    inject_trend,
    measure_row_straightness,
    measure_trend_recovery,
)

pytestmark = [pytest.mark.slow, requires_shared_data]

FOUR_LINES = SHARED_DATA_DIRECTORY / "drone/rededge-p-four-lines"
VINEYARD = SHARED_DATA_DIRECTORY / "drone/rededge3-vineyard"


@pytest.fixture(scope="module")
def mosaic_paths(tmp_path_factory):
    paths = {flight: tmp_path_factory.mktemp("mosaic") / "mosaic.tif" for flight in (FOUR_LINES, VINEYARD)}
    for flight, path in paths.items():
        run_cli("calibrate", flight, out=path)
    return paths


def test_four_lines_agree_with_the_stitch(mosaic_paths):
    comparison = compare_with_stitch(mosaic_paths[FOUR_LINES], FOUR_LINES / "odm-stitch.jpg")
    assert comparison.errors.compute_fraction_within(0.25) >= 0.95


@pytest.mark.parametrize(
    "patterns",
    [["IMG_048*"], ["IMG_048*", "IMG_063*", "IMG_064*"], ["IMG_0??[02468]_*"], ["IMG_054[45]*", "IMG_069[78]*"]],
)
def test_subsets_of_four_lines_agree_with_the_stitch(tmp_path, patterns):
    run_cli("calibrate", *(FOUR_LINES / pattern for pattern in patterns), out=tmp_path / "mosaic.tif")
    comparison = compare_with_stitch(tmp_path / "mosaic.tif", FOUR_LINES / "odm-stitch.jpg")
    assert comparison.errors.compute_fraction_within(0.25) >= 0.95


def test_frames_of_four_lines_agree_on_a_cell(mosaic_paths, tmp_path):
    summary = run_cli_json("map", mosaic_paths[FOUR_LINES], out=tmp_path / "map.tif")
    assert summary["repeat_sd"] < summary["cell_sd"] / 5
    assert summary["tied_frame_count"] == 16
    assert summary["cross_line_error"] < 0.1


def test_vine_rows_are_straight(mosaic_paths):
    straightness = measure_row_straightness(mosaic_paths[VINEYARD])
    assert straightness.rms < 0.15  # the canopy's own raggedness is about 0.11 m
    assert straightness.outer_rms < 0.15


@pytest.mark.parametrize("direction", ["along", "across"])
@pytest.mark.parametrize("flight", [FOUR_LINES, VINEYARD], ids=["four lines", "vineyard"])
def test_injected_ground_trend_is_preserved(mosaic_paths, tmp_path, flight, direction):
    trend = inject_trend(flight, tmp_path / "injected", direction)
    run_cli("calibrate", tmp_path / "injected", out=tmp_path / "injected.tif")
    assert 0.85 <= measure_trend_recovery(mosaic_paths[flight], tmp_path / "injected.tif", trend) <= 1.15


def test_orchard_frame_yaw_is_detected_from_sunlight():
    inputs = [SHARED_DATA_DIRECTORY / "drone/rededge3-orchard"]
    detected, explicit, tagged = (open_scenes(inputs, InputOptions(camera_turn=yaw))[0] for yaw in (None, 180, 0))
    assert "turned by 180 degrees" in str(detected.metadata.cautions[-1])
    np.testing.assert_allclose(detected.frames[0].camera.rotation, explicit.frames[0].camera.rotation, atol=1e-9)
    np.testing.assert_allclose(detected.frames[0].camera.rotation[:, 0], -tagged.frames[0].camera.rotation[:, 0])


@pytest.mark.parametrize("number", range(8, 12))
def test_vineyard_frame_keeps_its_tagged_heading(number):
    (scene,) = open_scenes([VINEYARD / f"IMG_{number:04}_*"], InputOptions(height=71))
    assert scene.grid.crs
    assert not scene.metadata.cautions
