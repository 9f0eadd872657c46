"""How a scene was georeferenced, and the diagnostics of its position."""

from collections import Counter
from collections.abc import Iterator, Sequence

import numpy as np

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.formatting import format_list
from edge_runtime.core.placement import format_placement
from edge_runtime.core.position_accuracy import PositionAccuracy
from edge_runtime.flight.priors import FramePrior
from edge_runtime.flight.solution import FlightSolution

_MAX_LISTED_CAPTURES = 5
_MAX_LISTED_REGIONS = 4
_MAX_HEIGHT_RATIO = 1.5
_MAX_GPS_RESIDUAL_RATIO = 5.0  # to the tagged standard error
_REGION_FINDINGS = {
    "untied": "not tied to other captures, and positioned by the tags alone",
    "separate block": "a separate block, which is not tied to the main block",
    "weakly tied": "only weakly tied to the other captures",
}

CAPTURES_OMITTED = DiagnosticType("captures-omitted", Severity.CAUTION, "left out {captures}: {reason}")
NO_OVERLAP = DiagnosticType(
    "no-overlap",
    Severity.CAUTION,
    "no overlap ties this ground to other captures, so only the tags position it, to about {metres:g} m; water and "
    "blank soil cannot be matched, and elsewhere more overlap helps",
)
REGION_UNCERTAIN = DiagnosticType(
    "region-uncertain", Severity.CAUTION, "{captures}: {finding}; that ground is outlined, and may be {metres:g} m off"
)
MORE_REGIONS_UNCERTAIN = DiagnosticType(
    "more-regions-uncertain",
    Severity.CAUTION,
    "{region_count} smaller region(s) of uncertain position are outlined too",
)
GPS_DISAGREES = DiagnosticType(
    "gps-disagrees",
    Severity.CAUTION,
    "the GPS fixes disagree with the images by {residual:g} m, though their tags state {tagged_error:.2g} m, so "
    "positions and areas are less exact; check the RTK link",
)
HEIGHT_DISAGREES = DiagnosticType(
    "height-disagrees",
    Severity.CAUTION,
    "--height is {explicit_height:g} m, but the drone was {tagged_height:.0f} m above take-off",
)
CAMERA_TURNED = DiagnosticType(
    "camera-turned",
    Severity.CAUTION,
    "the sunlight shows that the camera is turned by {degrees} degrees against the light sensor's compass, so the "
    "map was turned; --camera-turn overrides this",
)


def describe_omission(names: Sequence[str], reason: str) -> list[Diagnostic]:
    """Return the diagnostic for captures that were left out, or none if `names` is empty."""
    return [CAPTURES_OMITTED(captures=format_list(names, _MAX_LISTED_CAPTURES), reason=reason)] if names else []


def describe_georeferencing(accuracy: PositionAccuracy, priors: Sequence[FramePrior], flight_height: float) -> str:
    """Return the summary's `placement` for a scene of the frames with these `priors`."""
    counts = Counter(prior.source for prior in priors)
    sources = "; ".join(
        source if len(counts) == 1 else f"{source} for {count} frame(s)" for source, count in counts.items()
    )
    return format_placement(accuracy, sources, flight_height, depends_on_compass=not priors[0].is_stabilised)


def iter_position_cautions(
    solution: FlightSolution, accuracy: PositionAccuracy, tagged_height: float | None, explicit_height: float | None
) -> Iterator[Diagnostic]:
    """Yield what is doubtful about a georeferenced scene. `tagged_height` is above the take-off point."""
    is_untied = not accuracy.tied_frame_count
    if is_untied and (accuracy.frame_count > 1 or solution.geometry.adjusted):
        yield NO_OVERLAP(metres=accuracy.error)
    regions = sorted(accuracy.regions, key=lambda region: -len(region.captures))
    for region in regions[:_MAX_LISTED_REGIONS]:
        yield REGION_UNCERTAIN(
            captures=format_list(region.captures, _MAX_LISTED_CAPTURES),
            finding=_REGION_FINDINGS[region.kind],
            metres=region.error,
        )
    if len(regions) > _MAX_LISTED_REGIONS:
        yield MORE_REGIONS_UNCERTAIN(region_count=len(regions) - _MAX_LISTED_REGIONS)
    tagged_error = float(np.median([prior.position_errors[0] for prior in solution.geometry.priors]))
    if accuracy.gps_residual and accuracy.gps_residual > _MAX_GPS_RESIDUAL_RATIO * tagged_error:
        yield GPS_DISAGREES(residual=accuracy.gps_residual, tagged_error=tagged_error)
    if is_untied and explicit_height and tagged_height:
        ratio = explicit_height / tagged_height
        if not 1 / _MAX_HEIGHT_RATIO < ratio < _MAX_HEIGHT_RATIO:
            yield HEIGHT_DISAGREES(explicit_height=explicit_height, tagged_height=tagged_height)
    if solution.camera_yaw:
        yield CAMERA_TURNED(degrees=solution.camera_yaw)
