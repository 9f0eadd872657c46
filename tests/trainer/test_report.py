"""A study's report: its figures, tables, statistics and exported candidates."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.stats import pearsonr, spearmanr, ttest_1samp
from sklearn.cross_decomposition import PLSRegression

from edge_runtime.core.bands import Band
from edge_runtime.features.feature_set import Feature, FeatureSet
from edge_runtime.features.scatter import Scatter
from edge_runtime.model.file import read_model_file
from tests.support.browser import PHONE_VIEWPORT, open_page
from tests.support.builders import get_float_column, read_raster, read_rows, write_rows
from tests.support.commands import run_cli, run_cli_expecting_error
from tests.trainer.test_study import run_study_cli, write_plot_samples, write_spectral_samples
from trainer.learners.pls import compute_vip_scores
from trainer.samples.table import Measurements
from trainer.selection.best_subset import BestSubset
from trainer.selection.rfe import RFE
from trainer.simulation.scans import SCAN_WAVELENGTHS, write_envi
from trainer.simulation.spectra import compute_leaf_reflectance
from trainer.study.comparison import compute_rmse_difference

EXPECTED_OUTPUTS = {
    "potato": (
        "GBM on indices selected by AFFS tuned by cde-eho",
        {"convergence", "paths"},
        {"searches", "selections"},
    ),
    "litchi": ("stacking on indices + textures", {"best-subsets", "readings"}, {"correlations", "outliers"}),
    "pear": ("random forest on indices + textures + texture-indices", {"rankings", "heat-maps"}, {"optimal-indices"}),
    "wheat": ("random forest on optimal-3-derivative tuned by genetic", {"spectra", "heat-maps"}, {"searches"}),
    "pepper": ("XGBoost on bands selected by IRIV", {"spectra", "chosen-bands", "paths", "vip"}, {"iriv-rounds"}),
}


@pytest.mark.slow
@pytest.mark.parametrize("recipe", EXPECTED_OUTPUTS)
def test_paper_recipe_gives_complete_report(recipe, field, tmp_path):
    headline, figures, tables = EXPECTED_OUTPUTS[recipe]
    table = write_spectral_samples(tmp_path / "t.csv") if recipe in ("wheat", "pepper") else field / "samples.csv"
    results = run_study_cli(table, tmp_path, recipe=recipe, folds=3)
    (headline_line,) = (line for line in results["leaderboard"] if line["headline"])
    assert headline_line["candidate"].startswith(headline)
    assert headline_line["candidate"] in results["verdict"][3]
    assert tables <= {path.stem for path in tmp_path.glob("tables/*.csv")}
    assert figures <= {path.stem for path in tmp_path.glob("figures/*.svg")}
    for path in tmp_path.glob("figures/*.svg"):
        assert "mathdefault" not in path.read_text("utf-8")
        assert ElementTree.parse(path).getroot().tag.endswith("svg")
        assert read_rows(path.with_suffix(".csv"))
    methods = (tmp_path / "methods.txt").read_text("utf-8")
    assert f"recipe {recipe}" in methods
    assert "doi:" in methods
    if recipe == "wheat":
        assert sum("genetic" in line["candidate"] for line in results["leaderboard"]) == 18
        omitted_indices = {"ARI", "MARI", "PSRI"} - {
            row["index"].split("(D")[0] for row in read_rows(tmp_path / "tables/optimal-indices.csv")
        }
        assert all(name in " ".join(results["notes"]) for name in omitted_indices)
    with open_page((tmp_path / "report.html").as_uri(), PHONE_VIEWPORT) as page:
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE_VIEWPORT["width"]
        page.emulate_media(media="print")
        page.set_viewport_size({"width": 680, "height": 1000})  # A4 within its margins
        assert page.evaluate("document.documentElement.scrollWidth") == 680


@pytest.mark.slow
def test_stage_correlations_match_scipy(tmp_path):
    table = write_plot_samples(tmp_path / "t.csv")
    run_study_cli(table, tmp_path, recipe="pear", learner="plsr", stage="stage")
    rows = [row for row in read_rows(table) if row["stage"] == "early"]
    ratio = get_float_column(rows, "nir") / get_float_column(rows, "rededge")
    spad = get_float_column(rows, "spad")
    correlation_rows = read_rows(tmp_path / "tables/correlations.csv")
    (actual,) = (row for row in correlation_rows if row["part"] == "stage early" and row["feature"] == "CIRE")
    expected = [*pearsonr(ratio, spad), spearmanr(ratio, spad)[0]]
    assert [float(actual[key]) for key in ("Pearson r", "p", "Spearman rho")] == pytest.approx(expected, rel=1e-3)
    assert {row["stage"] for row in read_rows(tmp_path / "tables/stage-leaderboards.csv")} == {"early", "late / 2"}
    assert (tmp_path / "stages/early/figures/rankings.svg").exists()


@pytest.mark.slow
def test_repeats_do_not_count_as_independent_rows(tmp_path):
    table = write_plot_samples(tmp_path / "t.csv")
    options = {"learner": "ridge,knn", "group": "plot"}
    once, thrice = (
        run_study_cli(table, tmp_path / str(repeat_count), repeats=repeat_count, **options) for repeat_count in (1, 3)
    )
    assert thrice["estimate"]["validation"] == "nested 5-fold, repeated 3 times, grouped by plot"
    assert len({row["predicted"] for row in thrice["held_out"] if row["line"] == 2}) == 3
    widths = [
        np.median([line["difference"]["high"] - line["difference"]["low"] for line in results["leaderboard"]])
        for results in (once, thrice)
    ]
    assert widths[1] > 0.65 * widths[0]


def test_rmse_difference_limits_match_paired_t_test():
    errors, reference_errors = np.random.default_rng(0).normal(size=(2, 12, 5)) * [[[1.5]], [[1]]]
    actual = compute_rmse_difference(errors.ravel(), reference_errors.ravel(), np.repeat(np.arange(12), 5))
    rmses = [np.sqrt(np.mean(model_errors**2)) for model_errors in (errors, reference_errors)]
    limits = ttest_1samp((errors**2 - reference_errors**2).mean(axis=1), 0).confidence_interval()
    assert (actual.rmse, actual.low, actual.high) == pytest.approx(
        (rmses[0] - rmses[1], *np.divide(limits, sum(rmses)))
    )


@pytest.mark.slow
def test_leaderboard_line_exports_without_retuning(tmp_path, monkeypatch):
    table = write_plot_samples(tmp_path / "t.csv")
    results = run_study_cli(table, tmp_path, learner="ridge,knn")
    line = next(line for line in results["leaderboard"] if line["candidate"].startswith("KNN"))
    monkeypatch.setattr("trainer.study.split_run.SplitRun._build_search", None)
    run_cli("export", table, tmp_path, line=line["line"], out=tmp_path / "knn.onnx")
    card = read_model_file(tmp_path / "knn.onnx").card
    assert card.provenance.method == line["candidate"]
    assert card.inputs.names == line["selected"]
    assert card.estimate.rmse == pytest.approx(line["scores"]["rmse"])
    assert "has lines 1 to" in run_cli_expecting_error("export", table, tmp_path, line=99, out=tmp_path / "a.onnx")
    assert "not the table of this study" in run_cli_expecting_error(
        "export", write_plot_samples(tmp_path / "u.csv", 60), tmp_path, line=1, out=tmp_path / "a.onnx"
    )


@pytest.mark.slow
def test_each_target_gets_own_directory(tmp_path):
    table = write_spectral_samples(tmp_path / "t.csv")
    result = run_cli("study", table, "--target", "spad", target="anthocyanin", learner="ridge", json=True, out=tmp_path)
    assert [json.loads(line)["target"] for line in result.stdout.splitlines()] == ["spad", "anthocyanin"]
    assert read_model_file(tmp_path / "anthocyanin/model.onnx").card.target == "anthocyanin"


def test_snv_and_msc_match_definitions():
    wavelengths = np.arange(400.0, 901, 10)
    values = compute_leaf_reflectance(wavelengths, np.linspace(20, 50, 6)) * np.linspace(0.8, 1.2, 6) + np.linspace(
        0, 0.05, 6
    )
    measurements = Measurements(
        tuple(Band(wavelength=wavelength) for wavelength in wavelengths), values.astype("f4"), {}
    )

    def compute_features(prefix, **settings):
        return measurements.compute_features(
            FeatureSet(
                features=[Feature(name=prefix, formula=f"{prefix}{wavelength:g}") for wavelength in wavelengths],
                **settings,
            )
        )

    smoothed = compute_features("S")
    mean = smoothed.mean(axis=1)
    scatter = Scatter(wavelengths=wavelengths, reference=mean.tolist())
    gains, offsets = np.polyfit(mean, smoothed, 1)
    np.testing.assert_allclose(
        compute_features("SNV", scatter=scatter), (smoothed - smoothed.mean(0)) / smoothed.std(0, ddof=1), atol=1e-5
    )
    np.testing.assert_allclose(compute_features("MSC", scatter=scatter), (smoothed - offsets) / gains, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("scatter", ["snv", "msc"])
def test_scatter_corrected_model_is_invariant_to_gain_and_offset(tmp_path, scatter):
    (tmp_path / "r.toml").write_text(
        'name = "r"\n[[stage]]\nname = "a"\n[[stage.candidates]]\nfeatures = ["bands"]\nlearners = ["plsr"]'
    )
    run_study_cli(
        write_spectral_samples(tmp_path / "t.csv"),
        tmp_path,
        recipe=tmp_path / "r.toml",
        learner="plsr",
        scatter=scatter,
    )
    leaf = compute_leaf_reflectance(SCAN_WAVELENGTHS, 41.0, 0.1)
    model = tmp_path / "model.onnx"
    run_cli("predict", write_rows(tmp_path / "u.csv", SCAN_WAVELENGTHS, [leaf]), model=model, out=tmp_path / "p.csv")
    cube = write_envi(tmp_path / "c.raw", np.tile((1.3 * leaf + 0.02)[:, None, None], (20, 20)).astype("f4"))
    run_cli("map", cube, model=model, out=tmp_path / "m.tif")
    (predicted,) = get_float_column(read_rows(tmp_path / "p.csv"), "prediction")
    assert np.nanmean(read_raster(tmp_path / "m.tif")[0]) == pytest.approx(predicted, abs=0.01)
    assert predicted == pytest.approx(41, abs=2)


def test_vip_matches_scikit_learn():
    x = np.random.default_rng(0).normal(size=(40, 8))
    y = x[:, 0] - 2 * x[:, 3]
    pls = PLSRegression(3, scale=False).fit(x, y)
    explained = (pls.x_scores_**2).sum(axis=0) * pls.y_loadings_[0] ** 2
    np.testing.assert_allclose(
        compute_vip_scores(x, y, 3), np.sqrt(8 * pls.x_weights_**2 @ explained / explained.sum())
    )


def test_rfe_keeps_several_redundant_features():
    rng = np.random.default_rng(0)
    y = rng.normal(size=200)
    x = np.column_stack([y[:, None] + rng.normal(0, 0.05, (200, 6)), rng.normal(size=(200, 6))])
    selected = RFE().fit(x, y + rng.normal(0, 0.1, 200)).get_support(indices=True)
    assert len(selected) > 3
    assert selected.max() < 6


def test_best_subset_bic_is_lowest_at_selected_size():
    x = np.random.default_rng(0).normal(size=(60, 10))
    selector = BestSubset(6, each_size=True).fit(x[:, :9], x[:, :3].sum(axis=1) + 0.3 * x[:, 9])
    assert [step["features"] for step in selector.steps_] == [1, 2, 3, 4, 5, 6]
    assert min(selector.steps_, key=lambda step: step["BIC"])["features"] == selector.support_.sum() == 3
