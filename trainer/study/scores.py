"""Scores of pooled held-out predictions."""

import numpy as np

from edge_runtime.core.strict_model import StrictModel
from edge_runtime.model.card import ValidationMetrics

_MIN_RMSE = 1e-12  # avoids a division by zero in the RPD of a perfect fit


class Scores(StrictModel):
    """The accuracy of predictions against readings.

    Attributes
    ----------
    rows : int
        The number of predictions.
    r2, rpd : float or None
        1 - SSE / SST, and the readings' SD over `rmse`. Both are None where the target does not vary.
    rmse, mae, bias : float
        In the unit of the target. `bias` is the mean of predicted minus measured.
    """

    rows: int
    r2: float | None
    rmse: float
    mae: float
    bias: float
    rpd: float | None

    def to_validation_metrics(
        self, validation: str, interval: float | None, within_stage_r2: float | None = None
    ) -> ValidationMetrics:
        """Return the scores for a model card, with 0 for an undefined R2 or RPD."""
        scores = self.model_dump(include={"rmse", "mae", "bias"}) | {"r2": self.r2 or 0.0, "rpd": self.rpd or 0.0}
        return ValidationMetrics(**scores, interval=interval, validation=validation, within_stage_r2=within_stage_r2)


def compute_scores(measured: np.ndarray, predicted: np.ndarray) -> Scores:
    """Score `predicted` against `measured`, both of shape (row_count,). The bias is predicted minus measured."""
    errors = predicted - measured
    rmse = float(np.sqrt(np.mean(errors**2)))
    has_variance = np.ptp(measured) > 0
    return Scores(
        rows=len(errors),
        r2=1 - rmse**2 / float(np.var(measured)) if has_variance else None,
        rmse=rmse,
        mae=float(np.abs(errors).mean()),
        bias=float(errors.mean()),
        rpd=float(np.std(measured, ddof=1)) / max(rmse, _MIN_RMSE) if has_variance else None,
    )


def compute_within_stage_r2(measured: np.ndarray, predicted: np.ndarray, stage_labels: np.ndarray) -> float | None:
    """Return R² relative to each growth stage's mean, instead of the overall mean.

    All arrays have shape (row_count,). The result is None with one stage, with no variance within stages, or with fewer
    than two rows per stage on average.
    """
    _, stage_codes = np.unique(stage_labels, return_inverse=True)
    stage_means = np.bincount(stage_codes, measured) / np.bincount(stage_codes)
    sum_of_squares = ((measured - stage_means[stage_codes]) ** 2).sum()
    degrees_of_freedom = len(measured) - stage_codes.max() - 1
    if not stage_codes.any() or not sum_of_squares or degrees_of_freedom < len(measured) / 2:
        return None
    return float(1 - np.mean((predicted - measured) ** 2) / (sum_of_squares / degrees_of_freedom))
