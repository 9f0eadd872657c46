"""The detection of partly copied files, and the replacement of their maps."""

import pytest

from edge_runtime.service.partial_files import PartialFileTracker, has_trailing_zeros
from edge_runtime.service.state_store import InputRecord

COMPLETE_CONTENT = b"\1" * 10_000
PARTIAL_CONTENT = COMPLETE_CONTENT[:1000].ljust(len(COMPLETE_CONTENT), b"\0")


def record_map(state_store, path, content, map_id):
    """Record a map of `path` with this `content`, and return the id of the map that it replaces."""
    path.write_bytes(content)
    tracker = PartialFileTracker(state_store, [path])
    state_store.record_input(InputRecord(partial_files=tracker.build_partial_files(map_id)))
    return tracker.previous_map_id


@pytest.mark.parametrize(
    ("content", "expected"),
    [(PARTIAL_CONTENT, True), (COMPLETE_CONTENT, False), (b"\0", False)],
    ids=["partial", "complete", "short"],
)
def test_only_a_long_run_of_trailing_zeros_is_detected(tmp_path, content, expected):
    (tmp_path / "image.raw").write_bytes(content)
    assert has_trailing_zeros(tmp_path / "image.raw") == expected


def test_completed_file_replaces_the_map_of_its_partial_copy(tmp_path, state_store):
    record_map(state_store, tmp_path / "image.raw", PARTIAL_CONTENT, "first")
    assert record_map(state_store, tmp_path / "image.raw", COMPLETE_CONTENT, "second") == "first"


def test_map_of_a_partial_copy_is_replaced_only_once(tmp_path, state_store):
    record_map(state_store, tmp_path / "image.raw", PARTIAL_CONTENT, "first")
    record_map(state_store, tmp_path / "image.raw", COMPLETE_CONTENT, "second")
    assert record_map(state_store, tmp_path / "image.raw", COMPLETE_CONTENT + b"\1", "third") is None


def test_other_content_under_the_same_name_replaces_nothing(tmp_path, state_store):
    record_map(state_store, tmp_path / "image.raw", PARTIAL_CONTENT, "first")
    assert record_map(state_store, tmp_path / "image.raw", b"\2" * 10_000, "second") is None


def test_unchanged_file_with_trailing_zeros_replaces_nothing(tmp_path, state_store):
    """A dark reference may end in zeros, and many scans share it."""
    record_map(state_store, tmp_path / "dark.raw", PARTIAL_CONTENT, "first")
    assert record_map(state_store, tmp_path / "dark.raw", PARTIAL_CONTENT, "second") is None
