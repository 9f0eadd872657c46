"""Parsing and validation of the target: the readings that a model predicts."""

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.field.meter_columns import find_replicate_names, read_meter_column
from edge_runtime.io.tables.text_table import TextTable
from edge_runtime.model.card import MAX_TARGET_LENGTH, MAX_UNIT_LENGTH
from edge_runtime.model.traits import detect_trait, is_spad
from trainer.samples.factors import split_by_factors
from trainer.samples.long_tables import LongLayout, find_long_layout
from trainer.samples.missing_codes import check_missing_codes
from trainer.samples.table import SampleTable

_MAX_TRAITS_IN_MESSAGE = 25
_REPLICATE_MEAN_TOLERANCE = 0.02  # relative; it allows for a rounded mean
_MAX_FACTOR_EFFECT_FRACTION = 0.4  # of the mean; leaves of one plot at two positions or stages differ by less
_OUTLIER_RANGE_RATIO = 3  # a reading is reported if it is this many 5-95 % ranges from the median


def resolve_unit(target: str, unit_option: str | None) -> str:
    """Return `unit_option` if it is given, or else "SPAD" for a SPAD `target`, or else an empty string."""
    if unit_option and len(unit_option) > MAX_UNIT_LENGTH:
        raise InputError(f"--unit is over the limit of {MAX_UNIT_LENGTH} characters")
    if unit_option is not None:
        return unit_option
    return "SPAD" if is_spad(target) else ""


def resolve_target_name(raw_table: TextTable, target: str) -> str:
    """Return the name of the target's column, or `target` itself if it has no column of its own."""
    column = raw_table.find_column(target)
    return target if column is None else raw_table.header[column]


def read_target(table: SampleTable, target: str, notes: list[str], unit: str | None = None) -> np.ndarray:
    """Return each row's reading, after checking for typing errors and for a mixture of traits.

    Parameters
    ----------
    table : SampleTable
        The table to read.
    target : str
        A column, the stem of replicate columns such as spad1 and spad2, or a trait of a long table. Pooled tables may
        each use another of these forms.
    notes : list of str
        Receives what was assumed.
    unit : str, optional
        Selects the trait of that name, if `target` is the value column of a long table with several traits.

    Returns
    -------
    ndarray, shape (row,)
        NaN where a row has no reading.
    """
    raw_table = table.raw_table
    target_column = raw_table.find_column(target)
    if target_column in table.input_columns:
        raise InputError(f"{raw_table.path}: --target {target} is one of the inputs; name the column of readings")
    if len(target) > MAX_TARGET_LENGTH:
        raise InputError(f"{raw_table.path}: the --target name is over the limit of {MAX_TARGET_LENGTH} characters")
    layout = find_long_layout(raw_table, table.input_columns)
    if layout and target_column == layout.value_column:
        values = _read_value_column(raw_table, layout, unit, notes)
    else:
        values = _read_named_target(raw_table, target, layout, notes)
    if target_column is not None:
        _check_single_trait(table, target_column, values)
    low, median, high = np.nanpercentile(values, [5, 50, 95]) if np.isfinite(values).any() else (0, 0, 0)
    outlier_rows = np.flatnonzero((np.abs(values - median) > _OUTLIER_RANGE_RATIO * (high - low)) & (high > low))
    if len(outlier_rows):
        line_list = format_list(raw_table.line_numbers[row] for row in outlier_rows)
        notes.append(f"check {target} on line {line_list}: far from all the others, but used")
    return values


def _read_value_column(raw_table: TextTable, layout: LongLayout, unit: str | None, notes: list[str]) -> np.ndarray:
    """Return the values of a long table's only trait, or of the trait that `unit` names."""
    if len(layout.rows_by_trait) == 1:
        return read_meter_column(raw_table, layout.value_column, *layout.rows_by_trait)
    traits = layout.match_traits(unit) if unit else []
    if not traits:
        raise InputError(
            f"{raw_table.path}: the column {raw_table.header[layout.value_column]!r} holds several traits, by "
            f"{raw_table.header[layout.trait_column]!r}: {format_list(layout.rows_by_trait, _MAX_TRAITS_IN_MESSAGE)}; "
            "give one of them as --target"
        )
    return _read_traits(raw_table, layout, traits, notes)


def _read_traits(raw_table: TextTable, layout: LongLayout, traits: list[str], notes: list[str]) -> np.ndarray:
    notes.append(
        f"the readings are the column {raw_table.header[layout.value_column]!r} of the rows whose "
        f"{raw_table.header[layout.trait_column]!r} is {format_list(traits)}"
    )
    return layout.read_values(raw_table, traits)


def _read_named_target(raw_table: TextTable, target: str, layout: LongLayout | None, notes: list[str]) -> np.ndarray:
    """Return each row's reading from the target's own column, else its replicate columns, else its trait's rows."""
    replicate_columns = find_replicate_names(raw_table.header, target)
    traits = layout.match_traits(target) if layout else []
    if raw_table.find_column(target) is None and (replicate_columns or traits):
        values = np.full(len(raw_table.rows), np.nan)
    elif raw_table.find_column(target) is None and layout:
        trait_list = format_list(layout.rows_by_trait, _MAX_TRAITS_IN_MESSAGE)
        raise InputError(f"{raw_table.path}: no column or trait {target!r}; the traits are {trait_list}")
    else:
        values = read_meter_column(raw_table, raw_table.require_column(target))
    if replicate_columns and np.isnan(values).any():
        replicates = [read_meter_column(raw_table, column) for column in replicate_columns]
        means = np.ma.masked_invalid(replicates).mean(axis=0).filled(np.nan)
        is_mean = not (np.abs(means - values) > _REPLICATE_MEAN_TOLERANCE * np.abs(values)).any()
        is_added = np.isnan(values) & np.isfinite(means)
        if is_mean and is_added.any():
            column_list = format_list(raw_table.header[column] for column in replicate_columns)
            if detect_trait(target):
                indices = np.arange(len(replicates) * len(values)).reshape(len(replicates), -1)
                line_numbers = list(raw_table.line_numbers) * len(replicates)
                groups = indices.T[is_added].tolist()
                check_missing_codes(np.ravel(replicates), groups, line_numbers, f"{raw_table.path}, {column_list}")
            condition = f", in {is_added.sum()} row(s) with no {target}" if np.isfinite(values).any() else ""
            notes.append(f"{target} is each row's mean of {column_list}{condition}")
            values = np.where(is_added, means, values)
    if layout and traits:
        values = np.where(np.isnan(values), _read_traits(raw_table, layout, traits, notes), values)
    return values


def _check_single_trait(table: SampleTable, column: int, values: np.ndarray) -> None:
    """Raise if rows with identical reflectance are of different quantities, according to a column of labels."""
    rows_by_spectrum: dict[bytes, list[int]] = {}
    for row in np.flatnonzero(np.isfinite(values)).tolist():
        rows_by_spectrum.setdefault(table.measurements.reflectance[:, row].tobytes(), []).append(row)
    groups = [rows for rows in rows_by_spectrum.values() if len(rows) > 1]
    if not groups:
        return
    raw_table = table.raw_table
    columns = [index for index in range(len(raw_table.header)) if index not in table.input_columns]
    header = [raw_table.header[index] for index in columns]
    labels = TextTable(
        raw_table.path, header, [[row[index] for index in columns] for row in raw_table.rows], raw_table.line_numbers
    )
    _, factors = split_by_factors(labels, groups, layout=None, reading_columns=[columns.index(column)])
    for factor in factors:
        if factor.effect and factor.effect > _MAX_FACTOR_EFFECT_FRACTION:
            level_list = format_list(sorted(set(labels.get_texts(factor.column_index))))
            raise InputError(
                f"{raw_table.path}: rows with the same reflectance differ in {raw_table.header[column]!r} by "
                f"{factor.effect:.0%}, according to {header[factor.column_index]!r} "
                f"({level_list}); keep only the rows of one of these"
            )
