"""Model selection: stages of candidates, each passing on its winner. It is repeated in every outer fold."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from trainer.learners.catalogue import get_learner_display_name
from trainer.recipes.recipe import Recipe
from trainer.selection.catalogue import WRAPPER_SELECTORS, get_selector_display_name
from trainer.study.families import FeatureFamilies
from trainer.study.runner import Job, JobName, JobRunner
from trainer.study.split_run import SelectionResult, TuningResult

RMSE_TIE_RATIO = 1.01  # inner RMSEs within this ratio count as equal, and the cheaper model wins
_MARGIN_STANDARD_ERRORS = 2.5  # with ten challengers, one passes by chance about one time in twenty
# The last stage, as (families, learner): PLSR on all bands, the best index, and the starter as `adapt` would fit it.
_BASELINES = [(["bands"], "plsr"), (["best-index"], "plsr"), (["starter", "log-derivative", "ratios"], "gp")]


class Candidate(NamedTuple):
    """One combination of feature families, selector, learner and search. None inherits the previous stage's
    winner's.
    """

    families: tuple[str, ...] | None
    selector: str | None
    learner: str | None
    search: str | None

    @property
    def pipeline(self) -> tuple[tuple[str, ...] | None, str | None, str | None]:
        """The families, selector and learner: all that candidates with different searches have in common."""
        return self.families, self.selector, self.learner

    def fill_from_winner(self, winner: Candidate) -> Candidate:
        """Return this candidate with each unset field taken from `winner`."""
        return Candidate(
            self.families or winner.families,
            self.selector or winner.selector,
            self.learner or winner.learner,
            self.search or winner.search,
        )

    def __str__(self) -> str:
        parts = [get_learner_display_name(self.learner) if self.learner else "the winner"]
        if self.families:
            parts.append(f"on {' + '.join(self.families)}")
        if self.selector not in (None, "none"):
            parts.append(f"selected by {get_selector_display_name(self.selector)}")
        if self.search not in (None, "none"):
            parts.append(f"tuned by {self.search} search")
        return " ".join(parts)


@dataclass(frozen=True)
class CandidateResult:
    """One candidate's result in one run. `recipe_candidate` is as the recipe lists it, and equal in all runs."""

    stage: str
    recipe_candidate: Candidate
    candidate: Candidate
    selection: SelectionResult
    tuning: TuningResult


class ModelSelection(NamedTuple):
    """The winner of one run, and the results of all its candidates."""

    winner: CandidateResult
    candidate_results: list[CandidateResult]


CandidatesByStage = dict[str, list[Candidate]]


def build_headline_candidate(recipe: Recipe, families: FeatureFamilies) -> Candidate | None:
    """Return the recipe's headline model, on those of its feature families that the table supports."""
    headline = recipe.headline
    if not headline:
        return None
    family_names = list(filter(families.count_features, headline.features.split("+"))) or ["bands"]
    if recipe.formulas:
        family_names.append("formulas")
    return Candidate(tuple(family_names), headline.selector, headline.learner, headline.search)


def list_candidates(recipe: Recipe, families: FeatureFamilies, notes: list[str]) -> CandidatesByStage:
    """Return the candidates of each stage of `recipe` that the table supports. Omissions are appended to `notes`."""
    formula_families = ("formulas",) if recipe.formulas else ()  # added to every candidate's families
    stages: CandidatesByStage = {}
    unsupported: dict[str, None] = {}  # an ordered set of families
    for stage in recipe.stage:
        default = (None,) if stages else ("none",)
        supported_candidates = []
        fallback_candidates = []
        for block in stage.candidates:
            for features, selector, learner, search in product(
                block.features or (None,),
                block.selectors or default,
                block.learners or (None,),
                block.searches or default,
            ):
                requested = features.split("+") if features else []
                unsupported |= dict.fromkeys(family for family in requested if not families.count_features(family))
                supported = [family for family in requested if family not in unsupported]
                family_names = tuple(dict.fromkeys([*supported, *formula_families]))
                if not features or family_names != formula_families or requested == list(formula_families):
                    supported_candidates.append(
                        Candidate(family_names if features else None, selector, learner, search)
                    )
                fallback_candidates.append(Candidate(("bands", *formula_families), selector, learner, search))
        if not supported_candidates:
            notes.append(
                f"the table allows none of the features of the recipe's step {stage.name!r}, so the bands stood in"
            )
        stages[stage.name] = list(dict.fromkeys(supported_candidates or fallback_candidates))
    headline = build_headline_candidate(recipe, families)
    if headline and not any(headline in candidates for candidates in stages.values()):
        stages[recipe.stage[-1].name].append(headline)
    if recipe.baselines:
        stages["the baselines"] = _list_baseline_candidates(stages, families)
    if unsupported:
        notes.append(f"left out features that the table does not allow: {', '.join(unsupported)}")
    used_families = {
        family for candidates in stages.values() for candidate in candidates for family in candidate.families or ()
    }
    notes += [note for family, note in families.notes.items() if family in used_families]
    return stages


def _list_baseline_candidates(stages: CandidatesByStage, families: FeatureFamilies) -> list[Candidate]:
    """Return the baselines that the table supports and that are not already in `stages`."""
    existing_candidates = {candidate for candidates in stages.values() for candidate in candidates}
    baselines = [
        Candidate(tuple(filter(families.count_features, names)), "none", learner, "none")
        for names, learner in _BASELINES
    ]
    return [baseline for baseline in baselines if baseline.families and baseline not in existing_candidates]


def select_models(
    stages: CandidatesByStage, run_indices: Sequence[int], runner: JobRunner, preferred_learner: str | None
) -> dict[int, ModelSelection]:
    """Evaluate `stages` in order in each run of `run_indices`, and return each run's selection by its index."""
    results: dict[int, list[CandidateResult]] = {run_index: [] for run_index in run_indices}
    winners: dict[int, CandidateResult] = {}
    for stage_number, (stage, recipe_candidates) in enumerate(stages.items(), 1):
        label = f"stage {stage_number} of {len(stages)}, {stage}"
        trials = [
            (run_index, candidate, candidate.fill_from_winner(winners[run_index].candidate) if winners else candidate)
            for run_index in run_indices
            for candidate in recipe_candidates
        ]
        selection_jobs = [_make_selection_job(run_index, candidate) for run_index, _, candidate in trials]
        selections = runner.run_jobs(selection_jobs, SelectionResult, f"{label}: selecting")
        tuning_jobs = [
            Job(run_index, JobName.TUNE_HYPERPARAMETERS, (selection.features, candidate.learner, candidate.search))
            for (run_index, _, candidate), selection in zip(trials, selections, strict=True)
        ]
        tunings = runner.run_jobs(tuning_jobs, TuningResult, f"{label}: fitting")
        for (run_index, recipe_candidate, candidate), selection, tuning in zip(
            trials, selections, tunings, strict=True
        ):
            result = CandidateResult(
                stage=stage, recipe_candidate=recipe_candidate, candidate=candidate, selection=selection, tuning=tuning
            )
            results[run_index].append(result)
        winners = {run_index: _select_winner(results[run_index], preferred_learner) for run_index in run_indices}
    return {run_index: ModelSelection(winners[run_index], results[run_index]) for run_index in run_indices}


def _make_selection_job(run_index: int, candidate: Candidate) -> Job:
    # Only a wrapper selector depends on the learner. The others have one job for all learners.
    learner = candidate.learner if candidate.selector in WRAPPER_SELECTORS else None
    return Job(run_index, JobName.SELECT_FEATURES, (candidate.families, candidate.selector, learner))


def describe_selection_rule(preferred_learner: str | None) -> str:
    """Return the rule that selects a run's winner, as text for the report."""
    base_rule = "the lowest inner RMSE wins, and the cheapest of those within 1 % of it"
    if not preferred_learner:
        return base_rule
    challengers = "the candidates that were clearly no worse in the inner folds"
    return f"{get_learner_display_name(preferred_learner)} is preferred; of it and {challengers}, {base_rule}"


def _select_winner(results: Sequence[CandidateResult], preferred_learner: str | None) -> CandidateResult:
    """Return the best of `results` by inner RMSE. Only a non-inferior candidate can displace `preferred_learner`."""
    if preferred_results := [result for result in results if result.candidate.learner == preferred_learner]:
        incumbent = _select_winner(preferred_results, None)
        results = [result for result in results if _is_non_inferior(result.tuning, incumbent.tuning)]
    max_rmse = RMSE_TIE_RATIO * min(result.tuning.inner_rmse for result in results)
    tied_results = [result for result in results if result.tuning.inner_rmse <= max_rmse]
    return min(tied_results, key=lambda result: (result.tuning.operations, result.tuning.inner_rmse))


def _is_non_inferior(challenger: TuningResult, incumbent: TuningResult) -> bool:
    """Return whether the paired excess error over groups is at most zero after a margin for chance is added."""
    excess = np.subtract(challenger.group_errors, incumbent.group_errors)
    return bool(excess.mean() + _MARGIN_STANDARD_ERRORS * excess.std(ddof=len(excess) > 1) / np.sqrt(len(excess)) <= 0)
