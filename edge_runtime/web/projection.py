"""Places a map in Web Mercator, the page's coordinate system, and cuts it into the tiles that Leaflet requests."""

import math
from typing import NamedTuple

import numpy as np
import shapely
from affine import Affine

from edge_runtime.core.geodesy import convert_pixels_to_degrees, unwrap_longitudes
from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import Window

TILE_SIZE = 256  # pixels
MAX_ZOOM = 32
_FIT_MARGIN_PIXELS = 64  # exceeds the error of one affine transform over a whole field
# An image with no position lies at latitude and longitude 0, where Web Mercator does not distort it.
_UNREFERENCED_NATIVE_ZOOM = 20
_UNREFERENCED_DEGREES_PER_PIXEL = 360 / (TILE_SIZE * 2**_UNREFERENCED_NATIVE_ZOOM)


class TileIndex(NamedTuple):
    """A tile of the XYZ scheme. `x` continues beyond the antimeridian."""

    zoom: int
    x: int
    y: int


class TileWindow(NamedTuple):
    """The part of an image that a tile shows."""

    window: Window
    tile_to_image: Affine  # between pixel coordinates, whose integers are the corners of pixels


class GridProjection:
    """Converts between the pixels of `grid` and the page's longitudes and latitudes.

    Longitudes are continuous over the grid, so they may exceed ±180°. If the grid is not georeferenced, they are a
    stand-in, in which it is upright and `size` pixels wide and high. By default, that is its own size.
    """

    def __init__(self, grid: Grid, size: tuple[int, int] | None = None) -> None:
        self._grid = grid
        self.is_georeferenced = bool(grid.compute_corners())
        width, height = grid.shape[::-1]
        self._stand_in_scale = _UNREFERENCED_DEGREES_PER_PIXEL * np.divide(size or (width, height), (width, -height))
        centre = np.array([width / 2, height / 2])
        self._centre_longitude = convert_pixels_to_degrees(grid, centre)[0, 0] if self.is_georeferenced else 0.0
        self._world_to_pixels = self._fit_transform(Window.from_shape(grid.shape))

    @property
    def native_zoom(self) -> float:
        """The zoom at which a pixel of the grid is as large as one of a tile."""
        return math.log2(math.sqrt(abs(self._world_to_pixels.determinant)) / TILE_SIZE)

    @property
    def pixel_degrees(self) -> float:
        """The width of a pixel of the grid in degrees of longitude."""
        return float(360 / (TILE_SIZE * 2**self.native_zoom))

    def convert_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Convert `pixels`, an (n, 2) array of (column, row), to (longitude, latitude)."""
        if not self.is_georeferenced:
            return np.asarray(pixels * self._stand_in_scale)
        return shapely.get_coordinates(
            self.convert_shapes(shapely.points(convert_pixels_to_degrees(self._grid, pixels)))
        )

    def convert_shapes(self, shapes: np.ndarray) -> np.ndarray:
        """Convert `shapes` from WGS 84, or from pixels if the grid is not georeferenced, to the page's degrees."""
        if self.is_georeferenced:
            return np.asarray(unwrap_longitudes(shapes, self._centre_longitude))
        return np.asarray(shapely.transform(shapes, self.convert_pixels))

    def find_pixel(self, longitude: float, latitude: float) -> tuple[int, int] | None:
        """Return the row and column at a position, or None if it is outside the grid."""
        world_point = tuple(_convert_degrees_to_world(np.array([[longitude, latitude]]))[0])
        column, row = self._world_to_pixels @ world_point
        nearby_window = self._clip_window(np.array([[column, row]]))
        if nearby_window is None:
            return None
        column, row = map(math.floor, self._fit_transform(nearby_window) @ world_point)
        row_count, column_count = self._grid.shape
        return (row, column) if 0 <= row < row_count and 0 <= column < column_count else None

    def find_tile_window(self, tile: TileIndex) -> TileWindow | None:
        """Return the part of the grid that `tile` shows, or None if it shows none.

        The transform is fitted to that part alone: one for a whole field would be out by decimetres.
        """
        tile_to_world = Affine.scale(2.0**-tile.zoom) @ Affine.translation(tile.x, tile.y) @ Affine.scale(1 / TILE_SIZE)
        corners = _get_corners(Window.from_shape((TILE_SIZE, TILE_SIZE)))
        nearby_window = self._clip_window(np.column_stack(self._world_to_pixels @ tile_to_world @ corners.T))
        if nearby_window is None:
            return None
        tile_to_image = self._fit_transform(nearby_window) @ tile_to_world
        window = self._clip_window(np.column_stack(tile_to_image @ corners.T), margin=1)
        return None if window is None else TileWindow(window, tile_to_image)

    def compute_bounds(self) -> list[float]:
        """Return the west, south, east and north limits of the grid, in the page's degrees."""
        corners = self.convert_pixels(_get_corners(Window.from_shape(self._grid.shape)))
        return [*corners.min(axis=0).tolist(), *corners.max(axis=0).tolist()]

    def _clip_window(self, pixels: np.ndarray, margin: int = _FIT_MARGIN_PIXELS) -> Window | None:
        """Return the part of the grid within `margin` of the bounding box of `pixels`, or None if there is none."""
        size = self._grid.shape[::-1]
        left, top = np.clip(np.floor(pixels.min(axis=0)) - margin, 0, size).astype(int).tolist()
        right, bottom = np.clip(np.ceil(pixels.max(axis=0)) + margin, 0, size).astype(int).tolist()
        return Window(top, bottom, left, right) if right > left and bottom > top else None

    def _fit_transform(self, window: Window) -> Affine:
        """Return the affine transform from world coordinates to pixels that fits the corners of `window` best."""
        corners = _get_corners(window)
        world_corners = _convert_degrees_to_world(self.convert_pixels(corners))
        world_centre = world_corners.mean(axis=0)
        centre = corners.mean(axis=0)
        matrix, *_ = np.linalg.lstsq(world_corners - world_centre, corners - centre)
        linear_part = Affine(matrix[0, 0], matrix[1, 0], 0, matrix[0, 1], matrix[1, 1], 0)
        return Affine.translation(*centre) @ linear_part @ Affine.translation(*-world_centre)


def _get_corners(window: Window) -> np.ndarray:
    return np.array([(x, y) for x in (window.left, window.right) for y in (window.top, window.bottom)], float)


def _convert_degrees_to_world(positions: np.ndarray) -> np.ndarray:
    """Convert (longitude, latitude) to Web Mercator, scaled so that the world spans 0 to 1 eastwards and southwards."""
    longitudes, latitudes = np.radians(positions).T
    return 0.5 + np.column_stack([longitudes, -np.arcsinh(np.tan(latitudes))]) / (2 * math.pi)
