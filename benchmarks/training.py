"""Benchmarks of selectors and hyperparameter searches against other libraries, each on one thread."""

import time
from importlib.util import find_spec

import numpy as np
from sklearn.cross_decomposition import PLSRegression
from sklearn.model_selection import KFold, cross_val_predict

from benchmarks.inputs import (
    HAS_REAL_DATA,
    check_speedup,
    load_training_rows,
    measure_min_seconds,
    report_missing_dependency,
)
from benchmarks.size import select_size
from tests.support import real_tables as real
from trainer.folds import make_k_fold_splits
from trainer.learners.catalogue import SINGLE_LEARNERS, LearnerConfig
from trainer.learners.space import count_dimensions, decode_point
from trainer.search.search_cv import SearchCV
from trainer.selection.cars import CARS
from trainer.selection.iriv import IRIV

LEAF_COUNT = select_size(150, tiny=40)
BAND_STEP = select_size(4, tiny=40)  # in nm
TUNING_ROW_COUNT = select_size(260, tiny=30)
BASELINE_EPOCH_COUNT = select_size(4, tiny=1)
TUNING_FOLD_COUNT = select_size(5, tiny=2)


def benchmark_selectors() -> bool:
    """Compare the time and RMSECV of CARS and IRIV with pls4all's."""
    print("\nSelectors on 150 leaves by 151 bands, 10 components, 5 folds: seconds and RMSECV of pls4all, then of ours")
    if not (find_spec("pls4all") and HAS_REAL_DATA):
        return report_missing_dependency("pls4all" if HAS_REAL_DATA else "the real tables")
    from pls4all.sklearn import CARSSelector, IRIVSelector

    table = real.read_real_table("angers")
    x = table.measurements.reflectance[::BAND_STEP, :LEAF_COUNT].T.astype(float)
    y = real.get_readings(table, "angers")[:LEAF_COUNT]

    def compute_rmsecv(selector):
        columns = selector.transform(x)
        model = PLSRegression(min(10, columns.shape[1]), scale=False)
        return real.compute_rms(cross_val_predict(model, columns, y, cv=KFold(5, shuffle=True, random_state=0)) - y)

    pairs = {
        "CARS, 50 runs": (CARSSelector(n_components=10, n_folds=5), CARS(), 3),
        "IRIV, 5 rounds": (IRIVSelector(n_components=10, n_folds=5, max_rounds=5), IRIV(max_rounds=5), 1),
    }
    speedups = []
    for name, (baseline, selector, repeats) in pairs.items():
        baseline_seconds = measure_min_seconds(lambda estimator=baseline: estimator.fit(x, y), repeats)[0]
        seconds = measure_min_seconds(lambda estimator=selector: estimator.fit(x, y))[0]
        speedups.append(baseline_seconds / seconds)
        baseline_text = f"{baseline_seconds:7.3f} {compute_rmsecv(baseline):5.2f}"
        print(f"  {name:16} {baseline_text}   {seconds:7.3f} {compute_rmsecv(selector):5.2f} {speedups[-1]:6.1f}x")
        assert compute_rmsecv(selector) < 1.1 * compute_rmsecv(baseline), name
    return check_speedup(min(speedups), 5)


def benchmark_tuning() -> bool:
    """Compare the time that SearchCV needs to reach the RMSECV of mealpy's elephant herding optimisation."""
    print("\nTuning GBM by elephant herding, 5 folds: seconds and RMSECV of mealpy with scikit-learn, then of ours")
    if not find_spec("mealpy"):
        return report_missing_dependency("mealpy")
    from mealpy import EHO, FloatVar

    x, y = (values[:TUNING_ROW_COUNT] for values in load_training_rows())
    learner = SINGLE_LEARNERS["gbm"](LearnerConfig(len(y), x.shape[1], 0))
    folds = make_k_fold_splits(np.arange(len(y)), TUNING_FOLD_COUNT, 0)
    dimension_count = count_dimensions(learner.space)

    def compute_rmsecv(parameters):
        return real.compute_rms(cross_val_predict(learner.estimator.set_params(**parameters), x, y, cv=folds) - y)

    problem = {"bounds": FloatVar([0] * dimension_count, [1] * dimension_count), "minmax": "min", "log_to": None}
    SearchCV(learner.estimator, learner.space, evaluations=1, refit=False).fit(x, y)  # loads the kernels
    speedups = []
    for seed in range(select_size(3, tiny=1)):
        started = time.perf_counter()
        best = EHO.OriginalEHO(epoch=BASELINE_EPOCH_COUNT, pop_size=10, n_clans=2).solve(
            problem | {"obj_func": lambda point: compute_rmsecv(decode_point(learner.space, point))}, seed=seed
        )
        baseline_seconds = time.perf_counter() - started
        baseline_rmsecv = best.target.fitness
        seconds = 0.0
        for evaluations in select_size((50, 100, 200, 400), tiny=(10,)):
            # The time is cumulative, and scikit-learn scores both searches.
            search = SearchCV(
                learner.estimator,
                learner.space,
                evaluations=evaluations,
                folds=TUNING_FOLD_COUNT,
                refit=False,
                search_seed=seed,
            )
            seconds += measure_min_seconds(lambda search=search: search.fit(x, y), 1)[0]
            rmsecv = compute_rmsecv(search.best_params_)
            if rmsecv <= 1.005 * baseline_rmsecv:
                break
        baseline_text = f"{baseline_seconds:7.2f} {baseline_rmsecv:5.2f}"
        print(f"  {baseline_text}   {seconds:7.2f} {rmsecv:5.2f} after {evaluations} evaluations", flush=True)
        speedups.append(baseline_seconds / seconds if rmsecv <= 1.005 * baseline_rmsecv else 0)
    return check_speedup(float(np.median(speedups)), 10)
