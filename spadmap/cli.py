"""Entry point of `spadmap`: the runtime's commands, and those of a project, which also need the trainer."""

from pathlib import Path

import click

from edge_runtime.cli.main import main
from edge_runtime.cli.options import PATH_TYPE, add_model_options, inputs_argument
from edge_runtime.core.errors import InputError
from spadmap.project.options import AddOptions

__all__ = ["main"]

directory_argument = click.argument("directory", type=PATH_TYPE)


@main.group("project")
def project_group() -> None:
    """Keep a season's surveys, readings and results in one directory."""


@project_group.command("add")
@directory_argument
@inputs_argument
@add_model_options(AddOptions, "options", excluded_fields=("no_warp",))
def add_command(directory: Path, inputs: tuple[Path, ...], options: AddOptions) -> None:
    """Add a card, mosaic, scan, readings, plots, boundary or model to DIRECTORY, and update it.

    DIRECTORY is created if it is not a project yet. The options that describe a camera or a panel are remembered.
    """
    from edge_runtime.inputs.discovery import expand_input_paths
    from spadmap.project import Project
    from spadmap.project.summary_text import format_added_input

    expand_input_paths(inputs)  # so that a mistyped input creates no directory
    for added in Project.open(directory, create=True).add(inputs, options):
        click.echo(format_added_input(added))
    _update_project(directory)


@project_group.command("update")
@directory_argument
def update_command(directory: Path) -> None:
    """Recompute what is out of date in DIRECTORY, as after an edit of project.toml or readings.csv."""
    _update_project(directory)


@project_group.command("open")
@directory_argument
@click.option("--port", type=click.IntRange(0, 65535), help="Default: 8750. 0 selects a free port.")
@click.option("--host", help="0.0.0.0 serves a phone too, with a secret. Default: this computer only.")
@click.option("--secret", is_flag=True, help="Ask for the secret on loopback too, as behind a proxy.")
@click.option("--plain-http", is_flag=True, help="Do not encrypt the connection. A phone then gives no position.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
def open_command(
    directory: Path, port: int | None, host: str | None, secret: bool, plain_http: bool, no_browser: bool
) -> None:
    """Open DIRECTORY, which may be new, in the web app."""
    from spadmap.app import serve_project

    serve_project(directory, host=host, port=port, secret=secret, use_tls=not plain_http, open_browser=not no_browser)


def _update_project(directory: Path) -> None:
    """Update a project and print its results. Raise `InputError`, with each failed step, if there is any."""
    from spadmap.project import Project
    from spadmap.project.steps import StepKey
    from spadmap.project.summary_text import format_update

    result = Project.open(directory).update()
    click.echo(format_update(directory, result))
    if result.failed:
        raise InputError("\n".join(f"{StepKey(step.step, step.survey_id)}: {step.error}" for step in result.failed))
