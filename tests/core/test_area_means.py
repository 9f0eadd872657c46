"""Area-weighted means over the cells of a coarser grid."""

import cv2
import numpy as np
import pytest

from edge_runtime.core.area_means import AxisWeights, add_area_means, average_blocks


@pytest.mark.parametrize("shape", [(60, 90), (24, 36), (7, 11), (1, 1)])
def test_area_means_match_opencv(shape):
    plane = np.random.default_rng(0).random((60, 90), np.float32)
    rows, columns = (
        AxisWeights.from_edges(np.linspace(0, length, count + 1), length)
        for length, count in zip(plane.shape, shape, strict=True)
    )
    means = np.zeros(shape, np.float32)
    add_area_means(plane, rows, columns, means)
    np.testing.assert_allclose(means, cv2.resize(plane, shape[::-1], interpolation=cv2.INTER_AREA), rtol=1e-5)


def test_partial_block_is_mean_of_its_pixels():
    planes = np.random.default_rng(0).random((2, 7, 8), np.float32)
    means = average_blocks(planes, 3)
    assert means.shape == (2, 3, 3)
    np.testing.assert_allclose(means[:, -1, -1], planes[:, 6:, 6:].mean(axis=(1, 2)), rtol=1e-6)


def test_no_data_affects_only_its_own_block():
    planes = np.ones((1, 7, 8), np.float32)
    planes[0, 5, 6] = np.nan
    assert np.argwhere(np.isnan(average_blocks(planes, 3))).tolist() == [[0, 1, 2]]
