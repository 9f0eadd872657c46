"""Runs the steps that are out of date, so that a kill at any point leaves each either current or pending."""

import logging
import os
from collections.abc import Iterable
from contextlib import nullcontext, suppress
from pathlib import Path, PurePosixPath
from typing import Any

from edge_runtime.core.errors import SpadmapError
from edge_runtime.core.progress import redirect_progress
from edge_runtime.io.outputs import replace_file
from spadmap.project.digests import compute_digest, compute_file_digest
from spadmap.project.graph import build_schedule
from spadmap.project.layout import PLAN_NAME, Layout, sync_file, write_text_atomically
from spadmap.project.progress import ProgressReporter
from spadmap.project.results import ProgressCallback, UpdateResult
from spadmap.project.snapshot import Snapshot
from spadmap.project.steps import Schedule, StepKey, StepRecord, get_record_path

log = logging.getLogger(__name__)
# What is logged for each step that can take long.
_STEP_DESCRIPTIONS = {
    "base-map": "mapping the crop",
    "outlines": "finding trees and rows",
    "model": "checking the readings",
    "map": "updating the map",
    "plan": "planning the readings",
    "change": "comparing with the previous date",
    "zones": "measuring the plots or leaves",
    "prescription": "setting the rates",
    "report": "writing the report",
}


def update_project(layout: Layout, on_progress: ProgressCallback | None) -> UpdateResult:
    """Compute each pending step of the project at `layout`, including those that edits make pending meanwhile."""
    schedule = build_schedule(Snapshot.read(layout))
    if not (schedule.list_keys("pending") or schedule.list_obsolete_records() or _list_retried_records(schedule)):
        return UpdateResult((), tuple(schedule.list_failures()))
    with layout.lock("update"):
        for record in _list_retried_records(build_schedule(Snapshot.read(layout))):
            get_record_path(layout, record.key).unlink()
        return _run_pending_steps(layout, ProgressReporter(on_progress))


def _list_retried_records(schedule: Schedule) -> list[StepRecord]:
    return [record for record in schedule.records.values() if record.is_retried]


def _run_pending_steps(layout: Layout, progress: ProgressReporter) -> UpdateResult:
    computed_keys: list[StepKey] = []
    cache: dict[str, tuple[object, Any]] = {}
    while True:
        snapshot = Snapshot.read(layout)
        schedule = build_schedule(snapshot)
        if obsolete_records := schedule.list_obsolete_records():
            for record in obsolete_records:
                _delete_files(layout, schedule.list_own_files(record.key))
                get_record_path(layout, record.key).unlink()
            continue
        pending_keys = schedule.list_keys("pending")
        if not pending_keys:
            progress.finish()
            computed = [schedule.get_step_state(key) for key in dict.fromkeys(computed_keys) if key in schedule.steps]
            return UpdateResult(tuple(computed), tuple(schedule.list_failures()))
        key = pending_keys[0]
        progress.start_step(*key, len(computed_keys), len(computed_keys) + len(pending_keys))
        with layout.open_staging_directory("update") as staging_directory:
            with redirect_progress(progress.report_items) if progress.has_listener else nullcontext():
                record = _run_step(snapshot, schedule, key, staging_directory, cache, progress)
            _commit_step(layout, record, schedule.list_own_files(key), staging_directory)
        computed_keys.append(key)


def _run_step(
    snapshot: Snapshot,
    schedule: Schedule,
    key: StepKey,
    staging_directory: Path,
    cache: dict[str, tuple[object, Any]],
    progress: ProgressReporter,
) -> StepRecord:
    """Compute a step into `staging_directory`, and return its record, which has the error if it failed."""
    # These load the numerical libraries, which an update with nothing to do does not need.
    from spadmap.project.jobs.job import Job
    from spadmap.project.jobs.registry import JOB_FUNCTIONS

    step = schedule.steps[key]
    record = StepRecord(name=key.name, survey_id=key.survey_id, fingerprint=schedule.compute_fingerprint(step))
    if failed_key := next((key for key in step.required if not schedule.is_current(key)), None):
        return record.model_copy(update={"error": f"it needs the {failed_key}, which failed", "is_blocked": True})
    if description := _STEP_DESCRIPTIONS.get(key.name):
        log.info("%s%s", f"{key.survey_id}: " if key.survey_id else "", description)
    try:
        result = JOB_FUNCTIONS[key.name](Job(snapshot, schedule, key, Layout(staging_directory), cache))
    except Exception as error:  # one step's fault, even a bug, must not block the others
        if error is progress.callback_error:
            raise
        is_expected = isinstance(error, SpadmapError | OSError)
        log.debug("%s failed", key, exc_info=True)
        message = str(error) if is_expected else f"unexpected {error!r}; please report it"
        update = {
            "error": _replace_internal_paths(message, snapshot.layout, staging_directory),
            "option_names": error.option_names if isinstance(error, SpadmapError) else (),
            "is_retried": not is_expected or isinstance(error, OSError),
        }
        return record.model_copy(update=update)
    files = {
        path.relative_to(staging_directory).as_posix(): compute_file_digest(path)
        for path in sorted(staging_directory.rglob("*"))
        if path.is_file()
    }
    notes = tuple(dict.fromkeys(result.notes))
    digest = compute_digest(files, result.data)
    return record.model_copy(update={"files": files, "data": result.data, "notes": notes, "digest": digest})


def _replace_internal_paths(message: str, layout: Layout, staging_directory: Path) -> str:
    """Return `message` with the paths that a user knows, relative to the project."""
    for directory in (staging_directory, layout.cache, layout.directory):
        message = message.replace(f"{directory}{os.sep}", "")
    return message


def _commit_step(layout: Layout, record: StepRecord, previous_files: dict[str, str], staging_directory: Path) -> None:
    """Move a step's files into the project, and delete those of its previous run that it has not written again.

    The record that is stored first lists the old and the new files and matches no fingerprint. So after a kill the
    step is pending, and none of its files is forgotten.
    """
    changed_names = [
        name for name, digest in record.files.items() if compute_file_digest(layout.directory / name) != digest
    ]
    _write_record(layout, record.model_copy(update={"fingerprint": "", "files": record.files | previous_files}))
    try:
        _delete_files(layout, previous_files.keys() - record.files.keys())
        for name in changed_names:
            _preserve_filled_plan(layout.directory / name)
            _move_file(staging_directory / name, layout.directory / name)
    except OSError as error:  # such as a table that a spreadsheet on Windows has open
        update = {"files": record.files | previous_files, "digest": "", "error": str(error), "is_retried": True}
        record = record.model_copy(update=update)
    _write_record(layout, record)


def _write_record(layout: Layout, record: StepRecord) -> None:
    write_text_atomically(get_record_path(layout, record.key), record.model_dump_json())


def _move_file(source: Path, destination: Path) -> None:
    sync_file(source)
    destination.parent.mkdir(parents=True, exist_ok=True)
    replace_file(source, destination)


def _delete_files(layout: Layout, names: Iterable[str]) -> None:
    """Delete the files `names`, and the directories that this leaves empty."""
    for name in names:
        _preserve_filled_plan(layout.directory / name)
        (layout.directory / name).unlink(missing_ok=True)
        for parent in PurePosixPath(name).parents[:-1]:
            with suppress(OSError):
                (layout.directory / parent).rmdir()


def _preserve_filled_plan(path: Path) -> None:
    """Rename `path` if it is a plan that a user has typed in. As written, each row ends in an empty cell."""
    if path.name == PLAN_NAME and path.exists():
        _, *rows = path.read_bytes().splitlines() or [b""]
        if not all(row.endswith(b",") for row in rows):
            path.replace(path.with_stem(f"plan-edited-{compute_digest(rows)[:6]}"))
