"""A scikit-learn estimator that tunes hyperparameters with any of the searches."""

from collections.abc import Mapping
from itertools import product
from typing import Any, ClassVar

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin, clone
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from trainer.folds import make_k_fold_splits
from trainer.learners.constraints import BOOLEAN, REGRESSOR, SEED, Constraints, require_integer, require_option
from trainer.learners.estimators import fit_clone
from trainer.learners.held_out import CrossValidation, compute_mean_square
from trainer.learners.space import check_space, count_dimensions, decode_point
from trainer.search.optimisers import OPTIMISERS, minimise_function

SEARCH_METHODS = ("grid", *OPTIMISERS)


class SearchCV(RegressorMixin, BaseEstimator):
    """Minimise an estimator's cross-validated MSE within a budget of evaluations.

    Parameters
    ----------
    estimator : regressor
    space : mapping
        Maps `set_params` keys to `Real` or `Integer` dimensions, or to lists of values if `method` is "grid".
    method : str
        "grid", "random", "genetic", "firefly", "dragonfly", "eho", "de-eho", "cm-eho" or "cde-eho".
    evaluations : int
        The maximum number of evaluations. A larger grid is sampled at random.
    population : int
        The number of points in a generation.
    folds : int
        The number of cross-validation folds.
    refit : bool
        Whether to fit `best_estimator_` to all rows.
    random_state : int
        The seed of the folds, and by default of the search.
    search_seed : int, optional
        A separate seed for the optimiser, which leaves the folds unchanged.

    Attributes
    ----------
    best_params_ : dict
    best_mse_ : float
    best_predictions_ : ndarray of shape (row_count,)
        The out-of-fold predictions with `best_params_`.
    best_estimator_ : regressor
        Only with `refit`.
    convergence_ : ndarray of shape (evaluation_count,)
        The best MSE after each evaluation.

    Examples
    --------
    >>> from sklearn.linear_model import Ridge
    >>> from spadmap.train import Real, SearchCV
    >>> x = np.random.default_rng(0).normal(size=(60, 12))
    >>> y = 2 * x[:, 3] - 2 * x[:, 7] + np.random.default_rng(1).normal(0, 0.1, 60)
    >>> search = SearchCV(Ridge(), {"alpha": Real(0.01, 100, log=True)}, method="cde-eho", evaluations=20).fit(x, y)
    >>> search.best_params_["alpha"] < 1
    True
    """

    _parameter_constraints: ClassVar[Constraints] = {
        "estimator": REGRESSOR,
        "space": [Mapping],
        "method": require_option(*SEARCH_METHODS),
        "evaluations": require_integer(1),
        "population": require_integer(1),
        "folds": require_integer(2),
        "refit": BOOLEAN,
        "random_state": SEED,
        "search_seed": SEED,
    }

    def __init__(
        self,
        estimator: BaseEstimator,
        space: Any,
        *,
        method: str = "cde-eho",
        evaluations: int = 60,
        population: int = 10,
        folds: int = 5,
        refit: bool = True,
        random_state: int = 0,
        search_seed: int | None = None,
    ) -> None:
        self.estimator = estimator
        self.space = space
        self.method = method
        self.evaluations = evaluations
        self.population = population
        self.folds = folds
        self.refit = refit
        self.random_state = random_state
        self.search_seed = search_seed

    def fit(self, X: Any, y: Any, groups: Any = None) -> SearchCV:
        """Run the search on `X`, of shape (row_count, feature_count), and `y`. Rows with equal `groups` stay in one
        fold.
        """
        self._validate_params()
        check_space(self.space, is_grid=self.method == "grid")
        x, y = validate_data(self, X, y, dtype=float, y_numeric=True, ensure_min_samples=2)
        y = y.astype(float)
        groups = np.arange(len(y)) if groups is None else np.asarray(groups)
        check_consistent_length(y, groups)
        validation = CrossValidation(x, y, groups, make_k_fold_splits(groups, self.folds, self.random_state))
        estimator = clone(self.estimator)
        mse_cache: dict[tuple[Any, ...], float] = {}
        self.best_mse_: float = np.inf

        def compute_mse(params: dict[str, Any]) -> float:
            key = tuple(params.values())
            if key not in mse_cache:
                predictions = validation.predict_out_of_fold(estimator.set_params(**params))
                mse_cache[key] = compute_mean_square(predictions - y)
                if len(mse_cache) == 1 or mse_cache[key] < self.best_mse_:
                    self.best_params_ = params
                    self.best_mse_ = mse_cache[key]
                    self.best_predictions_ = predictions
            return mse_cache[key]

        if self.method == "grid" or not self.space:
            self.convergence_ = np.minimum.accumulate([compute_mse(params) for params in self._sample_grid()])
        else:
            objective = minimise_function(
                self.method,
                lambda point: compute_mse(decode_point(self.space, point)),
                dimension_count=count_dimensions(self.space),
                max_evaluation_count=self.evaluations,
                population_size=self.population,
                seed=self.random_state if self.search_seed is None else self.search_seed,
            )
            self.convergence_ = np.array(objective.convergence)
        if self.refit:
            self.best_estimator_ = fit_clone(estimator.set_params(**self.best_params_), x, y, groups)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict `X`, of shape (row_count, feature_count), with `best_estimator_`."""
        check_is_fitted(self, "best_estimator_")
        return self.best_estimator_.predict(validate_data(self, X, reset=False))

    def _sample_grid(self) -> list[dict[str, Any]]:
        points = [dict(zip(self.space, values, strict=True)) for values in product(*self.space.values())]
        sampled_indices = np.random.default_rng(self.random_state).permutation(len(points))[: self.evaluations]
        return [points[index] for index in np.sort(sampled_indices)]
