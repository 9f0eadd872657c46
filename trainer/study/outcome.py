"""The pooled results of the runs over one set of splits: scores, prediction intervals and the leaderboard."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from edge_runtime.features.feature_set import Feature
from edge_runtime.model.card import ValidationMetrics
from edge_runtime.model.model import Model
from edge_runtime.model.uncertainty import Interval
from trainer.learners.catalogue import get_learner_display_name
from trainer.selection.catalogue import WRAPPER_SELECTORS, get_selector_display_name
from trainer.study.comparison import compare_with_random_search, compute_rmse_difference, compute_selection_stability
from trainer.study.dataset import Dataset
from trainer.study.families import HeatMap
from trainer.study.model_selection import Candidate, CandidateResult
from trainer.study.results import Curve, LeaderboardRow, SearchComparison, Winner
from trainer.study.scores import Scores, compute_scores, compute_within_stage_r2
from trainer.study.split_run import Hyperparameters, PredictionResult, SelectorTrace
from trainer.study.splits import Splits
from trainer.uncertainty import compute_conformal_quantile, fit_interval, widen_interval

_MAX_IMPORTANCE_ROW_COUNT = 500  # bounds the cost of permutation importance


@dataclass(frozen=True)
class CrossValidationResult:
    """The results of all runs on `splits`. Each list has one item per split, with the final fit last."""

    dataset: Dataset
    splits: Splits
    winners: list[CandidateResult]
    candidate_results: list[list[CandidateResult]]
    prediction_results: list[PredictionResult]

    @property
    def winner(self) -> CandidateResult:
        """The winner of the final fit, which is the exported model."""
        return self.winners[-1]

    @property
    def has_external(self) -> bool:
        """Whether the final fit has an external test set."""
        return len(self.splits.final[1]) > 0

    def pool_predictions(
        self, predictions: Sequence[Sequence[float]], external: bool | None = None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Concatenate the test row indices and the `predictions` of the runs.

        `external` selects the external test set or the outer folds. The default is the external set if there is one.
        """
        if external is None:
            external = self.has_external
        runs = slice(-1, None) if external else slice(-1)
        row_indices = np.concatenate([test_indices for _, test_indices in self.splits.all_splits[runs]])
        return row_indices, np.concatenate(predictions[runs])

    def get_held_out_predictions(self, external: bool | None = None) -> tuple[np.ndarray, np.ndarray]:
        """Return the test row indices and the winners' predictions. See `pool_predictions` for `external`."""
        return self.pool_predictions([run.predictions for run in self.prediction_results], external)

    def score_predictions(self, row_indices: np.ndarray, predictions: np.ndarray) -> Scores:
        """Score `predictions` against the readings at `row_indices`."""
        return compute_scores(self.dataset.target[row_indices], predictions)

    def compute_validation_metrics(
        self, validation_description: str, stage_labels: np.ndarray | None
    ) -> ValidationMetrics:
        """Return the metrics for the model card. The interval covers the folds and any external test set."""
        held_out_sets = [self.get_held_out_predictions(external) for external in {False, self.has_external}]
        interval = max(
            compute_conformal_quantile(np.abs(predictions - self.dataset.target[row_indices]))
            for row_indices, predictions in held_out_sets
        )
        row_indices, predictions = self.get_held_out_predictions()
        within_stage_r2 = None
        if stage_labels is not None:
            within_stage_r2 = compute_within_stage_r2(
                self.dataset.target[row_indices], predictions, stage_labels[row_indices]
            )
        return self.score_predictions(row_indices, predictions).to_validation_metrics(
            validation_description, interval, within_stage_r2
        )

    def fit_prediction_interval(self) -> Interval:
        """Fit the prediction interval to the outer folds, and widen it if an external test set requires that."""
        interval = self._fit_interval(*self.get_held_out_predictions(external=False))
        if not self.has_external:
            return interval
        row_indices, predictions = self.get_held_out_predictions()
        return widen_interval(interval, predictions, predictions - self.dataset.target[row_indices])

    def compute_fold_coverage(self) -> list[float]:
        """Return the fraction of each fold's rows that are within an interval fitted to the other folds."""
        row_indices, predictions = self.get_held_out_predictions(external=False)
        if len(self.splits.outer) <= 1:
            return []
        coverages = []
        for _, test_indices in self.splits.outer:
            is_in_fold = np.isin(row_indices, test_indices)
            interval = self._fit_interval(row_indices[~is_in_fold], predictions[~is_in_fold])
            half_widths = interval.compute_half_widths(predictions[is_in_fold])
            absolute_errors = np.abs(predictions - self.dataset.target[row_indices])[is_in_fold]
            coverages.append(float(np.mean(absolute_errors <= half_widths)))
        return coverages

    def _fit_interval(self, row_indices: np.ndarray, predictions: np.ndarray) -> Interval:
        return fit_interval(
            predictions, predictions - self.dataset.target[row_indices], self.dataset.groups[row_indices]
        )

    def rank_candidates(self) -> list[tuple[CandidateResult, ...]]:
        """Return each candidate's results in all runs, in order of increasing held-out RMSE."""
        return sorted(
            zip(*self.candidate_results, strict=True),
            key=lambda results: self.score_predictions(*self.pool_candidate_predictions(results)).rmse,
        )

    def pool_candidate_predictions(self, candidate_results: Sequence[CandidateResult]) -> tuple[np.ndarray, np.ndarray]:
        """Return the test row indices and predictions of one candidate, given its result in each run."""
        return self.pool_predictions([result.tuning.predictions for result in candidate_results])

    def build_leaderboard(self, headline: Candidate | None) -> list[LeaderboardRow]:
        """Return the leaderboard's rows, best first. The row of the candidate `headline` is marked."""
        win_counts = Counter((winner.stage, winner.recipe_candidate) for winner in self.winners[:-1])
        stages = list(dict.fromkeys(result.stage for result in self.candidate_results[-1]))
        ranking = self.rank_candidates()
        winner_results = next(results for results in ranking if results[-1] is self.winner)
        row_indices, winner_predictions = self.pool_candidate_predictions(winner_results)
        readings = self.dataset.target[row_indices]
        groups = self.dataset.groups[row_indices]
        leaderboard = []
        for line_number, results in enumerate(ranking, 1):
            final_result = results[-1]
            _, predictions = self.pool_candidate_predictions(results)
            leaderboard.append(
                LeaderboardRow(
                    line=line_number,
                    stage=stages.index(final_result.stage) + 1,
                    candidate=str(final_result.recipe_candidate),
                    scores=self.score_predictions(row_indices, predictions),
                    difference=compute_rmse_difference(predictions - readings, winner_predictions - readings, groups),
                    inner_rmse=final_result.tuning.inner_rmse,
                    features=len(final_result.selection.features),
                    selected=tuple(feature.name for feature in final_result.selection.features),
                    settings=_strip_parameter_prefixes(final_result),
                    stability=compute_selection_stability(results),
                    operations=final_result.tuning.operations,
                    wins=win_counts[final_result.stage, final_result.recipe_candidate],
                    exported=final_result is self.winner,
                    headline=final_result.recipe_candidate == headline,
                )
            )
        return leaderboard

    def compare_searches(self) -> list[SearchComparison]:
        """Compare each search with random search, over the runs that have test rows."""
        tested_runs = [
            (test_indices, results)
            for (_, test_indices), results in zip(self.splits.all_splits, self.candidate_results, strict=True)
            if len(test_indices)
        ]
        return compare_with_random_search(tested_runs, self.dataset.target, self.dataset.groups)

    def describe_winner(self, model: Model) -> Winner:
        """Return the report's description of the winner, whose exported form is `model`."""
        winner = self.winner
        # The same selection in every run, or that run's own winner where a later stage chose this one.
        matching_results = [
            next((result for result in results if result.candidate.pipeline == winner.candidate.pipeline), run_winner)
            for results, run_winner in zip(self.candidate_results, self.winners, strict=True)
        ]
        selection_counts = Counter(feature.name for result in matching_results for feature in result.selection.features)
        return Winner(
            description=str(winner.candidate),
            settings=_strip_parameter_prefixes(winner),
            features=winner.selection.features,
            importance=self._compute_permutation_importance(model),
            stability={name: count / len(matching_results) for name, count in selection_counts.most_common()},
        )

    def _compute_permutation_importance(self, model: Model) -> dict[str, float]:
        """Return the RMS change in the predictions of `model` when each feature is permuted, largest first."""
        rng = np.random.default_rng(0)
        row_indices = rng.permutation(self.splits.final[0])[:_MAX_IMPORTANCE_ROW_COUNT]
        columns = self.dataset.measurements.select_rows(row_indices).compute_features(model.card.inputs)
        columns = columns[:, np.isfinite(columns).all(axis=0)]
        baseline_predictions = model.predict(columns)
        importances = {}
        for feature_index, name in enumerate(model.card.inputs.names):
            shuffled = columns.copy()
            shuffled[feature_index] = np.roll(columns[feature_index], 1)
            importances[name] = float(np.sqrt(np.mean((model.predict(shuffled) - baseline_predictions) ** 2)))
        return dict(sorted(importances.items(), key=lambda item: -item[1]))

    def collect_traces(self) -> dict[str, SelectorTrace]:
        """Return the traces of the final fit's selectors, by display name."""
        return {
            f"{_describe_selector(result)} on {trace.families}": trace
            for result in self.candidate_results[-1]
            for trace in result.selection.traces
        }

    def collect_selections(self) -> dict[str, tuple[Feature, ...]]:
        """Return the features that the final fit's selectors and index searches selected, by display name."""
        return {
            f"{_describe_selector(result)} on {' + '.join(result.candidate.families or ())}": result.selection.features
            for result in self.candidate_results[-1]
            if result.selection.traces or result.selection.heat_maps
        }

    def collect_heat_maps(self) -> list[HeatMap]:
        """Return the distinct heat maps of the final fit's index searches."""
        heat_maps_by_title = {
            heat_map.title: heat_map for result in self.candidate_results[-1] for heat_map in result.selection.heat_maps
        }
        return list(heat_maps_by_title.values())

    def collect_convergence_curves(self) -> list[Curve]:
        """Return the curves of the pipelines that random search was run on, or else of the winner's."""
        results_by_candidate = {
            result.candidate: result for result in self.candidate_results[-1] if result.candidate.search != "none"
        }
        compared_pipelines = {candidate.pipeline for candidate in results_by_candidate if candidate.search == "random"}
        return [
            Curve(
                name=f"{candidate.learner}, {candidate.search}",
                points=result.tuning.convergence,
                is_random_search=candidate.search == "random",
            )
            for candidate, result in results_by_candidate.items()
            if len(result.tuning.convergence) > 1
            and (
                candidate.pipeline in compared_pipelines
                if compared_pipelines
                else result.selection == self.winner.selection
            )
        ]


def _describe_selector(result: CandidateResult) -> str:
    selector, learner = str(result.candidate.selector), str(result.candidate.learner)
    if selector in WRAPPER_SELECTORS:
        return f"{get_selector_display_name(selector)} for {get_learner_display_name(learner)}"
    return "index search" if selector == "none" else get_selector_display_name(selector)


def _strip_parameter_prefixes(result: CandidateResult) -> Hyperparameters:
    return {
        learner: {name.removeprefix("estimator__"): value for name, value in settings.items()}
        for learner, settings in result.tuning.settings.items()
    }
