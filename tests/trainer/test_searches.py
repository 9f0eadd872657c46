"""The optimisers, search spaces and `SearchCV`."""

import numpy as np
import pytest
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR

from trainer.folds import make_k_fold_splits
from trainer.learners.space import Integer, Real, Vector, decode_point
from trainer.search.optimisers import OPTIMISERS, minimise_function
from trainer.search.search_cv import SearchCV

# (half-width of the domain, function). OPTIMUM is off the centre, towards which some optimisers are biased.
FUNCTIONS = {
    "sphere": (5.12, lambda x: (x**2).sum()),
    "rosenbrock": (2.048, lambda x: (100 * (x[1:] + 1 - (x[:-1] + 1) ** 2) ** 2 + x[:-1] ** 2).sum()),
    "rastrigin": (5.12, lambda x: (10 + x**2 - 10 * np.cos(2 * np.pi * x)).sum()),
    "ackley": (
        32.8,
        lambda x: 20 + np.e - 20 * np.exp(-0.2 * np.sqrt((x**2).mean())) - np.exp(np.cos(2 * np.pi * x).mean()),
    ),
}
OPTIMUM = np.array([0.2, 0.7, 0.35, 0.8, 0.6, 0.25])


def compute_median_best(method, name):
    half_width, function = FUNCTIONS[name]
    return np.median(
        [
            minimise_function(
                method, lambda point: function(2 * half_width * (point - OPTIMUM)), 6, 1000, 20, seed
            ).best_value
            for seed in range(7)
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_population_searches_beat_random_search(name):
    random_search_best = compute_median_best("random", name)
    assert [method for method in OPTIMISERS if compute_median_best(method, name) > 0.8 * random_search_best] == [
        "random"
    ]


def run_recorded_search(method, max_evaluation_count):
    """Return the evaluated points and the objective of a search whose function is infinite in part of the cube."""
    points = []

    def compute_value(point):
        points.append(point.copy())
        return np.inf if point[0] > 0.8 else point.sum()

    objective = minimise_function(method, compute_value, 2, max_evaluation_count, population_size=5, seed=0)
    return np.array(points), objective


@pytest.mark.parametrize("method", OPTIMISERS)
@pytest.mark.parametrize("evaluation_count", [3, 37])
def test_search_uses_exact_budget(method, evaluation_count):
    points, objective = run_recorded_search(method, evaluation_count)
    assert len(points) == len(objective.convergence) == evaluation_count


@pytest.mark.parametrize("method", OPTIMISERS)
def test_search_stays_in_unit_cube(method):
    points, _ = run_recorded_search(method, 37)
    assert ((points >= 0) & (points <= 1)).all()


@pytest.mark.parametrize("method", OPTIMISERS)
def test_search_records_best_point(method):
    _, objective = run_recorded_search(method, 37)
    assert objective.best_value == objective.best_point.sum() == objective.convergence[-1]


@pytest.mark.parametrize("method", OPTIMISERS)
def test_search_is_reproducible(method):
    first_points, _ = run_recorded_search(method, 37)
    second_points, _ = run_recorded_search(method, 37)
    np.testing.assert_array_equal(second_points, first_points)


def test_stalled_search_stops():
    assert len(minimise_function("genetic", lambda _: 1.0, 2, 10_000, 5, 0).convergence) == 200


def test_decode_point_maps_coordinates_to_bounds():
    space = {"rate": Real(0.01, 1, log=True), "depth": Integer(3, 10), "start": Vector(-1, 1, 2)}
    assert decode_point(space, np.array([0.5, 1, 0, 1])) == {"rate": pytest.approx(0.1), "depth": 10, "start": (-1, 1)}


def make_grouped_data():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(60, 2))
    return x, np.sin(2 * x[:, 0]) + rng.normal(0, 0.1, 60), np.arange(60) // 3


def test_grid_search_equals_scikit_learn_on_grouped_folds():
    x, y, groups = make_grouped_data()
    grid = {"C": [0.1, 1, 10], "gamma": [0.01, 0.3, 10]}
    search = SearchCV(SVR(), grid, method="grid").fit(x, y, groups)
    splits = make_k_fold_splits(groups, 5, 0)
    expected = GridSearchCV(SVR(), grid, cv=splits, scoring="neg_mean_squared_error").fit(x, y)
    assert search.best_params_ == expected.best_params_
    assert search.best_mse_ == pytest.approx(-expected.best_score_)


def test_search_works_in_pipeline():
    x, y, _ = make_grouped_data()
    search = SearchCV(SVR(), {"C": Real(0.01, 100, log=True), "gamma": Real(1e-3, 10, log=True)}, evaluations=20)
    assert np.corrcoef(cross_val_predict(make_pipeline(StandardScaler(), search), x, y, cv=3), y)[0, 1] > 0.9
