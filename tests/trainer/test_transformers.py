"""The transformers, against independent formulas and scikit-learn's contract."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.signal import savgol_filter
from skimage.feature import graycomatrix, graycoprops
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.utils import estimator_checks

from spadmap import SpadmapError
from spadmap.train import MSC, SNV, Indices, Resampler, SavitzkyGolay, Textures

WAVELENGTHS = np.arange(400, 1001, 2)
SPECTRA = np.random.default_rng(0).uniform(0.05, 0.6, (6, len(WAVELENGTHS)))
FRAME = pd.DataFrame(SPECTRA, columns=WAVELENGTHS).assign(plot="A", spad=40.0)
CAMERA_FRAME = pd.DataFrame({"Red": [0.04, 0.06], "NIR": [0.5, 0.4], "nir_contrast": [3.0, 4.0]})


class AnyWidthResampler(Resampler):
    """The checks pass unlabelled arrays of any width, so this assigns 100 nm steps to the columns."""

    def _find_columns(self):
        labelled = Resampler(self.bands, wavelengths=550 + 100 * np.arange(self.n_features_in_))
        labelled.n_features_in_ = self.n_features_in_
        return labelled._find_columns()


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize("transformer", [SNV(), MSC(), AnyWidthResampler([550])], ids=repr)
def test_estimator_checks_pass(transformer):
    estimator_checks.check_estimator(transformer, on_skip=None)
    for check_name in ("set_output_transform_pandas", "transformer_get_feature_names_out_pandas"):
        getattr(estimator_checks, f"check_{check_name}")("transformer", transformer)


@pytest.mark.parametrize("transformer", [Indices(), SavitzkyGolay(), Resampler("mavic3m"), Textures(["nir"])], ids=repr)
def test_parameter_checks_pass(transformer):
    for check_name in ("no_attributes_set_in_init", "get_params_invariance", "set_params", "estimator_cloneable"):
        getattr(estimator_checks, f"check_{check_name}")("transformer", transformer)


def test_smoothing_and_derivative_match_scipy():
    expected = savgol_filter(SPECTRA, 11, 2)
    np.testing.assert_allclose(SavitzkyGolay(20).fit_transform(FRAME), expected, atol=1e-6)
    slopes = SavitzkyGolay(20, derivative=True, step=2).fit_transform(FRAME)
    np.testing.assert_allclose(slopes, np.gradient(expected, 2, axis=1), atol=1e-6)


@pytest.mark.parametrize("transformer", [Indices(["NDRE", "D720"]), SavitzkyGolay(), Resampler([550, 720], fwhm=10)])
def test_input_forms_give_same_values(transformer):
    expected = clone(transformer).set_params(wavelengths=WAVELENGTHS).fit_transform(SPECTRA)
    for x in (FRAME, FRAME.iloc[:, ::-1], pl.DataFrame(SPECTRA, [f"R{nm}" for nm in WAVELENGTHS], orient="row")):
        np.testing.assert_array_equal(clone(transformer).fit_transform(x), expected)


def test_names_pass_along_a_chain():
    pipeline = make_pipeline(SNV(), SavitzkyGolay(derivative=True), Resampler([550, 720]))
    assert list(pipeline.set_output(transform="pandas").fit_transform(FRAME)) == ["R550", "R720"]


def test_indices_convert_percent_and_read_textures():
    indices = Indices({"evi": "EVI2", "texture": "nir_contrast / 2"})
    percent = CAMERA_FRAME * [100, 100, 1]
    red, nir, contrast = CAMERA_FRAME.to_numpy().T
    expected = np.transpose([2.5 * (nir - red) / (nir + 2.4 * red + 1), contrast / 2])
    np.testing.assert_allclose(indices.fit_transform(percent), expected, rtol=1e-6)
    assert indices.get_feature_names_out().tolist() == ["evi", "texture"]
    with pytest.raises(SpadmapError, match="scale"):
        indices.transform(CAMERA_FRAME)


def test_missing_band_gives_nan():
    assert np.isnan(Indices().fit_transform(CAMERA_FRAME.assign(Red=[0.04, np.nan]))).ravel().tolist() == [False, True]


def test_textures_match_scikit_image():
    grey = np.random.default_rng(0).integers(8, size=(3, 3))
    textures = Textures(["nir"], ["contrast"], offset=(0, 1), levels=8, ranges={"nir": (0, 0.8)})
    patch = (grey[None] + 0.5) / 10
    masked_patch = np.pad(patch, ((0, 0), (0, 2), (1, 0)), constant_values=np.nan)
    expected = graycoprops(graycomatrix(grey, [1], [0], 8, symmetric=True, normed=True), "contrast").item()
    np.testing.assert_allclose(textures.fit_transform([patch, masked_patch]), [[expected]] * 2, rtol=1e-6)


@pytest.mark.parametrize(
    ("transformer", "x", "message"),
    [
        (Indices(), SPECTRA, "wavelengths="),
        (Indices(["NDRE"]), CAMERA_FRAME, "reads rededge"),
        (Indices(["red_mean"]), CAMERA_FRAME, "texture red_mean"),
        (Indices(wavelengths=["nir", "red"]), CAMERA_FRAME[["Red", "NIR"]], "calls the column"),
        (SavitzkyGolay(), CAMERA_FRAME, "needs a spectrum"),
        (SavitzkyGolay(derivative=2), FRAME, "derivative must be"),
        (SavitzkyGolay(wavelengths=WAVELENGTHS[1:]), SPECTRA, "300 items"),
        (Resampler([1500]), FRAME, "1500 nm"),
        (Textures(["nir"]), np.ones((1, 2, 4, 4)), "1 bands"),
        (Textures(["nir"]), np.full((1, 1, 4, 4), 45), "fractions"),
    ],
)
def test_invalid_input_is_refused(transformer, x, message):
    with pytest.raises(SpadmapError, match=message):
        transformer.fit_transform(x)
