"""The `spadmap change` command."""

from pathlib import Path

import click

from edge_runtime.cli.common import echo_outputs
from edge_runtime.cli.options import PATH_TYPE, POSITIVE_FLOAT, add_model_options, overwrite_option
from edge_runtime.zones.options import ZoneOptions


@click.command()
@click.argument("maps", metavar="EARLIER.tif [...] LATER.tif", nargs=-1, required=True, type=PATH_TYPE)
@click.option("--out", type=PATH_TYPE, required=True, help="The change, a GeoTIFF. A PNG is written beside it.")
@click.option("--cell", type=POSITIVE_FLOAT, metavar="METRES", help="The side of the cells of the output. Default: 1.")
@add_model_options(ZoneOptions, "plots", excluded_fields=("below", "reference"))
@overwrite_option
def change(maps: tuple[Path, ...], out: Path, cell: float | None, plots: ZoneOptions, overwrite: bool) -> None:
    """Mark where a field clearly changed, and follow each plot or tree over time."""
    from edge_runtime.field.change.files import list_change_paths, map_change

    result = map_change(maps, out, plots=plots, cell=cell, overwrite=overwrite)
    echo_outputs(list_change_paths(out, has_zones=bool(plots.plots)), result.notes, result.format_summary())
