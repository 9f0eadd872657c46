"""Encodes an image for a notebook, which stores it in its own file."""

import cv2
import numpy as np

INLINE_IMAGE_SIZE = 560  # pixels along the longer side, before a legend is added
_MAX_WIDTH = 800  # pixels; the legend of a preview is still legible at this width
_JPEG_OPTIONS = (cv2.IMWRITE_JPEG_QUALITY, 85, cv2.IMWRITE_JPEG_SAMPLING_FACTOR, cv2.IMWRITE_JPEG_SAMPLING_FACTOR_444)


def encode_inline_image(image: np.ndarray | bytes) -> bytes:
    """Return a BGR image or a PNG as a JPEG of bounded width."""
    pixels = cv2.imdecode(np.frombuffer(image, np.uint8), cv2.IMREAD_COLOR) if isinstance(image, bytes) else image
    assert pixels is not None
    height, width = pixels.shape[:2]
    if width > _MAX_WIDTH:
        size = _MAX_WIDTH, max(1, height * _MAX_WIDTH // width)
        pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA)
    _, jpeg = cv2.imencode(".jpg", pixels, _JPEG_OPTIONS)
    return jpeg.tobytes()
