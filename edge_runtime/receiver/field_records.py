"""The stored summary, footprint and plot table of each field map, from which the database and MQTT are fed.

A record is a JSON Lines file: a header, and then one line for each plot. It outlives its field map's frames.
"""

import hashlib
import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

import shapely
from pydantic import AwareDatetime, ConfigDict, ValidationError

from edge_runtime.core.errors import InputError
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.io.outputs import stage_outputs
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mqtt.field import FieldRow, FieldState, FieldSummary, count_field_parts
from edge_runtime.receiver.frames import MOSAICS_DIRECTORY

log = logging.getLogger(__name__)

_RECORD_SUFFIX = ".jsonl"
_FINISHED_SUFFIX = ".finished"
_DIGEST_LENGTH = 12  # hexadecimal digits
_DEGREE_DECIMALS = 7  # about a centimetre


class FieldPlot(FieldRow):
    """A plot's figures, and its outline as WKT in longitude and latitude if the device sent one."""

    wkt: str | None = None


class RecordHeader(StrictModel):
    """The first line of a record.

    Attributes
    ----------
    summary : FieldSummary
        Its `state` is that of a flight which has not finished.
    file : str
        The map's GeoTIFF, relative to the device's directory.
    footprint : str
        The mapped ground, as WKT in longitude and latitude.
    frames_digest : str or None
        A digest of the ids of the blended maps. None if no map can be added, as to a map of an orthomosaic.
    written_at : datetime
        It decides between two records that replace each other, as after a rollback of the model.
    plots_digest : str
        A digest of the other lines.
    """

    model_config = ConfigDict(extra="ignore")  # later releases may add keys

    summary: FieldSummary
    file: str
    footprint: str
    frames_digest: str | None
    written_at: AwareDatetime
    plots_digest: str


def get_records_directory(device_directory: Path) -> Path:
    """Return the hidden directory of the records under `device_directory`."""
    return device_directory / MOSAICS_DIRECTORY / ".fields"


def get_record_path(device_directory: Path, field_id: str) -> Path:
    """Return the path of the record of the field map `field_id`."""
    return get_records_directory(device_directory) / f"{field_id}{_RECORD_SUFFIX}"


def _compute_digest(content: bytes) -> str:
    """Return a short hexadecimal digest of `content`."""
    return hashlib.sha256(content).hexdigest()[:_DIGEST_LENGTH]


@dataclass(frozen=True)
class FieldRecord:
    """The header of one field map's record under `device_directory`, and access to its plots."""

    device_directory: Path
    header: RecordHeader

    @classmethod
    def from_id(cls, device_directory: Path, field_id: str) -> Self:
        """Read the record of `field_id`. Raise InputError if it is damaged, and FileNotFoundError if there is none."""
        path = get_record_path(device_directory, field_id)
        header_line, _, plot_lines = path.read_bytes().partition(b"\n")
        with suppress(ValidationError):
            header = RecordHeader.model_validate_json(header_line)
            if (header.summary.id, header.plots_digest) == (field_id, _compute_digest(plot_lines)):
                return cls(device_directory, header)
        raise InputError(f"{path} is damaged: its header is not valid, or does not match its plots")

    @property
    def summary(self) -> FieldSummary:
        """The field map's summary and state."""
        return self.header.summary

    @property
    def path(self) -> Path:
        """The record's file."""
        return get_record_path(self.device_directory, self.summary.id)

    @property
    def map_path(self) -> Path:
        """The field map's GeoTIFF, unless the user has moved it."""
        return self.device_directory / self.header.file

    @property
    def relative_map_path(self) -> str:
        """`map_path` relative to the receiver's output directory, with forward slashes."""
        return f"{self.device_directory.name}/{self.header.file}"

    def with_state(self, state: FieldState) -> Self:
        """Return a copy whose summary is in `state`."""
        return replace(self, header=self.header.model_copy(update={"summary": self.summary.with_state(state)}))

    def read_plots(self) -> list[FieldPlot]:
        """Return the plots. Raise InputError if the file was replaced or damaged after the header was read."""
        _, _, plot_lines = self.path.read_bytes().partition(b"\n")
        if _compute_digest(plot_lines) != self.header.plots_digest:
            raise InputError(f"{self.path} no longer has the revision {self.summary.revision}")
        return [FieldPlot.model_validate_json(line) for line in plot_lines.splitlines()]

    def is_finished(self) -> bool:
        """Return whether `mark_finished` was called for a field map of the same frames, or it has no frames."""
        marker_path = self.path.with_suffix(_FINISHED_SUFFIX)
        frames_digest = self.header.frames_digest
        return not frames_digest or (marker_path.exists() and marker_path.read_bytes() == frames_digest.encode())

    def mark_finished(self) -> None:
        """Store that the flight has no further maps. Another set of frames reopens it."""
        self.path.with_suffix(_FINISHED_SUFFIX).write_text(self.header.frames_digest or "", "utf-8")


def list_record_ids(device_directory: Path) -> list[str]:
    """Return the ids of the records under `device_directory`, intact or not."""
    return [path.stem for path in get_records_directory(device_directory).glob(f"*{_RECORD_SUFFIX}")]


def read_field_summary(device_directory: Path, field_id: str) -> FieldSummary | None:
    """Return the summary of a record without reading its plots, or None if its header is missing or damaged."""
    with suppress(FileNotFoundError, ValidationError), get_record_path(device_directory, field_id).open("rb") as file:
        return RecordHeader.model_validate_json(file.readline()).summary
    return None


def read_field_records(device_directory: Path) -> list[FieldRecord]:
    """Return the intact records under `device_directory`."""
    records = []
    for field_id in list_record_ids(device_directory):
        try:
            records.append(FieldRecord.from_id(device_directory, field_id))
        except (InputError, OSError) as error:
            log.warning("%s", error)
    return records


def build_field_plots(rows: Sequence[Mapping[str, Any]], outlines: Sequence[str | None]) -> list[FieldPlot]:
    """Return a plot for each of `rows`, whose keys are those of `FieldRow`, and its WKT in `outlines`."""
    points = shapely.point_on_surface(shapely.from_wkt(outlines, "ignore")) if outlines else []
    plots = []
    for row, outline, point in zip(rows, outlines, points, strict=True):
        location = {}
        if point:
            longitude = round(point.x, _DEGREE_DECIMALS)
            location = {"wkt": outline, "longitude": longitude, "latitude": round(point.y, _DEGREE_DECIMALS)}
        plots.append(FieldPlot.model_validate({**row, **location}))
    return plots


def write_field_record(
    device_directory: Path,
    map_file: MapFile,
    plots: Sequence[FieldPlot],
    *,
    footprint: shapely.Geometry | None = None,
    frame_ids: Sequence[str] = (),
    **summary_fields: Any,
) -> FieldRecord:
    """Write and return the record of `map_file`, which is under `device_directory`.

    `footprint` is in degrees, and is the map's rectangle by default. `frame_ids` are the blended maps, and
    `summary_fields` are values for the keys that `FieldSummary` adds to the map's summary.
    """
    plot_lines = b"".join(plot.model_dump_json().encode() + b"\n" for plot in plots)
    plots_digest = _compute_digest(plot_lines)
    default_fields = {
        "revision": plots_digest,
        "parts": count_field_parts(plots),
        "plot_count": len(plots),
        "map_count": len(frame_ids) or None,
        "ended_at": None,
    }
    header = RecordHeader(
        summary=FieldSummary.model_validate(dict(map_file.summary) | default_fields | summary_fields),
        file=map_file.path.relative_to(device_directory).as_posix(),
        footprint=shapely.to_wkt(footprint or shapely.Polygon(map_file.grid.compute_corners()), _DEGREE_DECIMALS),
        frames_digest=_compute_digest(" ".join(sorted(frame_ids)).encode()) if frame_ids else None,
        written_at=datetime.now(UTC),
        plots_digest=plots_digest,
    )
    path = get_record_path(device_directory, header.summary.id)
    with stage_outputs(path.parent) as temp_directory:
        (temp_directory / path.name).write_bytes(header.model_dump_json().encode() + b"\n" + plot_lines)
    return FieldRecord(device_directory, header)


def delete_field_record(device_directory: Path, field_id: str) -> None:
    """Delete the record of `field_id`, if there is one."""
    for suffix in (_RECORD_SUFFIX, _FINISHED_SUFFIX):
        get_record_path(device_directory, field_id).with_suffix(suffix).unlink(missing_ok=True)


def select_current_records(records: Sequence[FieldRecord]) -> list[FieldRecord]:
    """Return those of one device's `records` that are current, in their states, oldest capture first.

    While a flight is mapped again, its earlier field map stays current, and the new one is left out.
    """
    pairs = find_remapping_pairs(records)
    outdated_ids = {outdated.summary.id for outdated, _ in pairs}
    withheld_ids = {successor.summary.id for _, successor in pairs}

    def get_state(record: FieldRecord) -> FieldState:
        if record.summary.id in outdated_ids:
            return "remapping"
        if not record.is_finished():
            return "growing"
        return "partial" if record.summary.omitted_map_count else "complete"

    current_records = [record for record in records if record.summary.id not in withheld_ids]
    current_records.sort(key=lambda record: (record.summary.captured_at or record.header.written_at, record.summary.id))
    return [record.with_state(get_state(record)) for record in current_records]


def find_remapping_pairs(records: Sequence[FieldRecord]) -> list[tuple[FieldRecord, FieldRecord]]:
    """Return (outdated, successor) for each of `records` that another of them is about to replace."""
    records_by_id = {record.summary.id: record for record in records}
    return [
        (outdated, successor)
        for successor in records
        for outdated in filter(None, map(records_by_id.get, successor.summary.replaces))
        if successor.summary.id not in outdated.summary.replaces
        or outdated.header.written_at < successor.header.written_at
    ]
