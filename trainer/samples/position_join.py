"""Joins GPS readings to the plots that they certainly belong to, and reports a shift that they share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import shapely

from edge_runtime.core.geodesy import apply_affine, compute_metric_transform
from edge_runtime.core.scene import Scene
from edge_runtime.mapping.position_errors import (
    ASSUMED_POSITION_ERROR,
    PositionErrors,
    build_position_errors,
    format_distance,
)
from edge_runtime.mapping.uncertain_regions import project_outlines
from trainer.samples.position_model import MIN_PROBABILITY, PositionModel, SharedShift

DEFAULT_GPS_ERROR_METRES = 3.0  # as `plan` assumes for a phone
MAX_SNAP_METRES = 2.5  # the largest distance from a point to the plant that it is moved onto
_COMPASS_POINTS = ("north", "north-east", "east", "south-east", "south", "south-west", "west", "north-west")


@dataclass(frozen=True)
class GroundPoints:
    """Readings on the ground.

    Attributes
    ----------
    points : ndarray of shapely points
        East and north in metres. None for a reading with no position.
    gps_error, map_error : float
        The 90th percentile of the readings' error and of the image's, in metres.
    local_errors : ndarray
        The image's further error at each reading, in metres.
    """

    points: np.ndarray
    gps_error: float
    map_error: float
    local_errors: np.ndarray

    @classmethod
    def from_outlines(cls, outlines: Sequence[shapely.Geometry], scene: Scene, gps_error: float) -> GroundPoints:
        """Return the centroids of `outlines`, which are in the pixels of `scene`."""
        pixels = shapely.centroid(np.array(outlines, object))
        errors = get_position_errors(scene)
        local_errors = np.sqrt(np.maximum(errors.compute_errors(pixels) ** 2 - errors.base_error**2, 0))
        points = apply_affine(pixels, compute_metric_transform(scene.grid))
        return cls(points, gps_error, errors.base_error, local_errors)

    @property
    def total_error(self) -> float:
        """The 90th percentile of the combined error of the readings and the image, in metres."""
        return math.hypot(self.gps_error, self.map_error)

    @property
    def located_row_indices(self) -> list[int]:
        """The indices of the readings that have a position."""
        return np.flatnonzero(shapely.is_geometry(self.points)).tolist()

    def fit_model(self, outlines: np.ndarray) -> PositionModel:
        """Return the model of the readings in `located_row_indices`, for plot `outlines` in metres."""
        coordinates = shapely.get_coordinates(self.points)
        return PositionModel(
            coordinates,
            outlines,
            gps_error=self.gps_error,
            map_error=self.map_error,
            local_errors=self.local_errors[self.located_row_indices],
        )


@dataclass
class RowMatches:
    """The result of a join, by row index: a plot or a reason, and the distance in metres if joined by position."""

    plot_indices: dict[int, int] = field(default_factory=dict)
    reasons: dict[int, str] = field(default_factory=dict)
    distances: dict[int, float] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


def get_position_errors(scene: Scene) -> PositionErrors:
    """Return the measured position errors of `scene`, or the assumed one of a raw capture."""
    accuracy = scene.metadata.position_accuracy
    if accuracy is None:
        return PositionErrors(ASSUMED_POSITION_ERROR if scene.metadata.placement else 0.0, is_measured=False)
    return build_position_errors(accuracy, project_outlines(accuracy.regions, scene.grid) if accuracy.regions else ())


def join_by_position(readings: GroundPoints, outlines: np.ndarray, plot_ids: Sequence[str]) -> RowMatches:
    """Join each reading to the plot whose probability is at least `MIN_PROBABILITY`.

    Parameters
    ----------
    readings : GroundPoints
        The positions of the readings.
    outlines : ndarray of shapely polygons or None
        The plots, in metres.
    plot_ids : sequence of str
        Their ids, for the reasons.
    """
    matches = RowMatches(reasons=dict.fromkeys(range(len(readings.points)), "its location is empty"))
    model = readings.fit_model(outlines)
    shift = model.find_shift()
    tree = shapely.STRtree(outlines)
    for row, probabilities in zip(readings.located_row_indices, model.compute_probabilities(), strict=True):
        point = readings.points[row]
        ranking = sorted(probabilities, key=probabilities.__getitem__, reverse=True)
        if ranking and probabilities[ranking[0]] >= MIN_PROBABILITY:
            matches.plot_indices[row] = ranking[0]
            matches.distances[row] = float(shapely.distance(point, outlines[ranking[0]]))
            del matches.reasons[row]
        elif not ranking or not tree.query(point, "dwithin", MAX_SNAP_METRES).size:
            matches.reasons[row] = f"no plot lies within {MAX_SNAP_METRES:g} m"
        else:
            best_id, *other_ids = (repr(plot_ids[index]) for index in ranking[:2])
            alternatives = (
                f"either of two plots, {best_id} or {other_ids[0]}" if other_ids else f"plot {best_id} or to none"
            )
            error = format_distance(math.hypot(readings.total_error, readings.local_errors[row]))
            is_ambiguous = shift is not None and shift.alternative is not None
            cause = describe_shift(shift) if shift and is_ambiguous else f"its position may be {error} off"
            matches.reasons[row] = f"it could belong to {alternatives}, as {cause}"
    matches.notes.append(f"the readings were joined by position, with --gps-error {readings.gps_error:g}")
    if shift:
        outcome = "it was removed" if shift.alternative is None else "readings whose plot depends on it were left out"
        matches.notes.append(f"{describe_shift(shift)}; {outcome}")
    return matches


def describe_shift(shift: SharedShift) -> str:
    """Return the shift's length and direction, and those of the alternative if there is one."""
    if shift.alternative is None:
        return f"the readings share a shift of {_format_offset(shift.offset)}"
    offsets = sorted([shift.offset, shift.alternative], key=lambda offset: math.hypot(*offset))
    return (
        f"the readings share a shift of either {' or '.join(map(_format_offset, offsets))} "
        "(record each plant's id, or correct the coordinates, or state a smaller --gps-error)"
    )


def _format_offset(offset: np.ndarray) -> str:
    east, north = offset
    sector = round(math.atan2(east, north) / math.tau * len(_COMPASS_POINTS)) % len(_COMPASS_POINTS)
    return f"{math.hypot(east, north):.1f} m {_COMPASS_POINTS[sector]}"
