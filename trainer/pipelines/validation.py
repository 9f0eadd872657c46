"""Cross-validates a user's pipeline, and builds its card from the held-out errors."""

from typing import Any

import numpy as np
from sklearn.pipeline import Pipeline

from edge_runtime.core.errors import ModelError
from edge_runtime.features.feature_set import FeatureSet
from edge_runtime.model.card import Card
from trainer.export.card import Method, TrainingRows, build_card
from trainer.folds import Split, make_k_fold_splits
from trainer.pipelines.refitting import PipelineData
from trainer.samples.conditions import read_row_conditions
from trainer.samples.table import SampleTable
from trainer.samples.target import resolve_target_name, resolve_unit
from trainer.scope import SessionAssignment
from trainer.study.grouping import Grouping
from trainer.study.options import read_stage_labels
from trainer.study.scores import compute_scores, compute_within_stage_r2
from trainer.uncertainty import compute_conformal_quantile, fit_interval

_FOLD_COUNT = 10
_SEED = 0


def validate_pipeline(
    data: PipelineData,
    table: SampleTable,
    inputs: FeatureSet,
    rows: np.ndarray,
    grouping: Grouping,
    *,
    target: str,
    unit: str | None,
    notes: list[str],
) -> tuple[Card, np.ndarray]:
    """Return the card of the pipeline in `data`, and its held-out prediction for each of `rows` of `table`.

    `inputs` are its features, and `grouping` is that of `rows`. What is assumed is appended to `notes`.
    """
    readings = data.readings[rows]
    groups = data.groups[rows]

    def predict_split(split: Split) -> np.ndarray:
        train, test = split
        predictions = data.predict_split((rows[train], rows[test]))
        if not np.isfinite(predictions).all():
            raise ModelError("the pipeline cannot be validated, since a prediction for a held-out row is not finite")
        return predictions

    splits = make_k_fold_splits(groups, _FOLD_COUNT, _SEED)
    predictions = np.empty(len(rows))
    for train, test in splits:
        predictions[test] = predict_split((train, test))
    errors = predictions - readings
    conditions = read_row_conditions(table, notes)
    sessions = SessionAssignment.from_conditions([conditions[row] for row in rows])
    stage_labels = read_stage_labels(table.raw_table, rows, None)
    grouping_suffix = f", grouped by {grouping.description}" if grouping.description else ""
    metrics = compute_scores(readings, predictions).to_validation_metrics(
        f"{len(splits)}-fold cross-validation{grouping_suffix}",
        compute_conformal_quantile(np.abs(errors)),
        compute_within_stage_r2(
            readings, predictions, sessions.session_indices if stage_labels is None else stage_labels
        ),
    )
    target = resolve_target_name(table.raw_table, target)
    card = build_card(
        table,
        TrainingRows(table.measurements.select_rows(rows), readings, groups, sessions),
        inputs,
        target=target,
        unit=resolve_unit(target, unit),
        metrics=metrics,
        interval=fit_interval(predictions, errors, groups),
        predict_split=predict_split,
        method=Method("scikit-learn pipeline", _describe_steps(data.pipeline), _SEED),
    )
    return card, predictions


def _describe_steps(estimator: Any) -> str:
    """Return the class names of the steps, such as ``GridSearchCV(StandardScaler, SVR)``."""
    if isinstance(estimator, Pipeline):
        return ", ".join(_describe_steps(step) for _, step in estimator.steps if step not in (None, "passthrough"))
    name = type(estimator).__name__
    return f"{name}({_describe_steps(estimator.best_estimator_)})" if hasattr(estimator, "best_estimator_") else name
