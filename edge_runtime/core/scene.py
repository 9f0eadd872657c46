"""The `Scene`: calibrated bands that are read one window at a time. Every sensor's reader returns one."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from pathlib import Path
from typing import Annotated, Final, Literal, NamedTuple, Self

import numpy as np
from affine import Affine
from pydantic import GetPydanticSchema
from pydantic_core import core_schema
from rasterio.crs import CRS
from rasterio.warp import transform as transform_points

from edge_runtime.core.arrays import compute_finite_mask, select_pixels
from edge_runtime.core.bands import Band
from edge_runtime.core.diagnostics import Diagnostic, restore_diagnostic
from edge_runtime.core.errors import InputError
from edge_runtime.core.position_accuracy import PositionAccuracy
from edge_runtime.core.windows import Shape, Window, make_tiles, map_threaded

Radiometry = Literal["reflectance", "sensor-only", "unstated", "counts"]
# In JSON, a scene's diagnostic is its message. `StoredMetadata` contains the codes.
_MESSAGE_SCHEMA = core_schema.no_info_after_validator_function(
    restore_diagnostic, core_schema.str_schema(), serialization=core_schema.to_string_ser_schema()
)
SerialisableDiagnostic = Annotated[Diagnostic, GetPydanticSchema(lambda _type, _handler: _MESSAGE_SCHEMA)]

MAX_DIMENSION_PIXELS = 200_000
MAX_PIXELS = 10_000_000_000
_ROUNDING_TOLERANCE_PIXELS = 1e-9  # prevents a rounding error from adding a row or column

_WINDOW_PIXELS = 512 * 512
_MAX_WINDOW_VALUES = 8_000_000  # 32 MB of float32
_CACHED_VALUE_COUNT = 1_000_000  # 4 MB of float32
_MIN_WINDOW_SIZE = 32  # pixels
_MIN_STRIP_HEIGHT = 8  # rows
_MIN_STRIP_HEIGHT_MARGINS = 8  # bounds the fraction of a strip's rows that are read twice, as margin
_WINDOW_HEIGHT_STEP = 128  # rows

SAMPLE_PATCH_SIZE = 64  # pixels
_SAMPLE_PIXEL_COUNT = 250_000
_SAMPLE_PATCH_COUNT = 100
_MAX_PATCH_COUNT = 20_000  # bounds the search of a large scene, by enlarging its patches
_MIN_MATCHING_PATCH_COUNT = 8
_MAX_PIXELS_PER_MATCH = 50  # a patch matches a predicate if more than 1 in this many of its pixels do


def is_local_crs(crs: CRS | None) -> bool:
    """Return whether `crs` has a length unit but no position on the Earth, as that of a survey without GPS."""
    return bool(crs and not (crs.is_geographic or crs.is_projected))


def _get_local_pixel_size(crs: CRS, transform: Affine) -> float | None:
    """Return the pixel size in metres, or None for an unknown unit or for 1, which writers use as a placeholder."""
    unit_name, metres_per_unit = crs.units_factor
    size = math.sqrt(abs(transform.determinant))
    return None if unit_name == "unknown" or size in (0, 1) else float(f"{size * metres_per_unit:.4g}")


@dataclass(frozen=True)
class Grid:
    """The size and georeference of an image.

    Attributes
    ----------
    shape : tuple of int
        The numbers of rows and columns.
    crs : rasterio.crs.CRS or None
        The coordinate reference system, if known.
    transform : affine.Affine or None
        The transform from (column, row) to coordinates in `crs`, if known.
    pixel_size : float or None
        The width of a pixel on the ground in metres, if known.
    """

    shape: Shape
    crs: CRS | None = None
    transform: Affine | None = None
    pixel_size: float | None = None

    def __post_init__(self) -> None:
        if min(self.shape) < 1 or max(self.shape) > MAX_DIMENSION_PIXELS or math.prod(self.shape) > MAX_PIXELS:
            raise InputError(
                f"an image of {self.shape[1]} x {self.shape[0]} pixels is outside the limits of "
                f"{MAX_DIMENSION_PIXELS:,} per dimension and {MAX_PIXELS:,} in total"
            )

    @classmethod
    def from_georeference(cls, shape: Shape, crs: CRS | None, transform: Affine | None) -> Grid:
        """Return a grid whose pixel size is measured on the ground, at the image's centre.

        The size is not read from `transform`, since `crs` may be in degrees, feet or distorted metres.
        """
        valid_transform = None if transform is None or transform.is_identity else transform
        if not crs or transform is None:
            return cls(shape, crs or None, valid_transform)
        if is_local_crs(crs):
            return cls(shape, crs, valid_transform, _get_local_pixel_size(crs, transform))
        column = shape[1] / 2
        row = shape[0] / 2
        xs, ys = zip(*(transform @ (column + dx, row + dy) for dx, dy in ((0, 0), (1, 0), (0, 1))), strict=True)
        origin, right, below = np.array(transform_points(crs, "EPSG:4978", xs, ys, [0, 0, 0])).T  # geocentric metres
        area = np.linalg.norm(np.cross(right - origin, below - origin))
        return cls(shape, crs, transform, float(f"{math.sqrt(area):.4g}"))

    def scale_pixel_size(self, factor: float) -> Grid:
        """Return a grid of the same extent, with pixels `factor` times as wide."""
        rows, columns = (math.ceil(length / factor - _ROUNDING_TOLERANCE_PIXELS) for length in self.shape)
        return replace(
            self,
            shape=(rows, columns),
            transform=self.transform @ Affine.scale(factor) if self.transform else None,
            pixel_size=self.pixel_size * factor if self.pixel_size else None,
        )

    def crop_to_window(self, window: Window) -> Grid:
        """Return the grid of the pixels in `window`."""
        transform = self.transform and self.transform @ Affine.translation(window.left, window.top)
        return replace(self, shape=window.shape, transform=transform)

    def compute_bounds(self) -> dict[str, float]:
        """Return the west, south, east and north bounds in degrees, or {} if the grid is not georeferenced."""
        corners = self.compute_corners()
        if not corners:
            return {}
        longitudes, latitudes = zip(*corners, strict=True)
        return {"west": min(longitudes), "south": min(latitudes), "east": max(longitudes), "north": max(latitudes)}

    def compute_corners(self) -> list[tuple[float, float]] | None:
        """Return the (longitude, latitude) of the top left, bottom left, bottom right and top right corners.

        Return None if the grid is not georeferenced.
        """
        if not self.crs or not self.transform or not (self.crs.is_geographic or self.crs.is_projected):
            return None
        rows, columns = self.shape
        xs, ys = zip(*(self.transform @ xy for xy in ((0, 0), (0, rows), (columns, rows), (columns, 0))), strict=True)
        return list(zip(*transform_points(self.crs, "EPSG:4326", xs, ys), strict=True))


@dataclass(frozen=True)
class SceneMetadata:
    """The origin, calibration and quality of a scene. The field names are stored in reflectance files."""

    source: str
    radiometry: Radiometry
    calibration: str
    captured_at: datetime | None = None
    cautions: tuple[SerialisableDiagnostic, ...] = ()
    level_known: bool = True  # False where only the ratios between bands are calibrated
    close_range: bool = False  # single leaves on a stage, as opposed to a canopy from above
    simulated: bool = False
    dead_bands: tuple[int, ...] = ()  # indices of bands that are NaN throughout
    bands_aligned: bool = True
    alignment_error: float | None = None
    saturation: float | None = None  # the largest fraction of saturated pixels in any band
    light_change: float | None = None  # a factor, since the panel shot or the capture before
    tilt: float | None = None  # degrees from straight down
    placement: str | None = None  # how a raw capture was georeferenced, and how accurately
    position_accuracy: PositionAccuracy | None = None  # of georeferenced raw captures
    view_angle: str | None = None  # the view-angle correction of a raw capture
    position: tuple[float, float] | None = None  # a raw capture's longitude and latitude
    panel: tuple[float, ...] | None = None  # the reflectance that each band was calibrated with
    fingerprint: str | None = None  # identifies an image of unstated calibration


class OverlapObservations(NamedTuple):
    """The mean plant reflectance in ground cells that several frames cover.

    `uncorrected` and `corrected` have the shape (band, observation). `cell_metres` is the width of a cell.
    """

    cell_indices: np.ndarray  # each observation's cell, numbered from 0
    uncorrected: np.ndarray
    corrected: np.ndarray
    cell_metres: float


class MaskedStrip(NamedTuple):
    """The float32 values of `window`: (band, pixel) `pixels` within a mask, and whole (band, row, column) `planes`."""

    window: Window
    pixels: np.ndarray
    planes: np.ndarray


class Scene(ABC):
    """Bands on one grid. NaN marks no-data and saturation. No attribute changes after construction.

    Parameters
    ----------
    bands : sequence of Band
        In the order of the indices that `read_window` takes.
    grid : Grid
        The size and georeference.
    metadata : SceneMetadata
        The origin, calibration and diagnostics.
    files : sequence of Path
        The files that the scene is read from.
    overlaps : OverlapObservations, optional
        Repeated observations of the same ground, if the scene is a flight's mosaic.
    stored_in_rows : bool
        Whether wide windows read faster than square ones.
    stored_in_tiles : bool
        Whether a window reads faster if it ends on a tile boundary.
    sampling_threads : int or None
        The thread count of `sample_pixels`. More than 1 helps if each patch requires decoding a whole tile.
    """

    def __init__(
        self,
        bands: Sequence[Band],
        grid: Grid,
        metadata: SceneMetadata,
        *,
        files: Sequence[Path] = (),
        overlaps: OverlapObservations | None = None,
        stored_in_rows: bool = False,
        stored_in_tiles: bool = False,
        sampling_threads: int | None = 1,
    ) -> None:
        self.bands: Final = tuple(bands)
        self.grid: Final = grid
        self.metadata: Final = metadata
        self.files: Final = tuple(files)
        self.overlaps: Final = overlaps
        self.is_striped: Final = stored_in_rows
        self.is_tiled: Final = stored_in_tiles
        self.sampling_thread_count: Final = sampling_threads

    def copy_with(self, *, grid: Grid | None = None, metadata: SceneMetadata | None = None) -> Self:
        """Return a scene of the same pixels with another `grid` of the same shape, or other `metadata`."""
        duplicate = copy.copy(self)
        vars(duplicate).update(grid=grid or self.grid, metadata=metadata or self.metadata)
        return duplicate

    @property
    def valid_band_indices(self) -> list[int]:
        """The indices of the bands that have data, which excludes ``metadata.dead_bands``."""
        return [band for band in range(len(self.bands)) if band not in self.metadata.dead_bands]

    @abstractmethod
    def read_window(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        """Read the values of some bands in a window. This method is thread-safe.

        Parameters
        ----------
        window : Window
            The pixels to read, inside the grid.
        bands : sequence of int
            Indices into `Scene.bands`.

        Returns
        -------
        ndarray of float32, shape (band, row, column)
            A new array, with NaN for no-data and saturation.
        """

    def read_with_saturated(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        """Read like `read_window`, but saturated pixels may keep their clipped values. Use it for outlines only."""
        return self.read_window(window, bands)

    def iter_masked_strips(
        self, window: Window, mask: np.ndarray, bands: Sequence[int], plane_bands: Sequence[int]
    ) -> Iterator[MaskedStrip]:
        """Yield the strips of `window` from top to bottom, for a caller that reduces many bands to a few planes.

        A strip has the values of `bands` at the pixels of `mask`, which covers `window`, and all of `plane_bands`.
        It is small enough to stay in the CPU cache.
        """
        for strip in split_cached_strips(window, window.shape[1] * len(bands)):
            strip_mask = mask[strip.to_relative(window).slices]
            values, planes = np.split(self.read_window(strip, [*bands, *plane_bands]), [len(bands)])
            yield MaskedStrip(strip, select_pixels(values, strip_mask), planes)

    def read_shuffled_windows(self, windows: Sequence[Window], bands: Sequence[int]) -> Iterator[np.ndarray]:
        """Yield the values of `bands` in each of `windows`, in a seeded random order.

        The order prevents aliasing with crop rows, and spreads a partial read over a mostly empty mosaic.
        """
        order = np.random.default_rng(0).permutation(len(windows))
        return map_threaded(lambda index: self.read_window(windows[index], bands), order, self.sampling_thread_count)

    def sample_pixels(
        self, bands: Sequence[int], predicate: Callable[[np.ndarray], np.ndarray] | None = None
    ) -> np.ndarray:
        """Return a deterministic sample of valid pixels from patches all over the scene.

        Parameters
        ----------
        bands : sequence of int
            Indices into `Scene.bands`.
        predicate : callable, optional
            Maps pixels (band, pixel) to a mask. Sampling continues until several patches have such pixels, so that a
            small trial in a bare field is not missed.

        Returns
        -------
        ndarray of float32, shape (band, pixel)
            The sample, which does not depend on how the scene is later split into windows.
        """
        patch_shape = self._get_patch_shape()
        patches = make_tiles(self.grid.shape, patch_shape)
        pixel_count = min(len(patches), _SAMPLE_PATCH_COUNT) * math.prod(patch_shape)
        stride = max(1, pixel_count // _SAMPLE_PIXEL_COUNT) | 1
        samples: list[np.ndarray] = [np.empty((len(bands), 0), np.float32)]
        missing_match_count = _MIN_MATCHING_PATCH_COUNT if predicate else 0
        for values in self.read_shuffled_windows(patches, bands):
            pixels = np.ascontiguousarray(values.reshape(len(bands), -1)[:, ::stride])
            pixels = select_pixels(pixels, compute_finite_mask(pixels))
            is_match = False
            if predicate and missing_match_count > 0:
                is_match = bool(np.count_nonzero(predicate(pixels)) > pixels.shape[1] / _MAX_PIXELS_PER_MATCH)
            if pixels.size and (is_match or len(samples) <= _SAMPLE_PATCH_COUNT):
                samples.append(pixels)
            if is_match:
                missing_match_count -= 1
            if len(samples) > _SAMPLE_PATCH_COUNT and missing_match_count <= 0:
                break
        return np.concatenate(samples, axis=1)

    def _get_patch_shape(self) -> Shape:
        height, width = self.grid.shape
        if self.is_striped:
            return max(1, height // _MAX_PATCH_COUNT), width
        # A power of two, so that a patch is within one of the file's tiles.
        size = max(SAMPLE_PATCH_SIZE, 1 << math.isqrt(height * width // _MAX_PATCH_COUNT).bit_length())
        return size, size

    def make_windows(self, plane_count: int, margin: int = 0) -> list[Window]:
        """Return windows that cover the scene, sized so that `plane_count` float32 planes take tens of megabytes.

        `margin` is the number of pixels by which the caller will expand each window.
        """
        pixel_count = min(_WINDOW_PIXELS, _MAX_WINDOW_VALUES // plane_count)
        size = max(_MIN_WINDOW_SIZE, 2 ** int(math.log2(pixel_count) / 2), 2 * margin)
        if self.is_striped:
            min_height = max(_MIN_STRIP_HEIGHT, _MIN_STRIP_HEIGHT_MARGINS * margin)
            height = min(size, max(min_height, pixel_count // self.grid.shape[1]))
            width = max(size, min(2 * pixel_count, _WINDOW_PIXELS) // height)
            return make_tiles(self.grid.shape, (height, width))
        if self.is_tiled:
            return make_tiles(self.grid.shape, (size, size))
        # A taller window gives the tree kernel more pixels to group, so the pixels of each block are more similar.
        height = max(size, pixel_count // size // _WINDOW_HEIGHT_STEP * _WINDOW_HEIGHT_STEP)
        return make_tiles(self.grid.shape, (height, size))


class ArrayScene(Scene):
    """A scene held in memory as (band, row, column)."""

    def __init__(
        self,
        values: np.ndarray,
        bands: Sequence[Band],
        grid: Grid,
        metadata: SceneMetadata,
        *,
        overlaps: OverlapObservations | None = None,
        stored_in_rows: bool = False,
    ) -> None:
        super().__init__(bands, grid, metadata, overlaps=overlaps, stored_in_rows=stored_in_rows)
        self.values = values.astype(np.float32, copy=False)

    def read_window(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        """Return a copy of `bands` in `window`."""
        return np.stack([self.values[band][window.slices] for band in bands])


def split_cached_strips(window: Window, row_value_count: int) -> list[Window]:
    """Return the strips of `window` from top to bottom, which fit the CPU cache with `row_value_count` values a row."""
    _, width = window.shape
    return window.split_tiles((max(1, _CACHED_VALUE_COUNT // max(1, row_value_count)), width))


def require_reflectance(scene: Scene) -> None:
    """Raise `InputError` if the values of `scene` are uncalibrated counts."""
    if scene.metadata.radiometry == "counts":
        raise InputError(f"{scene.metadata.source}: {scene.metadata.calibration}")
