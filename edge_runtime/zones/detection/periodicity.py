"""The direction and spacing of rows, from the power spectrum of the plant cover.

A wave vector is a complex number in cycles per metre, along the grid's x axis + i up the grid, which is east + i
north on a north-up grid. It is normal to the rows.
The thresholds were chosen on three real flights and on simulated plantings, which also test them.
"""

import math
from typing import Any, NamedTuple

import cv2
import numpy as np

from edge_runtime.zones.detection.canopy import Canopy

_MIN_SPACING_METRES = 0.3
_MAX_SPACING_METRES = 15.0
_MIN_CELLS_PER_PERIOD = 2.5
_MIN_PERIOD_COUNT = 2.4  # within a tile
_TILE_METRES = 60.0
_MAX_TILE_COUNT = 24
_MIN_RING_CONTRAST = 25.0  # peak over median power at that spacing; noise exceeds it with probability 2^-25 a bin
_FLANK_SCALES = (0.6, 1.4)  # of a peak's frequency
_MIN_RADIAL_CONTRAST = 3.0  # peak power over the power at its flanks; a straight edge has no such peak
_MIN_AMPLITUDE = 0.012  # of the cover's sinusoid
_TIE_POWER_RATIO = 0.7  # a square planting has two peaks that are this similar
_MIN_CROSS_SINE = 0.5  # of the angle between two waves that are not parallel
_MAX_PEAK_COUNT = 40
_MIN_ROW_AMPLITUDE_SDS = 0.12  # of the cover's SD
_MIN_MASKED_AMPLITUDE_SDS = 0.3  # of the cover's SD; a weaker wave beside stronger, wider streaks is one of them
_MIN_COMB_RATIO = 0.15  # of a peak's power; wheel tracks between beds have harmonics above their fundamental


class LocalWave(NamedTuple):
    """The local amplitude and phase of one wave. Each array has an item for each node.

    `phasor` is half the wave's amplitude, with its phase at cell (0, 0).
    """

    phasor: np.ndarray
    mean_cover: np.ndarray
    data_fraction: np.ndarray


def get_row_direction(wave: complex) -> float:
    """Return the rows' direction in degrees clockwise from grid north, from 0 to 180."""
    return -math.degrees(math.atan2(wave.imag, wave.real)) % 180


class CoverSpectrum:
    """The power spectrum of the cover of `canopy`, by Welch's method, in which several waves can be found."""

    def __init__(self, canopy: Canopy) -> None:
        self._canopy = canopy
        self._power = _compute_power(canopy) if canopy.has_data.any() else None

    def find_wave(self, *, excluded_wave: complex | None = None) -> complex | None:
        """Estimate the wave vector of the strongest periodic pattern of the cover.

        Parameters
        ----------
        excluded_wave : complex, optional
            Ignore the waves that are parallel to this one, to find the spacing of plants along their rows.

        Returns
        -------
        complex or None
            None if the cover has no periodic pattern. Of a square planting's two waves, that of the rows nearer to
            east.
        """
        return None if self._power is None else _select_wave(self._power, self._canopy, excluded_wave)


def _select_wave(power: np.ndarray, canopy: Canopy, excluded_wave: complex | None) -> complex | None:
    fft_size = len(power)
    frequency_step = 1 / (fft_size * canopy.cell_size)
    extent = min(_TILE_METRES, max(canopy.grid.shape) * canopy.cell_size)
    min_frequency = max(1 / _MAX_SPACING_METRES, _MIN_PERIOD_COUNT / extent)
    cover_sd = canopy.cover.std(where=canopy.has_data)
    min_row_power = (_MIN_ROW_AMPLITUDE_SDS * cover_sd / 2) ** 2
    min_masked_power = (_MIN_MASKED_AMPLITUDE_SDS * cover_sd / 2) ** 2
    min_spacing = max(_MIN_SPACING_METRES, _MIN_CELLS_PER_PERIOD * canopy.cell_size)
    is_peak = (power == cv2.dilate(power, np.ones((3, 3), np.uint8))) & (power > (_MIN_AMPLITUDE / 2) ** 2)
    rows, columns = np.divmod(np.flatnonzero(is_peak[: fft_size // 2 + 1]), fft_size)  # the spectrum is symmetric
    frequencies = np.hypot(rows - fft_size // 2, columns - fft_size // 2) * frequency_step
    is_in_range = (frequencies >= min_frequency) & (frequencies <= 1 / min_spacing)
    rows = rows[is_in_range]
    columns = columns[is_in_range]
    peaks: list[tuple[float, complex]] = []
    for index in np.argsort(-power[rows, columns])[:_MAX_PEAK_COUNT]:
        row = rows[index]
        column = columns[index]
        if peaks and power[row, column] < _TIE_POWER_RATIO * peaks[0][0]:
            break
        wave = _interpolate_peak(power, row, column) * frequency_step
        is_parallel = excluded_wave is not None and _is_parallel(wave, excluded_wave)
        if is_parallel or not _is_prominent(power, row, column):
            continue
        wider_power = _sample_ray(power, row, column, np.linspace(min_frequency / abs(wave), 1, _MAX_PEAK_COUNT))
        is_streak = wider_power.max() > power[row, column] and power[row, column] < min_masked_power
        if excluded_wave is not None or not (is_streak or power[row, column] < min_row_power):
            harmonic = _find_harmonic_number(power, row, column, abs(wave) / min_frequency)
            peaks.append((power[row, column], wave / harmonic))
    if not peaks:
        return None
    # Narrow rows have harmonics that are almost as strong as their fundamental.
    lowest_frequency = min(abs(wave) for _, wave in peaks)
    waves = [wave for _, wave in peaks if abs(wave) * math.sqrt(_TIE_POWER_RATIO) <= lowest_frequency]
    return max(waves, key=lambda wave: abs(wave.imag) / abs(wave))


def demodulate_cover(canopy: Canopy, wave: complex, step: tuple[int, int], sigma: tuple[float, float]) -> LocalWave:
    """Measure one wave around each node of a coarse grid, by normalised convolution with a Gabor filter.

    Parameters
    ----------
    canopy : Canopy
        The plant cover.
    wave : complex
        In cycles per metre.
    step : tuple of int
        The cells per node, along y and x. Node (i, j) is at the centre of its cells.
    sigma : tuple of float
        The Gaussian's standard deviation in nodes, along y and x.

    Returns
    -------
    LocalWave
        Arrays of shape ``ceil(canopy.grid.shape / step)``.
    """
    height, width = canopy.grid.shape
    radians_per_cell = 2 * np.pi * wave * canopy.cell_size
    row_carrier = np.exp(1j * radians_per_cell.imag * (np.arange(height) + 0.5)).astype(np.complex64)
    column_carrier = np.exp(-1j * radians_per_cell.real * (np.arange(width) + 0.5)).astype(np.complex64)
    column_starts = np.arange(0, width, step[1])
    sums = np.zeros((4, math.ceil(height / step[0]), len(column_starts)), np.complex64)
    for index, top in enumerate(range(0, height, step[0])):
        rows = slice(top, top + step[0])
        for plane_index, plane in enumerate((canopy.has_data[rows], canopy.cover[rows])):
            modulated = (plane * row_carrier[rows, None]).sum(axis=0) * column_carrier
            sums[plane_index, index] = np.add.reduceat(plane.sum(axis=0), column_starts)
            sums[plane_index + 2, index] = np.add.reduceat(modulated, column_starts)
    weight, cover, weight_wave, cover_wave = (blur_complex(plane, sigma) for plane in sums)
    weight = np.maximum(weight.real, 1e-6)
    mean_cover = cover.real / weight
    data_fraction = sums[0].real / math.prod(step)
    return LocalWave((cover_wave - mean_cover * weight_wave) / weight, mean_cover, data_fraction)


def blur_complex(plane: np.ndarray, sigma: tuple[float, float]) -> np.ndarray:
    """Return a complex plane under a Gaussian of `sigma` cells, along y and x, with zeros beyond its edge."""
    channels = np.dstack([plane.real, plane.imag])
    blurred = cv2.GaussianBlur(channels, (0, 0), sigmaX=sigma[1], sigmaY=sigma[0], borderType=cv2.BORDER_CONSTANT)
    return np.asarray(blurred[..., 0] + 1j * blurred[..., 1])


def _compute_power(canopy: Canopy) -> np.ndarray:
    """Return the mean power spectrum of the tiles, centred and scaled so that a sinusoid's peak is (amplitude / 2)²."""
    tile_shape = np.minimum(canopy.grid.shape, round(_TILE_METRES / canopy.cell_size))
    starts = [
        np.linspace(0, length - tile_length, math.ceil(2 * length / tile_length) - 1).astype(int)
        for length, tile_length in zip(canopy.grid.shape, tile_shape, strict=True)
    ]
    tiles = [np.s_[top : top + tile_shape[0], left : left + tile_shape[1]] for top in starts[0] for left in starts[1]]
    counts = np.array([np.count_nonzero(canopy.has_data[tile]) for tile in tiles])
    indices = np.flatnonzero(counts >= counts.max() / 2)
    indices = indices[:: math.ceil(len(indices) / _MAX_TILE_COUNT)]
    fft_size = 2 * cv2.getOptimalDFTSize(max(int(tile_shape.max()), 4))
    taper = np.outer(*(np.hanning(length + 2)[1:-1] for length in tile_shape)).astype(np.float32)
    padded = np.zeros((fft_size, fft_size), np.float32)
    squares = np.zeros((fft_size, fft_size, 2), np.float32)  # of the real and the imaginary part
    total_weight = 0.0
    for index in indices:
        weights = taper * canopy.has_data[tiles[index]]
        cover = canopy.cover[tiles[index]]
        padded[: tile_shape[0], : tile_shape[1]] = weights * (cover - np.average(cover, weights=weights))
        cv2.accumulateSquare(cv2.dft(padded, flags=cv2.DFT_COMPLEX_OUTPUT, nonzeroRows=int(tile_shape[0])), squares)
        total_weight += float(weights.sum()) ** 2
    return np.fft.fftshift((squares[..., 0] + squares[..., 1]) / total_weight)


def _sample_ray(power: np.ndarray, row: int, column: int, scales: Any) -> np.ndarray:
    """Return the power at a peak's frequency times each of `scales`."""
    centre = len(power) // 2
    indices = centre + np.outer([row - centre, column - centre], scales)
    return np.asarray(power[*np.rint(indices).astype(int).clip(0, len(power) - 1)])


def _is_parallel(wave: complex, other_wave: complex) -> bool:
    ratio = wave / other_wave
    return abs(ratio.imag) < _MIN_CROSS_SINE * abs(ratio)


def _is_prominent(power: np.ndarray, row: int, column: int) -> bool:
    centre = len(power) // 2
    radius = math.hypot(row - centre, column - centre)
    offsets = np.arange(len(power)) - centre
    offsets = offsets[np.abs(offsets) < radius + 1]
    is_on_ring = np.abs(np.hypot(offsets, offsets[:, None]) - radius) < 1
    span = slice(centre + offsets[0], centre + offsets[-1] + 1)
    ring_power = np.median(power[span, span][is_on_ring])
    radial_power = _sample_ray(power, row, column, _FLANK_SCALES).max()
    return bool(power[row, column] > max(_MIN_RING_CONTRAST * ring_power, _MIN_RADIAL_CONTRAST * radial_power))


def _find_harmonic_number(power: np.ndarray, row: int, column: int, max_number: float) -> int:
    """Return 2 or 3 if a peak is that tooth of a comb of harmonics, and else 1."""
    for number in (3, 2):
        comb_power = _sample_ray(power, row, column, np.arange(1, number + 2) / number)
        if number <= max_number and comb_power.min() >= _MIN_COMB_RATIO * power[row, column]:
            return number
    return 1


def _interpolate_peak(power: np.ndarray, row: int, column: int) -> complex:
    """Return a peak's position in frequency steps, from a parabola through the logarithm of its neighbours."""

    def find_vertex(values: np.ndarray) -> float:
        before, peak, after = np.log(values + 1e-20)
        return float((after - before) / max(2 * (2 * peak - before - after), 1e-9))

    centre = len(power) // 2
    east = column + find_vertex(power[row, column - 1 : column + 2]) - centre
    north = centre - row - find_vertex(power[row - 1 : row + 2, column])
    return complex(east, north)
