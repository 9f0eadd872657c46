"""The `Scene` of the Python API, and the opening of image arguments, which are paths or data in memory."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from affine import Affine

from edge_runtime.core import scene as core
from edge_runtime.core.bands import Band, describe_bands
from edge_runtime.core.diagnostics import format_diagnostics
from edge_runtime.core.display import format_repr, render_card
from edge_runtime.core.errors import InputError
from edge_runtime.core.input_types import PathInput, XarrayLike
from edge_runtime.core.keywords import KeywordTranslator
from edge_runtime.core.optional import DataArray, import_optional
from edge_runtime.core.windows import Window, map_threaded
from edge_runtime.inputs.loading import apply_date_option, open_scenes
from edge_runtime.io.raster.xarray_grids import is_xarray
from edge_runtime.mapping.scene_source import SceneSource
from edge_runtime.render.decorations import add_scale_bar_and_north_arrow
from edge_runtime.render.inline_images import INLINE_IMAGE_SIZE, encode_inline_image
from edge_runtime.render.thumbnail import Thumbnail
from edge_runtime.sensors.arrays import build_data_array, open_array, open_xarray
from edge_runtime.sensors.options import InputOptions

type ImageInput = PathInput | Scene | XarrayLike | np.ndarray | Sequence[PathInput | Scene | XarrayLike]

_MAX_PREVIEW_PIXELS = 4096 * 4096  # about a second of reading; of a larger scene, only the centre is shown
_OPEN_SCENE_OPTIONS = ("date", "threads")


class Scene:
    """Calibrated bands on one grid, in wavelength order. `open_scene` returns one, and reads no pixels until asked.

    A pickle of a scene holds the paths of its files, and opens them again. That of an array's scene holds the array.

    Attributes
    ----------
    bands : tuple of Band
        Each with its `name`, and its `wavelength` and `fwhm` in nm, any of which may be None.
    grid : Grid
        The `shape` (rows, columns), `crs`, `transform` and `pixel_size` in metres.
    metadata : SceneMetadata
        The `source`, `radiometry`, `calibration`, `captured_at` and `position`.

    Examples
    --------
    >>> scene = spadmap.open_scene("orchard.tif")
    >>> scene.wavelengths
    array([560., 650., 730., 860.])
    >>> (result,) = spadmap.map_images(scene, model="field.onnx")
    """

    def __init__(self, reader: core.Scene, options: InputOptions, source: SceneSource | None = None) -> None:
        core.require_reflectance(reader)
        self._source = source
        self.reader = reader
        self.options = options
        self.grid = reader.grid
        self.metadata = reader.metadata
        self._band_indices = sorted(range(len(reader.bands)), key=lambda index: reader.bands[index].centre)
        self.bands: tuple[Band, ...] = tuple(reader.bands[index] for index in self._band_indices)

    @property
    def wavelengths(self) -> np.ndarray:
        """Each band's centre in nm, or NaN for a band that has only a name."""
        return np.array([band.wavelength or np.nan for band in self.bands])

    @property
    def notes(self) -> list[str]:
        """The cautions about the calibration and the placement."""
        translator = KeywordTranslator(InputOptions)
        return list(map(translator.translate_message, format_diagnostics(self.metadata.cautions)))

    def read(self, rows: slice | None = None, columns: slice | None = None) -> np.ndarray:
        """Read the reflectance of the whole scene, or of a window.

        Parameters
        ----------
        rows, columns : slice, optional
            The window, without a step. By default, all rows and all columns.

        Returns
        -------
        ndarray of float32, shape (band, row, column)
            Fractions, with NaN for no-data and saturation.

        Examples
        --------
        >>> spadmap.open_scene("orchard.tif").read(slice(0, 10), slice(20, 50)).shape
        (4, 10, 30)
        """
        row_range = range(self.grid.shape[0])[rows or slice(None)]
        column_range = range(self.grid.shape[1])[columns or slice(None)]
        if not (row_range and column_range and row_range.step == column_range.step == 1):
            raise InputError(f"rows={rows} and columns={columns} must select pixels of {self.grid.shape}, with no step")
        window = Window(row_range.start, row_range.stop, column_range.start, column_range.stop)
        values = np.empty((len(self.bands), *window.shape), np.float32)
        for part, part_values in self._iter_blocks(window, self._band_indices):
            values[:, *part.to_relative(window).slices] = part_values
        return values

    def to_xarray(self) -> DataArray:
        """Read the scene as an ``xarray.DataArray`` of (band, y, x), in the conventions of rioxarray.

        The bands have the coordinates `band_name`, `wavelength` and `fwhm`. The attributes keep the calibration, date
        and position, so the array, or a part of it, can be mapped like the file.

        Examples
        --------
        >>> reflectance = spadmap.open_scene("orchard.tif").to_xarray()
        >>> reflectance.dims, reflectance.band_name.values.tolist()
        (('band', 'y', 'x'), ['green', 'red', 'rededge', 'nir'])
        """
        import_optional("xarray")  # fails before the pixels are read
        return build_data_array(self.reader, self._band_indices, self.read())

    def __reduce__(self) -> tuple[object, ...]:
        return (_reopen_scene, (self._source, self.options)) if self._source else (Scene, (self.reader, self.options))

    def __repr__(self) -> str:
        rows, columns = self.grid.shape
        metadata = self.metadata
        return format_repr(
            self, metadata.source, f"{columns} x {rows} px", describe_bands(self.bands), metadata.radiometry
        )

    def _repr_html_(self) -> str:
        from edge_runtime.mapping.description import describe_scene  # it loads ONNX Runtime, which `zones` never needs

        jpeg, caption = self._preview
        properties = describe_scene(self.reader) | {"notes": None, "image": caption}
        return render_card(f"Scene {self.metadata.source}", properties, jpeg=jpeg, notes=self.notes)

    @cached_property
    def _preview(self) -> tuple[bytes, str]:
        """A colour image and its caption."""
        rows, columns = self.grid.shape
        fraction = min(1, (_MAX_PREVIEW_PIXELS / (rows * columns)) ** 0.5)
        top, left = (int(length * (1 - fraction) / 2) for length in (rows, columns))
        window = Window(top, rows - top, left, columns - left)
        grid = self.grid.crop_to_window(window)
        thumbnail = Thumbnail(self.reader.copy_with(grid=grid), INLINE_IMAGE_SIZE)
        band_indices = list(thumbnail.colour_bands.indices)
        for part, values in self._iter_blocks(window, band_indices):
            thumbnail.add_window(part.to_relative(window), band_indices, values)
        caption = thumbnail.colour_bands.description
        if fraction < 1:
            caption += f", of the central {window.shape[1]} x {window.shape[0]} pixels"
        return encode_inline_image(add_scale_bar_and_north_arrow(thumbnail.render_image(), grid)), caption

    def _iter_blocks(self, window: Window, band_indices: Sequence[int]) -> Iterator[tuple[Window, np.ndarray]]:
        """Yield the parts of `window` with their values. The parts follow the reader's own windows."""
        parts = (
            Window(max(top, window.top), min(bottom, window.bottom), max(left, window.left), min(right, window.right))
            for top, bottom, left, right in self.reader.make_windows(len(band_indices))
        )
        windows = [part for part in parts if part.top < part.bottom and part.left < part.right]
        return map_threaded(
            lambda part: (part, self.reader.read_window(part, band_indices)), windows, self.options.threads
        )


def _reopen_scene(source: SceneSource, options: InputOptions) -> Scene:
    return Scene(source.open_reader(), options, source)


def _wrap_reader(reader: core.Scene, items: Sequence[object], options: InputOptions) -> Scene:
    """Return the scene of `reader`, which was opened from `items`. A scene that was already open keeps its source."""
    for item in items:
        if isinstance(item, Scene) and item._source and item.reader.files == reader.files:
            date = options.date or item._source.options.date
            source_options = item._source.options.model_copy(update={"date": date})
            return Scene(reader, options, item._source._replace(options=source_options))
    return Scene(reader, options, SceneSource.from_arguments(items, options, reader))


def open_scene(
    inputs: ImageInput, options: InputOptions | None = None, *, crs: Any = None, transform: Affine | None = None
) -> Scene:
    """Open an orthomosaic, a capture, a flight, a cube or an array as calibrated bands.

    Parameters
    ----------
    inputs : path, sequence of paths, xarray object or ndarray
        The files or the directory of one scene, or its pixels. An ndarray has the shape (band, row, column), and needs
        ``options.bands``.
    options : InputOptions, optional
        How to open and calibrate `inputs`. An array follows the rules for an orthomosaic.
    crs : str or CRS, optional
        The coordinate reference system of an ndarray.
    transform : Affine, optional
        From an ndarray's (column, row) to `crs`.

    Returns
    -------
    Scene
        Every function that takes an image takes it too.

    Raises
    ------
    SpadmapError
        If an input or an option is invalid, the values are not reflectance, or `inputs` hold several scenes.

    Examples
    --------
    >>> scene = spadmap.open_scene("orchard.tif")
    >>> scene.metadata.radiometry, len(scene.read())
    ('reflectance', 4)
    >>> options = spadmap.InputOptions(bands=[560, 650, 730, 860], light="panel")
    >>> copy = spadmap.open_scene(scene.read(), options, crs=scene.grid.crs, transform=scene.grid.transform)
    >>> copy.grid.compute_bounds() == scene.grid.compute_bounds()
    True
    """
    options = options or InputOptions()
    items = list_items(inputs)
    if crs is None and transform is None:
        readers = open_image_argument(items, options, allow_panel_only=True)
    elif isinstance(inputs, np.ndarray) and crs is not None and isinstance(transform, Affine):
        from edge_runtime.io.vector.overrides import parse_crs  # it loads shapely

        grid = core.Grid.from_georeference(inputs.shape[-2:], parse_crs(str(crs)), transform)
        readers = [apply_date_option(open_array(inputs, options, grid), options)]
    else:
        raise InputError("crs and transform apply only together, to an ndarray, and transform must be an Affine")
    if len(readers) > 1:
        raise InputError(f"the input holds {len(readers)} scenes; give one, or call open_all_scenes()")
    return _wrap_reader(readers[0], items, options)


def open_all_scenes(inputs: ImageInput, options: InputOptions | None = None) -> list[Scene]:
    """Open each scene of `inputs`, such as the scans in a directory or the flights on a card.

    Parameters
    ----------
    inputs : path or sequence of paths
        The image files or directories.
    options : InputOptions, optional
        How to open and calibrate `inputs`.

    Returns
    -------
    list of Scene
        One for each map that `map_images` would make.

    Examples
    --------
    >>> [scene.metadata.source for scene in spadmap.open_all_scenes(["orchard.tif", "later-orchard.tif"])]
    ['orchard', 'later-orchard']
    """
    options = options or InputOptions()
    items = list_items(inputs)
    readers = open_image_argument(items, options, allow_panel_only=True)
    return [_wrap_reader(reader, items, options) for reader in readers]


def list_items(argument: Any) -> list[Any]:
    """Return the items of an argument that is one image or map, or an iterable of them."""
    is_single = isinstance(argument, str | PathLike | np.ndarray) or is_xarray(argument)
    return [argument] if is_single or not hasattr(argument, "__iter__") else list(argument)


def list_image_paths(items: Sequence[object]) -> list[Path]:
    """Return the paths among `items`, and the files of its open scenes, so that no output replaces them."""
    paths = [Path(item) for item in items if isinstance(item, str | PathLike)]
    return paths + [path for item in items if isinstance(item, Scene) for path in item.reader.files]


def open_image_argument(
    inputs: ImageInput, options: InputOptions, *, allow_panel_only: bool = False
) -> list[core.Scene]:
    """Return the scenes of `inputs`, which are either all paths or all data in memory.

    `allow_panel_only` accepts a flight that has only panel captures.
    """
    items = list_items(inputs)
    if not items:
        raise InputError("no image was given; expected at least one path, scene or array")
    if all(isinstance(item, str | PathLike) for item in items):
        return open_scenes(list(map(Path, items)), options, allow_panel_only=allow_panel_only)
    return [apply_date_option(_open_item(item, options), options) for item in items]


def _open_item(item: object, options: InputOptions) -> core.Scene:
    if isinstance(item, Scene):
        names = (name for name, value in options if value != getattr(item.options, name))
        options.reject_options("a scene that is open", *(name for name in names if name not in _OPEN_SCENE_OPTIONS))
        return item.reader
    if is_xarray(item):
        return open_xarray(item, options)
    if isinstance(item, np.ndarray):
        return open_array(item, options)
    raise InputError(
        f"expected either paths, or scenes, xarray objects and arrays; got {type(item).__name__}, "
        "which open_scene() opens if it is a path"
    )
