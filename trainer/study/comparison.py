"""Paired comparisons of candidates, and the stability of their feature selections."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.stats import t as t_distribution

from trainer.study.model_selection import CandidateResult
from trainer.study.results import RmseDifference, SearchComparison
from trainer.study.split_run import TuningResult

_CONFIDENCE_QUANTILE = 0.975  # of the t distribution, for two-sided 95 % limits


class _SearchTrial(NamedTuple):
    """The results of one search and of random search, for the same features and learner in one run."""

    run_index: int
    test_indices: np.ndarray
    tuning: TuningResult
    baseline_tuning: TuningResult


def compute_rmse_difference(errors: np.ndarray, reference_errors: np.ndarray, groups: np.ndarray) -> RmseDifference:
    """Return the difference between two RMSEs on the same rows, with paired 95 % confidence limits.

    Parameters
    ----------
    errors, reference_errors : ndarray of shape (row_count,)
        The prediction errors of two models, in the target's unit.
    groups : ndarray of shape (row_count,)
        Each row's group. Groups are the independent units, however often their rows were held out.

    Returns
    -------
    RmseDifference
        The RMSE of `errors` minus that of `reference_errors`. The limits are None with fewer than two groups.
    """
    _, group_codes = np.unique(groups, return_inverse=True)
    group_count = int(group_codes.max()) + 1
    excess = errors**2 - reference_errors**2
    mean_excess = excess.mean()
    # The difference of the mean squares, over the sum of the RMSEs, is the difference of the RMSEs.
    rmse_sum = float(np.sqrt(np.mean(errors**2)) + np.sqrt(np.mean(reference_errors**2))) or 1.0
    if group_count < 2:
        return RmseDifference(rmse=mean_excess / rmse_sum, low=None, high=None)
    deviations = np.bincount(group_codes, excess - mean_excess)
    deviation_of_sum = np.sqrt(group_count / (group_count - 1) * deviations @ deviations)
    margin = t_distribution.ppf(_CONFIDENCE_QUANTILE, group_count - 1) * deviation_of_sum / len(excess)
    return RmseDifference(
        rmse=mean_excess / rmse_sum, low=(mean_excess - margin) / rmse_sum, high=(mean_excess + margin) / rmse_sum
    )


def compute_selection_stability(candidate_results: Sequence[CandidateResult]) -> float | None:
    """Return the mean Jaccard index of the features that two runs selected, or None if there is only one run."""
    # A single hold-out and its final fit have one result object, which counts once.
    distinct_results = {id(result): result for result in candidate_results}.values()
    name_sets = [{feature.name for feature in result.selection.features} for result in distinct_results]
    jaccard_indices = [len(first & second) / len(first | second) for first, second in combinations(name_sets, 2)]
    return float(np.mean(jaccard_indices)) if jaccard_indices else None


def compare_with_random_search(
    runs: Sequence[tuple[np.ndarray, list[CandidateResult]]], target: np.ndarray, groups: np.ndarray
) -> list[SearchComparison]:
    """Compare each search with random search for the same features and learner.

    Each item of `runs` has the indices of a run's test rows in `target` and `groups`, and its candidates' results.
    Each run has a different search seed.
    """
    trials_by_search: dict[str, list[_SearchTrial]] = {}
    for run_index, (test_indices, results) in enumerate(runs):
        baseline_tunings = {
            result.candidate.pipeline: result.tuning for result in results if result.candidate.search == "random"
        }
        for candidate, result in {result.candidate: result for result in results}.items():
            if candidate.search not in ("none", "random") and candidate.pipeline in baseline_tunings:
                trial = _SearchTrial(run_index, test_indices, result.tuning, baseline_tunings[candidate.pipeline])
                trials_by_search.setdefault(str(candidate.search), []).append(trial)
    comparisons = []
    for search, trials in trials_by_search.items():
        row_indices = np.concatenate([trial.test_indices for trial in trials])
        errors = np.concatenate([trial.tuning.predictions for trial in trials]) - target[row_indices]
        baseline_errors = np.concatenate([trial.baseline_tuning.predictions for trial in trials]) - target[row_indices]
        is_lower = [trial.tuning.inner_rmse < trial.baseline_tuning.inner_rmse for trial in trials]
        comparisons.append(
            SearchComparison(
                search=search,
                seeds=len({trial.run_index for trial in trials}),
                lower_inner_rmse=float(np.mean(is_lower)),
                difference=compute_rmse_difference(errors, baseline_errors, groups[row_indices]),
            )
        )
    return comparisons
