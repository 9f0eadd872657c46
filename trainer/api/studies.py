"""Running a study, and exporting one of its candidates."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt

from edge_runtime import __version__
from edge_runtime.core.errors import InputError
from edge_runtime.core.input_types import PathInput, TableInput
from edge_runtime.core.strict_model import StrictModel, validate_keywords
from edge_runtime.io.temporary import TemporaryPath
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from trainer.api.results import check_model_output, convert_notes
from trainer.api.samples import to_table_path
from trainer.api.study_result import StudyResult, check_study_directory, respell_advice
from trainer.export.card import hash_table_file
from trainer.recipes.recipe import BudgetName, Recipe, load_recipe, resolve_recipe_path
from trainer.report.files import CHECKPOINT_DIRECTORY_NAME
from trainer.samples.table import read_sample_table
from trainer.study.archive import StudyArchive
from trainer.study.job_keys import KEY_FORMAT
from trainer.study.options import StudyOptions
from trainer.study.study import Study, make_directory_names


def _split_names(names: object) -> object:
    return list(filter(None, names.split(","))) if isinstance(names, str) else names


class RunOptions(StrictModel):
    """The keywords of `run_study` that choose and change the recipe, read the table, and distribute the work."""

    recipe: Annotated[str, BeforeValidator(str)] = "auto"
    learner: Annotated[tuple[str, ...], BeforeValidator(_split_names)] = ()
    formula: dict[str, str] = Field(default_factory=dict)
    validation: Literal["kfold", "random", "stratified", "spxy"] | None = None
    folds: int | None = Field(None, ge=2, le=100)
    repeats: int | None = Field(None, ge=1, le=100)
    scatter: Literal["snv", "msc"] | None = None
    scale: PositiveFloat | None = None
    encoding: str | None = None
    jobs: PositiveInt | None = None
    scheduler: str | None = None

    def load_recipe(self, budget: BudgetName) -> Recipe:
        """Load the recipe, with the overrides of these options."""
        scheme = self.validation or (self.folds and "kfold")
        validation = {"scheme": scheme, "folds": self.folds, "repeats": self.repeats}
        overrides = {key: value for key, value in validation.items() if value}
        recipe = load_recipe(self.recipe, self.learner, self.formula, overrides, self.scatter)
        if not self.folds:
            return recipe
        # An explicit number of folds overrides the budget's max_folds.
        return recipe.model_copy(update={"budget": {budget: recipe.budget.get(budget, {}) | {"max_folds": self.folds}}})


def run_study(
    table: TableInput,
    *,
    target: str,
    budget: Literal["quick", "standard", "paper"] | None = None,
    recipe: PathInput | None = None,
    group: str | None = None,
    stage: str | None = None,
    holdout: str | None = None,
    learner: str | Sequence[str] | None = None,
    formula: Mapping[str, str] | None = None,
    validation: Literal["kfold", "random", "stratified", "spxy"] | None = None,
    folds: int | None = None,
    repeats: int | None = None,
    scatter: Literal["snv", "msc"] | None = None,
    wavelengths: tuple[float, float] | None = None,
    camera: str | None = None,
    scale: float | None = None,
    encoding: str | None = None,
    unit: str | None = None,
    seed: int | None = None,
    jobs: int | None = None,
    scheduler: str | None = None,
    out: PathInput | None = None,
    overwrite: bool = False,
) -> StudyResult:
    """Find, validate and export the best model for a table, as ``spadmap-train study`` does.

    Parameters
    ----------
    table : Samples, path or data frame
        The readings with their reflectance. Only bands, and the textures of `extract_samples`, become features.
    target : str
        The column of readings.
    budget : {"quick", "standard", "paper"}, optional
        How long to search. By default, "standard".
    recipe : str or path, optional
        "auto" (the default), "potato", "litchi", "wheat", "pepper", "pear", "index", or a TOML file.
    group : str, optional
        Rows that share a value in this column stay in one fold. By default, a repeated plot or tree, and any
        replicates.
    stage : str, optional
        A column of growth stages, each of which also gets its own model.
    holdout : str, optional
        An external test set, such as ``"orchard=A,B"``.
    learner : str or sequence of str, optional
        Learners to try instead of the recipe's, such as ``["rf", "gbm"]``.
    formula : mapping of str to str, optional
        Additional features by name, such as ``{"ratio": "nir / rededge"}``.
    validation : {"kfold", "random", "stratified", "spxy"}, optional
        The scheme of the outer splits. By default, the recipe's.
    folds, repeats : int, optional
        The number of outer folds, and of repetitions on other splits. By default, the recipe's.
    scatter : {"snv", "msc"}, optional
        A scatter correction for the spectra that the recipe reads as bands.
    wavelengths : (float, float), optional
        The lowest and the highest wavelength to use, in nm.
    camera : str, optional
        The camera that supplies the wavelengths of named bands, or to which spectra are resampled.
    scale : float, optional
        The value that means a reflectance of 1. By default, fractions and percent are detected.
    encoding : str, optional
        The text encoding of a CSV file.
    unit : str, optional
        The readings' unit. By default, SPAD if `target` says so.
    seed : int, optional
        Of the splits and the searches. By default, 0.
    jobs : int, optional
        The number of processes. By default, one per core.
    scheduler : str, optional
        The address of a Dask scheduler to run on.
    out : path, optional
        A directory to write, as `StudyResult.save` does. With it, a study that was interrupted resumes.
    overwrite : bool
        Whether to replace an earlier study's files.

    Returns
    -------
    StudyResult
        With the `model`, its `estimate` of error, the `leaderboard` and the figures.

    Raises
    ------
    SpadmapError
        If the table, the recipe or an option is invalid, or the table has too few rows or groups.

    Examples
    --------
    >>> from spadmap import train
    >>> samples = train.extract_samples("orchard.tif", "readings.csv", textures=False)
    >>> study = train.run_study(samples, target="spad", budget="quick", learner="ridge")
    >>> int(study.leaderboard.to_pandas()["exported"].sum())
    1
    >>> (result,) = spadmap.map_images("orchard.tif", model=study.model)
    >>> result.summary.unit
    'SPAD'
    """
    keywords = dict(locals())
    study_options = validate_keywords(StudyOptions, keywords)
    run_options = validate_keywords(RunOptions, keywords)
    output_directory = None if out is None else Path(out)
    studies = iter_studies(to_table_path(table), [study_options], run_options, output_directory, overwrite=overwrite)
    ((result, _),) = studies
    return result


def iter_studies(
    table_path: Path, all_options: Sequence[StudyOptions], run_options: RunOptions, out: Path | None, *, overwrite: bool
) -> Iterator[tuple[StudyResult, Path]]:
    """Check a study for each of `all_options`, which differ only in their targets. Then run one at a time.

    Yields
    ------
    result : StudyResult
    directory : Path
        `out`, or a subdirectory of it for each of several targets. Without `out`, it is temporary and has only the
        checkpoints.
    """
    root = out or TemporaryPath.create("study")
    names = make_directory_names([options.target for options in all_options])
    directories = [root] if len(names) == 1 else [root / name for name in names]
    if root.is_file():
        raise InputError(f"--out {root} is a file; give a directory")
    for directory in directories:
        check_study_directory(directory, table_path, overwrite=overwrite)
    recipe = run_options.load_recipe(all_options[0].budget)
    table = read_sample_table(table_path, all_options[0].camera, run_options.scale, run_options.encoding)
    table_sha256 = hash_table_file(table_path)
    studies = [Study(table, recipe, options) for options in all_options]
    for study, directory in zip(studies, directories, strict=True):
        artifacts = study.run(directory / CHECKPOINT_DIRECTORY_NAME, run_options.jobs, run_options.scheduler)
        archive = StudyArchive(
            table_sha256=table_sha256,
            scale=run_options.scale,
            encoding=run_options.encoding,
            recipe=recipe,
            options=study.design.options,
            version=__version__,
            grouping=study.design.grouping,
            key_format=KEY_FORMAT,
            finished_jobs=dict(sorted(artifacts.finished_jobs.items())),
        )
        result = StudyResult(artifacts, archive, convert_notes(map(respell_advice, artifacts.report.notes)))
        if out:
            result.save(directory, overwrite=True)  # checked before the run
        yield result, directory


def export_candidate(
    study: StudyResult | PathInput,
    line: int,
    *,
    table: TableInput | None = None,
    out: PathInput | None = None,
    overwrite: bool = False,
) -> Model:
    """Return the model of a candidate other than the winner, as ``spadmap-train export`` does.

    Parameters
    ----------
    study : StudyResult or path
        The study, or the directory that it was saved in.
    line : int
        The candidate's `line` on the leaderboard.
    table : Samples, path or data frame, optional
        The table that the study was given. A directory needs it.
    out : path, optional
        An ``.onnx`` file to write the model to.
    overwrite : bool
        Whether to replace an existing file.

    Returns
    -------
    Model
        Its card says that it was chosen from the leaderboard, which makes its error optimistic.

    Raises
    ------
    SpadmapError
        If there is no such line, or `table` is not the study's.

    Examples
    --------
    >>> from spadmap import train
    >>> study = train.run_study("samples.csv", target="spad", recipe="index", budget="quick")
    >>> train.export_candidate(study, 1).card.provenance.method == study.leaderboard[0]["candidate"]
    True
    """
    if table is not None:
        table_path = to_table_path(table)
    elif isinstance(study, StudyResult):
        table_path = study.artifacts.design.table.raw_table.path
    else:
        raise InputError(f"the directory {study} does not hold its table; give table=")
    check_model_output(out, overwrite=overwrite, inputs=[table_path])
    archive = study.archive if isinstance(study, StudyResult) else StudyArchive.from_directory(Path(study))
    model = Model(deserialise_model(archive.export_model(table_path, line)))
    if out is not None:
        model.save(out, overwrite=overwrite)
    return model


def read_recipe(name: str) -> str:
    """Return a recipe's TOML, to copy and change, as ``spadmap-train recipe`` does.

    Parameters
    ----------
    name : str
        "auto", "potato", "litchi", "wheat", "pepper", "pear" or "index".

    Examples
    --------
    >>> from spadmap import train
    >>> "[[stage" in train.read_recipe("pepper")
    True
    """
    return resolve_recipe_path(name).read_text("utf-8")
