"""The retained messages in which a receiver publishes each field map's summary and corrected plot table."""

from collections.abc import Sequence
from typing import Literal, Self

from pydantic import AwareDatetime, ConfigDict, Field, TypeAdapter

from edge_runtime.core.strict_model import StrictModel
from edge_runtime.mapping.summary import Summary
from edge_runtime.mqtt.control import Identifier
from edge_runtime.mqtt.topics import MAX_MESSAGE_BYTES, build_device_topic
from edge_runtime.mqtt.zones import SentZoneRow, batch_entries

# Parts are large, because a broker queues a limited number of retained messages for a new subscriber.
_MAX_PART_BYTES = MAX_MESSAGE_BYTES - 1000  # the remainder is for the topic and the part's other keys

FieldState = Literal["growing", "remapping", "partial", "complete"]


class FieldSummary(Summary):
    """A field map's summary, with the state of its flight and the revision of its plot table."""

    state: FieldState = Field(
        default="growing",
        description="growing: more maps may come; remapping: a field map by another model will replace this one; "
        "partial: finished, but with omitted maps; complete: finished",
    )
    complete: bool = Field(default=False, description="whether `state` is complete")
    revision: str = Field(description="a digest of the plot table, which each of its parts repeats")
    parts: int = Field(ge=0, description="the number of messages of the plot table")
    plot_count: int = Field(ge=0)
    map_count: int | None = Field(description="the number of maps that were blended")
    omitted_map_count: int = Field(default=0, description="the flight's maps that were not mapped again by this model")
    ended_at: AwareDatetime | None = Field(description="the time of the last capture")
    replaces: tuple[Identifier, ...] = Field(default=(), description="the ids of the field maps that this supersedes")

    def with_state(self, state: FieldState) -> Self:
        """Return a copy in `state`."""
        return self.model_copy(update={"state": state, "complete": state == "complete"})


class FieldRow(SentZoneRow):
    """One plot's figures on a field map."""

    looks: int | None = Field(default=None, description="the number of frames that show the plot about fully")
    looks_sd: float | None = Field(default=None, description="the SD of the plot's mean between those frames")
    longitude: float | None = Field(default=None, description="of a point inside the plot, in WGS 84")
    latitude: float | None = None


class FieldPart(StrictModel):
    """One message of the plot table of the field map `id`. `part` is its index, from 0, among `parts` messages."""

    model_config = ConfigDict(extra="ignore")  # later releases may add keys

    id: Identifier
    revision: str = Field(description="the part is current only if this equals the `revision` of the field's summary")
    part: int = Field(ge=0)
    parts: int = Field(ge=1)
    rows: tuple[FieldRow, ...]


def build_field_topic(device: str, field_id: str, part_index: int | None = None) -> str:
    """Return the topic of a field map's summary, or of the part `part_index` of its plot table."""
    topic = build_device_topic(device, f"field/{field_id}")
    return topic if part_index is None else f"{topic}/plots/{part_index}"


def count_field_parts(rows: Sequence[FieldRow]) -> int:
    """Return the number of payloads that `encode_field_parts` gives for `rows`."""
    return len(_batch_rows(rows))


def encode_field_parts(summary: FieldSummary, rows: Sequence[FieldRow]) -> list[bytes]:
    """Return the payloads of the plot table `rows` of the field map of `summary`."""
    batches = _batch_rows(rows)
    parts = (
        FieldPart(id=summary.id, revision=summary.revision, part=part_index, parts=len(batches), rows=tuple(batch))
        for part_index, batch in enumerate(batches)
    )
    return [part.model_dump_json().encode() for part in parts]


def _batch_rows[Row: FieldRow](rows: Sequence[Row]) -> list[list[Row]]:
    """A part has only the keys of `FieldRow`, so those that a subclass adds are not counted."""
    return batch_entries(rows, _MAX_PART_BYTES, TypeAdapter(FieldRow).dump_json)
