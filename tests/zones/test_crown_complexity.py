"""The work of splitting touching crowns, counted and not timed."""

import sys
from collections import Counter

import cv2
import numpy as np

from edge_runtime.zones.detection.crowns import split_components

RASTER_OPERATIONS = ["connectedComponents", "connectedComponentsWithStats", "distanceTransformWithLabels", "dilate"]


def count_work(crowns_per_row, monkeypatch):
    """Return the function calls and the pixels given to OpenCV, for a square of crowns that all touch."""
    counts = Counter()

    def wrap_operation(operation):
        def count_pixels(image, *arguments, **options):
            counts["pixels"] += image.size
            return operation(image, *arguments, **options)

        return count_pixels

    def count_call(_frame, event, _argument):
        counts["calls"] += event in ("call", "c_call")

    south, east = np.mgrid[: crowns_per_row * 16, : crowns_per_row * 16] + 0.5
    mask = np.hypot(east % 16 - 8, south % 16 - 8) < 8.4
    with monkeypatch.context() as patch:
        for name in RASTER_OPERATIONS:
            patch.setattr(cv2, name, wrap_operation(getattr(cv2, name)))
        sys.setprofile(count_call)
        try:
            (component,) = split_components(mask)
        finally:
            sys.setprofile(None)
    assert len(component.pieces) == crowns_per_row**2
    return counts


def test_work_is_linear_in_the_crown_count(monkeypatch):
    small = count_work(8, monkeypatch)
    large = count_work(24, monkeypatch)
    # There are 9 times as many crowns, so quadratic work would grow 81 times.
    assert 0 < large["pixels"] < 11 * small["pixels"]
    assert 0 < large["calls"] < 11 * small["calls"]
