"""Raw captures as scenes. Pixels are calibrated and warped only when a window is read."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np
from affine import Affine
from rasterio.crs import CRS

from edge_runtime.core.scene import Grid, OverlapObservations, Scene, SceneMetadata
from edge_runtime.core.windows import Window
from edge_runtime.flight.bilinear_field import BilinearField
from edge_runtime.flight.camera import Camera
from edge_runtime.flight.frame_selection import FrameSelector
from edge_runtime.flight.surface import Surface
from edge_runtime.sensors.alignment.warp import read_raw_signal
from edge_runtime.sensors.calibrated_capture import CalibratedCapture
from edge_runtime.sensors.capture import Capture

_SELECTION_PIXELS = 8  # a mosaic takes each square of this side from one frame


class UnwarpedScene(Scene):
    """Each band of a capture on its file's own pixels. `scales` turn signal into reflectance."""

    def __init__(self, capture: Capture, scales: Sequence[float], metadata: SceneMetadata) -> None:
        super().__init__(capture.bands, Grid(capture.reference.shape), metadata, files=capture.paths)
        self.capture = capture
        self._scales = scales

    def read_window(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        return np.array([read_raw_signal(self.capture.frames[band], window, self._scales[band]) for band in bands])


class FrameScene(Scene):
    """A capture that is not georeferenced, on its reference band's undistorted pixels."""

    def __init__(
        self, source: CalibratedCapture, gains: BilinearField | None, pixel_size: float | None, metadata: SceneMetadata
    ) -> None:
        grid = Grid(source.capture.reference.shape, pixel_size=pixel_size)
        super().__init__(source.capture.bands, grid, metadata, files=source.capture.paths)
        self.source = source
        self._gains = gains

    def read_window(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        values = self.source.warp_bands(np.eye(3), window, bands)
        if self._gains:
            self._gains.multiply_into(values, window, bands)
        return values


class MosaicFrame(NamedTuple):
    """One capture of a mosaic, with its camera and its radiometric gains."""

    source: CalibratedCapture
    camera: Camera
    gains: BilinearField | None  # on the mosaic's grid


class MosaicScene(Scene):
    """Frames projected through `surface`. `selector` chooses among several; a single frame needs none.

    Pixels are not averaged between frames, as parallax would mix one frame's leaves with another's soil.
    """

    def __init__(
        self,
        frames: Sequence[MosaicFrame],
        surface: Surface,
        selector: FrameSelector | None,
        grid: Grid,
        metadata: SceneMetadata,
        overlaps: OverlapObservations | None,
    ) -> None:
        files = [path for frame in frames for path in frame.source.capture.paths]
        super().__init__(frames[0].source.capture.bands, grid, metadata, files=files, overlaps=overlaps)
        assert grid.transform is not None
        self.frames = frames
        self._selector = selector
        self._heights = BilinearField.from_lattice(surface.heights[None], surface.lattice, grid)
        self._to_ground = grid.transform @ Affine.translation(0.5, 0.5)
        size, _, west, _, _, north = self._to_ground[:6]
        to_ground = np.array([[size, 0, west, 0], [0, -size, north, 0], [0, 0, 0, 1], [0, 0, 1, 0]])
        self._to_frames = [frame.camera.projection @ to_ground for frame in frames]

    def read_window(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        if self._selector is None:
            return self._read_frame(0, window, bands)
        values = np.full((len(bands), *window.shape), np.nan, np.float32)
        aligned = window.align_to_step(_SELECTION_PIXELS)
        selected = self._select_frames(self._selector, aligned)
        for index in np.flatnonzero(np.bincount(selected.ravel() + 1)[1:]).tolist():
            square_mask = selected == index
            pixel_mask = square_mask.repeat(_SELECTION_PIXELS, axis=1).repeat(_SELECTION_PIXELS, axis=0)
            pixel_mask = pixel_mask[window.to_relative(aligned).slices]
            left, top, width, height = cv2.boundingRect(pixel_mask.view(np.uint8))
            part = Window(window.top + top, window.top + top + height, window.left + left, window.left + left + width)
            slices = part.to_relative(window).slices
            np.copyto(values[:, *slices], self._read_frame(index, part, bands), where=pixel_mask[slices])
        return values

    def _read_frame(self, index: int, window: Window, bands: Sequence[int]) -> np.ndarray:
        frame = self.frames[index]
        heights = self._heights.read_plane(window)
        values = frame.source.warp_bands(self._to_frames[index], window, bands, heights, frame.camera.radial_term)
        if frame.gains:
            frame.gains.multiply_into(values, window, bands)
        return values

    def _select_frames(self, selector: FrameSelector, squares: Window) -> np.ndarray:
        """Return the frame index or -1 of each square of `squares`, a window aligned to `_SELECTION_PIXELS`."""
        centre = (_SELECTION_PIXELS - 1) / 2
        columns = np.arange(squares.left, squares.right, _SELECTION_PIXELS) + centre
        rows = np.arange(squares.top, squares.bottom, _SELECTION_PIXELS) + centre
        size, _, west, _, _, north = self._to_ground[:6]
        return selector.select_frames(west + size * columns, north - size * rows)


def build_covering_grid(corners: np.ndarray, pixel_size: float, crs: CRS) -> Grid:
    """Return the north-up grid around `corners` (..., 2), with `pixel_size` rounded to three digits."""
    size = float(f"{pixel_size:.3g}")
    west, south = np.floor(corners.reshape(-1, 2).min(axis=0) / size)
    east, north = np.ceil(corners.reshape(-1, 2).max(axis=0) / size)
    return Grid((int(north - south), int(east - west)), crs, Affine(size, 0, west * size, 0, -size, north * size), size)
