"""What was established about a survey when it was added. A directory in `surveys` is a survey if it has a record."""

import datetime
from pathlib import Path
from typing import Any, Literal

from pydantic import AwareDatetime, ConfigDict, ValidationError

from edge_runtime.core.errors import InputError
from edge_runtime.core.strict_model import StrictModel, format_validation_error
from spadmap.project.layout import RECEIVED_MAP_NAME, RECORD_NAME, REFLECTANCE_NAME, Layout
from spadmap.project.results import SurveyKind


class SurveyRecord(StrictModel):
    """The content of survey.json.

    Attributes
    ----------
    id : str
        The name of the survey's directory. It is not stored.
    sequence : int
        The order in which the surveys were added, from 1.
    kind : {"field", "leaves"}
    input_type : {"card", "mosaic", "scan", "map"}
        A "map" was made elsewhere, such as a receiver's field map, and has no reflectance.
    source : str
        The name of the input.
    captured_at : datetime or None
    date : date or None
        The day of `captured_at` at the survey's longitude.
    bounds : tuple of float, or None
        West, south, east and north in degrees. None if the survey is not georeferenced.
    field : str or None
        Equal for the surveys that are aligned to each other. None if the survey's alignment is undecided, or if it is
        not georeferenced: it then shares no outlines, and is compared with no other survey.
    shift_metres : float
        How far the alignment moved it.
    notes : tuple of str
        The findings of the alignment.
    options : dict
        The `InputOptions` with which it was calibrated.
    input_digest : str
        Of all files that were given with it, so that a repeated input is recognised before it is calibrated.
    file_digests : tuple of str
        Of each of its own files.
    """

    model_config = ConfigDict(extra="ignore")

    id: str = ""
    sequence: int
    kind: SurveyKind
    input_type: Literal["card", "mosaic", "scan", "map"]
    source: str
    captured_at: AwareDatetime | None
    date: datetime.date | None
    bounds: tuple[float, float, float, float] | None
    field: str | None = None
    shift_metres: float = 0.0
    notes: tuple[str, ...] = ()
    options: dict[str, Any]
    input_digest: str
    file_digests: tuple[str, ...]

    @property
    def has_reflectance(self) -> bool:
        """Whether a model can be applied to it, or fitted to it."""
        return self.input_type != "map"

    @property
    def is_georeferenced_field(self) -> bool:
        """Whether it can have a plan and a prescription."""
        return self.kind == "field" and self.bounds is not None

    def get_raster_path(self, layout: Layout) -> Path:
        """Return the path of its reflectance, or of the map that was added in place of it."""
        return layout.get_survey_directory(self.id) / (REFLECTANCE_NAME if self.has_reflectance else RECEIVED_MAP_NAME)

    def format_json(self) -> str:
        """Return the text of survey.json."""
        return self.model_dump_json(indent=1, exclude={"id"})


def read_survey_records(layout: Layout) -> tuple[list[SurveyRecord], dict[str, InputError]]:
    """Return the surveys, oldest first and after the undated ones, and the error of each whose record is invalid."""
    records = []
    errors = {}
    for path in layout.surveys.glob(f"*/{RECORD_NAME}"):
        try:
            record = SurveyRecord.model_validate_json(path.read_bytes())
        except FileNotFoundError:  # another process has just removed the survey
            continue
        except ValidationError as error:
            errors[path.parent.name] = InputError(
                f"{path} is invalid ({format_validation_error(error)}); delete its directory, and add the survey again"
            )
        else:
            records.append(record.model_copy(update={"id": path.parent.name}))
    records.sort(key=lambda record: (record.captured_at.timestamp() if record.captured_at else 0, record.sequence))
    return records, errors
