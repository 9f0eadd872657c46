"""Finds the columns of a table that can identify a plot. The values decide, and the names only rank the columns."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import pairwise

from edge_runtime.io.tables.text_table import TextTable, normalise_label, normalise_name_without_unit
from edge_runtime.io.vector.reader import LOCATION_COLUMN_NAMES
from edge_runtime.model.traits import is_spad

PLOT_NOUNS = ("plot", "tree", "parcel", "zone", "plant", "vine")
_SUFFIXES = ("id", "ids", "no", "nr", "num", "number", "name", "code", "label")
POSITION_COLUMN_NAMES = ("range", "row", "column", "col", "pass")
_GENERIC_NAMES = ("id", "name", "label")
_FEATURE_NUMBER_NAMES = ("fid", "objectid", "ogcfid")
_SPECIFIC_NAME_PATTERN = re.compile(rf"(?:id)?({'|'.join(PLOT_NOUNS)})(?:{'|'.join(_SUFFIXES)}|#)?")
_NUMBERED_NAME_PATTERN = re.compile(rf"({'|'.join(POSITION_COLUMN_NAMES)}|block|rep)(?:{'|'.join(_SUFFIXES)}|#)?")
_SUBJECT_ALIASES = {"col": "column", "replicate": "rep", "replication": "rep"}
_COORDINATE_NAMES = frozenset(map(normalise_name_without_unit, LOCATION_COLUMN_NAMES))
_DECIMAL_FRACTION = re.compile(r"[+-]?\d*[.,]\d+(?:e[+-]?\d+)?")
_INTEGER = re.compile(r"\d{1,18}")

# These mark a table's header row. They do not choose a column.
HEADER_COLUMN_NAMES = (*_GENERIC_NAMES, "fid", *(noun + suffix for noun in PLOT_NOUNS for suffix in ("", *_SUFFIXES)))

# The fraction of filled cells that must be distinct. A name such as `plot` allows two outlines for each id, and any
# other name allows a few typing errors. Both are design choices, not fitted values.
_MIN_DISTINCT_FRACTION_WITH_ID_NAME = 0.5
_MIN_DISTINCT_FRACTION = 0.9
_MAX_NAME_LENGTH = 24  # a longer text under an unknown name is a comment, a timestamp or a UUID


class ColumnNameRank(IntEnum):
    """How strongly a column's name says that it identifies plots."""

    UNKNOWN = 0
    FEATURE_NUMBER = 1  # written by a GIS, such as `fid`
    GENERIC = 2  # such as `id`, which may also number the rows
    SPECIFIC = 3  # such as `PlotID` or `tree`


def normalise_id(text: str) -> str:
    """Return the form in which ids are compared. A spreadsheet drops the zeros of 007, so they do not count."""
    return re.sub(r"^0+(?=\d+$)", "", normalise_label(text))


def rank_column_name(column_name: str) -> ColumnNameRank:
    """Return the rank of `column_name`, in any letter case and spacing."""
    name = normalise_name_without_unit(column_name)
    if _SPECIFIC_NAME_PATTERN.fullmatch(name):
        return ColumnNameRank.SPECIFIC
    if name in _GENERIC_NAMES:
        return ColumnNameRank.GENERIC
    return ColumnNameRank.FEATURE_NUMBER if name in _FEATURE_NUMBER_NAMES else ColumnNameRank.UNKNOWN


def is_id_column_name(column_name: str) -> bool:
    """Return whether `column_name` is one that ids usually have."""
    return rank_column_name(column_name) > ColumnNameRank.UNKNOWN


@dataclass(frozen=True, eq=False)
class KeyColumn:
    """One column of `table`, examined as a possible identifier."""

    table: TextTable
    index: int

    @property
    def name(self) -> str:
        """The column's name, as in the header."""
        return self.table.header[self.index]

    @cached_property
    def rank(self) -> ColumnNameRank:
        """The rank of the column's name."""
        return rank_column_name(self.name)

    @cached_property
    def subject(self) -> str:
        """The name without a suffix such as `id`, so that `Plot` and `PlotName` have the same subject."""
        name = normalise_name_without_unit(self.name)
        match = _SPECIFIC_NAME_PATTERN.fullmatch(name) or _NUMBERED_NAME_PATTERN.fullmatch(name)
        subject = match[1] if match else name
        return _SUBJECT_ALIASES.get(subject, subject)

    @cached_property
    def keys(self) -> list[str]:
        """Each row's normalised id, which is empty for an empty cell."""
        texts = self.table.get_texts(self.index)
        normalised = {text: normalise_id(text) for text in set(texts)}
        return [normalised[text] for text in texts]

    @cached_property
    def distinct_keys(self) -> set[str]:
        """The set of non-empty `keys`."""
        return set(self.keys) - {""}

    @cached_property
    def filled_count(self) -> int:
        """The number of non-empty cells."""
        return sum(map(bool, self.keys))

    @cached_property
    def integers(self) -> list[int] | None:
        """The distinct ids in ascending order, or None unless all are whole numbers."""
        return sorted(map(int, self.distinct_keys)) if all(map(_INTEGER.fullmatch, self.distinct_keys)) else None

    @cached_property
    def is_label(self) -> bool:
        """False for coordinates and measurements."""
        if self.rank:
            return True
        if not self.name or normalise_name_without_unit(self.name) in _COORDINATE_NAMES or is_spad(self.name):
            return False
        return not any(_DECIMAL_FRACTION.fullmatch(normalise_label(text)) for text in self.table.get_texts(self.index))

    @property
    def is_constant(self) -> bool:
        """Whether the column has several non-empty cells, all with the same key."""
        return len(self.distinct_keys) == 1 and self.filled_count > 1

    @property
    def is_identifier(self) -> bool:
        """Whether the values tell the rows apart."""
        if not self.is_label or not self.filled_count or self.is_constant:
            return False
        min_fraction = _MIN_DISTINCT_FRACTION_WITH_ID_NAME if self.rank else _MIN_DISTINCT_FRACTION
        return len(self.distinct_keys) >= min_fraction * self.filled_count

    @property
    def is_numbering(self) -> bool:
        """Whether the ids are whole numbers of which most follow another, unlike counts or heights."""
        steps = [second - first for first, second in pairwise(self.integers or ())]
        return bool(steps) and 2 * steps.count(1) >= len(steps)

    @property
    def is_row_number(self) -> bool:
        """Whether the ids only repeat each row's position in the file, from 0 or from 1."""
        return any(all(key == str(number) for number, key in enumerate(self.keys, start)) for start in (0, 1))


def list_key_columns(table: TextTable) -> list[KeyColumn]:
    """Return every column in the order of the names, so that the order in the file decides nothing."""
    columns = [KeyColumn(table, index) for index in range(len(table.header))]
    return sorted(columns, key=lambda column: (normalise_name_without_unit(column.name), column.name))


def find_key_columns(table: TextTable, column_names: str) -> list[KeyColumn]:
    """Return the column called `column_names`, or the columns that it lists with commas. Empty if one is missing."""
    for names in ([column_names], column_names.split(",")):
        indices = [index for name in names if (index := table.find_column(name)) is not None]
        if len(indices) == len(names):
            return [KeyColumn(table, index) for index in indices]
    return []


def require_key_columns(table: TextTable, column_names: str) -> list[KeyColumn]:
    """Return the result of `find_key_columns`, but raise `InputError` for a missing column."""
    return find_key_columns(table, column_names) or [
        KeyColumn(table, table.require_column(name)) for name in column_names.split(",")
    ]


def format_column_names(columns: Sequence[KeyColumn]) -> str:
    """Return the names as `--id` takes them."""
    return ",".join(column.name for column in columns)


def find_id_candidates(table: TextTable) -> list[KeyColumn]:
    """Return the columns that can name the rows of a plot file, the best first.

    Columns with a usual name come first, by their number of distinct ids and then by `ColumnNameRank`. Without one that
    names half of the rows, a column of short unique names or a numbering serves, whatever its name.
    """
    columns = list_key_columns(table)
    ranked_columns = [column for column in columns if column.rank and column.is_identifier]
    ranked_columns.sort(key=lambda column: (-len(column.distinct_keys), -column.rank))
    if ranked_columns and 2 * ranked_columns[0].filled_count >= len(table.rows):
        return ranked_columns
    unranked_columns = [column for column in columns if not column.rank and _can_name_rows(column)]
    return [
        *sorted(unranked_columns, key=lambda column: (column.is_row_number, column.integers is None)),
        *ranked_columns,
    ]


def _can_name_rows(column: KeyColumn) -> bool:
    row_count = len(column.table.rows)
    if row_count < 2 or not column.is_label or len(column.distinct_keys) < row_count:
        return False
    if column.integers is not None:
        return column.is_numbering
    return max(map(len, column.distinct_keys)) <= _MAX_NAME_LENGTH
