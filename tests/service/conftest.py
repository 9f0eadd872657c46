"""Fixtures for the service's unit tests."""

from contextlib import closing

import pytest

from edge_runtime.io.database import Database
from edge_runtime.service.state_store import StateStore
from tests.support.clocks import ManualClock


@pytest.fixture
def clock():
    return ManualClock()


@pytest.fixture
def database(tmp_path):
    with closing(Database(tmp_path / "state.sqlite")) as database:
        yield database


@pytest.fixture
def state_store(database):
    return StateStore(database)
