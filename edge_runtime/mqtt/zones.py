"""Encodes a zone table as MQTT messages, and decodes them."""

from collections.abc import Callable, Iterable, Sequence
from typing import Literal

import shapely
from pydantic import ConfigDict, Field, ValidationError
from pydantic_core import to_json

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity, format_diagnostics
from edge_runtime.core.errors import MessageError
from edge_runtime.core.strict_model import StrictModel, format_validation_error
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.summary import Summary
from edge_runtime.zones.leaf_table import read_leaf_zones
from edge_runtime.zones.zone_diagnostics import UNSAMPLED_BLOCK
from edge_runtime.zones.zone_rows import MAX_ID_LENGTH, ZoneRow

_MAX_PART_BYTES = 25_000  # delays a new summary by at most 2 s at 100 kbit/s
_MAX_VERTEX_COUNT = 500  # of an outline, whose WKT then takes at most half a part
_TOLERANCE_STEP_COUNT = 10
_MIN_LEAF_TOLERANCE_PIXELS = 0.25  # no pixel changes sides

PROVISIONAL = DiagnosticType("provisional", Severity.NOTE, "provisional: one uncorrected frame; use the field's table")


class PlotOutline(StrictModel):
    """A plot on or near a map, which a receiver measures on the field map. A reference strip has an empty id."""

    model_config = ConfigDict(extra="ignore")

    id: str = Field(max_length=MAX_ID_LENGTH)
    wkt: str = Field(description="in longitude and latitude")
    role: Literal["plot", "compared", "reference"] = Field(description="compared: with a named reference")
    below: float | None = Field(default=None, description="the threshold, if one was set")
    revision: str | None = Field(
        default=None, max_length=64, description="changes whenever the device's plots or their settings change"
    )


class LeafOutline(StrictModel):
    """One leaf of a scan. A map's leaves are sent in the order of their numbers, from 1."""

    model_config = ConfigDict(extra="ignore")

    wkt: str = Field(description="in the (column, row) pixels of the map in full detail")
    is_merged: bool = Field(default=False, description="whether it seems to be several leaves that touch")


class SentZoneRow(ZoneRow):
    """A zone's statistics, with the codes of the diagnostics that `note` states."""

    codes: tuple[str, ...] = Field(default=(), description="the code of each statement in `note`")

    @classmethod
    def from_row(cls, row: ZoneRow, extra_diagnostics: Sequence[Diagnostic] = ()) -> SentZoneRow:
        """Return `row` with its codes, and with `extra_diagnostics` appended to its note.

        A row in a block without readings loses the map's unit, since a program selects rows by that and reads no note.
        """
        note = "; ".join(filter(None, [row.note, *format_diagnostics(extra_diagnostics)]))
        codes = tuple(diagnostic.code for diagnostic in (*row.diagnostics, *extra_diagnostics))
        unit = "" if UNSAMPLED_BLOCK.code in codes else row.unit
        return cls.model_validate(vars(row) | {"note": note, "codes": codes, "unit": unit})

    def to_csv_row(self) -> dict[str, object]:
        """Return the values by column name. A CSV table has the notes, and no codes."""
        return {name: value for name, value in super().to_csv_row().items() if name != "codes"}


class ZonePart(StrictModel):
    """One message of the zone table of the map `id`. `part` is its index, from 0, among `parts` messages."""

    model_config = ConfigDict(extra="ignore")  # later releases may add keys

    id: str
    part: int = Field(ge=0)
    parts: int = Field(ge=1)
    provisional: bool = Field(
        default=False, description="whether the rows are of one uncorrected frame, which the field's table supersedes"
    )
    rows: tuple[SentZoneRow, ...]
    outlines: tuple[PlotOutline, ...] = ()
    leaves: tuple[LeafOutline, ...] = ()


def is_single_capture(summary: Summary) -> bool:
    """Return whether `summary` is of one positioned raw capture, and not of an orthomosaic, a flight or a scan."""
    return summary.placement is not None and (summary.frame_count or 1) == 1


def read_leaf_outlines(map_file: MapFile) -> list[LeafOutline]:
    """Return the outlines of the leaves of `map_file`, which are none unless it is a map of leaves."""
    leaves = []
    for zone in read_leaf_zones(map_file) or []:
        outline = zone.outline or shapely.MultiPolygon()
        outline = shapely.transform(outline, lambda points: points * map_file.summary.reduction)
        wkt = simplify_outline(outline, _MIN_LEAF_TOLERANCE_PIXELS).wkt
        leaves.append(LeafOutline(wkt=wkt, is_merged=bool(zone.diagnostics)))
    return leaves


def simplify_outline(
    outline: shapely.Geometry, min_tolerance: float, max_vertex_count: int = _MAX_VERTEX_COUNT
) -> shapely.Geometry:
    """Simplify `outline`, doubling the tolerance until it has few enough vertices. Fall back on its envelope."""
    candidates = (outline.simplify(min_tolerance * 2**step) for step in range(_TOLERANCE_STEP_COUNT))
    return next(
        (candidate for candidate in candidates if shapely.get_num_coordinates(candidate) <= max_vertex_count),
        outline.envelope,
    )


def batch_entries[Entry](
    entries: Iterable[Entry], max_bytes: int, encode_entry: Callable[[Entry], bytes] = to_json
) -> list[list[Entry]]:
    """Split `entries`, in order, into lists whose JSON takes at most `max_bytes`. A larger entry stands alone."""
    batches: list[list[Entry]] = []
    remaining_bytes = 0
    for entry in entries:
        entry_bytes = len(encode_entry(entry)) + 1  # with its comma
        if entry_bytes > remaining_bytes:
            batches.append([])
            remaining_bytes = max_bytes
        batches[-1].append(entry)
        remaining_bytes -= entry_bytes
    return batches


def encode_zones(
    map_id: str, rows: Sequence[ZoneRow], outlines: Sequence[PlotOutline | LeafOutline], *, provisional: bool = False
) -> list[bytes]:
    """Return the payloads of the parts of a zone table. Each has about `_MAX_PART_BYTES` of entries at most."""
    sent_rows = [SentZoneRow.from_row(row, [PROVISIONAL()] if provisional else []) for row in rows]
    batches = batch_entries([*sent_rows, *outlines], _MAX_PART_BYTES)
    return [
        ZonePart(
            id=map_id,
            part=part_index,
            parts=len(batches),
            provisional=provisional,
            rows=tuple(entry for entry in batch if isinstance(entry, SentZoneRow)),
            outlines=tuple(entry for entry in batch if isinstance(entry, PlotOutline)),
            leaves=tuple(entry for entry in batch if isinstance(entry, LeafOutline)),
        )
        .model_dump_json()
        .encode()
        for part_index, batch in enumerate(batches)
    ]


def decode_zones(payload: bytes) -> ZonePart:
    """Parse one part of a zone table. Raise MessageError if `payload` is invalid."""
    try:
        return ZonePart.model_validate_json(payload)
    except ValidationError as error:
        raise MessageError(f"the zone table is not valid: {format_validation_error(error)}") from None
