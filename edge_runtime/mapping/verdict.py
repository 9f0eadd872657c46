"""Builds a finished map's summary: its id, its diagnostics and its verdict."""

import hashlib
import re
import unicodedata
from collections.abc import Iterable, Iterator
from datetime import UTC
from typing import TYPE_CHECKING, Any

import numpy as np

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.mapping.summary import (
    MAX_FLAGGED_FRACTION,
    MapStatistics,
    Summary,
    Verdict,
    build_accuracy_fields,
    build_note_fields,
)
from edge_runtime.model.applicability import MODEL_LINEAGE
from edge_runtime.model.thin_canopy import THIN_NDVI, THIN_TARGET
from edge_runtime.sensors.alignment.aligner import MAX_ALIGNMENT_ERROR
from edge_runtime.sensors.quality import MAX_SATURATION, MAX_TILT_DEGREES
from edge_runtime.sensors.radiometry.irradiance import LIGHT_CHANGE_THRESHOLD

if TYPE_CHECKING:  # they load the model's libraries, which the commands that only read a map do not need
    from edge_runtime.mapping.plan import MapPlan
    from edge_runtime.mapping.repeatability import Repeatability

DOMAIN_CAUTION_FRACTION = 0.1  # of the pixels that are thin, paler or out of domain
# Of the leaf area that has no estimate. The second also limits the saturated fraction of a band.
MISSING_CAUTION_FRACTION = 0.05
MISSING_UNFIT_FRACTION = 0.25
SPARSE_COVER_FRACTION = 0.05  # of the scene's pixels with data
_MAX_ID_NAME_LENGTH = 48
ID_DIGEST_LENGTH = 12  # hexadecimal digits of the hash that ends a map's id
# Keys that repeat what `notes` say. They are not hashed, so a map has the same id with and without them.
_UNHASHED_KEYS = {"codes", "weed_area"}

NO_PLANTS = DiagnosticType(
    "no-plants", Severity.NOTE, "no plants were found; if there are some, check the band order and the exposure"
)
MODEL_WEAK = DiagnosticType(
    "model-weak",
    Severity.CAUTION,
    "the model is {quality}: on held-out samples its R2{scope} was {r2:.2f}; add readings of pale and dark plants",
)
THIN_CANOPY = DiagnosticType(
    "thin-canopy",
    Severity.CAUTION,
    "{fraction:.0%} of the pixels are thin canopy (NDVI under {ndvi}), where a ranking follows leaf area and not "
    "chlorophyll; adapt the model to readings of such plants, or fly when the canopy has closed",
)
OUTSIDE_DOMAIN = DiagnosticType(
    "outside-domain",
    Severity.CAUTION,
    "{fraction:.0%} of the pixels are unlike the model's training data; adapt it to readings of such plants",
)
MODEL_MISFIT = DiagnosticType(
    "model-misfit",
    Severity.UNFIT,
    "the model does not fit this scene: {fraction:.0%} of the pixels are unlike the model's training data; adapt it"
    " to readings of such plants",
)
PALER_THAN_READINGS = DiagnosticType(
    "paler-than-readings",
    Severity.CAUTION,
    "{fraction:.0%} of the pixels are paler than the model's readings, so their values are only ranks; take "
    "readings of those plants, and check that they are pale and not thin",
)
PATTERN_UNCLEAR = DiagnosticType(
    "pattern-unclear",
    Severity.CAUTION,
    "frames disagree about one spot nearly as much as spots differ, so do not act on this map's pattern",
)
LEAF_AREA_LOST = DiagnosticType(
    "leaf-area-lost", Severity.CAUTION, "{fraction:.0%} of the leaves has no estimate; check for saturation"
)
HEAVILY_SATURATED = DiagnosticType(
    "heavily-saturated",
    Severity.UNFIT,
    "so much is saturated that only the darker plants are left; fly again with a lower exposure",
)
COVER_SPARSE = DiagnosticType(
    "cover-sparse",
    Severity.CAUTION,
    "plants cover only {cover:.1%} of the scene, so many of their pixels may be part soil; fly lower",
)
SCENE_SIMULATED = DiagnosticType("scene-simulated", Severity.NOTE, "the scene is simulated")


def summarise_map(
    plan: MapPlan, statistics: MapStatistics, cover: float, thin_fraction: float, checksum: int
) -> Summary:
    """Return the summary of a finished map.

    `cover` is the fraction of the pixels with data that have an estimate, and `thin_fraction` is the fraction of those
    that are thin canopy. `checksum` covers the estimates, so that the id changes whenever the map does.
    """
    card = plan.model.card
    metadata = plan.metadata
    grid = plan.grid
    diagnostics = _collect_diagnostics(plan, statistics, cover, thin_fraction)
    weeds = plan.source.crop_mask.weeds if plan.source.crop_mask else None
    fields: dict[str, Any] = (
        statistics.compute_summary_fields() | grid.compute_bounds() | build_accuracy_fields(metadata.position_accuracy)
    )
    if plan.repeatability:
        fields |= plan.repeatability.round_figures().build_summary_fields()
    ranking_name = THIN_TARGET if thin_fraction > MAX_FLAGGED_FRACTION else card.ranking_name
    summary = Summary(
        id="unnamed",
        source=metadata.source,
        captured_at=metadata.captured_at,
        target=ranking_name if plan.applicability.ranking_reason else card.target,
        unit="" if plan.applicability.ranking_reason else card.unit,
        ranking=bool(plan.applicability.ranking_reason),
        model_sha256=plan.model.sha256,
        model_simulated=card.provenance.simulated,
        model_starter=card.provenance.starter,
        conversion=card.conversion,
        radiometry="sensor-only" if metadata.radiometry == "sensor-only" else "reflectance",
        calibration=metadata.calibration,
        alignment_error=None if metadata.alignment_error is None else round(metadata.alignment_error, 2),
        saturation=metadata.saturation,
        light_change=metadata.light_change,
        tilt=metadata.tilt,
        placement=metadata.placement,
        view_angle=metadata.view_angle,
        shade_corrected=bool(plan.source.shade_correction),
        width=grid.shape[1],
        height=grid.shape[0],
        pixel_size=grid.pixel_size,
        support_pixels=2 * plan.radius + 1,
        pixels=statistics.pixel_count,
        cover=round(cover, 4),
        shared_uncertainty=round(plan.applicability.shared_uncertainty, 3),
        paler_than=plan.estimator.paler_than,
        thin=round(thin_fraction, 4),
        weed_area=round(weeds.weed_area) if weeds else 0,
        verdict=decide_verdict((diagnostic.severity for diagnostic in diagnostics), statistics.pixel_count),
        **build_note_fields(diagnostics),
        **fields,
    )
    hashed_json = summary.model_dump_json(exclude=_UNHASHED_KEYS)
    digest = hashlib.sha256(f"{hashed_json} {checksum} {grid.transform}".encode()).hexdigest()
    timestamp = f"{metadata.captured_at.astimezone(UTC):%Y%m%dT%H%M%SZ}" if metadata.captured_at else ""
    ascii_source = unicodedata.normalize("NFKD", metadata.source).encode("ascii", "ignore").decode()
    name = re.sub(r"[^A-Za-z0-9]+", "_", ascii_source)[:_MAX_ID_NAME_LENGTH].strip("_")
    return summary.model_copy(update={"id": "-".join(filter(None, [timestamp, name, digest[:ID_DIGEST_LENGTH]]))})


def find_capture_defect(summary: Summary) -> str | None:
    """Return the first defect of a raw capture that flying again could remove, short enough for a pilot's screen."""
    defects = {
        "saturated, so lower the exposure": (summary.saturation or 0) > MAX_SATURATION,
        "the light has changed": (summary.light_change or 1) > LIGHT_CHANGE_THRESHOLD and summary.verdict != "ok",
        "the camera was tilted": (summary.tilt or 0) > MAX_TILT_DEGREES,
        "the bands do not align, so fly higher": (summary.alignment_error or 0) > MAX_ALIGNMENT_ERROR,
    }
    return next((reason for reason, is_present in defects.items() if is_present), None)


def decide_verdict(severities: Iterable[Severity], pixel_count: int) -> Verdict:
    """Return the verdict of a map or a field map that has `pixel_count` estimates and findings of `severities`."""
    distinct_severities = set(severities)
    if Severity.UNFIT in distinct_severities:
        return "unfit"
    if not pixel_count:
        return "empty"
    return "caution" if Severity.CAUTION in distinct_severities else "ok"


def iter_estimate_diagnostics(
    statistics: MapStatistics, thin_fraction: float, repeatability: Repeatability | None
) -> Iterator[Diagnostic]:
    """Yield what the flags and the repeatability of a map or a field map show to be wrong with its estimates."""
    is_unfit = statistics.out_of_domain_fraction > MAX_FLAGGED_FRACTION
    other_fraction = statistics.out_of_domain_fraction - thin_fraction
    if thin_fraction > DOMAIN_CAUTION_FRACTION:
        yield _escalate_severity(THIN_CANOPY(fraction=thin_fraction, ndvi=THIN_NDVI), is_unfit=is_unfit)
    if other_fraction > DOMAIN_CAUTION_FRACTION or (is_unfit and thin_fraction <= DOMAIN_CAUTION_FRACTION):
        yield MODEL_MISFIT(fraction=other_fraction) if is_unfit else OUTSIDE_DOMAIN(fraction=other_fraction)
    if statistics.paler_fraction > DOMAIN_CAUTION_FRACTION:
        yield PALER_THAN_READINGS(fraction=statistics.paler_fraction)
    if repeatability and repeatability.is_pattern_unclear:
        yield PATTERN_UNCLEAR()


def _escalate_severity(diagnostic: Diagnostic, *, is_unfit: bool) -> Diagnostic:
    return diagnostic.with_severity(Severity.UNFIT) if is_unfit else diagnostic


def _collect_diagnostics(
    plan: MapPlan, statistics: MapStatistics, cover: float, thin_fraction: float
) -> list[Diagnostic]:
    """Return a map's diagnostics, the most severe first."""
    if not statistics.pixel_count:
        return [NO_PLANTS(), *plan.cautions]
    diagnostics = [*_iter_map_diagnostics(plan, statistics, cover, thin_fraction), *plan.cautions]
    if plan.applicability.ranking_reason:
        diagnostics.append(plan.applicability.ranking_reason)
    diagnostics += plan.applicability.notes
    if lineage := plan.model.card.lineage:
        diagnostics.append(MODEL_LINEAGE(lineage=lineage))
    if plan.metadata.simulated:
        diagnostics.append(SCENE_SIMULATED())
    diagnostics += plan.notes
    return sorted(diagnostics, key=lambda diagnostic: -list(Severity).index(diagnostic.severity))


def _iter_map_diagnostics(
    plan: MapPlan, statistics: MapStatistics, cover: float, thin_fraction: float
) -> Iterator[Diagnostic]:
    """Yield the diagnostics of the model's validation scores and of the finished map."""
    metrics = plan.model.card.estimate
    if metrics.quality in ("of no use", "weak"):
        scope = " within one day" if metrics.flight_r2 < metrics.r2 else ""
        diagnostic = MODEL_WEAK(quality=metrics.quality, scope=scope, r2=metrics.flight_r2)
        yield _escalate_severity(diagnostic, is_unfit=metrics.quality == "of no use")
    yield from iter_estimate_diagnostics(statistics, thin_fraction, plan.repeatability)
    if leaves := plan.source.leaves:
        lost_fraction = 1 - statistics.pixel_count / int(np.count_nonzero(leaves.numbers))
        if lost_fraction > MISSING_CAUTION_FRACTION:
            yield _escalate_severity(
                LEAF_AREA_LOST(fraction=lost_fraction), is_unfit=lost_fraction > MISSING_UNFIT_FRACTION
            )
    if (plan.metadata.saturation or 0) > MISSING_UNFIT_FRACTION:
        yield HEAVILY_SATURATED()
    if cover < SPARSE_COVER_FRACTION and not plan.metadata.close_range:
        yield COVER_SPARSE(cover=cover)
