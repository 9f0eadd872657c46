"""The cross-validated error of an adaptation as its readings arrive, and whether more of them would still help."""

import hashlib
import math

import numpy as np

from edge_runtime.model.card import ValidationMetrics
from trainer.adaptation.readings import MIN_READING_COUNT
from trainer.adaptation.validation import TrainingData
from trainer.folds import make_k_fold_splits
from trainer.study.grouping import MIN_GROUP_COUNT

_MAX_CONSECUTIVE_COUNT = 40  # the curve has a point for every reading up to this one
_COUNT_RATIO = 1.25  # between its later points, which bounds the time
# These were chosen on the real tables, and checked on other draws from the same tables. See docs/project.md.
_MIN_PLATEAU_GROUP_COUNT = 20
_MIN_PLATEAU_R2 = 0.3  # within a session; with less, a flat curve shows only that the model has learnt little
_MAX_DISAGREEMENT_RATIO = 0.7  # of the RMS difference between two halves' models to the cross-validated RMSE
_HALVING_COUNT = 4
_MIN_LATEST_SESSION_COUNT = 5  # readings, for its offset


def compute_learning_curve(data: TrainingData, cache: dict[str, float]) -> list[tuple[int, float]]:
    """Return (row count, cross-validated RMSE) for the first rows of `data`, from `MIN_READING_COUNT` rows on.

    Parameters
    ----------
    data : TrainingData
        With its rows in the order in which they were read. The point for all rows is omitted, as the adaptation's
        own validation gives it.
    cache : dict
        The RMSEs of an earlier call, by a digest of their rows. It is left holding those of this call.
    """
    errors = {}
    curve = []
    row_count = MIN_READING_COUNT
    while row_count < len(data.readings):
        first_rows = data.select_first_rows(row_count)
        if first_rows.group_count >= MIN_GROUP_COUNT:
            key = _compute_digest(first_rows)
            errors[key] = cache[key] if key in cache else _compute_rmse(first_rows)
            curve.append((row_count, errors[key]))
        row_count = row_count + 1 if row_count < _MAX_CONSECUTIVE_COUNT else math.ceil(_COUNT_RATIO * row_count)
    cache.clear()
    cache.update(errors)
    return curve


def _compute_digest(data: TrainingData) -> str:
    _, first_rows, group_indices = np.unique(data.groups, return_index=True, return_inverse=True)
    groups = first_rows[group_indices]  # a later row may renumber the groups
    arrays = data.inputs, data.readings, data.session_indices, groups
    return hashlib.sha256(b"".join([repr(data.process).encode(), *(array.tobytes() for array in arrays)])).hexdigest()


def _compute_rmse(data: TrainingData) -> float:
    return float(np.sqrt(np.mean((data.predict_held_out(data.make_splits()) - data.readings) ** 2)))


def has_plateaued(data: TrainingData, metrics: ValidationMetrics) -> bool:
    """Return whether more readings like those of `data` would hardly lower the error.

    More readings remove only the part of the error that depends on which plants were read. It is measured as the
    difference between the models of two disjoint halves of the readings. That is much less noisy than the slope of the
    learning curve. A model without skill has never plateaued.

    Parameters
    ----------
    data : TrainingData
        With its rows in the order in which they were read.
    metrics : ValidationMetrics
        From the cross-validation of all of `data`.
    """
    latest_count = np.count_nonzero(data.session_indices == data.session_indices[-1])
    if (
        data.group_count < _MIN_PLATEAU_GROUP_COUNT
        or latest_count < _MIN_LATEST_SESSION_COUNT
        or metrics.flight_r2 < _MIN_PLATEAU_R2
    ):
        return False
    all_rows = np.arange(len(data.readings))
    differences = []
    for seed in range(_HALVING_COUNT):
        first, second = (data.predict_split((half, all_rows)) for half, _ in make_k_fold_splits(data.groups, 2, seed))
        differences.append(first - second)
    return bool(np.sqrt(np.mean(np.square(differences))) <= _MAX_DISAGREEMENT_RATIO * metrics.rmse)
