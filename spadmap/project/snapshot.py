"""The inputs of a project at one moment: its settings, surveys and readings."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from edge_runtime.core.errors import InputError
from edge_runtime.core.formatting import format_list
from spadmap.project.layout import Layout
from spadmap.project.readings import Reading, read_readings
from spadmap.project.settings import Settings, read_settings
from spadmap.project.survey_records import SurveyRecord, read_survey_records


@dataclass(frozen=True)
class Snapshot:
    """What the steps of an update are computed from.

    `surveys` are oldest first. `survey_errors` has the error of each survey whose record is invalid, by its id.
    """

    layout: Layout
    settings: Settings
    surveys: Sequence[SurveyRecord]
    survey_errors: dict[str, InputError]

    @classmethod
    def read(cls, layout: Layout) -> Snapshot:
        """Read the project at `layout`, or raise `InputError` if its settings are invalid."""
        return cls(layout, read_settings(layout.settings), *read_survey_records(layout))

    @cached_property
    def _parsed_readings(self) -> list[Reading] | InputError:
        try:
            return read_readings(self.layout.readings, self.settings.target, [survey.id for survey in self.surveys])
        except InputError as error:
            return error

    @property
    def readings_error(self) -> InputError | None:
        """The reason why readings.csv cannot be read, if any."""
        return self._parsed_readings if isinstance(self._parsed_readings, InputError) else None

    def list_readings(self, survey_id: str | None = None) -> list[Reading]:
        """Return the readings of one survey or of all. There are none while `readings_error` is set."""
        readings = [] if isinstance(self._parsed_readings, InputError) else self._parsed_readings
        return [reading for reading in readings if survey_id in (None, reading.survey)]

    def require_readings(self, survey_id: str | None = None) -> list[Reading]:
        """Return the readings like `list_readings`, or raise `readings_error`."""
        if self.readings_error:
            raise self.readings_error
        return self.list_readings(survey_id)

    def require_survey(self, survey_id: str | None = None) -> SurveyRecord:
        """Return the survey `survey_id`, by default the latest, or raise `InputError`."""
        if not self.surveys:
            raise InputError(f"{self.layout.directory} has no survey; add a card, a mosaic or a scan first")
        for survey in reversed(self.surveys):
            if survey_id in (None, survey.id):
                return survey
        survey_ids = format_list(survey.id for survey in self.surveys)
        raise InputError(f"there is no survey {survey_id!r}; the project has {survey_ids}").with_options("survey")

    def find_latest_field_survey(self) -> SurveyRecord | None:
        """Return the survey that gets the prescription."""
        return next((survey for survey in reversed(self.surveys) if survey.is_georeferenced_field), None)

    def find_previous_survey(self, survey: SurveyRecord) -> SurveyRecord | None:
        """Return the latest dated survey of the same field before `survey`, with which it is compared."""
        earlier_surveys = self.surveys[: self.surveys.index(survey)] if survey.field and survey.date else []
        return next((other for other in reversed(earlier_surveys) if other.field == survey.field and other.date), None)

    @property
    def has_user_plots(self) -> bool:
        """Whether the outlines are those of the user's plot file."""
        kind = self.settings.plots.kind
        return kind == "file" or (kind == "auto" and self.layout.user_plots.exists())
