"""Cross-validation of an adaptation's Gaussian process, by group."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.base import clone

from trainer.folds import Split, make_k_fold_splits
from trainer.learners.gaussian_process import GaussianProcess

_MAX_LEAVE_ONE_OUT_GROUP_COUNT = 40  # more groups are validated in _FOLD_COUNT folds
_FOLD_COUNT = 10


@dataclass(frozen=True)
class TrainingData:
    """The rows that `process` is fitted to. It is cloned for each fit.

    Attributes
    ----------
    inputs : ndarray of shape (row, input)
        The base model's estimate, and then the added features.
    readings : ndarray of shape (row,)
    session_indices : ndarray of shape (row,)
        Each row's field and day, numbered from 0 in order of first occurrence.
    groups : ndarray of shape (row,)
        Rows with one code are held out together.
    """

    process: GaussianProcess
    inputs: np.ndarray
    readings: np.ndarray
    session_indices: np.ndarray
    groups: np.ndarray

    @property
    def group_count(self) -> int:
        """The number of distinct `groups`."""
        return len(np.unique(self.groups))

    def select_first_rows(self, row_count: int) -> TrainingData:
        """Return the data of the first `row_count` rows."""
        arrays = self.inputs, self.readings, self.session_indices, self.groups
        return TrainingData(self.process, *(array[:row_count] for array in arrays))

    def make_splits(self) -> list[Split]:
        """Return splits that hold out one group at a time, or folds of groups if there are many."""
        fold_count = self.group_count if self.group_count <= _MAX_LEAVE_ONE_OUT_GROUP_COUNT else _FOLD_COUNT
        return list(make_k_fold_splits(self.groups, fold_count, seed=0))

    def predict_split(self, split: Split) -> np.ndarray:
        """Fit the training rows of `split`, and return the predictions for its test rows, with their offsets."""
        train, test = split
        fitted = clone(self.process).fit(self.inputs[train], self.readings[train], self.session_indices[train])
        offsets = np.pad(fitted.offsets_, (0, self.session_indices.max() + 1))
        return np.asarray(fitted.predict(self.inputs[test]) + offsets[self.session_indices[test]])

    def predict_held_out(self, splits: Sequence[Split]) -> np.ndarray:
        """Return each row's prediction from the one of `splits` that holds it out."""
        predictions = np.empty(len(self.readings))
        for train, test in splits:
            predictions[test] = self.predict_split((train, test))
        return predictions
