"""The `spadmap report` command."""

from pathlib import Path

import click

from edge_runtime.cli.options import PATH_TYPE, add_model_options, overwrite_option
from edge_runtime.zones.options import ZoneOptions


@click.command()
@click.argument("maps", metavar="MAP.tif...", nargs=-1, required=True, type=PATH_TYPE)
@click.option("--out", type=PATH_TYPE, required=True, help="The page, an .html file.")
@click.option("--title", help="The heading, such as the field's name. The date is shown under it.")
@click.option("--readings", type=PATH_TYPE, metavar="TABLE", help="The meter readings of the latest survey.")
@click.option("--prescription", type=PATH_TYPE, metavar="DIRECTORY", help="The output of spadmap prescribe.")
@click.option(
    "--ground", type=PATH_TYPE, metavar="IMAGE", help="A mosaic to show the ground. Default: the map's .ground.png."
)
@add_model_options(ZoneOptions, "plots", excluded_fields=("below",))
@overwrite_option
def report(
    maps: tuple[Path, ...],
    out: Path,
    title: str | None,
    readings: Path | None,
    prescription: Path | None,
    ground: Path | None,
    plots: ZoneOptions,
    overwrite: bool,
) -> None:
    """Write a report for a grower about the latest map, and the change since the one before."""
    from edge_runtime.field.report.page import write_report

    write_report(
        maps,
        out,
        plots=plots,
        title=title,
        readings=readings,
        prescription=prescription,
        ground=ground,
        overwrite=overwrite,
    )
    click.echo(out)
