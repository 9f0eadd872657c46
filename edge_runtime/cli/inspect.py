"""The `spadmap inspect` command."""

import json
from pathlib import Path

import click

from edge_runtime.cli.common import echo_properties
from edge_runtime.cli.options import PATH_TYPE


@click.command()
@click.argument("file", type=PATH_TYPE)
@click.option("--json", "as_json", is_flag=True, help="Print JSON. For a model, this is its whole card.")
def inspect(file: Path, as_json: bool) -> None:
    """Describe FILE: a model, a map, a camera's frame, an orthomosaic or a cube."""
    from edge_runtime.mapping.description import describe_file

    properties, record = describe_file(file)
    if as_json:
        click.echo(record.model_dump_json() if record else json.dumps(properties))
    else:
        echo_properties(properties)
