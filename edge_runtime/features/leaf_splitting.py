"""Separation of leaves that touch, by cuts between opposite notches of their joint outline.

A lobed leaf has notches too, so cuts are kept only if every resulting part is a plausible whole leaf.
The constants were chosen on the simulated scans of the tests.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from edge_runtime.features.leaf_tissue import MIN_LEAF_PIXELS
from edge_runtime.features.outline_shape import OutlineShape, dilate_by_square, find_outer_contours, measure_shape

_ARM_FRACTION = 0.5  # of the inscribed radius: the contour length on each side over which a notch's angle is measured
_MIN_ARM_PIXELS = 3
_MAX_NOTCH_DEGREES = 135.0
_MAX_CUT_DEVIATION_DEGREES = 50.0  # from the direction in which a notch points
_MAX_NOTCH_COUNT = 400
# Without a similar single leaf in the scan, the parts must be convex and meet at narrow, sharp necks.
_MAX_SHARP_NOTCH_DEGREES = 100.0
_MIN_CONVEX_SOLIDITY = 0.93
_MAX_NECK_FRACTION = 0.9  # of a part's width
_MIN_PART_AREA_FRACTION = 0.15  # of the largest part
_MIN_BLADE_ELONGATION = 3.0  # parts as slender as this that meet end to end are one twisted blade
_MIN_END_TO_END_RATIO = 1.5
_MIN_LEAFLET_COUNT = 3
_MAX_HUB_DISTANCE_FRACTION = 0.1  # of a leaflet's length, from the centre of a compound leaf


class _Notch(NamedTuple):
    """A concave corner of a contour, with its opening angle in `degrees`."""

    point: np.ndarray  # (column, row)
    direction: np.ndarray  # a unit vector into the leaf
    degrees: float


class _Cut(NamedTuple):
    """A straight line between two notches, of `length` pixels."""

    length: float
    start: _Notch
    end: _Notch


def split_touching_leaves(mask: np.ndarray, peer_shapes: Sequence[OutlineShape]) -> list[np.ndarray]:
    """Split one connected region into the leaves that it contains.

    Parameters
    ----------
    mask : ndarray
        The region, as a boolean mask.
    peer_shapes : sequence of OutlineShape
        The other regions of the scan, which show what one leaf looks like.

    Returns
    -------
    list of ndarray
        A mask for each leaf, without the pixels of the cuts. It is `[mask]` if there is no evidence of several.
    """
    padded = np.pad(mask, 1)
    cuts = _pair_notches(_find_notches(padded), padded)
    # The shortest cuts are the likeliest contacts, so the longest are dropped first.
    for cut_count in range(len(cuts), 0, -1):
        selected_cuts = cuts[:cut_count]
        parts = _apply_cuts(padded, selected_cuts)
        if len(parts) < 2:
            break
        shapes = [measure_shape(part) for part in parts]
        are_similar_to_peers = all(any(map(shape.is_similar_to, peer_shapes)) for shape in shapes)
        if are_similar_to_peers or _are_complete_leaves(padded, parts, shapes, selected_cuts):
            return [part[1:-1, 1:-1] for part in parts]
    return [mask]


def _find_notches(mask: np.ndarray) -> list[_Notch]:
    """Return the concave corners of the outer contour, and of the gaps that several leaves enclose."""
    radius = float(cv2.distanceTransform(mask.view(np.uint8), cv2.DIST_L2, 3).max())
    arm_length = max(_MIN_ARM_PIXELS, round(_ARM_FRACTION * radius))
    notches = []
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)
    for contour in contours:
        points = contour[:, 0]
        if len(points) < 4 * arm_length:
            continue
        backward, forward = (
            _normalise_vectors(np.roll(points, shift, axis=0) - points) for shift in (arm_length, -arm_length)
        )
        degrees = np.degrees(np.arccos(np.clip((backward * forward).sum(axis=1), -1, 1)))
        # OpenCV orients every contour with the region on the same side, so the sign of the turn gives concavity.
        is_concave = backward[:, 0] * forward[:, 1] <= backward[:, 1] * forward[:, 0]
        directions = -_normalise_vectors(backward + forward)
        is_available = is_concave & (degrees < _MAX_NOTCH_DEGREES)
        for index in np.flatnonzero(is_available)[np.argsort(degrees[is_available], kind="stable")]:
            if is_available[index]:
                notches.append(_Notch(points[index], directions[index], float(degrees[index])))
                is_available[np.arange(index - arm_length, index + arm_length + 1) % len(points)] = False
    return sorted(notches, key=lambda notch: notch.degrees)[:_MAX_NOTCH_COUNT]


def _normalise_vectors(vectors: np.ndarray) -> np.ndarray:
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9))


def _pair_notches(notches: Sequence[_Notch], mask: np.ndarray) -> list[_Cut]:
    """Return the cuts inside `mask` between notches that point at each other, shortest first, each notch once."""
    if len(notches) < 2:
        return []
    points = np.array([notch.point for notch in notches])
    directions = np.array([notch.direction for notch in notches])
    offsets = points[None] - points[:, None]
    lengths = np.linalg.norm(offsets, axis=-1)
    alignments = (_normalise_vectors(offsets) * directions[:, None]).sum(axis=-1)
    is_facing = alignments > math.cos(math.radians(_MAX_CUT_DEVIATION_DEGREES))
    # Across a contact of a pixel or two, the offset has no usable direction.
    is_adjacent = (lengths < _MIN_ARM_PIXELS) & (directions @ directions.T < 0)
    pairs = np.argwhere(np.triu((is_facing & is_facing.T) | is_adjacent, 1)).tolist()
    used_indices: set[int] = set()
    cuts = []
    for first, second in sorted(pairs, key=lambda pair: lengths[pair[0], pair[1]]):
        if used_indices & {first, second}:
            continue
        line = np.linspace(points[first], points[second], int(lengths[first, second]) + 2)
        columns, rows = np.rint(line).astype(int).T
        if np.count_nonzero(~mask[rows, columns]) <= _MIN_ARM_PIXELS:
            used_indices |= {first, second}
            cuts.append(_Cut(float(lengths[first, second]), notches[first], notches[second]))
    return cuts


def _apply_cuts(mask: np.ndarray, cuts: Sequence[_Cut]) -> list[np.ndarray]:
    """Return the parts of `mask` that `cuts` separate, without slivers."""
    remainder = mask.astype(np.uint8)
    for cut in cuts:
        cv2.line(remainder, cut.start.point.tolist(), cut.end.point.tolist(), (0,), lineType=cv2.LINE_4)
    label_count, labels, stats, _ = cv2.connectedComponentsWithStats(remainder, connectivity=4)
    return [labels == label for label in range(1, label_count) if stats[label, cv2.CC_STAT_AREA] >= MIN_LEAF_PIXELS]


def _are_complete_leaves(
    mask: np.ndarray, parts: Sequence[np.ndarray], shapes: Sequence[OutlineShape], cuts: Sequence[_Cut]
) -> bool:
    """Return whether `parts` are leaves by their own shapes, and not lobes, leaflets or sections of one blade."""
    areas = [shape.area for shape in shapes]
    if min(shape.solidity for shape in shapes) < _MIN_CONVEX_SOLIDITY or min(areas) < _MIN_PART_AREA_FRACTION * max(
        areas
    ):
        return False
    if any(cut.start.degrees + cut.end.degrees > 2 * _MAX_SHARP_NOTCH_DEGREES for cut in cuts):
        return False
    is_slender = max(shape.elongation for shape in shapes) > _MIN_BLADE_ELONGATION
    if is_slender and measure_shape(mask).length > _MIN_END_TO_END_RATIO * max(shape.length for shape in shapes):
        return False
    for part, shape in zip(parts, shapes, strict=True):
        adjacent_mask = dilate_by_square(part, 2)
        max_length = _MAX_NECK_FRACTION * max(shape.width, shape.length / 2)
        if any(cut.length > max_length and adjacent_mask[*cut.start.point[::-1]] for cut in cuts):
            return False
    return not _are_leaflets(mask, parts, shapes)


def _are_leaflets(mask: np.ndarray, parts: Sequence[np.ndarray], shapes: Sequence[OutlineShape]) -> bool:
    """Return whether three or more `parts` radiate from the centre of `mask`."""
    if len(parts) < _MIN_LEAFLET_COUNT:
        return False
    row, column = np.argwhere(mask).mean(axis=0).tolist()
    return all(
        cv2.pointPolygonTest(find_outer_contours(part)[0], (column, row), True)
        > -_MAX_HUB_DISTANCE_FRACTION * shape.length
        for part, shape in zip(parts, shapes, strict=True)
    )
