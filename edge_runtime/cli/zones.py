"""The `spadmap zones` command."""

from pathlib import Path

import click

from edge_runtime.cli.common import echo_outputs
from edge_runtime.cli.options import PATH_TYPE, add_model_options, overwrite_option
from edge_runtime.zones.options import ZoneOptions


@click.command()
@click.argument("maps", metavar="MAP.tif...", nargs=-1, required=True, type=PATH_TYPE)
@click.option("--out", type=PATH_TYPE, required=True, help="A .csv or .geojson. A PNG is written beside it.")
@add_model_options(ZoneOptions, "options")
@click.option("--by", metavar="COLUMN", help="Also summarise the zones by this column of the plot file.")
@overwrite_option
def zones(maps: tuple[Path, ...], out: Path, options: ZoneOptions, by: str | None, overwrite: bool) -> None:
    """Give statistics for each plot, tree or leaf, on one or several dates."""
    from edge_runtime.zones.zone_tables import list_zone_paths, zone_table

    table = zone_table(maps, options, out=out, by=by, overwrite=overwrite)
    output_paths = list_zone_paths(out)
    echo_outputs(output_paths if by else output_paths[:-1], table.notes)
