"""Entry point of `spadmap-train`."""

from importlib.util import find_spec

import click

from edge_runtime.cli.common import make_command_group
from trainer import NOT_INSTALLED
from trainer.cli.adapt import adapt_command
from trainer.cli.demo import demo, example
from trainer.cli.extract import extract
from trainer.cli.predict import predict
from trainer.cli.study import export, recipe, study


@make_command_group
def main() -> None:
    """Make sample tables, run studies on them, and export the winning model."""
    if not all(map(find_spec, ("sklearn", "xgboost", "skl2onnx", "onnxmltools", "matplotlib"))):
        raise click.ClickException(NOT_INSTALLED)


for command in (extract, study, export, adapt_command, predict, recipe, example, demo):
    main.add_command(command)
