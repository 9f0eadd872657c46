"""Long tables: one observation a row, with the trait's name in one column and its value in another.

Field Book's database export is one. It has the field's own columns, then trait, value, timestamp, person, location
and number.
"""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from edge_runtime.field.meter_columns import (
    find_replicate_names,
    is_numeric_column,
    parse_numbers,
    read_meter_column,
    select_rows,
)
from edge_runtime.io.tables.cell_parsing import MISSING_VALUE_TOKENS
from edge_runtime.io.tables.text_table import TextTable, normalise_column_name, normalise_name_without_unit
from edge_runtime.model.traits import detect_trait

# The names that Field Book, BrAPI, and R's and pandas's melt use. Other columns are recognised by their content.
_TRAIT_COLUMN_NAMES = ("trait", "traitname", "observationvariablename", "variable", "parameter")
VALUE_COLUMN_NAMES = ("value", "reading", "result")
_QUALIFIERS = re.compile(r"[(\[|].*|value|index|content|reading|mean|leaf|total|relative", re.IGNORECASE)


@dataclass(frozen=True)
class LongLayout:
    """The columns of a long table. `rows_by_trait` maps each trait's name to the indices of its rows."""

    trait_column: int
    value_column: int
    rows_by_trait: dict[str, list[int]]

    def match_traits(self, target: str) -> list[str]:
        """Return the trait that `target` names, or else its replicates, such as SPAD_1 and SPAD_2."""
        names = list(self.rows_by_trait)
        for normalise in (normalise_column_name, normalise_name_without_unit):
            matches = [name for name in names if normalise(name) == normalise_column_name(target)]
            if len(matches) == 1:
                return matches
        return [names[index] for index in find_replicate_names(names, target)]

    def read_values(self, raw_table: TextTable, traits: Sequence[str]) -> np.ndarray:
        """Return the value of each row of `traits`, and NaN for other rows, whose values need not be numbers."""
        values = np.full(len(raw_table.rows), np.nan)
        for trait in traits:
            rows = self.rows_by_trait[trait]
            values[rows] = read_meter_column(select_rows(raw_table, rows), self.value_column, trait)
        return values


def find_long_layout(raw_table: TextTable, ignored_columns: Collection[int] = ()) -> LongLayout | None:
    """Return the layout of a long table, or None for any other table.

    Parameters
    ----------
    raw_table : TextTable
        The table to examine.
    ignored_columns : collection of int
        Columns that contain neither traits nor values, such as bands.
    """
    # Sorted by name, so that the order of the columns decides no tie.
    columns = sorted(set(range(len(raw_table.header))) - set(ignored_columns), key=raw_table.header.__getitem__)
    named_value_column = _find_named_column(raw_table, columns, VALUE_COLUMN_NAMES)
    text_columns = [column for column in columns if not is_numeric_column(raw_table.get_texts(column))]
    trait_column = _find_named_column(raw_table, columns, _TRAIT_COLUMN_NAMES)
    if trait_column is None or named_value_column is None:
        trait_column = _find_column_of_pigment_names(raw_table, text_columns, columns)
    if trait_column is None:
        return None
    traits = _group_by_name(raw_table.get_texts(trait_column))
    value_column = named_value_column
    if value_column is None:
        value_column = _find_value_column(raw_table, [column for column in columns if column != trait_column], traits)
    return None if value_column is None or not traits else LongLayout(trait_column, value_column, traits)


def _find_named_column(raw_table: TextTable, columns: Sequence[int], column_names: Sequence[str]) -> int | None:
    """Return the first of `columns` with one of `column_names`, which are in order of preference."""
    for column_name in column_names:
        for column in columns:
            if normalise_name_without_unit(raw_table.header[column]) == column_name:
                return column
    return None


def _group_by_name(names: Sequence[str]) -> dict[str, list[int]]:
    """Return the row indices of each name. Letter case and spacing are ignored."""
    rows_by_key: dict[str, list[int]] = {}
    for row, name in enumerate(names):
        if name.lower() not in MISSING_VALUE_TOKENS:
            rows_by_key.setdefault(normalise_column_name(name), []).append(row)
    return {min(names[row] for row in rows): rows for _, rows in sorted(rows_by_key.items())}


def _is_pigment_name(text: str) -> bool:
    """Return True for `SPAD` or `Chlorophyll content`, and False for `SPAD-guided` or the grape variety `Cab`."""
    tokens = re.findall(r"[^\W\d_]{2,}", _QUALIFIERS.sub(" ", text))
    return bool(tokens) and normalise_column_name(text) != "cab" and all(map(detect_trait, tokens))


def _find_column_of_pigment_names(
    raw_table: TextTable, text_columns: Sequence[int], columns: Sequence[int]
) -> int | None:
    """Return the column that names a pigment in rows that have no number in a pigment's own column."""
    has_pigment_value = np.zeros(len(raw_table.rows), bool)
    for column in columns:
        if _is_pigment_name(raw_table.header[column]):
            has_pigment_value |= np.isfinite(parse_numbers(raw_table.get_texts(column)))
    name_counts = {}
    for column in text_columns:
        names = _group_by_name(raw_table.get_texts(column))
        if any(_is_pigment_name(name) and not has_pigment_value[rows].any() for name, rows in names.items()):
            name_counts[column] = len(names)
    # A column of units may say SPAD too, but several traits can share a unit.
    return max(name_counts, key=name_counts.__getitem__, default=None)


def _find_value_column(raw_table: TextTable, columns: Sequence[int], traits: dict[str, list[int]]) -> int | None:
    """Return the column whose median differs most between the traits, of those that vary within a pigment's rows."""
    pigment_rows = [row for name, rows in traits.items() if _is_pigment_name(name) for row in rows]
    differences = {}
    for column in columns:
        values = parse_numbers(raw_table.get_texts(column))
        distinct_values = np.unique(values[pigment_rows][np.isfinite(values[pigment_rows])])
        if len(distinct_values) < 2 or (
            distinct_values[0] <= 1 and not (distinct_values % 1).any()
        ):  # a constant, or a counter
            continue
        medians = [np.nanmedian(values[rows]) for rows in traits.values() if np.isfinite(values[rows]).any()]
        differences[column] = np.ptp(medians) / np.abs(distinct_values).mean()
    if len(differences) > 1 and not any(differences.values()):
        return None
    return max(differences, key=differences.__getitem__, default=None)
