"""Band matching, resampling, smoothing and derivatives. All are linear, so they combine into one small matrix."""

from collections.abc import Mapping, Sequence

import numpy as np
from pydantic import Field

from edge_runtime.core.bands import Band, describe_bands, get_wavelength_tolerance, is_spectrum
from edge_runtime.core.errors import BandError
from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.features.formula import Channel

_SIGMAS_PER_FWHM = 2.354820045  # 2 * sqrt(2 * ln(2))
_RESPONSE_RADIUS_FWHM = 1.25  # the Gaussian response is truncated at this many FWHM from its centre
_SYMBOL_PRECISION_NM = 0.006  # a symbol keeps six digits of a wavelength, so a nearer band is an exact match
_BLOCK_SIZE = 1024  # samples whose sums are accumulated at a time


class Smoothing(StrictModel):
    """A Savitzky-Golay filter stated in nm, so that it carries over to another instrument's grid."""

    window: float = Field(default=10.0, gt=0, le=200, description="from the first point of the fit to the last")
    order: int = Field(default=2, ge=0, le=5)
    step: float = Field(default=1.0, gt=0, le=100, description="the derivative is the central difference over +/- step")


class BandMixer:
    """Computes a model's linear channels from the bands of an input.

    Parameters
    ----------
    channels : sequence of Channel
        The channels to compute.
    bands_by_symbol : mapping of str to Band
        The band that each name in `channels` refers to.
    smoothing : Smoothing
        The filter for smoothed and derivative channels.
    bands : sequence of Band
        The bands of the input.

    Attributes
    ----------
    used_band_indices : list of int
        The indices of the `bands` that have any weight, in the order in which the channels use them.
    matrix : ndarray
        The (channel, used band) weights.
    matched_by_name : tuple of str
        The bands that were matched by name, since one side states no wavelength.

    Raises
    ------
    BandError
        If `bands` cannot supply a channel.
    """

    def __init__(
        self,
        channels: Sequence[Channel],
        bands_by_symbol: Mapping[str, Band],
        smoothing: Smoothing,
        bands: Sequence[Band],
    ) -> None:
        self.channels = tuple(channels)
        grid = _BandGrid(bands, smoothing)
        weight_rows = [grid.compute_weights(channel, bands_by_symbol) for channel in channels]
        weights = np.array(weight_rows).reshape(len(channels), len(bands))
        if not grid.is_spectrum:
            _check_distinct_bands(channels, weights, bands)
        self.matched_by_name = tuple(grid.matched_by_name)
        _, band_indices = np.nonzero(weights)
        self.used_band_indices: list[int] = list(dict.fromkeys(band_indices.tolist()))
        self.matrix = weights[:, self.used_band_indices]
        self._sparse_matrix = SparseMatrix(self.matrix)
        self._is_identity = np.array_equal(self.matrix, np.eye(len(channels)))

    def mix_bands(self, bands: np.ndarray) -> np.ndarray:
        """Return (channel, ...) from (used band, ...) `bands`. A NaN affects only the channels that use its band."""
        flat = np.ascontiguousarray(bands, np.float32).reshape(len(bands), int(np.prod(bands.shape[1:])))
        return self._mix_samples(flat).reshape(len(self.channels), *bands.shape[1:])

    def _mix_samples(self, bands: np.ndarray) -> np.ndarray:
        """Return (channel, sample) from the contiguous float32 (used band, sample) `bands`."""
        if self._is_identity:
            return bands
        mixed = np.empty((len(self.channels), bands.shape[1]), np.float32)
        self._sparse_matrix.fill_product(bands, mixed)
        return mixed


def _check_distinct_bands(channels: Sequence[Channel], weights: np.ndarray, bands: Sequence[Band]) -> None:
    """Raise BandError if two wavelengths match the same band, since their difference would be zero everywhere."""
    channel_by_band: dict[int, Channel] = {}
    for channel, band_index in zip(channels, weights.argmax(axis=1).tolist(), strict=True):
        if channel.wavelength and channel_by_band.setdefault(band_index, channel) != channel:
            raise BandError(
                f"{channel_by_band[band_index]} and {channel} need a band each, but only {bands[band_index]} is near"
            )


class _BandGrid:
    """Computes the vector of weights over an input's bands that yields a channel."""

    def __init__(self, bands: Sequence[Band], smoothing: Smoothing) -> None:
        self.bands = bands
        self.smoothing = smoothing
        self.is_spectrum = is_spectrum(bands)
        self.centres = np.array([band.wavelength or np.inf for band in bands])
        self.matched_by_name: list[str] = []

    def compute_weights(self, channel: Channel, bands_by_symbol: Mapping[str, Band]) -> np.ndarray:
        """Return the weight of each input band in `channel`."""
        if channel.wavelength is None:
            return self._compute_band_weights(bands_by_symbol[channel.source])
        if channel.source == "R":
            return self._compute_band_weights(bands_by_symbol.get(str(channel), Band(wavelength=channel.wavelength)))
        if not self.is_spectrum:
            raise self._make_band_error(f"a spectrum round {channel.wavelength:g} nm")
        self._check_within_spectrum(channel.wavelength)
        if channel.source == "S":
            return self._compute_smoothing_weights(channel.wavelength)
        lower_wavelength = max(channel.wavelength - self.smoothing.step, self.centres.min())
        upper_wavelength = min(channel.wavelength + self.smoothing.step, self.centres.max())
        if upper_wavelength <= lower_wavelength:
            raise self._make_band_error(f"a spectrum round {channel.wavelength:g} nm")
        return (
            self._compute_smoothing_weights(upper_wavelength) - self._compute_smoothing_weights(lower_wavelength)
        ) / (upper_wavelength - lower_wavelength)

    def _compute_band_weights(self, target: Band) -> np.ndarray:
        """Return the weights for `target`: a match by name, the nearest band, a resampling or an interpolation."""
        weights = np.zeros(len(self.bands))
        same_name_indices = [i for i, band in enumerate(self.bands) if target.name and band.name == target.name]
        if same_name_indices and not (target.wavelength and self.bands[same_name_indices[0]].wavelength):
            self.matched_by_name.append(str(target.name))
            weights[same_name_indices[0]] = 1
            return weights
        nearest = self._find_nearest_band(target)
        if not self.is_spectrum:
            weights[nearest] = 1
            return weights
        offsets = self.centres - target.centre
        if target.fwhm and np.count_nonzero(np.abs(offsets) <= target.fwhm / 2) >= 2:
            return self._compute_resampling_weights(target, offsets, target.fwhm)
        # Interpolate between the nearest band and the nearest one on the opposite side of the target.
        is_opposite = offsets * offsets[nearest] < 0
        is_within_tolerance = np.abs(offsets) <= 2 * get_wavelength_tolerance(target.centre)
        opposite_indices = np.flatnonzero(is_opposite & is_within_tolerance)
        if len(opposite_indices) and abs(offsets[nearest]) > _SYMBOL_PRECISION_NM:
            opposite = opposite_indices[np.abs(offsets[opposite_indices]).argmin()]
            weights[opposite] = offsets[nearest] / (offsets[nearest] - offsets[opposite])
        weights[nearest] = 1 - weights.sum()
        return weights

    def _check_within_spectrum(self, wavelength: float) -> None:
        """Raise BandError if no band is within the tolerance of `wavelength`, in nm."""
        self._find_nearest_band(Band(wavelength=wavelength))

    def _find_nearest_band(self, target: Band) -> int:
        if target.wavelength is None:
            advice = "; train with --camera, so that the model knows its wavelengths" if self.is_spectrum else ""
            raise self._make_band_error(f"a {target.name} band", advice)
        distances = np.abs(self.centres - target.wavelength)
        if distances.min() > get_wavelength_tolerance(target.wavelength):
            advice = "" if np.isfinite(self.centres).all() else "; give --camera or --bands in nm"
            raise self._make_band_error(f"{target} (within {get_wavelength_tolerance(target.wavelength):g} nm)", advice)
        return int(distances.argmin())

    def _compute_resampling_weights(self, target: Band, offsets: np.ndarray, fwhm: float) -> np.ndarray:
        """Return a normalised Gaussian response, with each band weighted by the interval that it covers."""
        if offsets.min() > -fwhm / 2 or offsets.max() < fwhm / 2:
            raise self._make_band_error(f"{target}, {fwhm:g} nm wide")
        order = np.argsort(offsets)
        widths = np.empty(len(offsets))
        widths[order] = np.minimum(np.gradient(offsets[order]), fwhm / 2)
        is_inside = np.abs(offsets) <= _RESPONSE_RADIUS_FWHM * fwhm
        response = np.exp(-0.5 * (offsets * _SIGMAS_PER_FWHM / fwhm) ** 2) * widths * is_inside
        return response / response.sum()

    def _compute_smoothing_weights(self, wavelength: float) -> np.ndarray:
        """Return the Savitzky-Golay weights at `wavelength`. Near an end of the spectrum, the window shifts inwards."""
        half_width = self.smoothing.window / 2
        order = self.smoothing.order
        window_centre = min(max(wavelength, self.centres.min() + half_width), self.centres.max() - half_width)
        distances = np.abs(self.centres - window_centre)
        point_count = max(np.count_nonzero(distances <= half_width + 1e-6), order + 1)
        band_indices = np.argsort(distances, kind="stable")[:point_count]
        powers = np.vander((self.centres[band_indices] - wavelength) / half_width, order + 1, increasing=True)
        weights = np.zeros(len(self.bands))
        weights[band_indices] = np.linalg.pinv(powers)[0]
        return weights

    def _make_band_error(self, requirement: str, advice: str = "") -> BandError:
        advice = advice or "; give all its band files, or a model trained for these bands"
        return BandError(f"the model needs {requirement}, but the input has {describe_bands(self.bands)}{advice}")


class SparseMatrix:
    """A (channel, band) `matrix` in compressed sparse row form, whose products are summed in float64.

    The terms are added in a fixed order. BLAS rounding depends on the block size, so results would depend on the
    window.
    """

    def __init__(self, matrix: np.ndarray) -> None:
        rows, columns = np.nonzero(matrix)
        self._starts = np.searchsorted(rows, np.arange(len(matrix) + 1))
        self._columns = np.ascontiguousarray(columns)
        self._weights = matrix[rows, columns]

    def fill_product(self, bands: np.ndarray, product: np.ndarray) -> None:
        """Fill the (channel, sample) `product` from the contiguous float32 (band, sample) `bands`."""
        _accumulate_terms(bands, self._starts, self._columns, self._weights, np.empty(_BLOCK_SIZE), product)


@compile_kernel
def _accumulate_terms(
    bands: np.ndarray, starts: np.ndarray, columns: np.ndarray, weights: np.ndarray, sums: np.ndarray, mixed: np.ndarray
) -> None:
    """Fill `mixed`, accumulating each block of samples in the float64 buffer `sums`."""
    for first in range(0, bands.shape[1], _BLOCK_SIZE):
        sample_count = min(_BLOCK_SIZE, bands.shape[1] - first)
        for channel in range(len(mixed)):
            sums[:] = 0
            group_count = (starts[channel + 1] - starts[channel]) // 4
            for term in range(starts[channel], starts[channel] + 4 * group_count, 4):  # four terms per pass
                a = bands[columns[term], first:]
                b = bands[columns[term + 1], first:]
                c = bands[columns[term + 2], first:]
                d = bands[columns[term + 3], first:]
                weight_a = weights[term]
                weight_b = weights[term + 1]
                weight_c = weights[term + 2]
                weight_d = weights[term + 3]
                for x in range(sample_count):
                    sums[x] = sums[x] + weight_a * a[x] + weight_b * b[x] + weight_c * c[x] + weight_d * d[x]
            for term in range(starts[channel] + 4 * group_count, starts[channel + 1]):
                source = bands[columns[term], first:]
                weight = weights[term]
                for x in range(sample_count):
                    sums[x] += weight * source[x]
            target = mixed[channel, first:]
            for x in range(sample_count):
                target[x] = sums[x]
