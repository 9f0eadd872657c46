"""Making a sample table from images or spectrometer files, and reading one."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Literal

from pydantic import Field

from edge_runtime.core.errors import InputError, prefix_errors
from edge_runtime.core.input_types import PathInput, VectorInput
from edge_runtime.core.strict_model import StrictModel, validate_keywords
from edge_runtime.features.texture import TextureSettings
from edge_runtime.inputs.discovery import expand_input_paths
from edge_runtime.io.in_memory import to_input_path
from edge_runtime.io.outputs import check_output_paths, check_suffix
from edge_runtime.io.tables.layout import read_text_table
from edge_runtime.mapping.options import MapOptions
from edge_runtime.mapping.scenes import ImageInput, list_items, open_image_argument
from edge_runtime.sensors.options import InputOptions
from edge_runtime.zones.options import ZoneOptions
from trainer.api.results import convert_notes
from trainer.api.samples import Samples
from trainer.samples.band_titles import has_band_column_names
from trainer.samples.extracted import list_extraction_files
from trainer.samples.from_images import ExtractOptions, extract_from_images
from trainer.samples.from_spectra import extract_from_spectra
from trainer.samples.joining import join_readings
from trainer.samples.position_join import DEFAULT_GPS_ERROR_METRES
from trainer.samples.readings import read_readings
from trainer.samples.settings import read_settings_file
from trainer.samples.spectrometers.files import find_spectrum_files

_MAX_GPS_ERROR_METRES = 20  # as for --gps-error


class _PositionOptions(StrictModel):
    gps_error: float = Field(DEFAULT_GPS_ERROR_METRES, ge=0, le=_MAX_GPS_ERROR_METRES)


def extract_samples(
    inputs: ImageInput,
    readings: VectorInput,
    options: InputOptions | None = None,
    *,
    plots: VectorInput | None = None,
    id: str | None = None,
    radius: float | None = None,
    gps_error: float | None = None,
    crs: str | int | None = None,
    layer: str | None = None,
    encoding: str | None = None,
    mask: Literal["auto", "none"] | None = None,
    shade: Literal["auto", "none"] | None = None,
    weeds: Literal["auto", "keep"] | None = None,
    cloud_shadow: Literal["auto", "keep"] | None = None,
    support: str | int | None = None,
    gsd: float | None = None,
    textures: bool = True,
    texture_window: int | None = None,
    texture_offset: tuple[int, int] | None = None,
    texture_levels: int | None = None,
    grey_range: Mapping[str, tuple[float, float]] | None = None,
    out: PathInput | None = None,
    overwrite: bool = False,
) -> Samples:
    """Join readings to the mean reflectance and textures of their plants, as ``spadmap-train extract`` does.

    Parameters
    ----------
    inputs : path, sequence of paths, Scene, xarray object or ndarray
        The images, as for `open_scene`, or spectrometer files.
    readings : path, data frame or geometries
        A row for each reading, with its coordinates, outline, pixel rectangle, leaf number, plot id or file name.
    options : InputOptions, optional
        How to open and calibrate `inputs`.
    plots : path, data frame or geometries, optional
        Plots or trees, to which the readings are joined by id or by position.
    id : str, optional
        The column that names each plot in both, or ``"READINGS_COLUMN=PLOTS_COLUMN"``. By default, it is found.
    radius : float, optional
        The radius in metres of the sample around a point, unless the readings have a radius column.
    gps_error : float, optional
        The distance in metres that 90 % of the readings' coordinates are within. By default 3, as for a phone.
    crs, layer, encoding : str, optional
        The CRS, the layer and the text encoding of `readings` and `plots`.
    mask, shade : {"auto", "none"}, optional
        "none" takes soil and shadow too, or leaves shade uncorrected.
    weeds, cloud_shadow : {"auto", "keep"}, optional
        "keep" takes the vegetation between crowns or rows too, or a wide shadow as it is.
    support : str or int, optional
        The averaging window of the model's maps, such as ``"0.5m"``. By default, it follows the samples' size.
    gsd : float, optional
        The pixel size in metres to average to, or that of an input which states none.
    textures : bool
        Whether to measure textures besides the mean reflectance.
    texture_window, texture_levels : int, optional
        The side of the texture window in pixels, and the number of grey levels. By default, 3 and 64.
    texture_offset : (int, int), optional
        The rows down and the columns across between the two pixels of a pair. By default, (1, 1).
    grey_range : mapping, optional
        The reflectance that a band's grey levels span, such as ``{"nir": (0, 0.6)}``.
    out : path, optional
        A ``.csv`` file to write, as `Samples.save` does.
    overwrite : bool
        Whether to replace existing outputs.

    Returns
    -------
    Samples
        A row for each matched reading. Check its `unmatched` and `notes`.

    Raises
    ------
    SpadmapError
        If an input or an option is invalid, or no reading matches `inputs`.

    Examples
    --------
    >>> from spadmap import train
    >>> scene = spadmap.open_scene("orchard.tif")
    >>> samples = train.extract_samples(scene, pd.read_csv("readings.csv"), textures=False)
    >>> samples
    <Samples: 36 rows, reflectance>
    >>> samples.to_pandas()[["tree", "spad", "rededge", "nir"]].shape
    (36, 4)
    """
    keywords = dict(locals())
    zone_options = validate_keywords(ZoneOptions, keywords)
    map_options = validate_keywords(MapOptions, keywords | {"crs": None, "layer": None, "encoding": None})
    position_options = validate_keywords(_PositionOptions, keywords)
    with prefix_errors("readings"):
        readings_path = to_input_path(readings, "readings")
    zone_options = zone_options.with_shared_paths(readings_path)
    options = options or InputOptions()
    if out is not None:
        check_suffix(Path(out), ".csv")
        input_paths = filter(None, [readings_path, zone_options.plots])
        check_output_paths(list_extraction_files(Path(out)), overwrite=overwrite, inputs=input_paths)
    if zone_options.id and not zone_options.plots:
        raise InputError("--id needs --plots")

    items = list_items(inputs)
    paths = [Path(item) for item in items if isinstance(item, str | PathLike)]
    if spectrum_paths := _find_spectra(paths, readings_path):
        options.reject_options("spectrometer files", *(name for name in dict(options) if name != "threads"))
        if map_options.model_dump(exclude_defaults=True) or any(
            [radius, crs, zone_options.plots, grey_range, gps_error]
        ):
            raise InputError(
                "options for masks, pixels and locations do not apply to spectrometer files; leave them out"
            )
        extraction = extract_from_spectra(spectrum_paths, read_readings(readings_path, zone_options))
    else:
        texture_fields = {"window": texture_window, "offset": texture_offset, "levels": texture_levels}
        with prefix_errors("texture settings"):
            texture = validate_keywords(TextureSettings, texture_fields | {"ranges": grey_range or {}})
        extract_options = ExtractOptions(
            mask=map_options.mask or "auto",
            texture=texture if textures else None,
            support=map_options.support,
            gsd=map_options.gsd,
            thread_count=options.threads,
            corrects_shade=map_options.shade != "none",
            exclude_weeds=map_options.weeds == "auto",
            exclude_cloud_shadow=map_options.cloud_shadow == "auto",
            gps_error=position_options.gps_error,
        )
        # Read before the scenes are opened, so that an error in the readings is reported without that delay.
        unjoined = None if zone_options.plots else read_readings(readings_path, zone_options)
        scenes = open_image_argument(items, options)
        located = unjoined or join_readings(readings_path, zone_options, scenes[0], extract_options.gps_error)
        extraction = extract_from_images(scenes, located, extract_options)

    unmatched_table = extraction.build_unmatched_table() if extraction.unmatched_reasons else None
    samples = Samples(
        extraction.build_sample_table(), extraction.settings, unmatched_table, convert_notes(extraction.notes)
    )
    if out is not None:
        samples.save(out, overwrite=overwrite)
    return samples


def _find_spectra(paths: Sequence[Path], readings_path: Path) -> list[Path]:
    """Return the spectrometer files among `paths` and in their directories."""
    return find_spectrum_files(expand_input_paths(paths), exclude=[readings_path]) if paths else []


def read_samples(path: PathInput, *, encoding: str | None = None) -> Samples:
    """Read a sample table with the settings file beside it, which ``pandas.read_csv`` would leave behind.

    Parameters
    ----------
    path : path
        A CSV or xlsx file, such as that of ``spadmap-train extract`` or `Samples.save`.
    encoding : str, optional
        The text encoding of a CSV file. By default, it is detected.

    Returns
    -------
    Samples
        The table's rows, without any preamble, units row or summary rows.

    Raises
    ------
    SpadmapError
        If the table or its settings are invalid.

    Examples
    --------
    >>> from spadmap import train
    >>> train.read_samples("samples.csv").to_pandas().query("spad > 0").shape[0]
    36
    """
    table = read_text_table(Path(path), has_band_column_names, encoding)
    return Samples(table, read_settings_file(table.path), diagnostics=convert_notes(table.notes))
