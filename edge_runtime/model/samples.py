"""Predicts samples of mean reflectance. The rows of a table and the rows of an array both pass through here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from edge_runtime.core.bands import Band, find_band
from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.features.formula import Channel
from edge_runtime.model.applicability import MODEL_LINEAGE, Applicability, InputConditions
from edge_runtime.model.card import Card
from edge_runtime.model.estimator import Estimator
from edge_runtime.model.model import Model
from edge_runtime.model.predictions import Predictions
from edge_runtime.model.thin_canopy import THIN_NDVI

_NO_INTERVAL = DiagnosticType(
    "rows-without-interval",
    Severity.NOTE,
    "the predictions are in {unit}, with no interval until spadmap-train adapt gives one",
)
_MATCHED_BY_NAME = DiagnosticType(
    "rows-matched-by-name",
    Severity.NOTE,
    "{bands} matched by name alone, as the model or the table states no wavelengths",
)
_UNDEFINED = DiagnosticType(
    "rows-undefined", Severity.NOTE, "{count} row(s) have no prediction, as a band is missing or a feature is undefined"
)
_PALER = DiagnosticType(
    "rows-paler",
    Severity.NOTE,
    "{count} of {row_count} rows are paler than the model's readings: under {bound:g}, "
    "with predictions that are only ranks; see paler_than",
)
_THIN = DiagnosticType(
    "rows-thin",
    Severity.NOTE,
    f"{{count}} of {{row_count}} rows are thin canopy (NDVI under {THIN_NDVI}), "
    "where a ranking follows leaf area and not chlorophyll; see outside_domain",
)
_OUTSIDE_DOMAIN = DiagnosticType(
    "rows-outside-domain",
    Severity.NOTE,
    "{count} of {row_count} rows are unlike the model's training data; see outside_domain",
)


def predict_samples(
    model: Model,
    bands: Sequence[Band],
    reflectance: np.ndarray,
    textures: Mapping[Channel, np.ndarray],
    conditions: Sequence[InputConditions],
) -> Predictions:
    """Predict the model's target for samples, with their intervals and flags.

    Parameters
    ----------
    model : Model
        The loaded model.
    bands : sequence of Band
        In wavelength order.
    reflectance : ndarray of shape (band, sample)
        Fractions, with NaN where missing.
    textures : mapping of Channel to ndarray
        The value of each of the model's textures, by sample.
    conditions : sequence of InputConditions
        Of each sample. All have the same subject.

    Returns
    -------
    Predictions
        A ranking, if the conditions of any sample allow only that.

    Raises
    ------
    BandError
        If `bands` cannot supply one of the model's inputs.
    """
    card = model.card
    indices_by_applicability = _group_samples(model, conditions)
    ranking_reason = next(iter(indices_by_applicability)).ranking_reason
    is_leaves = (conditions[0].subject or card.subject) == "leaves"
    estimator = Estimator(model, bands, is_ranking=bool(ranking_reason), is_leaves=is_leaves, is_masked=True)
    inputs = estimator.evidence_reader.inputs
    channels = inputs.compute_sample_channels(bands, reflectance, textures)
    values, half_widths, flags = columns = np.empty((3, len(conditions)), np.float32)
    thin_count = 0
    for applicability, indices in indices_by_applicability.items():
        estimates, is_thin = estimator.predict_table(inputs.build_table(channels[:, indices]), applicability)
        columns[:, indices] = estimates
        if is_thin is not None:
            thin_count += int(np.count_nonzero(is_thin & np.isfinite(estimates.values)))
    red, nir = (find_band(bands, name) for name in ("red", "nir"))
    if not estimator.pallor and red is not None and nir is not None:
        estimator.flag_non_leaves(values, flags, reflectance[red], reflectance[nir])
    is_paler = (values < estimator.paler_bound) & (flags > 0)

    diagnostics = _describe_unit(card, ranking_reason)
    diagnostics += {str(note): note for entry in indices_by_applicability for note in entry.notes}.values()
    if card.lineage:
        diagnostics.append(MODEL_LINEAGE(lineage=card.lineage))
    diagnostics += filter(None, [check_band_matching(bands, card)])
    paler_count = int(is_paler.sum())
    counts = {
        _UNDEFINED: int(np.isnan(values).sum()),
        _PALER: paler_count,
        _THIN: thin_count,
        _OUTSIDE_DOMAIN: int(np.nansum(flags)) - paler_count - thin_count,
    }
    for diagnostic_type, count in counts.items():
        bound = {"bound": estimator.paler_bound} if diagnostic_type is _PALER else {}
        if count:
            diagnostics.append(diagnostic_type(count=count, row_count=len(values), **bound))
    return Predictions(
        values=values,
        half_widths=half_widths,
        flags=flags,
        paler_than=np.where(is_paler, estimator.paler_bound, np.nan),
        target=card.ranking_name if ranking_reason else card.target,
        unit="" if ranking_reason else card.unit,
        ranking=bool(ranking_reason),
        diagnostics=tuple(diagnostics),
    )


def check_band_matching(bands: Sequence[Band], card: Card) -> Diagnostic | None:
    """Return a diagnostic if some bands of `card` are matched to `bands` by name only."""
    linear_channels = [channel for channel in card.inputs.channels if not channel.statistic]
    band_names = card.inputs.build_mixer(linear_channels, bands).matched_by_name
    return _MATCHED_BY_NAME(bands=", ".join(band_names)) if band_names else None


def _group_samples(model: Model, conditions: Sequence[InputConditions]) -> dict[Applicability, list[int]]:
    """Return the indices under each applicability. A column has one unit, so if any sample is a ranking, all are."""
    indices_by_conditions: dict[InputConditions, list[int]] = {}
    for index, sample_conditions in enumerate(conditions):
        indices_by_conditions.setdefault(sample_conditions, []).append(index)
    groups: dict[Applicability, list[int]] = {}
    for sample_conditions, indices in indices_by_conditions.items():
        groups.setdefault(model.assess_applicability(sample_conditions), []).extend(indices)
    ranking = next((applicability for applicability in groups if applicability.ranking_reason), None)
    if ranking:
        return {ranking: list(range(len(conditions)))}
    return {applicability: sorted(indices) for applicability, indices in groups.items()}


def _describe_unit(card: Card, ranking_reason: Diagnostic | None) -> list[Diagnostic]:
    """Return a diagnostic if the predictions have no unit or no interval. That of a ranking has its reason's code."""
    if ranking_reason:
        template = f"the predictions are {{name}}, with no unit or interval: {ranking_reason.template}"
        parameters = {"name": card.ranking_name, **ranking_reason.parameters}
        return [replace(ranking_reason, template=template, parameters=parameters)]
    return [] if card.interval else [_NO_INTERVAL(unit=card.unit)]
