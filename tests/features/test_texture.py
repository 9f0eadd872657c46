"""Tests of the GLCM textures, with scikit-image as the oracle."""

import numpy as np
import pytest
from skimage.feature import graycomatrix, graycoprops

from edge_runtime.features.texture import STATISTICS, TextureSettings, compute_textures


@pytest.mark.slow
@pytest.mark.parametrize(
    ("window", "offset", "levels"),
    [(3, (1, 1), 64), (3, (0, 1), 4), (5, (2, -1), 16), (7, (-1, 0), 256), (15, (1, 1), 256)],
)
def test_textures_match_scikit_image(window, offset, levels):
    grey = np.random.default_rng(window).integers(levels, size=(window + 3, window + 4))
    grey[:window, :window] = levels - 1  # a flat window, at the top of the scale
    settings = TextureSettings(ranges={"nir": (0, 1)}, window=window, offset=offset, levels=levels)
    actual = compute_textures(((grey + 0.5) / levels).astype(np.float32), "nir", settings, STATISTICS)
    for row, column in np.ndindex(4, 5):
        patch = grey[row : row + window, column : column + window]
        matrix = graycomatrix(patch, [np.hypot(*offset)], [np.arctan2(*offset)], levels, symmetric=True, normed=True)
        expected = [graycoprops(matrix, name.replace("second_moment", "ASM"))[0, 0] for name in STATISTICS]
        np.testing.assert_allclose(actual[:, row + window // 2, column + window // 2], expected, rtol=2e-5, atol=2e-6)


def test_incomplete_window_gives_nan():
    image = np.full((7, 7), 0.3, np.float32)
    image[2, 2] = np.nan
    expected = np.ones((7, 7), bool)
    expected[1:-1, 1:-1] = False
    expected[1:4, 1:4] = True
    actual = compute_textures(image, "nir", TextureSettings(ranges={"nir": (0, 1)}), ["entropy", "mean"])
    np.testing.assert_array_equal(np.isnan(actual), [expected, expected])


def test_grey_levels_use_configured_range():
    settings = TextureSettings(ranges={"nir": (0, 0.8)})
    means = [
        compute_textures(np.full((3, 3), level, np.float32), "nir", settings, ["mean"])[0, 1, 1]
        for level in (-1, 0.41, 5)
    ]
    assert means == [0, 32, 63]


@pytest.mark.parametrize("offset", [(1, 1), (-1, 2)])
def test_textures_do_not_depend_on_the_image_bounds(offset):
    image = np.random.default_rng(0).random((70, 53), np.float32)  # several chunks, which end within rows
    image[20:50] = np.nan
    settings = TextureSettings(ranges={"nir": (0, 1)}, offset=offset, levels=4)
    whole = compute_textures(image, "nir", settings, STATISTICS)
    part = compute_textures(image[7:, 5:-9], "nir", settings, STATISTICS)
    np.testing.assert_array_equal(part[:, 1:-1, 1:-1], whole[:, 8:-1, 6:-10])
    assert np.isfinite(whole[:, 51:-1, 1:-1]).all()
