"""The public estimators follow scikit-learn's conventions, and reject invalid parameters."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.utils.estimator_checks import check_estimator

from spadmap.train import AFFS, CARS, FFS, IRIV, PLSR, RFE, SPA, BestSubset, Integer, Real, SearchCV, SpearmanFilter

ESTIMATORS = [
    AFFS(PLSR(), max_features=2, candidates=2, folds=2),
    BestSubset(3),
    CARS(runs=3),
    FFS(),
    IRIV(effort=0.1, max_rounds=1),
    PLSR(),
    RFE(trees=5),
    SPA(max_features=3),
    SearchCV(PLSR(), {"n_components": Integer(1, 3)}, method="random", evaluations=3, folds=2),
    SpearmanFilter(),
]
FEATURES = np.random.default_rng(0).normal(size=(20, 4))


def get_class_name(estimator):
    return type(estimator).__name__


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")  # pandas and the array API are optional
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=get_class_name)
def test_estimator_passes_scikit_learn_checks(estimator):
    results = check_estimator(estimator, on_fail=None)
    assert {result["check_name"]: result["exception"] for result in results if result["status"] == "failed"} == {}


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=get_class_name)
@pytest.mark.parametrize("value", ["stabilty", -1])
def test_invalid_value_of_each_parameter_is_named(estimator, value):
    for name in estimator.get_params(deep=False):
        with pytest.raises(ValueError, match=f"'{name}' parameter of {get_class_name(estimator)}"):
            clone(estimator).set_params(**{name: value}).fit(FEATURES, FEATURES[:, 0])


@pytest.mark.parametrize(
    ("method", "entry"),
    [
        ("grid", Integer(1, 3)),
        ("grid", []),
        ("random", [1, 2]),
        ("random", Integer(3, 1)),
        ("random", Real(0, 1, True)),
    ],
)
def test_invalid_search_space_is_named(method, entry):
    with pytest.raises(ValueError, match=r"space\['n_components'\]"):
        SearchCV(PLSR(), {"n_components": entry}, method=method).fit(FEATURES, FEATURES[:, 0])


def test_groups_of_another_length_are_rejected():
    with pytest.raises(ValueError, match="inconsistent numbers of samples"):
        CARS().fit(FEATURES, FEATURES[:, 0], groups=np.arange(10))


def test_spa_rejects_a_minimum_over_its_maximum():
    with pytest.raises(ValueError, match="min_features=3 must not exceed max_features=2"):
        SPA(min_features=3, max_features=2).fit(FEATURES, FEATURES[:, 0])
