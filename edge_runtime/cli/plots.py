"""The `spadmap plots` command."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from edge_runtime.cli.common import echo_outputs
from edge_runtime.cli.options import (
    PATH_TYPE,
    add_field_options,
    format_flag,
    input_parameters,
    overwrite_option,
    parse_options,
)
from edge_runtime.core.errors import InputError
from edge_runtime.core.strict_model import StrictModel
from edge_runtime.io.outputs import get_preview_path
from edge_runtime.sensors.options import InputOptions
from edge_runtime.zones.options import BlockOptions, GridOptions, RowOptions, TreeOptions

_OPTION_MODELS: dict[str, type[StrictModel]] = {
    "trees": TreeOptions,
    "rows": RowOptions,
    "blocks": BlockOptions,
    "grid": GridOptions,
}


@click.command()
@click.option("--out", type=PATH_TYPE, required=True, help="A .geojson. A PNG is written beside it.")
@click.option("--trees", is_flag=True, help="Find the crowns.")
@click.option("--rows", is_flag=True, help="Find vine rows, hedges and beds, and cut them into segments.")
@click.option("--blocks", is_flag=True, help="Find the blocks, which have one crop each.")
@add_field_options(TreeOptions)
@add_field_options(RowOptions, excluded_fields=("boundary", "previous"))
@click.option("--grid", metavar="ROWSxCOLUMNS", help="Lay out a trial's plots between its --corners.")
@add_field_options(GridOptions, excluded_fields=("radius",), required=False)
@input_parameters
@overwrite_option
def plots(
    inputs: tuple[Path, ...],
    options: InputOptions,
    out: Path,
    trees: bool,
    rows: bool,
    blocks: bool,
    grid: str | None,
    overwrite: bool,
    **mode_options: Any,
) -> None:
    """Outline the trees, rows, blocks or a trial's plots in INPUT, which is a map or an image."""
    from edge_runtime.zones.plot_files import PlotResults, find_rows, find_trees, grid_plots, write_blocks

    grid_match = re.fullmatch(r"(\d{1,6}) ?[xX*\N{MULTIPLICATION SIGN}] ?(\d{1,6})", grid or "")
    modes = [mode for mode, flag in zip(_OPTION_MODELS, (trees, rows, blocks, grid), strict=True) if flag]
    if len(modes) != 1 or (grid and not grid_match):
        raise InputError("give one of --trees, --rows, --blocks, or --grid with rows and columns, such as 4x12")
    (mode,) = modes
    model_class = _OPTION_MODELS[mode]
    for name, value in mode_options.items():
        if value and name not in model_class.model_fields:
            raise InputError(f"{format_flag(name)} does not apply to --{mode}; leave it out")
    values = {name: value for name, value in mode_options.items() if name in model_class.model_fields}
    settings = parse_options(model_class, values).model_dump(exclude_unset=True)
    if grid_match:
        row_count, column_count = map(int, grid_match.groups())
        result = grid_plots(inputs, out, row_count, column_count, options, overwrite=overwrite, **settings)
    else:
        finders: dict[str, Callable[..., PlotResults]] = {
            "trees": find_trees,
            "rows": find_rows,
            "blocks": write_blocks,
        }
        result = finders[mode](inputs, out, options, overwrite=overwrite, **settings)
    echo_outputs([out, get_preview_path(out)], result.notes, f"{len(result.outlines)} outlines")
