"""Converts a traced pipeline, and checks the model against the original from the table's cells to the estimate."""

from collections.abc import Callable

import numpy as np

from edge_runtime.core.errors import ModelError
from edge_runtime.model.card import Card
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from trainer.export.verification import compute_export_tolerance, export_model
from trainer.pipelines.operations import OperationChain
from trainer.pipelines.refitting import PipelineData, compute_rms

_ROUNDING_FRACTION = 4 * float(np.finfo(np.float32).eps)  # relative; covers the roundings on the way to a feature
_ROUNDING_TRIAL_COUNT = 3
# These are design choices.
_THRESHOLD_MARGINS = (0.0, 4e-7, 2e-6, 1e-5, 5e-5)  # relative
_ROUNDING_MULTIPLE = 3  # of the change that rounding causes in the pipeline's own predictions
_MAX_RMSE_FRACTION = 0.1  # an independent error of this size raises the RMSE by 0.5 %


def select_closest_chain(
    trace_chain: Callable[[float], OperationChain], features: np.ndarray, expected: np.ndarray
) -> OperationChain:
    """Return the chain whose predictions from `features` are nearest to the pipeline's `expected` ones.

    `trace_chain` gets a margin for XGBoost's thresholds, which must exceed the rounding errors of its inputs without
    reaching the next training value.
    """
    candidates = []
    for margin in _THRESHOLD_MARGINS:
        chain = trace_chain(margin)
        differences = chain.predict(features) - expected
        if np.abs(differences).max() <= compute_export_tolerance(expected):
            return chain
        candidates.append((compute_rms(differences), chain))
    return min(candidates, key=lambda candidate: candidate[0])[1]


def convert_chain(chain: OperationChain, features: np.ndarray, card: Card) -> Model:
    """Return the model of `chain`, checked on and around the (row, feature) `features`, or raise ModelError."""
    remedy = f"one of the steps {card.provenance.method} is not converted correctly, so replace it"
    return Model(deserialise_model(export_model(chain, features, card, remedy)))


def check_row_predictions(
    data: PipelineData, rows: np.ndarray, actual: np.ndarray, rmse: float, notes: list[str]
) -> float:
    """Return the largest difference between the pipeline's predictions for `rows` and the `actual` ones.

    A device computes in float32, and a tree turns a rounding error at a threshold into a step. A difference is
    accepted, with an entry in `notes`, if rounding moves the pipeline itself as far and it is small beside `rmse`.

    Raises
    ------
    ModelError
        If the difference is not accepted.
    """
    values = data.values[rows]
    expected = data.predict_values(data.pipeline, values)
    differences = np.abs(actual - expected)
    max_difference = float(differences.max())
    tolerance = compute_export_tolerance(expected)
    if max_difference <= tolerance:
        return max_difference
    message = (
        f"with the features that a device computes, the model differs from the pipeline by up to {max_difference:.3g}"
    )
    shape = (_ROUNDING_TRIAL_COUNT, *values.shape)
    factors = 1 + np.random.default_rng(0).uniform(-_ROUNDING_FRACTION, _ROUNDING_FRACTION, shape)
    changes = np.abs([data.predict_values(data.pipeline, values * factor) - expected for factor in factors])
    if not max_difference <= tolerance + _ROUNDING_MULTIPLE * changes.max():
        raise ModelError(f"{message}; check that wavelengths=, camera= and scale= of its steps are the table's")
    if compute_rms(differences) > _MAX_RMSE_FRACTION * rmse:
        raise ModelError(f"{message}, since it is sensitive to float32 rounding; regularise it, or leave out a scaler")
    notes.append(f"{message}, on {np.sum(differences > tolerance)} row(s), as float32 rounding moves the pipeline too")
    return max_difference
