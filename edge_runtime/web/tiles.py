"""Renders the tiles of a map, and of the picture of the ground under it."""

import math
from pathlib import Path

import cv2
import numpy as np
from affine import Affine

from edge_runtime.core.windows import Shape, Window
from edge_runtime.io.raster.datasets import convert_read_errors, open_raster
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.planes import COVER, ESTIMATE, FLAGS
from edge_runtime.mapping.preview import apply_colormap
from edge_runtime.render import true_colour
from edge_runtime.render.drawing import encode_png
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.orthomosaic import open_orthomosaic
from edge_runtime.web.projection import TILE_SIZE, GridProjection, TileIndex, TileWindow

_EXPOSURE_SAMPLE_SIZE = 400  # pixels along the longer side
_GROUND_OVERSAMPLING = 2  # against aliasing, in a file without overviews
_WEBP_QUALITY = 85
_OPAQUE = 255


def render_map_tile(
    map_file: MapFile,
    projection: GridProjection,
    tile: TileIndex,
    colour_range: tuple[float, float],
    *,
    is_over_ground: bool,
) -> bytes | None:
    """Return a PNG of `tile`, or None if it is outside the map.

    The colour scale spans `colour_range`, which is in the map's unit. Pixels without data are transparent, and with
    `is_over_ground`, so are those without plants.
    """
    tile_window = projection.find_tile_window(tile)
    if tile_window is None:
        return None
    band_numbers = [ESTIMATE + 1, FLAGS + 1, COVER + 1]
    shape = len(band_numbers), *_compute_read_shape(tile_window)
    with map_file.open_dataset() as dataset:
        estimates, flags, cover = dataset.read(band_numbers, window=tile_window.window.ranges, out_shape=shape)
    low, high = colour_range
    colours = apply_colormap(estimates, flags, map_file.summary.model_copy(update={"p02": low, "p98": high}))
    image = _add_alpha(colours, np.isfinite(estimates if is_over_ground else cover))
    return encode_png(_warp_to_tile(image, tile_window, cv2.INTER_NEAREST))


class GroundPicture:
    """The reflectance file `path` in true colour, with one exposure for all tiles. It keeps no file open.

    If it is not georeferenced, it covers the same area as its map, which is `map_size` pixels wide and high.
    """

    def __init__(self, path: Path, map_size: tuple[int, int]) -> None:
        scene = open_orthomosaic([path], InputOptions())
        self._path = path
        self._colour_bands = true_colour.select_colour_bands(scene)
        self.projection = GridProjection(scene.grid, map_size)
        step = max(1, max(scene.grid.shape) / _EXPOSURE_SAMPLE_SIZE)
        whole_window = Window.from_shape(scene.grid.shape)
        sample = self._read_channels(whole_window, _divide_shape(scene.grid.shape, step))
        self._white_level = true_colour.compute_white_level(sample)

    def render_tile(self, tile: TileIndex) -> bytes | None:
        """Return a WebP image of `tile` that is transparent where there is no data, or None if it is outside."""
        tile_window = self.projection.find_tile_window(tile)
        if tile_window is None:
            return None
        channels = self._read_channels(tile_window.window, _compute_read_shape(tile_window, _GROUND_OVERSAMPLING))
        colours = true_colour.encode_for_display(channels, self._white_level)
        image = _add_alpha(colours, np.isfinite(channels).any(axis=2))
        image = cv2.resize(image, _compute_read_shape(tile_window)[::-1], interpolation=cv2.INTER_AREA)
        tile_image = _warp_to_tile(image, tile_window, cv2.INTER_LINEAR)
        return cv2.imencode(".webp", tile_image, [cv2.IMWRITE_WEBP_QUALITY, _WEBP_QUALITY])[1].tobytes()

    def _read_channels(self, window: Window, shape: Shape) -> np.ndarray:
        """Return the linear float16 (row, column, channel) of `window`, reduced to `shape`."""
        indices = list(self._colour_bands.indices)
        with convert_read_errors(self._path), open_raster(self._path, driver="GTiff") as dataset:
            band_numbers = [index + 1 for index in indices]
            raw_values = dataset.read(band_numbers, window=window.ranges, out_shape=(len(indices), *shape), masked=True)
            scales, offsets = np.array([dataset.scales, dataset.offsets], np.float32)[:, indices, None, None]
        reflectance = raw_values.astype(np.float32).filled(np.nan) * scales + offsets
        return self._colour_bands.compose_channels(reflectance).astype(np.float16)


def _compute_read_shape(tile_window: TileWindow, oversampling: int = 1) -> Shape:
    """Return the shape at which to read the window: its own, or less if the tile has fewer pixels."""
    step = math.sqrt(abs(tile_window.tile_to_image.determinant)) / oversampling
    return _divide_shape(tile_window.window.shape, max(1, step))


def _divide_shape(shape: Shape, step: float) -> Shape:
    return math.ceil(shape[0] / step), math.ceil(shape[1] / step)


def _add_alpha(colours: np.ndarray, is_opaque: np.ndarray) -> np.ndarray:
    return np.dstack([colours, is_opaque.astype(np.uint8) * _OPAQUE])


def _warp_to_tile(image: np.ndarray, tile_window: TileWindow, interpolation: int) -> np.ndarray:
    """Resample `image`, which covers the window at any resolution, to the tile's pixels."""
    window = tile_window.window
    row_scale, column_scale = np.divide(image.shape[:2], window.shape).tolist()
    to_image = Affine.scale(column_scale, row_scale) @ Affine.translation(-window.left, -window.top)
    # OpenCV's integer coordinates are the centres of pixels.
    transform = Affine.translation(-0.5, -0.5) @ to_image @ tile_window.tile_to_image @ Affine.translation(0.5, 0.5)
    matrix = np.reshape(transform[:6], (2, 3))
    return cv2.warpAffine(image, matrix, (TILE_SIZE, TILE_SIZE), flags=interpolation | cv2.WARP_INVERSE_MAP)
