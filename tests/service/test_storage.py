"""The state directory's lock and disk budget."""

from contextlib import closing

import pytest

from edge_runtime.core.error_registry import ErrorRegistry
from edge_runtime.core.errors import InputError, OutputError
from edge_runtime.io.text import read_settings
from edge_runtime.service.profile import Profile
from edge_runtime.service.storage import Storage
from tests.support.processes import write_profile

MAP_BYTES = 1_000_000  # as the outbox lists them; the files are empty


@pytest.fixture
def profile(tmp_path):
    """A profile whose budget is enough for two maps. No test connects to its broker."""
    path = write_profile(tmp_path, "mqtt://127.0.0.1:1", disk_budget_mb=2.5, mqtt={"receiver": "office"})
    return read_settings(path, Profile)


@pytest.fixture
def errors():
    return ErrorRegistry(quiet=True)


@pytest.fixture
def storage(profile, errors):
    with closing(Storage(profile, errors)) as storage:
        yield storage


def add_maps(storage, **receipts):
    """Add a map for each keyword, whose value is the detail that the receiver confirmed, or None."""
    for map_id, detail in receipts.items():
        sequence = storage.outbox.next_sequence
        storage.get_map_path(map_id).touch()
        storage.outbox.add_map(map_id, MAP_BYTES, [])
        if detail:
            storage.outbox.record_receipt([sequence], detail)


def test_oldest_delivered_map_is_evicted_until_the_budget_is_met(storage):
    add_maps(storage, first="full", second="full", third="full")
    storage.evict_maps()
    assert storage.outbox.get_map_ids() == {"second", "third"}
    assert not storage.get_map_path("first").exists()


def test_undelivered_maps_are_never_evicted(storage):
    add_maps(storage, first=None, second=None, third=None)
    with pytest.raises(OutputError, match=r"budget of 2\.5 MB is used up"):
        storage.evict_maps()
    assert len(storage.outbox.get_map_ids()) == 3


def test_map_received_in_full_is_evicted_before_an_older_coarse_one(storage, errors):
    add_maps(storage, first="coarse", second="coarse", third="full")
    storage.evict_maps()
    assert storage.outbox.get_map_ids() == {"first", "second"}
    assert errors.messages == ()


def test_idle_service_keeps_maps_received_only_coarse(storage):
    add_maps(storage, first="coarse", second="coarse", third="coarse")
    storage.evict_maps(is_idle=True)
    assert len(storage.outbox.get_map_ids()) == 3


def test_eviction_of_a_map_received_only_coarse_is_reported(storage, errors):
    add_maps(storage, first="coarse", second="coarse", third="coarse")
    storage.evict_maps()
    assert "discarded first, which nobody confirmed in full" in errors.messages[0]


def test_job_larger_than_the_disk_evicts_nothing(storage):
    add_maps(storage, first="full")
    with pytest.raises(OutputError, match="cannot give"):
        storage.evict_maps(10**18)
    assert storage.outbox.get_map_ids() == {"first"}


@pytest.mark.usefixtures("storage")
def test_state_directory_in_use_is_refused(profile, errors):
    with pytest.raises(InputError, match="in use by another"):
        Storage(profile, errors)


def test_directory_with_other_files_is_refused(profile, errors):
    profile.state.mkdir()
    (profile.state / "work").write_text("a thesis")
    with pytest.raises(InputError, match="holds other files"):
        Storage(profile, errors)
    assert (profile.state / "work").read_text() == "a thesis"


def test_write_ahead_log_does_not_use_up_the_budget(storage):
    add_maps(storage, first=None)
    for number in range(900):
        storage.state_store.set_card_number(number + 1)
    assert storage.describe_space_shortage()
    storage.evict_maps()
    assert storage.describe_space_shortage() is None


def test_budget_never_pauses_a_device_that_holds_no_map(storage):
    (storage.panels_directory / "panel.tif").write_bytes(bytes(3 * MAP_BYTES))
    storage.evict_maps()
    add_maps(storage, first=None)
    with pytest.raises(OutputError, match="budget"):
        storage.evict_maps()
