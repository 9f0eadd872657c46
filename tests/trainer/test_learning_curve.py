"""The error of an adaptation as readings arrive, and the rule for when they have stopped helping."""

import numpy as np
import pytest

from trainer.adaptation.learning_curve import compute_learning_curve, has_plateaued
from trainer.adaptation.readings import find_gross_errors
from trainer.adaptation.validation import TrainingData
from trainer.learners.gaussian_process import GaussianProcess
from trainer.study.scores import compute_scores, compute_within_stage_r2


def make_data(row_count, slope=1.0, session_counts=None, session_offset=0.0):
    rng = np.random.default_rng(0)
    inputs = rng.normal(0, 1, (row_count, 2))
    sessions = np.repeat(np.arange(2), session_counts or (row_count, 0))
    readings = 40 + 6 * slope * inputs[:, 0] + session_offset * sessions + rng.normal(0, 2, row_count)
    return TrainingData(GaussianProcess(rises=True), inputs, readings, sessions, np.arange(row_count))


def test_curve_uses_only_earlier_readings_and_reuses_its_cache():
    data = make_data(13)
    cache = {}
    shorter = compute_learning_curve(data.select_first_rows(12), cache)
    assert compute_learning_curve(data, {})[:2] == shorter
    curve = compute_learning_curve(data, dict.fromkeys(cache, -1.0))
    assert [count for count, _ in curve] == [10, 11, 12]
    assert [error < 0 for _, error in curve] == [True, True, False]


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (make_data(44), True),
        (make_data(15), False),
        (make_data(44, slope=0), False),
        (make_data(44, slope=0, session_counts=(22, 22), session_offset=15), False),
        (make_data(44, session_counts=(42, 2)), False),
    ],
    ids=["enough", "few", "no skill", "skill only between dates", "new date"],
)
def test_plateau_needs_skill_and_enough_readings(data, expected):
    predictions = data.predict_held_out(data.make_splits())
    within_r2 = compute_within_stage_r2(data.readings, predictions, data.session_indices)
    metrics = compute_scores(data.readings, predictions).to_validation_metrics("", 1.0, within_r2)
    assert has_plateaued(data, metrics) is expected


def test_several_slipped_decimal_points_are_found_but_a_paler_date_is_not():
    data = make_data(17, session_counts=(12, 5), session_offset=-25)
    assert not len(find_gross_errors(data.inputs[:, 0], data.readings, data.session_indices))
    data.readings[[1, 4]] /= 10
    assert find_gross_errors(data.inputs[:, 0], data.readings, data.session_indices).tolist() == [1, 4]
