"""A whole study: from a table and a recipe to models and results."""

import ntpath
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from threadpoolctl import threadpool_limits

from edge_runtime import __version__
from edge_runtime.core.errors import InputError
from trainer.recipes.recipe import Recipe
from trainer.samples.table import SampleTable
from trainer.study.card import export_winner
from trainer.study.findings import StudyArtifacts, collect_artifacts
from trainer.study.job_keys import make_key_function
from trainer.study.options import GroupingRule, StudyOptions, design_study
from trainer.study.runner import Job, JobRunner, open_executor
from trainer.study.scheduling import ALL_ROWS_KEY, Schedule

MODEL_FILE = "model.onnx"
_MAX_DIRECTORY_NAME_LENGTH = 60  # leaves room within the 260 characters of a Windows path


class Study:
    """A study whose inputs have been checked. Nothing is written until it runs.

    Parameters
    ----------
    table : SampleTable
    recipe : Recipe
    options : StudyOptions
    grouping : Grouping, "detect" or "by-title"
        How the rows are grouped. A study that is restored from its archive must have the folds that it had.
    """

    def __init__(
        self, table: SampleTable, recipe: Recipe, options: StudyOptions, *, grouping: GroupingRule = "detect"
    ) -> None:
        self.design = design_study(table, recipe, options, grouping=grouping)

    def run(
        self, checkpoint_directory: Path, worker_count: int | None = None, scheduler_address: str | None = None
    ) -> StudyArtifacts:
        """Select, validate and export a model for all rows and for each growth stage.

        Parameters
        ----------
        checkpoint_directory : Path
            The directory that receives each job's result. Results that it already contains are not computed again.
        worker_count : int, optional
            The number of worker processes. The default is one per core.
        scheduler_address : str, optional
            The address of a Dask scheduler, to use instead of local processes.
        """
        design = self.design
        schedule = Schedule(design)
        with (
            open_executor(worker_count, scheduler_address, start_lazily=design.options.budget == "quick") as executor,
            threadpool_limits(1),
        ):
            runner = JobRunner(
                schedule.runs,
                executor,
                checkpoint_directory=checkpoint_directory,
                compute_key=make_key_function(design, __version__),
                finished_jobs={},
            )
            cv_results = schedule.cross_validate(runner)
            baselines = schedule.score_baselines(runner, cv_results[ALL_ROWS_KEY])
            model_paths = _make_model_paths(list(design.stage_splits))
            model_files = {
                model_paths[subset]: export_winner(
                    design, cv_result, final_run=schedule.get_runs(subset)[-1], validation=design.validation_description
                )
                for subset, cv_result in cv_results.items()
            }
            return collect_artifacts(
                design,
                runs=schedule.get_runs(ALL_ROWS_KEY),
                cv_results=cv_results,
                baselines=baselines,
                model_paths=model_paths,
                model_files=model_files,
                finished_jobs=runner.finished_jobs,
            )

    def export_candidate(
        self,
        line_number: int,
        *,
        finished_jobs: Mapping[str, str],
        compute_key: Callable[[Job], str],
        checkpoint_directory: Path,
    ) -> bytes:
        """Return the model file of one line of the leaderboard.

        Parameters
        ----------
        line_number : int
            The line's number, from 1.
        finished_jobs : mapping of str to str
            The results of the study's jobs as JSON, by key.
        compute_key : callable
            Gives a job's key in `finished_jobs`.
        checkpoint_directory : Path
            The directory that receives the results of the remaining jobs.
        """
        schedule = Schedule(self.design)
        with open_executor(1, None) as executor, threadpool_limits(1):
            runner = JobRunner(
                schedule.runs,
                executor,
                checkpoint_directory=checkpoint_directory,
                compute_key=compute_key,
                finished_jobs=finished_jobs,
            )
            cv_result = schedule.cross_validate(runner)[ALL_ROWS_KEY]
            leaderboard = cv_result.rank_candidates()
            if not 1 <= line_number <= len(leaderboard):
                raise InputError(f"--line {line_number}: the leaderboard has lines 1 to {len(leaderboard)}")
            winners = list(leaderboard[line_number - 1])
            predictions = schedule.predict_test_rows(runner, ALL_ROWS_KEY, winners)
            return export_winner(
                self.design,
                replace(cv_result, winners=winners, prediction_results=predictions),
                final_run=schedule.get_runs(ALL_ROWS_KEY)[-1],
                validation=f"{self.design.validation_description}; chosen from the leaderboard",
            )


def make_directory_names(labels: list[str]) -> list[str]:
    """Return a distinct directory name for each label that is valid on every file system."""
    names = [re.sub(r"[^\w-]+", "_", label)[:_MAX_DIRECTORY_NAME_LENGTH].strip("_") for label in labels]
    is_valid = all(name and not ntpath.isreserved(name) for name in names)  # Windows reserves `con` and `aux`
    if not is_valid or len({name.lower() for name in names}) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    return names


def _make_model_paths(stage_names: list[str]) -> dict[str, str]:
    """Return the path of each subset's model, relative to the output directory."""
    directory_names = zip(stage_names, make_directory_names(stage_names), strict=True)
    return {ALL_ROWS_KEY: MODEL_FILE} | {stage: f"stages/{name}/{MODEL_FILE}" for stage, name in directory_names}
