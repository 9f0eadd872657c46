"""Tests of the flight adjustment's numerical parts against reference implementations, and of flight splitting."""

from datetime import UTC, datetime, timedelta

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import RegularGridInterpolator
from scipy.spatial.transform import Rotation

from edge_runtime.core.windows import Window
from edge_runtime.flight.camera import Camera, Intrinsics, make_nadir_rotation
from edge_runtime.flight.keypoints import find_nearest_descriptors
from edge_runtime.flight.lattice import Lattice
from edge_runtime.flight.least_squares import Equations, ReducedSystem
from edge_runtime.flight.splitting import MAX_CAPTURE_COUNT, TrackPoint, find_stray_fixes, split_flights
from edge_runtime.flight.surface import Surface

SEEDS = st.integers(0, 2**16)


def make_camera(rng):
    rotation = Rotation.from_rotvec(rng.normal(0, 0.1, 3)).as_matrix() @ make_nadir_rotation(rng.uniform(0, 7))
    intrinsics = Intrinsics(np.array([[700.0, 0, 320], [0, 700, 240], [0, 0, 1]]), (480, 640))
    return Camera(intrinsics, np.array([5.0, -3, 40]), rotation, rng.normal(0, 0.01))


@pytest.mark.slow
@given(SEEDS)
def test_reduced_system_equals_dense_least_squares(seed):
    rng = np.random.default_rng(seed)
    columns = rng.random((60, 8)).argsort(axis=1)[:, :3]
    groups = np.arange(60) % 5
    equations = Equations(
        rng.normal(size=(60, 2)),
        rng.uniform(0.5, 2, 60),
        columns,
        rng.normal(size=(60, 3)),
        groups,
        rng.normal(size=(60, 3)),
    )
    jacobian = np.zeros((60, 8 + 15))
    np.put_along_axis(jacobian, columns, equations.derivatives, axis=1)
    np.put_along_axis(jacobian, 8 + 3 * groups[:, None] + np.arange(3), equations.group_derivatives, axis=1)
    weights = equations.weights[:, None]
    expected = np.linalg.lstsq(weights * jacobian, -weights * equations.residuals)[0]
    step, group_steps = ReducedSystem([equations], 8, 5, 3).compute_step()
    np.testing.assert_allclose(np.vstack([step, group_steps.reshape(15, 2)]), expected, atol=1e-6)


@given(SEEDS)
def test_descriptor_search_equals_opencv(seed):
    rng = np.random.default_rng(seed)
    second = rng.integers(0, 256, (70, 32), np.uint8)
    first = second[:40] ^ np.packbits(rng.random((40, 256)) < rng.uniform(0, 0.5, (40, 1)), axis=1)
    matches = cv2.BFMatcher(cv2.NORM_HAMMING).knnMatch(first, second, k=2)
    expected = [best.trainIdx if best.distance < 0.8 * second_best.distance else -1 for best, second_best in matches]
    assert find_nearest_descriptors(first, second).tolist() == expected


@given(SEEDS)
def test_projection_equals_opencv(seed):
    rng = np.random.default_rng(seed)
    camera = make_camera(rng)
    points = rng.uniform(-12, 12, (20, 3)) * [1, 1, 0.2]
    rotation_vector = cv2.Rodrigues(camera.rotation.T)[0]
    distortion = np.array([camera.radial_term, 0, 0, 0])
    translation = -camera.rotation.T @ camera.position
    expected = cv2.projectPoints(points, rotation_vector, translation, camera.intrinsics.matrix, distortion)[0]
    np.testing.assert_allclose(camera.project_points(points), expected[:, 0], atol=1e-6)


@given(SEEDS)
def test_located_pixels_lie_on_the_surface_and_project_back(seed):
    rng = np.random.default_rng(seed)
    camera = make_camera(rng)
    lattice = Lattice(10.0, Window(-8, 9, -8, 9))
    surface = Surface(lattice, 0.15 * lattice.compute_points()[..., 0] + rng.normal(0, 0.3, lattice.shape))
    pixels = rng.uniform(0, 1, (20, 2)) * [640, 480]
    points = surface.locate_pixels(camera, pixels)
    interpolate = RegularGridInterpolator((lattice.northings, lattice.eastings), surface.heights)
    np.testing.assert_allclose(points[:, 2], interpolate(points[:, 1::-1]), atol=1e-6)
    np.testing.assert_allclose(camera.project_points(points), pixels, atol=0.2)


def make_track(seconds_and_metres):
    start = datetime(2026, 6, 15, tzinfo=UTC)
    return [
        TrackPoint(start + timedelta(seconds=seconds), 0, metres / 111_195) for seconds, metres in seconds_and_metres
    ]


@pytest.mark.parametrize(
    ("track", "expected"),
    [
        ([(0, 0), (590, 10)], [[0, 1]]),
        ([(0, 0), (610, 10)], [[0], [1]]),
        ([(0, 0), (60, 310)], [[0], [1]]),
        ([(0, 0), (30, 250), (60, 500), (120, 10)], [[0, 1, 2, 3]]),
    ],
    ids=["short pause", "long pause", "gap", "return to the start"],
)
def test_flight_ends_at_a_pause_or_a_gap(track, expected):
    assert split_flights(make_track(track)) == expected


def test_flight_ends_at_the_capture_limit():
    flights = split_flights(make_track((index, index) for index in range(MAX_CAPTURE_COUNT + 2)))
    assert [len(flight) for flight in flights] == [MAX_CAPTURE_COUNT, 2]


@given(st.sets(st.integers(0, 19), max_size=3))
def test_stray_fixes_are_found_anywhere_in_the_track(stray_indices):
    track = make_track((2 * index, 10 * index + 9000 * (index in stray_indices)) for index in range(20))
    assert find_stray_fixes(track) == stray_indices
