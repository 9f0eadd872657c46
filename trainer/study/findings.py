"""Assembles a study's results from its cross-validation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from edge_runtime.core.bands import describe_bands
from edge_runtime.features.feature_set import Feature
from edge_runtime.io.tables.text_table import TextTable
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from trainer.folds import make_k_fold_splits
from trainer.recipes.recipe import Recipe
from trainer.study.dataset import Dataset
from trainer.study.grouping import read_labels
from trainer.study.model_selection import Candidate, describe_selection_rule
from trainer.study.options import StudyDesign
from trainer.study.outcome import CrossValidationResult
from trainer.study.results import Curve, HeldOutPrediction, Outlier, SampleStatistics, StageModel, StudyReport
from trainer.study.scheduling import ALL_ROWS_KEY
from trainer.study.scores import Scores
from trainer.study.split_run import SplitRun
from trainer.study.splits import Splits
from trainer.study.verdict import format_verdict

ALL_ROWS_LABEL = "all"  # in the report's tables and legends


@dataclass(frozen=True, kw_only=True)
class StudyArtifacts:
    """The results of a finished study, from which its output files are written."""

    report: StudyReport
    model_files: dict[str, bytes]  # by their paths within the output directory
    design: StudyDesign
    cv_results: dict[str, CrossValidationResult]  # of all rows, and of each stage that has its own model
    stage_labels: np.ndarray | None  # each dataset row's growth stage
    fixed_features: dict[str, list[Feature]]  # the families that the recipe used and that need no search
    training_dataset: Dataset
    inner_fold_counts: list[int]  # of each run on all rows
    finished_jobs: dict[str, str]

    @property
    def recipe(self) -> Recipe:
        """The study's recipe."""
        return self.design.recipe

    @property
    def cv_result(self) -> CrossValidationResult:
        """The cross-validation result of all rows."""
        return self.cv_results[ALL_ROWS_KEY]

    @property
    def subset_masks(self) -> dict[str, np.ndarray]:
        """The row mask of all rows and of each growth stage, by display name."""
        all_rows = {ALL_ROWS_LABEL: np.ones(len(self.cv_result.dataset), bool)}
        return all_rows | _compute_stage_masks(self.stage_labels)


def _compute_stage_masks(stage_labels: np.ndarray | None) -> dict[str, np.ndarray]:
    if stage_labels is None:
        return {}
    return {f"stage {name}": stage_labels == name for name in dict.fromkeys(stage_labels.tolist())}


def collect_artifacts(
    design: StudyDesign,
    *,
    runs: Sequence[SplitRun],
    cv_results: dict[str, CrossValidationResult],
    baselines: dict[str, Scores],
    model_paths: Mapping[str, str],
    model_files: dict[str, bytes],
    finished_jobs: dict[str, str],
) -> StudyArtifacts:
    """Assemble the results of a study whose jobs have finished.

    Parameters
    ----------
    design : StudyDesign
    runs : sequence of SplitRun
        The runs on all rows, with the final fit last.
    cv_results, model_paths : mapping
        The cross-validation result and the model's path, for `ALL_ROWS_KEY` and for each growth stage.
    baselines : dict of str to Scores
        By display name.
    model_files : dict of str to bytes
        The content of each model file, by its path.
    finished_jobs : dict of str to str
        Each job's result as JSON, by its key.
    """
    cv_result = cv_results[ALL_ROWS_KEY]
    stage_models = {
        stage: _describe_stage_model(
            cv_results[stage], cross_stage_result=cv_result, path=model_paths[stage], headline=design.headline
        )
        for stage in design.stage_splits
    }
    model = Model(deserialise_model(model_files[model_paths[ALL_ROWS_KEY]]))
    families = dict.fromkeys(
        family for result in cv_result.candidate_results[-1] for family in result.recipe_candidate.families or ()
    )
    return StudyArtifacts(
        report=_build_report(design, cv_result, runs=runs, model=model, baselines=baselines, stage_models=stage_models),
        model_files=model_files,
        design=design,
        cv_results=cv_results,
        stage_labels=design.stage_labels,
        fixed_features={
            family: features for family in families if (features := design.families.get_fixed_features(family))
        },
        training_dataset=runs[-1].train,
        inner_fold_counts=[_count_inner_folds(run) for run in runs],
        finished_jobs=finished_jobs,
    )


def _count_inner_folds(run: SplitRun) -> int:
    return len(make_k_fold_splits(run.train.groups, run.inner_fold_count, run.seed))


def _build_report(
    design: StudyDesign,
    cv_result: CrossValidationResult,
    *,
    runs: Sequence[SplitRun],
    model: Model,
    baselines: dict[str, Scores],
    stage_models: dict[str, StageModel],
) -> StudyReport:
    dataset = design.dataset
    raw_table = design.table.raw_table
    group_labels = _label_groups(design)
    leaderboard = cv_result.build_leaderboard(design.headline)
    searches = cv_result.compare_searches()
    fold_coverage = cv_result.compute_fold_coverage()
    fold_sizes = [len(test_indices) for _, test_indices in design.splits.outer]
    final_train_indices, _ = design.splits.final
    index_candidates = design.families.find_candidates("best-index", dataset.select_rows(final_train_indices))
    best_index = index_candidates.features[0].name
    internal_scores = None
    if cv_result.has_external:
        internal_scores = cv_result.score_predictions(*cv_result.get_held_out_predictions(external=False))
    test_indices, _ = cv_result.get_held_out_predictions()
    selection_notes = [note for result in cv_result.candidate_results[-1] for note in result.selection.notes]
    return StudyReport(
        table=raw_table.path.name,
        bands=describe_bands(dataset.measurements.bands),
        target=design.target_name,
        unit=design.unit,
        recipe=design.recipe.name,
        budget=design.options.budget,
        seed=design.options.seed,
        simulated=design.table.settings.simulated,
        verdict=format_verdict(
            model.card.estimate,
            unit=design.unit,
            test_row_count=len(np.unique(test_indices)),
            baselines=baselines,
            leaderboard=leaderboard,
            searches=searches,
            best_index=best_index,
        ),
        notes=tuple(dict.fromkeys([*design.notes, *selection_notes])),
        estimate=model.card.estimate,
        coverage=float(np.average(fold_coverage, weights=fold_sizes)) if fold_coverage else None,
        coverage_by_fold=tuple(fold_coverage),
        best_index=best_index,
        selection_rule=describe_selection_rule(design.recipe.prefer),
        internal=internal_scores,
        winner=cv_result.describe_winner(model),
        baselines=baselines,
        leaderboard=tuple(leaderboard),
        searches=tuple(searches),
        outliers=list_outliers(
            dataset, raw_table, splits=design.splits, retained_rows=[run.train.table_row_indices for run in runs]
        ),
        samples=compute_sample_statistics(dataset, design.splits, design.stage_labels),
        by_group=_score_by_label(cv_result, group_labels),
        by_stage=_score_by_label(cv_result, design.stage_labels),
        stage_models=stage_models,
        selection_paths=tuple(
            Curve(name=name, points=trace.path) for name, trace in cv_result.collect_traces().items() if trace.path
        ),
        convergence=tuple(cv_result.collect_convergence_curves()),
        held_out=list_held_out_predictions(
            cv_result, raw_table, group_labels=group_labels, stage_labels=design.stage_labels
        ),
    )


def _describe_stage_model(
    stage_result: CrossValidationResult,
    *,
    cross_stage_result: CrossValidationResult,
    path: str,
    headline: Candidate | None,
) -> StageModel:
    row_indices, predictions = stage_result.get_held_out_predictions()
    all_row_indices, cross_stage_predictions = cross_stage_result.get_held_out_predictions(stage_result.has_external)
    is_in_stage = np.isin(all_row_indices, row_indices)
    return StageModel(
        path=path,
        description=str(stage_result.winner.candidate),
        own=stage_result.score_predictions(row_indices, predictions),
        cross_stage=stage_result.score_predictions(all_row_indices[is_in_stage], cross_stage_predictions[is_in_stage]),
        leaderboard=tuple(stage_result.build_leaderboard(headline)),
    )


def _score_by_label(cv_result: CrossValidationResult, row_labels: np.ndarray | None) -> dict[str, Scores]:
    """Score the held-out rows of each label, in the order in which the table first has the labels."""
    if row_labels is None:
        return {}
    row_indices, predictions = cv_result.get_held_out_predictions()
    scores = {}
    for label in dict.fromkeys(row_labels[np.sort(row_indices)].tolist()):
        has_label = row_labels[row_indices] == label
        scores[label] = cv_result.score_predictions(row_indices[has_label], predictions[has_label])
    return scores


def _label_groups(design: StudyDesign) -> np.ndarray | None:
    """Return each row's group name. Replicates that no column names are named after their first line."""
    raw_table = design.table.raw_table
    row_indices = design.dataset.table_row_indices
    if design.grouping.column:
        return read_labels(raw_table, design.grouping.column, row_indices, allow_empty=True)
    if not design.grouping.has_replicates:
        return None
    _, first_indices, codes = np.unique(design.dataset.groups, return_index=True, return_inverse=True)
    return np.array([f"line {raw_table.line_numbers[row_index]}" for row_index in row_indices[first_indices]])[codes]


def compute_sample_statistics(
    dataset: Dataset, splits: Splits, stage_labels: np.ndarray | None
) -> tuple[SampleStatistics, ...]:
    """Return statistics of the readings for all rows, the hold-out sets and each growth stage."""
    selections: dict[str, Any] = {ALL_ROWS_LABEL: slice(None)}
    if len(splits.outer) == 1:
        train_indices, test_indices = splits.outer[0]
        selections |= {"training": train_indices, "hold-out": test_indices}
    _, external_indices = splits.final
    if len(external_indices):
        selections["external"] = external_indices
    selections |= _compute_stage_masks(stage_labels)
    readings = {name: dataset.target[selection] for name, selection in selections.items()}
    return tuple(
        SampleStatistics(
            part=name, rows=len(y), minimum=y.min(), maximum=y.max(), mean=y.mean(), sd=y.std(ddof=len(y) > 1)
        )
        for name, y in readings.items()
    )


def list_held_out_predictions(
    cv_result: CrossValidationResult,
    raw_table: TextTable,
    *,
    group_labels: np.ndarray | None,
    stage_labels: np.ndarray | None,
) -> tuple[HeldOutPrediction, ...]:
    """Return each prediction of a held-out row, in order of the rows' lines in `raw_table`."""
    dataset = cv_result.dataset
    splits = cv_result.splits
    names = _read_sample_names(raw_table)
    predictions = [
        HeldOutPrediction(
            line=raw_table.line_numbers[dataset.table_row_indices[row_index]],
            name=names[dataset.table_row_indices[row_index]],
            group=None if group_labels is None else group_labels[row_index],
            stage=None if stage_labels is None else stage_labels[row_index],
            fold=fold if fold <= len(splits.outer) else "external",
            measured=dataset.target[row_index],
            predicted=value,
        )
        for fold, ((_, test), run) in enumerate(zip(splits.all_splits, cv_result.prediction_results, strict=True), 1)
        for row_index, value in zip(test, run.predictions, strict=True)
    ]
    return tuple(sorted(predictions, key=lambda prediction: prediction.line))


def list_outliers(
    dataset: Dataset, raw_table: TextTable, *, splits: Splits, retained_rows: Sequence[np.ndarray]
) -> tuple[Outlier, ...]:
    """Return the rows that any run removed as outliers. `retained_rows` has each run's remaining table rows."""
    training_counts = Counter[int]()
    removal_counts = Counter[int]()
    names = _read_sample_names(raw_table)
    for (train, _), retained_indices in zip(splits.all_splits, retained_rows, strict=True):
        training_counts.update(train.tolist())
        removal_counts.update(train[~np.isin(dataset.table_row_indices[train], retained_indices)].tolist())
    return tuple(
        Outlier(
            line=raw_table.line_numbers[dataset.table_row_indices[row_index]],
            name=names[dataset.table_row_indices[row_index]],
            measured=dataset.target[row_index],
            share_of_runs=removal_count / training_counts[row_index],
        )
        for row_index, removal_count in sorted(removal_counts.items())
    )


def _read_sample_names(raw_table: TextTable) -> list[str]:
    column = raw_table.find_column("id", "sample", "name")
    return [""] * len(raw_table.rows) if column is None else raw_table.get_texts(column)
