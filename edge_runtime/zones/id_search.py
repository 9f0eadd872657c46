"""Selects the columns that join the rows of a table to plots, from the values and column names of both tables."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import combinations, product

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.io.tables.text_table import TextTable
from edge_runtime.zones.id_evidence import check_shared_columns, describe_nesting
from edge_runtime.zones.id_join import IdJoin, is_declared_column, pair_shared_columns
from edge_runtime.zones.identifiers import (
    ColumnNameRank,
    KeyColumn,
    find_key_columns,
    list_key_columns,
    require_key_columns,
)

# They bound the search for a key of several columns, such as block, row and tree.
_MAX_KEY_COLUMN_COUNT = 3
_MAX_SHARED_COLUMN_COUNT = 10


def find_id_joins(table: TextTable, plots: TextTable, id_option: str | None = None) -> list[IdJoin]:
    """Return the plausible joins of `table` to `plots`, the best first. Pass them to `select_id_join`.

    A plot's position in its file is never an id, nor is a number that counts within a row or block. The evidence is
    used in this order:

    1. Both tables name the columns as the plot's id or position, such as `Plot` and `PlotName`.
    2. The values match and are distinctive: text, large numbers, or a combination of columns with the same names.
    3. Small whole numbers match, and the name in `table` is the same as in `plots` or is one that ids have.

    Parameters
    ----------
    table : TextTable
        Readings or a trial's design. Several rows may belong to one plot.
    plots : TextTable
        One row for each plot.
    id_option : str, optional
        The value of `--id`: `COLUMN`, or `TABLE_COLUMN=PLOT_COLUMN`. Each side may list columns with commas.
    """
    if id_option:
        return [replace(join, is_requested=True) for join in _find_requested_joins(table, plots, id_option)]
    columns = list_key_columns(table)
    plot_columns = list_key_columns(plots)
    joins = [*_pair_columns(columns, plot_columns), *_find_composite_joins(table, plots)]
    joins.sort(key=lambda join: (len(join.columns), not join.has_same_subject, -join.plot_columns[0].rank))
    nested_joins = [join for join in joins if join.is_supported and describe_nesting(join)]
    declared_joins = [join for join in joins if join.is_declared and join not in nested_joins]
    supported_joins = [join for join in joins if join.is_supported and join not in nested_joins]
    if supported_declared := [join for join in declared_joins if join.is_supported]:
        # Where `Plot` is in both tables, it is not also joined to `PlotID`.
        has_same_name = any(join.has_same_column_names and len(join.columns) == 1 for join in supported_declared)
        return [join for join in supported_declared if join.has_same_column_names or not has_same_name]
    # A sheet may also list the plots of other trials, so that only a few of its ids match.
    strong_joins = [join for join in supported_joins if join.is_distinctive] + [
        join for join in declared_joins if join.plot_indices
    ]
    if strong_joins or declared_joins:
        return [join for join in strong_joins if join.has_same_subject and join.is_supported] or strong_joins
    # A row counter does not replace a column that is named as the plot's id but matches no plots.
    matched_columns = {join.columns[0] for join in supported_joins}
    if any(column.rank == ColumnNameRank.SPECIFIC and column not in matched_columns for column in columns):
        supported_joins = [
            join for join in supported_joins if len(join.columns[0].distinct_keys) < join.columns[0].filled_count
        ]
    return _find_weak_joins(supported_joins)


def select_id_join(joins: Sequence[IdJoin]) -> IdJoin | None:
    """Return the one of `joins` that joins the most rows, or None if there is none.

    Raises
    ------
    InputError
        If two of them join a row to different plots, or if the columns that both tables have contradict the join.
    """
    if not joins:
        return None
    best_join = max(joins, key=lambda join: len(join.plot_indices))
    check = check_shared_columns(best_join)
    for first, second in combinations(joins, 2):
        if rows := [row for row in first.find_conflicts(second) if row not in check.rejections]:
            table = first.columns[0].table
            raise InputError(
                f"{table.path}: joining {first.describe_columns()} and joining {second.describe_columns()} give "
                f"different plots on line(s) {format_list(table.line_numbers[row] for row in rows)}; "
                f"choose with {first.cli_option} or {second.cli_option}"
            )
    if check.contradictions and (not best_join.is_requested or describe_nesting(best_join)):
        table = best_join.columns[0].table
        alternative_joins = [
            join for join in _find_consistent_joins(table, best_join.plot_columns[0].table) if join.is_strong
        ]
        alternative_joins = [join for join in alternative_joins if join.find_conflicts(best_join)]
        suggestions = [
            f"; to join {join.describe_columns()} instead, give {join.cli_option}" for join in alternative_joins[:1]
        ]
        raise InputError(
            f"{table.path}: another column contradicts joining {best_join.describe_columns()}: "
            f"{check.contradictions[0]}. Check the numbering of the plots, and correct or remove the column that "
            f"is wrong{''.join(suggestions)}"
        )
    return best_join


def describe_missing_join(table: TextTable, plots: TextTable) -> str:
    """Return the part of an error message that says why no join was found, and which option makes one."""
    plot_columns = [column for column in list_key_columns(plots) if column.is_identifier]
    if not plot_columns:
        return (
            f"no column of {plots.path.name} tells its plots apart, and their order in the file is no id; "
            "add a column of ids to it"
        )
    examples = (f"{column.name!r} ({format_list(plots.get_texts(column.index), 3)})" for column in plot_columns)
    problem = f"no column clearly names the plots of {plots.path.name}, whose ids are in {format_list(examples, 4)}"
    joins = [join for join in _pair_columns(list_key_columns(table), plot_columns) if join.is_supported]
    options = [join.cli_option for join in _find_consistent_joins(table, plots) if _is_broad(join)]
    nested_joins = [join for join in joins if join.columns[0].rank and describe_nesting(join)]
    if nested_joins:
        join = max(nested_joins, key=lambda join: (join.has_same_subject, len(set(join.plot_indices.values()))))
        problem += f"; {describe_nesting(join)}"
        if join.has_same_subject and not check_shared_columns(join).contradictions:
            problem += f"; if only those plots were read, give {join.cli_option}"
    if options:
        return f"{problem}; if these columns hold the same ids, give {' or '.join(options[:4])}"
    return f"{problem}; add the same id columns to both files, or name two that match with --id COLUMN=PLOT_COLUMN"


def _find_consistent_joins(table: TextTable, plots: TextTable) -> list[IdJoin]:
    """Return the joins that an error message may suggest, because no other column is evidence against them."""
    joins = [*_pair_columns(list_key_columns(table), list_key_columns(plots)), *_find_composite_joins(table, plots)]
    return [
        join
        for join in joins
        if join.is_supported
        and (join.has_same_subject or not is_declared_column(join.columns[0]) or join.columns[0].rank)
        and not describe_nesting(join)
        and (join.is_distinctive or not check_shared_columns(join).contradictions)
    ]


def _find_requested_joins(table: TextTable, plots: TextTable, id_option: str) -> list[IdJoin]:
    """Return the join that `--id` names. Where it names a column of one table only, the other's is found."""
    columns = find_key_columns(table, id_option)
    plot_columns = find_key_columns(plots, id_option)
    if not columns and not plot_columns:
        column_names, _, plot_column_names = id_option.partition("=")
        plot_columns = require_key_columns(plots, plot_column_names or column_names)
        columns = require_key_columns(table, column_names)
    if len(columns) == len(plot_columns):
        return [IdJoin(columns, plot_columns)]
    joins = []
    if len(columns) + len(plot_columns) == 1:
        identifier_columns = [column for column in list_key_columns(plots) if column.is_identifier]
        pairs = product(columns or list_key_columns(table), plot_columns or identifier_columns)
        joins = [IdJoin([column], [plot_column]) for column, plot_column in pairs if column.is_label]
        joins = [join for join in joins if join.is_supported]
        joins = [join for join in joins if join.is_strong] or (joins if columns else _find_weak_joins(joins))
    if not joins:
        raise InputError(
            f"--id {id_option} does not name matching columns of {table.path} ({format_list(table.header)}) and "
            f"{plots.path.name} ({format_list(plots.header)}); give --id COLUMN=PLOT_COLUMN"
        )
    return joins


def _pair_columns(columns: Sequence[KeyColumn], plot_columns: Sequence[KeyColumn]) -> Iterator[IdJoin]:
    """Yield a join for each pair of a label column and a column that tells the plots apart."""
    labels = [column for column in columns if column.is_label and column.filled_count]
    identifiers = [column for column in plot_columns if column.is_identifier]
    for column, plot_column in product(labels, identifiers):
        join = IdJoin([column], [plot_column])
        is_feature_number = plot_column.rank == ColumnNameRank.FEATURE_NUMBER
        if join.has_same_subject or (not is_feature_number and (column.rank or not column.is_constant)):
            yield join


def _find_composite_joins(table: TextTable, plots: TextTable) -> list[IdJoin]:
    """Return a join for each smallest set of shared columns that tells the plots apart only together."""
    shared_pairs = [
        pair
        for pair in pair_shared_columns(table, plots)
        if 1 < len(pair.plot_columns[0].distinct_keys) < pair.plot_columns[0].filled_count
    ]
    shared_pairs.sort(key=lambda pair: not is_declared_column(pair.columns[0]))
    shared_pairs = shared_pairs[:_MAX_SHARED_COLUMN_COUNT]
    joins: list[IdJoin] = []
    for count in range(2, _MAX_KEY_COLUMN_COUNT + 1):
        for subset in combinations(shared_pairs, count):
            plot_columns = [pair.plot_columns[0] for pair in subset]
            keys = set(zip(*(column.keys for column in plot_columns), strict=True))
            if len(keys) == len(plots.rows) and not any(set(join.plot_columns) <= set(plot_columns) for join in joins):
                joins.append(IdJoin([pair.columns[0] for pair in subset], plot_columns))
    return joins


def _find_weak_joins(joins: Sequence[IdJoin]) -> list[IdJoin]:
    """Return the plausible ones of `joins`, which are each on one column of small whole numbers."""
    joins = [
        join
        for join in joins
        if join.has_same_subject or join.plot_columns[0].rank or join.plot_columns[0].is_numbering
    ]
    # Two columns with the same user-defined name are paired, unless another column is named as a plot's id.
    pairs = [join for join in joins if join.has_same_subject and not join.columns[0].rank]
    paired_columns = {column for join in pairs for column in (*join.columns, *join.plot_columns)}
    specific_joins = [join for join in joins if join.columns[0].rank == ColumnNameRank.SPECIFIC]
    joins = [join for join in joins if join in pairs or paired_columns.isdisjoint([*join.columns, *join.plot_columns])]
    same_subject_joins = [join for join in joins if join.has_same_subject]
    if specific_joins:
        return specific_joins + same_subject_joins
    # A name such as `id` decides the join, unless the plots' column only numbers the rows or a SPECIFIC one matches.
    resolved_columns = {join.columns[0] for join in same_subject_joins if not join.plot_columns[0].is_row_number}
    id_named_joins = same_subject_joins + [
        join
        for join in joins
        if join.columns[0].rank
        and not join.has_same_subject
        and (join.columns[0] not in resolved_columns or join.plot_columns[0].rank == ColumnNameRank.SPECIFIC)
    ]
    # A column in which no id repeats may only count the rows, so any other that covers the plots competes with it.
    if any(len(join.columns[0].distinct_keys) == join.columns[0].filled_count for join in id_named_joins):
        return id_named_joins + [
            join for join in joins if not join.columns[0].rank and join not in id_named_joins and _is_broad(join)
        ]
    return id_named_joins


def _is_broad(join: IdJoin) -> bool:
    """Return whether `join` reaches half of the plots that the rows could reach, unlike a column such as `leaf`."""
    return 2 * len(set(join.plot_indices.values())) >= min(len(join.keys), len(join.plot_columns[0].keys))
