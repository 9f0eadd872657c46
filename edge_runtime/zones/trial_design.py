"""Joins a trial's design to the plots of a grid, by each plot's stated position or by its number."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.io.tables.layout import read_text_table
from edge_runtime.io.tables.text_table import TextTable, normalise_name_without_unit
from edge_runtime.zones.id_join import IdJoin
from edge_runtime.zones.id_search import find_id_joins, select_id_join
from edge_runtime.zones.id_spelling import convert_letters
from edge_runtime.zones.identifiers import (
    HEADER_COLUMN_NAMES,
    POSITION_COLUMN_NAMES,
    ColumnNameRank,
    KeyColumn,
    find_id_candidates,
    format_column_names,
    list_key_columns,
    require_key_columns,
)
from edge_runtime.zones.options import GridOptions

_GRID_COLUMN_NAMES = ("plot", "row", "column")
# In a smaller trial, a treatment's code may equal the column numbers by chance.
_MIN_SERPENTINE_EVIDENCE_COUNT = 12
_DESIGN_TABLE_LAYOUT = DiagnosticType("design-table-layout", Severity.NOTE, "{note}")
_DESIGN_JOINED_BY_POSITION = DiagnosticType(
    "design-joined-by-position",
    Severity.NOTE,
    "the design was joined on {row_title!r} as the row and {column_title!r} as the column",
)
_DESIGN_JOINED_BY_NUMBER = DiagnosticType(
    "design-joined-by-number", Severity.NOTE, "the design was joined on {title!r} as the plot number"
)
_DESIGN_INCOMPLETE = DiagnosticType(
    "design-incomplete", Severity.NOTE, "the design leaves out the plots at {positions}"
)


Position = tuple[int, int]  # row and column, from 1


def join_design(
    options: GridOptions, positions: Mapping[int, Position]
) -> tuple[dict[int, dict[str, object]], list[Diagnostic]]:
    """Return the design's own columns for each plot of the grid.

    Parameters
    ----------
    options : GridOptions
        `design` is the table. `id` may name its column of plot numbers, or its two columns of positions.
    positions : mapping
        The row and column of each plot number of the grid.

    Returns
    -------
    design : dict
        By plot number. The design's column of ids, if it has one, is given as `plot` and replaces the number.
    diagnostics : list of Diagnostic
        What the design was joined on, and the plots that it leaves out.
    """
    assert options.design is not None
    header_names = {
        *POSITION_COLUMN_NAMES,
        *HEADER_COLUMN_NAMES,
        *map(normalise_name_without_unit, (options.id or "").split(",")),
    } - {""}
    table = read_text_table(
        options.design,
        lambda row: not header_names.isdisjoint(map(normalise_name_without_unit, row)),
        options.encoding,
    )
    diagnostics = [_DESIGN_TABLE_LAYOUT(note=note) for note in table.notes]
    requested_columns = require_key_columns(table, options.id) if options.id else []
    if len(requested_columns) > 2:
        raise InputError(f"--id {options.id} names {len(requested_columns)} columns; expected NUMBER or ROW,COLUMN")
    id_column = requested_columns[0] if len(requested_columns) == 1 else _find_id_column(table)
    if requested_columns:
        axes = requested_columns if len(requested_columns) == 2 else []
    else:
        axes = _find_axes(table, id_column, positions)
    if axes:
        key_columns = axes
        numbers = _locate_by_position(axes, positions)
        diagnostics.append(_DESIGN_JOINED_BY_POSITION(row_title=axes[0].name, column_title=axes[1].name))
    else:
        id_column = requested_columns[0] if requested_columns else _find_number_column(table, positions)
        key_columns = [id_column]
        join = IdJoin(key_columns, list_key_columns(_tabulate_numbers(positions)), is_requested=True)
        grid_numbers = list(positions)
        numbers = [grid_numbers[indices[0]] if indices else None for indices in join.matches]
        diagnostics.append(_DESIGN_JOINED_BY_NUMBER(title=id_column.name))
    valid_numbers = _check_numbers(table, numbers, key_columns)
    if not axes and not requested_columns:
        _check_stated_positions(table, id_column, [positions[number] for number in valid_numbers], positions)
    output_names = _select_output_names(table, id_column, axes)
    design: dict[int, dict[str, object]] = {
        number: {column_name: row[index] for index, column_name in output_names.items()}
        for number, row in zip(valid_numbers, table.rows, strict=True)
    }
    missing_positions = {
        number: "r{}c{}".format(*positions[number]) for number in sorted(positions) if number not in design
    }
    if missing_positions:
        diagnostics.append(_DESIGN_INCOMPLETE(positions=format_list(missing_positions.values())))
    # Where the design names the plots, a number of the grid could equal one of its ids.
    for number, name in missing_positions.items():
        design[number] = {column_name: name if column_name == "plot" else "" for column_name in output_names.values()}
    return design, diagnostics


def _find_id_column(table: TextTable) -> KeyColumn | None:
    """Return the column that names the plots. In a design, `name` and `label` are usually a variety's."""
    candidates = find_id_candidates(table)
    return next(
        (column for column in candidates if column.rank == ColumnNameRank.SPECIFIC or column.subject == "id"), None
    )


def _find_axes(table: TextTable, id_column: KeyColumn | None, positions: Mapping[int, Position]) -> list[KeyColumn]:
    """Return the columns that contain the grid's row and column, or an empty list."""
    by_subject = {column.subject: column for column in reversed(list_key_columns(table))}
    subjects = [subject for subject in ("row", "range", "pass", "column") if subject in by_subject]
    if len(subjects) < 2:
        return []
    axes = [by_subject[subjects[0]], by_subject[subjects[-1]]]
    # Breeders' ranges cross their rows or passes, and either may be the grid's row.
    is_oriented = subjects[-1] == "column"
    candidates = [axes] if is_oriented else [axes[::-1], axes]
    orders = [order for order in candidates if None not in _locate_by_position(order, positions)]
    if len(orders) == 1:
        return orders[0]
    if not orders:
        # Positions that count from the edge of a larger field can still check the plot numbers.
        has_numbers = id_column and id_column.integers and set(id_column.integers) <= positions.keys()
        return [] if has_numbers else axes
    if id_column and id_column.integers and len(id_column.integers) == len(table.rows):
        # Plots are numbered along the grid's rows, so the row changes less often than the column.
        rows = sorted(range(len(table.rows)), key=lambda index: int(id_column.keys[index]))
        changes = [
            sum(order[0].keys[previous_row] != order[0].keys[next_row] for previous_row, next_row in pairwise(rows))
            for order in orders
        ]
        if changes[0] != changes[1]:
            return orders[changes.index(min(changes))]
    if subjects[-1] == "pass":
        return axes
    raise InputError(
        f"{table.path}: either of {axes[1].name!r} and {axes[0].name!r} could be the grid's row; name the row and "
        f"then the column with --id {format_column_names(orders[0])} or --id {format_column_names(orders[1])}"
    )


def _locate_by_position(axes: Sequence[KeyColumn], positions: Mapping[int, Position]) -> list[int | None]:
    numbers = {(str(row), str(column)): number for number, (row, column) in positions.items()}
    sizes = [max(values) for values in zip(*positions.values(), strict=True)]
    return [numbers.get(key) for key in zip(*map(_normalise_axis_keys, axes, sizes, strict=True), strict=True)]


def _normalise_axis_keys(column: KeyColumn, size: int) -> list[str]:
    """Return each row's position from 1. Exactly `size` consecutive values may start anywhere, as after a border."""
    spellings = convert_letters(column)
    if len(spellings) == size and all(map(str.isdecimal, spellings.values())):
        values = sorted(map(int, spellings.values()))
        if values[-1] - values[0] + 1 == size:
            spellings = {key: str(int(value) - values[0] + 1) for key, value in spellings.items()}
    return [spellings.get(key, "") for key in column.keys]


def _tabulate_numbers(positions: Mapping[int, Position]) -> TextTable:
    return TextTable(Path("the grid"), ["plot"], [[str(number)] for number in positions], list(positions))


def _find_number_column(table: TextTable, positions: Mapping[int, Position]) -> KeyColumn:
    grid = _tabulate_numbers(positions)
    joins = [join for join in find_id_joins(table, grid) if join.columns[0].is_identifier or join.is_declared]
    if join := select_id_join(joins):
        return join.columns[0]
    raise InputError(
        f"{table.path}: expected the columns row and column, or plot numbers from 1 to {len(positions)} in a column "
        f"such as plot; it has {format_list(table.header)}. Name others with --id NUMBER or --id ROW,COLUMN"
    )


def _check_numbers(table: TextTable, numbers: Sequence[int | None], key_columns: Sequence[KeyColumn]) -> list[int]:
    """Return `numbers`, having checked that each row has a plot of its own."""
    lines_by_number: dict[int, int] = {}
    for number, line, row in zip(numbers, table.line_numbers, table.rows, strict=True):
        if number is None or number in lines_by_number:
            problem = "is not in the grid" if number is None else "was listed before"
            values = format_list(f"{column.name} = {row[column.index]!r}" for column in key_columns)
            raise InputError(
                f"{table.path}, line {line}: this plot {problem} ({values}); check the table and the order in "
                "--grid, or name other columns with --id NUMBER or --id ROW,COLUMN"
            )
        lines_by_number[number] = line
    return list(lines_by_number)


def _check_stated_positions(
    table: TextTable,
    id_column: KeyColumn | None,
    assigned_positions: Sequence[Position],
    positions: Mapping[int, Position],
) -> None:
    """Raise InputError if a column contradicts the positions that the plot numbers were assigned."""
    assert id_column is not None
    column_count = max(column for _, column in positions.values())
    grid_columns = [str(column) for _, column in assigned_positions]
    mirrored_columns = [str(column if row % 2 else column_count + 1 - column) for row, column in assigned_positions]
    has_mirror = grid_columns != mirrored_columns and column_count > 2
    for column in list_key_columns(table):
        if column.subject in POSITION_COLUMN_NAMES and column.integers and not column.is_constant:
            is_contradiction = not any(_is_aligned_with_axis(column, assigned_positions, axis) for axis in (0, 1))
        else:
            is_evidence = has_mirror and len(assigned_positions) >= _MIN_SERPENTINE_EVIDENCE_COUNT
            is_contradiction = is_evidence and column.keys == mirrored_columns
        if is_contradiction:
            raise InputError(
                f"{table.path}: the positions in {column.name!r} contradict the grid's numbering of "
                f"{id_column.name!r}; check --serpentine and the order in --grid, name the positions with "
                f"--id ROW,COLUMN, or use the numbers alone with --id {id_column.name}"
            )


def _is_aligned_with_axis(column: KeyColumn, assigned_positions: Sequence[Position], axis: int) -> bool:
    """Return whether the plots that share a value of `column` are all in one row (`axis` 0) or column (1)."""
    pairs = {(key, position[axis]) for key, position in zip(column.keys, assigned_positions, strict=True) if key}
    return len(pairs) == len(column.distinct_keys)


def _select_output_names(table: TextTable, id_column: KeyColumn | None, axes: Sequence[KeyColumn]) -> dict[int, str]:
    """Return the output name of each column that is kept, by column index."""
    axis_indices = {axis.index for axis in axes}
    output_names = {}
    for index, column_name in enumerate(table.header):
        if id_column and index == id_column.index:
            output_names[index] = "plot"
        elif column_name and index not in axis_indices:
            output_names[index] = (
                f"design_{column_name}"
                if normalise_name_without_unit(column_name) in _GRID_COLUMN_NAMES
                else column_name
            )
    return output_names
