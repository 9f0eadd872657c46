"""A field map's position accuracy, from the latest figures of its frames."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import shapely
from rasterio.crs import CRS

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.formatting import format_list
from edge_runtime.core.geodesy import WGS84, reproject_shapes
from edge_runtime.core.placement import format_placement
from edge_runtime.core.position_accuracy import PositionAccuracy, UncertainRegion
from edge_runtime.mapping.position_errors import format_distance
from edge_runtime.receiver.coverage import split_wide_parts
from edge_runtime.receiver.frames import CorrectedMap

_TAIL_PROBABILITY = 0.1  # of an error above its 90th percentile
_MIN_ERROR_METRES = 1e-6
_BISECTION_COUNT = 40
_STATED_DISTANCES = ("error", "shared_error", "tie_error", "cross_line_error", "gps_residual")
_WKT_DECIMALS = 8  # about a millimetre

FIELD_GROUND_UNTIED = DiagnosticType(
    "field-ground-untied",
    Severity.NOTE,
    "outlined ground may be {distance} off, as only untied frames show it: {captures}",
)


def pool_percentiles(percentiles: Sequence[float], weights: Sequence[float] | None = None) -> float:
    """Return the 90th percentile of a mixture of horizontal errors, from the 90th percentile of each component.

    Each component is taken to be circular normal, so its distance exceeds r with the probability
    ``0.1 ** (r / percentile) ** 2``. The result is the r at which the weighted mean of these probabilities is 0.1.

    Parameters
    ----------
    percentiles : sequence of float
        In metres; not empty.
    weights : sequence of float, optional
        Each component's weight, on any scale. They are equal if omitted or all zero.

    Returns
    -------
    float
        The pooled 90th percentile, in metres.
    """
    scales = np.maximum(percentiles, _MIN_ERROR_METRES)
    mixture_weights = np.array(weights) if weights and any(weights) else None
    lower = float(scales.min())
    upper = float(scales.max())
    for _ in range(_BISECTION_COUNT):
        middle = (lower + upper) / 2
        if np.average(_TAIL_PROBABILITY ** (middle / scales) ** 2, weights=mixture_weights) > _TAIL_PROBABILITY:
            lower = middle
        else:
            upper = middle
    return upper


def compute_field_accuracy(
    frames: Sequence[CorrectedMap], pixel_counts: Mapping[CorrectedMap, int], regions: tuple[UncertainRegion, ...]
) -> PositionAccuracy | None:
    """Combine the accuracy of a field map's frames.

    Parameters
    ----------
    frames : sequence of CorrectedMap
        All frames of the field map.
    pixel_counts : mapping of CorrectedMap to int
        The number of the field map's pixels that each frame dominates.
    regions : tuple of UncertainRegion
        The result of `find_untied_regions`.

    Returns
    -------
    PositionAccuracy or None
        None if a frame states no position error, as the maps of earlier releases do not.
    """
    errors = _get_position_errors(frames)
    if not errors:
        return None
    summaries = [frame.map_file.summary for frame in frames]
    weights = [pixel_counts.get(frame, 0) for frame in frames]
    residuals = [summary.gps_residual for summary in summaries if summary.gps_residual is not None]
    main_block_error = None
    if regions:
        tied_frames = [frame for frame in frames if not frame.is_untied]
        main_block_error = pool_percentiles(
            [errors[frame] for frame in tied_frames], [pixel_counts.get(frame, 0) for frame in tied_frames]
        )
    return PositionAccuracy(
        error=pool_percentiles(list(errors.values()), weights),
        shared_error=_pool_stated_percentiles([summary.shared_position_error for summary in summaries]) or 0.0,
        tie_error=_pool_stated_percentiles([summary.tie_error for summary in summaries]),
        cross_line_error=_pool_stated_percentiles([summary.cross_line_error for summary in summaries]),
        gps_residual=float(np.sqrt(np.mean(np.square(residuals)))) if residuals else None,
        frame_count=len(frames),
        tied_frame_count=sum(bool(frame.is_tied) for frame in frames),
        regions=regions,
        main_block_error=main_block_error,
    )


def describe_placement(accuracy: PositionAccuracy | None) -> str:
    """Return the `placement` sentence of a field map's summary."""
    if accuracy is None:
        return "by the device, which did not measure the accuracy of every map: expect a few metres"
    distances: dict[str, Any] = {
        name: float(f"{metres:.2g}") for name in _STATED_DISTANCES if (metres := getattr(accuracy, name)) is not None
    }
    return format_placement(replace(accuracy, **distances), "GPS and attitude")


def describe_untied_regions(regions: Sequence[UncertainRegion], max_name_count: int = 4) -> Diagnostic:
    """Return a note that names up to `max_name_count` captures of the non-empty `regions`."""
    names = dict.fromkeys(name for region in regions for name in region.captures)
    distance = format_distance(max(region.error for region in regions))
    return FIELD_GROUND_UNTIED(distance=distance, captures=format_list(names, max_name_count))


def _pool_stated_percentiles(percentiles: Sequence[float | None]) -> float | None:
    stated_percentiles = [percentile for percentile in percentiles if percentile is not None]
    return pool_percentiles(stated_percentiles) if stated_percentiles else None


def _get_position_errors(frames: Sequence[CorrectedMap]) -> dict[CorrectedMap, float]:
    """Return each frame's position error, or nothing unless every frame states one."""
    errors = {frame: frame.position_error for frame in frames if frame.position_error is not None}
    return errors if len(errors) == len(frames) else {}


def find_untied_regions(frames: Sequence[CorrectedMap]) -> tuple[UncertainRegion, ...]:
    """Return each piece of ground that only untied frames show, or none if no tied frame is blended."""
    errors = _get_position_errors(frames)
    blended_frames = [frame for frame in errors if not frame.is_saturated]
    untied_frames = [frame for frame in blended_frames if frame.is_untied]
    tied_outlines = np.array([frame.outline for frame in blended_frames if not frame.is_untied], object)
    if not untied_frames or not len(tied_outlines):
        return ()
    untied_ground = shapely.union_all([frame.outline for frame in untied_frames])
    overlapping_outlines = tied_outlines[shapely.intersects(untied_ground, tied_outlines)]
    parts = split_wide_parts(untied_ground - shapely.union_all(overlapping_outlines))
    untied_errors = {frame: errors[frame] for frame in untied_frames}
    return tuple(_build_region(part, untied_errors, frames[0].map_file.grid.crs) for part in parts)


def _build_region(outline: shapely.Geometry, untied_errors: Mapping[CorrectedMap, float], crs: CRS) -> UncertainRegion:
    frames = [frame for frame in untied_errors if frame.outline.intersects(outline)]
    areas = [frame.outline.intersection(outline).area for frame in frames]
    (outline_degrees,) = reproject_shapes(np.array([outline]), crs, WGS84)
    return UncertainRegion(
        kind="untied",
        captures=tuple(frame.map_file.summary.source for frame in frames),
        error=round(pool_percentiles([untied_errors[frame] for frame in frames], areas), 2),
        outline=shapely.to_wkt(outline_degrees, rounding_precision=_WKT_DECIMALS),
    )
