"""The conversion of every tabular result to columns and data frames."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from typing import Any

from edge_runtime.core.display import format_repr, render_card
from edge_runtime.core.optional import import_optional


def build_columns(rows: Iterable[Mapping[str, object]], names: Iterable[str] = ()) -> dict[str, list[Any]]:
    """Return `rows` as columns, `names` first. A row without one of the columns has None in it."""
    rows = list(rows)
    all_names = dict.fromkeys([*names, *(name for row in rows for name in row)])
    return {name: [row.get(name) for row in rows] for name in all_names}


class Tabular(ABC):
    """A result that is a table. A subclass defines `to_dict`."""

    @abstractmethod
    def to_dict(self) -> dict[str, list[Any]]:
        """Return the values of each column, with None where a value is unknown."""

    def to_pandas(self) -> Any:
        """Return the table as a ``pandas.DataFrame``, with NaN where a number is unknown.

        Examples
        --------
        >>> spadmap.zone_table("map.tif", "trees.csv").to_pandas()[["id", "mean"]].shape
        (36, 2)
        """
        return import_optional("pandas").DataFrame(self.to_dict()).pipe(_cast_empty_columns)

    def to_polars(self) -> Any:
        """Return the table as a ``polars.DataFrame``, with null where a value is unknown.

        Examples
        --------
        >>> spadmap.zone_table("map.tif", "trees.csv").to_polars().height
        36
        """
        return import_optional("polars").DataFrame(self.to_dict(), strict=False)


def _cast_empty_columns(frame: Any) -> Any:
    """Give the columns without any value the float type, as `pandas.read_csv` does, so that arithmetic works."""
    return frame.astype(dict.fromkeys(frame.columns[frame.isna().all()], float))


class RowTable[Row](list[Row], Tabular):
    """A list of rows that converts to a data frame. A subclass defines `to_dict`."""

    def __repr__(self) -> str:
        return format_repr(self, f"{len(self):,} rows")

    def _repr_html_(self) -> str:
        return render_card(type(self).__name__, columns=self.to_dict())
