"""The detection of stable, unprocessed inputs in a watched directory."""

import shutil

import numpy as np
import pytest

from edge_runtime.sensors.options import InputOptions
from edge_runtime.service.directory_watcher import DirectoryWatcher
from tests.support.builders import write_raster
from tests.support.fault_injection import add_capture

SETTLE_SECONDS = 2
INCOMPLETE_TIMEOUT_SECONDS = 60


@pytest.fixture
def source_directory(tmp_path):
    (tmp_path / "card").mkdir()
    return tmp_path / "card"


@pytest.fixture
def watcher(source_directory, state_store, clock):
    return DirectoryWatcher(
        source_directory, InputOptions(), SETTLE_SECONDS, state_store, INCOMPLETE_TIMEOUT_SECONDS, clock
    )


def write_mosaic(directory, width=16):
    values = np.full((4, 16, width), 0.3, np.float32)
    return write_raster(directory / "field.tif", values, ["green", "red", "rededge", "nir"])


def scan_after(watcher, clock, seconds):
    """Return the jobs `seconds` after the watcher has seen the current files."""
    watcher.scan_jobs()
    clock.advance(seconds)
    return watcher.scan_jobs()


def test_file_is_ready_after_the_settle_time(watcher, source_directory, clock):
    write_mosaic(source_directory)
    assert scan_after(watcher, clock, SETTLE_SECONDS - 1) == []
    assert [job.name for job in scan_after(watcher, clock, 1)] == ["field.tif"]


def test_change_restarts_the_settle_time(watcher, source_directory, clock):
    write_mosaic(source_directory)
    scan_after(watcher, clock, SETTLE_SECONDS - 1)
    write_mosaic(source_directory, width=32)
    assert scan_after(watcher, clock, SETTLE_SECONDS - 1) == []


def test_file_with_trailing_zeros_is_ready_only_after_the_timeout(watcher, source_directory, clock):
    with write_mosaic(source_directory).open("ab") as file:
        file.write(bytes(10_000))
    assert scan_after(watcher, clock, INCOMPLETE_TIMEOUT_SECONDS - 1) == []
    assert len(scan_after(watcher, clock, 1)) == 1


def test_processed_mosaic_is_skipped_until_it_changes(watcher, source_directory, clock, state_store):
    write_mosaic(source_directory)
    (job,) = scan_after(watcher, clock, SETTLE_SECONDS)
    state_store.record_input(job.input_record)
    assert watcher.scan_jobs() == []
    write_mosaic(source_directory, width=32)
    assert len(scan_after(watcher, clock, SETTLE_SECONDS)) == 1


def test_processed_capture_is_skipped(watcher, source_directory, clock, state_store):
    add_capture(source_directory, 1)
    (job,) = scan_after(watcher, clock, SETTLE_SECONDS)
    state_store.record_input(job.input_record)
    assert watcher.scan_jobs() == []


def test_capture_that_was_copied_twice_is_one_job(watcher, source_directory, clock):
    (source_directory / "copy").mkdir()
    for path in add_capture(source_directory, 1):
        shutil.copy(path, source_directory / "copy")
    (job,) = scan_after(watcher, clock, SETTLE_SECONDS)
    assert len(job.capture.frames) == 4


def test_capture_with_a_missing_band_has_an_error(watcher, source_directory, clock):
    add_capture(source_directory, 1)[-1].unlink()
    (job,) = scan_after(watcher, clock, SETTLE_SECONDS)
    assert "only 3 of its 4 band files" in job.error
