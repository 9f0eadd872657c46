"""Presents a project's surveys to the viewer as maps."""

import json
import threading
from dataclasses import replace

import shapely
from cachetools import LRUCache, cached

from edge_runtime.field.change.series import RANK_UNIT
from edge_runtime.io.file_signature import find_file_signature
from edge_runtime.io.tables.csv_output import read_written_csv
from edge_runtime.mapping.map_file import MapFile
from edge_runtime.mapping.summary import Summary
from edge_runtime.web.source import (
    MapContent,
    MapEntry,
    MapNotFoundError,
    SourceState,
    Status,
    ZoneTable,
    compute_version,
)
from edge_runtime.zones.leaf_table import read_leaf_zones
from spadmap.app.workspace import Workspace
from spadmap.project import Survey

_ZONE_NOUNS = {"trees": "tree", "rows": "segment", "cells": "cell", "blocks": "block"}


class ProjectSource:
    """A `MapSource` whose map ids are the survey ids. It reads the surveys again after each revision."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._load_revision = cached(LRUCache(1), condition=threading.Condition())(lambda _: _SurveyMaps(workspace))

    @property
    def title(self) -> str:
        """The project's title."""
        return self._get_maps().title

    def get_state(self) -> SourceState:
        """Return the state, with the latest survey as the featured map."""
        version = self._workspace.get_version()
        latest_id = next(reversed(self._get_maps().entries), None)
        status = Status("Updating…", "caution") if self._workspace.jobs.is_busy else Status("Connected", "ok")
        return SourceState(version, latest_id, [status])

    def iter_entries(self) -> list[MapEntry]:
        """Return the surveys that have a map, newest first."""
        return list(reversed(self._get_maps().entries.values()))

    def open_map(self, map_id: str) -> MapContent:
        """Return the map of the survey `map_id`."""
        return self._get_maps().get_content(map_id)

    def read_zones(self, map_id: str) -> ZoneTable:
        """Return the plots or leaves of the survey `map_id`."""
        survey = self._get_maps().get_survey(map_id)
        if survey.zones_path:
            features = json.loads(survey.zones_path.read_bytes())["features"]
            rows = [feature["properties"] for feature in features]
            outlines = [feature["geometry"] and shapely.geometry.shape(feature["geometry"]) for feature in features]
            noun = _ZONE_NOUNS.get(self._workspace.project.get_plot_kind() or "", "plot")
            has_rank_changes = any(row.get("change_unit") == RANK_UNIT for row in rows)
            return ZoneTable(rows, outlines, noun, RANK_UNIT if has_rank_changes else "")
        if survey.kind == "leaves" and survey.table_path:
            rows = read_written_csv(survey.table_path)
            leaves = {zone.id: zone.outline for zone in read_leaf_zones(self.open_map(map_id).map_file) or ()}
            return ZoneTable(rows, [leaves.get(row["id"]) for row in rows], "leaf")
        return ZoneTable()

    def _get_maps(self) -> _SurveyMaps:
        return self._load_revision(self._workspace.project.get_revision())


class _SurveyMaps:
    """The surveys that have a map, in one revision of the project. `entries` is keyed by id, oldest first."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self.title = workspace.project.get_settings().title or workspace.directory.name
        self._surveys = {survey.id: survey for survey in workspace.project.get_surveys() if survey.summary}
        self.entries = {survey.id: self._build_entry(survey) for survey in self._surveys.values()}
        self._contents: dict[str, MapContent] = {}

    def get_survey(self, survey_id: str) -> Survey:
        """Return the survey `survey_id`, or raise MapNotFoundError."""
        if survey := self._surveys.get(survey_id):
            return survey
        raise MapNotFoundError(f"the project has no map of the survey {survey_id!r}")

    def get_content(self, survey_id: str) -> MapContent:
        """Return the map of the survey `survey_id`, or raise MapNotFoundError."""
        if survey_id not in self._contents:
            self._contents[survey_id] = self._build_content(self.get_survey(survey_id))
        return self._contents[survey_id]

    def _build_entry(self, survey: Survey) -> MapEntry:
        summary = Summary.model_validate(survey.summary)
        summary = summary.model_copy(update={"notes": tuple(map(self._workspace.reword_message, summary.notes))})
        if survey.kind == "field" and summary.captured_at:  # the page shows the time beside the title
            return MapEntry(survey.id, self.title, "", summary)
        return MapEntry(survey.id, survey.id, self.title, summary)

    def _build_content(self, survey: Survey) -> MapContent:
        if not (survey.map_path and survey.map_path.exists()):
            raise MapNotFoundError(f"the map of the survey {survey.id!r} has been deleted")
        entry = self.entries[survey.id]
        series = [self.entries[other.id] for other in self._surveys.values() if other.kind == survey.kind == "field"]
        notes = [note for note in map(self._workspace.reword_message, survey.notes) if note not in entry.summary.notes]
        paths = [survey.map_path, survey.zones_path, survey.table_path, survey.reflectance_path]
        return MapContent(
            entry,
            replace(MapFile.open(survey.map_path), summary=entry.summary),
            # With the entries, since an update replaces a map's file before it records the new summary.
            version=compute_version(entry, series, notes, *map(find_file_signature, paths)),
            ground_path=survey.reflectance_path,
            series=series,
            notes=notes,
        )
