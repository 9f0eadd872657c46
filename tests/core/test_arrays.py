"""The faster forms of NumPy's array operations."""

import numpy as np
import pytest

from edge_runtime.core.arrays import compute_finite_mask, compute_median, select_pixels


@pytest.mark.parametrize("shape", [(1,), (2,), (1001,), (3, 500), (3, 501), (50_000,), (2, 50_001)])
def test_median_equals_numpy(shape):
    values = np.random.default_rng(0).normal(size=shape).astype(np.float32)
    np.testing.assert_array_equal(compute_median(values), np.median(values, axis=-1))


@pytest.mark.parametrize("period", [1, 2, 3, 25, 50_000])
def test_median_is_exact_where_a_sample_misleads(period):
    values = (np.arange(50_000) % period).astype(np.float32)
    assert compute_median(values) == np.median(values)


def test_finite_pixels_are_selected_in_order():
    planes = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    planes[0, 0, 1] = np.nan
    planes[1, 2, 3] = -np.inf
    actual = select_pixels(planes, compute_finite_mask(planes))
    np.testing.assert_array_equal(actual, planes[:, np.isfinite(planes).all(axis=0)])
