"""Mean channels over the plant pixels of one reading's region."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import shapely
from rasterio.warp import transform as transform_points
from scipy import sparse
from scipy.sparse.csgraph import connected_components
from shapely.affinity import affine_transform

from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import WGS84
from edge_runtime.core.polygons import compute_bounding_window, rasterise_polygon
from edge_runtime.core.scene import Grid, Scene
from edge_runtime.core.windows import Window
from edge_runtime.features.plant_channels import ChannelPatch, PlantChannels
from edge_runtime.io.vector.reader import Location, project_locations
from trainer.samples.readings import Region

MIN_PLANT_PIXEL_COUNT = 4
_MAX_MASKED_LEAF_FRACTION = 0.2
_MAX_TILE_VALUE_COUNT = 8_000_000  # pixels times planes; it bounds the memory of one tile
_MIN_TILE_PIXELS = 32
_MIN_OVERLAP_FRACTION = 0.1  # of the smaller outline


class UnmatchedError(InputError):
    """A reading has no pixels or no file. It is reported, and the other readings are still processed."""


class NoPlantsError(UnmatchedError):
    """The region is in the image, but has too few plant pixels."""


class RegionMean(NamedTuple):
    """The mean of each channel over the `pixel_count` plant pixels of a region."""

    channels: np.ndarray
    pixel_count: int
    outline: shapely.Geometry | None  # in the scene's pixels; None for a leaf, which overlaps no other
    shift_metres: float = 0  # the distance by which the region was moved onto a crown


class PixelOutline(NamedTuple):
    """An outline in one scene's pixels. `polygon` is None if it is outside that scene's coordinate system."""

    polygon: shapely.Geometry


PixelRegion = PixelOutline | Window | int | None
_RegionMaskFunction = Callable[[Window, ChannelPatch], np.ndarray | bool]


def project_regions(regions: Sequence[Region], grid: Grid) -> list[PixelRegion]:
    """Return `regions` with each Location converted to a PixelOutline in `grid`."""
    locations = [region for region in regions if isinstance(region, Location)]
    outlines = iter(project_locations(locations, grid) if locations else ())
    return [PixelOutline(next(outlines)) if isinstance(region, Location) else region for region in regions]


def compute_region_mean(source: PlantChannels, region: PixelRegion) -> RegionMean:
    """Average each channel over the plant pixels of a region.

    Parameters
    ----------
    source : PlantChannels
        The scene's channels and plant mask.
    region : PixelOutline, Window, int or None
        An outline, a pixel rectangle or a leaf number.

    Returns
    -------
    RegionMean
        The linear channels, then the textures, which are NaN if no pixel has one.

    Raises
    ------
    UnmatchedError
        If the region is empty or outside the image, or too much of a leaf is masked.
    NoPlantsError
        If it has fewer than `MIN_PLANT_PIXEL_COUNT` plant pixels.
    """
    shape = source.scene.grid.shape
    bounds, compute_mask, outline = _resolve_region(source, region)
    bounds = bounds.clip_to_shape(shape)
    tile_size = max(_MIN_TILE_PIXELS, math.isqrt(_MAX_TILE_VALUE_COUNT // source.plane_count))
    linear_sum = 0.0
    texture_sum = 0.0
    plant_count = 0
    textured_count = 0
    data_count = 0
    for window in bounds.split_tiles((tile_size, tile_size)):
        padded_window = window.expand_by_margin(source.margin, shape)
        patch = source.read_patch(padded_window)
        is_selected = np.zeros(padded_window.shape, bool)
        is_selected[window.to_relative(padded_window).slices] = True
        is_selected &= compute_mask(padded_window, patch)
        data_count += int(np.count_nonzero(is_selected & patch.has_data))
        is_selected &= patch.regions != 0
        linear_sum += patch.linear[:, is_selected].sum(axis=1, dtype=float)
        texture_sum += patch.textures[:, is_selected & patch.has_texture].sum(axis=1, dtype=float)
        textured_count += int(np.count_nonzero(is_selected & patch.has_texture))
        plant_count += int(np.count_nonzero(is_selected))
    if not data_count:
        raise UnmatchedError("it lies outside the image's data")
    if plant_count < MIN_PLANT_PIXEL_COUNT:
        raise NoPlantsError(f"only {plant_count} of its {data_count} pixels are plant")
    if isinstance(region, int) and source.leaves:
        masked_fraction = 1 - plant_count / np.count_nonzero(source.leaves.numbers[bounds.slices] == region)
        if masked_fraction > _MAX_MASKED_LEAF_FRACTION:
            raise UnmatchedError(
                f"{masked_fraction:.0%} of the leaf is saturated or unlit, so its mean would be too dark"
            )
    return RegionMean(
        np.hstack([linear_sum / plant_count, texture_sum / (textured_count or np.nan)]), plant_count, outline
    )


def _resolve_region(
    source: PlantChannels, region: PixelRegion
) -> tuple[Window, _RegionMaskFunction, shapely.Geometry | None]:
    """Return the region's bounding window, a function that computes its mask in a window, and its outline."""
    if region is None:
        raise UnmatchedError("its location is empty")
    if isinstance(region, Window):
        return region, lambda *_: True, shapely.box(region.left, region.top, region.right, region.bottom)
    if isinstance(region, int):
        if source.leaves is None:
            raise InputError("leaf numbers need a scan of leaves on a stage, with --mask auto")
        if not 1 <= region <= len(source.leaves.centres):
            raise UnmatchedError(f"the scan has {len(source.leaves.centres)} leaves, so no leaf {region}")
        return source.leaves.bounds[region - 1], lambda _, patch: patch.regions == region, None
    if region.polygon is None:
        raise UnmatchedError("it lies outside the image's coordinate system")
    return (
        compute_bounding_window(region.polygon),
        lambda window, _: rasterise_polygon(region.polygon, window),
        region.polygon,
    )


def compute_ground_positions(matches: Sequence[tuple[Scene, RegionMean]]) -> list[tuple[float, float] | None]:
    """Return the (longitude, latitude) of each match's centroid, or else of its camera, or None."""
    positions = [scene.metadata.position for scene, _ in matches]
    for scene in {scene for scene, _ in matches}:
        rows = [
            row
            for row, (matched_scene, mean) in enumerate(matches)
            if matched_scene is scene and mean.outline is not None
        ]
        if rows and scene.grid.transform and scene.grid.compute_corners():
            centres = shapely.get_coordinates(shapely.centroid([matches[row][1].outline for row in rows]))
            degrees = transform_points(scene.grid.crs, WGS84, *(scene.grid.transform @ centres.T))
            for row, longitude, latitude in zip(rows, *degrees, strict=True):
                positions[row] = longitude, latitude
    return positions


def compute_overlap_groups(matches: Sequence[tuple[Scene, RegionMean]]) -> np.ndarray:
    """Return a group index for each match.

    Matches share a group if they are connected by overlaps of more than `_MIN_OVERLAP_FRACTION`, whatever their
    dates.
    """
    outlines_by_crs: dict[object, dict[int, shapely.Geometry]] = {}
    for index, (scene, mean) in enumerate(matches):
        transform = scene.grid.transform if scene.grid.crs else None
        if mean.outline is not None:
            outline = affine_transform(mean.outline, transform.to_shapely()) if transform else mean.outline
            outlines_by_crs.setdefault(scene.grid.crs or scene, {})[index] = shapely.make_valid(outline)
    adjacency = sparse.lil_array((len(matches), len(matches)), dtype=bool)
    for outlines in outlines_by_crs.values():
        match_indices = np.array(list(outlines))
        shapes = np.array(list(outlines.values()))
        first, second = shapely.STRtree(shapes).query(shapes, "intersects")
        areas = shapely.area(shapes)
        overlap_areas = shapely.area(shapely.intersection(shapes[first], shapes[second]))
        is_linked = overlap_areas > _MIN_OVERLAP_FRACTION * np.minimum(areas[first], areas[second])
        adjacency[match_indices[first[is_linked]], match_indices[second[is_linked]]] = True
    return np.asarray(connected_components(adjacency, directed=False)[1])
