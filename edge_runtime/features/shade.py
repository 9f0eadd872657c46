"""Correction of the tint of shaded leaves.

Shaded leaves are lit through and by other leaves, which tints them and raises their estimates. See docs/light.md.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from edge_runtime.core.arrays import compute_finite_mask, select_pixels
from edge_runtime.core.bands import find_band
from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.scene import Scene
from edge_runtime.core.windows import Window, make_tiles
from edge_runtime.features.mask import PlantMask
from edge_runtime.features.overview import DEFAULT_PIXEL_METRES

LOCAL_WINDOW_METRES = 0.25
BACKGROUND_WINDOW_METRES = 2.5
_MAX_RADIUS_PIXELS = 48
_MIN_BACKGROUND_RADIUS_PIXELS = 2
_MIN_RADIUS_RATIO = 8  # of the background window to the local window
_RED_WEIGHT = 0.7  # in brightness. Leaves transmit no red, so red shows direct light best; NIR has the remaining weight
# Brightness is quantised to integers, so that window sums are exact.
_MEAN_BRIGHTNESS = 1024
_MAX_BRIGHTNESS = 8191
_MIN_CONTRAST = -1.0
_MAX_CONTRAST = 0.45  # a still brighter pixel is more likely yellow than sunlit
_MAX_SLOPE = 0.9
# Sampling stops when either pixel count is reached.
_TARGET_PLANT_PIXEL_COUNT = 250_000
_MAX_READ_PIXEL_COUNT = 6_000_000
_MIN_PATCH_PLANT_FRACTION = 0.05
_SMALL_PATCH_PIXELS = 128
_LARGE_PATCH_PIXELS = 256
_MAX_SMALL_PATCH_RADIUS_PIXELS = 32
_MIN_SAMPLE_COUNT = 2000
_MIN_LOG_RATIO_SD = 0.02
# The evidence of shade rises linearly from 0 to 1 over each of these empirical ranges.
_CORRELATION_RANGE = (0.3, 0.5)  # of red with NIR
_TINT_RANGE = (0.025, 0.06)  # of the red edge's slope


@dataclass(frozen=True)
class ShadeCorrection:
    """A per-band correction by ``offset * exp(-slope * contrast)``, where contrast is local relative brightness.

    Attributes
    ----------
    weights : (float, float)
        The weights of red and NIR in the quantised brightness.
    radii : (int, int)
        The radii of the local and the background window, in pixels.
    slopes : ndarray
        How much faster than NIR each band darkens as the local window gets darker than its background.
    offsets : ndarray
        The factor that preserves each band's mean, since models of plots were trained on uncorrected means.
    """

    weights: tuple[float, float]
    radii: tuple[int, int]
    slopes: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_scene(cls, scene: Scene, mask: PlantMask, bands: Sequence[int]) -> ShadeCorrection | None:
        """Fit the correction to a fixed sample of the plants of `scene`.

        Parameters
        ----------
        scene : Scene
            A canopy.
        mask : PlantMask
            Selects the plant pixels.
        bands : sequence of int
            The indices of the bands to correct. They must include `mask.bands`.

        Returns
        -------
        ShadeCorrection or None
            None if the scene shows no shade, or has too few plant pixels or too coarse a resolution to show it.
        """
        pixel_metres = scene.grid.pixel_size or DEFAULT_PIXEL_METRES
        local_radius, background_radius = (
            min(int(metres / pixel_metres // 2), _MAX_RADIUS_PIXELS)
            for metres in (LOCAL_WINDOW_METRES, BACKGROUND_WINDOW_METRES)
        )
        local_radius = min(local_radius, background_radius // _MIN_RADIUS_RATIO)
        if background_radius < _MIN_BACKGROUND_RADIUS_PIXELS:
            return None
        # The red edge shows the tint best, so it is read even if the model does not use it. Green is the fallback.
        green_band, red_band, nir_band = mask.bands
        edge_index = find_band([scene.bands[band] for band in scene.valid_band_indices], "rededge")
        indicator_band = green_band if edge_index is None else scene.valid_band_indices[edge_index]
        bands = list(dict.fromkeys([*bands, indicator_band]))
        red = bands.index(red_band)
        nir = bands.index(nir_band)
        patches = list(_iter_plant_patches(scene, mask, bands, background_radius))
        if not patches:
            return None

        plants = np.concatenate([select_pixels(values, is_plant) for values, is_plant in patches], axis=1)
        mean_levels = np.maximum(plants[[red, nir]].mean(axis=1), 1e-9)
        red_weight, nir_weight = np.array([_RED_WEIGHT, 1 - _RED_WEIGHT]) * _MEAN_BRIGHTNESS / mean_levels
        unfitted = cls(
            weights=(red_weight, nir_weight),
            radii=((local_radius + 1) // 2, background_radius),
            slopes=np.zeros(len(bands)),
            offsets=np.zeros(len(bands)),
        )
        contrasts = [unfitted.compute_contrast(values[red], values[nir], is_plant) for values, is_plant in patches]
        samples = [
            _compute_local_ratios(values, is_plant, contrast, local_radius, background_radius)
            for (values, is_plant), contrast in zip(patches, contrasts, strict=True)
        ]
        *ratios, brightness = np.concatenate(samples, axis=1)
        slopes = _fit_slopes(np.array(ratios), brightness, red, nir, bands.index(indicator_band))
        if slopes is None:
            return None

        unscaled = replace(unfitted, slopes=slopes.astype(np.float32), offsets=np.ones(len(bands), np.float32))
        plant_contrasts = [
            select_pixels(contrast[None], is_plant) for (_, is_plant), contrast in zip(patches, contrasts, strict=True)
        ]
        original_sums = plants.sum(axis=1, dtype=float)
        corrected = unscaled.correct_bands(plants[:, None], np.hstack(plant_contrasts))
        corrected_sums = corrected.sum(axis=(1, 2), dtype=float)
        return replace(unscaled, offsets=(original_sums / corrected_sums).astype(np.float32))

    @property
    def margin(self) -> int:
        """The number of pixels around a window that its contrast depends on."""
        _, background_radius = self.radii
        return background_radius

    def compute_contrast(
        self, red: np.ndarray, nir: np.ndarray, is_plant: np.ndarray, core: Window | None = None
    ) -> np.ndarray:
        """Return each pixel's local brightness relative to its background, over the plant pixels only.

        Parameters
        ----------
        red, nir : ndarray
            (row, column) reflectance.
        is_plant : ndarray of bool
            (row, column).
        core : Window, optional
            The part of the arrays for which the contrast is returned. By default, all of them.

        Returns
        -------
        ndarray
            float32 ``2 * (local - background) / (local + background)``, which approximates the log of their ratio,
            clipped to between `_MIN_CONTRAST` and `_MAX_CONTRAST`.
        """
        core = core or Window.from_shape((is_plant.shape[0], is_plant.shape[1]))
        # The table is padded as far as a window extends beyond the arrays, so that no window needs clipping.
        edge_distances = core.top, core.left, is_plant.shape[0] - core.bottom, is_plant.shape[1] - core.right
        padding = max(self.margin - min(edge_distances), 0)
        table = np.empty((2, *(length + 2 * padding + 1 for length in is_plant.shape)), np.uint32)
        levels = np.zeros((2, table.shape[2]), np.uint32)
        weights = np.array(self.weights, np.float32)
        _fill_summed_areas(*map(np.ascontiguousarray, (red, nir, is_plant)), weights, padding, levels, table)
        contrast = np.empty(core.shape, np.float32)
        sums = np.empty((2, 2, contrast.shape[1]), np.float32)
        _fill_contrast(table, core.top + padding, core.left + padding, self.radii, sums, contrast)
        return contrast

    def correct_bands(self, values: np.ndarray, contrast: np.ndarray, core: Window | None = None) -> np.ndarray:
        """Return the corrected `core` of the contiguous (band, row, column) `values`, by default all of them.

        `contrast` covers `core`. The bands of `values` must be a prefix of those that the correction was fitted to.
        """
        corrected = np.empty((len(values), *contrast.shape), np.float32)
        top, left = (core.top, core.left) if core else (0, 0)
        _remove_tint(values, top, left, contrast, self.slopes, self.offsets, corrected)
        return corrected


def _iter_plant_patches(
    scene: Scene, mask: PlantMask, bands: Sequence[int], radius: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield (values, is_plant) for patches from all over `scene`, in a fixed pseudo-random order."""
    size = _SMALL_PATCH_PIXELS if radius <= _MAX_SMALL_PATCH_RADIUS_PIXELS else _LARGE_PATCH_PIXELS
    windows = make_tiles(scene.grid.shape, (size, 8 * size if scene.is_striped else size))
    plant_count = 0
    read_count = 0
    for values in scene.read_shuffled_windows(windows, bands):
        mask_planes = [values[list(bands).index(band)] for band in mask.bands]
        is_plant = compute_finite_mask(values) & mask.compute_plant_mask(*mask_planes)
        if is_plant.mean() > _MIN_PATCH_PLANT_FRACTION:
            plant_count += int(is_plant.sum())
            yield values, is_plant
        read_count += is_plant.size
        if plant_count >= _TARGET_PLANT_PIXEL_COUNT or read_count >= _MAX_READ_PIXEL_COUNT:
            return


def _compute_local_ratios(
    values: np.ndarray, is_plant: np.ndarray, contrast: np.ndarray, local_radius: int, background_radius: int
) -> np.ndarray:
    """Return a (band + 1, sample) array for a grid of plant pixels.

    Each band's row is the log of its local mean over its background mean. The last row is the local mean of `contrast`.
    """
    step = max(2, local_radius)
    rows, columns = (step * indices.astype(np.uint32) for indices in np.nonzero(is_plant[::step, ::step]))
    planes = np.concatenate([values, contrast[None], is_plant[None]], dtype=np.float32)
    table = np.zeros((is_plant.shape[0] + 1, is_plant.shape[1] + 1))
    sums = np.empty((2, len(planes), len(rows)), np.float32)
    _fill_sample_sums(planes, is_plant, rows, columns, (local_radius, background_radius), table, sums)
    local_means, background_means = sums[:, :-1] / sums[:, -1:]
    ratios = local_means[:-1] / np.maximum(background_means[:-1], 1e-9)
    return np.vstack([np.log(np.clip(ratios, 1 / math.e**2, math.e**2)), local_means[-1]])


def _fit_slopes(
    ratios: np.ndarray, brightness: np.ndarray, red: int, nir: int, indicator_band: int
) -> np.ndarray | None:
    """Return each band's slope on `brightness` by instrumental-variable regression, or None if there is no shade.

    Chlorophyll changes red but not NIR, so NIR is the instrument. Red is added to it in proportion to the evidence of
    shade: red and NIR dim together, and `indicator_band` is tinted where they do. `red`, `nir` and `indicator_band` are
    row indices of `ratios`.
    """
    if ratios.shape[1] < _MIN_SAMPLE_COUNT or ratios[[red, nir]].std(axis=1).min() < _MIN_LOG_RATIO_SD:
        return None
    ratios = ratios - ratios.mean(axis=1, keepdims=True)

    def regress_bands(instrument: np.ndarray) -> np.ndarray:
        return np.asarray((ratios - ratios[nir]) @ instrument / (brightness @ instrument))

    correlation = np.corrcoef(ratios[red], ratios[nir])[0, 1]
    tint = regress_bands(ratios[nir])[indicator_band]
    evidence = min(np.interp(correlation, _CORRELATION_RANGE, [0, 1]), np.interp(tint, _TINT_RANGE, [0, 1]))
    if not evidence:
        return None
    instrument = (1 - _RED_WEIGHT) * ratios[nir] + evidence * _RED_WEIGHT * ratios[red]
    return regress_bands(instrument).clip(-_MAX_SLOPE, _MAX_SLOPE)


@compile_kernel
def _fill_sample_sums(
    planes: np.ndarray,
    is_plant: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    radii: tuple[int, int],
    table: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Fill `sums` (radius, plane, sample) with the sums over the plants around each of (`rows`, `columns`).

    `table` is a buffer of zeros for one plane's summed areas.
    """
    height, width = is_plant.shape
    for plane in range(len(planes)):
        for row in range(height):
            values = planes[plane, row]
            above = table[row, 1:]
            target = table[row + 1, 1:]
            for x in range(width):
                target[x] = values[x] if is_plant[row, x] else 0
            row_sum = 0.0
            for x in range(width):
                row_sum += target[x]
                target[x] = above[x] + row_sum
        for window in range(len(radii)):
            radius = radii[window]
            for i in range(len(rows)):
                upper = table[np.uint64(max(rows[i] - radius, 0))]
                lower = table[np.uint64(min(rows[i] + radius + 1, height))]
                left = np.uint64(max(columns[i] - radius, 0))
                right = np.uint64(min(columns[i] + radius + 1, width))
                sums[window, plane, i] = (lower[right] - lower[left]) - (upper[right] - upper[left])


@compile_kernel
def _fill_summed_areas(
    red: np.ndarray,
    nir: np.ndarray,
    is_plant: np.ndarray,
    weights: np.ndarray,
    padding: int,
    levels: np.ndarray,
    table: np.ndarray,
) -> None:
    """Fill `table` with the summed-area tables of the plants' quantised brightness and of their count.

    The image is preceded by ``padding + 1`` rows and columns of zeros, and followed by `padding`. A sum may overflow,
    since a window's sum is a difference of them that does not. `levels` is a buffer of zeros for one row.
    """
    f32 = np.float32
    red_weight = weights[0]
    nir_weight = weights[1]
    brightness = levels[0, padding + 1 :]
    counts = levels[1, padding + 1 :]
    table[:, : padding + 1] = 0
    for row in range(len(is_plant) + padding):
        if row < len(is_plant):
            for x in range(is_plant.shape[1]):
                level = min(max(red_weight * red[row, x] + nir_weight * nir[row, x], f32(1)), f32(_MAX_BRIGHTNESS))
                brightness[x] = np.int32(level if is_plant[row, x] else f32(0))
                counts[x] = is_plant[row, x]
        else:
            levels[:] = 0
        for plane in range(2):
            line = levels[plane]
            above = table[plane, row + padding]
            target = table[plane, row + padding + 1]
            row_sum = np.uint64(0)
            for x in range(len(line)):
                row_sum += line[x]
                target[x] = above[x] + row_sum


@compile_kernel
def _fill_contrast(
    table: np.ndarray, top: int, left: int, radii: tuple[int, int], sums: np.ndarray, contrast: np.ndarray
) -> None:
    """Fill `contrast`, whose first pixel is at (`top`, `left`) of the padded image, from its summed-area `table`.

    `sums` is a buffer of (window, plane, column) for one row. The two means are cross-multiplied by the counts.
    """
    f32 = np.float32
    for row in range(len(contrast)):
        for window in range(2):
            radius = radii[window]
            for plane in range(2):
                upper_left = table[plane, top + row - radius, left - radius :]
                lower_left = table[plane, top + row + radius + 1, left - radius :]
                upper_right = upper_left[2 * radius + 1 :]
                lower_right = lower_left[2 * radius + 1 :]
                target = sums[window, plane]
                for x in range(len(target)):
                    target[x] = np.int32(lower_right[x] - lower_left[x] - upper_right[x] + upper_left[x])
        for x in range(contrast.shape[1]):
            local = sums[0, 0, x] * sums[1, 1, x]
            background = sums[1, 0, x] * sums[0, 1, x]
            difference = f32(2) * (local - background) / max(local + background, f32(1))
            contrast[row, x] = min(max(difference, f32(_MIN_CONTRAST)), f32(_MAX_CONTRAST))


@compile_kernel
def _remove_tint(
    values: np.ndarray,
    top: int,
    left: int,
    contrast: np.ndarray,
    slopes: np.ndarray,
    offsets: np.ndarray,
    corrected: np.ndarray,
) -> None:
    """Fill `corrected` with the `values` from (`top`, `left`), times ``offset * exp(-slope * contrast)``.

    The exponential is a Padé approximant, which vectorises.
    """
    two = np.float32(2)
    for row in range(len(contrast)):
        contrasts = contrast[row]
        for band in range(len(values)):
            source = values[band, top + row, left:]
            target = corrected[band, row]
            slope = slopes[band]
            offset = offsets[band]
            for x in range(len(target)):
                target[x] = source[x] * offset * (two - slope * contrasts[x]) / (two + slope * contrasts[x])
