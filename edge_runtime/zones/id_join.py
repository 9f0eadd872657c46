"""A join of a table's rows to plots by id, and the columns that two tables share."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from edge_runtime.io.tables.text_table import TextTable, normalise_name_without_unit
from edge_runtime.zones.id_spelling import align_keys
from edge_runtime.zones.identifiers import (
    POSITION_COLUMN_NAMES,
    ColumnNameRank,
    KeyColumn,
    format_column_names,
    list_key_columns,
)

# Whole numbers up to this, or up to the number of rows, also occur as counters and as rounded readings.
_MAX_SMALL_INTEGER = 100

Key = tuple[str, ...]


@dataclass(frozen=True, eq=False)
class IdJoin:
    """A join of a table's rows to plots, where the values of `columns` equal those of `plot_columns`."""

    columns: Sequence[KeyColumn]
    plot_columns: Sequence[KeyColumn]
    is_requested: bool = False  # by `--id`

    @cached_property
    def _aligned_keys(self) -> list[tuple[list[str], list[str]]]:
        return [
            align_keys(column, plot_column, is_same_quantity=self.is_requested or column.subject == plot_column.subject)
            for column, plot_column in zip(self.columns, self.plot_columns, strict=True)
        ]

    @cached_property
    def keys(self) -> list[Key]:
        """Each row's id, spelt as in `plot_keys`."""
        return list(zip(*(keys for keys, _ in self._aligned_keys), strict=True))

    @cached_property
    def plot_keys(self) -> list[Key]:
        """Each plot's id, spelt as in `keys`."""
        return list(zip(*(keys for _, keys in self._aligned_keys), strict=True))

    @cached_property
    def matches(self) -> list[list[int]]:
        """For each row, the indices of the plots that have its id."""
        indices_by_key = defaultdict[Key, list[int]](list)
        for index, key in enumerate(self.plot_keys):
            indices_by_key[key].append(index)
        return [indices_by_key.get(key, []) if all(key) else [] for key in self.keys]

    @cached_property
    def plot_indices(self) -> dict[int, int]:
        """By row index, the plot of each row whose id names exactly one."""
        return {row: indices[0] for row, indices in enumerate(self.matches) if len(indices) == 1}

    @property
    def cli_option(self) -> str:
        """The option that selects this join."""
        column_names = dict.fromkeys([format_column_names(self.columns), format_column_names(self.plot_columns)])
        text = "=".join(column_names)
        return f'--id "{text}"' if " " in text else f"--id {text}"

    def describe_columns(self) -> str:
        """Return the columns of both tables, for a note or an error message."""
        plot_file_name = self.plot_columns[0].table.path.name
        return (
            f"{format_column_names(self.columns)!r} to {format_column_names(self.plot_columns)!r} of {plot_file_name}"
        )

    def find_conflicts(self, other: IdJoin) -> list[int]:
        """Return the rows that `other` joins to a different plot."""
        return [row for row, index in self.plot_indices.items() if other.plot_indices.get(row, index) != index]

    @cached_property
    def is_supported(self) -> bool:
        """Whether most of the rows that have an id find it among the plots."""
        return 2 * sum(map(bool, self.matches)) > sum(map(all, self.keys))

    @property
    def has_same_subject(self) -> bool:
        """Whether the columns of both tables have the same `KeyColumn.subject`, as ``Plot`` and ``PlotID`` do."""
        return [column.subject for column in self.columns] == [column.subject for column in self.plot_columns]

    @property
    def has_same_column_names(self) -> bool:
        """Whether the columns of both tables have the same normalised names."""
        return normalise_name_without_unit(format_column_names(self.columns)) == normalise_name_without_unit(
            format_column_names(self.plot_columns)
        )

    @property
    def is_declared(self) -> bool:
        """Whether both tables name these columns as the plot's id or position."""
        has_specific_name = any(column.rank == ColumnNameRank.SPECIFIC for column in self.columns)
        return self.has_same_subject and (has_specific_name or all(map(is_declared_column, self.columns)))

    @cached_property
    def is_distinctive(self) -> bool:
        """Whether the matching values are ones that would not match by chance."""
        if len(self.columns) > 1:
            return True
        limit = max(_MAX_SMALL_INTEGER, len(self.keys), len(self.plot_columns[0].keys))
        if self.columns[0].integers is None and self.plot_columns[0].integers is None:
            keys = {self.columns[0].keys[row] for row, indices in enumerate(self.matches) if indices}
        else:
            keys = {key for (key,), indices in zip(self.keys, self.matches, strict=True) if indices}
        small_integer_count = sum(key.isdecimal() and len(key) <= len(str(limit)) and int(key) <= limit for key in keys)
        return 2 * small_integer_count < len(keys)

    @property
    def is_strong(self) -> bool:
        """False for a join that a row counter could also give."""
        return self.is_declared or self.is_distinctive


def is_declared_column(column: KeyColumn) -> bool:
    """Return whether the name of `column` says that it contains a plot's id or position."""
    return column.rank == ColumnNameRank.SPECIFIC or column.subject in (*POSITION_COLUMN_NAMES, "block", "segment")


def pair_shared_columns(table: TextTable, plots: TextTable) -> list[IdJoin]:
    """Return a join for each label column that both tables have, by the same name or else by the same subject."""
    columns = list_key_columns(table)
    plot_columns = list_key_columns(plots)
    column_names = {normalise_name_without_unit(column.name) for column in columns}
    plot_column_names = {normalise_name_without_unit(column.name) for column in plot_columns}
    pairs = []
    for plot_column in plot_columns:
        for column in columns:
            if column.subject != plot_column.subject or not (column.is_label and plot_column.is_label):
                continue
            pair = IdJoin([column], [plot_column])
            has_exact_name_match = (
                normalise_name_without_unit(column.name) in plot_column_names
                or normalise_name_without_unit(plot_column.name) in column_names
            )
            if pair.has_same_column_names or not has_exact_name_match:
                pairs.append(pair)
    return pairs
