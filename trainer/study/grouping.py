"""Assigns rows to groups that never straddle a fold, so that no model is tested on a sample that it was fitted to."""

import re
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.io.tables.cell_parsing import parse_number
from edge_runtime.io.tables.text_table import TextTable, normalise_column_name, normalise_label
from trainer.samples.conditions import FIELD_COLUMN_NAMES, IMAGE_COLUMNS, STAGE_COLUMN_NAMES
from trainer.samples.table import OVERLAP_COLUMN, SampleTable
from trainer.study.replicates import MIN_SAMPLE_COUNT, ReplicateDetector, label_components

MIN_GROUP_COUNT = 3

# Sampling units from the largest to the smallest, since a leaf column often only counts within each tree.
_UNITS_BY_LEVEL = (("plot", "parcel", "quadrat"), ("tree", "plant", "vine", "crown", "pot"), ("leaf", "sample", "id"))
_LEVEL_BY_UNIT = {unit: level for level, units in enumerate(_UNITS_BY_LEVEL) for unit in units}
_UNIT_NAME_PATTERN = re.compile(
    rf"(?:field|trial|main|sub)?({'|'.join(_LEVEL_BY_UNIT)})(?:id|no|nr|num|number|name|code|label|tag)?"
)
_DECIMAL_NUMBER = re.compile(r"-?\d*[.,]\d+")
_MAX_LABEL_FRACTION = 0.6  # a column with more distinct values per row hardly repeats
_GENERATED_COLUMN_NAMES = ("pixels", OVERLAP_COLUMN, *IMAGE_COLUMNS)
# Rows of one day or field are alike without being replicates. `trainer.scope` measures the error across those.
_NON_SAMPLE_NAMES = frozenset(
    map(normalise_column_name, (*_GENERATED_COLUMN_NAMES, *STAGE_COLUMN_NAMES, *FIELD_COLUMN_NAMES))
)


class Grouping(StrictModel):
    """The rows that stay in one fold. A study's archive stores it."""

    codes: tuple[int, ...]  # one for each row; the rows of a group share theirs
    column: str | None  # the column that names the groups
    has_replicates: bool = False  # whether replicates that `column` does not name were joined

    @property
    def description(self) -> str | None:
        """What the rows are grouped by, or None if they are taken as independent."""
        return " and ".join(filter(None, [self.column, "replicates" if self.has_replicates else None])) or None


class _CandidateColumn(NamedTuple):
    """A column that could identify samples."""

    name: str
    codes: np.ndarray
    is_label: bool  # whether it has names or integers, and not decimal measurements


def read_labels(
    raw_table: TextTable, column_name: str, row_indices: np.ndarray, *, allow_empty: bool = False
) -> np.ndarray:
    """Return the labels in a column at `row_indices`.

    Equivalent labels, such as ``A1`` and ``a1`` or ``6`` and ``6.0``, get the first spelling. An empty cell raises
    `InputError` unless `allow_empty` is set.
    """
    texts = np.array(raw_table.get_texts(raw_table.require_column(column_name)), object)[row_indices]
    empty_lines = [
        raw_table.line_numbers[row_index] for row_index, text in zip(row_indices, texts, strict=True) if not text
    ]
    if empty_lines and not allow_empty:
        raise InputError(
            f"{raw_table.path}, line {empty_lines[0]}: the column {column_name!r} is empty; fill it in for every row"
        )
    spellings: dict[str, str] = {}
    return np.array([spellings.setdefault(normalise_label(text), text) for text in texts])


def group_rows(
    table: SampleTable, row_indices: np.ndarray, readings: np.ndarray, group_option: str | None, notes: list[str]
) -> Grouping:
    """Group rows by a column, and join the replicates that their bands and readings reveal.

    Parameters
    ----------
    table : SampleTable
    row_indices : ndarray of shape (row,)
        The indices of the table's usable rows.
    readings : ndarray of shape (row,)
        Their target values.
    group_option : str or None
        The value of ``--group``: a column, or ``none`` to join only exact copies and overlapping regions.
    notes : list of str
        Receives what was assumed.

    Raises
    ------
    InputError
        If fewer than `MIN_GROUP_COUNT` groups remain.
    """
    raw_table = table.raw_table
    reflectance = table.measurements.reflectance[:, row_indices]
    detector = ReplicateDetector(reflectance[np.isfinite(reflectance).all(axis=1)], readings)
    unit_column = _find_repeated_unit(raw_table, row_indices, is_empty_a_label=False)
    column = _select_column(raw_table, group_option, unit_column)
    grouping = _group_by_column(table, row_indices, column, allow_empty=not group_option)
    _check_group_count(grouping, raw_table)
    joined = _join_replicates(grouping, table, row_indices, readings, detector)
    if column and not group_option and _count_groups(joined) < MIN_GROUP_COUNT:
        # The column only numbers each sample's scans.
        ungrouped = _group_by_column(table, row_indices, None)
        by_replicates = _join_replicates(ungrouped, table, row_indices, readings, detector)
        if by_replicates.description:
            column = None
            grouping = ungrouped
            joined = by_replicates
    if group_option and not column:
        if unit := unit_column or joined.column or (joined.has_replicates and "sample"):
            notes.append(f"rows of one {unit} are on both sides of each fold, so the scores may be far too good")
        joined = grouping
    else:
        _check_group_count(joined, raw_table)
        notes += _describe_grouping(joined, table, row_indices, is_explicit=bool(group_option))
    if raw_table.find_column(OVERLAP_COLUMN) is not None:
        notes.append("readings whose regions overlap were kept together")
    return joined


def group_rows_by_column_name(table: SampleTable, row_indices: np.ndarray, group_option: str | None) -> Grouping:
    """Return the grouping of a study whose archive stores none. Those studies did not detect replicates."""
    column = _select_column(
        table.raw_table, group_option, _find_repeated_unit(table.raw_table, row_indices, is_empty_a_label=True)
    )
    return _group_by_column(table, row_indices, column, allow_empty=not group_option)


def _select_column(raw_table: TextTable, group_option: str | None, default: str | None) -> str | None:
    if group_option and group_option.lower() == "none" and raw_table.find_column(group_option) is None:
        return None
    return group_option or default


def _group_by_column(
    table: SampleTable, row_indices: np.ndarray, column: str | None, *, allow_empty: bool = True
) -> Grouping:
    """Group by `column`, and join rows that were pasted twice or taken from the same pixels."""
    raw_table = table.raw_table
    codes = np.arange(len(row_indices))
    if column:
        codes = np.unique(read_labels(raw_table, column, row_indices, allow_empty=allow_empty), return_inverse=True)[1]
    codes = _merge_groups(codes, [spectrum.tobytes() for spectrum in table.measurements.reflectance[:, row_indices].T])
    if (overlap_column := raw_table.find_column(OVERLAP_COLUMN)) is not None:
        codes = _merge_groups(codes, _encode_column(raw_table, row_indices, overlap_column).tolist())
    return Grouping(codes=tuple(codes.tolist()), column=column)


def _join_replicates(
    grouping: Grouping, table: SampleTable, row_indices: np.ndarray, readings: np.ndarray, detector: ReplicateDetector
) -> Grouping:
    """Join groups that contain replicates of one sample: by a column, by equal readings, and by near-identical bands.

    A grouping column is evidence that its groups are distinct samples, so only strict evidence overrules it.
    """
    codes = np.array(grouping.codes)
    column = grouping.column
    strict = column is not None
    for column_name, label_codes, is_label in _list_candidate_columns(table, row_indices, readings):
        has_constant_reading = is_label and not column and _has_constant_reading_per_label(label_codes, readings)
        if has_constant_reading or detector.is_replicate_partition(label_codes, codes, strict=strict):
            codes = _merge_groups(codes, label_codes.tolist())
            column = column or (column_name if is_label else None)
            strict = True
    reading_codes = np.unique(readings, return_inverse=True)[1]
    if detector.is_replicate_partition(reading_codes, codes, strict=strict):
        codes = _merge_groups(codes, reading_codes.tolist())
        strict = True
    codes = _merge_groups(
        codes, label_components(detector.find_near_identical_pairs(strict=strict), len(row_indices)).tolist()
    )
    column_grouping = grouping if column == grouping.column else _group_by_column(table, row_indices, column)
    return Grouping(
        codes=tuple(codes.tolist()), column=column, has_replicates=len(set(codes)) < _count_groups(column_grouping)
    )


def _list_candidate_columns(
    table: SampleTable, row_indices: np.ndarray, readings: np.ndarray
) -> list[_CandidateColumn]:
    """Return the columns that could identify samples, in an order that does not depend on the table's.

    Names and integers come before decimal measurements, and finer partitions before coarser ones.
    """
    raw_table = table.raw_table
    candidates = [
        _CandidateColumn(
            column_name,
            _encode_column(raw_table, row_indices, column),
            _is_label_column(raw_table, row_indices, column),
        )
        for column, column_name in enumerate(raw_table.header)
        if column not in table.input_columns
        and normalise_column_name(column_name) not in _NON_SAMPLE_NAMES
        and raw_table.header.count(column_name) == 1
        and not _is_target_column(raw_table, row_indices, column, readings)
    ]
    return sorted(candidates, key=lambda candidate: (not candidate.is_label, -candidate.codes.max(), candidate.name))


def _is_target_column(raw_table: TextTable, row_indices: np.ndarray, column: int, readings: np.ndarray) -> bool:
    texts = raw_table.get_texts(column)
    return all(
        parse_number(texts[row_index]) == reading for row_index, reading in zip(row_indices, readings, strict=True)
    )


def _has_constant_reading_per_label(label_codes: np.ndarray, readings: np.ndarray) -> bool:
    """Test whether each repeated label has one reading, which was then copied to all of its sample's rows."""
    sizes = np.bincount(label_codes)
    pair_count = len(set(zip(label_codes.tolist(), readings.tolist(), strict=True)))
    return pair_count == len(sizes) and int(np.count_nonzero(sizes > 1)) >= MIN_SAMPLE_COUNT


def _merge_groups(codes: np.ndarray, keys: Sequence[Hashable]) -> np.ndarray:
    """Merge the groups of rows that share a key, by union-find.

    A merged group keeps the code of the key's first row. Folds and stored job keys depend on these codes.
    """
    parents = list(range(codes.max() + 1))

    def find_root(code: int) -> int:
        while parents[code] != code:
            parents[code] = parents[parents[code]]
            code = parents[code]
        return code

    first_codes: dict[Hashable, int] = {}
    for code, key in zip(codes.tolist(), keys, strict=True):
        root = find_root(first_codes.setdefault(key, code))
        parents[find_root(code)] = root
    return np.array([find_root(code) for code in codes.tolist()])


def _encode_column(raw_table: TextTable, row_indices: np.ndarray, column: int) -> np.ndarray:
    """Return a code from 0 for each row's label. Each empty cell has a code of its own."""
    codes: dict[str | int, int] = {}
    return np.array(
        [
            codes.setdefault(normalise_label(raw_table.rows[row_index][column]) or row_index, len(codes))
            for row_index in row_indices.tolist()
        ]
    )


def _count_groups(grouping: Grouping) -> int:
    return len(set(grouping.codes))


def _count_labels(raw_table: TextTable, row_indices: np.ndarray, column: int) -> int:
    return len({normalise_label(raw_table.rows[row_index][column]) for row_index in row_indices})


def _is_label_column(raw_table: TextTable, row_indices: np.ndarray, column: int) -> bool:
    """Test whether a column contains names or whole numbers."""
    return not any(
        _DECIMAL_NUMBER.fullmatch(normalise_label(raw_table.rows[row_index][column])) for row_index in row_indices
    )


def _check_group_count(grouping: Grouping, raw_table: TextTable) -> None:
    if (group_count := _count_groups(grouping)) >= MIN_GROUP_COUNT:
        return
    description = f"value(s) of {grouping.column!r}" if grouping.column else "distinct row(s) of bands"
    if grouping.column and grouping.has_replicates:
        description = f"group(s) remain, since replicates of one sample have different values of {grouping.column!r}"
    raise InputError(
        f"{raw_table.path}: only {group_count} {description}; nested validation needs {MIN_GROUP_COUNT}. "
        "Give another --group, or none"
    )


def _describe_grouping(
    grouping: Grouping, table: SampleTable, row_indices: np.ndarray, *, is_explicit: bool
) -> list[str]:
    notes = []
    if grouping.column and not is_explicit:
        notes.append(
            f"the column {grouping.column!r} repeats, so its rows were kept together; --group chooses another, or none"
        )
    if grouping.has_replicates:
        notes.append(
            f"some rows are replicates, and were kept together: by their bands and readings, the {len(row_indices)} "
            f"rows form {_count_groups(grouping)} groups; --group none takes them as independent"
        )
    if not grouping.description and (column_names := _list_repeating_columns(table, row_indices)):
        notes.append(
            f"rows were taken as independent; if those that share {format_list(column_names)} are not, give --group"
        )
    return notes


def _find_repeated_unit(raw_table: TextTable, row_indices: np.ndarray, *, is_empty_a_label: bool) -> str | None:
    """Return the name of the column that names the largest sampling unit with several rows."""
    ranked_columns = []
    for column, column_name in enumerate(raw_table.header):
        if match := _UNIT_NAME_PATTERN.fullmatch(re.sub(r"[\W_]+", "", column_name.lower())):
            label_count = _count_labels(raw_table, row_indices, column)
            is_repeated = label_count < len(row_indices) and (
                is_empty_a_label or _encode_column(raw_table, row_indices, column).max() + 1 < len(row_indices)
            )
            level = _LEVEL_BY_UNIT[match[1]]
            is_smallest = level == len(_UNITS_BY_LEVEL) - 1
            # Two plots are too few, and must raise an error. Two values of `leaf` are categories and not units.
            if is_repeated and label_count >= (MIN_GROUP_COUNT if is_smallest else 2):
                ranked_columns.append(
                    (label_count < MIN_GROUP_COUNT, level, -label_count if is_smallest else label_count, column_name)
                )
    return min(ranked_columns)[-1] if ranked_columns else None


def _list_repeating_columns(table: SampleTable, row_indices: np.ndarray) -> list[str]:
    """Return the names of the label columns that could be groups."""
    raw_table = table.raw_table
    return [
        column_name
        for column, column_name in enumerate(raw_table.header)
        if column not in table.input_columns
        and column_name not in _GENERATED_COLUMN_NAMES
        and MIN_GROUP_COUNT <= _count_labels(raw_table, row_indices, column) <= _MAX_LABEL_FRACTION * len(row_indices)
        and _is_label_column(raw_table, row_indices, column)
    ]
