"""The outlines of the blocks in a canopy: plantings are enclosed, joined where their rows continue, and split.

The thresholds were chosen on three real flights and on simulated plantings, which also test them.
"""

from collections.abc import Iterator

import numpy as np
import shapely
from affine import Affine
from shapely.affinity import translate

from edge_runtime.features.morphology import close_gaps, fill_holes
from edge_runtime.zones.detection.canopy import Canopy
from edge_runtime.zones.detection.patches import group_patches
from edge_runtime.zones.detection.periodicity import CoverSpectrum
from edge_runtime.zones.detection.structure import split_by_structure
from edge_runtime.zones.mask_polygons import merge_polygons, polygonise_in_metres

_MAX_NOTCH_METRES = 30.0  # a narrower gap in a block's edge is dead plants, and a wider one is other ground
_MIN_PLANT_AREA = 2.0  # m²
_MIN_BLOCK_AREA = 20.0  # m²
_MIN_WIDTH_METRES = 2.5  # of a block
_MIN_FIELD_AREA = 150.0  # m²; a smaller island beside a much larger block is a weed patch or a lone tree
_MIN_ISLAND_FRACTION = 0.1  # of the largest block's area
_MAX_ISLAND_COUNT = 6  # more islands, and no field, are scattered trees
_MIN_UNPATTERNED_COVER = 0.25  # the patches' fraction of a block without rows; sparser patches are weeds
_MIN_ASSIGNED_FRACTION = 0.5  # of the plant area
_MAX_DEAD_ROW_SPACING = 3.5  # metres; at a wider spacing, a missing row is as wide as a road
_MIN_CONTACT_AREA = 1.25  # squared spacings, by which a planting that is moved one step must overlap another
# Of the row wave in an adjacent planting against that in the main one, for the rows to count as continued.
_MIN_PHASE_COSINE = 0.7
_MIN_AMPLITUDE_RATIO = 0.45


def find_block_outlines(canopy: Canopy, footprint: shapely.Geometry) -> list[shapely.Geometry]:
    """Return the outline in metres of each block, within `footprint`. Plants that form no planting are one block."""
    if not canopy.cover.any():
        return []
    plantings = _join_continued_rows(list(_iter_plantings(canopy)), canopy)
    largest_area = max((outline.area for outline, _ in plantings), default=0)
    blocks = [planting for planting in plantings if _is_crop(*planting, canopy, footprint, largest_area)]
    assigned_area = sum(plant_area for _, plant_area in blocks)
    is_scattered = largest_area < _MIN_FIELD_AREA and len(blocks) > _MAX_ISLAND_COUNT
    if is_scattered or assigned_area <= _MIN_ASSIGNED_FRACTION * sum(plant_area for _, plant_area in plantings):
        rows, columns = np.nonzero(canopy.cover)
        outline = _build_cell_outline(rows, columns, canopy)
        return [outline] if outline.area else []
    outlines = [merge_polygons(outline.intersection(footprint)) for outline, _ in blocks]
    return [part for outline in remove_overlaps(outlines) if outline for part in split_by_structure(outline, canopy)]


def remove_overlaps(outlines: list[shapely.Geometry]) -> list[shapely.Geometry]:
    """Return `outlines` without overlaps. An area that two of them share is assigned to the smaller."""
    areas = shapely.area(outlines)
    trimmed = list(outlines)
    for index, other in shapely.STRtree(outlines).query(outlines, "intersects").T:
        if (areas[other], other) < (areas[index], index):
            trimmed[index] = trimmed[index].difference(outlines[other])
    return trimmed


def _iter_plantings(canopy: Canopy) -> Iterator[tuple[shapely.Geometry, float]]:
    """Yield each planting's outline and the area of its patches."""
    labels = group_patches(canopy.cover, canopy.cell_size).ravel()
    indices = np.flatnonzero(labels).astype(np.int32)
    indices = indices[np.argsort(labels[indices], kind="stable")]
    for members in np.split(indices, np.flatnonzero(np.diff(labels[indices])) + 1):
        plant_area = len(members) * canopy.cell_size**2
        if plant_area < _MIN_PLANT_AREA:
            continue
        rows, columns = np.divmod(members, canopy.grid.shape[1])
        if outline := _build_cell_outline(rows, columns, canopy):
            yield outline, plant_area


def _build_cell_outline(rows: np.ndarray, columns: np.ndarray, canopy: Canopy) -> shapely.Geometry:
    """Return the outline in metres of the cells, with the gaps between them."""
    top = int(rows.min())
    left = int(columns.min())
    mask = np.zeros((rows.max() - top + 1, columns.max() - left + 1), bool)
    mask[rows - top, columns - left] = True
    closed = close_gaps(mask, min(_MAX_NOTCH_METRES / canopy.cell_size, 2 * max(mask.shape)))
    return polygonise_in_metres(fill_holes(closed), canopy.transform @ Affine.translation(left, top))


def _is_crop(
    outline: shapely.Geometry, plant_area: float, canopy: Canopy, footprint: shapely.Geometry, largest_area: float
) -> bool:
    if outline.area < _MIN_BLOCK_AREA or outline.buffer(-_MIN_WIDTH_METRES / 2).is_empty:
        return False
    is_island = footprint.contains(outline.buffer(_MIN_WIDTH_METRES / 2))  # or it may continue beyond the map
    if is_island and outline.area < min(_MIN_FIELD_AREA, _MIN_ISLAND_FRACTION * largest_area):
        return False
    return (
        plant_area >= _MIN_UNPATTERNED_COVER * outline.area
        or CoverSpectrum(canopy.crop_to_outline(outline)).find_wave() is not None
    )


def _join_continued_rows(
    plantings: list[tuple[shapely.Geometry, float]], canopy: Canopy
) -> list[tuple[shapely.Geometry, float]]:
    """Join to each planting the smaller ones that continue its rows, such as the rows beyond a dead one."""
    pending = sorted(plantings, key=lambda planting: -planting[0].area)
    joined = []
    while pending:
        outline, plant_area = pending.pop(0)
        wave = None
        if pending and outline.area >= _MIN_BLOCK_AREA:
            spectrum = CoverSpectrum(canopy.crop_to_outline(outline))
            wave = spectrum.find_wave()
        steps = _list_steps(spectrum, wave) if wave else []
        while wave:
            indices = [
                index
                for index, (other, _) in enumerate(pending)
                if _is_continuation(outline, other, wave, steps, canopy)
            ]
            if not indices:
                break
            others = [pending.pop(index) for index in reversed(indices)]
            union = shapely.union_all([outline, *(other for other, _ in others)])
            outline = union.buffer(_MAX_NOTCH_METRES / 2).buffer(-_MAX_NOTCH_METRES / 2).union(union)
            plant_area += sum(area for _, area in others)
        joined.append((outline, plant_area))
    return joined


def _list_steps(spectrum: CoverSpectrum, wave: complex) -> list[complex]:
    """Return the offsets in metres within which a planting may continue: one or two rows, and one plant."""
    row_count = 2 if 1 / abs(wave) <= _MAX_DEAD_ROW_SPACING else 1
    steps = [row_count / wave.conjugate()]
    if plant_wave := spectrum.find_wave(excluded_wave=wave):
        along = 1j * wave / abs(wave)
        steps.append(along / abs((plant_wave / along).real))
    return [sign * step for step in steps for sign in (1, -1)]


def _is_continuation(
    outline: shapely.Geometry, other: shapely.Geometry, wave: complex, steps: list[complex], canopy: Canopy
) -> bool:
    """Return whether `other` is within one of `steps` from `outline`, with its plants in phase with those rows."""
    spacing = 1 / abs(wave)
    distance = outline.distance(other)
    for step in (step for step in steps if distance <= abs(step)):
        adjacent_part = other.intersection(translate(outline, step.real, step.imag))
        if adjacent_part.area <= min(other.area / 2, _MIN_CONTACT_AREA * spacing**2):
            continue
        adjacent_part = adjacent_part.buffer(spacing / 2)
        expected = _measure_phasor(translate(adjacent_part, -step.real, -step.imag), wave, canopy)
        actual = _measure_phasor(adjacent_part, wave, canopy)
        ratio = actual / expected if expected else 0j
        if ratio.real > _MIN_PHASE_COSINE * abs(ratio) and abs(ratio) > _MIN_AMPLITUDE_RATIO:
            return True
    return False


def _measure_phasor(outline: shapely.Geometry, wave: complex, canopy: Canopy) -> complex:
    """Return the Fourier coefficient of the cover inside `outline` at `wave`, per unit of plant area."""
    part = canopy.crop_to_outline(outline)
    if not part.cover.any():
        return 0j
    rows, columns = np.nonzero(part.has_data)
    east, north = part.transform @ (columns + 0.5, rows + 0.5)
    cover = part.cover[rows, columns]
    carrier = np.exp(-2j * np.pi * (wave.real * east + wave.imag * north))
    return complex(((cover - cover.mean()) * carrier).sum() / cover.sum())
