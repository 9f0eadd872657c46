"""The grouped support windows and the traced outlines of many leaves."""

import numpy as np
import pytest
import shapely
from rasterio.features import shapes

from edge_runtime.core.windows import Window
from edge_runtime.features.leaf_channels import LeafChannels
from edge_runtime.features.leaves import Leaves
from edge_runtime.features.plant_channels import PlantChannels
from tests.support.builders import MAVIC_BANDS, make_feature_set, make_scene
from trainer.simulation.scans import SCAN_WAVELENGTHS, simulate_leaf_scan


@pytest.mark.parametrize("radius", [0, 2, 12, 30])
@pytest.mark.parametrize("formula", ["NDRE", "nir_contrast / red"])
def test_grouped_leaves_have_same_window_means_as_single_leaves(formula, radius):
    band_indices = [np.abs(SCAN_WAVELENGTHS - band.centre).argmin() for band in MAVIC_BANDS]
    values = simulate_leaf_scan(3, 4)[0][band_indices]
    values[:, 12:18, 10:16] = 0.47  # white tissue, which has its own support windows
    scene = make_scene(values, close_range=True)
    inputs = make_feature_set(formula)
    window = Window.from_shape(scene.grid.shape)
    sources = LeafChannels(scene, inputs, radius), PlantChannels(scene, inputs, "auto", corrects_shade=False)
    actual, expected = (
        source.read_patch(window).compute_window_means(inputs, window, radius)[inputs.channel_row_indices]
        for source in sources
    )
    assert expected.shape[1] > 3000
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize(
    ("pixel", "band_name", "has_data"),
    [((15, 13), "rededge", False), ((0, 0), "nir", False), ((0, 0), "rededge", True)],
)
def test_leaf_needs_every_band_and_stage_needs_mask_bands(pixel, band_name, has_data):
    band_indices = [np.abs(SCAN_WAVELENGTHS - band.centre).argmin() for band in MAVIC_BANDS]
    values = simulate_leaf_scan()[0][band_indices]
    values[[band.name for band in MAVIC_BANDS].index(band_name), *pixel] = np.nan
    scene = make_scene(values, close_range=True)
    patch = LeafChannels(scene, make_feature_set("NDRE"), 2).read_patch(Window.from_shape(scene.grid.shape))
    assert patch.has_data[pixel] == has_data
    assert np.count_nonzero(~patch.has_data) == (not has_data)
    assert not patch.regions[pixel]


@pytest.mark.parametrize("density", [0.1, 0.5, 0.7, 0.95])
def test_outlines_equal_those_of_gdal(density):
    numbers = (np.random.default_rng(0).random((40, 60)) < density).astype(np.uint8)
    numbers[:, 30:] *= 3  # leaf 2 has no pixels
    bounds = Window(0, 40, 0, 30), Window(0, 5, 0, 5), Window(0, 40, 30, 60)
    outlines = Leaves(numbers, np.zeros((3, 2)), bounds, ()).outlines
    assert shapely.is_valid(outlines).all()
    assert outlines[1].is_empty
    for number in (1, 3):
        expected = [shapely.geometry.shape(part) for part, _ in shapes(numbers, numbers == number)]
        assert outlines[number - 1].equals(shapely.MultiPolygon(expected))
