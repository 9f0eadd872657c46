"""A measurement of band offsets that is independent of the aligner: scikit-image's phase correlation of edges."""

import numpy as np
from skimage.filters import sobel
from skimage.registration import phase_cross_correlation


def measure_median_offset(first, second, patch_size=128):
    """Return the median offset in pixels between two bands, over a grid of patches that both cover."""
    taper = np.outer(np.hanning(patch_size), np.hanning(patch_size))
    offsets = []
    for top in np.linspace(0, first.shape[0] - patch_size, 9).astype(int):
        for left in np.linspace(0, first.shape[1] - patch_size, 11).astype(int):
            edges = [sobel(np.sqrt(band[top : top + patch_size, left : left + patch_size])) for band in (first, second)]
            if np.isnan(edges).mean() < 0.02:
                tapered_edges = [np.nan_to_num(edge - np.nanmean(edge)) * taper for edge in edges]
                shift = phase_cross_correlation(*tapered_edges, upsample_factor=50, normalization=None)[0]
                offsets.append(np.hypot(*shift))
    assert len(offsets) >= 15
    return float(np.median(offsets))
