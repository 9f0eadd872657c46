"""The cross-validated PLS error of column subsets, as libPLS defines it. CARS and IRIV use it."""

import numpy as np

from edge_runtime.core.jit import compile_fastmath_kernel
from edge_runtime.core.vectors import DOUBLE_LANE_COUNT
from trainer.folds import make_interleaved_splits
from trainer.learners.pls import compute_column_scales, fill_coefficient_paths, multiply_transposed


class PlsSubsetScorer:
    """Scores subsets of the columns of `x` by PLS on `fold_count` interleaved folds of whole `groups`.

    Errors are pooled over the folds. With `scale`, the columns are standardised within each fold.
    """

    def __init__(self, x: np.ndarray, y: np.ndarray, groups: np.ndarray, fold_count: int, scale: bool = False) -> None:
        self._row_count = len(y)
        self._folds = []
        for train, test in make_interleaved_splits(y, groups, fold_count):
            column_means = x[train].mean(axis=0)
            column_scales = compute_column_scales(x[train]) if scale else 1.0
            centred = (x[train] - column_means) / column_scales
            target_mean = y[train].mean()
            x_test = np.ascontiguousarray(((x[test] - column_means) / column_scales).T)
            self._folds.append(
                (centred.T @ centred, centred.T @ (y[train] - target_mean), x_test, y[test] - target_mean)
            )

    def compute_rmse_by_component_count(self, columns: np.ndarray, component_count: int) -> np.ndarray:
        """Return the cross-validated RMSE of `columns` with 1 to `component_count` components."""
        return self._compute_rmse(columns, np.empty(0, np.int64), component_count)[0]

    def score_subset(self, columns: np.ndarray, component_count: int) -> float:
        """Return the lowest cross-validated RMSE of `columns` with up to `component_count` components."""
        return float(self.compute_rmse_by_component_count(columns, component_count).min())

    def score_toggled_subsets(
        self, columns: np.ndarray, toggled_columns: np.ndarray, component_count: int
    ) -> tuple[float, np.ndarray]:
        """Return the score of `columns`, and its score with each of `toggled_columns` removed or added."""
        scores = self._compute_rmse(columns, toggled_columns, component_count).min(axis=1)
        return float(scores[0]), scores[1:]

    def _compute_rmse(self, columns: np.ndarray, toggled_columns: np.ndarray, component_count: int) -> np.ndarray:
        """Return the RMSE as (trial, component). Trial 0 is `columns`, and each later trial toggles one column."""
        squared_errors = np.zeros((1 + len(toggled_columns), component_count))
        for fold in self._folds:
            _add_squared_errors(
                *fold,
                np.ascontiguousarray(columns, np.int64),
                np.ascontiguousarray(toggled_columns, np.int64),
                squared_errors,
            )
        return np.sqrt(squared_errors / self._row_count)


@compile_fastmath_kernel
def _add_squared_errors(
    gram: np.ndarray,
    covariance: np.ndarray,
    x_test: np.ndarray,
    y_test: np.ndarray,
    columns: np.ndarray,
    toggled_columns: np.ndarray,
    squared_errors: np.ndarray,
) -> None:
    """Add one fold's squared test errors to `squared_errors`, of shape (trial, component).

    The subset is gathered once, and each lane then runs one trial. After the subset's columns, each lane has a spare
    slot for a column that it adds.
    """
    column_count = len(columns)
    trial_count, component_count = squared_errors.shape
    width = column_count + min(DOUBLE_LANE_COUNT, trial_count)
    subset_gram = np.zeros((width, width))
    subset_covariance = np.zeros(width)
    subset_x_test = np.zeros((width, len(y_test)))
    masks = np.empty((width, DOUBLE_LANE_COUNT))
    paths = np.empty((component_count, width, DOUBLE_LANE_COUNT))
    workspace = np.empty((2 * component_count + 1, width, DOUBLE_LANE_COUNT))
    predictions = np.empty((len(y_test), DOUBLE_LANE_COUNT))
    slots = np.full(len(gram), -1)

    def fill_slot(slot: int, column: int) -> None:
        for other_slot in range(min(slot, column_count)):
            subset_gram[slot, other_slot] = subset_gram[other_slot, slot] = gram[column, columns[other_slot]]
        subset_gram[slot, slot] = gram[column, column]
        subset_covariance[slot] = covariance[column]
        for row in range(len(y_test)):
            subset_x_test[slot, row] = x_test[column, row]

    for slot in range(column_count):
        fill_slot(slot, columns[slot])
        slots[columns[slot]] = slot
    for first_trial in range(0, trial_count, DOUBLE_LANE_COUNT):
        masks[:column_count] = 1
        masks[column_count:] = 0
        trials = range(first_trial, min(first_trial + DOUBLE_LANE_COUNT, trial_count))
        for lane, trial in enumerate(trials):
            if trial == 0:
                continue
            column = toggled_columns[trial - 1]
            if slots[column] >= 0:
                masks[slots[column], lane] = 0
            else:
                fill_slot(column_count + lane, column)
                masks[column_count + lane, lane] = 1
        fill_coefficient_paths(subset_gram, subset_covariance, masks, paths, workspace)
        for a in range(component_count):
            multiply_transposed(subset_x_test, paths[a], predictions)
            for lane, trial in enumerate(trials):
                total = 0.0
                for row in range(len(y_test)):
                    total += (predictions[row, lane] - y_test[row]) ** 2
                squared_errors[trial, a] += total
