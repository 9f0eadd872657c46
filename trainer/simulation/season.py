"""A simulated orchard on two dates, with known truth. The second has a GPS bias, paler trees and a removed one."""

from dataclasses import dataclass, replace
from datetime import date, timedelta
from pathlib import Path

import numpy as np
from affine import Affine
from rasterio.warp import transform as transform_points

from edge_runtime.core.geodesy import WGS84
from edge_runtime.core.scene import ArrayScene
from edge_runtime.io.tables.csv_output import write_csv
from edge_runtime.sensors.reflectance_file import write_reflectance
from trainer.simulation.flight import simulate_flight
from trainer.simulation.orchard import LaterDate, Orchard, simulate_orchard

PALING_SPAD = 14.0
_DAYS_BETWEEN_SURVEYS = 14
_FLIGHT_LINE_COUNT = 3
_CAPTURES_PER_LINE = 4
_READING_RADIUS_METRES = 0.7


@dataclass(frozen=True)
class SimulatedSurvey:
    """One date of a simulated orchard.

    Attributes
    ----------
    scene : ArrayScene
        The orthomosaic, whose georeference includes the date's GPS bias.
    true_spad, meter_readings : ndarray of shape (tree,)
        Each tree's SPAD, without and with the meter's noise. NaN for a removed tree.
    positions : ndarray of shape (tree, 2)
        Each tree's true longitude and latitude.
    first_capture_number : int
        The number of the card's first capture.
    """

    scene: ArrayScene
    true_spad: np.ndarray
    meter_readings: np.ndarray
    positions: np.ndarray
    first_capture_number: int

    @property
    def day(self) -> date:
        """The date of the flight."""
        assert self.scene.metadata.captured_at is not None
        return self.scene.metadata.captured_at.date()

    def write_mosaic(self, path: Path) -> Path:
        """Write the reflectance as a GeoTIFF, and return `path`."""
        write_reflectance(self.scene, path)
        return path

    def write_card(self, output_directory: Path) -> Path:
        """Write the raw captures of a flight with a light sensor and no panel, and return `output_directory`."""
        output_directory.mkdir(parents=True, exist_ok=True)
        list(
            simulate_flight(
                self.scene, output_directory, _FLIGHT_LINE_COUNT, _CAPTURES_PER_LINE, self.first_capture_number
            )
        )
        return output_directory

    def select_trees(self, count: int) -> list[int]:
        """Return the indices of `count` trees that span the range of SPAD evenly, in the order of the rows."""
        ranking = np.argsort(self.true_spad)[: np.isfinite(self.true_spad).sum()]
        return sorted(ranking[np.linspace(0, len(ranking) - 1, count).round().astype(int)].tolist())

    def write_readings(self, path: Path, count: int) -> Path:
        """Write the meter readings of `select_trees(count)` as CSV, with true positions, and return `path`."""
        rows = [
            [self.day, *self.positions[tree].round(8), _READING_RADIUS_METRES, self.meter_readings[tree].round(1)]
            for tree in self.select_trees(count)
        ]
        write_csv(path, ["date", "longitude", "latitude", "radius", "spad"], rows)
        return path


@dataclass(frozen=True)
class SimulatedSeason:
    """Two surveys of one simulated orchard.

    Attributes
    ----------
    surveys : tuple of SimulatedSurvey
        The earlier and the later one.
    paled_indices : list of int
        The trees that lost `PALING_SPAD`. No other tree's SPAD changed.
    removed_index : int
        The tree that is absent on the later date.
    gps_bias : tuple of float
        The error of the later survey's georeference, in metres east and north.
    """

    surveys: tuple[SimulatedSurvey, SimulatedSurvey]
    paled_indices: list[int]
    removed_index: int
    gps_bias: tuple[float, float]

    @property
    def positions(self) -> np.ndarray:
        """Each tree's true longitude and latitude, of shape (tree, 2)."""
        return self.surveys[0].positions


def simulate_season(
    row_count: int = 8, column_count: int = 12, gps_bias: tuple[float, float] = (3.1, -1.2), seed: int = 0
) -> SimulatedSeason:
    """Simulate an orchard on two dates.

    Parameters
    ----------
    row_count, column_count : int
        The number of trees along each axis, at least 6 and 8. They are 3.36 m apart.
    gps_bias : tuple of float
        The error of the later survey's georeference, in metres east and north.
    seed : int
        Selects the orchard.

    Returns
    -------
    SimulatedSeason
    """
    tree_indices = np.arange(row_count * column_count).reshape(row_count, column_count)
    paled_indices = tree_indices[1:3, 1:4].ravel().tolist()
    removed_index = int(tree_indices[-3, 2])
    spad_changes = np.zeros(tree_indices.size)
    spad_changes[paled_indices] = -PALING_SPAD
    spad_changes[removed_index] = np.nan
    earlier = simulate_orchard(row_count, column_count, seed=seed)
    later = simulate_orchard(row_count, column_count, seed=seed, later_date=LaterDate(spad_changes))

    grid = earlier.scene.grid
    metadata = earlier.scene.metadata
    assert grid.transform is not None
    assert metadata.captured_at is not None
    later_scene = later.scene.copy_with(
        grid=replace(grid, transform=Affine.translation(*gps_bias) @ grid.transform),
        metadata=replace(metadata, captured_at=metadata.captured_at + timedelta(days=_DAYS_BETWEEN_SURVEYS)),
    )
    surveys = (
        _build_survey(earlier, earlier.scene, 1),
        _build_survey(later, later_scene, 1 + _FLIGHT_LINE_COUNT * _CAPTURES_PER_LINE),
    )
    return SimulatedSeason(surveys, paled_indices, removed_index, gps_bias)


def _build_survey(orchard: Orchard, scene: ArrayScene, first_capture_number: int) -> SimulatedSurvey:
    eastings, northings, meter_readings = orchard.trees.T
    positions = np.column_stack(transform_points(scene.grid.crs, WGS84, eastings, northings))
    return SimulatedSurvey(scene, orchard.tree_spad, meter_readings, positions, first_capture_number)
