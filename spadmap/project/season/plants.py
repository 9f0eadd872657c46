"""Finds the plant of each reading of one survey: by its leaf number, by its plot's id, or by its position."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import shapely

from edge_runtime.core.geodesy import WGS84, apply_affine, compute_metric_transform
from edge_runtime.core.scene import Scene
from edge_runtime.io.tables.text_table import normalise_label
from edge_runtime.io.vector.reader import Location, project_locations
from edge_runtime.zones.plots import Plots
from spadmap.project.season.readings import DEFAULT_RADIUS_METRES, PlantReading, SeasonSurvey
from trainer.samples.joining import MAX_FAR_FRACTION, find_far_rows
from trainer.samples.position_join import MAX_SNAP_METRES, GroundPoints, join_by_position

# A position in one of these, or in a larger outline than the widest crown, stands for the plants around it.
_EXTENDED_KINDS = ("hedge", "segment", "cell", "block")
_MAX_PLANT_AREA = 320.0  # m²


class Plant(NamedTuple):
    """What one sample is measured on. Equal keys mean the same plant, on any date.

    `plot_id` is empty for a leaf number, and for the circle around a position.
    """

    key: str
    region: Location | int
    plot_id: str = ""


@dataclass
class PlantMatches:
    """Each reading's plant, or the reason why it has none, by the reading's id."""

    plants: dict[str, Plant] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def find_plants(readings: Sequence[PlantReading], survey: SeasonSurvey, scene: Scene, gps_error: float) -> PlantMatches:
    """Find the plant of each of `readings`.

    Parameters
    ----------
    readings : sequence of PlantReading
        Those of `survey`.
    survey : SeasonSurvey
    scene : Scene
        The survey's reflectance.
    gps_error : float
        The 90th percentile of the error of the readings' positions, in metres.

    Returns
    -------
    PlantMatches
    """
    matches = PlantMatches()
    if scene.metadata.close_range:
        for reading in readings:
            if leaf := reading.leaf or (reading.plot.isdecimal() and int(reading.plot)):
                matches.plants[reading.id] = Plant(f"{survey.id} leaf {leaf}", leaf)
            else:
                matches.reasons[reading.id] = f"{survey.id} is a scan of leaves, so it needs a leaf number"
        return matches
    if not scene.grid.compute_corners():
        matches.reasons = {reading.id: f"{survey.id} has no longitude and latitude" for reading in readings}
        return matches
    plots = survey.plots and Plots.from_options(survey.plots, log_notes=False)
    if plots:
        _PlotJoin(plots, scene, gps_error).match_readings(readings, matches)
    for reading in readings:
        if reading.id in matches.plants or reading.id in matches.reasons:
            continue
        if circle := _build_circle(reading):
            key = f"{reading.longitude:.7f} {reading.latitude:.7f}"
            matches.plants[reading.id] = Plant(key, circle)
        elif reading.plot:
            matches.reasons[reading.id] = f"{survey.id} has no plot called {reading.plot!r}"
        else:
            matches.reasons[reading.id] = f"{survey.id} is a field, so it needs a plot or a position"
    return matches


def get_gps_error(survey: SeasonSurvey, scene: Scene, gps_error: float) -> float:
    """Return `gps_error`, widened by the shift of a survey whose position accuracy does not include it.

    Of two mosaics that state no accuracy and disagree, either may be the one that is off.
    """
    return gps_error if scene.metadata.position_accuracy else round(math.hypot(gps_error, survey.shift_metres), 1)


def _build_circle(reading: PlantReading) -> Location | None:
    if reading.longitude is None or reading.latitude is None:
        return None
    return Location(shapely.Point(reading.longitude, reading.latitude), WGS84, reading.radius or DEFAULT_RADIUS_METRES)


class _PlotJoin:
    """Joins readings to the plots of one survey, in its UTM metres."""

    def __init__(self, plots: Plots, scene: Scene, gps_error: float) -> None:
        self._plots = plots
        self._scene = scene
        self._gps_error = gps_error
        pixel_outlines = np.array(project_locations(plots.locations, scene.grid), object)
        self._outlines = apply_affine(pixel_outlines, compute_metric_transform(scene.grid))

    def match_readings(self, readings: Sequence[PlantReading], matches: PlantMatches) -> None:
        """Add to `matches` the readings that name a plot, and those whose position is at a single plant's outline."""
        self._match_by_id(readings, matches)
        self._match_by_position(
            [reading for reading in readings if reading.id not in matches.plants and reading.id not in matches.reasons],
            matches,
        )

    def _match_by_id(self, readings: Sequence[PlantReading], matches: PlantMatches) -> None:
        indices_by_id = defaultdict(list)
        for index, plot_id in enumerate(self._plots.ids):
            if self._plots.locations[index]:
                indices_by_id[normalise_label(plot_id)].append(index)
        plot_indices = {
            row: indices[0]
            for row, reading in enumerate(readings)
            if len(indices := indices_by_id.get(normalise_label(reading.plot), [])) == 1
        }
        points = self._locate_readings(readings)
        distances = {
            row: float(shapely.distance(points.points[row], self._outlines[index]))
            for row, index in plot_indices.items()
            if points.points[row] is not None
        }
        far_rows = find_far_rows(distances, points)
        if len(far_rows) > max(MAX_FAR_FRACTION * len(distances), 1):
            matches.notes.append(
                f"{len(far_rows)} readings are far from the plots that they name, so their ids are taken for another "
                "numbering, and positions were used"
            )
            plot_indices = {row: index for row, index in plot_indices.items() if distances.get(row, 0) == 0}
            far_rows = []
        for row, index in plot_indices.items():
            reading = readings[row]
            if row in far_rows:
                matches.reasons[reading.id] = f"its position is {distances[row]:.0f} m from the plot {reading.plot!r}"
            else:
                matches.plants[reading.id] = self._get_plant(index)

    def _match_by_position(self, readings: Sequence[PlantReading], matches: PlantMatches) -> None:
        table = self._plots.table
        is_single_plant = shapely.area(self._outlines) <= _MAX_PLANT_AREA
        if (column := table.find_column("kind")) is not None:
            is_single_plant &= ~np.isin(table.get_texts(column), _EXTENDED_KINDS)
        outlines = np.where(is_single_plant, self._outlines, np.array(None))
        points = self._locate_readings(readings).points
        near_rows = np.unique(shapely.STRtree(outlines).query(points, "dwithin", MAX_SNAP_METRES)[0])
        near_readings = [readings[row] for row in near_rows]
        if not near_readings:
            return
        join = join_by_position(self._locate_readings(near_readings), outlines, self._plots.ids)
        matches.plants |= {near_readings[row].id: self._get_plant(index) for row, index in join.plot_indices.items()}
        matches.reasons |= {near_readings[row].id: reason for row, reason in join.reasons.items()}
        matches.notes += join.notes

    def _locate_readings(self, readings: Sequence[PlantReading]) -> GroundPoints:
        circles = project_locations(list(map(_build_circle, readings)), self._scene.grid)
        return GroundPoints.from_outlines(circles, self._scene, self._gps_error)

    def _get_plant(self, plot_index: int) -> Plant:
        location = self._plots.locations[plot_index]
        assert location is not None
        plot_id = self._plots.ids[plot_index]
        return Plant(f"plot {plot_id}", location, plot_id)
