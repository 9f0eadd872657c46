"""Finds the ground that should be flown again."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from edge_runtime.mapping.verdict import find_capture_defect
from edge_runtime.receiver.frames import CorrectedMap

COVERAGE_GAP_REASON = "a gap in the coverage"
_MIN_WIDTH_METRES = 1.0
_SIMPLIFY_TOLERANCE_METRES = 0.2


class CoverageDefect(NamedTuple):
    """A polygon to fly again, with the reason."""

    outline: shapely.Geometry  # in the frames' CRS
    reason: str


def find_coverage_defects(frames: Sequence[CorrectedMap]) -> list[CoverageDefect]:
    """Return the gaps between `frames`, and the ground that only defective frames cover."""
    outlines = np.array([frame.outline for frame in frames])
    reasons = np.array([find_capture_defect(frame.map_file.summary) or "" for frame in frames])
    frame_width = math.sqrt(np.median(shapely.area(outlines)))
    covered_ground = shapely.union_all(outlines).simplify(_SIMPLIFY_TOLERANCE_METRES)
    # Gaps count only between the flight lines, since the outer edge is always irregular.
    track_hull = shapely.convex_hull(shapely.multipoints(shapely.centroid(outlines[~shapely.is_empty(outlines)])))
    closed_ground = covered_ground.buffer(2 * frame_width, join_style="mitre").buffer(
        -2 * frame_width, join_style="mitre"
    )
    ground_by_reason = {
        COVERAGE_GAP_REASON: closed_ground.intersection(track_hull.buffer(frame_width / 4)) - covered_ground
    }
    is_valid = reasons == ""
    is_untied = np.array([frame.is_untied for frame in frames])
    is_saturated = np.array([frame.is_saturated for frame in frames])
    if not is_valid.all():
        valid_tied_ground = shapely.union_all(outlines[is_valid & ~is_untied])
        valid_untied_ground = shapely.union_all(outlines[is_valid & is_untied])
        # In the blend, an untied frame does not replace a tied one, even if that is defective.
        is_irreplaceable = ~is_untied & ~is_saturated
        for reason in sorted(set(reasons[~is_valid].tolist())):
            has_reason = reasons == reason
            replaceable_ground = shapely.union_all(outlines[has_reason & ~is_irreplaceable]) - valid_untied_ground
            defective_ground = shapely.union_all([replaceable_ground, *outlines[has_reason & is_irreplaceable]])
            ground_by_reason[reason] = defective_ground - valid_tied_ground
    return [
        CoverageDefect(part, reason) for reason, ground in ground_by_reason.items() for part in split_wide_parts(ground)
    ]


def split_wide_parts(ground: shapely.Geometry) -> list[shapely.Geometry]:
    """Return the polygons of `ground`, which is in metres, without the strips narrower than `_MIN_WIDTH_METRES`."""
    opened = ground.buffer(-_MIN_WIDTH_METRES / 2).buffer(_MIN_WIDTH_METRES / 2, join_style="mitre")
    return [part for part in shapely.get_parts(opened) if part.area]
