"""The cache of decoded tiles."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_runtime.core.windows import make_tiles
from edge_runtime.io.raster.tile_cache import TileCache

IMAGE = np.random.default_rng(0).integers(0, 65_536, (3, 1100, 1300), np.uint16)
SHAPE = IMAGE.shape[1:]


def read_image(window, band_numbers):
    return IMAGE[:, *window.slices][list(band_numbers)]


@pytest.mark.slow
@given(
    st.sampled_from([(256, 256), (512, 512), (16, 48), (320, 128), (1, 1300), (70, 1300), SHAPE]),
    st.sampled_from([(256, 256), (512, 512), (300, 700), (128, 1300)]),
    st.integers(0, 50),
    st.booleans(),
)
def test_overlapping_windows_match_image(tile_shape, window_shape, margin, has_row_offset):
    tile_cache = TileCache(SHAPE, tile_shape, IMAGE.dtype)
    for window in make_tiles(SHAPE, window_shape, row_offset=margin if has_row_offset else 0):
        for band_numbers in ((2, 0), (0, 1)):
            values = tile_cache.read_window(read_image, window.expand_by_margin(margin, SHAPE), band_numbers)
            assert np.array_equal(values, read_image(window.expand_by_margin(margin, SHAPE), band_numbers))
            values[:] = -1  # the result must not alias the cache


def test_tile_is_decoded_once_when_row_exceeds_cache():
    shape = (1536, 4096)
    decode_counts = Counter()

    def decode(window, band_numbers):
        decode_counts[window] += 1
        return np.zeros((len(band_numbers), *window.shape), np.float32)

    tile_cache = TileCache(shape, (512, 512), np.dtype("float32"))
    for window in make_tiles(shape, (512, 512), row_offset=5):
        tile_cache.read_window(decode, window.expand_by_margin(5, shape), (1, 2, 3, 4, 5))
    assert decode_counts == Counter(make_tiles(shape, (512, 512)))


def test_cached_patches_are_reused_and_copied():
    shape = (2048, 2048)
    decode_counts = Counter()

    def decode(window, band_numbers):
        decode_counts[window] += 1
        return np.multiply.outer(
            band_numbers, np.full(window.shape, 1 + window.top + window.left / 512), dtype=np.float32
        )

    tile_cache = TileCache(shape, (512, 512), np.dtype("float32"))
    for tile in make_tiles(shape, (512, 512)):
        tile_cache.read_window(decode, tile.split_tiles((64, 64))[9], (1, 2, 3, 4, 5))[:] = np.nan
    for tile in make_tiles(shape, (512, 512)):
        values = tile_cache.read_window(decode, tile.split_tiles((64, 64))[9], (5, 2))
        np.testing.assert_array_equal(values[:, 7, 7], np.multiply((5, 2), 1 + tile.top + tile.left / 512))
    assert set(decode_counts.values()) == {1}
