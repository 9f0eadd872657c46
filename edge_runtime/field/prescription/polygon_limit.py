"""Fits a prescription to a terminal's limit on polygons, by raising rates and never by lowering one."""

import math
from dataclasses import replace

import cv2
import numpy as np
import shapely

from edge_runtime.core.diagnostics import DiagnosticType, Severity
from edge_runtime.core.errors import InputError
from edge_runtime.field.prescription.result import MIN_POLYGON_CELLS, BlockPrescription, Prescription

_STRICT_TERMINAL_POLYGON_COUNT = 100  # some terminals are reported to take no more
_MAX_MEAN_RAISE_FRACTION = 1 / 3  # of the range of the rates; beyond it the file would no longer follow the map
# Of the regions, in one pass. Larger fractions are quicker, and add more product.
_MIN_MERGED_FRACTION = 0.02
_MAX_MERGED_FRACTION = 0.1
_KERNEL_SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # in cells
_PATCHES_MERGED = DiagnosticType(
    "patches-merged",
    Severity.NOTE,
    "to stay within {max_polygons} polygons, small patches took a neighbour's rate where that is higher, which adds "
    "{added_product:.3g} {unit}; a larger --cell adds less, and --format isoxml adds none",
)
_MANY_POLYGONS = DiagnosticType(
    "many-polygons",
    Severity.NOTE,
    "it has {polygon_count} polygons, and some terminals take only {terminal_limit}; see --max-polygons",
)


def split_at_holes(polygon: shapely.Polygon) -> list[shapely.Geometry]:
    """Return polygons without holes, which some terminals misread, that together cover `polygon`."""
    if not polygon.interiors:
        return [polygon]
    left, top, right, bottom = polygon.bounds
    hole_rows = sorted(shapely.Polygon(ring).point_on_surface().y for ring in polygon.interiors)
    cut_row = hole_rows[len(hole_rows) // 2]
    halves = shapely.box(left, [top, cut_row], right, [cut_row, bottom])
    parts = shapely.get_parts(shapely.intersection(halves, polygon))
    return [piece for part in parts if part.area > MIN_POLYGON_CELLS for piece in split_at_holes(part)]


def limit_polygon_count(prescription: Prescription) -> Prescription:
    """Return `prescription` with at most `options.max_polygons` polygons without holes.

    Regions of one rate take the next higher rate beside them, starting where that adds the least product. Scattered
    high rates are cheaper to join by a morphological closing first, so the result with the least product is chosen
    among closings of increasing size. No cell gets less than its own rate, and fallback cells are unchanged.

    Raises
    ------
    InputError
        If the mean rate would have to rise by over a third of the range of the rates.
    """
    limit = prescription.options.max_polygons
    blocks = prescription.blocks
    diagnostics = []
    if _count_polygons(blocks) > limit:
        blocks = _simplify_blocks(blocks, limit)
        added_product = replace(prescription, blocks=blocks).total - prescription.total
        unit = prescription.options.unit.removesuffix("/ha")
        diagnostics.append(_PATCHES_MERGED(max_polygons=limit, added_product=added_product, unit=unit))
    if (polygon_count := _count_polygons(blocks)) > _STRICT_TERMINAL_POLYGON_COUNT:
        diagnostics.append(_MANY_POLYGONS(polygon_count=polygon_count, terminal_limit=_STRICT_TERMINAL_POLYGON_COUNT))
    return replace(prescription, blocks=blocks, diagnostics=(*diagnostics, *prescription.diagnostics))


def _count_polygons(blocks: list[BlockPrescription]) -> int:
    return sum(len(split_at_holes(polygon.outline)) for block in blocks for polygon in block.polygons)


def _find_rated_cells(block: BlockPrescription) -> np.ndarray:
    return np.asarray(np.isfinite(block.rates) & ~block.is_fallback)


def _gather_rates(blocks: list[BlockPrescription]) -> np.ndarray:
    """Return the rates of the rated cells of all blocks, as one vector."""
    return np.concatenate([block.rates[_find_rated_cells(block)] for block in blocks])


def _replace_rates(blocks: list[BlockPrescription], rates: np.ndarray) -> list[BlockPrescription]:
    """Return `blocks` with `rates`, which are in the order of `_gather_rates`."""
    new_blocks = []
    offset = 0
    for block in blocks:
        is_rated = _find_rated_cells(block)
        block_rates = block.rates.copy()
        block_rates[is_rated] = rates[offset : offset + is_rated.sum()]
        offset += is_rated.sum()
        new_blocks.append(replace(block, rates=block_rates))
    return new_blocks


def _find_adjacent_pairs(blocks: list[BlockPrescription]) -> np.ndarray:
    """Return the rated cells that share a side, as (2, pair) indices in the order of `_gather_rates`."""
    pairs = []
    offset = 0
    for block in blocks:
        is_rated = _find_rated_cells(block)
        indices = np.full(is_rated.shape, -1)
        indices[is_rated] = offset + np.arange(is_rated.sum())
        offset += is_rated.sum()
        pairs += [np.stack([plane[:-1].ravel(), plane[1:].ravel()]) for plane in (indices, indices.T)]
    all_pairs = np.hstack(pairs)
    return all_pairs[:, (all_pairs >= 0).all(axis=0)]


def _simplify_blocks(blocks: list[BlockPrescription], limit: int) -> list[BlockPrescription]:
    """Return the blocks within `limit` polygons, by the closing and merging that add the least product."""
    rates = _gather_rates(blocks)
    max_rate_sum = rates.sum() + _MAX_MEAN_RAISE_FRACTION * np.ptp(rates) * len(rates) if len(rates) else 0
    best_blocks = None
    for kernel_size in _KERNEL_SIZES:
        closed_blocks = [_close_rates(block, kernel_size) for block in blocks]
        if _gather_rates(closed_blocks).sum() >= max_rate_sum:
            break
        if merged_blocks := _merge_regions(closed_blocks, limit, max_rate_sum):
            best_blocks = merged_blocks
            max_rate_sum = _gather_rates(merged_blocks).sum()
    if best_blocks is None:
        raise InputError(f"the prescription needs over {limit} polygons; give a larger --cell, or --format isoxml")
    return best_blocks


def _close_rates(block: BlockPrescription, kernel_size: int) -> BlockPrescription:
    """Return `block` after a morphological closing of its rated cells with a square of `kernel_size` cells."""
    kernel = np.ones((kernel_size, kernel_size), np.uint8)
    is_rated = _find_rated_cells(block)
    # Padded, so that the closing treats the grid's edge like any other ground without a rate.
    padded = np.pad(np.where(is_rated, block.rates, -np.inf), (kernel_size - 1, 0), constant_values=-np.inf)
    dilated = cv2.dilate(padded, kernel, anchor=(0, 0))
    eroded = cv2.erode(dilated, kernel, anchor=(kernel_size - 1, kernel_size - 1))
    return replace(block, rates=np.where(is_rated, eroded[kernel_size - 1 :, kernel_size - 1 :], block.rates))


def _merge_regions(blocks: list[BlockPrescription], limit: int, max_rate_sum: float) -> list[BlockPrescription] | None:
    """Return the blocks within `limit` polygons, or None if the sum of their rates would reach `max_rate_sum`."""
    rates = _gather_rates(blocks)
    pairs = _find_adjacent_pairs(blocks)
    while rates.sum() < max_rate_sum:
        is_equal = rates[pairs[0]] == rates[pairs[1]]
        labels = _label_components(pairs[:, is_equal], len(rates))
        region_count = int(labels.max()) + 1
        # Each region is at least one polygon, and counting polygons is much slower.
        polygon_count = region_count
        if region_count <= limit:
            blocks = _replace_rates(blocks, rates)
            if (polygon_count := _count_polygons(blocks)) <= limit:
                return blocks
        if is_equal.all():
            break
        # One merge can save two polygons, where it also fills a hole.
        merge_count = max((polygon_count - limit) / 2, _MIN_MERGED_FRACTION * region_count)
        merge_count = math.ceil(min(merge_count, _MAX_MERGED_FRACTION * region_count))
        rates = _raise_cheapest_regions(rates, labels, pairs[:, ~is_equal], merge_count)
    return None


def _label_components(pairs: np.ndarray, node_count: int) -> np.ndarray:
    """Return each node's connected component, numbered from 0, in the graph whose edges are `pairs`, as (2, edge)."""
    roots = np.arange(node_count)
    while pairs.size:
        np.minimum.at(roots, pairs.max(axis=0), pairs.min(axis=0))
        while not np.array_equal(parents := roots[roots], roots):
            roots = parents
        pairs = roots[pairs]
        pairs = pairs[:, pairs[0] != pairs[1]]
    return np.unique(roots, return_inverse=True)[1]


def _raise_cheapest_regions(rates: np.ndarray, labels: np.ndarray, pairs: np.ndarray, merge_count: int) -> np.ndarray:
    """Return `rates` after up to `merge_count` regions have taken the next higher rate beside them.

    Parameters
    ----------
    rates, labels : ndarray
        The rate and the region of each cell.
    pairs : ndarray
        The adjacent cells whose rates differ, as (2, pair) indices.
    merge_count : int
        At least 1.
    """
    lower_cells, higher_cells = np.where(rates[pairs[0]] < rates[pairs[1]], pairs, pairs[::-1])
    cell_counts = np.bincount(labels)
    order = np.argsort((rates[higher_cells] - rates[lower_cells]) * cell_counts[labels[lower_cells]], kind="stable")
    _, first_indices = np.unique(labels[lower_cells[order]], return_index=True)
    selected = order[np.sort(first_indices)[:merge_count]]
    # A region cannot join one that is itself being raised.
    selected = selected[~np.isin(labels[higher_cells[selected]], labels[lower_cells[selected]])]
    raised_rates = np.zeros(len(cell_counts))
    raised_rates[labels[lower_cells[selected]]] = rates[higher_cells[selected]]
    return np.asarray(np.maximum(rates, raised_rates[labels]))
