"""The blending of frames into a field map."""

import json

import numpy as np
import pytest

from tests.support.corrected_maps import (
    TIED_SUMMARY_FIELDS,
    UNTIED_SUMMARY_FIELDS,
    MapSpec,
    compute_pixel_positions,
    make_shifts,
    read_estimates,
    write_field_map,
)

FLIGHT_HEIGHT = 40
TREE_HEIGHT = 3
TREE_SPACING = 4


def compute_crowns(positions):
    return 40 + 10 * np.cos(2 * np.pi * positions.real / TREE_SPACING) * np.cos(
        2 * np.pi * positions.imag / TREE_SPACING
    )


def project_crowns(positions, camera):
    """Return the crowns as `camera` projects them on the ground below them."""
    return compute_crowns(camera + (positions - camera) * (1 - TREE_HEIGHT / FLIGHT_HEIGHT))


@pytest.mark.slow
def test_crowns_with_parallax_are_as_sharp_as_in_nearest_camera_mosaic(tmp_path):
    cameras = np.array([complex(east, north) for east in (0, 12, 24) for north in range(0, 36, 6)])
    map_files = [
        MapSpec(index, camera).write_map_file(
            tmp_path, lambda positions, camera=camera: project_crowns(positions, camera)
        )
        for index, camera in enumerate(cameras)
    ]
    field_map = write_field_map(tmp_path, map_files)
    positions = compute_pixel_positions(field_map)
    is_interior = (np.abs(positions.real - 12) < 12) & (np.abs(positions.imag - 15) < 15)
    positions = positions[is_interior]
    actual = field_map.read()[0][is_interior]
    nearest = project_crowns(positions, cameras[np.abs(positions[:, None] - cameras).argmin(axis=1)])
    assert actual.std() > 0.93 * nearest.std()
    assert np.std(actual - compute_crowns(positions)) < np.std(nearest - compute_crowns(positions))


@pytest.mark.parametrize("second_centre", [6j, 20, 22j, 15 + 15j])
def test_bias_between_frames_leaves_no_step(tmp_path, second_centre):
    map_files = [MapSpec(0, 0).write_map_file(tmp_path, 40), MapSpec(1, second_centre).write_map_file(tmp_path, 41)]
    field_map = write_field_map(tmp_path, map_files)
    estimates = read_estimates(field_map, second_centre * np.linspace(0, 1, 1000))
    assert estimates[0] == pytest.approx(40, abs=0.01)
    assert estimates[-1] == pytest.approx(41, abs=0.01)
    assert np.abs(np.diff(estimates)).max() < 0.4


def test_untied_frame_counts_only_outside_tied_frames(tmp_path):
    map_files = [
        MapSpec(0, 0).write_map_file(tmp_path, 40),
        MapSpec(1, 18, summary_fields=UNTIED_SUMMARY_FIELDS).write_map_file(tmp_path, 60),
    ]
    estimates = read_estimates(write_field_map(tmp_path, map_files), [0, 18, 19.6, 20.4, 35])
    assert estimates == pytest.approx([40, 40, 40, 60, 60])


@pytest.mark.parametrize(
    ("second_pass", "expected_estimate", "expected_count"),
    [(TIED_SUMMARY_FIELDS, 60, 0), (UNTIED_SUMMARY_FIELDS, 40, 1)],
)
def test_only_tied_second_pass_replaces_tied_defective_frame(tmp_path, second_pass, expected_estimate, expected_count):
    defective = MapSpec(0, 0, shape=(100, 100), summary_fields=TIED_SUMMARY_FIELDS | {"tilt": 40})
    map_files = [
        defective.write_map_file(tmp_path, 40),
        MapSpec(1, 8, summary_fields=second_pass).write_map_file(tmp_path, 60),
    ]
    field_map = write_field_map(tmp_path, map_files)
    assert read_estimates(field_map, [0, -9]) == pytest.approx([expected_estimate] * 2)
    assert len(json.loads(field_map.path.with_suffix(".refly.geojson").read_text())["features"]) == expected_count


def test_map_without_data_is_left_out(tmp_path):
    empty_map = MapSpec(1, 10, shifts=make_shifts(1)).write_map_file(tmp_path, np.nan)
    field_map = write_field_map(tmp_path, [MapSpec(0, 0).write_map_file(tmp_path, 40), empty_map])
    assert field_map.summary.mean == pytest.approx(40)
    assert field_map.summary.frame_count == 1


def test_shrunk_frame_is_averaged_before_sampling(tmp_path):
    noise = np.random.default_rng(0).normal(40, 1, (150, 200))
    map_files = [MapSpec(index, 20 * index, move=(0, 0, 10, 0.3)).write_map_file(tmp_path, noise) for index in range(2)]
    assert np.nanstd(write_field_map(tmp_path, map_files).read()[0]) < 0.4
