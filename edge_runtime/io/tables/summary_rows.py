"""Detection of the rows of means, totals and other statistics that users add below their data.

A label alone is not sufficient, since "SD" may be a plot's name: the row's values are compared with the statistic.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.io.tables.cell_parsing import is_number, parse_number
from edge_runtime.io.tables.files import Row, Sheet, count_filled_cells

Statistic = Callable[[np.ndarray], Iterable[float]]  # of one column; several values where definitions differ

# These thresholds are empirical.
_LEADING_LABEL_CELL_COUNT = 3  # a label is in one of these first cells, or in the last cell
_LABEL_LENGTH_LIMIT = 30  # characters
_MAX_LABELLED_ROW_COUNT = 2000  # a label that more rows have is a treatment's name
_TRAILING_ROW_COUNT = 12  # these last rows are tested even if they have no label
_TYPE_PROBE_ROW_COUNT = 3  # a column is numeric if one of these first rows has a number in it
_MAX_COMPARED_COLUMN_COUNT = 12
_MIN_UNLABELLED_MATCH_COUNT = 3  # columns
_MIN_MATCH_FRACTION = 0.6  # of the compared columns
_ROUNDING_TOLERANCE = 0.51  # units of the last printed digit
_RELATIVE_TOLERANCE = 1e-9
_MAX_UNLABELLED_TOLERANCE = 0.02  # standard deviations of the column; a coarser number could match by chance
_MAX_MAGNITUDE = 1e100  # larger values are ignored, since their squares could overflow


def _compute_standard_deviations(values: np.ndarray) -> np.ndarray:
    """Return the population and the sample standard deviation."""
    return np.array([values.std(), values.std(ddof=1)])


def _compute_standard_errors(values: np.ndarray) -> np.ndarray:
    return _compute_standard_deviations(values) / np.sqrt(len(values))


def _compute_variation_coefficients(values: np.ndarray) -> np.ndarray:
    """Return both coefficients of variation, as fractions and as percentages."""
    return np.outer([1, 100], _compute_standard_deviations(values) / (values.mean() or 1)).ravel()


_MEDIAN_PATTERN = "median[ea]?"
# Statistics by the pattern of their label. These labels are unlikely to be a plot's name.
_UNAMBIGUOUS_STATISTICS: dict[str, Statistic] = {
    "mean|means|average|avg|mittelwert|durchschnitt|moyenne|m[eé]dia|promedio|gemiddelde|среднее|平均值?|均值|평균": (
        lambda values: [values.mean()]
    ),
    "sum|totals?|subtotal|summe|gesamt|somme|suma|итого|合[计計]|总计|합계": (
        lambda values: [values.sum(), values.mean(), len(values)]
    ),
    _MEDIAN_PATTERN: lambda values: [np.median(values)],
    "stde?v[sp]?|stddev|standarddeviation|standardabweichung|[eé]carttype|标准差|標準偏差|표준편차": (
        _compute_standard_deviations
    ),
    "stderr|standarderror": _compute_standard_errors,
}
_STATISTICS: dict[str, Statistic] = _UNAMBIGUOUS_STATISTICS | {
    "sd|std|dp|de": _compute_standard_deviations,
    "se|sem": _compute_standard_errors,
    "var|variance": lambda values: _compute_standard_deviations(values) ** 2,
    "cv|rsd": _compute_variation_coefficients,
    "min|minimum|最小值?|최소": lambda values: [values.min()],
    "max|maximum|最大值?|최대": lambda values: [values.max()],
    "range": lambda values: [np.ptp(values)],
    "n|count": lambda values: [len(values)],
}
_LABEL = re.compile(f"(?:grand|overall)?(?:{'|'.join(f'({pattern})' for pattern in _STATISTICS)})")


def find_summary_rows(path: Path, body: Sheet) -> set[int]:
    """Return the indices in `body` of the rows that summarise the rows above them.

    Raise `InputError`, naming `path`, if a trailing row is labelled as a statistic but has other values.
    """
    rows = [row for _, row in body]
    short_cells = {cell for row in rows for cell in _get_label_cells(row) if len(cell) < _LABEL_LENGTH_LIMIT}
    pattern_by_cell = {cell: _match_statistic_pattern(cell) for cell in short_cells}
    label_by_row = {
        index: cell
        for index, row in enumerate(rows)
        for cell in _get_label_cells(row)[::-1]
        if pattern_by_cell.get(cell)
    }
    label_counts = Counter(label_by_row.values())
    candidates = {index for index, label in label_by_row.items() if label_counts[label] <= _MAX_LABELLED_ROW_COUNT}
    candidates.update(range(max(2, len(rows) - _TRAILING_ROW_COUNT), len(rows)))

    columns = _NumericColumns(rows)
    summary_indices: set[int] = set()
    for index in sorted(candidates):
        label = label_by_row.get(index, "")
        pattern = pattern_by_cell.get(label)
        is_unambiguous = pattern in _UNAMBIGUOUS_STATISTICS
        is_sparse = count_filled_cells(rows[index]) < count_filled_cells(rows[0])
        if pattern is None:
            # A replicate of the middle row equals the median too, but it is not sparse.
            is_summary = any(
                columns.is_statistic_row(index, statistic, summary_indices, has_label=False)
                for candidate_pattern, statistic in _UNAMBIGUOUS_STATISTICS.items()
                if is_sparse or candidate_pattern != _MEDIAN_PATTERN
            )
        elif columns.is_statistic_row(index, _STATISTICS[pattern], summary_indices, has_label=True):
            is_summary = True
        elif label_counts[label] > 1 or _has_data_below(rows, index, label_by_row):
            is_summary = is_unambiguous and is_sparse
        else:  # a trailing row, whose values may have been computed before the data was edited
            is_summary = index - 1 in summary_indices or (is_unambiguous and is_sparse)
            if not is_summary and is_unambiguous and columns.has_numbers(index):
                line_number, _ = body[index]
                raise InputError(
                    f"{path}, line {line_number}: the row is called {label!r}, but it is not that statistic of "
                    "the rows above; rename it if it is a reading or a plot, and otherwise delete it"
                )
        if is_summary:
            summary_indices.add(index)
    return summary_indices


def _get_label_cells(row: Row) -> Row:
    return row[:_LEADING_LABEL_CELL_COUNT] + row[-1:]


def _match_statistic_pattern(cell: str) -> str | None:
    """Return the key of `_STATISTICS` that `cell` matches, or None."""
    match = _LABEL.fullmatch(re.sub(r"[\W_]", "", cell.casefold()))
    return list(_STATISTICS)[match.lastindex - 1] if match and match.lastindex else None


def _has_data_below(rows: Sequence[Row], start_index: int, label_by_row: dict[int, str]) -> bool:
    """Return whether an unlabelled row at or after `start_index` has several non-empty cells."""
    return any(
        index not in label_by_row and count_filled_cells(rows[index]) >= 2 for index in range(start_index, len(rows))
    )


class _NumericColumns:
    """An evenly spaced sample of the numeric columns of `rows`."""

    def __init__(self, rows: Sequence[Row]) -> None:
        column_count = len(rows[0]) if rows else 0
        probe_rows = rows[:_TYPE_PROBE_ROW_COUNT]
        numeric_indices = [i for i in range(column_count) if any(is_number(row[i]) for row in probe_rows)]
        step = 1 + len(numeric_indices) // _MAX_COMPARED_COLUMN_COUNT
        self._rows = rows
        self._values_by_column = {i: _parse_numbers([row[i] for row in rows]) for i in numeric_indices[::step]}

    def has_numbers(self, row_index: int) -> bool:
        """Return whether the row has a number in one of the sampled columns."""
        return any(np.isfinite(values[row_index]) for values in self._values_by_column.values())

    def is_statistic_row(
        self, row_index: int, statistic: Statistic, summary_indices: set[int], *, has_label: bool
    ) -> bool:
        """Return whether most of the row's numbers are `statistic` of all data rows above, or of their last group.

        `summary_indices` are the summary rows above, which separate the groups.
        """
        data_indices = np.delete(np.arange(row_index), list(summary_indices))
        previous_summary = max((i for i in summary_indices if len(data_indices) and i < data_indices[-1]), default=-1)
        group_indices = data_indices[data_indices > previous_summary]
        min_match_count = 1 if has_label else _MIN_UNLABELLED_MATCH_COUNT
        for indices in (data_indices, group_indices):
            matches = []
            for column_index, values in self._values_by_column.items():
                value = values[row_index]
                sample = values[indices][np.isfinite(values[indices])]
                if len(sample) > 1 and np.ptp(sample) and np.isfinite(value):
                    tolerance = _compute_tolerance(self._rows[row_index][column_index], value)
                    if has_label or tolerance < _MAX_UNLABELLED_TOLERANCE * sample.std():
                        matches.append(any(abs(expected - value) <= tolerance for expected in statistic(sample)))
            if sum(matches) >= max(min_match_count, _MIN_MATCH_FRACTION * len(matches)):
                return True
        return False


def _compute_tolerance(text: str, value: float) -> float:
    """Return the largest rounding error of `value`, which is printed as `text`."""
    decimals = re.search(r"[.,](\d+)%?$", text)
    decimal_count = len(decimals[1]) if decimals else 0
    return _ROUNDING_TOLERANCE * 0.1**decimal_count + _RELATIVE_TOLERANCE * abs(value)


def _parse_numbers(texts: list[str]) -> np.ndarray:
    try:
        numbers = np.array(texts, float)
    except ValueError:
        numbers = np.array([parse_number(text) for text in texts], float)
    return np.where(np.abs(numbers) < _MAX_MAGNITUDE, numbers, np.nan)
