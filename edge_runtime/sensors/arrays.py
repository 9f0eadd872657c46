"""Converts between a scene and a NumPy or xarray array. An array is opened by the rules for an orthomosaic."""

import json
import math
import zlib
from collections.abc import Sequence
from dataclasses import replace
from datetime import datetime
from typing import Any

import numpy as np

from edge_runtime.core.bands import is_spectrum
from edge_runtime.core.errors import BandError, InputError, prefix_errors
from edge_runtime.core.optional import DataArray, import_optional
from edge_runtime.core.scene import Grid, Scene, SceneMetadata
from edge_runtime.io.raster.array_raster import STRIPED_ATTRIBUTE, ArrayRaster
from edge_runtime.io.raster.xarray_grids import (
    build_coordinates,
    build_variable_encoding,
    read_stored_transform,
    read_time,
    read_times,
)
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.orthomosaic import METADATA_TAG, CalibrationRecord, open_rasters
from edge_runtime.sensors.overlaps_tag import build_overlap_tags
from edge_runtime.sensors.radiometry.plausibility import MAX_REFLECTANCE, MIN_REFLECTANCE, check_band_order

BOUNDS_ATTRIBUTE = "SPADMAP_BOUNDS"  # in degrees, for spectra that have lost the coordinates x and y
_CALIBRATION_COORDINATE = "calibration"
_CHECKSUM_COORDINATE = "calibration_checksum"
_SCENE_BAND_ATTRIBUTE = "SPADMAP_BAND"
_MAX_IMPLAUSIBLE_FRACTION = 0.25  # of a calibrated array's values; its file has none, and percent has nearly all


def open_array(values: np.ndarray, options: InputOptions, grid: Grid | None = None) -> Scene:
    """Open `values` (band, row, column), whose bands are ``options.bands``. Masked values have no data."""
    if not options.bands:
        raise BandError("an array does not say which band is which; give their order with --bands")
    band_count = len(options.bands.split(","))
    if values.ndim != 3 or len(values) != band_count:
        raise InputError(f"expected an array of ({band_count} bands, rows, columns), found {values.shape}")
    return open_rasters([ArrayRaster(values, grid or Grid((values.shape[1], values.shape[2])))], options)


def open_xarray(data: Any, options: InputOptions) -> Scene:
    """Open a DataArray or Dataset from `build_data_array`, from rioxarray, or with coordinates that label its bands."""
    with prefix_errors(type(data).__name__):
        raster = ArrayRaster.from_xarray(data)
        if not options.bands:
            check_band_coordinates(data)
    if _has_mixed_calibration(data):
        raster.tags.pop(METADATA_TAG, None)
    scene = open_rasters([raster], options)
    with prefix_errors(raster.path.stem):
        if "wavelength" in raster.tags and not all(band.wavelength for band in scene.bands):
            raise BandError(
                "its file states wavelengths, but rioxarray keeps only the first, and this array has lost the link to "
                "the file; start from spadmap.open_scene(path).to_xarray(), or give --camera or --bands in nm"
            )
        if not is_spectrum(scene.bands):  # labels do not move with the values if the bands are renumbered
            check_band_order(scene.bands, scene.sample_pixels(range(len(scene.bands))))
        if METADATA_TAG in raster.tags:
            _check_record_origin(data, CalibrationRecord.model_validate_json(raster.tags[METADATA_TAG]))
            scene = _update_record(scene, raster, data)
        if not options.date:
            check_time_coordinate(data)
    return scene.copy_with(metadata=replace(scene.metadata, captured_at=_resolve_time(data, scene.metadata)))


def read_array_metadata(array: Any) -> SceneMetadata | None:
    """Return the metadata of the scene that the DataArray `array` was derived from, or None if there is none.

    Arithmetic on two scenes drops their records. The result is then of unstated calibration, unless a panel calibrated
    both.
    """
    if METADATA_TAG in array.attrs:
        record = CalibrationRecord.model_validate_json(array.attrs[METADATA_TAG])
        _check_record_origin(array, record)
        metadata = record.origin
    elif _CALIBRATION_COORDINATE in array.coords and (array[_CALIBRATION_COORDINATE] == "reflectance").all():
        metadata = SceneMetadata("array", "reflectance", "a panel")
    elif _CALIBRATION_COORDINATE in array.coords or _has_mixed_calibration(array):
        metadata = SceneMetadata("array", "unstated", "not stated")
    else:
        return None
    if _has_mixed_calibration(array):
        metadata = replace(metadata, radiometry="unstated", fingerprint=None)
    return replace(metadata, captured_at=_resolve_time(array, metadata))


def check_band_coordinates(data: Any) -> None:
    """Raise `BandError` if `data` is from a scene and has lost its band labels.

    The scene's own labels cannot be restored, since nothing shows whether the user had replaced them.
    """
    if _has_scene_bands(data) and not {"wavelength", "band_name"} & set(data.coords):
        raise BandError(
            "the array has lost the coordinates wavelength and band_name, which xarray drops when an array is combined "
            "with one of its bands; select that band with drop=True, as in "
            "array.where(array.isel(band=3, drop=True) > 0.3), or give --bands"
        )


def check_time_coordinate(data: Any) -> None:
    """Raise `InputError` if `data` is from a scene with a date, and has lost the coordinate `time`."""
    if not _is_from_scene(data) or _has_mixed_calibration(data) or METADATA_TAG not in data.attrs or read_times(data):
        return
    if CalibrationRecord.model_validate_json(data.attrs[METADATA_TAG]).origin.captured_at:
        raise InputError(
            "the array has lost the coordinate time, as after drop=True or a mean over time, and its attributes may "
            "be of another day; keep that coordinate, or give --date"
        )


def _resolve_time(data: Any, metadata: SceneMetadata) -> datetime | None:
    """Return the capture time. A slice of a time series has its own coordinate, but the first image's `metadata`."""
    return read_time(data) or (None if _is_from_scene(data) else metadata.captured_at)


def _identify_record(record: CalibrationRecord) -> dict[str, str | int]:
    """Return the scalar coordinates that differ between two scenes if a map's unit, interval or verdict could."""
    details = record.model_dump_json(include={"origin": {"panel", "cautions"}})
    return {
        _CALIBRATION_COORDINATE: record.origin.fingerprint or record.origin.radiometry,
        _CHECKSUM_COORDINATE: zlib.crc32(details.encode()),
    }


def _is_from_scene(data: Any) -> bool:
    """Return whether `data` derives from `build_data_array`. An array of rioxarray may have a record too."""
    return _CALIBRATION_COORDINATE in data.coords or _has_scene_bands(data)


def _has_scene_bands(data: Any) -> bool:
    """Return whether `data` has the coordinate `band` of `build_data_array`, whose attributes outlive the others."""
    return "band" in data.coords and _SCENE_BAND_ATTRIBUTE in data.coords["band"].attrs


def _has_mixed_calibration(data: Any) -> bool:
    """Return whether `data` combines results of `build_data_array` whose calibrations differ.

    xarray then drops the conflicting coordinate, and keeps the grid mapping, the attributes of `band`, and the record
    of the first operand.
    """
    return _has_scene_bands(data) and "spatial_ref" in data.coords and _CALIBRATION_COORDINATE not in data.coords


def _check_record_origin(data: Any, record: CalibrationRecord) -> None:
    """Raise `InputError` if `record` is of another image. xarray concatenates coordinates, but not attributes."""
    if any(name in data.coords and (data[name] != value).any() for name, value in _identify_record(record).items()):
        raise InputError(
            "its attributes are of an image with another calibration or other cautions, as after xarray.concat; "
            "give each scene separately"
        )


def _update_record(scene: Scene, raster: ArrayRaster, data: Any) -> Scene:
    """Adjust the calibration record, which outlives arithmetic, a selection of bands and a change of resolution."""
    numbers = [layer.band_number for layer in raster.layers]
    sample = raster.read_sample(numbers)
    values = sample[np.isfinite(sample) & (sample > MIN_REFLECTANCE)]
    if values.size and np.mean(values > MAX_REFLECTANCE) > _MAX_IMPLAUSIBLE_FRACTION:
        raise InputError(
            f"its attributes say that it is calibrated reflectance, but its values reach {values.max():.3g}; "
            "scale it back to fractions from 0 to 1"
        )
    is_empty = ~np.isfinite(sample).any(axis=1)
    dead_bands = tuple(np.flatnonzero(is_empty).tolist()) if scene.metadata.dead_bands and not is_empty.all() else ()
    grid = scene.grid
    if grid.pixel_size and not raster.grid.pixel_size and "x" in data.coords and data.sizes["x"] > 1:
        stored_transform = read_stored_transform(data)
        step_ratio = abs(float(data["x"][1] - data["x"][0])) / math.hypot(stored_transform.a, stored_transform.d)
        grid = replace(grid, pixel_size=grid.pixel_size * round(step_ratio, 6))
    return scene.copy_with(grid=grid, metadata=replace(scene.metadata, dead_bands=dead_bands))


def build_data_array(scene: Scene, band_indices: Sequence[int], values: np.ndarray) -> DataArray:
    """Return `values`, which are the bands `band_indices` of `scene`, with the attributes that `open_xarray` reads."""
    bands = [scene.bands[index] for index in band_indices]
    metadata = scene.metadata
    record = CalibrationRecord.from_scene(scene, band_indices)
    coordinates = {
        **build_coordinates(scene.grid, metadata.captured_at),
        "band": ("band", np.arange(1, len(bands) + 1), {_SCENE_BAND_ATTRIBUTE: 1}),
        "band_name": ("band", [band.name or "" for band in bands]),
        "wavelength": ("band", [band.wavelength or np.nan for band in bands], {"units": "nm"}),
        "fwhm": ("band", [band.fwhm or np.nan for band in bands], {"units": "nm"}),
        **_identify_record(record),
    }
    attributes = {
        "source": metadata.source,
        METADATA_TAG: record.model_dump_json(),
        STRIPED_ATTRIBUTE: int(scene.is_striped),
        BOUNDS_ATTRIBUTE: json.dumps(scene.grid.compute_bounds()),
        **build_overlap_tags(scene.overlaps, band_indices),
    }
    array: DataArray = import_optional("xarray").DataArray(
        values, coordinates, ("band", "y", "x"), "reflectance", attributes
    )
    array.encoding = build_variable_encoding()
    return array
