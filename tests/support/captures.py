"""Helpers that open raw band files as captures or as a scene, and compare a scene with its simulated truth."""

import numpy as np

from edge_runtime.inputs.discovery import expand_input_paths, find_inputs, identify_file
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.sensors.capture import group_captures
from edge_runtime.sensors.options import InputOptions
from tests.support.builders import read_scene
from tests.support.cameras import compute_true_reflectance


def read_captures(paths):
    """Return the captures of band files, directories or patterns, in time order."""
    contents = {path: identify_file(path) for path in expand_input_paths(paths) if path.suffix.lower() == ".tif"}
    return group_captures(frame for entry in find_inputs(contents, InputOptions()) for frame in entry.frames)


def open_single_scene(*inputs, **options):
    """Open `inputs` with the given `InputOptions` fields, and return their only scene."""
    (scene,) = open_scenes(inputs, InputOptions(**options))
    return scene


def measure_reflectance_error(scene):
    """Return each band's median ratio to the true reflectance, and the largest relative scatter about that ratio."""
    ratios = read_scene(scene) / compute_true_reflectance(scene.grid, [band.centre for band in scene.bands])
    levels = np.nanmedian(ratios, axis=(1, 2))
    deviations = np.abs(ratios / levels[:, None, None] - 1)
    return levels, np.nanpercentile(deviations, 75, axis=(1, 2)).max()


def assert_reflectance_recovered(scene, level=1.0, max_scatter=0.02):
    """Assert that a simulated `scene` is `level` times the true reflectance, with less scatter than `max_scatter`."""
    levels, scatter = measure_reflectance_error(scene)
    np.testing.assert_allclose(levels, level, rtol=0.01)
    assert scatter < max_scatter, f"scatter={scatter} exceeds max_scatter={max_scatter}"
