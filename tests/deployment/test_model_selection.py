"""Which of several models a flight gets."""

from datetime import timedelta

import numpy as np
import pytest

from edge_runtime.model.applicability import InputConditions
from edge_runtime.service.model_selection import rank_models
from tests.support.builders import make_feature_set, make_model_card
from tests.support.deployments import FLIGHT_DAY, convert_to_position, make_field_scope

NEXT_WEEK = FLIGHT_DAY + timedelta(days=7)


def rank(scopes, eastings, day=FLIGHT_DAY):
    """Rank models with `scopes`, newest first, for a flight with captures at `eastings` in metres."""
    cards = {
        name: make_model_card(make_feature_set("NDRE"), np.eye(2, 1), scope=scope) for name, scope in scopes.items()
    }
    track = [convert_to_position(east, 0) * 2 for east in eastings]
    return rank_models(cards, track, InputConditions("reflectance", "canopy", day, track[0] if track else None))


def test_own_field_precedes_a_newer_general_model_and_a_distant_field_is_omitted():
    scopes = {"distant": make_field_scope(2000), "general": None, "own": make_field_scope()}
    assert rank(scopes, [0]) == ["own", "general"]


def test_model_validated_on_unseen_fields_is_general():
    assert rank({"validated": make_field_scope(2000, other_field=4)}, [0]) == ["validated"]


@pytest.mark.parametrize(("eastings", "expected"), [([70, 10, 0, -10], "west"), ([0, 60, 70, 80], "east")])
def test_adjacent_fields_are_told_apart_by_the_whole_track(eastings, expected):
    assert rank({"east": make_field_scope(70), "west": make_field_scope()}, eastings)[0] == expected


def test_newer_model_of_one_field_wins_although_the_older_readings_are_nearer():
    assert rank({"newer": make_field_scope(30), "older": make_field_scope()}, [-15]) == ["newer", "older"]


@pytest.mark.parametrize(
    ("day", "expected"), [(FLIGHT_DAY, "older"), (NEXT_WEEK, "newer"), (NEXT_WEEK + timedelta(days=1), "newer")]
)
def test_readings_of_the_same_day_precede_a_newer_model(day, expected):
    assert rank({"newer": make_field_scope(day=NEXT_WEEK), "older": make_field_scope()}, [0], day)[0] == expected


def test_input_without_a_position_gets_the_newest_model():
    assert rank({"newer": make_field_scope(2000), "older": make_field_scope()}, []) == ["newer", "older"]
