"""A NumPy or xarray array in the role of a GeoTIFF, so that the same rules identify its bands and its calibration."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from edge_runtime.core.bands import Band, convert_to_nanometres, parse_band
from edge_runtime.core.errors import BandError, InputError
from edge_runtime.core.scene import Grid
from edge_runtime.core.windows import Window
from edge_runtime.io.raster.raster_file import IGNORED_BAND_LABELS, Layer, RasterFile
from edge_runtime.io.raster.xarray_grids import find_spatial_dimensions, read_grid

STRIPED_ATTRIBUTE = "SPADMAP_STRIPED"
_ARRAY_NAME = "array"
_WAVELENGTH_COORDINATES = ("wavelength", "wavelengths", "wl")
_SAMPLE_SIZE = 64  # pixels a side


class ArrayRaster(RasterFile):
    """An array of (band, row, column) that is read one window at a time, so that a lazy array stays lazy.

    It has no dataset, and no labels, tags or scaling until `from_xarray` sets them.
    """

    def __init__(self, values: Any, grid: Grid, name: str = _ARRAY_NAME) -> None:
        if values.dtype.kind not in "fiu":
            raise InputError(f"expected an array of real numbers, got {values.dtype}")
        self._values = values
        self.path = Path(f"{name}.tif")
        self.grid = grid
        self.dtype = np.dtype(values.dtype)
        self.tags: dict[str, str] = {}
        self.nodata = None
        self.scales = (1.0,) * len(values)
        self.offsets = (0.0,) * len(values)
        self.is_striped = False
        self.has_mask = False
        # By band number, which a selection of bands keeps.
        self._band_indices = {index + 1: index for index in range(len(values))}
        self._descriptions: dict[int, str] = {}
        self._bands: dict[int, Band | None] = {}
        self._saturated_value = np.inf

    @classmethod
    def from_xarray(cls, data: Any) -> ArrayRaster:
        """Return the raster of a DataArray, or of a Dataset that has one 3-D variable or a variable for each band.

        Raises
        ------
        InputError
            If the dimensions are not a band, y and x, or if the coordinates are not those of a regular grid.
        """
        array = _to_band_array(data)
        attributes = array.attrs
        raster = cls(array.variable, read_grid(array), Path(str(attributes.get("source") or _ARRAY_NAME)).name)
        raster.tags = {str(name): str(value) for name, value in attributes.items()}
        raster.is_striped = bool(attributes.get(STRIPED_ATTRIBUTE))
        source_file = _open_source_file(array)
        if source_file:
            raster.path = source_file.path
            raster.is_striped = source_file.is_striped
        numbers = _read_band_numbers(array)
        if numbers:
            raster._band_indices = {number: index for index, number in enumerate(numbers)}
        raster._read_labels(array, source_file if numbers else None)
        raster._read_scaling(array)
        return raster

    @property
    def layers(self) -> list[Layer]:
        """The array's layers, in order."""
        return [
            Layer(self, number, self._bands.get(number), self._descriptions.get(number) == "alpha")
            for number in self._band_indices
        ]

    def read_window(self, window: Window, band_numbers: Sequence[int]) -> np.ndarray:
        """Return a new float32 array (band, row, column) of `window`, with NaN where the array is masked."""
        return self._read_values(band_numbers, *window.slices)

    def read_sample(self, band_numbers: Sequence[int]) -> np.ndarray:
        """Return the unscaled values (band, pixel) on a coarse lattice."""
        slices = (slice(None, None, max(1, length // _SAMPLE_SIZE)) for length in self.grid.shape)
        return self._read_values(band_numbers, *slices).reshape(len(band_numbers), -1)

    def is_ignored_band(self, band_number: int) -> bool:
        """Return whether the description of band `band_number` is in `IGNORED_BAND_LABELS`."""
        return self._descriptions.get(band_number) in IGNORED_BAND_LABELS

    def has_alpha_values(self, band_number: int) -> bool:
        """Return whether a sample of the `band_number`th layer has at most one positive valid value."""
        values = np.unique(self.read_sample([self.layers[band_number - 1].band_number]))
        return len(values[(values > 0) & (values != self.nodata)]) <= 1

    def _read_values(self, band_numbers: Sequence[int], *slices: slice) -> np.ndarray:
        block = self._values[[self._band_indices[number] for number in band_numbers], *slices]
        values = np.array(block, np.float32, order="C")
        values[values >= self._saturated_value] = np.nan
        if np.ma.is_masked(block):
            values[block.mask] = np.nan
        return values

    def _read_labels(self, array: Any, source_file: RasterFile | None) -> None:
        """Identify the bands from the coordinates, or else from the file that rioxarray opened, or from `long_name`."""
        numbers = list(self._band_indices)
        if (labels := _read_coordinate_labels(array)) is not None:
            for number, (description, band) in zip(numbers, labels, strict=True):
                self._descriptions[number] = description
                self._bands[number] = band
            return
        # `long_name` still lists every band of the file after a selection.
        long_names = np.atleast_1d(array.attrs.get("long_name", [])).tolist()
        if _read_band_numbers(array) and max(numbers) <= len(long_names):
            self._descriptions = {number: str(long_names[number - 1] or "").strip().lower() for number in numbers}
        if source_file and max(numbers) <= len(source_file.layers):
            for layer in source_file.layers:
                self._bands[layer.band_number] = layer.band
                if layer.is_alpha:
                    self._descriptions[layer.band_number] = "alpha"
            return
        for number, description in self._descriptions.items():
            self._bands[number] = parse_band(description, allow_surrounding_text=True)

    def _read_scaling(self, array: Any) -> None:
        """Read the scaling that rioxarray left in `attrs`, and the saturation of a file that it converted to floats."""
        attributes = array.attrs
        count = max(self._band_indices)
        self.scales = _read_band_values(attributes, "scales", "scale_factor", 1, count)
        self.offsets = _read_band_values(attributes, "offsets", "add_offset", 0, count)
        self.nodata = attributes.get("_FillValue")
        file_dtype = np.dtype(array.encoding.get("rasterio_dtype", float))
        if file_dtype.kind in "iu":
            scale = array.encoding.get("scale_factor", 1)
            self._saturated_value = (np.iinfo(file_dtype).max - 0.5) * scale + array.encoding.get("add_offset", 0)


def _to_band_array(data: Any) -> Any:
    """Return `data` as a DataArray of (band, row, column)."""
    spatial_names = find_spatial_dimensions(data)
    if hasattr(data, "data_vars"):
        data = _stack_variables(data, spatial_names)
    other_names = [name for name in data.dims if name not in spatial_names]
    band_names = [name for name in other_names if data.sizes[name] > 1]
    if len(band_names) != 1:
        raise InputError(f"expected one dimension of bands besides {spatial_names}, got the sizes {dict(data.sizes)}")
    return data.squeeze([name for name in other_names if name not in band_names]).transpose(*band_names, *spatial_names)


def _stack_variables(dataset: Any, spatial_names: tuple[str, str]) -> Any:
    """Return the image in `dataset`, which is its only variable or has a variable for each band."""
    dataset = dataset.set_coords([name for name, variable in dataset.data_vars.items() if not variable.dims])
    variables = [variable for variable in dataset.data_vars.values() if set(spatial_names) <= set(variable.dims)]
    if len(variables) == 1:
        return variables[0].assign_attrs(dataset.attrs | variables[0].attrs)
    if not variables:
        raise InputError(f"no variable of the dataset has the dimensions {spatial_names}")
    array = dataset[[variable.name for variable in variables]].to_dataarray("band")
    array = array.assign_coords(
        band_name=("band", [str(variable.attrs.get("long_name") or variable.name) for variable in variables]),
        wavelength=("band", [variable.attrs.get("wavelength", np.nan) for variable in variables]),
        fwhm=("band", [variable.attrs.get("fwhm", np.nan) for variable in variables]),
    )
    array.attrs = dataset.attrs | variables[0].attrs
    array.attrs["scales"] = [variable.attrs.get("scale_factor", 1) for variable in variables]
    array.attrs["offsets"] = [variable.attrs.get("add_offset", 0) for variable in variables]
    array.encoding = variables[0].encoding
    return array


def _open_source_file(array: Any) -> RasterFile | None:
    """Return the GeoTIFF that rioxarray read, since rioxarray keeps the wavelength of only the first band."""
    path = Path(array.encoding.get("source", ""))
    with suppress(InputError):
        return RasterFile(path) if path.is_file() else None
    return None


def _read_band_numbers(array: Any) -> list[int] | None:
    """Return the distinct band numbers, from 1, in the coordinate `band`, or None if it has anything else."""
    if array.dims[0] != "band" or "band" not in array.coords or array["band"].dtype.kind not in "iu":
        return None
    numbers = array["band"].values.tolist()
    return numbers if min(numbers) >= 1 and len(set(numbers)) == len(numbers) else None


def _read_coordinate_labels(array: Any) -> list[tuple[str, Band | None]] | None:
    """Return each band's description and identity, or None unless coordinates name the bands or give wavelengths."""
    dimension = array.dims[0]
    coordinates = {name: values.values.tolist() for name, values in array.coords.items() if values.dims == (dimension,)}
    unknown_values = [None] * len(array)
    wavelengths = next((coordinates[name] for name in _WAVELENGTH_COORDINATES if name in coordinates), None)
    names = coordinates.get("band_name")
    if names is None and dimension in coordinates and array[dimension].dtype.kind in "OUST":
        names = coordinates[dimension]
    if wavelengths is None and names is None:
        wavelengths = coordinates.get(dimension)
        # Integers are band numbers, unless all of them are plausible only as nanometres.
        if wavelengths is None or not all(parse_band(str(value)) or isinstance(value, float) for value in wavelengths):
            return None
    widths = coordinates.get("fwhm", unknown_values)
    descriptions = [str(name or "").strip().lower() for name in names or unknown_values]
    return [
        (description, _build_band(description, wavelength, width))
        for description, wavelength, width in zip(descriptions, wavelengths or unknown_values, widths, strict=True)
    ]


def _build_band(description: str, wavelength: float | None, width: float | None) -> Band | None:
    """Return the band of a description and of a wavelength and width in nm or in micrometres, any of them unknown."""
    named_band = parse_band(description, allow_surrounding_text=True)
    if wavelength is None or np.isnan(wavelength):
        return named_band
    nanometres = convert_to_nanometres(wavelength)
    if not parse_band(str(round(nanometres))):
        raise BandError(f"{wavelength:g} is not a wavelength in nm or in micrometres")
    if width and width < wavelength:  # a larger width is in nm, beside a wavelength in micrometres
        width *= round(nanometres / wavelength)
    return Band(
        name=named_band.name if named_band else None,
        wavelength=round(nanometres, 6),
        fwhm=round(width, 6) if width and width > 0 else None,
    )


def _read_band_values(
    attributes: Mapping[str, Any], list_name: str, scalar_name: str, default: float, count: int
) -> tuple[float, ...]:
    """Return a value for each band number, from an attribute that lists them or from one that applies to all."""
    return tuple(attributes[list_name]) if list_name in attributes else (attributes.get(scalar_name, default),) * count
