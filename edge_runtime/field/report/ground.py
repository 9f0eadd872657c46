"""The picture of the ground under a report's figures."""

from pathlib import Path

import cv2
import numpy as np
from affine import Affine

from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import compute_pixel_transform
from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import Shape, make_tiles
from edge_runtime.inputs.loading import open_scenes
from edge_runtime.io.outputs import get_ground_image_path
from edge_runtime.io.raster.raster_file import RasterFile
from edge_runtime.mapping.ground_preview import read_ground_image
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.render.drawing import BACKGROUND_COLOUR
from edge_runtime.render.thumbnail import Thumbnail
from edge_runtime.sensors.options import InputOptions

_TILE_SHAPE = (1024, 1024)


def load_ground_image(map_file: MapFile, shape: Shape, image_path: Path | None) -> np.ndarray | None:
    """Return the ground of `map_file` as a BGR image of `shape`.

    It is drawn from the reflectance image `image_path`, or else taken from the map's own ``.ground.png``. Without
    either, the result is None.

    Raises
    ------
    InputError
        If `image_path` cannot be read, or does not show the map's ground.
    """
    if image_path is None:
        image = read_ground_image(get_ground_image_path(map_file.path), map_file.grid)
        return None if image is None else _resize_image(image, shape)
    scenes = open_scenes([image_path], InputOptions())
    if len(scenes) != 1:
        raise InputError(f"--ground {image_path} holds {len(scenes)} scenes; expected one")
    (scene,) = scenes
    # A co-registered map has another grid than its file, and its image moves with it.
    to_map = _compute_image_transform(scene.grid, RasterFile(map_file.path).grid, image_path)
    thumbnail = Thumbnail(scene)
    bands = thumbnail.colour_bands.indices
    for window in make_tiles(scene.grid.shape, _TILE_SHAPE):
        thumbnail.add_window(window, bands, scene.read_window(window, bands))
    image = thumbnail.render_image()
    to_scene = Affine.scale(*np.divide(scene.grid.shape, image.shape[:2])[::-1])
    to_output = Affine.scale(*np.divide(shape, map_file.grid.shape)[::-1])
    # OpenCV's coordinates are those of pixel centres.
    transform = Affine.translation(-0.5, -0.5) @ to_output @ to_map @ to_scene @ Affine.translation(0.5, 0.5)
    warped = cv2.warpAffine(image, np.reshape(transform[:6], (2, 3)), shape[::-1], borderValue=BACKGROUND_COLOUR)
    if (warped == BACKGROUND_COLOUR).all():
        raise InputError(f"--ground {image_path} does not overlap {map_file.path}; expected an image of the same field")
    return warped


def _compute_image_transform(image_grid: Grid, map_grid: Grid, image_path: Path) -> Affine:
    """Return the transform from the image's pixels to the map's."""
    if image_grid.compute_corners() and map_grid.compute_corners():
        return compute_pixel_transform(image_grid, map_grid)
    if image_grid.shape != map_grid.shape:
        raise InputError(
            f"--ground {image_path} has {image_grid.shape} pixels and the map has {map_grid.shape}; without a "
            "georeference in both, they must be equal"
        )
    return Affine.identity()


def _resize_image(image: np.ndarray, shape: Shape) -> np.ndarray:
    is_reduced = shape[0] < image.shape[0]
    return cv2.resize(image, shape[::-1], interpolation=cv2.INTER_AREA if is_reduced else cv2.INTER_LINEAR)
