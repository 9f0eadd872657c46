"""The runs of a study, one per split, and the order of their jobs: model selection, testing and baselines."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trainer.folds import Split
from trainer.selection.outliers import compute_inlier_mask
from trainer.study.model_selection import CandidateResult, select_models
from trainer.study.options import StudyDesign
from trainer.study.outcome import CrossValidationResult
from trainer.study.runner import Job, JobName, JobRunner
from trainer.study.scores import Scores
from trainer.study.split_run import PredictionResult, SplitRun

log = logging.getLogger(__name__)

ALL_ROWS_KEY = ""  # the key of the subset that has all rows; no growth stage has an empty name
_BASELINE_JOBS = {"PLSR on all bands": JobName.PLSR_BASELINE, "best single index": JobName.INDEX_BASELINE}


class Schedule:
    """The runs of each subset of rows: all rows, and then each growth stage that gets its own model.

    Attributes
    ----------
    runs : list of SplitRun
        The runs of all subsets. A job refers to its run by the index in this list, which is part of the job's key.
    """

    def __init__(self, design: StudyDesign) -> None:
        self._design = design
        self._splits = {ALL_ROWS_KEY: design.splits} | design.stage_splits
        self._run_indices: dict[str, range] = {}
        self.runs: list[SplitRun] = []
        for subset, splits in self._splits.items():
            self._run_indices[subset] = range(len(self.runs), len(self.runs) + len(splits.all_splits))
            for split_index, split in enumerate(splits.all_splits):
                is_reported = splits.is_single_holdout or split is splits.final
                self.runs.append(_make_run(design, split, split_index=split_index, is_reported=is_reported))

    def get_runs(self, subset: str) -> list[SplitRun]:
        """Return the runs of `subset`, with the final fit last."""
        return [self.runs[run_index] for run_index in self._run_indices[subset]]

    def cross_validate(self, runner: JobRunner) -> dict[str, CrossValidationResult]:
        """Select a model in every run and predict that run's test rows. Return the result of each subset."""
        # A single hold-out scores one model, so its selection also applies to the final fit.
        selecting_run_indices = {
            run_index: run_indices[0] if self._splits[subset].is_single_holdout else run_index
            for subset, run_indices in self._run_indices.items()
            for run_index in run_indices
        }
        distinct_indices = sorted(set(selecting_run_indices.values()))
        candidates = self._design.candidates
        log.info("%d candidates in each of %d runs", sum(map(len, candidates.values())), len(distinct_indices))
        selections = select_models(candidates, distinct_indices, runner, self._design.recipe.prefer)
        cv_results = {}
        for subset, run_indices in self._run_indices.items():
            subset_selections = [selections[selecting_run_indices[run_index]] for run_index in run_indices]
            winners = [selection.winner for selection in subset_selections]
            cv_results[subset] = CrossValidationResult(
                dataset=self._design.dataset,
                splits=self._splits[subset],
                winners=winners,
                candidate_results=[selection.candidate_results for selection in subset_selections],
                prediction_results=self.predict_test_rows(runner, subset, winners),
            )
        return cv_results

    def predict_test_rows(
        self, runner: JobRunner, subset: str, winners: Sequence[CandidateResult]
    ) -> list[PredictionResult]:
        """Predict the test rows of each run of `subset` with the corresponding item of `winners`."""
        jobs = [
            Job(
                run_index,
                JobName.PREDICT_TEST_ROWS,
                (winner.selection.features, winner.candidate.learner, winner.tuning.settings),
            )
            for run_index, winner in zip(self._run_indices[subset], winners, strict=True)
        ]
        return runner.run_jobs(jobs, PredictionResult, "testing")

    def score_baselines(self, runner: JobRunner, cv_result: CrossValidationResult) -> dict[str, Scores]:
        """Score each baseline on the held-out rows of `cv_result`, which is the result of all rows."""
        scores = {}
        for display_name, job_name in _BASELINE_JOBS.items():
            jobs = [Job(run_index, job_name) for run_index in self._run_indices[ALL_ROWS_KEY]]
            predictions = [result.predictions for result in runner.run_jobs(jobs, PredictionResult, "baselines")]
            scores[display_name] = cv_result.score_predictions(*cv_result.pool_predictions(predictions))
        return scores


def _make_run(design: StudyDesign, split: Split, *, split_index: int, is_reported: bool) -> SplitRun:
    train_indices, test_indices = split
    train = design.dataset.select_rows(train_indices)
    if design.recipe.outliers:
        train = train.select_rows(np.flatnonzero(compute_inlier_mask(train.measurements.reflectance.T, train.target)))
    train = replace(train, scatter=train.fit_scatter_correction(design.families.wavelengths))
    # The test rows' targets are replaced with NaN, so that no job can use them.
    test = replace(
        design.dataset.select_rows(test_indices), target=np.full(len(test_indices), np.nan), scatter=train.scatter
    )
    seed = design.options.seed + 1
    return SplitRun(
        train=train,
        test=test,
        families=design.families,
        budget=design.budget,
        inner_fold_count=min(design.recipe.validation.inner_folds, design.budget.max_inner_folds),
        seed=seed,
        search_seed=seed + split_index,
        is_reported=is_reported,
    )
