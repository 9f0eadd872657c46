"""A study's methods paragraph against what the study ran, its page, and its figures as objects."""

import re
from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

from edge_runtime.core.errors import InputError
from tests.support.browser import PHONE_VIEWPORT, open_page
from tests.trainer.test_study import run_study_cli, write_plot_samples, write_spectral_samples
from trainer.learners.catalogue import ENSEMBLE_LEARNERS
from trainer.learners.ensembles import compute_blend_weights
from trainer.recipes.recipe import FAMILY_NAMES
from trainer.report import files
from trainer.report.figures import draw_figure, draw_figures
from trainer.report.glossary import ENSEMBLE_DESCRIPTIONS, FAMILY_DESCRIPTIONS
from trainer.report.methods import format_methods_paragraph
from trainer.selection.base import Selector

RECIPE = """
name = "mine"
[[stage]]
name = "selection"
candidates = [{features = ["bands"], selectors = ["spa"], learners = ["plsr"]}]
[[stage]]
name = "learner"
candidates = [{learners = ["ridge"]}]
"""


def run_recorded_study(table, directory, **options):
    """Run a quick study in this process, and return its artifacts and the column counts that selectors got."""
    recorded_artifacts = []
    selector_widths = set()
    write_artifacts = files.write_study_artifacts
    fit_selector = Selector.fit

    def record_artifacts(artifacts, *arguments):
        recorded_artifacts.append(artifacts)
        write_artifacts(artifacts, *arguments)

    def record_fit(self, x, *arguments):
        selector_widths.add(x.shape[1])
        return fit_selector(self, x, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "write_study_artifacts", record_artifacts)
        patch.setattr(Selector, "fit", record_fit)
        run_study_cli(table, directory, budget="quick", jobs=1, **options)
    return recorded_artifacts[0], selector_widths


@pytest.fixture(scope="module")
def staged_study(tmp_path_factory):
    """Return the directory and artifacts of a blend on camera bands, with groups, stages and an external site."""
    directory = tmp_path_factory.mktemp("staged")
    table = write_plot_samples(directory / "t.csv")
    artifacts, _ = run_recorded_study(table, directory, learner="blend", group="plot", holdout="site=C", folds=2)
    return directory, artifacts


def test_glossary_covers_every_family_and_ensemble():
    assert FAMILY_DESCRIPTIONS.keys() == set(FAMILY_NAMES)
    assert ENSEMBLE_DESCRIPTIONS.keys() == ENSEMBLE_LEARNERS.keys()


def test_blend_weights_are_the_stated_inverse_cubes():
    assert "inverse cube" in ENSEMBLE_DESCRIPTIONS["blend"]
    assert compute_blend_weights([1, 2]) == pytest.approx([8 / 9, 1 / 9])


@pytest.mark.slow
def test_methods_state_the_bands_that_selection_ran_on(tmp_path):
    (tmp_path / "mine.toml").write_text(RECIPE, "utf-8")
    table = write_spectral_samples(tmp_path / "t.csv")
    artifacts, (band_count,) = run_recorded_study(table, tmp_path / "out", recipe=tmp_path / "mine.toml", folds=3)
    methods = format_methods_paragraph(artifacts)
    assert band_count < 110
    assert f"thinned to {band_count} smoothed bands" in methods
    assert f"bands ({band_count} features" in methods
    assert f"Savitzky-Golay filter of order 2 over {artifacts.design.dataset.smoothing.window:g} nm" in methods
    assert f"We compared {len(artifacts.cv_result.candidate_results[0])} candidate models" in methods
    assert "compared in steps" in methods
    assert f"nested {len(artifacts.cv_result.splits.outer)}-fold" in methods
    assert "starter (1 feature: a linear approximation" in methods
    assert "treated as independent" in methods


@pytest.mark.slow
def test_methods_state_the_blend_the_groups_and_the_external_test(staged_study):
    _, artifacts = staged_study
    methods = format_methods_paragraph(artifacts)
    external_rows = [row for row in artifacts.report.held_out if row.fold == "external"]
    rmse = np.sqrt(np.mean([(row.predicted - row.measured) ** 2 for row in external_rows]))
    assert artifacts.report.winner.settings.keys() == {"blend", "plsr", "ridge", "gp", "rf", "gbm"}
    assert re.search(
        r"blend \(a mean of partial least squares regression, ridge.*, Gaussian process, random forest and gradient",
        methods,
    )
    assert f"The {len(external_rows)} samples with site=C" in methods
    assert f"fitted to {72 - len(external_rows)} samples" in methods
    assert f"formed {len({row.group for row in artifacts.report.held_out})} groups" in methods
    assert f"RMSE was {rmse:.3g} SPAD" in methods
    assert "inner 3-fold" in methods
    assert not re.search("Savitzky|thinned|selectors|in steps", methods)


@pytest.mark.slow
def test_page_has_contents_whole_words_and_the_deciding_rpd(staged_study, tmp_path):
    _, artifacts = staged_study
    estimate = artifacts.report.estimate.model_copy(update={"r2": 0.9, "rpd": 3.16, "within_stage_r2": 0.36})
    artifacts = replace(artifacts, report=artifacts.report.model_copy(update={"estimate": estimate}))
    files.write_study_artifacts(artifacts, type("EmptyArchive", (), {"to_bytes": bytes}), tmp_path)
    with open_page((tmp_path / "report.html").as_uri(), PHONE_VIEWPORT) as page:
        text = page.inner_text("body")
        assert estimate.quality == "weak"
        assert "That is 1.25 (under 1.4 is weak" in text
        assert not re.search(r"stage \d", text)
        assert page.inner_text("h1") == "Estimating spad from 72 samples: the auto recipe, quick budget"
        targets = page.evaluate(
            "[...document.querySelectorAll('nav a')].map(a => document.querySelector(a.hash).innerText)"
        )
        assert targets == page.locator("nav a").all_inner_texts() == page.locator("h2").all_inner_texts()
        broken_words = page.evaluate(
            """[...document.querySelectorAll("td, th, h1, p")].flatMap(element => [...element.childNodes])
                .filter(node => node.nodeType == Node.TEXT_NODE)
                .flatMap(node => [...node.data.matchAll(/\\w{2,24}/g)].filter(match => {
                    const range = new Range();
                    range.setStart(node, match.index);
                    range.setEnd(node, match.index + match[0].length);
                    return range.getClientRects().length > 1;
                })).map(match => match[0])"""
        )
        assert broken_words == []


@pytest.mark.slow
def test_every_written_figure_is_available_as_an_object(staged_study, tmp_path, monkeypatch):
    directory, artifacts = staged_study
    monkeypatch.chdir(tmp_path)
    figures = draw_figures(artifacts)
    assert figures.keys() == {path.stem for path in directory.glob("figures/*.svg")}
    assert all(isinstance(figure, Figure) for figure in figures.values())
    points = np.vstack(
        [collection.get_offsets() for collection in draw_figure(artifacts, "predicted").axes[0].collections]
    )
    assert set(points[:, 0]) <= {row.measured for row in artifacts.report.held_out}
    assert not any(tmp_path.iterdir())
    with pytest.raises(InputError, match="no figure 'heat-maps'; it has readings"):
        draw_figure(artifacts, "heat-maps")
    with pytest.raises(InputError, match="stage='late'"):
        draw_figures(artifacts, stage="late")
