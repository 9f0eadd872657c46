"""The `spadmap plan` command."""

from pathlib import Path

import click

from edge_runtime.cli.common import echo_outputs
from edge_runtime.cli.options import PATH_TYPE, add_model_options, image_options, overwrite_option
from edge_runtime.field.options import PlanOptions
from edge_runtime.sensors.options import InputOptions
from edge_runtime.zones.options import ZoneOptions


@click.command()
@click.argument("map_path", metavar="MAP.tif", type=PATH_TYPE)
@click.option(
    "--out", type=PATH_TYPE, required=True, help="The field sheet, a .csv. KML, GPX and a PNG are written beside it."
)
@add_model_options(PlanOptions, "settings")
@add_model_options(ZoneOptions, "plots", excluded_fields=("radius", "below", "reference", "buffer"))
@click.option(
    "--image", type=PATH_TYPE, multiple=True, help="The map's source image, so that the locations span its bands too."
)
@image_options
@overwrite_option
def plan(
    map_path: Path,
    out: Path,
    settings: PlanOptions,
    plots: ZoneOptions,
    image: tuple[Path, ...],
    options: InputOptions,
    overwrite: bool,
) -> None:
    """Choose the locations whose meter readings will improve a model most."""
    from edge_runtime.field.sampling.files import list_plan_paths, plan_sampling

    sampling_plan = plan_sampling(
        map_path, out, image=image, image_options=options, plots=plots, overwrite=overwrite, **dict(settings)
    )
    echo_outputs(list_plan_paths(out), sampling_plan.notes, sampling_plan.format_summary())
