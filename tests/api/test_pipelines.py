"""The export of users' pipelines, and adaptation as an estimator."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.cross_decomposition import PLSRegression
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestRegressor, StackingRegressor, VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, GroupKFold, LeaveOneOut, cross_val_predict
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVR
from sklearn.utils import estimator_checks
from xgboost import XGBRegressor

import spadmap
from spadmap import SpadmapError, train
from spadmap.train import FFS, MSC, PLSR, SNV, AdaptedRegressor, Indices, Resampler, SavitzkyGolay, export_pipeline
from tests.support.commands import run_cli

pytestmark = pytest.mark.slow
BANDS = ["green", "red", "rededge", "nir"]
WAVELENGTHS = np.arange(450, 951, 5)


@pytest.fixture(scope="module")
def samples(example_directory):
    return train.read_samples(example_directory / "samples.csv").to_pandas()


@pytest.fixture(scope="module")
def spectra():
    rng = np.random.default_rng(0)
    spad = rng.uniform(20, 60, 40)
    reflectance = 0.05 + 0.4 / (1 + np.exp((680 + spad[:, None] - WAVELENGTHS) / 12))
    reflectance *= rng.uniform(0.9, 1.1, (40, 1)) * rng.normal(1, 0.01, reflectance.shape)
    return pd.DataFrame(reflectance.round(4), columns=WAVELENGTHS).assign(spad=spad)


def assert_same_predictions(model, pipeline, x, table):
    predicted = train.predict_table(table, model=model).to_pandas()
    is_inside = predicted["outside_domain"] == 0
    assert is_inside.mean() > 0.9
    np.testing.assert_allclose(predicted["prediction"][is_inside], pipeline.predict(x)[is_inside], atol=0.02)


@pytest.mark.parametrize(
    "pipeline",
    [
        make_pipeline(Indices(["NDRE", "EVI2"]), StandardScaler(), SVR(C=10)),
        make_pipeline(StandardScaler(), PCA(3, whiten=True), LinearRegression()),
        make_pipeline(StandardScaler(), XGBRegressor(n_estimators=5, n_jobs=1)),
        make_pipeline(make_union(Indices(["NDRE"]), "passthrough"), RandomForestRegressor(5, random_state=0)),
        make_pipeline(make_column_transformer((StandardScaler(), ["nir"]), (Indices(["CIRE"]), BANDS)), Ridge()),
        GridSearchCV(make_pipeline(StandardScaler(), PLSRegression()), {"plsregression__n_components": [1, 3]}, cv=2),
        TransformedTargetRegressor(
            make_pipeline(FunctionTransformer(np.log), Ridge()), func=np.log, inverse_func=np.exp
        ),
        VotingRegressor([("index", make_pipeline(Indices(["NDRE"]), Ridge())), ("pls", PLSR())], weights=[1, 3]),
        make_pipeline(StandardScaler(), StackingRegressor([("svr", SVR())], Ridge(), cv=2, passthrough=True)),
    ],
)
def test_exported_pipeline_predicts_like_the_original(pipeline, samples):
    table = samples.assign(**{band: samples[band] * 100 for band in BANDS})  # percent is the harder case
    pipeline = clone(pipeline).fit(table[BANDS], table["spad"])
    assert_same_predictions(export_pipeline(pipeline, table, target="spad").model, pipeline, table[BANDS], table)


@pytest.mark.parametrize(
    ("steps", "first_column", "feature_count"),
    [
        ([SavitzkyGolay(20, derivative=True), FFS(max_features=2, min_gain=1e-6)], 0, 2),
        ([SavitzkyGolay(20, derivative=True)], 21, 80),
        ([SNV(), SavitzkyGolay(20)], 0, 101),
        ([SavitzkyGolay(20), MSC()], 0, 101),
        ([Resampler("mavic3m"), Indices(["NDRE", "CIRE"])], 0, 2),
        ([SavitzkyGolay(20), Indices(["NDRE", "R752 / R705"])], 0, 2),
    ],
)
def test_spectral_pipeline_predicts_like_the_original(steps, first_column, feature_count, spectra):
    x = spectra.iloc[:, first_column:-1]
    pipeline = make_pipeline(*steps, PLSR()).set_output(transform="pandas").fit(x, spectra["spad"])
    model = export_pipeline(pipeline, spectra, target="spad").model
    assert len(model.card.inputs.features) == feature_count
    assert_same_predictions(model, pipeline, x, spectra)


def test_exported_model_has_a_card_and_maps_an_image(samples, working_directory):
    pipeline = make_pipeline(Indices(["NDRE", "GNDVI", "nir_homogeneity"]), StandardScaler(), Ridge())
    card = export_pipeline(pipeline.fit(samples, samples["spad"]), samples, target="spad", out="own.onnx").model.card
    adapted_card = spadmap.Model.load("field.onnx").card
    assert card.scope.positions == adapted_card.scope.positions
    assert card.scope.occasions[0].day == adapted_card.scope.occasions[0].day
    assert card.support == adapted_card.support
    assert all(band.wavelength for band in card.inputs.bands)
    (result,) = spadmap.map_images("orchard.tif", model="own.onnx")
    assert result.summary.unit == "SPAD"
    means = spadmap.zone_table(result, "trees.csv").to_pandas()["mean"]
    assert np.abs(means - samples["spad"]).mean() < 2 * card.estimate.rmse


def test_error_estimate_holds_out_whole_groups():
    rng = np.random.default_rng(0)
    plots = pd.DataFrame(rng.uniform(0.1, 0.5, (20, 4)), columns=BANDS).assign(spad=rng.uniform(20, 60, 20))
    table = pd.concat([plots] * 3).rename_axis("plot").reset_index()
    table[BANDS] += rng.normal(0, 0.001, (60, 4))
    search = GridSearchCV(KNeighborsRegressor(), {"n_neighbors": [1, 2]}, cv=GroupKFold(2))
    result = export_pipeline(search.fit(table[BANDS], table["spad"], groups=table["plot"]), table, target="spad")
    assert search.score(table[BANDS], table["spad"]) == pytest.approx(1)
    assert result.model.card.estimate.rmse > 0.7 * table["spad"].std()  # it is 0 if replicates straddle the folds
    assert "grouped by plot" in result.model.card.estimate.validation


@pytest.mark.parametrize(
    ("make_fitted", "message"),
    [
        (lambda x, y: Ridge(), "not fitted"),
        (lambda x, y: LogisticRegression().fit(x, y > y.median()), "regressor"),
        (lambda x, y: Ridge().fit(x.assign(ndvi=x["nir"]), y), "'ndvi', which a device cannot compute"),
        (lambda x, y: make_pipeline(FunctionTransformer(lambda v: v), Ridge()).fit(x, y), "is Python code"),
        (lambda x, y: make_pipeline(PCA(1), IsotonicRegression()).fit(x, y), "IsotonicRegression cannot be converted"),
        (lambda x, y: make_pipeline(FrozenEstimator(PCA(2).fit(x)), Ridge()).fit(x, y), "FrozenEstimator"),
        (lambda x, y: LinearRegression().fit(x[:20], y[:20]), "not fitted to these 36 rows"),
        (lambda x, y: LinearRegression().fit(x, np.log(y)), "not fitted to these 36 rows"),
        (lambda x, y: LinearRegression().fit(x.to_numpy()[:, ::-1], y), "not fitted to these 36 rows"),
        (lambda x, y: RandomForestRegressor(3).fit(x[:30], y[:30]), "fitted to 30 rows"),
        (lambda x, y: Ridge().fit(x.to_numpy()[:, :2], y), "columns="),
        (lambda x, y: Ridge().fit(x, np.column_stack([y, y])), "one target"),
    ],
)
def test_unsuitable_pipeline_is_refused(make_fitted, message, samples, tmp_path):
    with pytest.raises(SpadmapError, match=message):
        export_pipeline(make_fitted(samples[BANDS], samples["spad"]), samples, target="spad", out=tmp_path / "own.onnx")
    assert not list(tmp_path.iterdir())


def test_pipeline_that_starts_with_passthrough_keeps_its_columns(samples):
    pipeline = make_pipeline("passthrough", Ridge()).fit(samples[["nir", "red"]], samples["spad"])
    assert export_pipeline(pipeline, samples, target="spad").model.card.inputs.names == ["nir", "red"]


def test_step_that_differs_from_its_conversion_is_refused(samples):
    class SquaringScaler(StandardScaler):
        def transform(self, X):
            return super().transform(X) ** 2

    pipeline = make_pipeline(SquaringScaler(), Ridge()).fit(samples[BANDS], samples["spad"])
    with pytest.raises(SpadmapError, match="not converted correctly"):
        export_pipeline(pipeline, samples, target="spad")


def test_adapted_regressor_gives_the_numbers_of_adapt(samples, tmp_path):
    table = samples.iloc[::3]
    table.to_csv(tmp_path / "few.csv", index=False)
    run_cli("adapt", "mavic3m", tmp_path / "few.csv", target="spad", out=tmp_path / "few.onnx")
    expected = spadmap.Model.load(tmp_path / "few.onnx")
    regressor = AdaptedRegressor("mavic3m").fit(table, table["spad"])
    assert regressor.model_.card.estimate == expected.card.estimate
    assert_same_predictions(expected, regressor, table, table)
    held_out = cross_val_predict(regressor, table, table["spad"], cv=LeaveOneOut())
    assert np.sqrt(np.mean((held_out - table["spad"]) ** 2)) == pytest.approx(expected.card.estimate.rmse, rel=1e-3)


def test_adapted_regressor_takes_arrays_and_a_loaded_model(samples, example_directory):
    regressor = AdaptedRegressor(spadmap.Model.load(example_directory / "field.onnx"), wavelengths=[560, 650, 730, 860])
    for check_name in ("no_attributes_set_in_init", "get_params_invariance", "estimators_unfitted"):
        getattr(estimator_checks, f"check_{check_name}")("AdaptedRegressor", regressor)
    x = samples[BANDS].to_numpy()
    y = samples["spad"].to_numpy()
    assert clone(regressor).fit(x, y, groups=np.arange(36) // 2).score(x, y) > 0.8
    regressor.fit(x, y)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(regressor)).predict(x), regressor.predict(x))
