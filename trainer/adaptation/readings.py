"""Checks of the few readings that a model is adapted to."""

import numpy as np
from scipy.stats import median_abs_deviation
from scipy.stats import t as t_distribution

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from trainer.samples.table import SampleTable

MIN_READING_COUNT = 10
MAX_READING_COUNT = 20_000
_STUDY_READING_COUNT = 100  # from this count, a note suggests a study
_MAX_NEGATIVE_TREND_T = 2.0  # the t statistic at which a negative correlation is rejected
_OUTLIER_P_VALUE = 0.001  # two-sided, after a Bonferroni correction for the row count
_MIN_OUTLIER_VARIANCE_FRACTION = 0.1  # of the readings' variance, which an outlier must add to the residual sum
# A gross error exceeds all three of these. They are design choices, checked on the real tables.
_MIN_GROSS_ERROR_SDS = 5.0  # robust standard deviations of the residuals
_MIN_GROSS_ERROR_FRACTION = 0.5  # of the median reading
_MIN_GROSS_ERROR_RATIO = 3.0  # between the reading and its expected value; a slipped decimal point gives 10
_MIN_OFFSET_READING_COUNT = 3  # a session with fewer cannot outvote a wrong one, so it gets the pooled offset
_MAX_SLOPE_READING_COUNT = 500  # bounds the number of pairs


def select_valid_rows(
    table: SampleTable, target: str, readings: np.ndarray, estimates: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Return the indices of the rows with a finite reading and estimate, and add to `notes`.

    Raises InputError unless there are from `MIN_READING_COUNT` to `MAX_READING_COUNT` of them.
    """
    is_valid = np.isfinite(readings) & np.isfinite(estimates)
    raw_table = table.raw_table
    if not is_valid.all():
        line_list = format_list(raw_table.line_numbers[row] for row in np.flatnonzero(~is_valid))
        notes.append(
            f"left out {np.count_nonzero(~is_valid)} row(s) with no {target} or no estimate (line {line_list})"
        )
    if not MIN_READING_COUNT <= is_valid.sum() <= MAX_READING_COUNT:
        message = f"{is_valid.sum()} usable readings, but adapt takes from {MIN_READING_COUNT} to {MAX_READING_COUNT:,}"
        raise InputError(f"{raw_table.path}: {'; '.join([message, *notes])}")
    if is_valid.sum() >= _STUDY_READING_COUNT:
        notes.append("with this many readings, spadmap-train study may do better")
    return np.flatnonzero(is_valid)


def drop_outlier_row(
    table: SampleTable, row_indices: np.ndarray, estimates: np.ndarray, readings: np.ndarray, notes: list[str]
) -> np.ndarray:
    """Return `row_indices` without the single worst outlier, if there is one, and add to `notes`.

    One mistyped reading among fifteen would flatten the whole map. The test is on the externally studentised
    residuals of a quadratic fit of `readings` to `estimates`, so that curvature is not mistaken for an outlier.
    """
    basis, _ = np.linalg.qr(np.vander(estimates - estimates.mean(), 3))
    residuals = readings - basis @ (basis.T @ readings)
    degrees_of_freedom = len(row_indices) - 4
    # The decrease in the residual sum of squares if each row is left out.
    reductions = residuals**2 / np.maximum(1 - (basis**2).sum(axis=1), 1e-6)
    worst_index = int(reductions.argmax())
    reduction = reductions[worst_index]
    t_statistic = np.sqrt(degrees_of_freedom * reduction / max(residuals @ residuals - reduction, 1e-30))
    p_value = 2 * len(row_indices) * t_distribution.sf(t_statistic, degrees_of_freedom)
    if p_value > _OUTLIER_P_VALUE or reduction < _MIN_OUTLIER_VARIANCE_FRACTION * readings.var():
        return row_indices
    line_number = table.raw_table.line_numbers[row_indices[worst_index]]
    notes.append(f"left out line {line_number}: {readings[worst_index]:g} is far off the other readings' trend")
    return np.delete(row_indices, worst_index)


def find_gross_errors(estimates: np.ndarray, readings: np.ndarray, session_indices: np.ndarray) -> np.ndarray:
    """Return the indices of the readings that are grossly off the trend, such as 4.5 typed for 45.

    Unlike `drop_outlier_row`, this is not misled by several errors or by the offset between sessions. The trend is
    Theil and Sen's, with a common slope and each session's median offset. All arrays have the shape (reading,).
    """
    first, second = np.triu_indices(min(len(readings), _MAX_SLOPE_READING_COUNT), 1)
    is_pair = (session_indices[first] == session_indices[second]) & (estimates[first] != estimates[second])
    slopes = (readings[first] - readings[second])[is_pair] / (estimates[first] - estimates[second])[is_pair]
    offsets = readings - (np.median(slopes) if len(slopes) else 0) * estimates
    residuals = offsets - np.median(offsets)
    for session_index in np.flatnonzero(np.bincount(session_indices) >= _MIN_OFFSET_READING_COUNT):
        is_in_session = session_indices == session_index
        residuals[is_in_session] -= np.median(residuals[is_in_session])
    limit = max(
        _MIN_GROSS_ERROR_SDS * median_abs_deviation(residuals, scale="normal"),
        _MIN_GROSS_ERROR_FRACTION * np.median(np.abs(readings)),
    )
    smaller, larger = np.sort([readings, readings - residuals], axis=0)
    return np.flatnonzero((np.abs(residuals) > limit) & (smaller >= 0) & (larger > _MIN_GROSS_ERROR_RATIO * smaller))


def check_trend(table: SampleTable, target: str, estimates: np.ndarray, readings: np.ndarray) -> None:
    """Raise InputError if `readings` or `estimates` are constant, or have a significant negative correlation."""
    if not np.ptp(readings) or not np.ptp(estimates):
        subject = f"{target} is" if np.ptp(estimates) else "the model's estimate is"
        raise InputError(f"{table.raw_table.path}: {subject} the same in every row; read both pale and dark plants")
    correlation = float(np.corrcoef(estimates, readings)[0, 1])
    if -correlation * np.sqrt(len(readings) - 2) > _MAX_NEGATIVE_TREND_T * np.sqrt(max(1 - correlation**2, 0)):
        raise InputError(
            f"{table.raw_table.path}: {target} falls where the model's estimate rises (r = {correlation:.2f}); "
            "check that the readings belong to their locations, and that the model estimates this"
        )
