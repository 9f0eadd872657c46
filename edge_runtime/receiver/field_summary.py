"""A field map's summary. Its verdict applies to the whole field, so one defective frame does not decide it."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from edge_runtime.core.diagnostics import UNKNOWN_CODE, Diagnostic, DiagnosticType, Severity
from edge_runtime.core.position_accuracy import PositionAccuracy
from edge_runtime.core.scene import Grid
from edge_runtime.features.weeds import WEEDS_EXCLUDED
from edge_runtime.mapping.repeatability import Repeatability
from edge_runtime.mapping.summary import (
    MAX_FLAGGED_FRACTION,
    MapStatistics,
    Summary,
    build_accuracy_fields,
    build_note_fields,
)
from edge_runtime.mapping.verdict import decide_verdict, find_capture_defect, iter_estimate_diagnostics
from edge_runtime.model.thin_canopy import THIN_TARGET
from edge_runtime.receiver.blend import CELL_SIZE
from edge_runtime.receiver.coverage import CoverageDefect
from edge_runtime.receiver.field_accuracy import describe_placement, describe_untied_regions
from edge_runtime.receiver.frames import FIELD_ID_PREFIX

_REFLY_CAUTION_FRACTION = 0.02  # of the field's area
_MAX_ID_LENGTH = 100
_PER_FRAME_FIELDS = (
    "alignment_error",
    "saturation",
    "light_change",
    "tilt",
    "repeat_sd",
    "repeat_sd_uncorrected",
    "cell_sd",
    "cell_size",
    "position_error",
    "main_block_position_error",
    "shared_position_error",
    "tie_error",
    "cross_line_error",
    "gps_residual",
    "frame_count",
    "tied_frame_count",
)
_ESTIMATE_FIELDS = ("mean", "sd", "minimum", "p02", "median", "p98", "maximum", "uncertainty")

FIELD_REFLY = DiagnosticType("field-refly", Severity.NOTE, "fly {area:.0f} m² again: {reason}")
FIELD_PARTIAL = DiagnosticType(
    "field-partial",
    Severity.CAUTION,
    "{omitted_count} captures of the flight have no map by this model, and are left out",
)
FIELD_BLENDED = DiagnosticType("field-blended", Severity.NOTE, "blended from {map_count} maps")


def format_field_id(first_map_id: str) -> str:
    """Return the id of the field map whose first frame is `first_map_id`."""
    return f"{FIELD_ID_PREFIX}{first_map_id}"[:_MAX_ID_LENGTH]


def summarise_field(
    summaries: Sequence[Summary],
    grid: Grid,
    statistics: MapStatistics,
    cover_sums: np.ndarray,
    agreement: np.ndarray,
    defects: Sequence[CoverageDefect],
    accuracy: PositionAccuracy | None,
    *,
    field_id: str | None = None,
    omitted_count: int = 0,
) -> Summary:
    """Return the summary of a field map.

    Parameters
    ----------
    summaries : sequence of Summary
        The frames' summaries, in time order.
    grid : Grid
        The field map's grid.
    statistics : MapStatistics
        The statistics of the field map's pixels.
    cover_sums : ndarray of shape (2,)
        The number of pixels with data, and the sum of their cover.
    agreement : ndarray of shape (5,)
        `BlendedTile.agreement`, summed over the tiles.
    defects : sequence of CoverageDefect
        The ground to fly again.
    accuracy : PositionAccuracy or None
        The result of `compute_field_accuracy`.
    field_id : str, optional
        By default, it is derived from the first of `summaries`.
    omitted_count : int
        The number of the flight's captures that have a map only by an earlier model.
    """
    pixel_size = grid.pixel_size or 1
    valid_pixel_count, cover_sum = cover_sums
    repeatability = Repeatability.from_sums(agreement, CELL_SIZE * pixel_size)
    frame_pixel_count = max(sum(frame.pixels for frame in summaries), 1)
    thin_fraction = min(
        sum(frame.thin * frame.pixels for frame in summaries) / frame_pixel_count, statistics.out_of_domain_fraction
    )
    estimate_diagnostics = list(iter_estimate_diagnostics(statistics, thin_fraction, repeatability))
    diagnostics = [*estimate_diagnostics, *_describe_refly(defects, valid_pixel_count * pixel_size**2)]
    if accuracy and accuracy.regions:
        diagnostics.append(describe_untied_regions(accuracy.regions))
    valid_frames = [frame for frame in summaries if frame.pixels and not find_capture_defect(frame)] or list(summaries)
    diagnostics += _find_common_diagnostics(valid_frames, estimate_diagnostics)
    if omitted_count:
        diagnostics.append(FIELD_PARTIAL(omitted_count=omitted_count))
    diagnostics.append(FIELD_BLENDED(map_count=len(summaries)))
    severities = [
        _find_majority_severity(summaries, valid_frames),
        *(diagnostic.severity for diagnostic in diagnostics),
    ]
    closed_targets = (frame.target for frame in summaries if frame.target != THIN_TARGET)
    fields = {
        "id": field_id or format_field_id(summaries[0].id),
        "source": f"{summaries[0].source} to {summaries[-1].source}",
        "captured_at": summaries[0].captured_at,
        "width": grid.shape[1],
        "height": grid.shape[0],
        "pixel_size": pixel_size,
        "reduction": 1,
        "pixels": statistics.pixel_count,
        "cover": round(float(cover_sum / max(valid_pixel_count, 1)), 4),
        "target": THIN_TARGET if thin_fraction > MAX_FLAGGED_FRACTION else next(closed_targets, THIN_TARGET),
        "thin": round(thin_fraction, 4),
        "verdict": decide_verdict(severities, statistics.pixel_count),
        **build_note_fields(diagnostics),
        "weed_area": valid_frames[-1].weed_area
        if any(note.code == WEEDS_EXCLUDED.code for note in diagnostics)
        else 0.0,
        "placement": describe_placement(accuracy),
        **build_accuracy_fields(accuracy),
    }
    if repeatability:
        fields |= repeatability.build_summary_fields()
    cleared_fields = dict.fromkeys([*_PER_FRAME_FIELDS, *_ESTIMATE_FIELDS])
    return valid_frames[-1].model_copy(
        update=cleared_fields | fields | statistics.compute_summary_fields() | grid.compute_bounds()
    )


def _describe_refly(defects: Sequence[CoverageDefect], field_area: float) -> list[Diagnostic]:
    """Return a diagnostic for each reason to fly again. They are cautions if they concern much of `field_area`."""
    areas = {reason: sum(defect.outline.area for defect in defects if defect.reason == reason) for _, reason in defects}
    severity = Severity.CAUTION if sum(areas.values()) > _REFLY_CAUTION_FRACTION * field_area else Severity.NOTE
    return [FIELD_REFLY(area=area, reason=reason).with_severity(severity) for reason, area in areas.items()]


def _find_majority_severity(frames: Sequence[Summary], valid_frames: Sequence[Summary]) -> Severity:
    """Return the severity that most frames reach, as they do if the model or the calibration is at fault."""
    verdicts = Counter(frame.verdict for frame in frames if frame.pixels or find_capture_defect(frame))
    if verdicts["unfit"] > verdicts.total() / 2:
        return Severity.UNFIT
    if sum(frame.verdict != "ok" for frame in valid_frames) > len(valid_frames) / 2:
        return Severity.CAUTION
    return Severity.NOTE


def _find_common_diagnostics(frames: Sequence[Summary], field_diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """Return the latest diagnostic of each type that over half of `frames` have, and `field_diagnostics` lack."""
    groups: dict[tuple[str, int], list[Diagnostic]] = {}
    for frame in frames:
        occurrences = Counter[str]()  # a frame may have several diagnostics of one type
        for diagnostic in frame.diagnostics:
            key = _get_legacy_key(diagnostic) if diagnostic.code == UNKNOWN_CODE else diagnostic.code
            groups.setdefault((key, occurrences[key]), []).append(diagnostic)
            occurrences[key] += 1
    field_keys = {key for diagnostic in field_diagnostics for key in (diagnostic.code, _get_legacy_key(diagnostic))}
    return [group[-1] for (key, _), group in groups.items() if key not in field_keys and len(group) > len(frames) / 2]


def _get_legacy_key(diagnostic: Diagnostic) -> str:
    """Return the message without its figures, which is all that identifies a note that was stored without a code."""
    return re.sub(r"[\d.]+", "", str(diagnostic))
