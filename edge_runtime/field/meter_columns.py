"""Detection and range checking of the columns that contain a meter's readings."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.io.tables.cell_parsing import MISSING_VALUE_TOKENS, parse_number
from edge_runtime.io.tables.text_table import TextTable, normalise_column_name, normalise_name_without_unit
from edge_runtime.model.traits import is_spad

_METER_RANGE = (-10, 200)  # the SPAD-502 displays -9.9 to 199.9
_MAX_MEDIAN_SPAD = 100  # the SPAD-502's accuracy is specified up to 99.9
_MIN_LETTERED_REPLICATES = 3  # chlorophyll a and b are two pigments


def parse_numbers(texts: Sequence[str]) -> np.ndarray:
    """Return a float for each text, with NaN for a missing value or a non-number. It never raises."""
    number_by_text = {text: parse_number(text) for text in set(texts) if text.lower() not in MISSING_VALUE_TOKENS}
    numbers = np.array(list(map(number_by_text.get, texts)), float)
    return np.where(np.isfinite(numbers), numbers, np.nan)


def is_numeric_column(texts: Sequence[str]) -> bool:
    """Return whether most non-missing `texts` are numbers."""
    filled_count = sum(text.lower() not in MISSING_VALUE_TOKENS for text in texts)
    return 2 * int(np.isfinite(parse_numbers(texts)).sum()) > filled_count


def select_rows(raw_table: TextTable, row_indices: Sequence[int]) -> TextTable:
    """Return the table of the rows with these indices. They keep their line numbers."""
    return replace(
        raw_table,
        rows=[raw_table.rows[row] for row in row_indices],
        line_numbers=[raw_table.line_numbers[row] for row in row_indices],
    )


def read_meter_column(raw_table: TextTable, column_index: int, name: str | None = None) -> np.ndarray:
    """Return a column's numbers, with NaN for missing values.

    If `name`, by default the column's name, denotes SPAD, a value outside a meter's range raises InputError.
    """
    values = raw_table.parse_numbers(column_index)
    is_out_of_range = (values < _METER_RANGE[0]) | (values > _METER_RANGE[1])
    if is_spad(name or raw_table.header[column_index]) and is_out_of_range.any():
        row = int(is_out_of_range.argmax())
        raise InputError(
            f"{raw_table.path}, line {raw_table.line_numbers[row]}: no meter reads {values[row]:g} SPAD, in the column "
            f"{raw_table.header[column_index]!r}; correct it or empty the cell"
        )
    return values


def find_replicate_names(names: Sequence[str], target: str) -> list[int]:
    """Return the indices of the `names` that are replicates of `target`, such as spad1, spad2 and spad3.

    Their suffixes must count from 1 or from A, because spad_30 and spad_60 may be days.
    """
    pattern = re.compile(
        rf"{re.escape(normalise_column_name(target))}(?:rep(?:licate)?|r|leaf|reading|no|#)?0?(\d\d?|[a-z])"
    )
    suffixes = {
        index: match[1]
        for index, name in enumerate(names)
        if (match := pattern.fullmatch(normalise_name_without_unit(name)))
    }
    numbered = {index: int(suffix) for index, suffix in suffixes.items() if suffix.isdecimal()}
    lettered = {index: ord(suffix) - ord("a") + 1 for index, suffix in suffixes.items() if suffix.isalpha()}
    indices: list[int] = []
    for ordinals, min_count in ((numbered, 2), (lettered, _MIN_LETTERED_REPLICATES)):
        distinct_ordinals = sorted(set(ordinals.values()))
        if len(distinct_ordinals) >= min_count and distinct_ordinals == list(range(1, len(distinct_ordinals) + 1)):
            indices += ordinals
    return sorted(indices)


def find_spad_columns(raw_table: TextTable) -> list[int]:
    """Return the columns of SPAD readings.

    A meter also exports columns such as SPAD_420_intensity. So a name that only contains SPAD counts where no
    column is named SPAD or is one of its replicates, and where the median is a SPAD value.
    """
    exact_columns = [
        column
        for column, column_name in enumerate(raw_table.header)
        if normalise_name_without_unit(column_name) == "spad"
    ]
    columns = exact_columns + find_replicate_names(raw_table.header, "spad")
    if not columns:
        columns = [
            column
            for column, column_name in enumerate(raw_table.header)
            if is_spad(column_name) and _has_spad_median(parse_numbers(raw_table.get_texts(column)))
        ]
    return [column for column in columns if is_numeric_column(raw_table.get_texts(column))]


def _has_spad_median(values: np.ndarray) -> bool:
    return bool(np.isfinite(values).any() and np.nanmedian(values) < _MAX_MEDIAN_SPAD)
