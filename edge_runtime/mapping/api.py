"""Maps an in-memory array."""

import datetime
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from edge_runtime.core.errors import InputError
from edge_runtime.core.input_types import PathInput
from edge_runtime.core.strict_model import validate_keywords, validate_model
from edge_runtime.inputs.loading import apply_date_option
from edge_runtime.io.raster.xarray_grids import is_xarray
from edge_runtime.mapping.model_loading import load_model
from edge_runtime.mapping.options import MapOptions
from edge_runtime.mapping.plan import plan_map
from edge_runtime.mapping.planes import PLANE_COUNT
from edge_runtime.mapping.products import MapPass
from edge_runtime.mapping.summary import Summary
from edge_runtime.model.model import Model
from edge_runtime.model.spectra_conditions import check_light, parse_day, validate_position
from edge_runtime.model.spectra_input import list_band_labels, normalise_band_label
from edge_runtime.sensors.arrays import open_array, open_xarray, read_array_metadata
from edge_runtime.sensors.options import InputOptions
from edge_runtime.sensors.orthomosaic import METADATA_TAG


def map_array(
    reflectance: np.ndarray,
    bands: Sequence[str | float] | np.ndarray,
    model: Model | PathInput | None = None,
    *,
    camera: str | None = None,
    pixel_size: float | None = None,
    leaves: bool = False,
    light: Literal["panel", "sensor"] | None = None,
    position: Sequence[float] | None = None,
    date: datetime.date | str | None = None,
    mask: Literal["auto", "none"] | None = None,
    shade: Literal["auto", "none"] | None = None,
    weeds: Literal["auto", "keep"] | None = None,
    cloud_shadow: Literal["auto", "keep"] | None = None,
    support: str | int | None = None,
    engine: Literal["auto", "onnxruntime"] | None = None,
    provider: Sequence[str] | None = None,
    threads: int | None = None,
) -> tuple[np.ndarray, Summary]:
    """Map an array of reflectance, and return arrays.

    For a georeferenced map of an array, give `open_scene` its `crs` and `transform`, and call `map_images`.

    Parameters
    ----------
    reflectance : ndarray of shape (band, row, column)
        Reflectance, as fractions. Masked and NaN values have no data. A DataArray keeps its labels, which `bands` must
        not contradict, and the calibration, date and position that it states.
    bands : sequence of str or float
        The name, or the wavelength in nm or micrometres, of each band.
    model : Model or path, optional
        By default, a starter model is selected for `bands`.
    camera : str, optional
        The camera that supplies the wavelengths of named bands.
    pixel_size : float, optional
        In metres.
    leaves : bool
        Whether the image shows single leaves on a stage.
    light : {"panel", "sensor"}, optional
        Whether a panel or white reference calibrated the values, or a light sensor alone. By default, a panel.
    position : (float, float), optional
        The longitude and latitude of the image, in degrees.
    date : date or str, optional
        The day of the image. With `position`, it decides whether the model has its unit there, and its interval.
    mask, shade, weeds, cloud_shadow, support, engine, provider : optional
        As for `map_images`.
    threads : int, optional
        The number of worker threads.

    Returns
    -------
    planes : ndarray of shape (4, row, column)
        The estimate, uncertainty, flags and cover, as float32.
    summary : Summary
        The map's statistics and verdict.

    Raises
    ------
    InputError
        If the shape of `reflectance` does not match `bands`, or its values are not fractions.

    Examples
    --------
    >>> reflectance = spadmap.open_scene("orchard.tif").read()
    >>> bands = [560, 650, 730, 860]
    >>> planes, summary = spadmap.map_array(reflectance, bands, "field.onnx", pixel_size=0.06)
    >>> len(planes), summary.unit
    (4, 'SPAD')
    >>> planes, summary = spadmap.map_array(reflectance, bands, "field.onnx", pixel_size=0.06, position=(5.0, 52.0))
    >>> summary.ranking  # the model's readings are of another field
    True
    """
    options = validate_keywords(MapOptions, locals() | {"gsd": pixel_size})
    check_light(light)
    point = validate_position(position)
    has_record = _states_calibration(reflectance)
    labels = bands if isinstance(bands, str) else list(map(normalise_band_label, list_band_labels(bands)))
    keywords = {"bands": labels, "camera": camera, "date": parse_day(date, point)}
    input_options = validate_model(InputOptions, keywords | {"light": light or ("auto" if has_record else "panel")})
    if is_xarray(reflectance):
        scene = open_xarray(reflectance, input_options)
    else:
        scene = open_array(np.asanyarray(reflectance), input_options)
    if scene.metadata.radiometry == "counts":
        raise InputError("the array does not hold reflectance as fractions from 0 to 1; calibrate or scale it first")
    metadata = scene.metadata
    is_close_range = leaves or (has_record and metadata.close_range)
    scene = scene.copy_with(metadata=replace(metadata, close_range=is_close_range, position=point or metadata.position))
    scene = apply_date_option(scene, input_options)
    map_pass = MapPass(plan_map(scene, load_model(model, options), options))
    planes = np.full((PLANE_COUNT, *map_pass.plan.grid.shape), np.nan, np.float32)
    for window, block in map_pass.iter_blocks(threads):
        planes[:, *window.slices] = block
    return planes, map_pass.build_summary()


def _states_calibration(reflectance: Any) -> bool:
    """Return whether `reflectance` is a DataArray with a scene's record, or of scenes that no panel calibrated."""
    metadata = read_array_metadata(reflectance) if is_xarray(reflectance) else None
    return metadata is not None and (METADATA_TAG in reflectance.attrs or metadata.radiometry != "reflectance")
