"""`spadmap-train adapt`."""

from pathlib import Path
from typing import Any

import click

from edge_runtime.cli.options import PATH_TYPE, overwrite_option, table_options
from edge_runtime.core.errors import InputError
from trainer.cli.study import group_option, unit_option


@click.command("adapt")
@click.argument("model_name", metavar="MODEL", type=PATH_TYPE)
@click.argument("tables", metavar="TABLE...", nargs=-1, required=True, type=PATH_TYPE)
@click.option("--target", required=True, multiple=True, metavar="COLUMN", help="The column of readings.")
@click.option("--out", type=PATH_TYPE, required=True, help="The adapted model, an .onnx file.")
@unit_option
@group_option
@table_options
@click.option("--json", "as_json", is_flag=True, help="Print the errors as JSON.")
@overwrite_option
def adapt_command(
    model_name: Path, tables: tuple[Path, ...], target: tuple[str, ...], out: Path, as_json: bool, **keywords: Any
) -> None:
    """Fit MODEL, a file or a starter's name, to ten or more readings. They may be of several days and fields."""
    from trainer.api.adaptation import adapt_model

    if model_name.suffix.lower() in (".csv", ".xlsx"):
        raise click.UsageError("give the model first, and then the table")
    if len(set(target)) > 1:
        names = " and ".join(dict.fromkeys(target))
        raise InputError(f"a model has one target, but --target names {names}; run once for each")
    summary = adapt_model(model_name, tables, target=target[0], out=out, **keywords).summary
    click.echo(summary.model_dump_json() if as_json else f"{summary.format_summary()}\n{out}")
