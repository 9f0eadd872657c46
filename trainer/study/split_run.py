"""The jobs of one run of a study. Each uses only the training rows' readings, and returns a serialisable result."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator

from edge_runtime.core.strict_model import StrictModel
from edge_runtime.features.feature_set import Feature
from trainer.folds import make_k_fold_splits
from trainer.learners.catalogue import ENSEMBLE_LEARNERS, SINGLE_LEARNERS, LearnerConfig, estimate_operation_count
from trainer.learners.ensembles import compute_blend_weights
from trainer.learners.estimators import fit_clone
from trainer.learners.held_out import CrossValidation, Fold, compute_mean_square, predict_fold
from trainer.learners.pls import PLSR
from trainer.recipes.recipe import Budget
from trainer.search.search_cv import SearchCV
from trainer.selection.base import Selector
from trainer.selection.catalogue import SELECTORS, WRAPPER_SELECTORS, SelectorConfig
from trainer.study.dataset import Dataset
from trainer.study.families import FeatureFamilies, HeatMap, has_mixed_units, is_texture_family

Hyperparameters = dict[str, dict[str, Any]]  # per learner or member, its `set_params` values
_SCREENING_ROW_COUNT = 600  # the sample on which SVR's grid is searched in a table of over twice as many rows
_MAX_CURVE_POINT_COUNT = 200  # of a stored convergence curve
_OPERATIONS_PER_FEATURE = 4  # a nominal cost of computing one feature at one pixel
_WRAPPER_FEATURE_COUNT = 5  # the nominal subset size for which a wrapper selector's learner is configured
_DEFAULT_GRID_EVALUATION_COUNT = 1000  # exceeds the size of every default grid
_MAX_BASELINE_COMPONENT_COUNT = 20


class SelectorTrace(StrictModel):
    """The record of one selector's fit to spectral or texture features.

    Attributes
    ----------
    families : str
        The names of the feature families, joined by " + ".
    path : tuple
        The (feature count, RMSE) at each step.
    steps, importances : tuple
        The selector's `steps_`, and its `importances_` by feature name.
    kept : int
        The number of selected features.
    """

    families: str
    path: tuple[tuple[int, float], ...]
    steps: tuple[dict[str, int | float], ...]
    importances: dict[str, float]
    kept: int


class SelectionResult(StrictModel):
    """The selected features, with the traces and heat maps that the report shows."""

    features: tuple[Feature, ...]
    traces: tuple[SelectorTrace, ...] = ()
    heat_maps: tuple[HeatMap, ...] = ()
    notes: tuple[str, ...] = ()


class TuningResult(StrictModel):
    """The tuned hyperparameters of one learner, with its inner errors and its predictions of the test rows.

    `convergence` has (evaluation count, best inner RMSE) points. `operations` is the estimated cost per pixel.
    """

    settings: Hyperparameters
    inner_rmse: float
    group_errors: tuple[float, ...]  # each group's sum of squared inner errors
    operations: int
    convergence: tuple[tuple[int, float], ...]
    predictions: tuple[float, ...]


class PredictionResult(StrictModel):
    """The predictions of a run's test rows."""

    predictions: tuple[float, ...]


@dataclass(frozen=True)
class SplitRun:
    """One run of the whole procedure: an outer fold, or the final fit."""

    train: Dataset
    test: Dataset
    families: FeatureFamilies
    budget: Budget
    inner_fold_count: int
    seed: int
    search_seed: int
    is_reported: bool = False  # whether the report shows its selections in detail

    def make_learner_config(self, feature_count: int) -> LearnerConfig:
        """Return the configuration of a learner for this run's training rows and `feature_count` features."""
        return LearnerConfig(
            row_count=len(self.train), feature_count=feature_count, seed=self.seed, effort=self.budget.learner_effort
        )

    def select_features(self, families: tuple[str, ...], selector: str, learner: str | None) -> SelectionResult:
        """Select from `families` with `selector`. `learner` is only used by a wrapper selector.

        Spectral features and textures are selected separately and then joined, as in the litchi and pear papers.
        """
        features: dict[str, Feature] = {}
        traces: list[SelectorTrace] = []
        heat_maps: list[HeatMap] = []
        notes: list[str | None] = []
        for is_texture in dict.fromkeys(map(is_texture_family, families)):
            family_group = [family for family in families if is_texture_family(family) == is_texture]
            group_features: list[Feature] = []
            for family in family_group:
                candidates = self.families.find_candidates(family, self.train)
                group_features += candidates.features
                if self.is_reported:
                    heat_maps += candidates.heat_maps
                notes.append(candidates.note)
            if group_features and selector != "none":
                transformer = SELECTORS[selector](self._make_selector_config(family_group, selector, learner))
                transformer.fit(self.train.compute_feature_matrix(group_features), self.train.target, self.train.groups)
                if self.is_reported:
                    traces.append(_build_trace(transformer, family_group, group_features))
                group_features = [group_features[index] for index in transformer.get_support(indices=True)]
                notes.append(transformer.note_)
            features |= {feature.formula: feature for feature in group_features}
        if not features:
            notes.append(f"no band combination of {'+'.join(families)} was defined on every row, so the bands stood in")
        selected_features = tuple(features.values() or self.families.get_fixed_features("bands"))
        return SelectionResult(
            features=selected_features,
            traces=tuple(traces),
            heat_maps=tuple(heat_maps),
            notes=tuple(filter(None, notes)),
        )

    def _make_selector_config(self, families: list[str], selector: str, learner: str | None) -> SelectorConfig:
        estimator = None
        if selector in WRAPPER_SELECTORS and learner:
            # Use half the trees, since these fits only rank subsets.
            config = replace(self.make_learner_config(_WRAPPER_FEATURE_COUNT), effort=self.budget.learner_effort / 2)
            estimator = build_estimator(learner, {}, config)
        return SelectorConfig(
            row_count=len(self.train),
            fold_count=self.inner_fold_count,
            seed=self.seed,
            effort=self.budget.selector_effort,
            has_mixed_units=has_mixed_units(families),
            estimator=estimator,
            cars_run_count=self.budget.cars_runs,
            is_reported=self.is_reported,
        )

    def tune_hyperparameters(self, features: tuple[Feature, ...], learner: str, search: str) -> TuningResult:
        """Tune `learner` on `features` with the method `search`. An ensemble's members are tuned separately."""
        fold = self._make_fold(features)
        config = self.make_learner_config(len(features))
        members = ENSEMBLE_LEARNERS[learner].member_names if learner in ENSEMBLE_LEARNERS else (learner,)
        searches = {member: _fit_search(member, self._build_search(member, search, config), fold) for member in members}
        settings = {member: search_cv.best_params_ for member, search_cv in searches.items()}
        if learner == "blend":
            settings[learner] = {
                "weights": compute_blend_weights([search_cv.best_mse_ for search_cv in searches.values()])
            }
        estimator = build_estimator(learner, settings, config)
        if learner == "blend":
            member_predictions = [search_cv.best_predictions_ for search_cv in searches.values()]
            inner_predictions = np.average(member_predictions, axis=0, weights=estimator.weights)
        elif learner in ENSEMBLE_LEARNERS:
            splits = make_k_fold_splits(fold.groups, self.inner_fold_count, self.seed)
            inner_predictions = CrossValidation(fold.x, fold.y, fold.groups, splits).predict_out_of_fold(estimator)
        else:
            inner_predictions = searches[learner].best_predictions_
        if learner in ENSEMBLE_LEARNERS:
            mse_curve = np.array([compute_mean_square(inner_predictions - fold.y)])
        else:
            mse_curve = searches[learner].convergence_
        steps = np.unique(np.linspace(0, len(mse_curve) - 1, _MAX_CURVE_POINT_COUNT).astype(int))
        _, group_codes = np.unique(fold.groups, return_inverse=True)
        return TuningResult(
            settings=settings,
            inner_rmse=float(np.sqrt(mse_curve[-1])),
            group_errors=tuple(np.bincount(group_codes, (inner_predictions - fold.y) ** 2).tolist()),
            operations=estimate_operation_count(estimator, config) + _OPERATIONS_PER_FEATURE * len(features),
            convergence=tuple(
                (int(step) + 1, float(np.sqrt(mse_curve[step]))) for step in steps if np.isfinite(mse_curve[step])
            ),
            predictions=tuple(predict_fold(estimator, fold).tolist()) if len(self.test) else (),
        )

    def _build_search(self, name: str, method: str, config: LearnerConfig) -> SearchCV:
        learner = SINGLE_LEARNERS[name](config)
        # The default grid is always searched in full. The budget limits the searches that a recipe compares.
        uses_default_grid = method == "none" or (method == "grid" and learner.grid == learner.default_grid)
        space: Mapping[str, Any]
        if uses_default_grid:
            space = learner.default_grid
        elif method == "grid":
            space = learner.grid
        else:
            space = learner.space
        return SearchCV(
            learner.estimator,
            space,
            method="grid" if uses_default_grid else method,
            evaluations=_DEFAULT_GRID_EVALUATION_COUNT if uses_default_grid else self.budget.evaluations,
            population=self.budget.population,
            folds=self.inner_fold_count,
            refit=False,
            random_state=self.seed,
            search_seed=self.search_seed,
        )

    def fit_estimator(
        self, features: tuple[Feature, ...], learner: str, hyperparameters: Hyperparameters
    ) -> BaseEstimator:
        """Return `learner` with `hyperparameters`, fitted to `features` of the training rows."""
        estimator = build_estimator(learner, hyperparameters, self.make_learner_config(len(features)))
        return fit_clone(estimator, self.train.compute_feature_matrix(features), self.train.target, self.train.groups)

    def predict_test_rows(
        self, features: tuple[Feature, ...], learner: str, hyperparameters: Hyperparameters
    ) -> PredictionResult:
        """Predict the test rows with the same estimator that would be exported."""
        if not len(self.test):
            return PredictionResult(predictions=())
        predictions = self.fit_estimator(features, learner, hyperparameters).predict(self._make_fold(features).x_test)
        return PredictionResult(predictions=tuple(np.ravel(predictions).tolist()))

    def predict_test_rows_fast(
        self, features: tuple[Feature, ...], learner: str, hyperparameters: Hyperparameters
    ) -> np.ndarray:
        """Predict the test rows like `predict_test_rows`, but with the faster fits that tuning uses."""
        estimator = build_estimator(learner, hyperparameters, self.make_learner_config(len(features)))
        return predict_fold(estimator, self._make_fold(features))

    def predict_plsr_baseline(self) -> PredictionResult:
        """Predict the test rows by centred PLSR on all bands, with `n_components` tuned on the inner folds."""
        fold = self._make_fold(tuple(Feature(name=symbol, formula=symbol) for symbol in self.train.band_symbols))
        grid = {"n_components": range(1, _MAX_BASELINE_COMPONENT_COUNT + 1)}
        search = SearchCV(PLSR(), grid, method="grid", folds=self.inner_fold_count, refit=False, random_state=self.seed)
        estimator = PLSR(**search.fit(fold.x, fold.y, fold.groups).best_params_)
        return PredictionResult(predictions=tuple(predict_fold(estimator, fold).tolist()))

    def predict_index_baseline(self) -> PredictionResult:
        """Predict the test rows by linear regression on the index or band that correlates best."""
        (index,) = self.families.find_candidates("best-index", self.train).features
        return PredictionResult(predictions=tuple(predict_fold(PLSR(1), self._make_fold((index,))).tolist()))

    def _make_fold(self, features: tuple[Feature, ...]) -> Fold:
        """Return the fold of `features`. Undefined test values get the training median, so no test row is dropped."""
        x_train = self.train.compute_feature_matrix(features)
        x_test = self.test.compute_feature_matrix(features)
        x_test = np.where(np.isnan(x_test), np.median(x_train, axis=0), x_test)
        return Fold(x_train, self.train.target, self.train.groups, x_test)


def _fit_search(learner: str, search: SearchCV, fold: Fold) -> SearchCV:
    """Fit `search` to `fold`. SVR's time is quadratic in the rows, so a large table's grid is searched on a sample."""
    if learner == "svr" and search.method == "grid" and len(fold.y) > 2 * _SCREENING_ROW_COUNT:
        row_indices = np.linspace(0, len(fold.y) - 1, _SCREENING_ROW_COUNT).astype(int)
        best_params = search.fit(fold.x[row_indices], fold.y[row_indices], fold.groups[row_indices]).best_params_
        search.set_params(space={name: [value] for name, value in best_params.items()})
    return search.fit(fold.x, fold.y, fold.groups)


def _build_trace(fitted_selector: Selector, families: list[str], features: list[Feature]) -> SelectorTrace:
    return SelectorTrace(
        families=" + ".join(families),
        path=tuple(fitted_selector.path_),
        steps=tuple(fitted_selector.steps_),
        importances={features[column].name: importance for column, importance in fitted_selector.importances_.items()},
        kept=int(fitted_selector.support_.sum()),
    )


def build_estimator(learner: str, hyperparameters: Hyperparameters, config: LearnerConfig) -> BaseEstimator:
    """Return the unfitted estimator of `learner` for `config`, with `hyperparameters` applied to it and its members."""
    if learner in ENSEMBLE_LEARNERS:
        members = [
            build_estimator(member, hyperparameters, config) for member in ENSEMBLE_LEARNERS[learner].member_names
        ]
        estimator = ENSEMBLE_LEARNERS[learner].combine_members(members, config)
    else:
        estimator = SINGLE_LEARNERS[learner](config).estimator
    return estimator.set_params(**hyperparameters.get(learner, {}))
