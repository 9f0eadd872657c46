"""Job keys of format 1, which archives written before release 0.3.0 have.

Those releases hashed the names of methods and the `repr` of records. This module rebuilds that text from JSON. Every
name in its strings is stored data: it must stay as it is when the class, method or field of that name is renamed.
"""

import json
from collections.abc import Callable, Container, Iterator, Mapping
from functools import partial
from typing import Any

from trainer.study.job_keys import collect_settings, compute_fingerprint, encode_json, hash_key_text
from trainer.study.options import StudyDesign
from trainer.study.runner import Job, JobName

_METHOD_NAMES = {
    JobName.SELECT_FEATURES: "choose",
    JobName.TUNE_HYPERPARAMETERS: "tune",
    JobName.PREDICT_TEST_ROWS: "assess",
    JobName.PLSR_BASELINE: "plsr_baseline",
    JobName.INDEX_BASELINE: "index_baseline",
}
# Each record's JSON keys, in the order in which they were hashed.
_RECORD_KEYS = {
    "Recipe": (
        *("name", "description", "citation", "headline", "indices", "formulas", "smoothing", "outliers"),
        *("baselines", "prefer", "validation", "budget", "stage"),
    ),
    "Headline": ("features", "selector", "learner", "search"),
    "Smoothing": ("window", "order", "step"),
    "Validation": ("scheme", "folds", "test_share", "inner_folds", "repeats"),
    "Stage": ("name", "candidates"),
    "Candidates": ("features", "selectors", "learners", "searches"),
    "StudyOptions": ("target", "group", "stage", "holdout", "camera", "wavelengths", "unit", "budget", "seed"),
    "Band": ("name", "wavelength", "fwhm"),
    "TextureSettings": ("ranges", "window", "offset", "levels"),
    "Feature": ("name", "formula"),
}
# The type of the records that another record holds under a key.
_NESTED_RECORD_TYPES = {
    ("Recipe", "headline"): "Headline",
    ("Recipe", "smoothing"): "Smoothing",
    ("Recipe", "validation"): "Validation",
    ("Recipe", "stage"): "Stage",
    ("Stage", "candidates"): "Candidates",
}


def make_legacy_key_function(design: StudyDesign, version: str, archived_keys: Container[str]) -> Callable[[Job], str]:
    """Return the function that gives the format 1 key of each job of the study `design`.

    Parameters
    ----------
    design : StudyDesign
    version : str
        The version that the archive states.
    archived_keys : container of str
        The archive's keys. They decide between texts that the archive's JSON does not distinguish.
    """
    settings = json.loads(encode_json(collect_settings(design, version)))
    key_functions = [
        partial(_compute_key, compute_fingerprint(text, design)) for text in iter_legacy_settings_texts(settings)
    ]
    probe_job = Job(0, JobName.PLSR_BASELINE)  # every finished study has run it
    return next((function for function in key_functions if function(probe_job) in archived_keys), key_functions[0])


def iter_legacy_settings_texts(settings: Mapping[str, Any]) -> Iterator[str]:
    """Yield each text that format 1 may have hashed for `settings`, the decoded JSON of `collect_settings`."""
    recipe = settings["recipe"]
    yield _format_settings(settings)
    # `--folds` put an integer into the budget, which the archive stores as a float.
    budget_name = settings["options"]["budget"]
    budget = recipe["budget"].get(budget_name, {})
    if "max_folds" in budget:
        budgets = {budget_name: budget | {"max_folds": int(budget["max_folds"])}}
        yield _format_settings({**settings, "recipe": recipe | {"budget": budgets}})


def format_legacy_job(job: Job) -> str:
    """Return the text that format 1 hashed for `job`, after the study's fingerprint."""
    arguments = json.loads(encode_json(job.arguments))
    if job.name in (JobName.TUNE_HYPERPARAMETERS, JobName.PREDICT_TEST_ROWS):
        features, *other_arguments = arguments
        texts = [_format_value(features, "Feature"), *map(repr, other_arguments)]
    else:
        texts = [_format_value(argument) for argument in arguments]
    return f"{job.run_index} {_METHOD_NAMES[job.name]} {_format_tuple(texts)}"


def _compute_key(fingerprint: str, job: Job) -> str:
    return hash_key_text(f"{fingerprint} {format_legacy_job(job)}")


def _format_settings(settings: Mapping[str, Any]) -> str:
    return _format_tuple(
        [
            repr(settings["version"]),
            _format_value(settings["recipe"], "Recipe"),
            _format_value(settings["options"], "StudyOptions"),
            _format_value(settings["bands"], "Band"),
            _format_value(settings["texture"], "TextureSettings"),
        ]
    )


def _format_value(value: Any, record_type: str | None = None) -> str:
    """Format decoded JSON: an array as a tuple, and an object as a record of `record_type`, or else as a dict."""
    if isinstance(value, list):
        return _format_tuple([_format_value(item, record_type) for item in value])
    if not isinstance(value, dict):
        return repr(value)
    if record_type is None:
        return "{" + ", ".join(f"{key!r}: {_format_value(item)}" for key, item in value.items()) + "}"
    fields = (
        f"{key}={_format_value(value[key], _NESTED_RECORD_TYPES.get((record_type, key)))}"
        for key in _RECORD_KEYS[record_type]
    )
    return f"{record_type}({', '.join(fields)})"


def _format_tuple(texts: list[str]) -> str:
    return f"({texts[0]},)" if len(texts) == 1 else f"({', '.join(texts)})"
