"""Binary morphology with discs."""

import numpy as np
import pytest

from edge_runtime.features.morphology import compute_distance, dilate_mask


@pytest.mark.parametrize("radius", [0, 0.9, 1, 1.5, 2, 2.2, 2.81, 3.6, 4.4, 5, 5.9, 6, 6.1])
def test_dilation_selects_cells_within_radius(radius):
    mask = np.random.default_rng(0).random((70, 90)) < 0.005
    np.testing.assert_array_equal(dilate_mask(mask, radius), compute_distance(mask) <= radius)
