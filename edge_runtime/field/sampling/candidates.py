"""Finds the candidate locations for meter readings: complete, well-covered plants of each block."""

from collections.abc import Collection
from typing import Any, NamedTuple

import cv2
import numpy as np
import shapely
from affine import Affine
from rasterio.features import rasterize

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.formatting import format_list
from edge_runtime.core.geodesy import apply_affine, build_metric_grid, compute_metric_transform, compute_pixel_transform
from edge_runtime.core.polygons import compute_bounding_window, rasterise_polygon
from edge_runtime.core.windows import Window
from edge_runtime.features.morphology import close_gaps, compute_depth
from edge_runtime.field.options import PlanOptions
from edge_runtime.mapping.aggregation import aggregate_map
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.zones.detection.blocks import Block
from edge_runtime.zones.detection.planting import Planting
from edge_runtime.zones.plots import Plots

# The thresholds are empirical.
_MAX_CELL_COUNT = 6_000_000  # bounds the memory
_CELLS_PER_RADIUS = 4
_MIN_DATA_FRACTION = 0.5  # of a cell
_MAX_SPECK_CELLS = 3  # narrower holes in the data are closed
_BEST_COVER_PERCENTILE = 95
_TIE_BREAK_RADIUS_RATIO = 1.5  # the cover of a circle this much wider breaks ties between candidates
_TIE_BREAK_WEIGHT = 0.1
_TIE_BREAK_JITTER = 1e-3  # the amplitude of the noise that breaks the ties of a closed canopy
_PLOT_ERROR_SDS = 0.5  # the error of a reading in a plot, in standard deviations of the plot's estimates
_MIN_COVER_RATIO = 0.8  # of what a block's best-covered circles have
_MIN_INTERIOR_FRACTION = 0.2  # of a block; if less is clear of its edge, its innermost part of this size is used
_MIN_ON_MAP_FRACTION = 0.9  # of a plot
_MIN_PLOT_COVER_RATIO = 0.5  # of the median cover of a block's plots
_MIN_CROWN_OVERLAP_FRACTION = 0.25  # of the smaller of a plot and a crown
_MAX_BLOCK_DISTANCE_METRES = 1.0  # from a plot's middle to a detected block
_MIN_COVER = 1e-3  # below this, a filtered cover is rounding error
_NARROW_BLOCKS = DiagnosticType(
    "narrow-blocks",
    Severity.NOTE,
    "block(s) {block_ids} are narrow, so some places lie nearer an edge than the GPS error",
)


class Candidates(NamedTuple):
    """The locations at which a reading could be taken. Each array has an item for each candidate."""

    points: np.ndarray  # (column, row) in the map
    estimates: np.ndarray
    errors: np.ndarray  # how far the value would be off if the position were missed
    radii: np.ndarray
    plot_ids: np.ndarray
    block_indices: np.ndarray

    def select_subset(self, indices: Any) -> Candidates:
        """Return the candidates that an index array or a mask selects."""
        return Candidates(*(column[indices] for column in self))


_NO_CANDIDATES = Candidates(np.empty((0, 2)), np.empty(0), np.empty(0), np.empty(0), np.empty(0, str), np.empty(0, int))


def find_candidates(
    map_file: MapFile,
    planting: Planting,
    options: PlanOptions,
    plots: Plots | None,
    miss_distance: float,
    skipped_block_ids: Collection[str] = (),
) -> tuple[list[Block], Candidates, list[Diagnostic]]:
    """Return the blocks of `planting` but for `skipped_block_ids`, their candidates, and any diagnostics.

    With `plots`, the candidates are their centres. Otherwise a reading may miss its point by `miss_distance` metres.
    """
    blocks = [block for block in planting.blocks if block.id not in skipped_block_ids]
    block_plants = [_find_complete_plants(planting, block) for block in blocks]
    if plots:
        return blocks, _find_plot_candidates(map_file, plots, options, blocks, block_plants), []
    return blocks, *_find_canopy_candidates(map_file, options, miss_distance, blocks, block_plants)


def _find_complete_plants(planting: Planting, block: Block) -> np.ndarray:
    """Return the outlines of a block's whole crowns and of its hedges. It is empty if the block has neither."""
    trees = planting.find_trees(block)
    crowns = [tree.outline for tree in trees if not (tree.is_hedge or tree.is_cut)]
    hedges = np.array([tree.outline for tree in trees if tree.is_hedge], object)
    if len(hedges):
        # The map's edge may end a hedge, but must not run along it.
        edge_distances = shapely.distance(shapely.centroid(hedges), planting.reader.footprint.boundary)
        hedges = hedges[edge_distances >= (block.row_spacing or 0) / 2]
    return np.array([*crowns, *hedges], object)


def _find_canopy_candidates(
    map_file: MapFile,
    options: PlanOptions,
    miss_distance: float,
    blocks: list[Block],
    block_plants: list[np.ndarray],
) -> tuple[Candidates, list[Diagnostic]]:
    """Return the best-covered point of each small square."""
    min_cell_size = max(options.radius / _CELLS_PER_RADIUS, map_file.grid.pixel_size or 0)
    grid = build_metric_grid(map_file.grid, min_cell_size, _MAX_CELL_COUNT)
    assert grid.transform is not None
    cells = aggregate_map(map_file, grid)
    radius = options.radius / (grid.pixel_size or 1)
    search_radius = (options.radius + miss_distance) / (grid.pixel_size or 1)
    # Close the holes of saturated pixels, so that they do not count as an edge of the field.
    has_data = close_gaps(cells.data_fraction > _MIN_DATA_FRACTION, _MAX_SPECK_CELLS)
    parts = []
    narrow_ids = []
    for block_index, (block, plants) in enumerate(zip(blocks, block_plants, strict=True)):
        outline = apply_affine(block.outline, ~grid.transform)
        window = compute_bounding_window(outline).clip_to_shape(grid.shape)
        is_inside = has_data[window.slices] & rasterise_polygon(outline, window)
        plant_fraction = cells.plant_fraction[window.slices] * is_inside
        cover, disc_mean = _compute_disc_means(plant_fraction, cells.mean[window.slices], radius)
        is_eligible = is_inside & (cover > 0)
        if len(plants):
            is_eligible &= _rasterise_outlines(apply_affine(plants, ~grid.transform), window)
        if not is_eligible.any():
            continue
        edge_distance = compute_depth(np.pad(is_inside, 1))[1:-1, 1:-1]
        max_margin = np.quantile(edge_distance[is_eligible], 1 - _MIN_INTERIOR_FRACTION)
        if max_margin <= search_radius:
            narrow_ids.append(block.id)
        is_eligible &= (edge_distance > search_radius) | (edge_distance >= max_margin)
        is_eligible &= cover >= _MIN_COVER_RATIO * np.percentile(cover[is_eligible], _BEST_COVER_PERCENTILE)
        # A missed position lands on any plant within search_radius. Its error is their RMS difference from this one.
        _, search_mean = _compute_disc_means(plant_fraction, cells.mean[window.slices], search_radius)
        squared_contrast = (disc_mean - search_mean) ** 2
        _, contrast_variance = _compute_disc_means(plant_fraction, squared_contrast, search_radius)
        errors = np.sqrt(np.maximum(np.nan_to_num(contrast_variance + squared_contrast), 0))
        is_peak = _find_cover_peaks(cover, plant_fraction, is_eligible, radius)
        rows, columns = np.nonzero(is_peak)
        points = ~compute_pixel_transform(map_file.grid, grid) @ (columns + window.left + 0.5, rows + window.top + 0.5)
        parts.append(
            Candidates(
                points=np.column_stack(points),
                estimates=disc_mean[is_peak],
                errors=errors[is_peak],
                radii=np.full(len(rows), options.radius),
                plot_ids=np.full(len(rows), ""),
                block_indices=np.full(len(rows), block_index),
            )
        )
    diagnostics = [_NARROW_BLOCKS(block_ids=format_list(narrow_ids))] if narrow_ids else []
    return Candidates(*map(np.concatenate, zip(_NO_CANDIDATES, *parts, strict=True))), diagnostics


def _rasterise_outlines(outlines: np.ndarray, window: Window) -> np.ndarray:
    return np.asarray(rasterize(outlines, window.shape, transform=Affine.translation(window.left, window.top)) > 0)


def _find_cover_peaks(
    cover: np.ndarray, plant_fraction: np.ndarray, is_eligible: np.ndarray, radius: float
) -> np.ndarray:
    """Return the eligible cells whose circle has the most cover within `radius` cells. A wider circle breaks ties."""
    wider_cover = _filter_disc(plant_fraction, _TIE_BREAK_RADIUS_RATIO * radius)
    score = np.where(is_eligible, cover + _TIE_BREAK_WEIGHT * wider_cover, 0).astype(np.float32)
    score += np.random.default_rng(0).random(score.shape, np.float32) * _TIE_BREAK_JITTER
    return np.asarray(is_eligible & (score == cv2.dilate(score, np.ones((2 * int(radius) + 1,) * 2, np.uint8))))


def _filter_disc(plane: np.ndarray, radius: float) -> np.ndarray:
    offsets = np.arange(-int(radius), int(radius) + 1)
    disc = (np.hypot(offsets, offsets[:, None]) <= radius).astype(np.float32)
    return cv2.filter2D(plane, -1, disc / disc.sum(), borderType=cv2.BORDER_CONSTANT)


def _compute_disc_means(plant_fraction: np.ndarray, values: np.ndarray, radius: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the cover within `radius` cells of each cell, and the mean of `values` over its plants."""
    cover = _filter_disc(plant_fraction, radius)
    total = _filter_disc(np.nan_to_num(plant_fraction * values), radius)
    return np.where(cover > _MIN_COVER, cover, 0), total / np.where(cover > _MIN_COVER, cover, np.nan)


def _find_plot_candidates(
    map_file: MapFile, plots: Plots, options: PlanOptions, blocks: list[Block], block_plants: list[np.ndarray]
) -> Candidates:
    """Return the centre of each plot that is well mapped. A plot is found by its name, so GPS hardly matters."""
    measured = [
        (zone, row)
        for zone, row in zip(*plots.measure_zones(map_file), strict=True)
        if row.mean is not None and row.on_map > _MIN_ON_MAP_FRACTION
    ]
    transform = compute_metric_transform(map_file.grid)
    outlines = shapely.make_valid(apply_affine(np.array([zone.outline for zone, _ in measured], object), transform))
    centroids = shapely.centroid(outlines)
    centres = np.where(shapely.contains(outlines, centroids), centroids, shapely.point_on_surface(outlines))
    covers = np.array([row.cover or 0 for _, row in measured])
    block_indices = np.full(len(measured), -1)
    for block_index, (block, plants) in enumerate(zip(blocks, block_plants, strict=True)):
        buffered_outline = block.outline.buffer(0 if options.boundary else _MAX_BLOCK_DISTANCE_METRES)
        shapely.prepare(buffered_outline)
        is_member = (block_indices < 0) & shapely.contains(buffered_outline, centres)
        if len(plants):
            is_member[is_member] = _find_plant_overlaps(outlines[is_member], plants)
        if is_member.any():
            block_indices[is_member & (covers >= _MIN_PLOT_COVER_RATIO * np.median(covers[is_member]))] = block_index
    candidates = Candidates(
        points=shapely.get_coordinates(apply_affine(centres, ~transform)),
        estimates=np.array([row.mean for _, row in measured], float),
        errors=np.array([_PLOT_ERROR_SDS * (row.sd or 0) for _, row in measured]),
        radii=np.minimum(shapely.distance(centres, shapely.boundary(outlines)), options.radius),
        plot_ids=np.array([row.id for _, row in measured]),
        block_indices=block_indices,
    )
    return candidates.select_subset(block_indices >= 0)


def _find_plant_overlaps(outlines: np.ndarray, plants: np.ndarray) -> np.ndarray:
    """Return whether each plot contains a large part of one of `plants`, or is well covered by one or several."""
    plot_indices, plant_indices = shapely.STRtree(plants).query(outlines, "intersects")
    shared_areas = shapely.area(shapely.intersection(outlines[plot_indices], plants[plant_indices]))
    min_areas = np.minimum(shapely.area(outlines[plot_indices]), shapely.area(plants[plant_indices]))
    holds_plant = np.isin(
        np.arange(len(outlines)), plot_indices[shared_areas >= _MIN_CROWN_OVERLAP_FRACTION * min_areas]
    )
    covered_areas = np.bincount(plot_indices, shared_areas, len(outlines))
    return np.asarray(holds_plant | (covered_areas >= _MIN_CROWN_OVERLAP_FRACTION * shapely.area(outlines)))
