"""A study's options, and the design that they give on one table: its rows, groups, candidates and splits."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from pydantic import Field

from edge_runtime.core.strict_model import StrictModel
from edge_runtime.features.spectra import Smoothing
from edge_runtime.io.tables.text_table import TextTable
from edge_runtime.model.applicability import InputConditions
from trainer.recipes.recipe import Budget, BudgetName, Recipe, Validation
from trainer.samples.conditions import STAGE_COLUMN_NAMES, find_non_empty_column, read_row_conditions
from trainer.samples.table import SampleTable
from trainer.samples.target import resolve_target_name, resolve_unit
from trainer.study.dataset import Dataset, make_dataset
from trainer.study.families import FeatureFamilies
from trainer.study.grouping import Grouping, group_rows, group_rows_by_column_name, read_labels
from trainer.study.model_selection import Candidate, CandidatesByStage, build_headline_candidate, list_candidates
from trainer.study.splits import MIN_TEST_ROW_COUNT, Splits, compute_external_mask, make_splits
from trainer.study.verdict import MIN_SEED_COUNT

MAX_STAGE_COUNT = 30  # a column with more distinct values is unlikely to contain growth stages
_MAX_NOTE_STAGE_COUNT = 10  # in one note
# The wheat paper smooths over eleven points. The limits in nm keep the window narrower than the red edge.
_SMOOTHING_WINDOW_STEPS = 10
_MIN_SMOOTHING_WINDOW_NM = 10
_MAX_SMOOTHING_WINDOW_NM = 25
_MAX_SMOOTHING_STEP_NM = 100  # the largest that `Smoothing` accepts

type GroupingRule = Grouping | Literal["detect", "by-title"]


class StudyOptions(StrictModel):
    """The options that a study's result depends on, in addition to the table and the recipe.

    Attributes
    ----------
    target, group, stage : str or str or None
        The names of the columns of readings, of groups that stay in one fold, and of growth stages.
    holdout : str or None
        The external test set, as ``COLUMN=VALUES``.
    camera : str or None
        The camera that gives named bands their wavelengths, or to which spectra are resampled.
    wavelengths : tuple or None
        The lowest and highest wavelength to use, in nm.
    unit : str or None
        The unit of the target.
    """

    target: str
    group: str | None = None
    stage: str | None = None
    holdout: str | None = None
    camera: str | None = None
    wavelengths: tuple[float, float] | None = None
    unit: str | None = None
    budget: BudgetName = "standard"
    seed: int = Field(0, ge=0, le=2**31 - 2)


@dataclass(frozen=True, kw_only=True)
class StudyDesign:
    """All that is decided before any model is fitted.

    Attributes
    ----------
    table, recipe, options : SampleTable, Recipe, StudyOptions
        The study's inputs.
    dataset : Dataset
        The usable rows, with their groups.
    grouping : Grouping
        How those groups were formed.
    target_name, unit : str
        The target, as the model card states it.
    families : FeatureFamilies
        The feature families that the table allows.
    candidates : dict of str to list of Candidate
        The candidates of each stage of the recipe.
    headline : Candidate or None
        The model that the recipe's paper recommends.
    splits : Splits
        The splits of all rows.
    scheme_description : str
        The scheme of the outer splits, and how they are grouped.
    stage_labels : ndarray of shape (row_count,) or None
        Each dataset row's growth stage.
    stage_splits : dict of str to Splits
        The splits of each growth stage that gets its own model.
    conditions : list of InputConditions
        The conditions under which each table row was sampled.
    notes : tuple of str
        What was left out or assumed.
    """

    table: SampleTable
    recipe: Recipe
    options: StudyOptions
    dataset: Dataset
    grouping: Grouping
    target_name: str
    unit: str
    families: FeatureFamilies
    candidates: CandidatesByStage
    headline: Candidate | None
    splits: Splits
    scheme_description: str
    stage_labels: np.ndarray | None
    stage_splits: dict[str, Splits]
    conditions: list[InputConditions]
    notes: tuple[str, ...]

    @property
    def validation_description(self) -> str:
        """The validation that gives the estimate, as the model card states it."""
        return f"external test on {self.options.holdout}" if self.options.holdout else self.scheme_description

    @property
    def budget(self) -> Budget:
        """The recipe's budget that `options` names."""
        return self.recipe.get_budget(self.options.budget)


def design_study(table: SampleTable, recipe: Recipe, options: StudyOptions, *, grouping: GroupingRule) -> StudyDesign:
    """Check `options` and `recipe` against `table`, and decide the study's groups, candidates and splits.

    Raises
    ------
    InputError
        If the table cannot be studied with these options.
    """
    budget = recipe.get_budget(options.budget)
    notes = list(table.notes)
    cropped_table = replace(table, measurements=table.measurements.select_wavelengths(options.wavelengths))
    dataset = make_dataset(cropped_table, options.target, unit=options.unit, camera=options.camera, notes=notes)
    if grouping == "detect":
        grouping = group_rows(
            cropped_table, dataset.table_row_indices, dataset.target, group_option=options.group, notes=notes
        )
    elif grouping == "by-title":
        grouping = group_rows_by_column_name(cropped_table, dataset.table_row_indices, options.group)
    smoothing = recipe.smoothing or _derive_smoothing(dataset)
    dataset = replace(dataset, groups=np.array(grouping.codes), smoothing=smoothing)
    target = resolve_target_name(table.raw_table, options.target)
    if dataset.is_spectrum and dataset.measurements.has_swir and dataset.measurements.red_and_nir is not None:
        notes.append("most cameras end at 1000 nm; for a model that maps their images, give --wavelengths 400 1000")

    families = FeatureFamilies(dataset, recipe, budget.max_bands)
    candidates = list_candidates(recipe, families, notes)
    if subsampling_note := families.describe_band_subsampling(dataset):
        notes.append(subsampling_note)
    if recipe.outliers:
        notes.append("a one-class SVM removed up to 5 % of the training rows; test rows were all kept")

    is_external = compute_external_mask(table.raw_table, dataset, options.holdout, notes)
    validation = _repeat_single_holdout(recipe.validation, candidates, len(dataset))
    splits, scheme = make_splits(
        dataset, is_external, validation=validation, budget=budget, seed=options.seed, notes=notes
    )
    if grouping.description:
        scheme += f", grouped by {grouping.description}"
    stage_labels = read_stage_labels(table.raw_table, dataset.table_row_indices, options.stage)
    conditions = read_row_conditions(cropped_table, notes)
    stage_splits = _split_by_stage(splits, stage_labels, notes) if options.stage and stage_labels is not None else {}
    return StudyDesign(
        table=table,
        recipe=recipe,
        options=options,
        dataset=dataset,
        grouping=grouping,
        target_name=target,
        unit=resolve_unit(target, options.unit),
        families=families,
        candidates=candidates,
        headline=build_headline_candidate(recipe, families),
        splits=splits,
        scheme_description=scheme,
        stage_labels=stage_labels,
        stage_splits=stage_splits,
        conditions=conditions,
        notes=tuple(notes),
    )


def _derive_smoothing(dataset: Dataset) -> Smoothing:
    """Return the filter for a recipe that specifies none, from the spacing of the bands."""
    if not dataset.is_spectrum:
        return Smoothing()
    spacing = np.median(np.diff([band.centre for band in dataset.measurements.bands]))
    step = min(float(f"{spacing:.3g}"), _MAX_SMOOTHING_STEP_NM)
    window = min(max(_SMOOTHING_WINDOW_STEPS * step, _MIN_SMOOTHING_WINDOW_NM), _MAX_SMOOTHING_WINDOW_NM)
    return Smoothing(window=window, step=step)


def _repeat_single_holdout(validation: Validation, candidates: CandidatesByStage, row_count: int) -> Validation:
    """Return `validation` with repeats where a single hold-out would compare the searches on one seed."""
    is_single_holdout = validation.scheme in ("random", "stratified") and validation.repeats == 1
    compares_searches = any(candidate.search == "random" for stage in candidates.values() for candidate in stage)
    if is_single_holdout and compares_searches and validation.test_share * row_count >= MIN_TEST_ROW_COUNT:
        return validation.model_copy(update={"repeats": MIN_SEED_COUNT})
    return validation


def read_stage_labels(raw_table: TextTable, row_indices: np.ndarray, column_name: str | None) -> np.ndarray | None:
    """Return each row's growth stage. Without `column_name`, a complete column with a stage's name is used."""
    if column_name:
        return read_labels(raw_table, column_name, row_indices)
    column_index = find_non_empty_column(raw_table, *STAGE_COLUMN_NAMES)
    if column_index is None or not all(raw_table.rows[row_index][column_index] for row_index in row_indices):
        return None
    stage_labels = read_labels(raw_table, raw_table.header[column_index], row_indices)
    return stage_labels if 1 < len(set(stage_labels)) <= MAX_STAGE_COUNT else None


def _split_by_stage(splits: Splits, stage_labels: np.ndarray, notes: list[str]) -> dict[str, Splits]:
    """Return the splits of each growth stage that has enough rows. The other stages are listed in `notes`."""
    names = list(dict.fromkeys(stage_labels.tolist()))
    stage_splits = {
        name: restricted
        for name in names[:MAX_STAGE_COUNT]
        if (restricted := splits.restrict_to_rows(stage_labels == name))
    }
    if skipped_names := [name for name in names if name not in stage_splits]:
        names_text = ", ".join(skipped_names[:_MAX_NOTE_STAGE_COUNT])
        notes.append(f"no model of their own, for too few rows or too many stages: {names_text}")
    return stage_splits
