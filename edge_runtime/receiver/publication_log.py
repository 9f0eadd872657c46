"""What a receiver has published of one device's fields, so that it can clear those topics after a restart."""

from contextlib import suppress
from pathlib import Path

from pydantic import Field, ValidationError

from edge_runtime.core.strict_model import StrictModel
from edge_runtime.io.outputs import stage_outputs
from edge_runtime.mqtt.control import Identifier
from edge_runtime.receiver.field_records import get_records_directory

MAX_RETAINED_FIELD_COUNT = 100  # of each device; older fields are cleared from the broker, and stay in the database


class Publication(StrictModel):
    """The number of parts that the broker may hold of one table, and its revision. That is None while they change."""

    part_count: int
    revision: str | None = None


class _Content(StrictModel):
    named_receiver: str | None = None
    published: dict[Identifier, Publication] = Field(default_factory=dict)
    cleared: dict[Identifier, Publication] = Field(default_factory=dict)


class PublicationLog:
    """A JSON file under `device_directory`. A damaged one counts as empty.

    Attributes
    ----------
    named_receiver : str or None
        The receiver that the device last named. Its will does not state that.
    published, cleared : dict of str to Publication
        The fields that the broker should hold, and the latest that were cleared, by id. A broker that restarts from
        an old snapshot has those again.
    """

    def __init__(self, device_directory: Path) -> None:
        self._path = get_records_directory(device_directory) / "published.json"
        content = _Content()
        with suppress(FileNotFoundError, ValidationError):
            content = _Content.model_validate_json(self._path.read_bytes())
        self.named_receiver = content.named_receiver
        self.published = dict(content.published)
        self.cleared = dict(content.cleared)

    def get_part_count(self, field_id: str) -> int:
        """Return the number of parts of the field's table that the broker may hold."""
        publication = self.published.get(field_id) or self.cleared.get(field_id)
        return publication.part_count if publication else 0

    def set_named_receiver(self, name: str | None) -> None:
        """Store the receiver that the device's status names."""
        if name != self.named_receiver:
            self.named_receiver = name
            self._write_file()

    def record_publication(self, field_id: str, part_count: int, revision: str | None) -> None:
        """Store that the broker may hold `part_count` parts of the field's table."""
        self.published[field_id] = Publication(part_count=part_count, revision=revision)
        self.cleared.pop(field_id, None)
        self._write_file()

    def record_clearing(self, field_id: str, part_count: int) -> None:
        """Store that the field's summary and its `part_count` parts were cleared."""
        self.published.pop(field_id, None)
        self.cleared[field_id] = Publication(part_count=part_count)
        self.cleared = dict(list(self.cleared.items())[-MAX_RETAINED_FIELD_COUNT:])
        self._write_file()

    def _write_file(self) -> None:
        content = _Content(named_receiver=self.named_receiver, published=self.published, cleared=self.cleared)
        with stage_outputs(self._path.parent) as temp_directory:
            (temp_directory / self._path.name).write_text(content.model_dump_json(), "utf-8")
