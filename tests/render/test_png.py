"""The PNG encoders for large images and for slow links."""

import cv2
import numpy as np
import pytest

from edge_runtime.render.png import encode_bgr_png, encode_palette_png


@pytest.mark.parametrize("shape", [(1, 1), (37, 1), (50, 73), (200, 9)])
def test_png_decodes_to_same_image(shape):
    image = np.random.default_rng(0).integers(0, 256, (*shape, 3), np.uint8)[::-1]
    decoded = cv2.imdecode(np.frombuffer(encode_bgr_png(image), np.uint8), cv2.IMREAD_UNCHANGED)
    np.testing.assert_array_equal(decoded, image)


def test_palette_png_merges_only_similar_colours():
    rng = np.random.default_rng(0)
    image = rng.choice(rng.integers(0, 16, (200, 3), np.uint8), (50, 73)) * 16 + rng.integers(
        0, 16, (50, 73, 3), np.uint8
    )
    decoded = cv2.imdecode(np.frombuffer(encode_palette_png(image), np.uint8), cv2.IMREAD_COLOR)
    np.testing.assert_array_equal(decoded >> 4, image >> 4)
