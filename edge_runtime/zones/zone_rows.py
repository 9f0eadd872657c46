"""One row of a zone table, as it is written and sent. See docs/zones.md."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from pydantic import AwareDatetime, ConfigDict, Field, PlainValidator
from pydantic.json_schema import SkipJsonSchema

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.mapping.summary import Verdict

MAX_ID_LENGTH = 200

# JSON has no tuples, so this ignores a key of the same name in a received row.
_LocalDiagnostics = Annotated[
    tuple[Diagnostic, ...], PlainValidator(lambda value: value if isinstance(value, tuple) else ())
]


class ZoneRow(StrictModel):
    """The statistics of one zone (a plot, tree, row segment or leaf) on one map.

    Fractions range from 0 to 1. A value that cannot be determined is None, and `note` gives the reason.

    Attributes
    ----------
    id : str
        The zone's id.
    map, file : str
        The map's id and file name.
    captured_at : datetime or None
        The map's capture time.
    pixels : int
        The number of plant pixels with an estimate.
    cover : float or None
        The plant fraction of the zone's pixels that have data.
    on_map : float
        The fraction of the zone that has data.
    mean, sd, p05, p25, median, p75, p95 : float or None
        Statistics of the plant pixels' estimates in `unit`, weighted by cover on an averaged map. None if over half of
        the plant pixels are unlike the training data or are thin canopy.
    uncertainty : float or None
        The mean half-width of the pixels' 90 % intervals, in `unit`. It also applies to `mean`, since a model's bias
        does not average out.
    outside_domain : float or None
        The fraction of plant pixels that are flagged.
    threshold, below : float or None
        The threshold in `unit` (33 by default for SPAD), and the fraction of plant pixels below it.
    below_low, below_high : float or None
        The bounds of `below`. The lower counts no pixel that is unlike the training data, and the upper counts every
        flagged pixel.
    reference, sufficiency : float or None
        The reference mean in `unit`, and the sufficiency index, ``mean / reference``.
    target, unit, verdict : str
        Copied from the map's summary.
    note : str
        The text of `diagnostics`.
    position_error : float or None
        The map's total position error in metres, or the largest error of any uncertain region that the zone overlaps.
        None unless it was measured.
    paler : float or None
        The part of `outside_domain` that is paler than the model's readings.
    paler_than : float or None
        Set if `mean` is only a rank. The zone's value is then known only to be below this limit.
    vigour : float or None
        The NDVI of the zone's plants, without the ground between them.
    attributes : dict of str to str
        The plot file's other columns.
    diagnostics : tuple of Diagnostic
        The zone's notes as data. Empty in a received row.

    Examples
    --------
    >>> row = spadmap.zone_table("map.tif", "trees.csv")[0]
    >>> row.unit, row.threshold
    ('SPAD', 33.0)
    """

    model_config = ConfigDict(extra="ignore")  # later releases may add keys

    id: str = Field(max_length=MAX_ID_LENGTH)
    map: str
    file: str
    captured_at: AwareDatetime | None
    pixels: int = 0
    cover: float | None = None
    on_map: float = 0
    mean: float | None = None
    sd: float | None = None
    p05: float | None = None
    p25: float | None = None
    median: float | None = None
    p75: float | None = None
    p95: float | None = None
    uncertainty: float | None = None
    outside_domain: float | None = None
    threshold: float | None = None
    below: float | None = None
    below_low: float | None = None
    below_high: float | None = None
    reference: float | None = None
    sufficiency: float | None = None
    target: str
    unit: str
    verdict: Verdict
    note: str = ""
    position_error: float | None = None
    paler: float | None = Field(default=None, description="the share of its plants that is paler than the readings")
    paler_than: float | None = Field(default=None, description="set where `mean` is only a rank under this value")
    vigour: float | None = Field(default=None, description="the NDVI of its plants")
    # The plot file's own columns. They stay with the user, and are never sent.
    attributes: SkipJsonSchema[dict[str, str]] = Field(default_factory=dict, exclude=True)
    # What `note` states, as data. Only the text is written and sent, so a received row has none.
    diagnostics: SkipJsonSchema[_LocalDiagnostics] = Field(default=(), exclude=True)

    def has_diagnostic(self, diagnostic_type: DiagnosticType) -> bool:
        """Return whether one of `diagnostics` has the code of `diagnostic_type`."""
        return any(diagnostic.code == diagnostic_type.code for diagnostic in self.diagnostics)

    def to_csv_row(self) -> dict[str, object]:
        """Return the values by column name. An attribute named like a standard column gets the prefix ``plot_``."""
        standard_columns = self.model_dump(mode="json")
        return standard_columns | {
            f"plot_{column_name}" if column_name.lower() in standard_columns else column_name: text
            for column_name, text in self.attributes.items()
        }


def write_zone_csv(path: Path, rows: Sequence[ZoneRow]) -> None:
    """Write `rows` to the CSV file `path`. Without rows, it has only the standard header."""
    standard_names = [name for name, field in ZoneRow.model_fields.items() if not field.exclude]
    header = list(rows[0].to_csv_row()) if rows else standard_names
    write_csv(path, header, (row.to_csv_row().values() for row in rows))


def get_zone_table_path(map_path: Path, *, is_leaf_table: bool) -> Path:
    """Return the path of the zone table or the leaf table that accompanies the map `map_path`."""
    return map_path.with_suffix(".leaves.csv" if is_leaf_table else ".zones.csv")
