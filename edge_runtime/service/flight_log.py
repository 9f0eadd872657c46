"""Records each mapped input with its flight, its files and its model, so that it can be mapped again.

The tables are in the outbox's database. An input is stale while its model differs from its flight's, so the work that
remains after a restart needs no queue of its own.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from edge_runtime.core.bands import Band
from edge_runtime.core.errors import InputError
from edge_runtime.core.scene import Scene
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.flight.splitting import MAX_PAUSE_SECONDS, TrackPoint, is_same_flight
from edge_runtime.io.database import Database
from edge_runtime.model.applicability import InputConditions
from edge_runtime.model.scope import Bounds
from edge_runtime.mqtt.control import MAX_REPLACED_COUNT
from edge_runtime.sensors.radiometry.panel import parse_reflectances
from edge_runtime.service.directory_watcher import Job
from edge_runtime.service.model_selection import Grade
from edge_runtime.service.state_store import FileSignature, JobKey

MAX_FLIGHT_COUNT = 200
MAX_SOURCE_COUNT = 20_000  # about 15 MB
_MAX_PANEL_COUNT = 2 * MAX_FLIGHT_COUNT
_OPEN_FLIGHT_COUNT = 3  # the latest flights, which a capture may continue: a stray fix starts one of its own
_PANEL_FLIGHT = 0  # the flight number of panel captures
_PANEL_DECIMALS = 4  # as in `SceneMetadata.panel`
_SCHEMA = """
CREATE TABLE IF NOT EXISTS flights (
    number INTEGER PRIMARY KEY AUTOINCREMENT, setup TEXT NOT NULL, model TEXT NOT NULL, grade INTEGER NOT NULL);
CREATE TABLE IF NOT EXISTS sources (
    key TEXT PRIMARY KEY, flight INTEGER NOT NULL, model TEXT, map_ids TEXT NOT NULL DEFAULT '',
    details TEXT NOT NULL, files TEXT NOT NULL);
CREATE INDEX IF NOT EXISTS sources_by_flight ON sources (flight, model);
"""


class FlightSetup(StrictModel):
    """The bands and the conditions of a flight's first input. A mosaic or a scan is a flight of its own."""

    bands: tuple[Band, ...]
    conditions: InputConditions
    is_raw: bool

    @classmethod
    def from_scene(cls, scene: Scene, *, is_raw: bool) -> FlightSetup:
        """Return the setup of a flight with the input `scene`."""
        bands = tuple(scene.bands[index] for index in scene.valid_band_indices)
        return cls(bands=bands, conditions=InputConditions.from_scene(scene), is_raw=is_raw)

    def apply_panel_option(self, panel_reflectance: str | None) -> InputConditions:
        """Return the conditions under the profile's `panel_reflectance`, which may have been corrected since."""
        if self.is_raw and self.conditions.panel and panel_reflectance:
            with suppress(InputError):  # it is another camera's
                reflectances = parse_reflectances(panel_reflectance, self.bands)
                panel = tuple(round(reflectances[band], _PANEL_DECIMALS) for band in self.bands)
                return self.conditions._replace(panel=panel)
        return self.conditions


class Flight(NamedTuple):
    """A flight, with the key of the model for all its inputs and that model's grade on it."""

    number: int
    setup: FlightSetup
    model_key: str
    grade: Grade


class SourceDetails(StrictModel):
    """An input's name, time and extent (a point for a raw capture), and what its map must not lose."""

    name: str
    captured_at: datetime | None
    bounds: Bounds | None = None
    is_raw: bool = True
    is_calibrated: bool = False
    is_georeferenced: bool = False

    @classmethod
    def from_scene(cls, job: Job, scene: Scene) -> SourceDetails:
        """Return the details of `job`, which was opened as `scene`."""
        position = scene.metadata.position
        return cls(
            name=job.name,
            captured_at=job.capture.time if job.capture else scene.metadata.captured_at,
            bounds=(*position, *position) if position else InputConditions.from_scene(scene).bounds,
            is_raw=job.capture is not None,
            is_calibrated=scene.metadata.radiometry == "reflectance",
            is_georeferenced=scene.grid.compute_corners() is not None,
        )


class Source(NamedTuple):
    """A recorded input."""

    key: JobKey
    flight_number: int
    details: SourceDetails
    file_signatures: dict[Path, FileSignature]


class FlightLog:
    """The latest flights and their inputs. A write joins the database's open transaction, if there is one."""

    def __init__(self, database: Database) -> None:
        self._database = database
        with database.begin_transaction() as connection:
            connection.executescript(_SCHEMA)

    def list_flights(self, max_count: int = MAX_FLIGHT_COUNT) -> list[Flight]:
        """Return the latest flights, newest first."""
        return self._select_flights("ORDER BY number DESC LIMIT ?", max_count)

    def find_flight(self, key: JobKey, details: SourceDetails, bands: Sequence[Band]) -> Flight | None:
        """Return the flight that the input `key` belongs to or continues, or None if it starts one."""
        if recorded := self._select_flights("WHERE number = (SELECT flight FROM sources WHERE key = ?)", key):
            return recorded[0]
        for flight in self.list_flights(_OPEN_FLIGHT_COUNT) if details.is_raw else ():
            is_same_camera = flight.setup.is_raw and flight.setup.bands == tuple(bands)
            if is_same_camera and _continues_flight(self.list_details(flight.number), details):
                return flight
        return None

    def add_flight(self, setup: FlightSetup, model_key: str, grade: Grade) -> int:
        """Add a flight, forget the oldest ones beyond the limits, and return the new flight's number."""
        with self._database.begin_transaction(durable=False) as connection:
            row = (setup.model_dump_json(), model_key, grade)
            number = connection.execute("INSERT INTO flights VALUES (NULL, ?, ?, ?)", row).lastrowid or 0
            excess_query = "SELECT flight FROM sources ORDER BY flight DESC LIMIT 1 OFFSET ?"
            excess_number = self._database.fetch_scalar(excess_query, MAX_SOURCE_COUNT) or 0
            last_forgotten = max(number - MAX_FLIGHT_COUNT, excess_number)
            connection.execute("DELETE FROM flights WHERE number <= ?", [last_forgotten])
            connection.execute("DELETE FROM sources WHERE flight > ? AND flight <= ?", [_PANEL_FLIGHT, last_forgotten])
        return number

    def set_flight_model(self, flight_number: int, model_key: str, grade: Grade) -> None:
        """Select a model for the flight. Its inputs with another model become stale."""
        self._execute("UPDATE flights SET model = ?, grade = ? WHERE number = ?", model_key, grade, flight_number)

    def set_flight_setup(self, flight_number: int, setup: FlightSetup, grade: Grade) -> None:
        """Replace the flight's setup, and its model's grade."""
        statement = "UPDATE flights SET setup = ?, grade = ? WHERE number = ?"
        self._execute(statement, setup.model_dump_json(), grade, flight_number)

    def put_source(self, job: Job, flight_number: int, details: SourceDetails) -> None:
        """Record `job` as an input of the flight. If it is recorded, its model and its maps are kept."""
        self._execute(
            "INSERT INTO sources (key, flight, details, files) VALUES (?, ?, ?, ?) "
            "ON CONFLICT (key) DO UPDATE SET details = excluded.details, files = excluded.files",
            job.key,
            flight_number,
            details.model_dump_json(),
            _encode_files(job),
        )

    def put_panel(self, job: Job) -> None:
        """Record the panel capture of `job`."""
        assert job.capture is not None
        self.put_source(job, _PANEL_FLIGHT, SourceDetails(name=job.name, captured_at=job.capture.time))
        oldest_query = "SELECT rowid FROM sources WHERE flight = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?"
        self._execute(f"DELETE FROM sources WHERE rowid IN ({oldest_query})", _PANEL_FLIGHT, _MAX_PANEL_COUNT)

    def update_files(self, job: Job) -> None:
        """Store the current paths of a recorded input, which change if its card is copied again."""
        self._execute("UPDATE sources SET files = ? WHERE key = ?", _encode_files(job), job.key)

    def update_details(self, key: JobKey, details: SourceDetails) -> None:
        """Replace the details of a recorded input."""
        self._execute("UPDATE sources SET details = ? WHERE key = ?", details.model_dump_json(), key)

    def add_map_id(self, key: JobKey, map_id: str) -> None:
        """Record `map_id` as the newest map of the input `key`."""
        map_ids = list(dict.fromkeys([map_id, *self.get_map_ids(key)]))[: MAX_REPLACED_COUNT + 1]
        self._execute("UPDATE sources SET map_ids = ? WHERE key = ?", " ".join(map_ids), key)

    def get_map_ids(self, key: JobKey) -> list[str]:
        """Return the ids of the maps that were made of the input `key`, newest first."""
        return str(self._database.fetch_scalar("SELECT map_ids FROM sources WHERE key = ?", key) or "").split()

    def set_source_model(self, key: JobKey, model_key: str) -> None:
        """Record that the input `key` has a map of the model `model_key` in the outbox."""
        self._execute("UPDATE sources SET model = ? WHERE key = ?", model_key, key)

    def list_details(self, flight_number: int) -> list[SourceDetails]:
        """Return the details of the flight's inputs, in the order of their arrival."""
        rows = self._database.fetch_all("SELECT details FROM sources WHERE flight = ? ORDER BY rowid", flight_number)
        return [SourceDetails.model_validate_json(details) for (details,) in rows]

    def count_sources_by_model(self, flight_number: int) -> dict[str, int]:
        """Return how many of the flight's inputs have a map of each model."""
        query = "SELECT model, count(*) FROM sources WHERE flight = ? AND model IS NOT NULL GROUP BY model"
        return dict(self._database.fetch_all(query, flight_number))

    def list_stale_sources(self, flight: Flight) -> list[Source]:
        """Return the inputs whose maps are not of the flight's model, in the order of their arrival."""
        return self._select_sources("WHERE flight = ? AND model != ? ORDER BY rowid", flight.number, flight.model_key)

    def list_panels(self) -> list[Source]:
        """Return the recorded panel captures."""
        return self._select_sources("WHERE flight = ?", _PANEL_FLIGHT)

    def find_latest_details(self) -> SourceDetails | None:
        """Return the details of the mapped input that arrived last."""
        sources = self._select_sources("WHERE model IS NOT NULL ORDER BY rowid DESC LIMIT 1")
        return sources[0].details if sources else None

    def _select_flights(self, clauses: str, *values: object) -> list[Flight]:
        rows = self._database.fetch_all(f"SELECT number, setup, model, grade FROM flights {clauses}", *values)
        return [
            Flight(number, FlightSetup.model_validate_json(setup), model_key, Grade(grade))
            for number, setup, model_key, grade in rows
        ]

    def _select_sources(self, clauses: str, *values: object) -> list[Source]:
        rows = self._database.fetch_all(f"SELECT key, flight, details, files FROM sources {clauses}", *values)
        return [
            Source(
                key=key,
                flight_number=flight_number,
                details=SourceDetails.model_validate_json(details),
                file_signatures={Path(path): FileSignature(*fields) for path, fields in json.loads(files).items()},
            )
            for key, flight_number, details, files in rows
        ]

    def _execute(self, statement: str, *values: object) -> None:
        with self._database.begin_transaction(durable=False) as connection:
            connection.execute(statement, values)


def get_track(details: Sequence[SourceDetails]) -> list[Bounds]:
    """Return the extent of each of `details` that has one."""
    return [source.bounds for source in details if source.bounds]


def _continues_flight(flight: Sequence[SourceDetails], capture: SourceDetails) -> bool:
    """Apply `is_same_flight`. Where a position is unknown, only the pause since the last capture counts."""
    track = [TrackPoint(other.captured_at, *other.bounds[:2]) for other in flight if other.bounds]
    if track and capture.bounds:
        return is_same_flight(track, TrackPoint(capture.captured_at, *capture.bounds[:2]))
    last_time = flight[-1].captured_at if flight else None
    if not (last_time and capture.captured_at):
        return False
    return abs(capture.captured_at.timestamp() - last_time.timestamp()) <= MAX_PAUSE_SECONDS


def _encode_files(job: Job) -> str:
    """Use `json`, which unlike pydantic escapes the surrogates of a file name that is not UTF-8."""
    return json.dumps({str(path): signature for path, signature in job.file_signatures.items()})
