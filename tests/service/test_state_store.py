"""The state store's format and queries. The literal keys and values are those that deployed devices store."""

import os
from datetime import UTC, datetime
from pathlib import Path

import pytest

from edge_runtime.service.state_store import (
    AdoptedMap,
    FileFingerprint,
    FileSignature,
    InputRecord,
    PartialFile,
    build_capture_key,
    build_image_key,
    build_unreadable_key,
)

PATH = Path("a.tif")
SIGNATURE = FileSignature(mtime_ns=12, size=34)
JOB_KEY = build_capture_key("abc")
RECORD = InputRecord(JOB_KEY, file_signatures={PATH: SIGNATURE})
CAPTURED_AT = datetime.fromtimestamp(1_781_500_000.5, UTC)


def read_entries(database):
    return dict(database.fetch_all("SELECT key, value FROM taken"))


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        (RECORD, {"capture abc": "", "file a.tif": "12 34"}),
        (InputRecord(build_image_key("mosaic", PATH, [SIGNATURE])), {"mosaic a.tif ['12 34']": ""}),
        (InputRecord(build_image_key("cube", PATH, [SIGNATURE] * 2)), {"cube a.tif ['12 34', '12 34']": ""}),
        (InputRecord(build_unreadable_key(PATH)), {"unreadable a.tif": ""}),
        (InputRecord(partial_files={PATH: PartialFile("m", 5, "ff")}), {"partial 612e746966": "m 5 ff"}),
        (InputRecord(partial_files={PATH: None}), {"partial 612e746966": ""}),
        (InputRecord(adopted_map=AdoptedMap("m", "IMG_1", CAPTURED_AT)), {"adopted IMG_1 1781500000.5": "m"}),
    ],
)
def test_input_record_has_the_released_format(state_store, database, record, expected):
    state_store.record_input(record)
    assert read_entries(database) == expected


def test_other_entries_have_the_released_format(state_store, database):
    state_store.link_inputs("lost-map", InputRecord(JOB_KEY))
    state_store.record_lost_map("lost-map")
    state_store.link_inputs("new-map", RECORD)
    state_store.set_replaced_map_ids("new-map", ["lost-map"])
    state_store.set_crash_counts({JOB_KEY: 2})
    state_store.set_card_number(3)
    state_store.set_file_fingerprint(3, "0000SET/a.tif", FileFingerprint.from_content(b"abc"))
    assert read_entries(database) == {
        "lost capture abc": "lost-map",
        "inputs new-map": '["capture abc", "file a.tif"]',
        "replaces new-map": "lost-map",
        "deaths": '{"capture abc": 2}',
        "camera card": "3",
        "camera 3 0000SET/a.tif": "3 ba7816bf8f01cfea",
    }


def test_file_is_processed_only_with_its_recorded_signature(state_store):
    state_store.record_input(RECORD)
    assert state_store.is_file_processed(PATH, SIGNATURE)
    assert not state_store.is_file_processed(PATH, SIGNATURE._replace(size=35))


def test_capture_is_adopted_only_at_its_recorded_time(state_store):
    state_store.record_input(InputRecord(adopted_map=AdoptedMap("m", "IMG_1", CAPTURED_AT)))
    assert state_store.get_adopted_map_id("IMG_1", CAPTURED_AT)
    assert not state_store.get_adopted_map_id("IMG_1", CAPTURED_AT.replace(year=2020))
    assert not state_store.get_adopted_map_id("IMG_1", None)


def test_path_in_another_encoding_is_recorded(state_store):
    path = Path(os.fsdecode(b"\xb9\xe7.tif"))
    job_key = build_unreadable_key(path)
    state_store.record_input(InputRecord(job_key, file_signatures={path: SIGNATURE}))
    assert state_store.is_job_processed(job_key)
    assert state_store.is_file_processed(path, SIGNATURE)


def test_unlinked_input_remains_processed(state_store):
    state_store.record_input(RECORD)
    state_store.link_inputs("map", RECORD)
    state_store.unlink_inputs("map")
    state_store.release_inputs("map")
    assert state_store.is_job_processed(JOB_KEY)


def test_input_of_a_lost_map_is_processed_again(state_store):
    state_store.record_input(RECORD)
    state_store.link_inputs("map", RECORD)
    state_store.record_lost_map("map")
    assert not state_store.is_job_processed(JOB_KEY)
    assert not state_store.is_file_processed(PATH, SIGNATURE)
    assert state_store.get_lost_map_id(JOB_KEY) == "map"


def test_record_is_rolled_back_with_the_enclosing_transaction(state_store, database):
    def record_and_fail():
        with database.begin_transaction() as connection:
            connection.execute("DELETE FROM taken")  # the first write opens the transaction
            state_store.record_input(RECORD)
            raise RuntimeError("interrupted")

    with pytest.raises(RuntimeError):
        record_and_fail()
    assert not state_store.is_job_processed(JOB_KEY)
