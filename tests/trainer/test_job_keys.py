"""Archives store job keys, so the expected texts and keys here must never be updated to follow a rename."""

import hashlib
import json

import numpy as np
import pytest

from edge_runtime.core.bands import Band
from edge_runtime.features.feature_set import Feature
from edge_runtime.features.texture import TextureSettings
from tests.support.builders import write_rows
from trainer.recipes.recipe import Recipe
from trainer.samples.table import read_sample_table
from trainer.study.job_keys import (
    collect_settings,
    compute_fingerprint,
    compute_job_key,
    encode_json,
    make_key_function,
)
from trainer.study.legacy_job_keys import format_legacy_job, iter_legacy_settings_texts, make_legacy_key_function
from trainer.study.options import StudyOptions, design_study
from trainer.study.runner import Job, JobName

FEATURES = (Feature(name="farmer's", formula="nir / red"),)
FEATURES_JSON = """[{"name": "farmer's", "formula": "nir / red"}]"""
FEATURES_TEXT = """(Feature(name="farmer's", formula='nir / red'),)"""
RECIPE = Recipe.model_validate(
    {
        "name": "own",
        "headline": {"features": "bands", "learner": "plsr"},
        "indices": ["NDVI"],
        "formulas": {"ratio": "nir / red"},
        "smoothing": {"window": 20},
        "budget": {"quick": {"max_folds": 3}},
        "stage": [{"name": "first", "candidates": [{"features": ["bands"], "learners": ["plsr", "knn"]}]}],
    }
)
RECIPE_TEXT = (
    "Recipe(name='own', description='', citation='', "
    "headline=Headline(features='bands', selector='none', learner='plsr', search='none'), indices=('NDVI',), "
    "formulas={'ratio': 'nir / red'}, smoothing=Smoothing(window=20.0, order=2, step=1.0), outliers=False, "
    "baselines=True, prefer=None, "
    "validation=Validation(scheme='kfold', folds=5, test_share=0.3, inner_folds=5, repeats=1), "
    "budget={'quick': {'max_folds': 3.0}}, stage=(Stage(name='first', "
    "candidates=(Candidates(features=('bands',), selectors=(), learners=('plsr', 'knn'), searches=()),)),))"
)
BASELINE_JOB = Job(0, JobName.PLSR_BASELINE)


def make_design(directory, *, recipe=RECIPE, seed=0, target_offset=0):
    rng = np.random.default_rng(0)
    rows = np.column_stack(
        [rng.uniform(30, 50, 20) + target_offset, rng.uniform(0.05, 0.1, 20), rng.uniform(0.4, 0.6, 20)]
    )
    table = read_sample_table(write_rows(directory / "samples.csv", ["spad", "red", "nir"], rows))
    return design_study(table, recipe, StudyOptions(target="spad", budget="quick", seed=seed), grouping="by-title")


@pytest.mark.parametrize(
    ("job", "expected_json", "expected_legacy_text"),
    [
        (
            Job(1, JobName.SELECT_FEATURES, (("bands",), "none", None)),
            '1, "select-features", [["bands"], "none", null]',
            "1 choose (('bands',), 'none', None)",
        ),
        (
            Job(2, JobName.TUNE_HYPERPARAMETERS, (FEATURES, "plsr", "grid")),
            f'2, "tune-hyperparameters", [{FEATURES_JSON}, "plsr", "grid"]',
            f"2 tune ({FEATURES_TEXT}, 'plsr', 'grid')",
        ),
        (
            Job(3, JobName.PREDICT_TEST_ROWS, (FEATURES, "svr", {"svr": {"C": 0.5}})),
            f'3, "predict-test-rows", [{FEATURES_JSON}, "svr", {{"svr": {{"C": 0.5}}}}]',
            f"3 assess ({FEATURES_TEXT}, 'svr', {{'svr': {{'C': 0.5}}}})",
        ),
        (Job(0, JobName.PLSR_BASELINE), '0, "plsr-baseline", []', "0 plsr_baseline ()"),
        (Job(0, JobName.INDEX_BASELINE), '0, "index-baseline", []', "0 index_baseline ()"),
    ],
)
def test_job_is_hashed_as_its_stored_text(job, expected_json, expected_legacy_text):
    expected_key = hashlib.sha256(f'["abc", {expected_json}]'.encode()).hexdigest()[:32]
    assert compute_job_key("abc", job) == expected_key
    assert format_legacy_job(job) == expected_legacy_text


def test_settings_are_hashed_under_their_serialised_names(tmp_path):
    text = encode_json(collect_settings(make_design(tmp_path), "0.3.0"))
    assert hashlib.sha256(text.encode()).hexdigest()[:16] == "f8b2068c1d0e44ab", text


@pytest.mark.parametrize("change", [{"seed": 1}, {"target_offset": 1}])
def test_another_study_has_other_keys(tmp_path, change):
    key = make_key_function(make_design(tmp_path), "1")(BASELINE_JOB)
    assert make_key_function(make_design(tmp_path, **change), "1")(BASELINE_JOB) != key


def test_folds_option_gives_the_keys_of_the_archived_recipe(tmp_path):
    recipe = RECIPE.model_copy(update={"budget": {"quick": {"max_folds": 3}}})
    archived_recipe = Recipe.model_validate_json(recipe.model_dump_json())
    key = make_key_function(make_design(tmp_path, recipe=recipe), "1")(BASELINE_JOB)
    assert make_key_function(make_design(tmp_path, recipe=archived_recipe), "1")(BASELINE_JOB) == key


def test_legacy_settings_text_is_rebuilt_from_json():
    settings = {
        "version": "0.1.0",
        "recipe": RECIPE,
        "options": StudyOptions(target="spad", wavelengths=(400, 900), budget="quick"),
        "bands": (Band(name="red"), Band(wavelength=800, fwhm=10)),
        "texture": TextureSettings(ranges={"red": (0, 0.5)}),
    }
    expected_text = (
        f"('0.1.0', {RECIPE_TEXT}, StudyOptions(target='spad', group=None, stage=None, holdout=None, camera=None, "
        "wavelengths=(400.0, 900.0), unit=None, budget='quick', seed=0), "
        "(Band(name='red', wavelength=None, fwhm=None), Band(name=None, wavelength=800.0, fwhm=10.0)), "
        "TextureSettings(ranges={'red': (0.0, 0.5)}, window=3, offset=(1, 1), levels=64))"
    )
    texts = list(iter_legacy_settings_texts(json.loads(encode_json(settings))))
    assert texts == [expected_text, expected_text.replace("'max_folds': 3.0", "'max_folds': 3")]


@pytest.mark.parametrize("text_index", [0, 1], ids=["folds from the recipe", "folds from the option"])
def test_legacy_key_function_matches_the_stored_keys(tmp_path, text_index):
    design = make_design(tmp_path)
    texts = list(iter_legacy_settings_texts(json.loads(encode_json(collect_settings(design, "0.1.0")))))
    fingerprint = compute_fingerprint(texts[text_index], design)
    stored_key = hashlib.sha256(f"{fingerprint} 0 plsr_baseline ()".encode()).hexdigest()[:32]
    assert make_legacy_key_function(design, "0.1.0", {stored_key})(BASELINE_JOB) == stored_key
