"""Assessment of whether a model's estimates have their unit on an input, and of how much its interval widens there.

See docs/trust.md.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from statistics import fmean
from typing import NamedTuple

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import InputError
from edge_runtime.core.scene import Scene, SceneMetadata
from edge_runtime.model.card import Card, Subject
from edge_runtime.model.scope import (
    Bounds,
    SamplingSession,
    Scope,
    compute_bounds_distance,
    compute_solar_day,
    is_same_field,
)

MAX_UNTESTED_DAYS = 21  # the longest step between the dates on which the default `other_day` was measured
SHARED_DRIFT_FRACTION = 0.5  # of its variance shifts a whole field; the rest differed between real wheat plots
FLAT_PANEL_BIAS = 0.12  # of a typical estimate: one value for all bands moved a real map by 4.7 SPAD

MODEL_LINEAGE = DiagnosticType("model-lineage", Severity.NOTE, "{lineage}")
RANKING_UNADAPTED = DiagnosticType(
    "ranking-unadapted", Severity.NOTE, "a ranking only: spadmap-train adapt gives it a unit, from 10 to 30 readings"
)
RANKING_OTHER_IMAGE = DiagnosticType(
    "ranking-other-image",
    Severity.NOTE,
    "a ranking only: the model's readings are of another image, whose calibration was not stated; extract them with"
    " --light",
)
RANKING_CALIBRATION_UNSTATED = DiagnosticType(
    "ranking-calibration-unstated",
    Severity.NOTE,
    "a ranking only: the image does not say how it was calibrated; if a panel was used, give --light panel",
)
RANKING_NO_PANEL = DiagnosticType(
    "ranking-no-panel",
    Severity.NOTE,
    "a ranking only: the light sensor alone calibrated this input; a panel shot gives absolute values",
)
RANKING_SENSOR_MODEL = DiagnosticType(
    "ranking-sensor-model",
    Severity.NOTE,
    "a ranking only: the model learnt from light-sensor calibration; --light sensor matches it",
)
RANKING_OTHER_FIELD = DiagnosticType(
    "ranking-other-field",
    Severity.NOTE,
    "a ranking only: the model's readings are of another field; adapt it to readings of this one",
)
RANKING_OTHER_DAY = DiagnosticType(
    "ranking-other-day",
    Severity.NOTE,
    "a ranking only: a light sensor's level shifts between days; adapt the model to readings of this one",
)
RANKING_DISTANT_DAY = DiagnosticType(
    "ranking-distant-day",
    Severity.NOTE,
    "a ranking only: the nearest readings are {day_count} days away; add a few of this day, and adapt again",
)
RANKING_OTHER_SUBJECT = DiagnosticType(
    "ranking-other-subject", Severity.NOTE, "a ranking only: the model is for {subject}"
)
SCOPE_UNRECORDED = DiagnosticType(
    "scope-unrecorded",
    Severity.NOTE,
    "the model does not record where it holds, so only its flags can judge this input",
)
PANEL_FLAT = DiagnosticType(
    "panel-flat",
    Severity.NOTE,
    "the panel was given one reflectance for all bands, so the interval is wider; give each band's own",
)
FIELD_UNSAMPLED = DiagnosticType(
    "field-unsampled",
    Severity.NOTE,
    "no reading is known to be of this field, so the interval is that of fields which the model had not seen",
)
DAY_UNSAMPLED = DiagnosticType(
    "day-unsampled",
    Severity.NOTE,
    "no reading is known to be of this day, so the interval is wider; a few readings would narrow it",
)
SEVERAL_FIELDS = DiagnosticType(
    "several-fields",
    Severity.NOTE,
    "the readings of this day are of several fields, so their mean level is used, with a wider interval",
)
SCOPE_UNCOMPARED = DiagnosticType(
    "scope-uncompared",
    Severity.NOTE,
    "the {properties} cannot be compared with the readings', so only the flags can judge this input",
)


class InputConditions(NamedTuple):
    """The acquisition conditions of a scene or of a table's row. A field that is not stated is None.

    Attributes
    ----------
    radiometry : str
        How the reflectance was calibrated.
    subject : {"leaves", "canopy"} or None
        What was imaged.
    day : date or None
        The date in local solar time.
    bounds : Bounds or None
        West, south, east and north, in degrees.
    field : str or None
        The field's name in a table.
    image_fingerprint : str or None
        Identifies the source image.
    panel : tuple of float or None
        The stated reflectance of the calibration panel, by band.
    """

    radiometry: str
    subject: Subject | None
    day: date | None = None
    bounds: Bounds | None = None
    field: str | None = None
    image_fingerprint: str | None = None
    panel: tuple[float, ...] | None = None

    @classmethod
    def from_scene(cls, scene: Scene) -> InputConditions:
        """Read the conditions from the scene's metadata and georeference."""
        return cls.from_metadata(scene.metadata, scene.grid.compute_bounds())

    @classmethod
    def from_metadata(cls, metadata: SceneMetadata, edges: Mapping[str, float] | None) -> InputConditions:
        """Read the conditions from a scene's `metadata` and the `edges` of `Grid.compute_bounds`."""
        bounds: Bounds | None = None
        if edges:
            bounds = (edges["west"], edges["south"], edges["east"], edges["north"])
        elif metadata.position:
            bounds = (*metadata.position, *metadata.position)
        day = None
        if metadata.captured_at:
            day = compute_solar_day(metadata.captured_at, longitude=bounds[0] if bounds else 0)
        return cls(
            radiometry=metadata.radiometry,
            subject="leaves" if metadata.close_range else "canopy",
            day=day,
            bounds=bounds,
            image_fingerprint=metadata.fingerprint,
            panel=metadata.panel,
        )


@dataclass(frozen=True)
class Applicability:
    """How a model applies to one input. All numbers are in the unit of the estimates.

    Attributes
    ----------
    ranking_reason : Diagnostic or None
        Why the estimates are only a ranking, or None if they have the model's unit.
    offset : float
        Added to every estimate.
    drift : float
        A half-width that is added to the interval in quadrature.
    bias : float
        A half-width that is added to the interval linearly.
    notes : tuple of Diagnostic
        The reasons for `drift` and `bias`, and the comparisons that could not be made.
    """

    ranking_reason: Diagnostic | None = None
    offset: float = 0.0
    drift: float = 0.0
    bias: float = 0.0
    notes: tuple[Diagnostic, ...] = ()

    @property
    def shared_uncertainty(self) -> float:
        """The part of `drift` that shifts a whole field, and so does not average out over it."""
        return self.drift * math.sqrt(SHARED_DRIFT_FRACTION)


def assess_applicability(card: Card, conditions: InputConditions, typical_value: float) -> Applicability:
    """Compare an input's conditions with those of a model's training readings.

    Parameters
    ----------
    card : Card
        The model's card.
    conditions : InputConditions
        The conditions of the scene or row.
    typical_value : float
        The magnitude of the model's estimates, from `Model.typical_value`.

    Returns
    -------
    Applicability
        The ranking reason, or the offset and the additional uncertainty.

    Raises
    ------
    InputError
        If the input and the readings state different panel reflectances, and either has one value for all bands.
    """
    if reason := _find_ranking_reason(card, conditions):
        return Applicability(reason)
    if card.scope is not None:
        applicability = _assess_scope(card.scope, conditions)
    elif card.provenance.starter and not card.adaptations:
        applicability = Applicability()
    else:
        applicability = Applicability(notes=(SCOPE_UNRECORDED(),))
    training_panel = card.scope.panel if card.scope else None
    if applicability.ranking_reason or not _has_flat_panel_bias(training_panel, conditions.panel):
        return applicability
    return replace(applicability, bias=FLAT_PANEL_BIAS * typical_value, notes=(*applicability.notes, PANEL_FLAT()))


def _find_ranking_reason(card: Card, conditions: InputConditions) -> Diagnostic | None:
    """Return why the card's subject or calibration allows only a ranking of this input, or None."""
    if card.relative:
        return RANKING_UNADAPTED()
    if card.subject and conditions.subject and conditions.subject != card.subject:
        return RANKING_OTHER_SUBJECT(subject="single leaves" if card.subject == "leaves" else "a canopy")
    if card.scope and any(conditions.image_fingerprint in session.images for session in card.scope.occasions):
        return None
    if card.radiometry == "unstated":
        return RANKING_OTHER_IMAGE()
    if conditions.radiometry == "unstated":
        return RANKING_CALIBRATION_UNSTATED()
    if card.radiometry == "reflectance" and conditions.radiometry != "reflectance":
        return RANKING_NO_PANEL()
    if conditions.radiometry != card.radiometry:
        return RANKING_SENSOR_MODEL()
    return None


def _assess_scope(scope: Scope, conditions: InputConditions) -> Applicability:
    """Return the applicability that follows from the input's field and day."""
    same_image = [session for session in scope.occasions if conditions.image_fingerprint in session.images]
    same_field = same_image or _find_field_sessions(scope, conditions)
    if not same_field and scope.other_field is not None:
        # An input with no position may be of any of the fields, so it keeps the level of its day.
        same_day = [session for session in scope.occasions if conditions.day and session.day == conditions.day]
        offset = _average_offsets(scope, same_day) if same_field is None else 0.0
        note = FIELD_UNSAMPLED()
        return Applicability(offset=offset, drift=max(scope.other_field, scope.other_day), notes=(note,))
    if same_field == []:  # unlike None, the fields were compared and none matched
        return Applicability(RANKING_OTHER_FIELD())
    candidates = same_field or list(scope.occasions)
    days = [session.day for session in candidates if session.day]
    is_day_comparable = bool(days and conditions.day)
    uncompared_properties = [
        name for name, is_comparable in (("place", same_field), ("day", is_day_comparable)) if not is_comparable
    ]
    matching_sessions = candidates
    if is_day_comparable and not same_image:
        matching_sessions = [session for session in candidates if session.day == conditions.day]
    notes: tuple[Diagnostic, ...] = ()
    if uncompared_properties and not same_image:
        notes = (SCOPE_UNCOMPARED(properties=" and ".join(uncompared_properties)),)
    if len(matching_sessions) == 1:
        (session,) = matching_sessions
        return Applicability(offset=session.offset, drift=_compute_offset_error(scope, session), notes=notes)
    if matching_sessions and (is_day_comparable or same_image) and scope.revision > 1:
        note = SEVERAL_FIELDS()
        drift = scope.other_day if scope.other_field is None else scope.other_field
        return Applicability(offset=_average_offsets(scope, matching_sessions), drift=drift, notes=(*notes, note))
    if conditions.day and days and not matching_sessions and not scope.days_tested:
        if conditions.radiometry == "sensor-only":
            return Applicability(RANKING_OTHER_DAY())
        day_count = min(abs((conditions.day - day).days) for day in days)
        if day_count > MAX_UNTESTED_DAYS:
            return Applicability(RANKING_DISTANT_DAY(day_count=day_count))
    note = DAY_UNSAMPLED()
    return Applicability(drift=scope.other_day, notes=(*notes, note))


def _compute_offset_error(scope: Scope, session: SamplingSession) -> float:
    """Return the additional half-width for a session whose offset was fitted to few readings.

    The model's interval already includes the offset error of an average reading, so only the excess is returned.
    """
    reading_counts = [other.readings for other in scope.occasions]
    excess = 1 / (1 + session.readings) - sum(count / (1 + count) for count in reading_counts) / sum(reading_counts)
    return scope.other_day * math.sqrt(max(excess, 0)) if session.offset else 0


def _average_offsets(scope: Scope, sessions: Sequence[SamplingSession]) -> float:
    """Return the mean offset of `sessions`, weighted by their readings."""
    if not sessions or scope.revision == 1:
        return 0.0
    return fmean([session.offset for session in sessions], [session.readings for session in sessions])


def _find_field_sessions(scope: Scope, conditions: InputConditions) -> list[SamplingSession] | None:
    """Return the sessions in the input's field, or None if neither positions nor names can be compared."""
    sessions = scope.occasions
    bounds = conditions.bounds
    if bounds and any(session.bounds for session in sessions):
        distances = {
            session: compute_bounds_distance(session.bounds, bounds)
            for session in sessions
            if session.bounds and is_same_field(session.bounds, bounds)
        }
        if scope.revision == 1:
            return [session for session in distances if session.field == conditions.field] or list(distances)
        return [session for session, distance in distances.items() if distance == min(distances.values())]
    if conditions.field and any(session.field for session in sessions):
        return [session for session in sessions if session.field == conditions.field]
    return None


def _has_flat_panel_bias(training_panel: tuple[float, ...] | None, input_panel: tuple[float, ...] | None) -> bool:
    """Return whether exactly one side states a panel reflectance, and states one value for all bands.

    Such a value ignores the panel's colour. The error cancels only if the readings and the input use the same value.
    """
    if training_panel == input_panel or not any(
        values and len(set(values)) == 1 for values in (training_panel, input_panel)
    ):
        return False
    if training_panel and input_panel:
        input_text, training_text = (
            ", ".join(f"{value:g}" for value in dict.fromkeys(panel)) for panel in (input_panel, training_panel)
        )
        raise InputError(
            f"the panel's reflectance is given as {input_text}, but was {training_text} for the model's readings; "
            "give both the same --panel-reflectance, or each band's own value to both"
        )
    return True
