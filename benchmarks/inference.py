"""Benchmarks of prediction on the pixels of whole frames, against ONNX Runtime, each on one thread."""

from itertools import combinations

import numpy as np
import onnx
import skl2onnx
from sklearn.ensemble import GradientBoostingRegressor, RandomForestRegressor, StackingRegressor
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import Ridge
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVR
from xgboost import XGBRegressor

from benchmarks.inputs import BANDS, SIX_INDICES, check_speedup, load_frames, load_training_rows, measure_min_seconds
from benchmarks.size import select_size
from edge_runtime.core.windows import Window
from edge_runtime.features.plant_channels import PlantChannels
from edge_runtime.model.engines.onnx_runtime import CPU_PROVIDER, open_session
from edge_runtime.model.file import deserialise_model
from edge_runtime.model.model import Model
from tests.support.builders import make_feature_set, make_model_card
from trainer.adaptation.estimator import AdaptedEstimator
from trainer.export.verification import export_model
from trainer.learners.ensembles import StackRegressor
from trainer.learners.estimators import NeighboursRegressor, StandardisedRegressor
from trainer.learners.gaussian_process import GaussianProcess
from trainer.learners.kelm import KELM

TREE_SPEEDUP_TARGET = 25
KERNEL_SPEEDUP_TARGET = 5
TREE_PIXEL_COUNT = select_size(300_000, tiny=3000)
KERNEL_PIXEL_COUNT = select_size(100_000, tiny=3000)
TRAINING_ROW_COUNT = select_size(380, tiny=60)
ADAPTATION_READING_COUNTS = (15, 30, 100)
ENSEMBLES = {
    "GBM, 175 trees, depth 9": GradientBoostingRegressor(
        n_estimators=175, max_depth=9, min_samples_leaf=5, random_state=0
    ),
    "RF, 200 trees, full depth": RandomForestRegressor(200, random_state=0),
    "RF, 150 trees, leaves of 5": RandomForestRegressor(150, min_samples_leaf=5, max_features=0.5, random_state=0),
    "XGBoost, 200 trees, depth 6": XGBRegressor(n_estimators=200, max_depth=6, learning_rate=0.05),
    "XGBoost, 150 trees, depth 4": XGBRegressor(n_estimators=150, max_depth=4, learning_rate=0.05),
}


def compute_pixel_features(scene, radius, max_pixel_count=TREE_PIXEL_COUNT, inputs=SIX_INDICES):
    """Return (feature, pixel) as a map passes them to a model: in row-major order, and averaged over the support.

    Both make neighbouring pixels similar, which helps branch prediction in ONNX Runtime.
    """
    window = Window.from_shape(scene.grid.shape)
    patch = PlantChannels(scene, inputs, "none", corrects_shade=False).read_patch(window)
    columns = inputs.fill_feature_rows(patch.compute_window_means(inputs, window, radius))
    columns = columns[:, np.isfinite(columns).all(axis=0)]
    start = max(0, (columns.shape[1] - max_pixel_count) // 2)
    return np.ascontiguousarray(columns[:, start : start + max_pixel_count])


def measure_speedup(name, model, graph: onnx.ModelProto, columns, tolerance):
    """Assert that `model` agrees with `graph` on `columns` (feature, pixel), then print and return its speed-up."""
    session = open_session(graph, [CPU_PROVIDER])
    rows = np.ascontiguousarray(columns.T)
    input_name = session.get_inputs()[0].name
    # ONNX Runtime is fastest in batches.
    baseline_seconds, expected = measure_min_seconds(
        lambda: [session.run(None, {input_name: batch})[0] for batch in np.array_split(rows, 60)], 2
    )
    seconds, actual = measure_min_seconds(lambda: model.predict(columns, threads=1), 5)
    mismatch_fraction = np.mean(np.abs(actual - np.concatenate(expected).ravel()) > tolerance)
    max_mismatch_fraction = 1e-3 if tolerance > 1e-3 else 0
    assert mismatch_fraction <= max_mismatch_fraction, f"{name}: {mismatch_fraction:.2%} of the predictions differ"
    speedup = baseline_seconds / seconds
    microseconds = f"{1e6 * baseline_seconds / len(rows):6.2f} {1e6 * seconds / len(rows):6.3f}"
    print(f"  {name:50} {microseconds} {speedup:5.1f}x", flush=True)
    return speedup


def benchmark_trees() -> bool:
    """Compare the tree kernel with ONNX Runtime on each of ENSEMBLES."""
    print("\nTree ensembles, binning included. Microseconds per pixel: ONNX Runtime, the kernel, and their ratio")
    x, y = (values[:TRAINING_ROW_COUNT] for values in load_training_rows())
    pixels = {
        f"{name}, {2 * radius + 1} px": compute_pixel_features(scene, radius)
        for name, scene in load_frames().items()
        for radius in select_size((0, 2), tiny=(2,))
    }
    speedups = []
    for name, estimator in ENSEMBLES.items():
        model_file = deserialise_model(export_model(estimator.fit(x, y), x, make_model_card(SIX_INDICES, x)))
        model = Model(model_file)
        speedups += [
            measure_speedup(f"{name}; {frame}", model, model_file.graph, columns, 5e-4)
            for frame, columns in pixels.items()
        ]
    return check_speedup(min(speedups), TREE_SPEEDUP_TARGET)


def _fit_kelm_pair(x, y):
    """Return a KELM and its baseline. skl2onnx cannot convert kernel ridge, but its SVR computes the same sum."""
    scaler = StandardScaler().fit(x)
    ridge = KernelRidge(0.1, kernel="rbf", gamma=0.05)
    equivalent_svr = SVR(gamma=0.05).fit(scaler.transform(x), y)
    equivalent_svr.support_vectors_ = scaler.transform(x)
    equivalent_svr.intercept_ = np.zeros(1)
    equivalent_svr.dual_coef_ = ridge.fit(scaler.transform(x), y).dual_coef_[None]
    equivalent_svr.support_ = np.arange(len(x))
    equivalent_svr._n_support = np.array([len(x)] * 2, np.int32)
    return StandardisedRegressor(KELM(gamma=0.05)).fit(x, y), make_pipeline(scaler, equivalent_svr)


def _fit_stack_pair(x, y):
    """Return a StackRegressor, and scikit-learn's stacking with equal members and the same final estimator."""
    forest = RandomForestRegressor(150, min_samples_leaf=5, max_features=0.5, random_state=0)
    members = [
        StandardisedRegressor(SVR(C=3, gamma=0.05)),
        forest,
        StandardisedRegressor(NeighboursRegressor(5)),
        StandardisedRegressor(Ridge()),
    ]
    stack = StackRegressor(members, SVR(C=1, gamma=0.05)).fit(x, y)
    svr, knn, ridge = (
        make_pipeline(StandardScaler(), member) for member in (SVR(C=3, gamma=0.05), KNeighborsRegressor(5), Ridge())
    )
    baseline = StackingRegressor([("svr", svr), ("rf", forest), ("knn", knn), ("ridge", ridge)], SVR()).fit(x, y)
    baseline.final_estimator_ = stack.final_
    return stack, baseline


def _measure_adapted_speedups(scene):
    """Return the speed-ups of the RedEdge starter, adapted to simulated readings, over ONNX Runtime on its file."""
    starter = Model.load("rededge")
    ratios = [f"log({long.name} / {short.name})" for short, long in combinations(BANDS, 2)]
    inputs = make_feature_set(*starter.card.inputs.names, *ratios, bands=BANDS)
    columns = compute_pixel_features(scene, 2, KERNEL_PIXEL_COUNT, inputs)
    rng = np.random.default_rng(0)
    speedups = []
    for reading_count in ADAPTATION_READING_COUNTS:
        x = rng.choice(columns.T, reading_count, replace=False).astype(float)
        estimator = AdaptedEstimator(starter, converts_to_spad=False, gaussian_process=GaussianProcess(rises=True))
        process_inputs = estimator.compute_process_inputs(x)
        estimator.gaussian_process.fit(process_inputs, rng.normal(process_inputs[:, 0], 3))
        model = Model(deserialise_model(export_model(estimator, x, make_model_card(inputs, x))))
        name = f"adapted to {reading_count} readings, against its own file"
        speedups.append(measure_speedup(name, model, model.file.graph, columns, 1e-3))
    return speedups


def benchmark_kernels() -> bool:
    """Compare SVR, KNN, KELM and stacking with their stock skl2onnx exports, and adapted models with their files."""
    print("\nOther learners. Microseconds per pixel: the stock skl2onnx export, ours, and their ratio")
    x, y = (values[:TRAINING_ROW_COUNT] for values in load_training_rows())
    y = (y - y.mean()) / y.std()
    scene = next(iter(load_frames().values()))
    columns = compute_pixel_features(scene, 2, KERNEL_PIXEL_COUNT)
    unfitted = {"SVR": (SVR(C=3, gamma=0.05),) * 2}
    unfitted |= {f"KNN, {k} neighbours": (NeighboursRegressor(k), KNeighborsRegressor(k)) for k in (5, 10, 25)}
    pairs = {
        name: (StandardisedRegressor(estimator).fit(x, y), make_pipeline(StandardScaler(), baseline).fit(x, y))
        for name, (estimator, baseline) in unfitted.items()
    }
    speedups = []
    for name, (estimator, baseline) in (
        pairs | {"KELM": _fit_kelm_pair(x, y), "stacking": _fit_stack_pair(x, y)}
    ).items():
        model = Model(deserialise_model(export_model(estimator, x, make_model_card(SIX_INDICES, x))))
        speedups.append(
            measure_speedup(name, model, skl2onnx.to_onnx(baseline, x[:1].astype(np.float32)), columns, 0.01)
        )
    return check_speedup(min(speedups + _measure_adapted_speedups(scene)), KERNEL_SPEEDUP_TARGET)
