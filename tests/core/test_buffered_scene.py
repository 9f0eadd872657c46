"""Tests that a buffered scene has the values of the scene that it wraps."""

from unittest.mock import patch

import numpy as np
import pytest

from edge_runtime.core import buffered_scene
from edge_runtime.core.bands import Band
from edge_runtime.core.buffered_scene import BufferedScene
from edge_runtime.core.scene import ArrayScene, Grid, SceneMetadata
from edge_runtime.core.windows import Window

FULL_WINDOW = Window(0, 300, 0, 200)


@pytest.fixture
def scene():
    """A diamond above empty rows. Its bands are shifted against each other, and have scattered pixels of no data."""
    rows, columns = np.indices(FULL_WINDOW.shape)
    values = np.random.default_rng(0).random((3, *FULL_WINDOW.shape))
    for band, plane in enumerate(values):
        plane[(abs(rows - 90) + abs(columns - 90 - 5 * band) > 80) | (plane < 0.1)] = np.nan
    bands = [Band(wavelength=wavelength) for wavelength in (560, 650, 860)]
    return ArrayScene(values, bands, Grid(FULL_WINDOW.shape), SceneMetadata("", "reflectance", ""))


def test_windows_equal_the_wrapped_scene_without_reading_it(scene):
    buffered = BufferedScene(scene)
    buffered.load_pixels(threads=2)
    rng = np.random.default_rng(1)
    for _ in range(200):
        rows, columns = (sorted(rng.choice(length + 1, 2, replace=False)) for length in FULL_WINDOW.shape)
        window = Window(*rows, *columns)
        bands = rng.permutation(3)[: rng.integers(1, 4)].tolist()
        with patch.object(scene, "read_window", side_effect=AssertionError):
            values = buffered.read_window(window, bands)
        np.testing.assert_array_equal(values, scene.read_window(window, bands))
        values[:] = 0  # callers may modify the result


def test_released_scene_is_read_again(scene):
    buffered = BufferedScene(scene)
    buffered.load_pixels()
    buffered.release_pixels()
    scene.values[:] = 0.5
    assert (buffered.read_window(FULL_WINDOW, [0]) == 0.5).all()


def test_scene_over_the_limit_is_not_buffered(scene, monkeypatch):
    monkeypatch.setattr(buffered_scene, "MAX_BUFFER_BYTES", scene.values.nbytes - 1)
    buffered = BufferedScene(scene)
    buffered.load_pixels()
    scene.values[:] = 0.5
    assert (buffered.read_window(FULL_WINDOW, [0]) == 0.5).all()
