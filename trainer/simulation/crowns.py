"""Ellipsoidal tree crowns on a square lattice, and where rays intersect them."""

import math
from typing import NamedTuple

import numba
import numpy as np

from edge_runtime.core.jit import compile_fastmath_kernel

NO_CROWN = -1


class CrownLattice(NamedTuple):
    """One crown to each cell of a square lattice that is centred on the origin.

    Attributes
    ----------
    spacing : float
        The side of a cell in metres. Each crown is wholly inside its cell.
    half_depth : float
        The vertical semi-axis of every crown in metres.
    centres : ndarray
        (row, column, 3): east, north and up in metres. Rows run north and columns east.
    radii : ndarray
        (row, column): the horizontal semi-axis in metres, or 0 where there is no tree.
    spad : ndarray
        (row, column): each crown's SPAD.
    """

    spacing: float
    half_depth: float
    centres: np.ndarray
    radii: np.ndarray
    spad: np.ndarray

    def intersect_rays(
        self, ground_points: np.ndarray, east_rate: np.ndarray, north_rate: np.ndarray, max_rise: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Find the first crown that each descending ray enters.

        Parameters
        ----------
        ground_points : ndarray
            (3, ray): the east, north and up at which each ray would reach the ground.
        east_rate, north_rate : ndarray
            (ray,): the horizontal metres that each ray travels per metre of descent.
        max_rise : float
            No crown is searched for more than this many metres above a ground point.

        Returns
        -------
        crown_indices : ndarray
            Flat indices into the lattice, or `NO_CROWN`.
        rises : ndarray
            The height of each intersection above its ground point in metres, or 0.
        """
        crown_indices = np.full(east_rate.size, NO_CROWN, np.int32)
        rises = np.zeros(east_rate.size, np.float32)
        _intersect_crowns(self, ground_points, east_rate, north_rate, max_rise, crown_indices, rises)
        return crown_indices, rises


@numba.njit(inline="always")
def _get_cell_range(start: float, end: float, spacing: float, cell_count: int) -> tuple[int, int]:
    first = math.floor(min(start, end) / spacing + cell_count / 2)
    last = math.floor(max(start, end) / spacing + cell_count / 2)
    return max(first, 0), min(last + 1, cell_count)


@compile_fastmath_kernel
def _intersect_crowns(
    lattice: CrownLattice,
    points: np.ndarray,
    east_rate: np.ndarray,
    north_rate: np.ndarray,
    max_rise: float,
    crown_indices: np.ndarray,
    rises: np.ndarray,
) -> None:
    cell_count = len(lattice.radii)
    for ray in range(east_rate.size):
        east = points[0, ray]
        north = points[1, ray]
        first_row, end_row = _get_cell_range(north, north - max_rise * north_rate[ray], lattice.spacing, cell_count)
        first_column, end_column = _get_cell_range(east, east - max_rise * east_rate[ray], lattice.spacing, cell_count)
        for row in range(first_row, end_row):
            for column in range(first_column, end_column):
                radius = lattice.radii[row, column]
                # Scaling the vertical axis makes the crown a sphere, and the intersection a quadratic in the rise.
                vertical_scale = radius / lattice.half_depth
                x = east - lattice.centres[row, column, 0]
                y = north - lattice.centres[row, column, 1]
                z = (points[2, ray] - lattice.centres[row, column, 2]) * vertical_scale
                quadratic = east_rate[ray] ** 2 + north_rate[ray] ** 2 + vertical_scale**2
                half_linear = z * vertical_scale - x * east_rate[ray] - y * north_rate[ray]
                discriminant = half_linear**2 - quadratic * (x**2 + y**2 + z**2 - radius**2)
                if radius > 0 and discriminant > 0:
                    rise = (math.sqrt(discriminant) - half_linear) / quadratic
                    if rise > rises[ray]:
                        rises[ray] = rise
                        crown_indices[ray] = row * cell_count + column
