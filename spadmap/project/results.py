"""The values that a `Project` returns."""

import datetime
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from spadmap.project.readings import Reading

_SAME_POSITION_DEGREES = 2e-6  # about 0.2 m, which allows for a spreadsheet's rounding

type InputKind = Literal["survey", "readings", "plots", "boundary", "model"]
type SurveyKind = Literal["field", "leaves"]
type State = Literal["current", "pending", "failed"]
type DownloadKind = Literal["report", "table", "geopackage", "map", "plan", "model", "prescription"]


@dataclass(frozen=True)
class Progress:
    """The step that is running, and the `fraction` of the whole call that is done, from 0 to 1."""

    step: str
    survey_id: str | None
    fraction: float


type ProgressCallback = Callable[[Progress], None]


@dataclass(frozen=True)
class AddedInput:
    """One input as it was recognised. `is_new` is false if the project had it already."""

    kind: InputKind
    source: str
    description: str
    survey_ids: tuple[str, ...] = ()
    is_new: bool = True


@dataclass(frozen=True)
class StepState:
    """The state of one step. If it failed, `error` is the message, and `option_names` are the options that may help."""

    step: str
    survey_id: str | None
    state: State
    error: str | None = None
    option_names: tuple[str, ...] = ()


@dataclass(frozen=True)
class UpdateResult:
    """The steps that an update computed, and all steps that are in the state "failed" after it."""

    computed: tuple[StepState, ...]
    failed: tuple[StepState, ...]


@dataclass(frozen=True)
class Status:
    """The state of every step, the notes on the whole project, and one sentence on what to do next."""

    is_current: bool
    steps: tuple[StepState, ...]
    notes: tuple[str, ...]
    next_action: str


@dataclass(frozen=True)
class Survey:
    """One flight, mosaic or scan, with its results.

    A path is None unless its file exists. While `state` is "pending", the files are those of the previous update.

    Attributes
    ----------
    id : str
        The name of its directory: the date, or a scan's name.
    kind : {"field", "leaves"}
        Whether it shows a canopy, or single leaves on a stage.
    date : date or None
        The day of its capture.
    source : str
        The name of the input.
    state : {"current", "pending", "failed"}
        The worst state of its steps.
    errors : tuple of StepState
        Its failed steps.
    notes : tuple of str
        The findings of its steps.
    reflectance_path : Path or None
        None for a received field map.
    map_path, ground_image_path : Path or None
        The map, and the colour image of the ground.
    zones_path, table_path : Path or None
        Each plot's statistics and change, as GeoJSON and as CSV.
    change_path : Path or None
        The change since the previous survey, a GeoTIFF.
    summary : mapping or None
        The map's `Summary` as JSON.
    position_error : float
        How far its plan's points may be from their true positions, in metres. It is 0 if the map states nothing.
    """

    id: str
    kind: SurveyKind
    date: datetime.date | None
    source: str
    state: State
    errors: tuple[StepState, ...]
    notes: tuple[str, ...]
    reflectance_path: Path | None
    map_path: Path | None
    ground_image_path: Path | None
    zones_path: Path | None
    table_path: Path | None
    change_path: Path | None
    summary: Mapping[str, Any] | None
    position_error: float = 0.0


@dataclass(frozen=True)
class PlanPoint:
    """A location at which to take a reading, in degrees, with the ids of the readings that were taken there.

    `directions` says how to find it by counting rows, and is empty where there are none.
    """

    id: int
    longitude: float
    latitude: float
    radius: float
    plot: str = ""
    block: str = ""
    directions: str = ""
    reading_ids: tuple[str, ...] = ()

    def list_reading_ids(self, readings: Iterable[Reading], plot_ids: Mapping[str, str]) -> tuple[str, ...]:
        """Return the ids of the `readings` of its plot or at its position. `plot_ids` has each joined plot."""

        def is_here(reading: Reading) -> bool:
            if self.plot and self.plot in (reading.plot, plot_ids.get(reading.id)):
                return True
            if reading.longitude is None or reading.latitude is None:
                return False
            distance = math.dist((reading.longitude, reading.latitude), (self.longitude, self.latitude))
            return distance < _SAME_POSITION_DEGREES

        return tuple(reading.id for reading in filter(is_here, readings))

    @property
    def is_done(self) -> bool:
        """Whether it has a reading."""
        return bool(self.reading_ids)


@dataclass(frozen=True)
class Accuracy:
    """How well the model fits the readings so far.

    Attributes
    ----------
    reading_count, min_reading_count : int
        The number of usable readings, and the number that a model needs.
    is_adapted : bool
        Whether the maps come from a model that was fitted to the readings.
    unit : str
        Of `rmse`.
    rmse : float or None
        The error on held-out readings.
    history : tuple of (int, float)
        The RMSE by the number of readings.
    has_plateaued : bool
        Whether more readings have stopped lowering the error.
    unused : mapping of str to str
        By the id of each reading that was not used, the reason.
    notes : tuple of str
        The findings of the fit.
    """

    reading_count: int
    min_reading_count: int
    is_adapted: bool = False
    unit: str = ""
    rmse: float | None = None
    history: tuple[tuple[int, float], ...] = ()
    has_plateaued: bool = False
    unused: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Download:
    """A current result file. `name` is its path relative to the project, with forward slashes."""

    name: str
    path: Path
    kind: DownloadKind
    survey_id: str | None = None
