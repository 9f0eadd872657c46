"""Outlier removal by a one-class SVM, as in the litchi paper. It is for training rows only."""

import numpy as np
from sklearn.svm import OneClassSVM

from trainer.selection.base import standardise_columns

_RBF_GAMMA = 0.1  # for standardised rows; empirical
_BOUNDARY_TOLERANCE = 1e-3  # rows on the boundary scatter around zero within the solver's tolerance


def compute_inlier_mask(x: np.ndarray, y: np.ndarray, max_outlier_fraction: float = 0.05) -> np.ndarray:
    """Return the mask of the rows to keep, which excludes at most `max_outlier_fraction` of them.

    `x` has shape (row_count, band_count). The reading `y` has as much weight as all the bands together.
    """
    rows = np.column_stack([standardise_columns(x) / np.sqrt(x.shape[1]), standardise_columns(y)])
    margins = OneClassSVM(nu=max_outlier_fraction, gamma=_RBF_GAMMA).fit(rows).decision_function(rows)
    outlier_indices = np.argsort(margins, kind="stable")[: int(max_outlier_fraction * len(y))]
    return ~np.isin(np.arange(len(y)), outlier_indices[margins[outlier_indices] < _BOUNDARY_TOLERANCE])
