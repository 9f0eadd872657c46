"""Measures the offsets between images of different bands, by phase correlation of their edges."""

from functools import cache

import cv2
import numpy as np

from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.windows import Shape

_PEAK_SIGMA = 0.8  # pixels, of the Gaussian correlation peak
_MIN_NEIGHBOUR_RATIO = 0.02  # of the peak; keeps the logarithm in the subpixel fit finite


def compute_edge_spectra(images: np.ndarray) -> np.ndarray:
    """Return the DFT of each image's gradient with its angle doubled, which is invariant to contrast reversal.

    `images` is float32 (image, row, column). The result has a last axis for the real and the imaginary part.
    """
    count, rows, columns = images.shape
    stack = np.sqrt(images.reshape(count * rows, columns))
    gx, gy = (cv2.patchNaNs(cv2.Sobel(stack, cv2.CV_32F, dx, 1 - dx)).reshape(count, -1) for dx in (1, 0))
    spectra = np.empty((count, rows, columns, 2), np.float32)
    _double_angles(gx, gy, _make_taper((rows, columns)).ravel(), spectra.reshape(count, -1))
    for edges in spectra:
        cv2.dft(edges, edges)
    return spectra


def measure_offsets(fixed: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """Correlate each pair of two results of `compute_edge_spectra`.

    Returns
    -------
    ndarray of shape (image, 3)
        (dx, dy, score). (dx, dy) is the position of `fixed`'s content in `moving`, in pixels. `score` is the peak over
        the RMS correlation, and is 0 for images without edges.
    """
    count, rows, columns, _ = fixed.shape
    weights = _make_low_pass_filter((rows, columns)).ravel()
    cross = np.empty_like(fixed[0])
    correlations = np.empty((count, rows, columns), np.float32)
    for fixed_spectrum, moving_spectrum, correlation in zip(fixed, moving, correlations, strict=True):
        _compute_cross_power(fixed_spectrum.ravel(), moving_spectrum.ravel(), weights, cross.reshape(-1))
        cv2.extractChannel(cv2.idft(cross, cross), 0, correlation)
    flat_correlations = correlations.reshape(count, -1)
    indices = np.arange(count)
    y, x = np.divmod(flat_correlations.argmax(axis=1), columns)
    peaks = correlations[indices, y, x]
    rms = np.sqrt(np.einsum("ij,ij->i", flat_correlations, flat_correlations) / (rows * columns))
    with np.errstate(divide="ignore", invalid="ignore"):
        dx = _interpolate_peaks(x, columns, correlations[indices, y, np.add.outer((-1, 1), x) % columns] / peaks)
        dy = _interpolate_peaks(y, rows, correlations[indices, np.add.outer((-1, 1), y) % rows, x] / peaks)
        return np.where(peaks[:, None] > 0, np.column_stack([dx, dy, peaks / rms]), 0)


def _interpolate_peaks(positions: np.ndarray, size: int, neighbour_ratios: np.ndarray) -> np.ndarray:
    """Return the signed centres of Gaussians, from the samples (2, peak) before and after each peak, relative to it."""
    log_before, log_after = np.log(np.maximum(neighbour_ratios, _MIN_NEIGHBOUR_RATIO))
    signed_positions = (positions + size // 2) % size - size // 2
    return signed_positions + (log_before - log_after) / np.minimum(2 * (log_before + log_after), -1e-9)


@compile_kernel
def _double_angles(gx: np.ndarray, gy: np.ndarray, taper: np.ndarray, edges: np.ndarray) -> None:
    """Write each gradient, with its angle doubled and its magnitude times `taper`, to `edges` as float pairs."""
    for image in range(len(gx)):
        x_gradients, y_gradients, target = gx[image], gy[image], edges[image]
        for i in range(len(taper)):
            x, y = x_gradients[i], y_gradients[i]
            weight = taper[i] / (np.sqrt(x * x + y * y) + np.float32(1e-12))
            target[2 * i], target[2 * i + 1] = (x * x - y * y) * weight, (x + x) * y * weight


@compile_kernel
def _compute_cross_power(fixed: np.ndarray, moving: np.ndarray, weights: np.ndarray, cross: np.ndarray) -> None:
    """Write the normalised cross-power spectrum times `weights` to `cross`. Complex numbers are float pairs."""
    for i in range(len(weights)):
        a, b, c, d = moving[2 * i], moving[2 * i + 1], fixed[2 * i], fixed[2 * i + 1]
        real, imaginary = a * c + b * d, b * c - a * d
        scale = weights[i] / (np.sqrt(real * real + imaginary * imaginary) + np.float32(1e-18))
        cross[2 * i], cross[2 * i + 1] = real * scale, imaginary * scale


@cache
def _make_taper(shape: Shape) -> np.ndarray:
    """Return the square root of a 2-D Hann window."""
    return np.outer(np.hanning(shape[0]), np.hanning(shape[1])).astype(np.float32) ** np.float32(0.5)


@cache
def _make_low_pass_filter(shape: Shape) -> np.ndarray:
    """Return a filter that makes the correlation peak Gaussian, so that three samples locate it exactly."""
    row_weights, column_weights = (np.exp(-2 * (np.pi * _PEAK_SIGMA * np.fft.fftfreq(length)) ** 2) for length in shape)
    return np.outer(row_weights, column_weights).astype(np.float32)
