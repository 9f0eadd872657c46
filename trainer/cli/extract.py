"""`spadmap-train extract`."""

import logging
import re
from pathlib import Path
from typing import Any

import click

from edge_runtime.cli.options import PATH_TYPE, add_model_options, input_parameters, overwrite_option
from edge_runtime.core.errors import InputError
from edge_runtime.io.vector.options import VectorOptions
from edge_runtime.mapping.options import MapOptions
from edge_runtime.sensors.options import InputOptions

log = logging.getLogger(__name__)
_MAX_REPORTED_READING_COUNT = 20
_EXCLUDED_MAP_FIELDS = ("engine", "provider", "boundary")


@click.command()
@click.option(
    "--samples", type=PATH_TYPE, required=True, help="The readings: CSV, xlsx, GPX, GeoJSON, GeoPackage or shapefile."
)
@click.option(
    "--out", type=PATH_TYPE, required=True, help="The sample table, a CSV. Its settings are written beside it."
)
@click.option("--plots", type=PATH_TYPE, help="Plots or trees, which the readings are joined to by id or by position.")
@click.option(
    "--id",
    metavar="COLUMN",
    help="Names each plot in both files, or READINGS_COLUMN=PLOTS_COLUMN. Default: found from the two files.",
)
@click.option(
    "--gps-error",
    type=click.FloatRange(0, 20),
    metavar="METRES",
    help="The distance that 90 % of the readings' coordinates are within. Default: 3, as for a phone.",
)
@add_model_options(VectorOptions, "vector_options")
@input_parameters
@add_model_options(MapOptions, "map_options", excluded_fields=_EXCLUDED_MAP_FIELDS)
@click.option("--no-textures", is_flag=True, help="Write mean reflectance only.")
@click.option("--texture-window", type=int, default=3, show_default=True)
@click.option(
    "--texture-offset", type=(int, int), default=(1, 1), show_default=True, help="Rows down and columns across."
)
@click.option("--texture-levels", type=int, default=64, show_default=True)
@click.option(
    "--grey-range", multiple=True, metavar="BAND=LOW:HIGH", help="The reflectance that a band's grey levels span."
)
@overwrite_option
def extract(
    inputs: tuple[Path, ...],
    options: InputOptions,
    samples: Path,
    out: Path,
    vector_options: VectorOptions,
    map_options: MapOptions,
    no_textures: bool,
    grey_range: tuple[str, ...],
    **keywords: Any,
) -> None:
    """Join readings to the mean plant reflectance of INPUT: images, cubes or spectrometer files."""
    from trainer.api.extraction import extract_samples
    from trainer.samples.extracted import format_unmatched_lines, get_unmatched_path

    keywords |= {name: value for name, value in map_options if name not in _EXCLUDED_MAP_FIELDS} | dict(vector_options)
    ranges = dict(map(_parse_grey_range, grey_range))
    table = extract_samples(inputs, samples, options, textures=not no_textures, grey_range=ranges, out=out, **keywords)
    for note in table.notes:
        log.warning("note: %s", note)
    unmatched_lines = format_unmatched_lines(table.unmatched_table) if table.unmatched_table else []
    if unmatched_lines:
        log.warning("%d reading(s) matched nothing; all are in %s", len(unmatched_lines), get_unmatched_path(out))
        log.warning("\n".join(f"  - {line}" for line in unmatched_lines[:_MAX_REPORTED_READING_COUNT]))
    click.echo(f"{out}\n{len(table)} of {len(table) + len(unmatched_lines)} readings matched")


def _parse_grey_range(text: str) -> tuple[str, Any]:
    """Return the band and the limits of BAND=LOW:HIGH. The limits stay text, which the texture settings validate."""
    match = re.fullmatch(r"([\w.]+)=(.+):(.+)", text)
    if not match:
        raise InputError("--grey-range takes BAND=LOW:HIGH, such as nir=0:0.6")
    return match[1], (match[2], match[3])
