"""The feature selectors, compared with brute force, scikit-learn, SciPy and reference values for the corn spectra."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.linalg import qr
from scipy.stats import spearmanr
from sklearn.cross_decomposition import PLSRegression
from sklearn.feature_selection import SequentialFeatureSelector
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import LeaveOneGroupOut, cross_val_predict, cross_val_score
from sklearn.pipeline import make_pipeline

from edge_runtime.features.formula import Channel
from tests.support.commands import SHARED_DATA_DIRECTORY, requires_shared_data
from trainer.folds import make_interleaved_splits
from trainer.learners.estimators import NeighboursRegressor
from trainer.learners.pls import PLSR
from trainer.samples.table import read_sample_table
from trainer.selection.best_subset import BestSubset
from trainer.selection.cars import CARS
from trainer.selection.catalogue import SELECTORS, SelectorConfig
from trainer.selection.index_search import search_index_bands
from trainer.selection.outliers import compute_inlier_mask
from trainer.selection.pls_scores import PlsSubsetScorer
from trainer.selection.spa import SPA, compute_prefix_press, compute_projection_chain
from trainer.selection.stepwise import AFFS, SpearmanFilter, compute_forward_order


def make_sparse_data(row_count=80, column_count=14, seed=0):
    """Return random features, and a target that depends only on columns 2 and 7."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count))
    return x, 3 * x[:, 2] - 3 * x[:, 7] + rng.normal(0, 0.3, row_count)


def make_selector(name):
    return SELECTORS[name](
        SelectorConfig(row_count=80, fold_count=5, seed=0, effort=1, has_mixed_units=False, estimator=PLSR(3))
    )


@pytest.mark.parametrize("name", [name for name in SELECTORS if name != "spearman"])  # it weighs each column alone
def test_selector_finds_informative_columns(name):
    x, y = make_sparse_data(200)
    x[:, 0] = 5  # constant
    x[:, 13] = x[:, 2]  # a duplicate
    x[:, 12] = np.float32(x[:, 5] + 1)  # collinear up to rounding
    selected = set(make_selector(name).fit(x, y, groups=np.arange(200) // 4).get_support(indices=True))
    assert {2, 7} <= selected
    assert not {0, 13} & selected
    assert len(selected) <= 8 or name == "spa"  # its chains are built without the target


@pytest.mark.parametrize("name", SELECTORS)
@pytest.mark.parametrize("shape", [(8, 1), (8, 3), (9, 40)])
def test_selector_keeps_at_least_one_column(name, shape):
    rng = np.random.default_rng(0)
    assert make_selector(name).fit(rng.random(shape), rng.random(shape[0]), np.arange(shape[0]) % 3).support_.any()


@pytest.mark.parametrize("name", ["scars", "iriv-spa", "affs", "rfe"])
def test_selector_works_in_pipeline(name):
    assert (
        cross_val_score(make_pipeline(make_selector(name), LinearRegression()), *make_sparse_data(), cv=3).min() > 0.95
    )


@pytest.mark.slow
@pytest.mark.parametrize("scale", [False, True])
def test_subset_scores_equal_scikit_learn(scale):
    x, y = make_sparse_data(40, 9)
    scorer = PlsSubsetScorer(x, y, np.arange(40), 5, scale)
    columns = np.array([1, 2, 4, 8])

    def compute_expected_score(subset):
        models = (PLSRegression(count, scale=scale) for count in (1, 2, 3))
        folds = make_interleaved_splits(y, np.arange(40), 5)
        return min(np.sqrt(np.mean((cross_val_predict(model, x[:, subset], y, cv=folds) - y) ** 2)) for model in models)

    subset_score, toggled_scores = scorer.score_toggled_subsets(columns, np.arange(9), 3)
    np.testing.assert_allclose(
        [subset_score, *toggled_scores],
        [compute_expected_score(columns), *(compute_expected_score(sorted({*columns} ^ {i})) for i in range(9))],
    )


@pytest.mark.slow
@given(seed=st.integers(0, 10_000), max_features=st.integers(1, 7), noise=st.sampled_from([0.1, 1, 10]))
def test_best_subset_equals_brute_force(seed, max_features, noise):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(30, 9)) + 2 * rng.normal(size=(30, 1))
    x[:, 8] = x[:, 0] - x[:, 1]
    y = x @ (rng.normal(size=9) * (rng.random(9) < 0.6)) + rng.normal(0, noise, 30)

    def compute_bic(columns):
        design = np.column_stack([np.ones(30), x[:, columns]])
        return 30 * np.log(((design @ np.linalg.lstsq(design, y)[0] - y) ** 2).sum()) + len(columns) * np.log(30)

    best_bic = min(
        compute_bic(list(columns)) for size in range(1, max_features + 1) for columns in combinations(range(9), size)
    )
    assert compute_bic(BestSubset(max_features).fit(x, y).get_support(indices=True)) == pytest.approx(best_bic)


def test_best_subset_handles_forty_columns():
    assert {2, 7} <= set(BestSubset().fit(*make_sparse_data(150, 40)).get_support(indices=True))


def test_forward_selection_equals_scikit_learn():
    x, y = make_sparse_data(seed=3)
    all_rows_split = [(np.arange(80), np.arange(80))]
    expected = SequentialFeatureSelector(LinearRegression(), n_features_to_select=5, cv=all_rows_split).fit(x, y)
    assert sorted(compute_forward_order(x, y, 5)[0]) == expected.get_support(indices=True).tolist()


def test_affs_depends_on_its_learner():
    x, _ = make_sparse_data(200, 8)
    y = 2 * x[:, 1] + 4 * np.abs(x[:, 4])
    assert AFFS(NeighboursRegressor(), max_features=2).fit(x, y).get_support(indices=True).tolist() == [1, 4]
    assert AFFS(PLSR(), max_features=1).fit(x, y).get_support(indices=True).tolist() == [1]


def make_correlated_data():
    x, y = make_sparse_data()
    return x + np.linspace(0, 0.5, 14) * y[:, None], y


def test_spearman_filter_matches_scipy():
    x, y = make_correlated_data()
    expected = [abs(spearmanr(column, y).statistic) > 0.65 for column in x.T]
    assert SpearmanFilter().fit(x, y).support_.tolist() == expected


def test_spearman_filter_notes_fallback():
    strict = SpearmanFilter(0.99, fallback=2).fit(*make_correlated_data())
    assert strict.support_.sum() == 2
    assert "best few" in strict.note_


def test_spa_chain_matches_pivoted_qr():
    x, _ = make_sparse_data()
    inflated = x * np.where(np.arange(14) == 5, 100, 1)
    assert compute_projection_chain(x.T @ x, 5, 9).tolist() == qr(inflated, pivoting=True)[2][:9].tolist()


@pytest.mark.parametrize("group_size", [1, 5])
def test_press_equals_refitting(group_size):
    x, y = make_sparse_data(30, 8)
    groups = np.arange(30) // group_size
    refitted = [
        cross_val_predict(LinearRegression(), x[:, :k], y, groups=groups, cv=LeaveOneGroupOut()) for k in range(1, 9)
    ]
    test_folds = None if group_size == 1 else [np.flatnonzero(groups == group) for group in set(groups)]
    np.testing.assert_allclose(compute_prefix_press(x, y, test_folds), ((refitted - y) ** 2).sum(axis=1), rtol=1e-6)


def test_index_search_matches_brute_force_except_near_singular():
    rng = np.random.default_rng(0)
    green, red, nir = (rng.uniform(0.1, 0.5, (count, 5000)).astype(np.float32) for count in (4, 5, 6))
    y = (red[3] - green[1]) / nir[2]
    nir[4] -= 0.3
    result = search_index_bands(
        "(red - green) / nir", {Channel("green"): green, Channel("red"): red, Channel("nir"): nir}, y
    )
    expected = [
        abs(np.corrcoef((red[r] - green[g]) / nir[n], y)[0, 1]) if n != 4 else np.nan for g, r, n in np.ndindex(4, 5, 6)
    ]
    np.testing.assert_allclose(result.abs_correlations.ravel(), expected, atol=1e-5)
    assert result.best_indices == (1, 3, 2)


def test_band_and_reading_outliers_are_removed():
    x, y = make_sparse_data(100)
    x[3] += 8
    y[9] += 40
    removed = np.flatnonzero(~compute_inlier_mask(x, y))
    assert {3, 9} <= set(removed)
    assert len(removed) <= 5


@requires_shared_data
class TestCorn:
    @pytest.fixture(scope="class")
    @classmethod
    def corn(cls):
        raw_table = read_sample_table(SHARED_DATA_DIRECTORY / "tables/corn-m5/tidy.csv").raw_table
        columns = {name: raw_table.parse_numbers(i) for i, name in enumerate(raw_table.header)}
        return np.transpose([columns[str(nm)] for nm in range(1100, 2500, 2)]), columns["moisture"], columns["protein"]

    def test_cross_validation(self, corn):
        x, moisture, protein = corn
        rows = np.arange(80)
        bands = np.arange(700)
        assert PlsSubsetScorer(x, moisture, rows, 5).score_subset(bands, 10) == pytest.approx(0.019392, abs=1e-6)
        assert PlsSubsetScorer(x, moisture, rows, 10, scale=True).score_subset(bands, 10) == pytest.approx(
            0.022907, abs=1e-6
        )
        assert PlsSubsetScorer(x, moisture, rows, 5).score_subset(np.array([404, 504]), 10) == pytest.approx(
            0.0002946, abs=1e-7
        )
        assert PlsSubsetScorer(x, protein, rows, 5).score_subset(bands, 10) == pytest.approx(0.12391, abs=1e-5)
        np.testing.assert_allclose(PLSR(2).fit(x[:, [404, 504]], moisture).coef_, [107.8381, -111.0230], atol=1e-4)

    def test_simplified_cars_on_moisture(self, corn):
        x, moisture, _ = corn
        cars = CARS("simplified").fit(x, moisture)
        sizes, errors = zip(*cars.path_, strict=True)
        assert cars.get_support(indices=True).tolist() == [404, 504]
        assert np.argmin(errors) + 1 == 49
        assert sizes[:6] + sizes[-5:] == (700, 621, 551, 489, 434, 385, 3, 3, 3, 2, 2)

    def test_simplified_cars_on_protein(self, corn):
        x, _, protein = corn
        cars = CARS("simplified").fit(x, protein)
        errors = [error for _, error in cars.path_]
        assert np.argmin(errors) + 1 == 24
        assert cars.support_.sum() == 45
        assert round(min(errors), 4) == 0.0704

    @pytest.mark.slow
    @pytest.mark.parametrize("seed", range(6))
    def test_random_cars(self, corn, seed):
        x, moisture, _ = corn
        cars = CARS(random_state=seed).fit(x, moisture)
        assert cars.support_[[404, 504]].all()
        assert cars.support_.sum() <= 5
        assert min(error for _, error in cars.path_) == pytest.approx(0.00029, abs=1e-5)

    @pytest.mark.parametrize(
        ("start_column", "expected_wavelengths"),
        [(0, [1100, 2472, 1874, 2304, 1944, 2200]), (404, [1908, 2480, 1100, 1722, 2306, 2206])],
    )
    def test_spa_chain(self, corn, start_column, expected_wavelengths):
        x, _, _ = corn
        centred = x - x.mean(axis=0)
        chain = compute_projection_chain(centred.T @ centred, start_column, 6)
        assert (1100 + 2 * chain).tolist() == expected_wavelengths

    def test_spa_beats_full_spectrum(self, corn):
        x, moisture, _ = corn
        assert min(error for _, error in SPA(max_features=15).fit(x, moisture).path_) < 0.019392
