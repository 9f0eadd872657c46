"""The `spadmap calibrate` command."""

from pathlib import Path

import click

from edge_runtime.cli.common import echo_properties
from edge_runtime.cli.options import PATH_TYPE, add_model_options, inputs_argument, overwrite_option
from edge_runtime.io.outputs import (
    get_ground_image_path,
    get_preview_path,
)
from edge_runtime.sensors.options import InputOptions


@click.command()
@click.option("--out", type=PATH_TYPE, required=True, help="A float32 GeoTIFF, with bands in wavelength order.")
@inputs_argument
@add_model_options(InputOptions, "options")
@overwrite_option
def calibrate(inputs: tuple[Path, ...], options: InputOptions, out: Path, overwrite: bool) -> None:
    """Write INPUT as aligned reflectance bands, with a colour image of the ground."""
    from edge_runtime.mapping.calibration import iter_calibrated_scenes
    from edge_runtime.mapping.description import describe_scene

    for scene, path, leaves in iter_calibrated_scenes(inputs, out, options, overwrite):
        click.echo(path)
        click.echo(get_ground_image_path(path))
        leaf_description = leaves and f"{len(leaves.centres)}, numbered in {get_preview_path(path)}"
        echo_properties(describe_scene(scene) | {"leaves": leaf_description})
