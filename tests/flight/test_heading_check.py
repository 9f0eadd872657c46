"""Tests of the check of a light sensor's compass against the direction of the sunlight."""

from dataclasses import replace

import numpy as np
import pytest

from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.options import InputOptions
from tests.support import light
from tests.support.builders import read_scene
from tests.support.cameras import CaptureSpec, make_flight_line, write_dji_capture, write_micasense_capture
from tests.support.commands import run_cli_expecting_error

pytestmark = pytest.mark.slow

AFTERNOON_HOURS = 3
CLEAR_DIFFUSE_FRACTION = 0.15
OVERCAST_DIFFUSE_FRACTION = 1


def open_single_frame(directory, compass_error, diffuse_fraction=CLEAR_DIFFUSE_FRACTION, **options):
    def write_capture(output_directory, capture_spec):
        write_micasense_capture(output_directory, replace(capture_spec, yaw_error=compass_error))

    light.write_simulated_flight(
        directory, AFTERNOON_HOURS, diffuse_fraction, lines=[0], norths=[0], write_capture=write_capture
    )
    return open_scenes([directory], InputOptions(panel_reflectance=0.5, height=40, **options))[0]


@pytest.fixture(scope="module")
def reference_scene(tmp_path_factory):
    return open_single_frame(tmp_path_factory.mktemp("frame"), 0)


def test_correct_heading_gets_no_caution(reference_scene):
    assert not reference_scene.metadata.cautions


@pytest.mark.parametrize("yaw_degrees", [90, 180, 270])
def test_camera_yaw_is_detected_and_corrected(tmp_path, reference_scene, yaw_degrees):
    scene = open_single_frame(tmp_path, -yaw_degrees)
    assert f"turned by {yaw_degrees} degrees" in str(scene.metadata.cautions[-1])
    np.testing.assert_allclose(read_scene(scene), read_scene(reference_scene), atol=0.002)


def test_ambiguous_contradiction_is_not_georeferenced(tmp_path):
    scene = open_single_frame(tmp_path, 135)
    assert scene.grid.crs is None
    assert "the sunlight contradicts" in str(scene.metadata.cautions[-1])


def test_camera_turn_works_without_telemetry(tmp_path, reference_scene):
    scene = open_single_frame(tmp_path, 135, camera_turn=-135)
    assert not scene.metadata.cautions
    np.testing.assert_allclose(read_scene(scene), read_scene(reference_scene), atol=0.002)


def test_overcast_frame_keeps_its_tagged_heading(tmp_path):
    scene = open_single_frame(tmp_path, 0, OVERCAST_DIFFUSE_FRACTION)
    assert scene.grid.crs
    assert not scene.metadata.cautions


def test_camera_turn_is_refused_for_a_gimbal(tmp_path):
    message = run_cli_expecting_error(
        "calibrate", *write_dji_capture(tmp_path / "card", CaptureSpec()), camera_turn=90, out=tmp_path / "r.tif"
    )
    assert "--camera-turn does not apply" in message


@pytest.mark.parametrize(("compass_errors", "expected_count"), [([180] * 4, 5), ([0, 0, 180, 180], 4)])
def test_untied_frame_is_used_only_if_the_compass_is_consistent(tmp_path, compass_errors, expected_count):
    for capture_spec, compass_error in zip(make_flight_line(4), compass_errors, strict=True):
        write_micasense_capture(tmp_path, replace(capture_spec, yaw_error=compass_error))
    write_micasense_capture(tmp_path, CaptureSpec(5, north=70, seconds=14, yaw_error=180))
    (scene,) = open_scenes([tmp_path], InputOptions())
    assert len(scene.frames) == expected_count
    assert "IMG_0005" in str(scene.metadata.cautions[-1])
    np.testing.assert_allclose(scene.frames[-1].camera.rotation[:, 0], [1, 0, 0], atol=0.05)
