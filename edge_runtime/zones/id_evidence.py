"""Checks a join against the other columns of both tables. Its thresholds are design choices, not fitted values."""

import re
from collections import defaultdict
from dataclasses import dataclass, field
from itertools import pairwise

from edge_runtime.core.formatting import format_list
from edge_runtime.io.tables.cell_parsing import MISSING_VALUE_TOKENS
from edge_runtime.zones.id_join import IdJoin, pair_shared_columns
from edge_runtime.zones.identifiers import POSITION_COLUMN_NAMES, ColumnNameRank, KeyColumn, list_key_columns

# These patterns match `KeyColumn.subject`. Plot numbers may restart from 1 in each site or block.
_SITE_PATTERN = re.compile(r"(?:trial|experiment|study|site|field|farm|orchard|vineyard)(?:id|no|name|code)?")
_BLOCK_PATTERN = re.compile(r"(?:block|segment|bed|strip)(?:id|no|nr|number)?")
# This numbers a trial's blocks in some tables, and the readings of one plot in others.
_REPLICATE_PATTERN = re.compile(r"rep(?:licate|lication)?(?:id|no|nr|number)?")
_DESIGN_PATTERN = re.compile(r"(?:entry|genotype|variety|cultivar|accession|treatment)(?:id|no|nr|number|name|code)?")
# These describe a reading, so they may differ between the tables and between the rows of one plot.
_OBSERVATION_PATTERN = re.compile(
    r".*(?:date|time|timestamp|day|stage|height|score|count|area|notes?|comments?|remarks?)"
    r"|(?:leaf|(?:sub)?sample|reading|record|point|scan|visit|flight|week|month|year|season)(?:id|no|nr|number)?"
    r"|number|trait|value|file|radius|description|status|operator|observer|person|source|bbch|da[pst]|doy"
)
_DATE_PATTERN = re.compile(r"\d{4}([-/.])\d\d?\1\d\d?\b|\d\d?([-/.])\d\d?\2\d{4}")
_PLANT_SUBJECTS = ("tree", "plant", "vine")
_MISSING_KEYS = MISSING_VALUE_TOKENS - {"none"}  # "None" is the name of many a control treatment

_MAX_TYPO_FRACTION = 0.1  # of the compared rows; more disagreements than this contradict a join
_MIN_COLLAPSE_RATIO = 1.25  # distinct pairs of id and other column for each plot; fewer may be typing errors
# With this many distinct pairs of id and `rep` for each plot in the plot file, `rep` numbers readings and not blocks.
# It exceeds 1 because a plot file may omit some plots.
_MIN_REPLICATE_RATIO = 1.25


@dataclass
class JoinCheck:
    """What the other columns that both tables have say about a join.

    Attributes
    ----------
    plot_indices : dict
        By row index, the plot of each row that stays joined.
    rejections : dict
        By row index, why a row whose id matches is not joined.
    contradictions : list of str
        The disagreements that are too many to be typing errors.
    """

    plot_indices: dict[int, int]
    rejections: dict[int, str] = field(default_factory=dict)
    contradictions: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def check_shared_columns(join: IdJoin) -> JoinCheck:
    """Compare every other column that both tables have, such as a genotype or a trial, across the rows of `join`."""
    pairs = pair_shared_columns(join.columns[0].table, join.plot_columns[0].table)
    key_names = {column.name for column in join.columns}
    pairs = [pair for pair in pairs if pair.columns[0].name not in key_names and _is_plot_attribute(pair)]
    pairs = [_align_row_column(pair, join) for pair in pairs]
    check = JoinCheck(dict(join.plot_indices))
    for row, indices in enumerate(join.matches):
        if len(indices) > 1:
            agreeing_indices = [
                index for index in indices if all(pair.keys[row] == pair.plot_keys[index] for pair in pairs)
            ]
            if len(agreeing_indices) == 1:
                check.plot_indices[row] = agreeing_indices[0]
    # The rows of other trials go first, because they disagree in every other column too.
    for pair in sorted(pairs, key=lambda pair: not _SITE_PATTERN.fullmatch(pair.columns[0].subject)):
        _compare_column(pair, check)
    return check


def describe_nesting(join: IdJoin) -> str | None:
    """Return why the ids of `join` seem to count readings, or within a row, block or plot, or None if they do not."""
    if len(join.columns) > 1 or not join.plot_indices or join.is_distinctive:
        return None
    column = join.columns[0]
    plots = join.plot_columns[0].table
    shared_pairs = [] if join.has_same_column_names else pair_shared_columns(column.table, plots)
    for pair in shared_pairs:
        has_repeats = len(pair.plot_columns[0].distinct_keys) < pair.plot_columns[0].filled_count
        if (
            pair.columns[0].index == column.index
            and has_repeats
            and all(pair.matches[row] for row in join.plot_indices)
        ):
            return f"the values of {column.name!r} repeat in {pair.plot_columns[0].name!r} of {plots.path.name}"
    grouping_columns = [
        other for other in list_key_columns(column.table) if other.index != column.index and _is_grouping(other)
    ]
    layout_columns = [
        other for other in grouping_columns if _is_layout(other) or _REPLICATE_PATTERN.fullmatch(other.subject)
    ]
    if column.rank != ColumnNameRank.SPECIFIC and _is_record_counter(join, layout_columns):
        return f"{column.name!r} seems to count the readings, as it does not follow {layout_columns[0].name!r}"
    parents = [other for other in grouping_columns if _is_collapsed(join, other)]
    if not parents and not join.has_same_subject and _has_only_low_ids(join):
        parents = layout_columns if all(_has_overlapping_ranges(join, other) for other in layout_columns) else []
    if not parents:
        return None
    return (
        f"{column.name!r} seems to count within each {parents[0].name!r}, and reaches only "
        f"{len(set(join.plot_indices.values()))} of {len(plots.rows)} plots"
    )


def _align_row_column(pair: IdJoin, join: IdJoin) -> IdJoin:
    """Return `pair`, or the pair of its `row` with the plots' `column` where that agrees better under `join`.

    In a table that locates plots by `range` and `row`, the range is often the grid's row and the row its column.
    """
    column = pair.columns[0]
    if column.subject != "row":
        return pair
    subjects = {other.subject for other in list_key_columns(column.table)}
    if "range" not in subjects or "column" in subjects:
        return pair
    plot_columns = [other for other in list_key_columns(pair.plot_columns[0].table) if other.subject == "column"]
    return max(
        [pair, *(IdJoin([column], [plot_column]) for plot_column in plot_columns)],
        key=lambda other: sum(other.keys[row] == other.plot_keys[index] for row, index in join.plot_indices.items()),
    )


def _is_observation(column: KeyColumn) -> bool:
    return bool(_OBSERVATION_PATTERN.fullmatch(column.subject)) or any(map(_DATE_PATTERN.match, column.distinct_keys))


def _is_layout(column: KeyColumn) -> bool:
    return column.subject in POSITION_COLUMN_NAMES or bool(_BLOCK_PATTERN.fullmatch(column.subject))


def _is_plot_attribute(pair: IdJoin) -> bool:
    """Return False for shared columns that describe a reading or only number the rows of each file."""
    column = pair.columns[0]
    if _is_observation(column):
        return False
    if column.rank == ColumnNameRank.SPECIFIC or _is_layout(column) or _DESIGN_PATTERN.fullmatch(column.subject):
        return True
    both_columns = (column, pair.plot_columns[0])
    return not any(key_column.is_row_number or (key_column.rank and key_column.integers) for key_column in both_columns)


def _compare_column(pair: IdJoin, check: JoinCheck) -> None:
    """Update `check` with the rows on which the shared column `pair` disagrees."""
    column = pair.columns[0]
    plot_column = pair.plot_columns[0]
    compared_plots = {
        row: index
        for row, index in check.plot_indices.items()
        if _MISSING_KEYS.isdisjoint([column.keys[row], plot_column.keys[index]])
    }
    differing_rows = [row for row, index in compared_plots.items() if pair.keys[row] != pair.plot_keys[index]]
    if not differing_rows:
        return
    texts = column.table.get_texts(column.index)
    plot_texts = plot_column.table.get_texts(plot_column.index)
    plot_file_name = plot_column.table.path.name
    reasons = {
        row: f"{column.name!r} is {texts[row]!r}, but {plot_texts[compared_plots[row]]!r} in {plot_file_name}"
        for row in differing_rows
    }
    line_list = format_list(column.table.line_numbers[row] for row in differing_rows)
    message = f"{reasons[differing_rows[0]]}; they differ on line(s) {line_list}"
    max_typo_count = _MAX_TYPO_FRACTION * len(compared_plots)
    mismatched_rows = [row for row in differing_rows if pair.matches[row]]  # their value is that of another plot
    confirmed_plots = {index for row, index in compared_plots.items() if row not in reasons}
    is_site = bool(_SITE_PATTERN.fullmatch(column.subject))
    # A plot that has both agreeing and disagreeing rows is listed once for each level of the column.
    is_repeated = 2 * sum(compared_plots[row] in confirmed_plots for row in differing_rows) > len(differing_rows)
    differing_plots = {compared_plots[row] for row in differing_rows}
    is_rare = len(differing_rows) <= max_typo_count or len(differing_plots) == 1
    is_counter = column.subject in _PLANT_SUBJECTS or _REPLICATE_PATTERN.fullmatch(column.subject)
    is_comparable = 2 * len(mismatched_rows) >= len(differing_rows) or len(mismatched_rows) > max_typo_count
    is_other_site = is_site and not any(
        _is_abbreviation(texts[row], plot_texts[compared_plots[row]]) for row in differing_rows
    )
    is_mostly_counter = is_counter and is_repeated and 2 * len(differing_rows) >= len(compared_plots)
    if is_rare and confirmed_plots and not is_mostly_counter:
        rejected_rows = differing_rows if is_site else mismatched_rows
    elif is_counter and is_repeated:
        return
    elif confirmed_plots and (is_site or (is_repeated and not mismatched_rows)):
        rejected_rows = differing_rows
    elif is_comparable or is_other_site:
        check.contradictions.append(message)
        return
    else:
        rejected_rows = mismatched_rows  # the tables code the other values differently, as `N0` and `control`
    if rejected_rows:
        message += f"; {len(rejected_rows)} of these are not joined"
    check.notes.append(message)
    for row in rejected_rows:
        check.rejections[row] = reasons[row]
        del check.plot_indices[row]


def _is_abbreviation(first: str, second: str) -> bool:
    """Return whether one name's words are all in the other, as in `Ames` and `Ames farm`, or only separators differ."""
    word_lists = [re.findall(r"[^\W_]+", name.casefold()) for name in (first, second)]
    shorter, longer = sorted(map(set, word_lists), key=len)
    return shorter <= longer or "".join(word_lists[0]) == "".join(word_lists[1])


def _is_grouping(column: KeyColumn) -> bool:
    """Return whether `column` could name the rows, blocks or plots within which ids are counted."""
    if not column.is_label or len(column.distinct_keys) < 2 or _is_observation(column):
        return False
    if _is_layout(column) or _REPLICATE_PATTERN.fullmatch(column.subject):
        return True
    return len(column.distinct_keys) < column.filled_count and (column.integers is None or column.is_numbering)


def _has_only_low_ids(join: IdJoin) -> bool:
    """Return whether no id is over half the number of plots, as with numbers that start again in each row."""
    ids = {join.keys[row][0] for row in join.plot_indices}
    return all(key.isdecimal() and 2 * int(key) <= len(join.plot_keys) for key in ids)


def _is_collapsed(join: IdJoin, other: KeyColumn) -> bool:
    """Return whether `join` gives one plot to rows that `other` marks as different plots."""
    plot_count = len(join.plot_keys)
    reached_count = len(set(join.plot_indices.values()))
    pair_count = len({(index, other.keys[row]) for row, index in join.plot_indices.items() if other.keys[row]})
    is_replicate = bool(_REPLICATE_PATTERN.fullmatch(other.subject))
    if is_replicate and join.has_same_subject and pair_count >= _MIN_REPLICATE_RATIO * plot_count:
        return False
    if (_is_layout(other) or is_replicate) and _has_only_low_ids(join):
        return pair_count > reached_count
    if pair_count < _MIN_COLLAPSE_RATIO * reached_count:
        return False
    if _is_layout(other):
        return pair_count <= plot_count
    is_plant_of_plot = other.subject in _PLANT_SUBJECTS and join.columns[0].subject not in _PLANT_SUBJECTS
    if is_plant_of_plot or not _has_only_low_ids(join):
        return False
    return not join.has_same_subject or pair_count == plot_count or len(other.distinct_keys) > reached_count


def _is_record_counter(join: IdJoin, layout_columns: list[KeyColumn]) -> bool:
    """Return whether the ids number the table's rows, without running through all plots block by block."""
    # Two layout columns locate a plot by themselves. With fewer, the ids are all that could name it.
    if len(layout_columns) < 2 or not join.columns[0].is_row_number:
        return False
    if len(join.keys) != len(join.plot_keys):
        return True
    return all(_has_overlapping_ranges(join, other) for other in layout_columns)


def _has_overlapping_ranges(join: IdJoin, other: KeyColumn) -> bool:
    """Return False if the ids run on from one level of `other` to the next."""
    ids_by_level = defaultdict[str, list[int]](list)
    for row in join.plot_indices:
        ids_by_level[other.keys[row]].append(int(join.keys[row][0]))
    ranges = sorted((min(ids), max(ids)) for ids in ids_by_level.values())
    return any(second[0] <= first[1] for first, second in pairwise(ranges))
