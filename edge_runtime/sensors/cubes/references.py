"""Flat-field correction from white and dark references: ``reflectance = (raw - dark) * gain``."""

from dataclasses import dataclass
from functools import cached_property

import cv2
import numpy as np

from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.windows import Window, make_tiles
from edge_runtime.sensors.cubes.files import CubeFile
from edge_runtime.sensors.cubes.scaling import find_scaling_mismatch

UNLIT_FRACTION = 0.5  # of the brightest column
DIM_BAND_FRACTION = 0.01  # of the brightest band
MAX_CLIPPED_COLUMN_FRACTION = 0.1
_MIN_TILE_BRIGHTNESS_FRACTION = 0.9  # of a column's peak, from which a pixel is on the white tile
_MIN_TILE_LINE_FRACTION = 0.95  # of the lines, which the tile must cover to serve as a whole-frame reference
_MIN_EDGELESS_FRACTION = 0.995  # of the lit columns' pixels, above which the tile has no edge in the scan
_MIN_PIXEL_SIGNAL_FRACTION = 0.2  # of the band's median white signal; a pixel with less is invalid
_MAX_WAVELENGTH_DIFFERENCE = 0.5  # nm, between a scan and its reference
_SATURATION_FRACTION = 0.999  # of the sensor's full scale
_MIN_PEAK_COUNT = 100  # a lower peak is not taken as integer counts
_MAX_FRAME_VALUES = 60_000_000
_WINDOW_VALUE_COUNT = 4_000_000  # read at a time while a reference is averaged

WHITE_PARTLY_UNLIT = DiagnosticType(
    "white-partly-unlit",
    Severity.CAUTION,
    "the white reference leaves {fraction:.0%} of the width unlit, so that part has no values",
)
WHITE_SATURATED = DiagnosticType(
    "white-saturated",
    Severity.CAUTION,
    "the white reference is saturated in {band_count} band(s), which have no values",
)
EXPOSURE_UNSTATED = DiagnosticType(
    "exposure-unstated",
    Severity.CAUTION,
    "only one of the scan and its white reference states an exposure; they are taken as equal",
)


@dataclass(frozen=True)
class FlatFieldCorrection:
    """The terms of ``reflectance = (raw - dark) * gain``. Raw values from `saturation` on are invalid.

    `dark`, `gain` and `is_valid` are (band, 1, sample) for a line scanner, and (band, line, sample) for a frame camera.
    """

    dark: np.ndarray
    gain: np.ndarray
    is_valid: np.ndarray
    saturation: float
    cautions: tuple[Diagnostic, ...]

    @property
    def dead_bands(self) -> np.ndarray:
        """Whether each band has no valid pixel."""
        return np.asarray(~self.is_valid.any(axis=(1, 2)))

    @cached_property
    def masked_gain(self) -> np.ndarray:
        """`gain`, with NaN where `is_valid` is False."""
        return np.where(self.is_valid, self.gain, np.float32("nan"))


def compute_flat_field_correction(
    cube: CubeFile,
    white: CubeFile,
    dark: CubeFile | None,
    white_dark: CubeFile | None,
    panel_reflectance: float,
    max_raw_value: float,
) -> FlatFieldCorrection:
    """Compute the dark level and the gain that convert a cube's raw values to reflectance.

    Parameters
    ----------
    cube : CubeFile
        The scan.
    white : CubeFile
        A scan of the white tile. Only the pixels on the tile are used.
    dark : CubeFile or None
        The dark reference, or None if it is subtracted already.
    white_dark : CubeFile or None
        A dark reference at the exposure of `white`. By default, `dark` is used.
    panel_reflectance : float
        The tile's reflectance, as a fraction.
    max_raw_value : float
        The largest value in a sample of `cube`, from which the sensor's bit depth is inferred.

    Returns
    -------
    FlatFieldCorrection
        Unlit columns, and saturated or dim bands, are invalid in it.

    Raises
    ------
    InputError
        If a reference does not match `cube`, or `white` is no brighter than the dark level.
    """
    for reference in filter(None, (white, dark, white_dark)):
        _check_reference(cube, reference)
    dark_level = np.zeros((1, 1, 1), np.float32)
    if dark:
        dark_level, _ = _average_reference(dark, _is_frame(dark, cube))
    white_image = read_brightness_image(white)
    if dark:
        white_image = white_image - dark_level[_select_probe_bands(dark)].mean()
    tile_mask = _find_tile(white_image)
    # If the tile covers only some lines, their mean is the reference for all lines.
    as_frame = _is_frame(white, cube) and float(tile_mask.any(axis=1).mean()) > _MIN_TILE_LINE_FRACTION
    white_level, white_peak = _average_reference(white, as_frame, tile_mask)
    # The dark is mostly a fixed offset, so it is not scaled by exposure.
    white_dark_level = dark_level
    if white_dark:
        white_dark_level, _ = _average_reference(white_dark, _is_frame(white_dark, cube))
    white_signal = white_level - (white_dark_level if as_frame else white_dark_level.mean(axis=1, keepdims=True))
    if not np.percentile(white_signal, 90) > 0:
        raise InputError(
            f"{white.path} is no brighter than {dark.path if dark else 'zero'}; are --white and --dark swapped?"
        )
    saturation = _infer_saturation_level(cube, max(float(white_peak.max()), max_raw_value))
    exposure_ratio, cautions = _compute_exposure_ratio(cube, white)
    is_lit = _find_lit_columns(white_signal.mean(axis=0))
    band_levels = np.median(white_signal[:, is_lit], axis=1)
    is_clipped = np.broadcast_to(white_peak >= saturation, white_signal.shape)
    is_saturated_band = is_clipped[:, is_lit].mean(axis=1) > MAX_CLIPPED_COLUMN_FRACTION
    is_valid_band = (band_levels > DIM_BAND_FRACTION * band_levels.max()) & ~is_saturated_band
    if not is_lit.all():
        cautions.append(WHITE_PARTLY_UNLIT(fraction=float(1 - is_lit.mean())))
    if is_saturated_band.any():
        cautions.append(WHITE_SATURATED(band_count=int(is_saturated_band.sum())))
    with np.errstate(divide="ignore", invalid="ignore"):
        gain = (panel_reflectance * exposure_ratio[:, None, None] / white_signal).astype(np.float32)
    is_valid = (
        is_lit
        & ~is_clipped
        & is_valid_band[:, None, None]
        & (white_signal > _MIN_PIXEL_SIGNAL_FRACTION * band_levels[:, None, None])
    )
    dark_level, gain, is_valid = map(np.ascontiguousarray, np.broadcast_arrays(dark_level, gain, is_valid))
    return FlatFieldCorrection(dark_level, gain, is_valid, saturation, tuple(cautions))


def _check_reference(cube: CubeFile, reference: CubeFile) -> None:
    """Raise InputError unless `reference` has the size, wavelengths, scaling and gain of `cube`."""
    reference_size, cube_size = (
        f"{file.grid.shape[1]} samples by {file.band_count} bands" for file in (reference, cube)
    )
    if reference_size != cube_size:
        raise InputError(
            f"{reference.path} has {reference_size}, but {cube.path.name} has {cube_size}; "
            "use the references of this scan"
        )
    band_pairs = zip(cube.bands, reference.bands, strict=True) if cube.bands and reference.bands else ()
    if max((abs(first.centre - second.centre) for first, second in band_pairs), default=0) > _MAX_WAVELENGTH_DIFFERENCE:
        raise InputError(
            f"{reference.path} has other wavelengths than {cube.path.name}; use the references of this scan"
        )
    with prefix_errors(cube.path):
        if entry := find_scaling_mismatch(cube.header, reference.header):
            raise InputError(f"its header's {entry!r} or offsets differ from those of {reference.path.name}")
    gains = {file.header.entries["gain"] for file in (cube, reference) if "gain" in file.header.entries}
    if len(gains) > 1:
        raise InputError(f"{reference.path} was taken at another gain than {cube.path.name}; take it again at the same")


def _is_frame(reference: CubeFile, cube: CubeFile) -> bool:
    """Return whether `reference` is a whole frame. A frame camera writes BSQ, with references of the cube's shape."""
    return cube.header.entries.get("interleave", "").lower() == "bsq" and reference.grid.shape == cube.grid.shape


def _select_probe_bands(reference: CubeFile) -> list[int]:
    """Return the indices of up to three bands in the middle of the range, where a lamp is bright."""
    return sorted({reference.band_count * eighths // 8 for eighths in (3, 4, 5)})


def read_brightness_image(reference: CubeFile) -> np.ndarray:
    """Return the mean of a few central bands of `reference` as (line, sample), with 0 for NaN."""
    return np.nan_to_num(
        reference.read_window(Window.from_shape(reference.grid.shape), _select_probe_bands(reference)).mean(axis=0)
    )


def _find_tile(image: np.ndarray) -> np.ndarray:
    """Return the mask of the white tile in `image`. A scan may start before the tile and end after it."""
    smoothed: np.ndarray = cv2.blur(image, (1, 3))
    peaks = smoothed.max(axis=0)
    is_lit = peaks > UNLIT_FRACTION * peaks.max()
    tile_mask = (smoothed >= _MIN_TILE_BRIGHTNESS_FRACTION * peaks) & is_lit
    # Without light, or without an edge beyond the lamp's own non-uniformity, use all lines of the lit columns.
    if not is_lit.any() or (smoothed >= UNLIT_FRACTION * peaks)[:, is_lit].mean() > _MIN_EDGELESS_FRACTION:
        return np.broadcast_to(is_lit, image.shape)
    eroded_mask = cv2.erode(tile_mask.view(np.uint8), np.ones((5, 1), np.uint8)) > 0  # exclude the tile's blurred edge
    return np.where(eroded_mask.any(axis=0), eroded_mask, tile_mask)


def _average_reference(
    reference: CubeFile, as_frame: bool, mask: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the maximum of each column over the lines in `mask`, or over all lines if it has none.

    Both are (band, 1, sample). If `as_frame`, both are the whole frame instead.
    """
    lines, samples = reference.grid.shape
    bands = range(reference.band_count)
    if as_frame:
        if lines * samples * len(bands) > _MAX_FRAME_VALUES:
            raise InputError(f"{reference.path}: a whole-frame reference is limited to {_MAX_FRAME_VALUES:,} values")
        frame = reference.read_window(Window.from_shape(reference.grid.shape), bands)
        return frame, frame
    mask = np.ones((lines, samples), bool) if mask is None else mask | ~mask.any(axis=0)
    total = np.zeros((len(bands), 1, samples))
    peak = np.zeros((len(bands), 1, samples), np.float32)
    window_lines = max(1, _WINDOW_VALUE_COUNT // (samples * len(bands)))
    for window in make_tiles(reference.grid.shape, (window_lines, samples)):
        values = reference.read_window(window, bands) * mask[window.slices]
        total += values.sum(axis=1, keepdims=True, dtype=float)
        peak = np.maximum(peak, values.max(axis=1, keepdims=True))
    return (total / mask.sum(axis=0)).astype(np.float32), peak


def _infer_saturation_level(cube: CubeFile, max_value: float) -> float:
    """Return the lowest saturated value. It follows the sensor's bit depth, such as 12 bits in a 16-bit file."""
    inferred_depth = next((bits for bits in (8, 10, 12, 14, 16) if max_value < 2**bits), None)
    bit_depth = cube.header.parse_float("bit depth") or inferred_depth
    full_scale = cube.header.parse_float("ceiling")
    if not full_scale:
        full_scale = 2 ** min(bit_depth, 64) - 1 if bit_depth and max_value > _MIN_PEAK_COUNT else np.inf
    # A peak of exactly 1 means counts that were divided by their full scale.
    return _SATURATION_FRACTION * (1 if max_value == 1 else full_scale)


def _compute_exposure_ratio(cube: CubeFile, white: CubeFile) -> tuple[np.ndarray, list[Diagnostic]]:
    """Return the exposure of `white` over that of `cube`, or 1 unless both state one, and any caution."""
    cube_exposure = cube.header.exposure
    white_exposure = white.header.exposure
    if cube_exposure is not None and white_exposure is not None:
        return white_exposure / cube_exposure, []
    has_single_exposure = cube_exposure is not None or white_exposure is not None
    return np.ones(1), [EXPOSURE_UNSTATED()] if has_single_exposure else []


def _find_lit_columns(profile: np.ndarray) -> np.ndarray:
    """Return the mask of the lit columns of `profile`, without the blurred edge, which would read too bright."""
    is_lit = profile > UNLIT_FRACTION * profile.max()
    kernel_width = 2 * (profile.shape[1] // 100) + 1
    # Close the gaps of isolated dead columns, so that they are not eroded like the panel's edge.
    panel_mask = cv2.morphologyEx(is_lit.astype(np.uint8), cv2.MORPH_CLOSE, np.ones((1, 5), np.uint8))
    eroded_mask = is_lit & (cv2.erode(panel_mask, np.ones((1, kernel_width), np.uint8)) > 0)
    return eroded_mask if eroded_mask.any() else is_lit
