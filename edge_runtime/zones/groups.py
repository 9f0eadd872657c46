"""Statistics of zones, grouped by a column of the plot file such as the treatment."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from edge_runtime.core.tabular import RowTable, build_columns
from edge_runtime.io.tables.text_table import normalise_column_name, normalise_label
from edge_runtime.zones.zone_rows import ZoneRow

_MIN_ON_MAP_FRACTION = 0.5  # of a plot's area, for the plot to count in its group


class GroupRow(NamedTuple):
    """The statistics of one group of plots on one map. The field names are the columns of ``.groups.csv``.

    Each plot that is mostly on the map counts once, as in a trial's analysis. `sd` and `se` are between plots.
    """

    group: str
    file: str
    plots: int
    mean: float | None
    sd: float | None
    se: float | None
    uncertainty: float | None
    sufficiency: float | None
    unit: str
    paler_plots: int  # the number of plots that are paler than the readings, whose mean is only a rank
    cover: float | None
    vigour: float | None


class GroupTable(RowTable[GroupRow]):
    """A list of `GroupRow`, which converts to a data frame."""

    def to_dict(self) -> dict[str, list[Any]]:
        """Return the columns of ``.groups.csv``, with the first called `group`."""
        return build_columns((row._asdict() for row in self), GroupRow._fields)


def get_groups_path(table_path: Path) -> Path:
    """Return the path of the group table that accompanies the zone table `table_path`."""
    return table_path.with_suffix(".groups.csv")


def summarise_zones(rows: Sequence[ZoneRow], by: str) -> GroupTable:
    """Group zones by a column of the plot file, and return the statistics of each group on each map.

    Each plot with at least half of its area on the map counts once, whatever its size.

    Parameters
    ----------
    rows : sequence of ZoneRow
        The rows of one or more maps, from `zone_table`.
    by : str
        The name of a column of the plot file, such as the treatment. Letter case is ignored.

    Returns
    -------
    GroupTable
        A `GroupRow` for each map and value of `by`, in order of first appearance. `mean`, `sd`, `se` and `uncertainty`
        are in the map's unit. `sd` and `se` are between plots, and are None for fewer than two plots with a mean.

    Raises
    ------
    InputError
        If the plots have no column `by`.

    Examples
    --------
    >>> trees = pd.read_csv("trees.csv").assign(treatment=["low", "high"] * 18)
    >>> groups = spadmap.summarise_zones(spadmap.zone_table("map.tif", trees), "treatment")
    >>> groups.to_pandas()[["group", "plots"]].values.tolist()
    [['low', 18], ['high', 18]]
    """
    column_names = list(rows[0].attributes) if rows else []
    matching_names = [name for name in column_names if normalise_column_name(name) == normalise_column_name(by)]
    if not matching_names:
        raise InputError(
            f"the plots have no column {by!r} to group by; they have {format_list(column_names) or 'only ids'}"
        )
    column_name = matching_names[0]
    groups: dict[tuple[str, str], list[ZoneRow]] = {}
    for row in rows:
        groups.setdefault((row.map, normalise_label(row.attributes[column_name])), []).append(row)
    return GroupTable(_summarise_group(members[0].attributes[column_name], members) for members in groups.values())


def _summarise_group(group: str, members: list[ZoneRow]) -> GroupRow:
    mapped_rows = [row for row in members if row.on_map >= _MIN_ON_MAP_FRACTION]
    measured_rows = [row for row in mapped_rows if row.mean is not None]
    means = [row.mean for row in measured_rows]
    sd = float(np.std(np.array(means), ddof=1)) if len(means) > 1 else None
    standard_error = None if sd is None else sd / len(means) ** 0.5
    return GroupRow(
        group=group,
        file=members[0].file,
        plots=len(means),
        mean=_compute_rounded_mean(means),
        sd=_compute_rounded_mean([sd]),
        se=_compute_rounded_mean([standard_error]),
        uncertainty=_compute_rounded_mean([row.uncertainty for row in measured_rows]),
        sufficiency=_compute_rounded_mean([row.sufficiency for row in measured_rows]),
        unit=members[0].unit,
        paler_plots=sum(row.paler_than is not None for row in measured_rows),
        cover=_compute_rounded_mean([row.cover for row in mapped_rows]),
        vigour=_compute_rounded_mean([row.vigour for row in mapped_rows]),
    )


def _compute_rounded_mean(values: list[float | None]) -> float | None:
    """Return the mean of the `values` that are not None, to six significant digits, or None if there are none."""
    valid_values = [value for value in values if value is not None]
    return float(f"{np.mean(valid_values):.6g}") if valid_values else None
