"""`spadmap-train study`, `spadmap-train export` and `spadmap-train recipe`."""

from pathlib import Path
from typing import Any

import click

from edge_runtime.cli.options import PATH_TYPE, overwrite_option, table_options
from edge_runtime.core.errors import InputError
from edge_runtime.core.strict_model import validate_keywords

group_option = click.option(
    "--group",
    metavar="COLUMN",
    help="Rows that share a value stay in one fold. Default: a repeated plot or tree, and any replicates.",
)
unit_option = click.option("--unit", help="The target's unit. Default: SPAD if its name says so.")


@click.command()
@click.argument("table", type=PATH_TYPE)
@click.option("--target", required=True, multiple=True, metavar="COLUMN", help="The column of readings; repeatable.")
@click.option("--out", type=PATH_TYPE, required=True, help="A directory for model.onnx, report.html and results.json.")
@group_option
@click.option("--stage", metavar="COLUMN", help="Also train a model for each growth stage.")
@click.option("--holdout", metavar="COLUMN=VALUES", help="An external test set, such as orchard=A,B.")
@click.option(
    "--recipe",
    default="auto",
    metavar="NAME|FILE",
    help="auto (default), potato, litchi, wheat, pepper, pear, index, or TOML.",
)
@click.option("--learner", metavar="rf,gbm,...", help="Try these in place of the recipe's learners.")
@click.option(
    "--formula", "formulas", multiple=True, metavar="NAME=FORMULA", help="Add a feature of your own; repeatable."
)
@click.option(
    "--validation", type=click.Choice(["kfold", "random", "stratified", "spxy"]), help="Default: the recipe's."
)
@click.option("--folds", type=click.IntRange(2, 100), help="Outer folds. Default: the recipe's, up to the budget's.")
@click.option("--repeats", type=click.IntRange(1, 100), help="Repeat the validation on other splits.")
@click.option(
    "--scatter", type=click.Choice(["snv", "msc"]), help="Correct the spectra that the recipe reads as bands."
)
@click.option("--budget", type=click.Choice(["quick", "standard", "paper"]), default="standard", show_default=True)
@click.option("--wavelengths", type=(float, float), metavar="LOW HIGH", help="Use only these bands, in nm.")
@table_options
@unit_option
@click.option("--seed", type=click.IntRange(0, 2**31 - 2), default=0, show_default=True)
@click.option("--jobs", type=click.IntRange(1), help="Processes to use. Default: one per core.")
@click.option("--scheduler", metavar="ADDRESS", help="Run on this Dask cluster, such as tcp://127.0.0.1:8786.")
@click.option("--json", "as_json", is_flag=True, help="Print results.json.")
@overwrite_option
def study(
    table: Path,
    target: tuple[str, ...],
    formulas: tuple[str, ...],
    out: Path,
    as_json: bool,
    overwrite: bool,
    **keywords: Any,
) -> None:
    """Find, validate and export the best model for TABLE. Run it again to resume a stopped study."""
    from trainer.api.studies import RunOptions, iter_studies
    from trainer.report.files import REPORT_FILE
    from trainer.study.options import StudyOptions
    from trainer.study.study import MODEL_FILE

    targets = list(dict.fromkeys(target))
    if len(targets) > 1 and keywords["unit"]:
        raise InputError("--unit would apply to every --target; leave it out, or run one study for each target")
    all_options = [validate_keywords(StudyOptions, keywords | {"target": name}) for name in targets]
    run_options = validate_keywords(RunOptions, keywords | {"formula": dict(map(_parse_formula, formulas))})
    for result, output_directory in iter_studies(table, all_options, run_options, out, overwrite=overwrite):
        report = result.summary
        lines = [f"{report.target}:"] if len(targets) > 1 else []
        lines += [
            *report.verdict,
            f"bands: {report.bands}",
            f"winner: {report.winner.description}",
            *(f"  - {note}" for note in report.notes),
            str(output_directory / MODEL_FILE),
            str(output_directory / REPORT_FILE),
        ]
        click.echo(report.model_dump_json() if as_json else "\n".join(lines))


def _parse_formula(text: str) -> tuple[str, str]:
    """Return the name and the formula of NAME=FORMULA. A formula without a name is its own name."""
    name, _, formula = text.partition("=")
    return name.strip(), formula.strip() or text


@click.command()
@click.argument("table", type=PATH_TYPE)
@click.argument("study_directory", metavar="STUDY", type=PATH_TYPE)
@click.option("--line", type=int, required=True, help="Its number on the leaderboard.")
@click.option("--out", type=PATH_TYPE, required=True, help="The model, an .onnx file.")
@overwrite_option
def export(table: Path, study_directory: Path, line: int, out: Path, overwrite: bool) -> None:
    """Export a candidate other than the winner, from the study in the directory STUDY."""
    from trainer.api.studies import export_candidate

    export_candidate(study_directory, line, table=table, out=out, overwrite=overwrite)
    click.echo(out)


@click.command()
@click.argument("name")
def recipe(name: str) -> None:
    """Print the recipe NAME, to copy and change."""
    from trainer.api.studies import read_recipe

    click.echo(read_recipe(name), nl=False)
