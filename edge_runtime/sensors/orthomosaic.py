"""Opens an orthomosaic or another calibrated raster as a scene, from one file or from one file for each band."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydantic import PositiveFloat, ValidationError

from edge_runtime.core.bands import BAND_LETTERS, Band, assign_band_names, is_spectrum, parse_band
from edge_runtime.core.diagnostics import DiagnosticType, Severity, format_diagnostics, restore_diagnostics
from edge_runtime.core.errors import BandError, InputError, prefix_errors
from edge_runtime.core.jit import compile_kernel
from edge_runtime.core.resampling import with_default_pixel_size
from edge_runtime.core.scene import Grid, OverlapObservations, Scene, SceneMetadata
from edge_runtime.core.strict_model import StrictModel, format_validation_error
from edge_runtime.core.windows import Window
from edge_runtime.io.raster.raster_file import IGNORED_BAND_LABELS, Layer, RasterFile, enable_spools
from edge_runtime.sensors.cameras.registry import complete_bands
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.overlaps_tag import OVERLAPS_TAG, parse_overlaps
from edge_runtime.sensors.radiometry.plausibility import (
    MAX_REFLECTANCE,
    MIN_REFLECTANCE,
    check_band_order,
    describe_scale_error,
    detect_low_canopy_nir,
)
from edge_runtime.sensors.radiometry.stitchers import infer_calibration_metadata

METADATA_TAG = "SPADMAP_SCENE"
SOURCE_TAG = "SPADMAP_SOURCE"  # names the scene in place of its file
SUMMARY_TAG = "SPADMAP_SUMMARY"
_GRID_TOLERANCE = 0.05  # pixels, between the corners of the band files of one mosaic
# A flight's nominal pixel size differs from the size on the ground by UTM's scale, at most 0.1 %, and by its rounding.
# The stored one is kept, since the width of the support in pixels could otherwise change.
_PIXEL_SIZE_TOLERANCE = 0.002
_PROBE_BAND_COUNT = 16  # about this many bands of a spectrum are sampled to infer the scale of the values
_BAND_IN_FILE_NAME = re.compile(
    r"(?:^|[ _.-])((?:red[ _-]?edge|blue|green|red|nir)(?:[ _-]?[4-9]\d\d(?:nm)?$)?|\d{3,4}nm|(?<=_)(?:b|g|r|re)$)"
    r"(?=$|[ _.-])",
    re.IGNORECASE,
)

LEVEL_UNKNOWN = DiagnosticType(
    "level-unknown",
    Severity.CAUTION,
    "the plants reflect only {nir:.2g} in NIR, so the level is unknown; give --scale if you know it",
)


class CalibrationRecord(StrictModel):
    """The metadata that `calibrate` stores in its output, so that the file keeps the scene's calibration state.

    Without it, a scene that supports only a ranking would be mapped in SPAD after being saved.
    """

    format: int = 1
    origin: SceneMetadata
    pixel_size: PositiveFloat | None
    codes: tuple[str, ...] = ()  # one for each of `origin.cautions`; older releases wrote none

    @classmethod
    def from_scene(cls, scene: Scene, band_order: Sequence[int]) -> CalibrationRecord:
        """Return the record of `scene`, for a copy whose bands are the scene's `band_order`."""
        metadata = scene.metadata
        return cls(
            origin=replace(metadata, dead_bands=tuple(map(band_order.index, metadata.dead_bands))),
            pixel_size=scene.grid.pixel_size,
            codes=tuple(caution.code for caution in metadata.cautions),
        )

    def restore_metadata(self, source: str) -> SceneMetadata:
        """Return `origin` with the name `source`, and with the codes of its cautions."""
        cautions = restore_diagnostics(format_diagnostics(self.origin.cautions), self.codes, Severity.CAUTION)
        return replace(self.origin, source=source, cautions=cautions)


def parse_band_from_file_name(path: Path) -> Band | None:
    """Return the last band in a file name such as `field_reflectance_red edge.tif` or `result_NIR.tif`, or None."""
    names = _BAND_IN_FILE_NAME.findall(path.stem)
    return parse_band(BAND_LETTERS.get(names[-1].lower(), names[-1])) if names else None


def strip_band_from_file_name(path: Path) -> str:
    """Return the stem of `path` without its band, or the name of its directory if nothing else remains."""
    return _BAND_IN_FILE_NAME.sub("", path.stem).strip(" _.-") or path.absolute().parent.name


class RasterScene(Scene):
    """A scene read from the `layers` of one or more raster files on the same grid."""

    def __init__(
        self,
        layers: Sequence[Layer],
        bands: Sequence[Band],
        metadata: SceneMetadata,
        options: InputOptions,
        overlaps: OverlapObservations | None = None,
    ) -> None:
        self._layers = [layer for layer in layers if layer.band]
        self._alpha_layers = [layer for layer in layers if layer.is_alpha]
        self._scale = options.scale
        first_file = self._layers[0].file
        super().__init__(
            bands,
            first_file.grid,
            metadata,
            files=tuple(dict.fromkeys(layer.file.path for layer in layers)),
            overlaps=overlaps,
            stored_in_rows=first_file.is_striped,
            stored_in_tiles=not first_file.is_striped,
            sampling_threads=options.threads,
        )

    def read_window(self, window: Window, bands: Sequence[int]) -> np.ndarray:
        """Return the scaled values of `bands` in `window`, with NaN for masked, no-data and implausible pixels."""
        layers = [self._layers[band] for band in bands]
        file_values = {}
        for file in dict.fromkeys(layer.file for layer in layers):
            band_numbers = tuple(layer.band_number for layer in layers if layer.file is file)
            alpha_numbers = [alpha.band_number for alpha in self._alpha_layers if alpha.file is file]
            raw_values = file.read_window(window, [*band_numbers, *alpha_numbers])
            file_values[file] = raw_values[: len(band_numbers)]
            masks = list(raw_values[len(band_numbers) :])
            if file.has_mask:
                with file.acquire_dataset() as dataset:
                    masks.append(dataset.read_masks(1, window=window.ranges))
            _scale_to_reflectance(
                file_values[file].reshape(len(band_numbers), -1), *self._build_scaling_terms(file, band_numbers)
            )
            for mask in masks:
                np.copyto(file_values[file], np.float32("nan"), where=~(mask > 0))
        plane_iterators = {file: iter(band_values) for file, band_values in file_values.items()}
        values = (
            file_values[layers[0].file]
            if len(file_values) == 1
            else np.array([next(plane_iterators[layer.file]) for layer in layers])
        )
        if len(bands) > 1:
            _mask_zero_pixels(values.reshape(len(bands), -1))
        return values

    def _build_scaling_terms(self, file: RasterFile, band_numbers: Sequence[int]) -> tuple[np.ndarray, np.ndarray]:
        """Return the `scaling` and the `limits` of `_scale_to_reflectance` for `band_numbers` of `file`."""
        scaling = [
            (1 / self._scale, 0) if self._scale else (file.scales[number - 1], file.offsets[number - 1])
            for number in band_numbers
        ]
        max_value = np.finfo(np.float32).max if self.metadata.radiometry == "counts" else MAX_REFLECTANCE
        dtype_max = np.iinfo(file.dtype).max if file.dtype.kind in "iu" else np.nan
        limits = max_value, np.nan if file.nodata is None else file.nodata, dtype_max
        with np.errstate(over="ignore"):
            return np.array(scaling, np.float32), np.array(limits, np.float32)


@compile_kernel
def _scale_to_reflectance(values: np.ndarray, scaling: np.ndarray, limits: np.ndarray) -> None:
    """Scale `values` (band, pixel) in place by each band's (gain, offset) in `scaling`.

    `limits` contains the highest valid result, and two raw values that mean no data. Invalid pixels become NaN.
    """
    max_value, no_data, dtype_max = limits[0], limits[1], limits[2]
    for band in range(len(values)):
        plane = values[band]
        gain, offset = scaling[band, 0], scaling[band, 1]
        for i in range(len(plane)):
            value = plane[i] * gain + offset
            # This also catches unflagged markers such as -10000.
            is_plausible = (value > MIN_REFLECTANCE) & (value <= max_value)
            plane[i] = value if is_plausible & (plane[i] != no_data) & (plane[i] != dtype_max) else np.float32(np.nan)


@compile_kernel
def _mask_zero_pixels(values: np.ndarray) -> None:
    """Set the pixels that are zero in every band to NaN. Stitchers fill with zeros and may not declare it."""
    first_band = values[0]
    has_zeros = False
    for i in range(len(first_band)):  # this loop vectorises, and the next does not
        has_zeros |= first_band[i] == 0
    for i in range(len(first_band) if has_zeros else 0):
        if first_band[i] == 0:
            band = 1
            while band < len(values) and values[band, i] == 0:
                band += 1
            for masked_band in range(band if band == len(values) else 0):
                values[masked_band, i] = np.nan


def open_orthomosaic(paths: Sequence[Path], options: InputOptions) -> Scene:
    """Open one multi-band raster, or the band files of one mosaic, as a scene.

    If the values are not reflectance, the scene's `radiometry` is `counts` and its `calibration` is the error message.
    Raises InputError if the files differ in grid or are a map, and BandError if their bands cannot be identified.
    """
    files = [RasterFile(path) for path in paths]
    enable_spools(files)  # a map samples a scene, searches it and then maps it
    return open_rasters(files, options)


def open_rasters(files: Sequence[RasterFile], options: InputOptions) -> Scene:
    """Open `files`, which may be arrays in memory, as `open_orthomosaic` opens its paths."""
    options.reject_options(
        "an orthomosaic",
        "panel",
        "panel_region",
        "panel_reflectance",
        "height",
        "no_warp",
        "white_dark",
        "no_dark",
        "view_angle",
    )
    if options.light == "both":
        options.reject_options("an orthomosaic", "light")
    first_file = files[0]
    if SUMMARY_TAG in first_file.tags:
        raise InputError(f"{first_file.path} is a map, not an image of bands")
    for file in files[1:]:
        if not _is_same_grid(file.grid, first_file.grid):
            raise InputError(
                f"{file.path} and {first_file.path} are not on one grid; give the bands of one mosaic at a time"
            )
    source = first_file.path.stem if len(files) == 1 else strip_band_from_file_name(first_file.path)
    with prefix_errors(first_file.path if len(files) == 1 else source):
        layers = _identify_layers(files, options.bands)
        bands = complete_bands([layer.band for layer in layers if layer.band], options.camera)
        if METADATA_TAG in first_file.tags:
            return _restore_scene(files, layers, bands, source, options)
        is_close_range = is_spectrum(bands) and not first_file.grid.crs
        uncalibrated = RasterScene(
            layers, bands, SceneMetadata(source, "counts", "", close_range=is_close_range), options
        )
        return RasterScene(layers, bands, _infer_metadata(uncalibrated, files, options), options)


def _infer_metadata(uncalibrated: Scene, files: Sequence[RasterFile], options: InputOptions) -> SceneMetadata:
    """Return the metadata of a raster that `calibrate` did not write, from a sample of its values and its tags."""
    bands = uncalibrated.bands
    pixels = uncalibrated.sample_pixels(range(0, len(bands), 1 + len(bands) // _PROBE_BAND_COUNT))
    is_unscaled = not options.scale and any(file.dtype.kind in "iu" and file.scales[0] == 1 for file in files)
    is_level_trusted = options.scale or options.light == "panel"
    low_nir = None if is_unscaled or is_level_trusted else detect_low_canopy_nir(bands, pixels)
    if not low_nir and (problem := describe_scale_error(pixels, options.scale, is_unscaled)):
        return SceneMetadata(uncalibrated.metadata.source, "counts", problem)
    metadata = infer_calibration_metadata(uncalibrated, options.light, pixels, files[0].tags)
    if low_nir:
        metadata = replace(metadata, level_known=False, cautions=(*metadata.cautions, LEVEL_UNKNOWN(nir=low_nir)))
    if options.bands:
        check_band_order(bands, pixels)
    return metadata


def _is_same_grid(first: Grid, second: Grid) -> bool:
    if first.shape != second.shape or first.crs != second.crs or not first.transform or not second.transform:
        return (first.shape, first.crs, first.transform) == (second.shape, second.crs, second.transform)
    corners = ((0, 0), first.shape[::-1])
    return all(
        np.allclose(~first.transform @ second.transform @ corner, corner, rtol=0, atol=_GRID_TOLERANCE)
        for corner in corners
    )


def _restore_scene(
    files: Sequence[RasterFile], layers: Sequence[Layer], bands: Sequence[Band], source: str, options: InputOptions
) -> Scene:
    """Return the scene that `calibrate` stored in `files`."""
    options.reject_options("a file that calibrate wrote", "scale")
    tags = files[0].tags
    overlaps = None
    if OVERLAPS_TAG in tags and len(files) == 1:
        overlaps = parse_overlaps(tags[OVERLAPS_TAG], [layer.band_number - 1 for layer in layers if layer.band])
    try:
        record = CalibrationRecord.model_validate_json(tags[METADATA_TAG])
    except ValidationError as error:
        raise InputError(f"its calibration record cannot be read ({format_validation_error(error)})") from None
    scene = RasterScene(layers, bands, record.restore_metadata(tags.get(SOURCE_TAG, source)), options, overlaps)
    if scene.metadata.radiometry != "unstated":
        options.reject_options("a file that calibrate wrote", "light")
    elif options.light != "auto":
        scene = scene.copy_with(metadata=infer_calibration_metadata(scene, options.light, np.empty(0), {}))
    if record.pixel_size and math.isclose(record.pixel_size, scene.grid.pixel_size or 0, rel_tol=_PIXEL_SIZE_TOLERANCE):
        return scene.copy_with(grid=replace(scene.grid, pixel_size=record.pixel_size))
    return with_default_pixel_size(scene, record.pixel_size)


def _identify_layers(files: Sequence[RasterFile], bands_option: str | None) -> list[Layer]:
    """Return the layers with their bands, from --bands, the file's labels or its name, but never from their order."""
    layers = []
    for file in files:
        file_layers = list(file.layers)
        if len(files) > 1 and not file_layers[0].band and len(file_layers) <= 2:
            file_layers[0] = replace(file_layers[0], band=parse_band_from_file_name(file.path))
        # Some stitchers add an alpha band and do not flag it.
        if len(files) > 1:
            expected_count = 1
        elif bands_option:
            expected_count = len(bands_option.split(","))
        else:
            expected_count = sum(bool(layer.band) for layer in file_layers)
        if (
            0 < expected_count == len(file_layers) - 1
            and not file_layers[-1].band
            and file.has_alpha_values(len(file_layers))
        ):
            file_layers[-1] = replace(file_layers[-1], is_alpha=True)
        layers += file_layers
    if bands_option:
        return _assign_bands(layers, [label.strip().lower() for label in bands_option.split(",")])
    unidentified_layers = [
        layer for layer in layers if not (layer.band or layer.is_alpha or layer.file.is_ignored_band(layer.band_number))
    ]
    if unidentified_layers:
        subject = (
            f"which band {unidentified_layers[0].file.path.name} is"
            if len(files) > 1
            else f"which of its {len(layers)} bands is which"
        )
        raise BandError(
            f"the input does not say {subject}; give their order with --bands, "
            "such as --bands blue,green,red,rededge,nir"
        ).with_options("bands")
    if not any(layer.band for layer in layers):
        raise BandError("the input has no spectral band")
    return layers


def _assign_bands(layers: Sequence[Layer], labels: Sequence[str]) -> list[Layer]:
    """Return `layers` with the bands that the `labels` of --bands give them. Alpha layers need not be listed."""
    labelled_layers = layers if len(labels) == len(layers) else [layer for layer in layers if not layer.is_alpha]
    if len(labels) != len(labelled_layers):
        raise BandError(
            f"--bands lists {len(labels)} bands, but the input has {len(labelled_layers)}; "
            "write skip for one to leave out"
        ).with_options("bands")
    assigned_layers = [layer for layer in layers if layer not in labelled_layers]
    for layer, label in zip(labelled_layers, labels, strict=True):
        band = parse_band(label)
        if band is None and label not in {*IGNORED_BAND_LABELS, "alpha"}:
            raise BandError(
                f"--bands: {label!r} is not blue, green, red, rededge, nir, a wavelength in nm, alpha or skip"
            ).with_options("bands")
        if band and layer.band:
            if assign_band_names([band])[0].name != assign_band_names([layer.band])[0].name:
                raise BandError(
                    f"--bands calls band {layer.band_number} of {layer.file.path.name} {band}, but it is labelled "
                    f"{layer.band}; correct --bands or leave it out"
                ).with_options("bands")
            band = band if band.wavelength else layer.band
        assigned_layers.append(Layer(layer.file, layer.band_number, band, label == "alpha"))
    if not any(layer.band for layer in assigned_layers):
        raise BandError("--bands names no spectral band").with_options("bands")
    return assigned_layers
