"""The plant cover of a map or an image, resampled to a metric grid."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import shapely
from affine import Affine
from rasterio.crs import CRS

from edge_runtime.core.diagnostics import Diagnostic
from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import apply_affine, compute_metric_transform, compute_pixel_transform, get_metric_crs
from edge_runtime.core.polygons import compute_bounding_window, rasterise_polygon
from edge_runtime.core.progress import track_progress
from edge_runtime.core.scene import Grid, Scene
from edge_runtime.core.windows import Window, map_threaded
from edge_runtime.features.crop_mask import CropMask
from edge_runtime.features.mask import MARGIN_PIXELS
from edge_runtime.features.morphology import fill_holes
from edge_runtime.mapping.aggregation import AREA_SUM_COUNT, sum_blocks
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.planes import COVER, ESTIMATE, PLANE_COUNT
from edge_runtime.zones.mask_polygons import polygonise_in_metres

OVERVIEW_CELL_METRES = 0.1
OVERVIEW_CELL_COUNT = 9e6  # bounds the memory; a larger map gets larger cells
_MIN_PIXELS_PER_CELL = 4  # along a side, when an overview level is selected
_TILE_SHAPE = (1024, 1024)
_MIN_DATA_FRACTION = 0.5  # of a cell, for it to have data


class Canopy(NamedTuple):
    """Plant cover on a grid of square cells in UTM metres.

    Attributes
    ----------
    grid : Grid
    has_data : ndarray of bool
    cover : ndarray of float32
        The plant fraction of each cell, and 0 where `has_data` is false.
    """

    grid: Grid
    has_data: np.ndarray
    cover: np.ndarray

    @property
    def cell_size(self) -> float:
        """The side of a cell in metres."""
        return self.grid.pixel_size or 1

    @property
    def transform(self) -> Affine:
        """The transform from (column, row) to UTM (east, north)."""
        assert self.grid.transform is not None
        return self.grid.transform

    def crop_to_outline(self, outline: shapely.Geometry) -> Canopy:
        """Return the bounding window of `outline`, in UTM metres, with no data outside the outline."""
        cell_outline = apply_affine(outline, ~self.transform)
        window = compute_bounding_window(cell_outline).clip_to_shape(self.grid.shape)
        has_data = self.has_data[window.slices] & rasterise_polygon(cell_outline, window)
        return Canopy(self.grid.crop_to_window(window), has_data, self.cover[window.slices] * has_data)


@dataclass(frozen=True)
class CanopyReader:
    """Reads the plant cover of any part of a georeferenced map or image.

    `weeds` and `cloud_shadow` are as in `MapOptions`, and None means "auto". They apply only to an image.
    """

    source: MapFile | Scene
    thread_count: int | None = None
    weeds: Literal["auto", "keep"] | None = None
    cloud_shadow: Literal["auto", "keep"] | None = None

    def __post_init__(self) -> None:
        for option_name, mode in (("--weeds", self.weeds), ("--cloud-shadow", self.cloud_shadow)):
            if mode and isinstance(self.source, MapFile):
                raise InputError(
                    f"{option_name} {mode} needs an image, but {self.source.path} is a map, whose plants are fixed; "
                    f"give {option_name} to `spadmap map`, or give the image here"
                )

    @cached_property
    def crs(self) -> CRS:
        """The UTM zone of the source's centre."""
        return get_metric_crs(self.source.grid)

    @cached_property
    def extent(self) -> shapely.Geometry:
        """The source's rectangle in `crs`."""
        return apply_affine(
            shapely.box(0, 0, *self.source.grid.shape[::-1]), compute_metric_transform(self.source.grid)
        )

    @cached_property
    def overview(self) -> Canopy:
        """The whole source, north up, at the resolution at which blocks are found."""
        return self.read_canopy(OVERVIEW_CELL_METRES, OVERVIEW_CELL_COUNT)

    @cached_property
    def footprint(self) -> shapely.Geometry:
        """The outline in `crs` of the ground that has data, with its holes filled."""
        return polygonise_in_metres(fill_holes(self.overview.has_data), self.overview.transform)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """What the crop mask of an image excludes. A map's own notes say that already."""
        return [] if isinstance(self.source, MapFile) else self._crop_mask.cautions + self._crop_mask.notes

    def read_canopy(
        self, min_cell_size: float, max_cell_count: float, outline: shapely.Geometry | None = None, angle: float = 0
    ) -> Canopy:
        """Read the cover inside `outline`, or of the whole source.

        Parameters
        ----------
        min_cell_size : float
            In metres. Cells are larger if the source's pixels are, or if `max_cell_count` requires it.
        max_cell_count : float
            It bounds the memory.
        outline : shapely geometry, optional
            In `crs`. It must overlap `extent`. Ground outside it has no data.
        angle : float
            The direction of the grid's x axis, in degrees anticlockwise from east. With 0, north is up.
        """
        region = self.extent if outline is None else outline.intersection(self.extent)
        left, bottom, right, top = apply_affine(region, Affine.rotation(-angle)).bounds
        budget_size = math.sqrt((right - left) * (top - bottom) / max_cell_count)
        cell_size = round(max(min_cell_size, self.source.grid.pixel_size or 0, budget_size), 3)
        # Cell edges are multiples of the cell size, so that they do not depend on the source's extent or CRS.
        lattice = Affine.rotation(angle) @ Affine.scale(cell_size, -cell_size)
        window = compute_bounding_window(apply_affine(region, ~lattice))
        transform = lattice @ Affine.translation(window.left, window.top)
        grid = Grid(window.shape, self.crs, transform, cell_size)
        if isinstance(self.source, MapFile):
            data_fraction, plant_fraction = _aggregate_map(self.source, grid)
        else:
            blocks = self._iter_scene_blocks(self.source, grid)
            data_fraction, plant_fraction = _sum_areas(self.source.grid, blocks, grid)
        has_data = data_fraction > _MIN_DATA_FRACTION
        if outline is not None:
            has_data &= rasterise_polygon(apply_affine(outline, ~transform), Window.from_shape(grid.shape))
        cover = np.divide(plant_fraction, data_fraction, out=np.zeros(grid.shape, np.float32), where=has_data)
        return Canopy(grid, has_data, cover)

    def _iter_scene_blocks(self, scene: Scene, grid: Grid) -> Iterator[tuple[Window, np.ndarray]]:
        windows = _select_windows(scene.make_windows(PLANE_COUNT, MARGIN_PIXELS), scene.grid, grid)
        mask = self._crop_mask
        blocks = map_threaded(lambda window: (window, _compute_planes(scene, mask, window)), windows, self.thread_count)
        yield from track_progress(blocks, len(windows), "finding plants")

    @cached_property
    def _crop_mask(self) -> CropMask:
        assert isinstance(self.source, Scene)
        return CropMask.from_scene(
            self.source, exclude_weeds=self.weeds != "keep", exclude_cloud_shadow=self.cloud_shadow != "keep"
        )


def _select_windows(windows: list[Window], source_grid: Grid, grid: Grid) -> list[Window]:
    """Return the `windows` of `source_grid` that overlap `grid`."""
    footprint = apply_affine(shapely.box(0, 0, *grid.shape[::-1]), ~compute_pixel_transform(source_grid, grid))
    return [window for window in windows if footprint.intersects(_to_box(window))]


def _aggregate_map(map_file: MapFile, grid: Grid) -> np.ndarray:
    """Return the data fraction and the plant fraction of each cell, reading only the tiles under `grid`."""
    pixels_per_cell = (grid.pixel_size or 1) / (map_file.grid.pixel_size or 1)
    with map_file.open_dataset() as dataset:
        level = min(len(dataset.overviews(1)), int(math.log2(max(pixels_per_cell / _MIN_PIXELS_PER_CELL, 1))))
    source_grid = map_file.grid.scale_pixel_size(2**level)
    with map_file.open_dataset(level) as dataset:
        windows = _select_windows(Window.from_shape(dataset.shape).split_tiles(_TILE_SHAPE), source_grid, grid)
        blocks = ((window, dataset.read(window=window.ranges)) for window in windows)
        return _sum_areas(source_grid, blocks, grid)


def _sum_areas(source_grid: Grid, blocks: Iterator[tuple[Window, np.ndarray]], grid: Grid) -> np.ndarray:
    """Return the data fraction and the plant fraction of each cell. Each block is summed on its own part of `grid`."""
    sums = np.zeros((AREA_SUM_COUNT, *grid.shape), np.float32)
    for window, planes in blocks:
        footprint = apply_affine(_to_box(window), compute_pixel_transform(source_grid, grid, window))
        target = compute_bounding_window(footprint).expand_by_margin(1, grid.shape)
        if min(target.shape) > 0:
            target_grid = grid.crop_to_window(target)
            sums[:, *target.slices] += sum_blocks(source_grid, [(window, planes)], target_grid, AREA_SUM_COUNT)
    return sums


def _to_box(window: Window) -> shapely.Geometry:
    return shapely.box(window.left, window.top, window.right, window.bottom)


def _compute_planes(scene: Scene, mask: CropMask, window: Window) -> np.ndarray:
    """Return a map's planes for `window`, with an estimate of 0 on every plant pixel."""
    outer = window.expand_by_margin(MARGIN_PIXELS, scene.grid.shape)
    inner = window.to_relative(outer).slices
    values = scene.read_window(outer, mask.colour_mask.bands)
    is_plant, has_data = mask.classify_window(outer, list(values), np.isfinite(values[0]))
    planes = np.zeros((PLANE_COUNT, *window.shape), np.float32)
    planes[ESTIMATE] = np.where(is_plant[inner], 0, np.nan)
    planes[COVER] = np.where(has_data[inner], is_plant[inner], np.nan)
    return planes
