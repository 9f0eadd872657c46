"""A reduced colour image of a scene, accumulated from the windows that another pass reads."""

from collections.abc import Iterator, Sequence

import cv2
import numpy as np

from edge_runtime.core.area_means import AxisWeights, add_area_means
from edge_runtime.core.scene import MaskedStrip, Scene
from edge_runtime.core.windows import Window
from edge_runtime.render.true_colour import encode_for_display, select_colour_bands

MAX_THUMBNAIL_SIZE = 2000


class Thumbnail:
    """An image of the whole extent of `scene`, at most `max_size` pixels on its longer side."""

    def __init__(self, scene: Scene, max_size: int = MAX_THUMBNAIL_SIZE) -> None:
        self.grid = scene.grid
        self.colour_bands = select_colour_bands(scene)
        factor = max(1.0, max(scene.grid.shape) / max_size)
        rows, columns = (max(1, round(length / factor)) for length in scene.grid.shape)
        self._channels = np.full((rows, columns, 3), np.nan, np.float16)

    def add_window(self, window: Window, bands: Sequence[int], values: np.ndarray, core: Window | None = None) -> None:
        """Average a window into the image. Threads may add disjoint windows concurrently.

        Parameters
        ----------
        window : Window
            In the scene's pixels.
        bands : sequence of int
            The scene's band index for each plane of `values`. It includes all of `colour_bands.indices`.
        values : ndarray
            The reflectance of `window` as (band, row, column).
        core : Window, optional
            The part of `window` to add, in the scene's pixels. By default, all of it.
        """
        core = core or window
        target = self._scale_window(core)
        if min(target.shape) < 1:
            return
        axes = zip(core.to_relative(window).ranges, target.shape, window.shape, strict=True)
        rows, columns = (
            AxisWeights.from_edges(np.linspace(start, stop, cell_count + 1), pixel_count)
            for (start, stop), cell_count, pixel_count in axes
        )
        planes = np.zeros((len(self.colour_bands.indices), *target.shape), np.float32)
        for plane, band in zip(planes, self.colour_bands.indices, strict=True):
            add_area_means(values[bands.index(band)], rows, columns, plane)
        channels = self.colour_bands.compose_channels(planes)
        # OpenCV converts to float16 ten times as fast as NumPy.
        self._channels[target.slices] = cv2.addWeighted(channels, 1, channels, 0, 0, dtype=cv2.CV_16F)

    def render_image(self) -> np.ndarray:
        """Return the image as 8-bit (row, column, channel)."""
        return encode_for_display(self._channels)

    def _scale_window(self, window: Window) -> Window:
        row_scale, column_scale = np.divide(self._channels.shape[:2], self.grid.shape).tolist()
        return Window(
            round(window.top * row_scale),
            round(window.bottom * row_scale),
            round(window.left * column_scale),
            round(window.right * column_scale),
        )


class ThumbnailRecorder(Scene):
    """A view of `scene` whose reads also add the window `core` to `thumbnail`. Each read must contain `core`."""

    def __init__(self, scene: Scene, thumbnail: Thumbnail, core: Window) -> None:
        super().__init__(scene.bands, scene.grid, scene.metadata)
        self._scene = scene
        self._thumbnail = thumbnail
        self._core = core

    def read_window(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        """Return `bands` in `window`, and add the core of the window to the thumbnail."""
        all_bands = self._append_colour_bands(bands)
        values = self._scene.read_window(window, all_bands)
        self._thumbnail.add_window(window, all_bands, values, self._core)
        return values[: len(bands)]

    def iter_masked_strips(
        self, window: Window, mask: np.ndarray, bands: Sequence[int], plane_bands: Sequence[int]
    ) -> Iterator[MaskedStrip]:
        """Yield the wrapped scene's strips, and then add the core of `window` to the thumbnail."""
        colour_bands = self._thumbnail.colour_bands.indices
        colours = np.empty((len(colour_bands), *window.shape), np.float32)
        for strip in self._scene.iter_masked_strips(window, mask, bands, [*colour_bands, *plane_bands]):
            colours[:, *strip.window.to_relative(window).slices] = strip.planes[: len(colours)]
            yield strip._replace(planes=strip.planes[len(colours) :])
        self._thumbnail.add_window(window, colour_bands, colours, self._core)

    def _append_colour_bands(self, bands: Sequence[int]) -> list[int]:
        return [*bands, *(band for band in self._thumbnail.colour_bands.indices if band not in bands)]
