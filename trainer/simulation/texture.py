"""Procedural noise that does not repeat and needs no storage, for ground of any extent."""

import math

import numba
import numpy as np

from edge_runtime.core.jit import compile_fastmath_kernel

# Odd 64-bit multipliers that spread the lattice indices over the hash's state.
_COLUMN_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
_ROW_MULTIPLIER = np.uint64(0xC2B2AE3D27D4EB4F)
_MIX_MULTIPLIER = np.uint64(0xBF58476D1CE4E5B9)
# The standard deviation of smoothly interpolated values that are uniform on [-0.5, 0.5).
_OCTAVE_SD = 0.2145
# The golden angle in radians: no two octaves have parallel lattices.
_OCTAVE_ROTATION = 2.39996


def compute_noise(east: np.ndarray, north: np.ndarray, cell_sizes: tuple[float, ...], seed: int) -> np.ndarray:
    """Evaluate value noise with zero mean and unit variance.

    Parameters
    ----------
    east, north : ndarray
        Coordinates in metres, of equal shape.
    cell_sizes : tuple of float
        The lattice spacing of each octave in metres. The octaves have equal variance.
    seed : int
        Different seeds give independent fields.

    Returns
    -------
    ndarray
        float32, with the shape of `east`.
    """
    flat_east = np.ascontiguousarray(east, np.float32).ravel()
    flat_north = np.ascontiguousarray(north, np.float32).ravel()
    total = np.zeros(flat_east.size, np.float32)
    for octave, cell_size in enumerate(cell_sizes):
        angle = _OCTAVE_ROTATION * (octave + 1)
        key = np.random.SeedSequence([seed, octave]).generate_state(1, np.uint64)[0]
        _add_octave(flat_east, flat_north, math.cos(angle) / cell_size, math.sin(angle) / cell_size, key, total)
    return total.reshape(np.shape(east)) / np.float32(_OCTAVE_SD * math.sqrt(len(cell_sizes)))


@numba.njit(inline="always")
def _hash_to_unit(state: np.uint64) -> float:
    mixed = (state ^ (state >> np.uint64(32))) * _MIX_MULTIPLIER
    return np.int32(mixed >> np.uint64(32)) / 2.0**32


@compile_fastmath_kernel
def _add_octave(
    east: np.ndarray, north: np.ndarray, cosine: float, sine: float, key: np.uint64, total: np.ndarray
) -> None:
    for index in range(east.size):
        x = cosine * east[index] + sine * north[index]
        y = cosine * north[index] - sine * east[index]
        column = np.floor(x)
        row = np.floor(y)
        x_weight = (x - column) ** 2 * (3 - 2 * (x - column))
        y_weight = (y - row) ** 2 * (3 - 2 * (y - row))
        state = np.uint64(np.int32(column)) * _COLUMN_MULTIPLIER + np.uint64(np.int32(row)) * _ROW_MULTIPLIER + key
        lower = _hash_to_unit(state) * (1 - x_weight) + _hash_to_unit(state + _COLUMN_MULTIPLIER) * x_weight
        state += _ROW_MULTIPLIER
        upper = _hash_to_unit(state) * (1 - x_weight) + _hash_to_unit(state + _COLUMN_MULTIPLIER) * x_weight
        total[index] += lower + y_weight * (upper - lower)
