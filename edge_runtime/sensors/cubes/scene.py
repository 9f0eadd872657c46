"""Opens a hyperspectral cube as a scene, calibrated by its references or by its header's scaling."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from edge_runtime.core.bands import Band, is_spectrum, parse_band_list
from edge_runtime.core.diagnostics import Diagnostic, DiagnosticType, Severity
from edge_runtime.core.errors import BandError, InputError, prefix_errors
from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.scene import MaskedStrip, Scene, SceneMetadata, split_cached_strips
from edge_runtime.core.segments import (
    SEGMENT_LENGTH,
    Runs,
    broadcast_to_segment,
    load_segment,
    prefetch_value,
    select_equal,
    store_segment,
)
from edge_runtime.core.vectors import select_greater
from edge_runtime.core.windows import Window
from edge_runtime.sensors.cameras.registry import complete_bands
from edge_runtime.sensors.cubes.files import CubeFile, StoredLines, open_cube_file
from edge_runtime.sensors.cubes.reference_names import find_reference_file
from edge_runtime.sensors.cubes.references import (
    FlatFieldCorrection,
    compute_flat_field_correction,
    read_brightness_image,
)
from edge_runtime.sensors.cubes.scaling import Scaling, find_scaling_mismatch, parse_header_scaling
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.radiometry.panel import parse_reflectance
from edge_runtime.sensors.radiometry.plausibility import MAX_REFLECTANCE, MIN_REFLECTANCE, describe_scale_error
from edge_runtime.sensors.radiometry.stitchers import infer_calibration_metadata

_REFERENCES_ADVICE = "give its references with --white and --dark"
_PROBE_BAND_COUNT = 8  # about this many bands are sampled to infer the scale of the values
# A float scan is already reflectance if its peak is under the first, and its white's peak is the second times as high.
_MAX_FRACTION_VALUE = 10 * MAX_REFLECTANCE
_MIN_WHITE_TO_SCAN_RATIO = 30
_MAX_COUNT = float(np.finfo(np.float32).max)  # every finite count is valid

WHITE_NOT_APPLIED = DiagnosticType(
    "white-not-applied", Severity.CAUTION, "{file} was not applied: the scan is reflectance already, as {reason}"
)
BYTE_ORDER_ASSUMED = DiagnosticType(
    "byte-order-assumed", Severity.CAUTION, "the header states no byte order; little-endian is assumed"
)


class CubeScene(Scene):
    """A cube as a scene. Only the requested bands are read, and `correction` is applied to them."""

    def __init__(
        self,
        file: CubeFile,
        bands: Sequence[Band],
        metadata: SceneMetadata,
        correction: FlatFieldCorrection | None = None,
        reference_files: Sequence[Path] = (),
    ) -> None:
        super().__init__(bands, file.grid, metadata, files=(*file.files, *reference_files), stored_in_rows=True)
        self.correction = correction
        self._applied_correction = correction or _make_scaling_correction(file, Scaling.from_full_scale(1))
        self._file = file
        self._no_data = file.header.parse_float("data ignore value")

    def read_window(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        """Return the corrected values of `bands` in `window`, with NaN for invalid and saturated pixels."""
        return self._read_corrected(window, bands, self._applied_correction.saturation)

    def read_with_saturated(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        """Return the values as `read_window` does, but keep saturated pixels."""
        return self._read_corrected(window, bands, np.inf)

    def iter_masked_strips(
        self, window: Window, mask: np.ndarray, bands: Sequence[int], plane_bands: Sequence[int]
    ) -> Iterator[MaskedStrip]:
        """Yield the strips of `window`. Outside `mask`, only the values of `plane_bands` are read."""
        saturation = self._applied_correction.saturation
        for part, stored in self._file.iter_stored_lines(window, [*bands, *plane_bands]):
            part_mask = mask[part.to_relative(window).slices]
            planes = np.empty((len(plane_bands), *part.shape), np.float32)
            plane_lines = stored.select_lines(0, slice(len(bands), None))
            self._correct_lines(plane_lines, part, plane_bands, saturation, planes, top=0)
            mean_row_pixel_count = math.ceil(np.count_nonzero(part_mask) / len(part_mask))
            for strip in split_cached_strips(part, mean_row_pixel_count * len(bands)):
                rows, _ = strip.to_relative(part).slices
                runs = Runs.from_mask(part_mask[rows])
                pixels = np.empty((len(bands), runs.lengths.sum()), np.float32)
                lines = stored.select_lines(rows.start, slice(len(bands)))
                self._correct_runs(lines, strip, runs, bands, saturation, pixels, first_pixel=0)
                yield MaskedStrip(strip, pixels, planes[:, rows])

    def _read_corrected(self, window: Window, bands: Sequence[int], saturation: float) -> np.ndarray:
        values = np.empty((len(bands), *window.shape), np.float32)
        for part, stored in self._file.iter_stored_lines(window, bands):
            self._correct_lines(stored, part, bands, saturation, values, top=part.top - window.top)
        return values

    def _correct_lines(
        self, lines: StoredLines, part: Window, bands: Sequence[int], saturation: float, planes: np.ndarray, top: int
    ) -> None:
        """Write the corrected `lines` of `part` to the (band, row, column) `planes`, from the row `top` on."""
        pixels = planes.reshape(len(bands), planes[:1].size)
        self._correct_runs(lines, part, Runs.from_shape(part.shape), bands, saturation, pixels, top * planes.shape[2])

    def _correct_runs(
        self,
        lines: StoredLines,
        window: Window,
        runs: Runs,
        bands: Sequence[int],
        saturation: float,
        pixels: np.ndarray,
        first_pixel: int,
    ) -> None:
        """Write the corrected `runs` of the `lines` of `window` to (band, pixel) `pixels`, from `first_pixel` on."""
        is_counts = self.metadata.radiometry == "counts"
        no_data = np.nan if self._no_data is None else self._no_data
        low, high = (-_MAX_COUNT, _MAX_COUNT) if is_counts else (MIN_REFLECTANCE, MAX_REFLECTANCE)
        correction = self._applied_correction
        band_count, line_count, sample_count = correction.dark.shape
        reference_starts = runs.columns + window.left
        if line_count > 1:
            reference_starts += (runs.rows + window.top) * sample_count
        _apply_correction(
            *lines.locate_runs(runs),
            lengths=runs.lengths,
            bands=np.array(bands, np.int64),
            dark=correction.dark.reshape(band_count, -1),
            gain=correction.masked_gain.reshape(band_count, -1),
            reference_starts=reference_starts,
            limits=np.array([no_data, saturation, low, high], np.float32),
            pixels=pixels,
            pixel_starts=first_pixel + runs.packed_starts,
        )
        if not set(self.metadata.dead_bands).isdisjoint(bands):
            pixels[np.isin(bands, self.metadata.dead_bands)] = np.nan


def _make_scaling_correction(file: CubeFile, scaling: Scaling) -> FlatFieldCorrection:
    """Return `scaling` as a correction of `file` whose dark level and gain are constant within each band."""
    _, sample_count = file.grid.shape
    gain, offset = (
        np.resize(term, (file.band_count, 1, 1)).astype(np.float32).repeat(sample_count, axis=2) for term in scaling
    )
    dark = -offset / np.where(gain, gain, 1)
    return FlatFieldCorrection(dark=dark, gain=gain, is_valid=gain > 0, saturation=np.inf, cautions=())


@compile_kernel
def _apply_correction(
    source: np.ndarray,
    band_offsets: np.ndarray,
    source_starts: np.ndarray,
    lengths: np.ndarray,
    bands: np.ndarray,
    dark: np.ndarray,
    gain: np.ndarray,
    reference_starts: np.ndarray,
    limits: np.ndarray,
    pixels: np.ndarray,
    pixel_starts: np.ndarray,
) -> None:
    """Fill runs of the (band, pixel) `pixels` with ``(raw - dark) * gain``, or NaN where that is invalid.

    Each run has a start in a band of `source`, in a row of `dark` and `gain`, and in a row of `pixels`.
    `limits` contains the no-data value, the saturation level, and the lowest and highest valid result.
    """
    no_data = broadcast_to_segment(limits[0])
    saturation = broadcast_to_segment(limits[1])
    low = broadcast_to_segment(limits[2])
    high = broadcast_to_segment(limits[3])
    nan = broadcast_to_segment(np.nan)
    for plane, band in enumerate(bands):
        band_offset = band_offsets[plane]
        # The processor does not prefetch short runs by itself.
        next_band_offset = band_offsets[min(plane + 1, len(bands) - 1)]
        darks = dark[band]
        gains = gain[band]
        target = pixels[plane]
        for run, length in enumerate(lengths):
            source_start = source_starts[run]
            reference_start = reference_starts[run]
            pixel_start = pixel_starts[run]
            for x in range(0, length, SEGMENT_LENGTH):
                prefetch_value(source, next_band_offset + source_start + x)
                raw = load_segment(source, band_offset + source_start + x)
                raw = select_equal(raw, no_data, nan, raw)
                raw = select_greater(saturation, raw, raw, nan)
                value = (raw - load_segment(darks, reference_start + x)) * load_segment(gains, reference_start + x)
                value = select_greater(low, value, nan, value)
                store_segment(target, pixel_start + x, select_greater(value, high, nan, value))


def open_cube(path: Path, options: InputOptions) -> CubeScene:
    """Open the cube at `path` as a scene.

    It is calibrated by the references that `options` names or that are in its directory, or else by the scaling in
    `options` or its header. If the values are not reflectance, the scene's `radiometry` is `counts` and its
    `calibration` is the error message.
    """
    options.reject_options("a cube", "panel", "panel_region", "height", "no_warp", "view_angle")
    file = open_cube_file(path)
    with prefix_errors(file.path):
        source = re.sub(r"\.(bil|bip|bsq|raw|cube)$", "", file.path.stem, flags=re.IGNORECASE)
        metadata = SceneMetadata(source, "counts", "", close_range=not file.grid.crs and not options.camera)
        bands = _resolve_bands(file, options)
        raw_scene = CubeScene(file, bands, metadata)
        good_band_flags = file.header.parse_band_values("bbl")
        is_dead_band = np.zeros(file.band_count, bool) if good_band_flags is None else good_band_flags == 0
    probe_bands = np.flatnonzero(~is_dead_band)[:: 1 + file.band_count // _PROBE_BAND_COUNT].tolist()
    if not probe_bands:
        raise InputError(f"{file.path}: its header marks every band as bad")
    pixels = raw_scene.sample_pixels(probe_bands)
    reference_files: list[Path] = []
    cube_correction: FlatFieldCorrection | None
    cautions: list[Diagnostic] = []
    references = _open_references(file, options, float(pixels.max(initial=0)), cautions)
    if references:
        white, dark, white_dark = references
        options.reject_options("a cube with references", "light", "scale")
        reference_files = [path for reference in references if reference for path in reference.files]
        panel_reflectance = parse_reflectance(options.panel_reflectance or "1")
        cube_correction = compute_flat_field_correction(
            file, white, dark, white_dark, panel_reflectance, float(pixels.max(initial=0))
        )
        is_dead_band |= cube_correction.dead_bands
        cautions += cube_correction.cautions
        calibration = "white and dark references" if dark else "white reference"
        metadata = replace(metadata, radiometry="reflectance", calibration=calibration)
    else:
        options.reject_options("a cube without --white", "panel_reflectance", "white_dark", "no_dark")
        with prefix_errors(file.path):
            scaling = Scaling.from_full_scale(options.scale) if options.scale else parse_header_scaling(file.header)
        cube_correction = scaling and _make_scaling_correction(file, scaling)
        scaled_scene = CubeScene(file, bands, metadata, cube_correction)
        scaled_pixels = scaled_scene.sample_pixels(probe_bands) if scaling else pixels
        problem = _describe_reflectance_error(file, scaled_pixels, bool(scaling), options)
        if problem:
            return CubeScene(file, bands, replace(metadata, calibration=problem), cube_correction)
        metadata = infer_calibration_metadata(scaled_scene, options.light, pixels, {})
    if file.header.entries and "byte order" not in file.header.entries and file.dtype.itemsize > 1:
        cautions.append(BYTE_ORDER_ASSUMED())
    metadata = replace(metadata, cautions=tuple(cautions), dead_bands=tuple(np.flatnonzero(is_dead_band).tolist()))
    return CubeScene(file, bands, metadata, cube_correction, reference_files)


def _resolve_bands(file: CubeFile, options: InputOptions) -> tuple[Band, ...]:
    bands = parse_band_list(options.bands.split(",")) if options.bands else file.bands
    if not bands:
        raise BandError(
            "the cube states no wavelengths; add them to its header, or list them with --bands"
        ).with_options("bands")
    if len(bands) != file.band_count:
        raise BandError(f"--bands lists {len(bands)} bands, but the cube has {file.band_count}").with_options("bands")
    if is_spectrum(bands):
        options.reject_options("a cube of many bands", "camera")
    return complete_bands(bands, options.camera)


def _open_references(
    file: CubeFile, options: InputOptions, max_raw_value: float, cautions: list[Diagnostic]
) -> tuple[CubeFile, CubeFile | None, CubeFile | None] | None:
    """Open the white, dark and white-dark references. Return None if the cube has none, or is calibrated already."""
    explicit_reference = options.white or options.dark
    if options.no_dark:
        options.reject_options("--no-dark", "dark", "white_dark")
    white_path = options.white or find_reference_file(file.path, "white")
    if not white_path:
        if options.dark or (
            not _describe_declared_reflectance(file, options) and find_reference_file(file.path, "dark")
        ):
            raise InputError(f"{file.path}: it has no white reference; {_REFERENCES_ADVICE}").with_options("white")
        return None
    white = open_cube_file(white_path)
    if reason := _describe_declared_reflectance(file, options) or _describe_scale_mismatch(file, white, max_raw_value):
        if explicit_reference:
            raise InputError(f"{file.path} is reflectance already, as {reason}; leave out --white and --dark")
        cautions.append(WHITE_NOT_APPLIED(file=white_path.name, reason=reason))
        return None
    if options.no_dark:
        return white, None, None
    dark_path = options.dark or find_reference_file(file.path, "dark")
    if not dark_path:
        raise InputError(
            f"{file.path}: it has no dark reference; give it with --dark, or --no-dark if it is subtracted already"
        ).with_options("dark", "no_dark")
    white_dark_path = options.white_dark or find_reference_file(file.path, "whitedark")
    return white, open_cube_file(dark_path), open_cube_file(white_dark_path) if white_dark_path else None


def _describe_declared_reflectance(file: CubeFile, options: InputOptions) -> str | None:
    """Return the reason if the file's name or --scale declares the cube to be reflectance, or None."""
    if file.path.stem.upper().startswith("REFLECTANCE"):
        return "its name says"
    return "--scale says" if options.scale else None


def _describe_scale_mismatch(file: CubeFile, white: CubeFile, max_raw_value: float) -> str | None:
    """Return the reason if `file` and `white` differ in scale, or None. Raw counts share their white's scale."""
    with prefix_errors(file.path):
        entry = find_scaling_mismatch(file.header, white.header)
    if entry and "reflectance" in entry and file.header.entries.keys() >= {entry} and entry not in white.header.entries:
        return f"its header's {entry!r} says"
    if (
        file.dtype.kind == "f"
        and max_raw_value < _MAX_FRACTION_VALUE
        and read_brightness_image(white).max() > _MIN_WHITE_TO_SCAN_RATIO * max_raw_value
    ):
        return "its values are fractions and the white's are counts"
    return None


def _describe_reflectance_error(
    file: CubeFile, pixels: np.ndarray, is_scaled: bool, options: InputOptions
) -> str | None:
    """Return the reason why the sampled `pixels` are not reflectance, or None if they may be."""
    description = f"{file.path.stem} {file.header.entries.get('description', '')}".lower()
    if re.search(r"radiance|(?<![a-z])rad(?![a-z])", description) and "refl" not in description and not options.scale:
        return f"its name or description says radiance; {_REFERENCES_ADVICE}, or --scale 1 if it is reflectance"
    has_unscaled_integers = file.dtype.kind in "iu" and (not is_scaled or options.scale == 1)
    problem = describe_scale_error(pixels, options.scale, has_unscaled_integers)
    return problem and problem.replace("calibrate counts first", f"for counts, {_REFERENCES_ADVICE}")
