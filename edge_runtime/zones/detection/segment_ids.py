"""Transfers row segments from a previous survey, so that each id keeps referring to the same plants."""

from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np
import shapely
from affine import Affine

from edge_runtime.core.errors import InputError
from edge_runtime.core.geodesy import apply_affine
from edge_runtime.zones.detection.rows import RowField, Segment
from edge_runtime.zones.mask_polygons import select_largest_polygon

# The thresholds are empirical.
_MAX_SHIFT_METRES = 6.0  # between the GPS positions of two flights
_MAX_EXTENT_CHANGE_SPACINGS = 0.4  # if a block's two opposite edges moved by this much alike, the block moved
_MIN_PHASE_COHERENCE = 0.6  # the mean resultant length of the previous centres' row phases, from 0 to 1
_MIN_NEW_FRACTION = 0.6  # of a segment's area, which no previous segment covers


class TracedBlock(NamedTuple):
    """A block's rows and segments. `is_complete` is true if the block does not reach the map's edge."""

    rows: RowField
    segments: list[Segment]
    is_complete: bool


class InheritedSegments(NamedTuple):
    """The previous and the new segments, of which `retained_count` are previous ones.

    `shifts` has the metres by which each previous block moved. `unverified_block_ids` were aligned by phase alone.
    """

    segments: list[Segment]
    retained_count: int
    shifts: dict[str, float]
    unverified_block_ids: list[str]


def inherit_segments(
    blocks: Sequence[TracedBlock], previous_segments: Sequence[Segment], extent: shapely.Geometry
) -> InheritedSegments:
    """Move `previous_segments` onto the rows of `blocks`, and add the segments of ground that they do not cover.

    Previous segments whose centre is in `extent` are all kept, even where every plant has died.
    """
    previous_outlines = np.array([segment.outline for segment in previous_segments], object)
    block_ids = np.array([segment.block for segment in previous_segments])
    current_segments = [segment for block in blocks for segment in block.segments]
    current_tree = shapely.STRtree([segment.outline for segment in current_segments])
    owners = np.repeat(np.arange(len(blocks)), [len(block.segments) for block in blocks])
    shifts = {}
    unverified_block_ids = []
    for block_id in dict.fromkeys(block_ids.tolist()):
        outlines = previous_outlines[block_ids == block_id]
        inside_indices, matches = current_tree.query(shapely.centroid(outlines), "within")
        if not len(matches):
            continue
        owner = int(np.bincount(owners[matches]).argmax())
        shift, is_verified = _estimate_shift(
            blocks[owner], outlines, inside_indices[owners[matches] == owner], block_id
        )
        previous_outlines[block_ids == block_id] = apply_affine(outlines, Affine.translation(*shift))
        shifts[block_id] = float(np.hypot(*shift))
        if not is_verified:
            unverified_block_ids.append(block_id)
    shifted_segments = [
        segment._replace(outline=outline) for segment, outline in zip(previous_segments, previous_outlines, strict=True)
    ]
    retained_segments = [segment for segment in shifted_segments if extent.contains(segment.outline.centroid)]
    segments = sorted(
        retained_segments + find_new_segments(current_segments, shifted_segments),
        key=attrgetter("block", "row", "number"),
    )
    return InheritedSegments(segments, len(retained_segments), shifts, unverified_block_ids)


def _estimate_shift(
    block: TracedBlock, outlines: np.ndarray, inside_indices: np.ndarray, block_id: str
) -> tuple[np.ndarray, bool]:
    """Return the (east, north) shift of the previous `outlines`, and whether the block's edges confirm the rows."""
    rows = block.rows
    transform = rows.canopy.transform
    previous_outlines = apply_affine(outlines, ~transform)
    current_outlines = apply_affine(np.array([segment.outline for segment in block.segments], object), ~transform)
    low_change, high_change = (
        shapely.total_bounds(current_outlines) - shapely.total_bounds(previous_outlines)
    ).reshape(2, 2)
    shift = (low_change + high_change) / 2
    is_rigid = np.abs(low_change - high_change) <= _MAX_EXTENT_CHANGE_SPACINGS * rows.spacing
    is_rigid &= block.is_complete & (np.abs(shift) * rows.canopy.cell_size <= _MAX_SHIFT_METRES)
    shift *= is_rigid
    centres = shapely.get_coordinates(shapely.centroid(previous_outlines[inside_indices])) + shift
    phasor = np.exp(2j * np.pi * rows.locate_points(centres)).mean()
    if abs(phasor) < _MIN_PHASE_COHERENCE:
        raise InputError(
            f"the segments of block {block_id} in --previous do not lie on this input's rows (phase coherence "
            f"{abs(phasor):.2f}, under {_MIN_PHASE_COHERENCE}); if the block was replanted, leave out --previous"
        )
    shift[1] -= np.angle(phasor) / (2 * np.pi) * rows.spacing
    return np.subtract(transform @ tuple(shift), transform @ (0, 0)), bool(is_rigid[1])


def _get_row_key(segment: Segment) -> tuple[str, int]:
    return segment.block, segment.row


def find_new_segments(current_segments: Sequence[Segment], previous_segments: Sequence[Segment]) -> list[Segment]:
    """Return the `current_segments` on new ground, numbered after those of their previous row or block, if any."""
    outlines = np.array([segment.outline for segment in current_segments], object)
    previous_outlines = np.array([segment.outline for segment in previous_segments], object)
    tree = shapely.STRtree(previous_outlines)
    previous_blocks: dict[str, Counter[str]] = {}
    previous_rows: dict[tuple[str, int], tuple[str, int]] = {}
    covered, matches = tree.query(shapely.centroid(outlines), "within")
    for index, match in zip(covered.tolist(), matches.tolist(), strict=True):
        previous_blocks.setdefault(current_segments[index].block, Counter())[previous_segments[match].block] += 1
        previous_rows[_get_row_key(current_segments[index])] = _get_row_key(previous_segments[match])
    last_rows: Counter[str] = Counter()
    last_numbers: Counter[tuple[str, int]] = Counter()
    for segment in previous_segments:
        last_rows[segment.block] = max(last_rows[segment.block], segment.row)
        row_key = _get_row_key(segment)
        last_numbers[row_key] = max(last_numbers[row_key], segment.number)
    new_segments = []
    for index in np.setdiff1d(np.arange(len(current_segments)), covered):
        segment = current_segments[index]
        neighbours = shapely.union_all(previous_outlines[tree.query(segment.outline)])
        outline = select_largest_polygon(segment.outline.difference(neighbours))
        if not outline or outline.area < _MIN_NEW_FRACTION * segment.outline.area:
            continue
        if segment.block not in previous_blocks:
            names = (f"B{number}" for number in range(1, len(last_rows) + 2))
            previous_blocks[segment.block] = Counter([next(name for name in names if name not in last_rows)])
        current_key = _get_row_key(segment)
        if current_key not in previous_rows:
            block_id = previous_blocks[segment.block].most_common(1)[0][0]
            last_rows[block_id] += 1
            previous_rows[current_key] = (block_id, last_rows[block_id])
        row_key = previous_rows[current_key]
        last_numbers[row_key] += 1
        new_segments.append(Segment(*row_key, last_numbers[row_key], outline))
    return new_segments
