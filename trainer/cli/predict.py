"""`spadmap-train predict`."""

import logging
from pathlib import Path
from typing import Any

import click

from edge_runtime.cli.options import PATH_TYPE, model_option, overwrite_option, table_options

log = logging.getLogger(__name__)


@click.command()
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True, type=PATH_TYPE)
@model_option
@click.option(
    "--out",
    type=PATH_TYPE,
    required=True,
    help="The table with prediction, lower, upper, outside_domain and paler_than, as CSV.",
)
@click.option("--features", type=PATH_TYPE, help="Also write the model's input matrix, as CSV.")
@table_options
@overwrite_option
def predict(inputs: tuple[Path, ...], model_name: Path | None, out: Path, **keywords: Any) -> None:
    """Estimate each row of a table, or each spectrometer file. INPUT may be a directory of such files."""
    from trainer.api.prediction import predict_table

    for note in predict_table(inputs, model_name, out=out, **keywords).notes:
        log.warning("note: %s", note)
    click.echo(out)
