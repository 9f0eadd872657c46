"""Detection of weeds and grass between the crowns or rows of a whole scene."""

import math
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain, product
from typing import NamedTuple

import numpy as np

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.windows import Window, intersect_windows, map_threaded
from edge_runtime.features.crop_rims import REFERENCE_RADIUS_CELLS, refine_alleys
from edge_runtime.features.ground_cover import Planting, find_plantings, merge_plantings
from edge_runtime.features.mask import PlantMask
from edge_runtime.features.overview import GREEN, NIR, RED, Overview

CELL_METRES = 0.16  # a third of a narrow vine row
_MAX_CELL_METRES = 0.5  # coarser cells do not resolve a crown's outline
_COMPRESSION_LEVEL = 1  # zlib's fastest
_MAX_SUBDIVISION = 4  # samples along the side of a cell, at the crop's rim
_TILE_METRES = 24.0
_CONTEXT_METRES = 40.0  # three times the widest planting distance
# Every n-th tile along each axis is examined, and then the neighbours of each tile that has ground cover.
_PROBE_STEP_SMALL = 2
_PROBE_STEP_LARGE = 4
_DIRECTIONS = ((0, -1), (0, 1), (-1, 0), (1, 0))  # (row, column) steps to the adjacent tiles

type _TileIndex = tuple[int, int]

WEEDS_EXCLUDED = DiagnosticType(
    "weeds-excluded",
    Severity.NOTE,
    "{area:,.0f} m2 of weeds or grass between the crowns or rows were left out, {fraction:.0%} of the plants there;"
    " if they are crop, map them with --weeds keep",
)


@dataclass(frozen=True)
class WeedMask:
    """Compressed masks of the tiles that have ground cover, with the area of its plants in square metres."""

    packed_tiles: dict[_TileIndex, bytes]
    tile_size: int  # in cells
    factor: int  # pixels per cell side
    subdivision: int  # mask samples per cell side
    weed_area: float
    crop_area: float  # of the other plants in the same tiles

    @property
    def diagnostic(self) -> Diagnostic:
        """The note that reports the excluded area."""
        return WEEDS_EXCLUDED(area=self.weed_area, fraction=self.weed_area / (self.weed_area + self.crop_area))

    def read_window(self, window: Window) -> np.ndarray:
        """Return which pixels of `window` are in an alley."""
        is_alley = np.zeros(window.shape, bool)
        tile_pixels = self.tile_size * self.factor
        for tile in window.align_to_step(tile_pixels).split_tiles((tile_pixels, tile_pixels)):
            packed = self.packed_tiles.get((tile.top // tile_pixels, tile.left // tile_pixels))
            if packed is None:
                continue
            part = intersect_windows(tile, window)
            bits = np.frombuffer(zlib.decompress(packed), np.uint8).reshape(self.tile_size * self.subdivision, -1)
            # The index of the sample at each pixel's centre.
            rows, columns = (
                (2 * np.arange(*limits) + 1) * self.subdivision // (2 * self.factor)
                for limits in part.to_relative(tile).ranges
            )
            is_alley[part.to_relative(window).slices] = np.unpackbits(bits[rows], axis=1).take(columns, axis=1)
        return is_alley


class _TileFinding(NamedTuple):
    """The compressed alley mask of a tile that has ground cover, and its counts of weed and of crop samples."""

    packed_mask: bytes
    weed_count: int
    crop_count: int


def find_weeds(overview: Overview, mask: PlantMask) -> WeedMask | None:
    """Find the ground cover of a whole scene, one tile at a time.

    Parameters
    ----------
    overview : Overview
        With cells of about `CELL_METRES`.
    mask : PlantMask
        Separates plants from soil.

    Returns
    -------
    WeedMask or None
        None if no examined tile has ground cover.
    """
    if overview.cell_metres > _MAX_CELL_METRES:
        return None
    is_single_tile = max(overview.shape) <= overview.count_cells(_CONTEXT_METRES)
    tile_size = max(overview.shape) if is_single_tile else overview.count_cells(_TILE_METRES)
    row_count, column_count = (math.ceil(length / tile_size) for length in overview.shape)
    step = _PROBE_STEP_SMALL if overview.is_small else _PROBE_STEP_LARGE
    pending = set(product(_list_probe_indices(row_count, step), _list_probe_indices(column_count, step)))
    examined: set[_TileIndex] = set()
    plantings: dict[_TileIndex, list[Planting]] = {}

    def get_tile(index: _TileIndex) -> Window:
        row, column = index
        return Window(row * tile_size, (row + 1) * tile_size, column * tile_size, (column + 1) * tile_size)

    def list_neighbours(index: _TileIndex) -> list[_TileIndex]:
        """Return `index` and the indices of the up to eight tiles around it."""
        row, column = index
        rows = range(max(row - 1, 0), min(row + 2, row_count))
        return list(product(rows, range(max(column - 1, 0), min(column + 2, column_count))))

    def get_thread_count(tile_count: int) -> int | None:
        return overview.scene.sampling_thread_count if tile_count > 1 else 1

    def examine_tile(index: _TileIndex, directions: Sequence[tuple[int, int]]) -> list[Planting]:
        """Return the plantings of the first of `directions` in which the tile at `index` has ground cover."""
        results = (_examine_tile(overview, mask, get_tile(index), direction) for direction in directions)
        return next(filter(None, results), [])

    def add_plantings(directions: dict[_TileIndex, list[tuple[int, int]]]) -> None:
        results = map_threaded(lambda item: examine_tile(*item), directions.items(), get_thread_count(len(directions)))
        plantings.update({index: result for index, result in zip(directions, results, strict=True) if result})

    def classify_tile(index: _TileIndex) -> _TileFinding:
        # At the scene's edge, adjacent tiles can have the same context, which votes once.
        voters = dict.fromkeys(chain.from_iterable(plantings.get(other, []) for other in list_neighbours(index)))
        return _classify_tile(overview, mask, get_tile(index), voters)

    while pending:
        add_plantings({index: [(0, 0)] for index in sorted(pending)})
        examined |= pending
        pending = set(chain.from_iterable(map(list_neighbours, pending & plantings.keys()))) - examined
    # A context that spans two crops may show neither's pattern, so it is moved towards each tile that has one.
    if plantings:
        add_plantings(
            {
                (row, column): [step for step in _DIRECTIONS if (row + step[0], column + step[1]) in plantings]
                for row, column in sorted(examined - plantings.keys())
            }
        )
    findings = dict(
        zip(plantings, map_threaded(classify_tile, plantings, get_thread_count(len(plantings))), strict=True)
    )
    weed_count = sum(finding.weed_count for finding in findings.values())
    if not weed_count:
        return None
    subdivision = _get_subdivision(overview)
    sample_area = (overview.cell_metres / subdivision) ** 2
    return WeedMask(
        packed_tiles={index: finding.packed_mask for index, finding in findings.items()},
        tile_size=tile_size,
        factor=overview.factor,
        subdivision=subdivision,
        weed_area=weed_count * sample_area,
        crop_area=sum(finding.crop_count for finding in findings.values()) * sample_area,
    )


def _get_subdivision(overview: Overview) -> int:
    return min(overview.factor, _MAX_SUBDIVISION)


def _list_probe_indices(tile_count: int, step: int) -> range:
    """Return every `step`-th tile index, centred on the axis."""
    return range((tile_count - 1) % step // 2, tile_count, step)


def _examine_tile(overview: Overview, mask: PlantMask, tile: Window, direction: tuple[int, int]) -> list[Planting]:
    """Return the plantings that have ground cover in the context around `tile`.

    The context is centred on `tile`, and then moved as far in the (row, column) `direction` as still contains it.
    """
    tile = tile.clip_to_shape(overview.shape)
    context_size = overview.count_cells(_CONTEXT_METRES)
    top, left = (
        max(0, min(start + (step - 1) * (context_size - (stop - start)) // 2, length - context_size))
        for (start, stop), length, step in zip(tile.ranges, overview.shape, direction, strict=True)
    )
    context = Window(top, top + context_size, left, left + context_size).clip_to_shape(overview.shape)
    cells = np.ascontiguousarray(overview.read_cells(context))
    is_plant = mask.classify_by_colour(cells[GREEN], cells[RED], cells[NIR])
    return find_plantings(cells, is_plant, context, overview.cell_metres)


def _classify_tile(overview: Overview, mask: PlantMask, tile: Window, plantings: Iterable[Planting]) -> _TileFinding:
    """Return the finding of `tile`, from the vote of the `plantings` that overlap it."""
    tile_shape = tile.shape
    tile = tile.clip_to_shape(overview.shape)
    outer = tile.expand_by_margin(REFERENCE_RADIUS_CELLS, overview.shape)
    ground_cover = merge_plantings(plantings, outer, overview.cell_metres)
    subdivision = _get_subdivision(overview)
    samples = overview.read_subcells(outer, subdivision)
    is_plant = mask.classify_by_colour(samples[GREEN], samples[RED], samples[NIR])
    is_alley = refine_alleys(samples, is_plant, ground_cover, subdivision)
    slices = Window(*(subdivision * edge for edge in tile.to_relative(outer))).slices
    is_alley = is_alley[slices]
    is_plant = is_plant[slices]
    padding = [(0, subdivision * size - length) for size, length in zip(tile_shape, is_alley.shape, strict=True)]
    return _TileFinding(
        packed_mask=zlib.compress(np.packbits(np.pad(is_alley, padding), axis=1).tobytes(), _COMPRESSION_LEVEL),
        weed_count=int(np.count_nonzero(is_plant & is_alley)),
        crop_count=int(np.count_nonzero(is_plant & ~is_alley)),
    )
