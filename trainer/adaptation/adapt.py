"""Adaptation of a base model to a table of a few readings, with cross-validation of the result."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.stats import t as t_distribution

from edge_runtime.core.errors import prefix_errors
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.features.feature_set import FeatureSet
from edge_runtime.model.card import FORMAT_VERSION, Adaptation, Card, ValidationMetrics
from edge_runtime.model.domain import EllipsoidDistance
from edge_runtime.model.model import Model
from edge_runtime.model.uncertainty import Interval
from trainer.adaptation import conversion
from trainer.adaptation.estimator import AdaptedEstimator
from trainer.adaptation.features import extend_feature_set
from trainer.adaptation.readings import MIN_READING_COUNT, check_trend, drop_outlier_row, select_valid_rows
from trainer.adaptation.validation import TrainingData
from trainer.domain import add_domain_limits, fit_leverage, recentre_domain
from trainer.export.verification import export_model
from trainer.folds import Split
from trainer.learners.gaussian_process import GaussianProcess
from trainer.predict import compute_model_channels, describe_band_matching
from trainer.samples.conditions import read_row_conditions
from trainer.samples.table import SampleTable
from trainer.samples.target import read_target, resolve_target_name, resolve_unit
from trainer.scope import SessionAssignment
from trainer.study.grouping import group_rows
from trainer.study.scores import compute_scores, compute_within_stage_r2
from trainer.uncertainty import INTERVAL_COVERAGE


class AdaptationResults(StrictModel):
    """The errors of a model before and after its adaptation to readings, in `unit`.

    Attributes
    ----------
    rows : int
        The number of table rows that were used.
    rmse_before : float or None
        The RMSE of the base model, or None if its unit is not comparable with the readings'.
    rmse_of_mean : float
        The cross-validated RMSE of predicting the mean of the training readings.
    estimate : ValidationMetrics
        The metrics of the adapted model, cross-validated by group.
    adaptation : Adaptation
        The entry that was appended to the model card.
    """

    target: str
    unit: str
    rows: int
    rmse_before: float | None
    rmse_of_mean: float
    estimate: ValidationMetrics
    adaptation: Adaptation
    notes: tuple[str, ...]

    def format_summary(self) -> str:
        """Return the errors before and after the adaptation, and the notes, as text for the terminal."""
        unit = f" {self.unit}".rstrip()
        estimate = self.estimate
        before = "none, as the units differ" if self.rmse_before is None else f"{self.rmse_before:.3g}{unit}"
        lines = [
            f"adapted to {self.rows} readings of {self.target}",
            f"RMSE before: {before}",
            f"RMSE after:  {estimate.rmse:.3g}{unit}, R² {estimate.r2:.2f}, by {estimate.validation}; "
            f"guessing the readings' mean gives {self.rmse_of_mean:.3g}",
            f"90 % interval: ±{estimate.interval:.3g}{unit} among the readings, and wider beyond them",
        ]
        if estimate.within_stage_r2 is not None:
            lines.insert(3, f"R² within one field and day: {estimate.within_stage_r2:.2f}")
        return "\n".join([*lines, *(f"  - {note}" for note in self.notes)])


@dataclass(frozen=True)
class AdaptationProblem:
    """The checked readings of `table`, and the estimator that is to be fitted to them.

    Attributes
    ----------
    rows : ndarray of int
        The indices of the table's rows that are used, which are the rows of `data`.
    inputs : FeatureSet
        The adapted model's features.
    group_name : str
        What one group of `data` is, such as "plot".
    rmse_before : float or None
        As in `AdaptationResults`.
    """

    table: SampleTable
    target: str
    unit: str
    rows: np.ndarray
    data: TrainingData
    estimator: AdaptedEstimator
    inputs: FeatureSet
    sessions: SessionAssignment
    group_name: str
    rmse_before: float | None
    notes: tuple[str, ...]


def adapt_model(
    model: Model, table: SampleTable, target: str, unit: str | None = None, group_column: str | None = None
) -> tuple[bytes, AdaptationResults]:
    """Fit a Gaussian process that maps a model's predictions, and band ratios, to a few readings.

    Parameters
    ----------
    model : Model
        The base model, such as a starter.
    table : SampleTable
        The readings and their reflectance. They may be of several days and fields.
    target : str
        The column of readings.
    unit : str, optional
        The readings' unit. The default is SPAD if `target` says so.
    group_column : str, optional
        Rows that share a value in this column are held out together. By default, groups are detected.

    Returns
    -------
    content : bytes
        The adapted model's file.
    results : AdaptationResults
        Its cross-validated errors, and notes.

    Raises
    ------
    InputError
        If there are too few or too many usable readings, or they are constant or fall as the predictions rise.
    BandError
        If the table lacks a band or a texture that `model` needs.
    """
    return fit_adaptation(prepare_adaptation(model, table, target, unit, group_column))


def prepare_adaptation(
    model: Model, table: SampleTable, target: str, unit: str | None = None, group_column: str | None = None
) -> AdaptationProblem:
    """Check the readings, and compute the process's inputs. The parameters and errors are those of `adapt_model`."""
    raw_table = table.raw_table
    notes = list(table.notes)
    with prefix_errors(raw_table.path):
        base_features = model.card.inputs.compute_features(compute_model_channels(table, model))
        all_base_predictions = model.predict(base_features).astype(float)
    all_readings = read_target(table, target, notes, unit)
    conditions = read_row_conditions(table, notes)
    target = resolve_target_name(raw_table, target)
    unit = resolve_unit(target, unit)

    rows = select_valid_rows(table, target, all_readings, all_base_predictions, notes)
    rows = drop_outlier_row(table, rows, all_base_predictions[rows], all_readings[rows], notes)
    base_predictions = all_base_predictions[rows]
    readings = all_readings[rows]
    measurements = table.measurements.select_rows(rows)
    check_trend(table, target, base_predictions, readings)

    grouping = group_rows(table, rows, readings, group_column, notes)
    groups = np.array(grouping.codes)
    group_count = len(np.unique(groups))
    if group_count < MIN_READING_COUNT / 2:
        notes.append(
            f"the readings are of only {group_count} separate locations, so these figures are themselves uncertain"
        )
    sessions = SessionAssignment.from_conditions([conditions[row] for row in rows])

    is_convertible = _can_convert_to_spad(model.card, unit)
    is_comparable = is_convertible or _has_same_unit(model.card, unit, base_predictions, readings)
    # A ranking's level may be far off, and the nonlinear conversion to SPAD would then distort it.
    first_conditions = conditions[rows[0]]._replace(panel=None)
    is_in_unit = is_comparable and not model.assess_applicability(first_conditions).ranking_reason
    inputs = extend_feature_set(model.card.inputs, measurements)
    channels = measurements.compute_channels(inputs)
    x = inputs.compute_features(channels).T.astype(float)
    process = GaussianProcess(rises=True, in_unit=is_in_unit)
    estimator = AdaptedEstimator(model, converts_to_spad=is_convertible and is_in_unit, gaussian_process=process)
    data = TrainingData(process, estimator.compute_process_inputs(x), readings, sessions.session_indices, groups)
    comparable_predictions = conversion.to_spad(base_predictions) if is_convertible else base_predictions
    return AdaptationProblem(
        table=table,
        target=target,
        unit=unit,
        rows=rows,
        data=data,
        estimator=estimator,
        inputs=inputs,
        sessions=sessions,
        group_name=grouping.column or ("set of replicates" if grouping.has_replicates else "reading"),
        rmse_before=compute_scores(readings, comparable_predictions).rmse if is_comparable else None,
        notes=tuple(notes),
    )


def fit_adaptation(problem: AdaptationProblem) -> tuple[bytes, AdaptationResults]:
    """Fit and cross-validate the adapted model, and return what `adapt_model` does."""
    table = problem.table
    raw_table = table.raw_table
    data = problem.data
    readings = data.readings
    estimator = problem.estimator
    model = estimator.base_model
    inputs = problem.inputs
    measurements = table.measurements.select_rows(problem.rows)
    channels = measurements.compute_channels(inputs)
    process = estimator.gaussian_process.fit(data.inputs, readings, data.session_indices)

    splits = data.make_splits()
    predictions = data.predict_held_out(splits)
    training_means = np.empty(len(readings))
    for train, test in splits:
        training_means[test] = readings[train].mean()
    group_count = data.group_count
    interval, half_width = _fit_leverage_interval(inputs, channels, predictions - readings, splits, group_count)
    is_leave_one_out = len(splits) == group_count
    validation = f"leaving out one {problem.group_name} at a time" if is_leave_one_out else f"{len(splits)} folds"
    metrics = compute_scores(readings, predictions).to_validation_metrics(
        validation, half_width, compute_within_stage_r2(readings, predictions, data.session_indices)
    )

    slope, offset = np.polyfit(data.inputs[:, 0], process.predict(data.inputs), 1)
    adaptation = Adaptation(
        table=raw_table.path.name,
        table_sha256=hashlib.sha256(raw_table.path.read_bytes()).hexdigest(),
        rows=len(readings),
        slope=slope,
        offset=offset,
        conversion=conversion.CONVERSION_NAME if estimator.converts_to_spad else None,
    )
    domain = recentre_domain(model.card.domain, inputs, channels)
    card_updates = {
        "target": problem.target,
        "unit": problem.unit,
        "relative": False,
        "inputs": inputs,
        "interval": interval,
        "estimate": metrics,
        "adaptations": (*model.card.adaptations, adaptation),
        "domain": add_domain_limits(domain, inputs, measurements, readings),
        "scope": problem.sessions.fit_scope(readings, half_width, data.predict_split, process.offsets_),
    }
    card = Card.model_validate(dict(model.card) | _build_card_settings(table, measurements.nir_level) | card_updates)

    notes = list(problem.notes)
    if _can_convert_to_spad(model.card, problem.unit):
        notes.append(f"the earlier model's µg/cm² were taken to SPAD by {conversion.CONVERSION_NAME}")
    if card.subject and not table.settings.subject:
        notes.append(f"the readings are taken to be of {card.subject}, as the model is; adapt another starter if not")
    results = AdaptationResults(
        target=problem.target,
        unit=problem.unit,
        rows=len(readings),
        rmse_before=problem.rmse_before,
        rmse_of_mean=compute_scores(readings, training_means).rmse,
        estimate=metrics,
        adaptation=adaptation,
        notes=(*_list_quality_notes(card), *notes, *filter(None, [describe_band_matching(table, card), card.lineage])),
    )
    return export_model(estimator, inputs.compute_features(channels).T.astype(float), card), results


def _can_convert_to_spad(card: Card, unit: str) -> bool:
    """Return whether `card` predicts chlorophyll in µg/cm² and the readings' `unit` is SPAD."""
    return (
        conversion.normalise_unit(card.unit) == "ugcm2"
        and conversion.normalise_unit(unit) == "spad"
        and "chl" in card.ranking_name
    )


def _has_same_unit(card: Card, unit: str, estimates: np.ndarray, readings: np.ndarray) -> bool:
    """Return whether `card` has `unit`. If either unit is unstated, the means must be within a factor of 2."""
    model_unit = conversion.normalise_unit(card.unit)
    reading_unit = conversion.normalise_unit(unit)
    if model_unit and reading_unit:
        return model_unit == reading_unit
    return bool(estimates.mean() / 2 < readings.mean() < 2 * estimates.mean())


def _fit_leverage_interval(
    inputs: FeatureSet, channels: np.ndarray, errors: np.ndarray, splits: Sequence[Split], group_count: int
) -> tuple[Interval, float]:
    """Return an interval that widens with leverage, and its mean half-width over the rows.

    It uses Student's t, because the empirical 90th percentile of a few `errors` depends on a single reading.
    """
    channel_table = inputs.build_table(channels)
    inflation = np.empty(len(errors))
    for train, test in splits:
        leverage = EllipsoidDistance(fit_leverage(inputs, channels[:, train]), inputs)(channel_table)
        inflation[test] = np.sqrt(1 + leverage[test])
    t_quantile = t_distribution.ppf((1 + INTERVAL_COVERAGE) / 2, max(group_count - 2, 1))
    half_width = np.sqrt(np.mean((errors / inflation) ** 2)) * t_quantile
    interval = Interval(estimates=(0,), half_widths=(half_width,), leverage=fit_leverage(inputs, channels))
    return interval, float(half_width * inflation.mean())


def _build_card_settings(table: SampleTable, nir_level: float | None) -> dict[str, object]:
    """Return the card's fields that `table` determines. Only a table from `extract` states a support or a subject."""
    settings = table.settings
    fields: dict[str, object] = {"format": FORMAT_VERSION, "radiometry": settings.radiometry, "nir_level": nir_level}
    if settings.support:
        fields |= {"mask": settings.mask, "shade": settings.shade, "support": settings.support}
    if settings.subject:
        fields["subject"] = settings.subject
    return fields


def _list_quality_notes(card: Card) -> list[str]:
    if card.estimate.quality != "of no use":
        return []
    return [
        "the model does not tell these readings apart, so its maps will be marked unfit: "
        "add readings from the palest and the darkest plants of the ranking"
    ]
