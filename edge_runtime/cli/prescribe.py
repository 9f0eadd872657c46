"""The `spadmap prescribe` command."""

from pathlib import Path

import click

from edge_runtime.cli.common import echo_outputs
from edge_runtime.cli.options import PATH_TYPE, add_model_options, overwrite_option
from edge_runtime.field.options import PrescriptionOptions
from edge_runtime.zones.options import ZoneOptions


@click.command("prescribe")
@click.argument("map_path", metavar="MAP.tif", type=PATH_TYPE)
@click.option(
    "--out", type=PATH_TYPE, required=True, help="A directory, whose content goes in the root of a USB stick."
)
@add_model_options(PrescriptionOptions, "options")
@add_model_options(ZoneOptions, "plots", excluded_fields=("below",))
@overwrite_option
def prescribe_command(
    map_path: Path, out: Path, options: PrescriptionOptions, plots: ZoneOptions, overwrite: bool
) -> None:
    """Turn a map and your own rates, or a published rule, into a file for a spreader or sprayer."""
    from edge_runtime.field.prescription.files import list_prescription_paths, prescribe

    prescription = prescribe(map_path, out, plots=plots, overwrite=overwrite, **dict(options))
    echo_outputs(list_prescription_paths(out, options.layout), prescription.notes, prescription.format_summary())
