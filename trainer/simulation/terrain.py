"""The elevation of simulated bare ground, and where rays intersect it."""

import math
from dataclasses import dataclass

import numpy as np

_INTERSECTION_TOLERANCE_METRES = 0.002
_MAX_ITERATION_COUNT = 40
# In radians. They put the origin on a flank, so that a small survey is not symmetric about a summit.
_HILL_EAST_PHASE = 0.9
_HILL_NORTH_PHASE = -0.4


@dataclass(frozen=True)
class Terrain:
    """A plane plus rolling hills. The default is level ground at elevation 0.

    Parameters
    ----------
    east_slope, north_slope : float
        The plane's rise per metre: 0.15 is 15 %.
    hill_slope : float
        The maximum slope of the hills.
    hill_wavelength : float
        The period of the hills along each axis, in metres.
    """

    east_slope: float = 0.0
    north_slope: float = 0.0
    hill_slope: float = 0.0
    hill_wavelength: float = 150.0

    def compute_elevation(self, east: np.ndarray, north: np.ndarray) -> np.ndarray:
        """Return the elevation in metres at local coordinates in metres."""
        elevation = self.east_slope * east + self.north_slope * north
        if not self.hill_slope:
            return elevation
        wavenumber = 2 * math.pi / self.hill_wavelength
        hills = np.sin(wavenumber * east + _HILL_EAST_PHASE) * np.cos(wavenumber * north + _HILL_NORTH_PHASE)
        return elevation + self.hill_slope / wavenumber * hills

    def intersect_rays(self, origin: np.ndarray, east_rate: np.ndarray, north_rate: np.ndarray) -> np.ndarray:
        """Find where descending rays reach the ground, by fixed-point iteration.

        Parameters
        ----------
        origin : ndarray
            The rays' common (east, north, up) in metres.
        east_rate, north_rate : ndarray
            The horizontal metres that each ray travels per metre of descent.

        Returns
        -------
        ndarray
            Each ray's descent from `origin` in metres.

        Raises
        ------
        ValueError
            If `origin` is below the ground, or a ray is as shallow as the ground's slope.
        """
        east, north, up = origin.tolist()
        clearance = up - float(self.compute_elevation(np.array(east), np.array(north)))
        if clearance <= 0:
            raise ValueError(f"origin={origin} is {-clearance:.1f} m below the terrain")
        descent = np.full_like(east_rate, clearance)
        for _ in range(_MAX_ITERATION_COUNT):
            previous = descent
            descent = up - self.compute_elevation(east + previous * east_rate, north + previous * north_rate)
            if np.abs(descent - previous).max() < _INTERSECTION_TOLERANCE_METRES:
                return descent
        raise ValueError(f"the rays from origin={origin} are too oblique to intersect {self}")
