"""Averages the rows of one plot that are replicates."""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.field.meter_columns import (
    find_spad_columns,
    is_numeric_column,
    parse_numbers,
    read_meter_column,
    select_rows,
)
from edge_runtime.io.tables.cell_parsing import MISSING_VALUE_TOKENS
from edge_runtime.io.tables.text_table import TextTable, normalise_label
from edge_runtime.model.traits import detect_trait
from edge_runtime.zones.identifiers import is_id_column_name
from trainer.samples.factors import RowGroup, find_reading_columns, is_counter, split_by_factors
from trainer.samples.long_tables import LongLayout, find_long_layout
from trainer.samples.missing_codes import check_missing_codes
from trainer.samples.timestamps import parse_day_ordinals


@dataclass(frozen=True)
class AveragedTable:
    """An averaged table. `raw_table` has one row for each of `groups`, which list the original row indices."""

    raw_table: TextTable
    groups: list[RowGroup]
    notes: tuple[str, ...]


def average_replicates(raw_table: TextTable, plot_keys: Sequence[Hashable | None]) -> AveragedTable:
    """Average the rows that have the same plot, and that no column distinguishes.

    Parameters
    ----------
    raw_table : TextTable
        The readings.
    plot_keys : sequence of hashable or None
        For each row, what was measured, such as the index of a plot. A row with None is never averaged.

    Returns
    -------
    AveragedTable
        The groups are in the order of their first rows. Numbers are averaged, a timestamp is the group's earliest,
        and any other cell is empty unless the group agrees on it.

    Raises
    ------
    InputError
        If a reading is no number, is outside a meter's range or is a missing-value code; a mean would hide that.
    """
    rows_by_plot: dict[Hashable, RowGroup] = {}
    for row, key in enumerate(plot_keys):
        rows_by_plot.setdefault(key, []).append(row)
    unmatched_rows = rows_by_plot.pop(None, [])
    layout = find_long_layout(raw_table)
    _check_readings(raw_table, layout)
    groups = list(rows_by_plot.values())
    reading_columns = find_reading_columns(raw_table, groups, layout)
    groups, factors = split_by_factors(raw_table, groups, layout, reading_columns)
    _check_codes(raw_table, groups, layout, reading_columns)
    notes = []
    matched_count = sum(map(len, groups))
    if len(groups) < matched_count:
        column_names = _find_varying_column_names(raw_table, groups, reading_columns)
        suffix = f", across {', '.join(map(repr, column_names))}" if column_names else ""
        notes.append(f"{matched_count} readings were averaged into {len(groups)} rows{suffix}")
    if layout and (unnamed_rows := set(range(len(raw_table.rows))).difference(*layout.rows_by_trait.values())):
        line_list = format_list(raw_table.line_numbers[row] for row in sorted(unnamed_rows))
        notes.append(
            f"{raw_table.header[layout.trait_column]!r} names no trait on line {line_list}; "
            "those rows are in no trait's mean"
        )
    for factor in factors:
        levels = format_list(sorted(set(filter(None, raw_table.get_texts(factor.column_index)))), 4)
        is_trait = layout and factor.column_index == layout.trait_column
        advice = "give one of them as --target" if is_trait else "remove any rows that the image does not show"
        notes.append(
            f"a plot's readings were not averaged across {raw_table.header[factor.column_index]!r} ({levels}); {advice}"
        )
    groups = sorted([*groups, *([row] for row in unmatched_rows)])
    columns = [_merge_column(raw_table, column, groups, layout) for column in range(len(raw_table.header))]
    rows = [[column[index] for column in columns] for index in range(len(groups))]
    line_numbers = [raw_table.line_numbers[group[0]] for group in groups]
    return AveragedTable(replace(raw_table, rows=rows, line_numbers=line_numbers), groups, tuple(notes))


def _check_readings(raw_table: TextTable, layout: LongLayout | None) -> None:
    """Raise InputError if a SPAD reading is not a number or is outside a meter's range."""
    for column in find_spad_columns(raw_table):
        read_meter_column(raw_table, column)
    if layout:
        layout.read_values(raw_table, layout.match_traits("spad"))


def _check_codes(
    raw_table: TextTable, groups: Sequence[RowGroup], layout: LongLayout | None, reading_columns: Sequence[int]
) -> None:
    """Check each trait's readings for missing-value codes."""
    for column in reading_columns:
        values = parse_numbers(raw_table.get_texts(column))
        rows_by_trait = layout.rows_by_trait if layout else {raw_table.header[column]: list(range(len(values)))}
        for trait, rows in rows_by_trait.items():
            trait_values = np.full(len(values), np.nan)
            trait_values[rows] = values[rows]
            if detect_trait(trait):
                check_missing_codes(trait_values, groups, raw_table.line_numbers, f"{raw_table.path}, {trait!r}")
            elif not layout:
                # Zero may be usual in an unknown quantity, so it is compared with the whole column.
                single_rows = [[row] for group in groups if len(group) > 1 for row in group]
                check_missing_codes(trait_values, single_rows, raw_table.line_numbers, f"{raw_table.path}, {trait!r}")


def _find_varying_column_names(
    raw_table: TextTable, groups: Sequence[RowGroup], reading_columns: Sequence[int]
) -> list[str]:
    """Return the sorted names of the columns, other than readings, that differ within a group."""
    column_names = []
    for column in set(range(len(raw_table.header))) - set(reading_columns):
        labels = list(map(normalise_label, raw_table.get_texts(column)))
        if any(labels[row] != labels[group[0]] for group in groups for row in group):
            column_names.append(raw_table.header[column])
    return sorted(column_names)


def _merge_column(
    raw_table: TextTable, column: int, groups: Sequence[RowGroup], layout: LongLayout | None
) -> list[str]:
    """Return one cell for each group."""
    texts = raw_table.get_texts(column)
    is_value = layout is not None and column == layout.value_column
    is_id = is_id_column_name(raw_table.header[column])
    is_numeric = is_value or (is_numeric_column(texts) and not is_id and not is_counter(texts, groups))
    is_trait = layout is not None and column == layout.trait_column
    keeps_first = is_trait or (not is_value and bool(parse_day_ordinals(texts)))
    values = _parse_column(raw_table, column) if is_numeric else np.empty(0)
    merged_texts = []
    for group in groups:
        filled_rows = [row for row in group if texts[row].lower() not in MISSING_VALUE_TOKENS]
        if keeps_first or len({normalise_label(texts[row]) for row in filled_rows}) <= 1:
            merged_texts.append(min(texts[row] for row in filled_rows or group))
        elif not is_numeric:
            merged_texts.append("")
        elif unparsed_texts := [texts[row] for row in filled_rows if np.isnan(values[row])]:
            # Keep the text, so that it raises an error if this column becomes the target.
            merged_texts.append(min(unparsed_texts))
        else:
            merged_texts.append(f"{math.fsum(values[filled_rows]) / len(filled_rows):.10g}")
    return merged_texts


def _parse_column(raw_table: TextTable, column: int) -> np.ndarray:
    """Return the column's numbers, with NaN for text and for ambiguous numbers such as 1,234."""
    values = parse_numbers(raw_table.get_texts(column))
    rows = np.flatnonzero(np.isfinite(values)).tolist()
    try:
        select_rows(raw_table, rows).parse_numbers(column)
    except InputError:
        return np.full(len(values), np.nan)
    return values
