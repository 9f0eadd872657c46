"""The readings' positions that a model's scope records."""

import numpy as np
import pytest

from edge_runtime.model.applicability import InputConditions
from edge_runtime.model.scope import MAX_POSITION_COUNT
from trainer.scope import SessionAssignment


def record_positions(positions):
    conditions = [InputConditions("reflectance", "canopy", bounds=position and position * 2) for position in positions]
    readings = np.full(len(positions), 40.0)
    sessions = SessionAssignment.from_conditions(conditions)
    return sessions.fit_scope(readings, 2.0, lambda split: readings[split[1]]).positions


def make_positions(count):
    return [(15 + 1e-5 * (index % 100), 47 + 1e-5 * (index // 100)) for index in range(count)]


def test_replicates_share_one_position():
    assert record_positions(3 * make_positions(5)) == tuple(make_positions(5))


@pytest.mark.parametrize("positions", [[*make_positions(12), None], 12 * make_positions(1), 20 * make_positions(3)])
def test_incomplete_or_field_level_positions_are_not_recorded(positions):
    assert record_positions(positions) == ()


def test_thinning_keeps_an_isolated_reading():
    isolated_position = (15.002, 47.002)
    positions = record_positions([*make_positions(MAX_POSITION_COUNT + 1000), isolated_position])
    assert MAX_POSITION_COUNT / 4 < len(positions) <= MAX_POSITION_COUNT
    assert isolated_position in positions
