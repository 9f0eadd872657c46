"""A capture with its calibration and band alignment, which can be resampled to reflectance on any grid."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_runtime.core.windows import Window
from edge_runtime.sensors.alignment.aligner import Alignment
from edge_runtime.sensors.alignment.warp import warp_signal
from edge_runtime.sensors.capture import Capture


@dataclass(frozen=True, eq=False)
class CalibratedCapture:
    """A capture with its calibration and its alignment.

    `scales` convert each band's signal to reflectance. `saturation` is the largest saturated fraction of any band.
    """

    capture: Capture
    scales: Sequence[float]
    alignment: Alignment
    saturation: float

    def warp_bands(
        self,
        to_frame: np.ndarray,
        window: Window,
        bands: Sequence[int],
        heights: np.ndarray | None = None,
        radial_term: float = 0.0,
    ) -> np.ndarray:
        """Return reflectance (band, row, column) in `window` of a grid.

        `to_frame` takes the grid's (column, row, 1) to the reference band's undistorted pixels. With `heights` for
        each pixel of `window`, it takes (column, row, 1, height). `radial_term` is added to each lens's k1.
        """
        values = np.empty((len(bands), *window.shape), np.float32)
        for plane, band in zip(values, bands, strict=True):
            to_rays = self.alignment.to_rays[band] @ to_frame
            warp_signal(self.capture.frames[band], to_rays, window, self.scales[band], plane, heights, radial_term)
        return values

    def read_downsampled(self, column_count: int) -> np.ndarray:
        """Return all bands of the whole frame, sampled on a grid of square pixels that is `column_count` wide."""
        rows, columns = self.capture.reference.shape
        step = columns / column_count
        to_frame = np.array([[step, 0, (step - 1) / 2], [0, step, (step - 1) / 2], [0, 0, 1]])
        return self.warp_bands(to_frame, Window(0, round(rows / step), 0, column_count), range(len(self.scales)))
