"""Fits copies of a user's pipeline to rows of the table, to validate it and to confirm what it was fitted to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.ensemble._forest import BaseForest
from sklearn.model_selection._search import BaseSearchCV
from sklearn.model_selection._split import GroupsConsumerMixin
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import has_fit_parameter

from edge_runtime.core.errors import ModelError
from edge_runtime.core.optional import import_optional
from trainer.folds import Split

# Two fits to the same rows are the same model if their predictions differ by less than this fraction of the readings'
# SD, plus a multiple of how far shuffling the rows moves them. Both are design choices.
_SAME_FIT_FRACTION = 0.005
_SHUFFLE_MULTIPLE = 2.0
_SHUFFLE_COUNT = 10
_REMEDY = "fit it to all rows with no further fit parameters, or give the rows, target and columns that it had"


@dataclass(frozen=True)
class PipelineData:
    """A fitted pipeline, and every row of the table in the form that it takes.

    Attributes
    ----------
    values : ndarray of shape (row, column)
        The cells of its input columns, in the table's own scale.
    column_names : sequence of str or None
        The names of those, if it takes a data frame.
    readings, groups : ndarray of shape (row,)
    """

    pipeline: Any
    values: np.ndarray
    column_names: Sequence[str] | None
    readings: np.ndarray
    groups: np.ndarray

    def predict_values(self, estimator: Any, values: np.ndarray) -> np.ndarray:
        """Return the predictions of `estimator` for the (row, column) `values`."""
        predictions = np.asarray(estimator.predict(self._make_input(values)), float).reshape(len(values), -1)
        if predictions.shape[1] != 1:
            raise ModelError(f"a model has one target, but the pipeline predicts {predictions.shape[1]}")
        return predictions[:, 0]

    def predict_split(self, split: Split, *, passes_groups: bool = True) -> np.ndarray:
        """Fit a clone to the training rows of `split`, and return its predictions for the test rows."""
        train, test = split
        keys = _list_group_parameters(self.pipeline) if passes_groups else []
        parameters = dict.fromkeys(keys, self.groups[train])
        try:
            fitted = clone(self.pipeline).fit(self._make_input(self.values[train]), self.readings[train], **parameters)
            return self.predict_values(fitted, self.values[test])
        except (ValueError, IndexError, TypeError) as error:
            raise ModelError(
                f"the pipeline cannot be validated, since fitting a clone to {len(train)} rows failed: {error}"
            ) from error

    def check_training_rows(self, rows: np.ndarray) -> None:
        """Raise ModelError unless a new fit to `rows`, or to all rows with a reading, reproduces the pipeline.

        Otherwise its card would state the error, domain and days of rows that it has not seen.
        """
        row_count = _get_forest_row_count(self.pipeline)
        if row_count not in (None, len(rows), np.isfinite(self.readings).sum()):
            raise ModelError(f"the pipeline was fitted to {row_count} rows, but the table has {len(rows)}; {_REMEDY}")
        expected = self.predict_values(self.pipeline, self.values[rows])
        tolerance = _SAME_FIT_FRACTION * self.readings[rows].std()
        refitted = self.predict_split((rows, rows))
        difference = compute_rms(refitted - expected)
        if difference <= tolerance:
            return
        difference = min([difference, *(compute_rms(other - expected) for other in self._predict_variants(rows))])
        if not difference <= tolerance and not self._is_like_random_refits(rows, expected, refitted):
            raise ModelError(
                f"the pipeline was not fitted to these {len(rows)} rows: a new fit differs from it by {difference:.3g} "
                f"RMS; {_REMEDY}"
            )

    def _is_like_random_refits(self, rows: np.ndarray, expected: np.ndarray, refitted: np.ndarray) -> bool:
        """Return whether the row order or a random seed explains how `expected` and `refitted` differ."""
        readings = self.readings[rows]
        rng = np.random.default_rng(0)
        for _ in range(_SHUFFLE_COUNT):
            shuffled = self.predict_split((rng.permutation(rows), rows))
            distance = min(compute_rms(expected - refitted), compute_rms(expected - shuffled))
            shuffle_distance = compute_rms(shuffled - refitted)
            # An unstable learner, such as a network, may have found a better optimum than any refit does.
            is_unstable = shuffle_distance > _SAME_FIT_FRACTION * readings.std()
            fits_as_well = compute_rms(expected - readings) <= compute_rms(shuffled - readings)
            if distance <= _SHUFFLE_MULTIPLE * shuffle_distance or (is_unstable and fits_as_well):
                return True
        return False

    def _predict_variants(self, rows: np.ndarray) -> list[np.ndarray]:
        """Return the predictions for `rows` from the other plausible fits: without groups, or with incomplete rows."""
        predictions = []
        rows_with_reading = np.flatnonzero(np.isfinite(self.readings))
        variants = [(rows, False)] if _list_group_parameters(self.pipeline) else []
        if len(rows_with_reading) > len(rows):
            variants.append((rows_with_reading, False))
        for train, passes_groups in variants:
            try:
                predictions.append(self.predict_split((train, rows), passes_groups=passes_groups))
            except ModelError:  # so the user cannot have fitted it in this way either
                continue
        return predictions

    def _make_input(self, values: np.ndarray) -> Any:
        if self.column_names is None:
            return values
        return import_optional("pandas").DataFrame(values, columns=self.column_names)


def _get_forest_row_count(estimator: Any) -> int | None:
    """Return the training row count if `estimator` ends in a forest, whose randomness hides a few missing rows."""
    if isinstance(estimator, Pipeline):
        return _get_forest_row_count(estimator[-1])
    if hasattr(estimator, "best_estimator_"):
        return _get_forest_row_count(estimator.best_estimator_)
    return estimator._n_samples if isinstance(estimator, BaseForest) else None


def _list_group_parameters(estimator: Any) -> list[str]:
    """Return the keywords of `estimator.fit` that pass groups to its selectors and searches."""
    if isinstance(estimator, Pipeline):
        return [f"{name}__{key}" for name, step in estimator.steps for key in _list_group_parameters(step)]
    if isinstance(estimator, BaseSearchCV):
        return ["groups"] if isinstance(estimator.cv, GroupsConsumerMixin) else []
    return ["groups"] if has_fit_parameter(estimator, "groups") else []


def compute_rms(values: np.ndarray) -> float:
    """Return the root mean square of `values`."""
    return float(np.sqrt(np.mean(values**2)))
